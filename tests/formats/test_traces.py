import gzip
import json
import subprocess
import sys

import pytest
import torch

import dlprof_jupyter as dl

from support.files import event, trace
from support.models import Trainer, calls, phase_ms


def load(tmp_path, text):
    (tmp_path / "trace.json").write_text(text)
    return dl.load(tmp_path / "trace.json")


def test_every_table(tmp_path):
    profile = load(tmp_path, trace())
    expected = {"data": 0, "forward": 0.2, "loss": 0.1, "backward": 0.4, "optimizer": 0.1}
    assert phase_ms(profile) == pytest.approx({**expected, "other": 0.2})
    assert profile.wall_ms == 1
    assert profile.steps[["step", "total_ms"]].values.tolist() == [[7, 1]]
    ops = profile.ops.set_index("name")
    assert ops.loc["aten::linear", ["self_ms", "total_ms"]].tolist() == [0.08, 0.18]
    assert ops.loc["aten::addmm", ["flops", "device_ms"]].tolist() == [2 * 4 * 16 * 8, 0.3]
    assert profile.kernels[["name", "op", "total_ms"]].values.tolist() == [
        ["sgemm", "aten::addmm", 0.3]
    ]
    assert profile.stats.device_busy_ms == 0.33
    module = profile.modules.iloc[0]
    assert module[["path", "type", "calls"]].tolist() == ["Linear_0", "Linear", 1]
    assert module[["forward_ms", "backward_ms"]].tolist() == pytest.approx([0.2, 0.4])


def test_the_format_of_2020(tmp_path):
    events = [
        event("aten::mm", 0, 10, "Operator", tid="9", **{"Input dims": [[2, 3], [3, 4]]}),
        event("cudaLaunchKernel", 2, 2, "Runtime", tid="9", correlation=1),
        event("sgemm", 5, 20, "Kernel", tid="stream 7", correlation=1),
        event("MmBackward", 30, 10, "Operator", tid="10"),
    ]
    profile = load(tmp_path, json.dumps(events))
    assert profile.ops.set_index("name").loc["aten::mm", "flops"] == 48
    assert list(profile.kernels["op"]) == ["aten::mm"]
    assert phase_ms(profile)["backward"] == 0.01


def test_ranges_that_overlap_without_nesting_still_add_up(tmp_path):
    events = [
        event("outer", 0, 100),
        event("opens the label", 10, 10),
        event("label", 15, 60, "user_annotation"),
        event("rounded", 70, 6),
    ]
    own = load(tmp_path, json.dumps(events)).ops.set_index("name")["self_ms"]
    assert own.to_dict() == {
        "outer": 0.035,
        "opens the label": 0.005,
        "label": 0.055,
        "rounded": 0.005,
    }


def test_the_slips_that_kineto_makes_are_forgiven(tmp_path):
    sloppy = trace().replace('"correlation": 41', '"correlation": 41, "speed": inf, "a": "x\ty",')
    assert load(tmp_path, sloppy) == load(tmp_path, trace())


def test_a_folder_or_list_of_ranks(tmp_path):
    (tmp_path / "b.json").write_text(trace(rank=0))
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(trace(rank=1, kernel_us=1880).encode()))
    (tmp_path / "notes.txt").write_text("not a trace")
    profile = dl.load(tmp_path)
    assert profile.kernels[["rank", "total_ms"]].values.tolist() == [[0, 0.3], [1, 1.88]]
    assert (profile.stats.slowest_rank, profile.wall_ms) == (1, 2)
    assert profile.phases["total_ms"].sum() == pytest.approx(2)
    assert "notes.txt" in profile.notes[-1]
    assert dl.load([tmp_path / "a.json.gz", tmp_path / "b.json"]).ops.equals(profile.ops)


def test_a_trace_from_this_torch_agrees_with_a_recording(tmp_path, profile):
    trainer = Trainer()
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as reference:
        trainer.train(4)
    reference.export_chrome_trace(str(tmp_path / "real.json"))
    loaded = dl.load(tmp_path / "real.json")
    assert len(loaded.steps) == 4
    assert calls(loaded, "aten::conv2d") == 8
    assert loaded.stats.peak_bytes == pytest.approx(profile.stats.peak_bytes, rel=0.05)
    for name in (
        "aten::mkldnn_convolution",
        "aten::convolution_backward",
        "aten::addmm",
        "aten::mm",
    ):
        ours, theirs = (p.ops[p.ops["name"] == name] for p in (profile, loaded))
        assert (set(theirs["phase"]), theirs["flops"].sum()) == (
            set(ours["phase"]),
            ours["flops"].sum(),
        )


@pytest.mark.slow
def test_importing_and_reading_load_neither_torch_nor_bokeh(tmp_path):
    (tmp_path / "trace.json").write_text(trace())
    script = """
import sys, dlprof_jupyter as dl
assert not {"torch", "bokeh", "pandas"} & set(sys.modules)
repr(dl.load(sys.argv[1]))
assert not {"torch", "bokeh"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "trace.json"], check=True)


def test_quotes_that_torch_leaves_unescaped(tmp_path):
    names = ['split "train"', '5"', '"', json.dumps({"a": "b", "name": ["c", "d"]}), 'a", "b": c']
    with torch.profiler.profile() as profiler:
        profiler.add_metadata("settings", json.dumps({"a": "b", "c": "d"}))
        for name in names:
            with torch.profiler.record_function(name):
                torch.ones(2, 2).mm(torch.ones(2, 2))
    profiler.export_chrome_trace(str(tmp_path / 'a"b.json'))
    profile = dl.load(tmp_path / 'a"b.json')
    assert calls(profile, "aten::mm") == len(names)
    # Since 2.14, torch writes single quotes in their place.
    written = [name.replace('"', "'") if torch.__version__ >= "2.14" else name for name in names]
    assert set(written) <= set(profile.events["name"])


@pytest.mark.parametrize(
    ("runtime", "device"), [("mtia_runtime", "mtia_ccp_events"), ("npu_driver", "npu_task")]
)
def test_devices_of_other_makers(tmp_path, runtime, device):
    place = {"tid": 102, "pid": 0, "stream": 102}
    events = [
        event("aten::mm", 0, 10),
        event("runFunction", 2, 2, runtime, correlation=1),
        event("pe_exec", 5, 20, device, **place, correlation=1),
        event("dma_request", 25, 5, device, **place, correlation=2),
        event("event_wait", 30, 50, device, **place, correlation=3),
        event("mystery", 1, 2, "plugin"),
    ]
    profile = load(tmp_path, json.dumps(events))
    assert profile.kernels[["name", "op", "total_ms"]].values.tolist() == [
        ["pe_exec", "aten::mm", 0.02]
    ]
    assert profile.stats.device_busy_ms == 0.025
    assert "1 events of unknown kinds were left out: plugin." in profile.notes


def test_an_optimizer_that_steps_less_often_costs_no_steps(tmp_path):
    model = torch.nn.Linear(4, 1)
    often, seldom = torch.optim.SGD([model.weight]), torch.optim.Adam([model.bias])
    with torch.profiler.profile() as profiler:
        for step in range(12):
            model(torch.ones(4)).backward()
            often.step()
            if step % 4 == 3:
                seldom.step()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    assert len(dl.load(tmp_path / "trace.json").steps) == 12
