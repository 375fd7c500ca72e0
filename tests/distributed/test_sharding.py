from itertools import product

import numpy as np
import pytest
import torch
from pytest import approx

import dlprof_jupyter as dl
from dlprof_jupyter.distributed.placements import Placer
from dlprof_jupyter.distributed.sharding import tables_from
from dlprof_jupyter.distributed.sharding_plan import best_plan
from dlprof_jupyter.distributed.table_costs import LookupModel, fit_lookups, skewed_table
from dlprof_jupyter.simulation.collectives import network_of

MODEL = LookupModel((0.01, 1e-5, 2e-7, 1e-7, 2e-6, 1e-6), (0.05, 3e-5, 1e-6, 2e-7, 4e-6, 2e-6))
NO_LIMITS = [np.inf] * 2


def tables_of(seed, count):
    random = np.random.default_rng(seed)
    sizes = random.integers([2, 2, 1], [17, 8, 30], (count, 3)).tolist()
    return [skewed_table(random, 1 << rows, 1 << width, 64, n, 3) for rows, width, n in sizes]


def with_rows(*rows):
    return tables_from([(count, 1) for count in rows], [[0]] * len(rows))


def test_the_cost_model_recovers_its_rates():
    seen, unseen = tables_of(0, 40), tables_of(1, 10)
    assert fit_lookups(seen, MODEL.times(seen)).times(unseen) == approx(MODEL.times(unseen))


@pytest.mark.parametrize("seed", range(4))
def test_the_search_beats_every_heuristic_and_nears_the_best_of_all(seed):
    tables = tables_of(seed, 9)
    placer = Placer(tables, MODEL.times(tables), NO_LIMITS, network_of(1))
    plan = best_plan(placer, tables, 2, [])
    assert len(plan.table) == 8
    assert plan.table.set_index("name")["projected_ms"]["local_search"] == plan.step_ms
    assert plan.step_ms <= 1.02 * min(map(placer.step_ms, product((0, 1), repeat=9)))


def test_the_heuristics_by_hand():
    found = Placer(with_rows(2, 9, 4, 3), np.ones((4, 2)), NO_LIMITS, None).candidates()
    assert (found["naive"], found["naive_chunk"]) == ((0, 1, 0, 1), (0, 0, 1, 1))
    assert found["size_greedy"] == (1, 0, 1, 1)
    assert found["norm_lookup_greedy"] == (0, 0, 1, 1)


def test_memory_comes_before_speed():
    tables = with_rows(30, 10, 10, 10)
    plan = best_plan(Placer(tables, np.ones((4, 2)), [120, 120], None), tables, 2, [])
    assert plan.placement in {(0, 1, 1, 1), (1, 0, 0, 0)} and plan.step_ms == 6
    assert plan.table["projected_ms"].min() == 4
    with pytest.raises(dl.DlprofError, match="at least 120 bytes"):
        best_plan(Placer(tables, np.ones((4, 2)), [119, 119], None), tables, 2, [])


def test_reuse_factors_of_an_embedding_bags_own_arguments():
    lookups = torch.tensor([5, 5, 5, 7, 9, 9]), torch.tensor([0, 2, 2])
    tables = tables_from([torch.nn.EmbeddingBag(10, 4)], [lookups])
    plan = best_plan(Placer(tables, np.ones((1, 2)), NO_LIMITS, None), tables, 2, [])
    assert list(plan.reuse_factors.iloc[0]) == approx([1 / 3] * 3 + [0] * 14)


@pytest.mark.parametrize(
    ("tables", "indices", "options", "words"),
    [
        ([], [], {}, "0 tables"),
        (3, 4, {}, "must be lists"),
        (["big"], [[0]], {}, "neither an embedding"),
        ([(10, 4)], [[0.5]], {}, "whole numbers"),
        ([(10, 4)], [([1, 2], [0, 5])], {}, "rise from 0"),
        ([(10, 4)], [[10]], {}, "indices from 10"),
        ([(10, 4)] * 2, [[0], [0, 1]], {}, "of one batch"),
        ([(10, 4)], [[0]], {"memory": 50}, "160 bytes"),
        ([(10, 4)], [[0]], {"memory": [500]}, "1 limits for 2"),
        ([(10, 4)], [[0]], {"ranks": 0}, "ranks must"),
    ],
)
def test_bad_arguments_name_their_cause(tables, indices, options, words):
    with pytest.raises(dl.DlprofError, match=words):
        dl.plan_sharding(tables, indices, **options)


def test_a_last_offset_is_no_sample():
    bag = torch.nn.EmbeddingBag(9, 2, include_last_offset=True)
    (table,) = tables_from([bag], [(torch.arange(6), torch.tensor([0, 3, 6]))])
    assert (table.batch, table.pooling) == (2, 3)
