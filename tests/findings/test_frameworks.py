"""Advice on code that a framework runs, and on every kind of loader."""

import importlib
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dlprof_jupyter as dl
from dlprof_jupyter.analysis.findings.prepared_profile import PreparedProfile
from dlprof_jupyter.profiles.facts import Loader, Optimizer, Setup, Usage

from support.findings import accepted, finding, op, pasted, planted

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
    for id in ("unfused_optimizer", "data_wait"):
        found = finding(recording.profile, id)
        assert "framework" in found.code and pasted(found).keys() == {"__builtins__"}


def test_loaders_with_like_settings_stay_apart():
    train, validation = DataLoader(range(4)), DataLoader(range(2))
    with dl.record() as recording:
        _ = list(validation), list(train), list(train)
    loaders = recording.profile.stats.setup.loaders
    assert [(one.variable, one.starts) for one in loaders] == [("validation", 1), ("train", 2)]


def test_every_restarted_loader_gets_its_code():
    found = waiting_for([Loader(dataset="", workers=2, starts=3, variable=n) for n in "ab"])
    assert "6 times" in found.evidence
    assert "persistent_workers=True where you make `a` and `b`" in found.code


def test_the_advice_is_about_the_loader_that_is_waited_for():
    loaders = [Loader(dataset="", variable="slow"), Loader(dataset="", workers=2, variable="quick")]
    times = {"SingleProcess": 590, "MultiProcessing": 10}
    fetches = [op(FETCH.format(name), ms, kind="label") for name, ms in times.items()]
    code = waiting_for(loaders, fetches).code
    assert "`slow`" in code and "quick" not in code


def test_a_stream_is_not_given_workers_without_a_warning():
    code = waiting_for([Loader(dataset="IterableDataset")], intra_threads=2).code
    assert "num_workers" in code and "get_worker_info" in code


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return 2 * super().__getitem__(index)[0]


ROWS = torch.arange(30.0).view(10, 3)
LOADERS = {
    "shuffled": lambda: DataLoader(TensorDataset(ROWS, ROWS[:, 0]), 4, shuffle=True),
    "own generator": lambda: DataLoader(TensorDataset(ROWS), 4, True, generator=torch.Generator()),
    "no last batch": lambda: DataLoader(TensorDataset(ROWS), 4, drop_last=True),
    "by columns": lambda: DataLoader(TensorDataset(ROWS.t().contiguous().t()), 4),
    "tuples of rows": lambda: DataLoader(TensorDataset(ROWS), batch_sampler=[(1, 2), (-1, 0)]),
    "lists as items": lambda: DataLoader(TensorDataset(ROWS), sampler=[[1, 2], [3, 4]]),
    "unbatched": lambda: DataLoader(TensorDataset(ROWS), None),
    "own collate": lambda: DataLoader(TensorDataset(ROWS), 4, collate_fn=lambda rows: rows[0]),
    "subclass": lambda: DataLoader(Doubled(ROWS), 4),
    "a list by now": lambda: [[ROWS]],
}


@pytest.mark.parametrize("kind", LOADERS)
def test_slicing_keeps_the_batches_of_whatever_loader_has_that_name(kind):
    def seen(loader):
        torch.manual_seed(0)
        passes = [[(one.tolist(), one.stride()) for one in batch] for batch in [*loader, *loader]]
        return passes, len(loader), getattr(loader, "batch_size", None), torch.rand(1).item()

    found = waiting_for([Loader(dataset="TensorDataset", expressions=("batches",))])
    variables = pasted(found, **pasted(found, batches=LOADERS[kind]()))
    assert seen(variables["batches"]) == seen(LOADERS[kind]())


def test_slicing_fetches_no_single_items(monkeypatch):
    batches = LOADERS["shuffled"]()
    pasted(waiting_for([Loader(dataset="TensorDataset", expressions=("all[0]",))]), all=[batches])
    monkeypatch.delattr(TensorDataset, "__getitem__")
    assert [len(rows) for rows, _ in batches] == [4, 4, 2]


@pytest.mark.parametrize(("workers", "is_churn"), [(0, True), (2, False)])
def test_the_faults_that_follow_a_fork_are_not_blamed_on_the_allocator(workers, is_churn):
    usage = Usage(step_page_faults=5000, step_system_ms=20)
    stats = {"usage": usage, "setup": Setup(loaders=[Loader(dataset="", workers=workers)])}
    profile = planted(machine={"intra_threads": 2}, stats=stats)
    assert bool(finding(profile, "page_faults")) == is_churn


@pytest.mark.parametrize("name", [None, "mine"])
def test_code_says_what_to_do_when_the_optimizer_has_no_variable(name):
    kind = "AdamW"
    setup = Setup(optimizers=[Optimizer(type=kind, package="torch", expression=name)])
    ops = [op(f"Optimizer.step#{kind}.step", 500, phase="optimizer", kind="label")]
    profile = planted(ops, phases={"forward": 500, "optimizer": 500}, stats={"setup": setup})
    code = finding(profile, "unfused_optimizer").code
    assert ("framework" in code) == (name is None) == ("mine" not in code)


@pytest.mark.parametrize("text", ["a\nb", "a()", "a; b", "a.class", "a['x'] or b['y']", "a.1", ""])
def test_what_a_file_calls_an_expression_is_checked(text):
    found = waiting_for([Loader(dataset="TensorDataset", variable=text, expressions=(text,))])
    assert "where yours is made" in found.code and "__class__" not in found.code


def test_the_code_covers_two_optimizers_of_one_kind(monkeypatch):
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    variables = {"net": net, "both": [torch.optim.Adam(one.parameters()) for one in net[1:]]}
    variables["ones"] = torch.ones(4)

    def profiled():
        with dl.record() as recording:
            exec("net(ones).sum().backward(), both[0].step(), both[1].step()", variables)
        return recording.profile

    monkeypatch.setattr(PreparedProfile, "exceeds", lambda self, ms, share: ms > 0)
    profile = profiled()
    accepted(finding(profile, "frozen_backward"), **variables)
    assert [layer.weight.requires_grad for layer in net] == [False, True, True]
    pasted(finding(profile, "unfused_optimizer"), **variables)
    assert profiled().ops.query("name == 'aten::_fused_adam_'")["calls"].sum() == 2
