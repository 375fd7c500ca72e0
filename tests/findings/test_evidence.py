"""The facts that a recording gathers for the findings."""

import gc
import mmap
import os
import sys
import time
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import dlprof_jupyter as dl
from dlprof_jupyter.capture import data_stacks
from dlprof_jupyter.capture.stacks import StackReader
from dlprof_jupyter.machine.counters import Counters
from dlprof_jupyter.machine.meters import Meters

from support.models import Trainer

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="read from Linux")
SOFTWARE_PAGE_FAULTS = (1, 2)


def touch_new_pages(pages):
    with mmap.mmap(-1, pages * mmap.PAGESIZE) as memory:
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(pages)


def test_the_setup_is_described_and_saved(tmp_path):
    trainer = Trainer(frozen=True)
    with dl.record() as recording:
        trainer.train(3)
    setup = recording.profile.stats.setup
    layers = {layer.path: layer for layer in setup.layers}
    assert (layers["model.backbone.0"].frozen, layers["model.backbone.0"].optimized) == (448, 0)
    assert layers["model.head"].optimized == layers["model.head"].trainable == 40_970
    assert [(one.type, one.package) for one in setup.optimizers] == [("SGD", "torch")]
    assert [(one.dataset, one.workers) for one in setup.loaders] == [("TensorDataset", 0)]
    recording.profile.save(tmp_path / "saved")
    loaded = dl.load(tmp_path / "saved")
    assert loaded == recording.profile
    assert repr(loaded.findings) == repr(recording.profile.findings)


@pytest.mark.slow
def test_nothing_is_kept_alive_and_nothing_left_changed():
    switching = sys.getswitchinterval()
    with dl.record():
        model, loader = nn.LazyLinear(2), DataLoader([torch.ones(2)] * 3)
        optimizer = torch.optim.SGD(model.parameters())
        for batch in loader:
            model(batch).sum().backward()
            optimizer.step()
        references = [weakref.ref(one) for one in (model, model.weight, loader, optimizer)]
        del model, loader, optimizer
        # A look at the stack holds the frames for an instant.
        time.sleep(0.02)
        gc.collect()
        assert not any(reference() for reference in references)
    assert sys.getswitchinterval() == switching


@on_linux
@pytest.mark.parametrize("every_step", [True, False])
def test_page_faults_of_a_typical_step_leave_out_bursts(every_step):
    with dl.record() as recording:
        for step in range(7):
            if every_step or step in (0, 4):
                touch_new_pages(3000)
            recording.step()
    assert (recording.profile.stats.usage.step_page_faults >= 3000) == every_step


@on_linux
@pytest.mark.parametrize(
    ("faulting", "is_typical"), [(range(12), False), (range(12, 64), True), (range(40, 44), False)]
)
def test_the_typical_step_speaks_for_the_whole_run(faulting, is_typical):
    with dl.record() as recording:
        for step in range(64):
            if step in faulting:
                touch_new_pages(3000)
            recording.step()
    faults = recording.profile.stats.usage.step_page_faults
    assert faults >= 2900 if is_typical else faults < 300


def fetch_at(frame):
    return data_stacks.inside_fetch(StackReader().read(frame))


def read_bytes(frames):
    frames.append(fetch_at(sys._getframe()))


def decode_image(frames):
    frames.append(fetch_at(sys._getframe()))


def augment(frames):
    frames.append(fetch_at(sys._getframe()))


def merge(frames):
    frames.append(fetch_at(sys._getframe()))


def test_stacks_are_told_apart():
    frames = []

    class Items:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            for stage in (read_bytes, decode_image, augment, merge):
                stage(frames)

    list(DataLoader(Items(), collate_fn=lambda _: merge(frames)))
    activities = [data_stacks._activity(stack) for stack in frames]
    assert activities == ["reading", "decoding", "transforms", "other", "collating"]
    assert fetch_at(sys._getframe()) == ()


def test_a_slow_fetch_is_sampled():
    def decode_slowly():
        time.sleep(0.05)

    class Items(list):
        def __getitem__(self, index):
            decode_slowly()
            return index

    with dl.record() as recording:
        list(DataLoader(Items(range(8))))
    setup = recording.profile.stats.setup
    assert next(iter(setup.data_samples)) == "decoding"
    assert setup.data_hotspot.startswith("decode_slowly (test_evidence.py")


@on_linux
def test_the_cpu_time_of_workers_is_counted():
    def burn(batch):
        while time.process_time() < 0.15:
            pass
        return batch

    with dl.record() as recording:
        list(DataLoader([1], num_workers=1, collate_fn=burn, multiprocessing_context="fork"))
    assert recording.profile.stats.usage.worker_cpu_ms >= 100


@on_linux
@pytest.mark.parametrize(
    ("membership", "folder", "line"),
    [("0::/job", "job", "throttled_usec 7000"), ("1:cpu:/", "cpu", "throttled_time 7000000")],
)
def test_throttling_is_read_from_either_kind_of_cgroup(tmp_path, membership, folder, line):
    for name, text in (
        ("proc/self/cgroup", membership),
        (f"sys/fs/cgroup/{folder}/cpu.stat", f"nr_periods 9\n{line}"),
    ):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert Meters(Counters({}), tmp_path).read()["throttled_ms"] == 7


@on_linux
def test_counters_count_and_close():
    """With an event of the kernel's, which a virtual machine has too."""
    open_files = len(os.listdir("/proc/self/fd"))
    counters = Counters({"faults": SOFTWARE_PAGE_FAULTS})
    if counters.refusal:
        pytest.skip(counters.refusal)
    touch_new_pages(500)
    assert counters.read()["faults"] >= 500
    counters.close()
    assert len(os.listdir("/proc/self/fd")) == open_files


def test_counters_are_given_or_their_absence_is_explained(profile):
    usage = profile.stats.usage
    assert bool(usage.cycles) != bool(usage.no_counters)
    refused = Counters({"nothing": (1, 2**40)})
    assert refused.refusal and refused.read() == {}
