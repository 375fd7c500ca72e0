"""Every finding's code, pasted once, twice and in pairs onto a live loop beside a twin."""

import ast
import copy
import itertools
import re
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType

import pytest
import torch
from msgspec.structs import replace

import dlprof_jupyter as dl
from dlprof_jupyter.analysis import findings
from dlprof_jupyter.analysis.findings.prepared_profile import PreparedProfile
from dlprof_jupyter.optimization.remedies import allocator
from dlprof_jupyter.profiles.facts import Loader, Setup

from support.findings import op, planted
from support.planted_faults import CASES, TWO_SOCKETS, waiting

# It has every fault of structure, and no `torch`, `model` or `optimizer`. `dl` is not ours.
NOTEBOOK = """
import types
import torch as t
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from benchmarks.workloads import FrozenNorm

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 1)
        self.body = nn.Sequential(
            nn.Conv2d(8, 8, 3), FrozenNorm(8), nn.ReLU(), nn.Dropout(0.2),
            nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Tanh(),
        )
        self.table, self.head = nn.Embedding(500, 32), nn.Linear(32, 100)

    def forward(self, images, tokens):
        return self.head(self.body(self.stem(images)).view(len(images), -1) + self.table(tokens))

def focal_loss(logits, targets, alpha=0.25, gamma=2):
    p = t.sigmoid(logits)
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    p_t = p * targets + (1 - p) * (1 - targets)
    return ((alpha * targets + (1 - alpha) * (1 - targets)) * entropy * (1 - p_t) ** gamma).sum()

def made(kind, **settings):
    t.manual_seed(0)
    net = Net()
    trained = [one for name, one in net.named_parameters() if "stem" not in name]
    rows = t.randn(10, 3, 6, 6), t.randint(500, (10,)), t.rand(10, 100).round()
    return net, kind(trained, **settings), DataLoader(TensorDataset(*rows), 4, shuffle=True)

def epoch(net, stepper, batches):
    seen = [batches.batch_size, len(batches.dataset)]
    for images, tokens, targets in batches:
        net.train().zero_grad()
        loss = focal_loss(net(images, tokens), targets)
        loss.backward()
        seen += [images, tokens, loss.detach(), nn.utils.clip_grad_norm_(net.parameters(), 1)]
        stepper.step()
        stepper.param_groups[0]["lr"] *= 0.9
    with t.no_grad():
        return [*seen, net.eval()(images, tokens), nn.utils.parameters_to_vector(net.parameters())]
"""
OPTIMIZERS = {
    # A large eps keeps Adam from magnifying the rounding of gradients that are nearly zero.
    "AdamW": "made(t.optim.AdamW, lr=0.01, eps=1e-4)",
    "fused AdamW": "made(t.optim.AdamW, lr=0.01, eps=1e-4, fused=True)",
    "SGD": "made(t.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1)",
}
# How the notebook holds its objects, and how it reaches them.
HOLDERS = {
    "variables": ("cnn, opt, dl = {}", "cnn, opt, dl"),
    "list": ("parts = list({})", "parts"),
    "attribute": ("job = types.SimpleNamespace(parts={})", "job.parts"),
    "closure": ("get = (lambda parts: lambda: parts)({})", "get()"),
}
OURS = r"torch|dlprof_jupyter|undo_\w+|SlicedTensors|SlicingLoader"


@contextmanager
def notebook(holder, optimizer):
    """Its variables, and a function that trains for an epoch and returns all that it saw."""
    module, threads = ModuleType("__main__"), torch.get_num_threads()
    variables, (making, reaching) = vars(module), HOLDERS[holder]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "__main__", module)
        patch.setattr(allocator, "keep_memory", lambda: None)
        # It lies beside FrozenNorm, and would keep its remedy for later tests.
        patch.delattr("benchmarks.workloads.focal_loss")
        # More threads than cores would only make this slow.
        patch.setattr(
            torch, "set_num_threads", lambda n, real=torch.set_num_threads: real(min(n, 2))
        )
        torch.set_num_threads(1)
        exec(NOTEBOOK + making.format(OPTIMIZERS[optimizer]), variables)
        try:
            yield variables, lambda: eval(f"epoch(*({reaching}))", variables)
        finally:
            patch.undo()
            torch.set_num_threads(threads)


def recorded(variables, code):
    with dl.record(full=True) as recording:
        exec(code, variables)
    return recording.profile


def real_profiles(holder):
    with notebook(holder, "AdamW") as (variables, _):
        start = (
            f"_net, _stepper, _batches = {HOLDERS[holder][1]}; _x, _i, _y = _batches.dataset[:4]"
        )
        exec(start, variables)
        cells = ["for _ in range(2): epoch(_net, _stepper, _batches)"]
        cells.append("for _ in range(3): _net.eval()(_x, _i)")
        cells.append("focal_loss(_net(_x, _i).repeat(130, 1), _y.repeat(130, 1)).backward()")
        if holder == "variables":
            cells.append("_net(_x, _i).repeat(130, 1).abs().add(1).log().exp().sum().backward()")
            cells.append("_net(_x, _i).bfloat16().square().mean().backward()")
            cells.append("_net.double()(_x.double(), _i)")
        return [recorded(variables, cell) for cell in cells]


def unnamed_profiles():
    """As from logs and traces, and for the variants that the notebook does not show."""
    yield from (faulty for faulty, _, _ in CASES.values())
    for kind in ("AdamW", "Lamb", "RMSprop"):
        label = op(f"Optimizer.step#{kind}.step", 500, phase="optimizer", kind="label")
        yield planted([label], phases={"optimizer": 500}, source="trace")
    for dataset, workers, starts, cores in itertools.product(
        ("TensorDataset", "IterableDataset", "Images"), (0, 2), (1, 9), (2, 8)
    ):
        loader = Loader(dataset=dataset, workers=workers, starts=starts, variable="gone")
        yield waiting(600, {"usable_cores": cores, "intra_threads": 2}, loaders=[loader])
    yield planted(machine={**TWO_SOCKETS, "intra_threads": 2})
    yield planted(
        [op("aten::_slow_conv2d_forward", 500)], stats={"setup": Setup(onednn_enabled=False)}
    )


def named(profile, like):
    """A planted profile, as if it were of the notebook's model."""
    copied = copy.copy(profile)
    vars(copied).pop("findings", None)
    setup = replace(profile.stats.setup or Setup(), models=like.stats.setup.models)
    copied.modules, copied.stats = like.modules, replace(profile.stats, setup=setup)
    return copied


@cache
def advice(holder):
    """Each piece of code that is offered for this notebook, after the id of its finding."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PreparedProfile, "exceeds", lambda self, ms, share: ms > 0)
        real = real_profiles(holder)
        found = [one for profile in real for one in profile.findings]
    ids = CASES if holder == "variables" else ("reorders", "weight_reorders", "mkl_on_amd")
    found += [one for id in ids for one in named(CASES[id][0], real[0]).findings]
    if holder == "variables":
        found += [one for profile in unnamed_profiles() for one in profile.findings]
    return sorted({(one.id, one.code) for one in found})


def running(holder):
    """One of each piece that is more than comments. Thread counts differ only in the number."""
    programs = {ast.unparse(ast.parse(code)): code for _, code in advice(holder)}
    return list(
        {re.sub(r"\(\d+\)", "", one): code for one, code in programs.items() if one}.values()
    )


@cache
def twin(optimizer):
    with notebook("variables", optimizer) as (_, epoch):
        return [epoch() for _ in range(3)]


def check_pasted(codes, holder="variables", optimizer="AdamW"):
    """The first is pasted after one epoch, and the second after another."""
    expected = twin(optimizer)
    with notebook(holder, optimizer) as (variables, epoch):
        before, seen = dict(variables), [epoch()]
        for code in itertools.islice([*codes, ""], 2):
            exec(code, variables)
            seen.append(epoch())
        added = variables.keys() - before.keys()
        assert [one for one in added if not re.fullmatch(OURS, one)] == []
        assert [one for one in before if variables[one] is not before[one]] in ([], ["focal_loss"])
    told = "\n".join(codes)
    torch.testing.assert_close(
        seen, expected, rtol=1e-3, atol=2e-5, msg=lambda why: f"{why}\n{told}"
    )


def test_the_twin_shows_code_that_changes_training():
    for harm in ("cnn.stem.requires_grad_(False)", "dl.generator = t.Generator()"):
        with pytest.raises(AssertionError, match="not close"):
            check_pasted([harm])


@pytest.mark.slow
def test_no_finding_is_left_out():
    sources = "".join(path.read_text() for path in Path(findings.__file__).parent.glob("*.py"))
    assert {id for id, _ in advice("variables")} == set(re.findall(r'\bid="(\w+)"', sources))


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.slow
def test_the_code_runs_wherever_the_objects_can_be_reached(holder):
    code = "\n".join(ast.unparse(ast.parse(one)) for one in running(holder))
    for part in ("channels_last", "prepack", "fold_norm", "onednn_linear", "fused_", ".__class__"):
        assert (part in code) == (holder != "closure")


@pytest.mark.parametrize("holder", HOLDERS)
def test_pasted_once(holder):
    for code in running(holder):
        check_pasted([code], holder)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_pasted_twice(optimizer):
    for code in running("variables"):
        check_pasted([code, code], optimizer=optimizer)


@pytest.mark.slow
def test_pasted_in_pairs():
    for pair in itertools.permutations(running("variables"), 2):
        check_pasted(pair)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_all_pasted_together(optimizer):
    codes = [code for _, code in advice("variables")]
    check_pasted(["\n".join(codes), "\n".join(reversed(codes))], optimizer=optimizer)


def test_a_change_of_precision_is_said_and_left_to_the_user():
    for id, code in advice("variables"):
        if id.startswith("bf16") or (id == "onednn_coverage" and "mkldnn" not in code):
            assert "precision" in code and not ast.parse(code).body
