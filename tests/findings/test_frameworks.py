"""Advice on code that a framework runs, and on every kind of loader."""

import importlib
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import dlprof_jupyter as dl
from dlprof_jupyter.analysis.findings.prepared_profile import PreparedProfile
from dlprof_jupyter.analysis.findings.snippets import optimize_call
from dlprof_jupyter.capture.data_stacks import DataStacks, _Place
from dlprof_jupyter.profiles.facts import Loader, Optimizer, Setup, Usage

from support.findings import finding, op, planted

FRAMEWORK = """
import torch

def fit(module):
    optimizer = torch.optim.Adam(module.parameters())
    dataloader = torch.utils.data.DataLoader(torch.ones(6, 4), batch_size=2)
    for batch in dataloader:
        module(batch).sum().backward()
        optimizer.step()
"""
FETCH = "enumerate(DataLoader)#_{}DataLoaderIter.__next__"


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(5))


def waiting_for(loaders, ops=None, **machine):
    stats = {"setup": Setup(loaders=loaders)}
    return finding(planted(ops, machine, {"data": 600, "forward": 400}, stats), "data_wait")


def test_a_frameworks_variables_are_not_the_users(tmp_path, monkeypatch):
    (tmp_path / "some_framework.py").write_text(FRAMEWORK)
    (tmp_path / "some_framework-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(PreparedProfile, "exceeds", lambda self, ms, share: ms > 0)
    net = nn.Linear(4, 4)
    with dl.record() as recording:
        importlib.import_module("some_framework").fit(net)
    del sys.modules["some_framework"]
    variables = {"torch": torch, "net": net}
    exec(finding(recording.profile, "unfused_optimizer").code, variables)
    assert variables["optimizer"].defaults["fused"]
    assert "`loader` stands for yours" in finding(recording.profile, "data_wait").code


def test_loaders_with_like_settings_stay_apart():
    train, validation = DataLoader(range(4)), DataLoader(range(2))
    with dl.record() as recording:
        _ = list(validation), list(train), list(train)
    loaders = recording.profile.stats.setup.loaders
    assert [(one.variable, one.starts) for one in loaders] == [("validation", 1), ("train", 2)]


def test_every_restarted_loader_gets_its_code():
    found = waiting_for([Loader(dataset="", workers=2, starts=3, variable=n) for n in "ab"])
    assert "6 times" in found.evidence
    variables = {"torch": torch, "a": DataLoader([1]), "b": DataLoader([2])}
    exec(found.code, variables)
    assert variables["a"].persistent_workers and variables["b"].persistent_workers


def test_the_advice_is_about_the_loader_that_is_waited_for():
    loaders = [Loader(dataset="", variable="slow"), Loader(dataset="", workers=2, variable="quick")]
    times = {"SingleProcess": 590, "MultiProcessing": 10}
    fetches = [op(FETCH.format(name), ms, kind="label") for name, ms in times.items()]
    code = waiting_for(loaders, fetches).code
    assert "slow = " in code and "quick" not in code


@pytest.mark.parametrize("cores", [2, 8])
@pytest.mark.parametrize(
    ("data", "size"), [(range(5), 2), (range(5), None), (Stream(), 2), (Stream(), None)]
)
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_the_code_keeps_the_batches(data, size, cores):
    batches = DataLoader(data, batch_size=size)
    with dl.record() as recording:
        before = repr(list(batches))
    loaders = recording.profile.stats.setup.loaders
    code = waiting_for(loaders, usable_cores=cores, intra_threads=2).code
    variables = {"torch": torch, "batches": batches}
    exec(code, variables)
    assert variables["batches"] is not batches
    if cores == 8:
        variables["batches"].num_workers = 0
        assert ("get_worker_info" in code) == isinstance(data, Stream)
    assert repr(list(variables["batches"])) == before


@pytest.mark.parametrize(("workers", "is_churn"), [(0, True), (2, False)])
def test_the_faults_that_follow_a_fork_are_not_blamed_on_the_allocator(workers, is_churn):
    usage = Usage(step_page_faults=5000, step_system_ms=20)
    stats = {"usage": usage, "setup": Setup(loaders=[Loader(dataset="", workers=workers)])}
    profile = planted(machine={"intra_threads": 2}, stats=stats)
    assert bool(finding(profile, "page_faults")) == is_churn


def test_a_line_in_a_cell_is_named_without_the_cells_number():
    stacks = DataStacks()
    library = _Place("torch.functional", "stack", "functional.py", 9)
    stacks._stacks[library, _Place("__main__", "load", "ipykernel_7/2037553253.py", 3)] += 1
    assert stacks.hotspot() == "load (line 3 of its cell)"


def test_a_loaders_own_collate_function_is_kept():
    dataset = torch.utils.data.TensorDataset(torch.arange(4))
    batches = DataLoader(dataset, batch_size=2, collate_fn=len)
    with dl.record() as recording:
        assert list(batches) == [2, 2]
    loaders = recording.profile.stats.setup.loaders
    variables = {"torch": torch, "batches": batches}
    exec(waiting_for(loaders, usable_cores=2, intra_threads=2).code, variables)
    assert list(variables["batches"]) == [2, 2]


@pytest.mark.parametrize("kind", ["AdamW", "Lamb", "RMSprop"])
@pytest.mark.parametrize("name", [None, "mine"])
def test_code_says_what_to_do_when_the_optimizer_has_no_variable(kind, name):
    setup = Setup(optimizers=[Optimizer(type=kind, package="torch", variable=name)])
    ops = [op(f"Optimizer.step#{kind}.step", 500, phase="optimizer", kind="label")]
    profile = planted(ops, phases={"forward": 500, "optimizer": 500}, stats={"setup": setup})
    for code in (
        finding(profile, "unfused_optimizer").code,
        optimize_call(PreparedProfile(profile), None),
    ):
        assert ("framework" in code) == (name is None) == ("mine" not in code)


def test_the_code_covers_two_optimizers_of_one_kind():
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    first, second = (torch.optim.Adam(layer.parameters()) for layer in net[1:])
    with dl.record() as recording:
        net(torch.ones(4)).sum().backward()
        first.step(), second.step()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PreparedProfile, "exceeds", lambda self, ms, share: ms > 0)
        for id in ("frozen_backward", "unfused_optimizer"):
            exec(
                finding(recording.profile, id).code, {"net": net, "first": first, "second": second}
            )
    assert [layer.weight.requires_grad for layer in net] == [False, True, True]
    assert first.param_groups[0]["fused"] and second.param_groups[0]["fused"]
