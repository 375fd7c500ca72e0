"""Schedules and races from planted times."""

import random
from functools import partial

import pytest

from dlprof_jupyter.machine.topology import Topology
from dlprof_jupyter.scheduler import planning, policy
from dlprof_jupyter.scheduler.planning import TimedOperator, best_counts
from dlprof_jupyter.scheduler.policy import Variant, cores_for
from dlprof_jupyter.scheduler.race import Race

plan = partial(planning.plan, costs=policy.IN_NATIVE_CODE)
variants = partial(policy.variants, most_pools=policy.IN_NATIVE_CODE.most_pools)


def operator(ms, after=(), serial=0.2, kind="mm", alone=False):
    times = {n: ms * (serial + (1 - serial) / n) for n in (1, 2, 4, 8, 16, 32, 56)}
    return TimedOperator(kind, frozenset(after), times, alone)


def pools_of(schedule):
    return [[[slot.operator for slot in pool] for pool in stage] for stage in schedule.stages]


def test_towers_go_whole_to_pools_and_the_head_takes_every_core():
    towers = [operator(1, [n - 1] if n % 3 else []) for n in range(6)]
    schedule = plan([*towers, operator(4, [2, 5])], Variant(2, 1, True), 2)
    assert pools_of(schedule) == [[[0, 1, 2], [3, 4, 5]], [[6]]]
    assert schedule.stages[1][0][0].threads == 2


def test_the_critical_path_starts_first():
    graph = [operator(1), operator(1), operator(1), operator(5, [2]), operator(0.1, [0, 1, 3])]
    assert pools_of(plan(graph, Variant(2, 1, False), 2))[0][0][:2] == [2, 3]


def test_a_chain_never_leaves_the_calling_thread():
    chain = [operator(1, [n - 1] if n else []) for n in range(5)]
    for variant in variants(56, None, Topology.uniform(28, 2, 2)):
        assert pools_of(plan(chain, variant, 56)) == [[[0, 1, 2, 3, 4]]]


def test_only_small_operators_go_to_a_sibling():
    graph = [operator(9, serial=0), operator(8, serial=0), operator(0.1, serial=1, kind="add")]
    assert pools_of(plan(graph, Variant(1, 4, True, sibling=True), 4)) == [[[0, 1], [2]]]
    assert not any(one.sibling for one in variants(4, None, Topology.uniform(4)))
    assert not any(one.sibling for one in variants(4, None, Topology.uniform(48, 1, 2, quota=4)))


def test_a_kind_takes_the_best_count_of_its_longest_instance():
    graph = [
        TimedOperator("mm", frozenset(), {1: 8, 2: 4, 4: 3, 8: 5}),
        TimedOperator("mm", frozenset(), {1: 1, 2: 2, 4: 3, 8: 4}),
        TimedOperator("add", frozenset(), {1: 0.010, 2: 0.011, 4: 0.011, 8: 0.012}),
    ]
    assert best_counts(graph, 8) == {"mm": 4, "add": 8}
    assert graph[0].ms(6) == 4


@pytest.mark.parametrize("seed", range(12))
def test_schedules_keep_every_order_and_fit_the_cores(seed):
    chance = random.Random(seed)
    graph = [
        operator(
            chance.choice([0.002, 0.1, 2]),
            chance.sample(range(n), min(n, chance.randrange(3))),
            alone=chance.random() < 0.03,
        )
        for n in range(60)
    ]
    topology = [Topology.uniform(2), Topology.uniform(28, 2, 2), Topology.uniform(68)][seed % 3]
    for variant in variants(topology.usable, None, topology):
        stages = plan(graph, variant, topology.usable).stages
        placed = [slot for stage in stages for pool in stage for slot in pool]
        slots = {slot.operator: slot for slot in placed}
        assert len(placed) == len(slots) == 60
        for n, one in enumerate(graph):
            assert all(slots[e].end_ms <= slots[n].start_ms + 1e-9 for e in one.after)
        for stage in stages:
            widths = [max(slot.threads for slot in pool) for pool in stage if pool]
            assert sum(widths) <= topology.usable + variant.sibling
            assert len(stage) == 1 or not any(graph[s.operator].alone for p in stage for s in p)


def test_each_requested_pool_may_have_intra_threads():
    machine = Topology.uniform(28)
    asked = [(14, None), (14, 2), (28, 2), (1, 2), (99, None), (1, 30)]
    assert [cores_for(*one, machine) for one in asked] == [14, 28, 28, 2, 28, 30]
    assert Variant(2, 14, False) in variants(28, 2, machine)


def raced(forward, backward, seed):
    race, chance = Race(len(forward)), random.Random(seed)
    while turn := race.next_turn():
        turn.forward_ms.append(forward[turn.plan] * chance.lognormvariate(0, 0.03))
        turn.backward_ms.append(backward[turn.plan] * chance.lognormvariate(0, 0.03))
    return race.winner


def test_the_race_counts_the_backward_pass():
    assert {raced([1, 0.5, 1.1], [2, 3, 1.5], seed) for seed in range(20)} == {2}


def test_the_fallback_stays_when_nothing_beats_it():
    assert {raced([1, 1.1, 2], [1, 1.1, 2], seed) for seed in range(20)} == {0}
    assert sum(raced([1, 1, 1], [1, 1, 1], seed) != 0 for seed in range(100)) < 10
