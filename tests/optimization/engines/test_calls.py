import pickle
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from dlprof_jupyter.optimization.engines.calls import (
    NotExportable,
    Outcome,
    Parts,
    digest_of,
    input_names,
    put_together,
)
from dlprof_jupyter.optimization.engines.padding import groups_of
from dlprof_jupyter.optimization.engines.sizes import SizeRules

Pair = namedtuple("Pair", "first second")


@dataclass
class Memory:
    rows: torch.Tensor
    count: int


def test_arguments_are_made_again_with_their_types_and_what_they_share():
    one, shared = torch.ones(2), [torch.zeros(3)]
    args = (Pair(one, OrderedDict(b=shared, a=None)), SimpleNamespace(again=one, same=shared))
    (pair, space), kwargs = Parts(args, {"mode": "fast"}).made_again()
    assert (type(pair), list(pair.second), kwargs) == (Pair, ["b", "a"], {"mode": "fast"})
    assert pair.first is space.again is one
    assert pair.second["b"] is space.same is not shared


def test_a_form_depends_on_all_but_sizes_and_values():
    def form(*args, **kwargs):
        return Parts(args, kwargs).form

    assert form(torch.ones(2), a=1, b=2) == form(torch.zeros(5), a=1, b=2)
    assert form(Memory(torch.ones(2), 2)) == form(Memory(torch.ones(7), 7))
    others = [form(one) for one in (1, True, 1.0, torch.ones(1), torch.ones(1).double(), [1], (1,))]
    assert len({*others}) == len({*map(digest_of, others)}) == len(others)


@pytest.mark.parametrize("value", [np.ones(2), len, lambda: 0, {1, 2}, nn.ReLU(), range(3)])
def test_what_cannot_be_taken_apart_is_named(value):
    with pytest.raises(NotExportable, match=type(value).__name__):
        Parts((value,), {})


def test_changes_to_arguments_are_part_of_the_outcome():
    def remember(memory, features):
        memory.rows, memory.count = torch.cat([memory.rows, features["new"]]), memory.count + 1
        features["total"] = memory.rows.sum()
        return features, memory

    outcome = Outcome(remember, (Memory(torch.ones(2), 2), {"new": torch.ones(1)}), {})
    memory, features = Memory(torch.zeros(5), 5), {"new": (new := torch.ones(1))}
    rows, total = torch.ones(6), torch.tensor(6.0)
    result = put_together(outcome.form, Parts((memory, features), {}), [rows, total], [6])
    assert result[0] is features and result[1] is memory
    assert (memory.rows is rows, memory.count) == (True, 6)
    assert features["new"] is new and features["total"] is total


def test_inputs_are_named_after_the_arguments():
    class Model(nn.Module):
        def forward(self, images, memory=None): ...

    call = Parts((torch.ones(1),), {"memory": Memory(torch.ones(1), 1)})
    assert input_names(Model(), pickle.loads(pickle.dumps(call)).form) == ["images", "memory.rows"]


def test_sizes_fit_only_where_the_rules_hold():
    rules = SizeRules({"b": 0, "n": 1}, ["b", "n", "b", "3"], ["(n <= 8)"], [["b", "n // 2"]], [])
    fit = rules.checker()
    assert fit((5, 7, 5, 3)).shapes == ((5, 3),)
    assert [fit(one) for one in ((5, 9, 5, 3), (5, 7, 4, 3), (5, 7, 5, 4), (0, 7, 0, 3))] == [
        None
    ] * 4


def test_rules_hold_nothing_but_arithmetic():
    with pytest.raises(ValueError, match="not arithmetic"):
        SizeRules({"b": 0}, ["b.real"], [], [], []).checker()


def test_rows_are_grouped_by_length_where_that_pays():
    def groups(*lengths, width=100):
        found = groups_of((torch.arange(width) < torch.tensor(lengths)[:, None]).long())
        return found and [(rows.tolist(), length) for rows, length in found]

    assert groups(10, 100, 12, 98, 1) == [([0, 2, 4], 12), ([1, 3], 100)]
    assert groups(20, 21) == [([0, 1], 21)]
    assert groups(99, 100) is groups(0, 10) is None
    assert groups_of(torch.tensor([[0] * 90 + [1] * 10] * 2)) is None
    assert groups_of(torch.tensor([[2] * 10 + [0] * 90] * 2)) is None
