"""The order and the decisions of the search, with made-up remedies on a clock of their own."""

import math
from collections import Counter
from itertools import cycle

import pytest

from dlprof_jupyter.base.errors import TrialError
from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.optimization.equivalence import LOW_PRECISION
from dlprof_jupyter.optimization.outcomes import Loss
from dlprof_jupyter.optimization.remedy import Choice, Footprint, NotApplicable, Remedy, Stage
from dlprof_jupyter.optimization.runner import DifferentResults, ReadyCopy
from dlprof_jupyter.optimization.search import RemedySearch
from dlprof_jupyter.optimization.work_shares import Shares
from dlprof_jupyter.trials.gap import Gap


def remedy(name, gain, **traits):
    """`gain` is a factor, an error to raise, or a function of the other remedies' names."""
    return type(name, (Remedy,), {"name": name, "gain": staticmethod(gain), **traits})()


def by(factor):
    return lambda _: factor


def raises(error):
    def gain(_):
        raise error

    return gain


class PlantedRunner:
    step_seconds, trains, ground = 0.1, False, ()

    def __init__(self):
        self.now, self.moved, self.alive, self.rounds_run = 0.0, [], [], Counter()

    def work_shares(self):
        return Shares(convolutions=0.1, products=0.9)

    def more_careful(self, choice, excess):
        return choice.settings + 1

    def lost_quality(self, copy, deadline):
        if copy.names[-1] == "adjustable":
            copy.loss = Loss("labels flipped", 0.025 / copy.choices[-1].settings, 0.01)
            return "labels flip" if copy.loss.excess > 1 else None
        return "quality falls" if "blunt" in copy.names else None

    def original(self):
        return ReadyCopy((), None)

    def settings_for(self, remedy, kept):
        if remedy.name == "idle":
            raise NotApplicable("nothing to do")
        return True

    def choice_of(self, remedy, settings, kept=()):
        return Choice(remedy, settings, f"the export of {remedy.name}")

    def prepare(self, choices, deadline):
        self.now += 1
        self._ms(copy := ReadyCopy(tuple(choices), None))
        copy.gap = Gap(sum(one.remedy.name != "inert" for one in choices))
        self.alive.append(copy)
        return copy

    def rounds(self, *pair):
        def one_round():
            times = tuple(map(self._ms, pair))
            self.now += sum(times) / 1e3
            self.rounds_run[pair[1].names[-1]] += 1
            return times

        return one_round

    def footprint(self, copy, ms):
        return Footprint(ms, 30 if "graph" in copy.names else 0, 0)

    def dismiss(self, copy):
        if copy.choices:
            self.alive.remove(copy)

    def change_ground(self, ground, copy):
        self.ground = tuple(one.remedy.name for one in ground)
        return copy

    def move_to_new_process(self, copy):
        self.moved.append(copy.names)

    def _ms(self, copy):
        return 100 / math.prod(one.remedy.gain((*self.ground, *copy.names)) for one in copy.choices)


def searched(*remedies, budget=300, allow=(), earlier=None, steps_ahead=None):
    runner = PlantedRunner()
    deadline = Deadline(budget, lambda: runner.now)
    search = RemedySearch(runner, deadline, allow, lambda *_: None, steps_ahead)
    result = search.run(remedies, earlier)
    assert len(runner.alive) <= 1
    return result, [("+".join(one.remedies), one.outcome) for one in result.trials], runner


def test_every_trial_is_listed_and_only_winners_are_kept():
    result, trials, runner = searched(
        remedy("wrong", raises(DifferentResults("off by 2"))),
        remedy("crashes", raises(TrialError("status 3"))),
        remedy("slow", by(0.8)),
        remedy("idle", by(9)),
        remedy("lossy", by(9), side_effect="It rounds."),
        remedy("fast", by(2), saves=Shares(products=0.5)),
    )
    assert trials == [
        ("fast", "kept"),
        ("fast+wrong", "different results"),
        ("fast+crashes", "failed"),
        ("fast+slow", "slower"),
        ("idle", "not applicable"),
        ("lossy", "not allowed"),
        ("slow", "slower"),
        ("fast", "confirmed"),
    ]
    assert result.trials[5].detail == 'It rounds. To try it, pass allow=("lossy",).'
    assert result.artifacts == {"fast": "the export of fast"} and runner.moved == [("fast",)]
    assert result.proof.ratio == pytest.approx(2)


def test_an_allowed_remedy_is_tried():
    result, *_ = searched(remedy("lossy", by(3), side_effect="It rounds."), allow=["lossy"])
    assert list(result.plan) == ["lossy"]


@pytest.mark.parametrize(("gain", "kept"), [(1.8, ["step", "layer"]), (2.5, ["step", "graph"])])
def test_a_remedy_is_raced_in_place_of_those_that_it_excludes(gain, kept):
    graph = remedy("graph", by(gain), stage=Stage.GRAPH, excludes=[Stage.LAYERS])
    result, *_ = searched(graph, remedy("layer", by(2)), remedy("step", by(2), stage=Stage.STEP))
    assert set(result.plan) == set(kept)


def test_small_gains_are_tried_together_but_not_one_that_lasts():
    lasting = remedy("lasting", by(1.015), lasting_effect="It stays.")
    result, *_ = searched(lasting, remedy("a", by(1.015)), remedy("b", by(1.015)))
    assert list(result.plan) == ["a", "b"]


@pytest.mark.parametrize(("gain", "kept"), [(1.2, {"exact", "helper"}), (1, {"rounds"})])
def test_lower_precision_that_ties_with_an_exact_remedy_meets_its_whole_team(gain, kept):
    result, *_ = searched(
        remedy("rounds", by(1.5), tolerance=LOW_PRECISION, excludes=["exact"]),
        remedy("exact", by(1.5)),
        remedy("helper", lambda beside: 1 if "rounds" in beside else gain),
        allow=["rounds"],
    )
    assert set(result.plan) == kept


def test_a_loser_is_tried_again_once_its_helper_is_kept():
    helped = remedy("helped", lambda names: 1.5 if "helper" in names else 0.9, helped_by=["helper"])
    result, *_ = searched(helped, remedy("helper", by(1.2)))
    assert result.proof.ratio == pytest.approx(1.8)


def test_the_proof_keeps_its_share_of_a_short_budget():
    result, trials, runner = searched(*(remedy(name, by(1.2)) for name in "abcdef"), budget=8)
    assert trials[-2][1] == "out of time" and trials[-1][1] == "confirmed"
    assert result.plan and runner.now <= 8


def test_with_nothing_to_prove_the_trials_get_some_of_that_time():
    losers = [remedy(name, by(0.5)) for name in "abcd"]
    _, trials, runner = searched(*losers, remedy("last", by(2)), budget=9)
    assert trials[-2:] == [("last", "kept"), ("last", "confirmed")] and runner.now <= 9


def test_a_remedy_that_had_its_race_is_not_out_of_time_for_want_of_another(monkeypatch):
    prepare, gains = PlantedRunner.prepare, cycle([1.5, 1.05, 0.7])

    def only_once(runner, choices, deadline):
        if runner.rounds_run:
            runner.now += deadline.left
            raise TrialError("it timed out")
        return prepare(runner, choices, deadline)

    monkeypatch.setattr(PlantedRunner, "prepare", only_once)
    _, trials, runner = searched(remedy("noisy", lambda _: next(gains)))
    assert trials == [("noisy", "no clear difference")] and runner.now > 250


def test_what_was_named_comes_first_and_then_the_most_gain_for_each_second():
    _, trials, _ = searched(
        remedy("small", by(1), saves=Shares(convolutions=0.9)),
        remedy("costly", by(1), saves=Shares(products=0.6), trial_cost=4),
        remedy("large", by(1), saves=Shares(products=0.3)),
        remedy("process", by(1), stage=Stage.PROCESS),
        remedy("named", by(1), side_effect="It rounds."),
        allow=["named"],
    )
    assert [name for name, _ in trials] == ["named", "process", "large", "costly", "small"]


def test_a_clear_loser_is_dropped_after_two_rounds():
    _, trials, runner = searched(remedy("bad", by(0.6)), remedy("close", by(0.95)))
    assert trials == [("bad", "slower"), ("close", "slower")]
    assert runner.rounds_run["bad"] == 2 < runner.rounds_run["close"]


def test_a_second_search_goes_on_from_the_first():
    remedies = [remedy(name, by(0.7 if name == "b" else 1.2)) for name in "abcdef"]
    first, *_ = searched(*remedies, budget=8)
    assert "a" in first.plan and "f" not in first.plan
    second, trials, runner = searched(*remedies, budget=30, earlier=first)
    assert list(second.plan) == list("acdef") and ("a+b", "slower") in trials
    assert not runner.rounds_run["a"] and not runner.rounds_run["b"]


def test_a_winner_that_is_no_longer_allowed_is_not_carried_over():
    remedies = [remedy("lossy", by(3), side_effect="It rounds."), remedy("plain", by(2))]
    first, *_ = searched(*remedies, allow=["lossy"])
    assert list(searched(*remedies, earlier=first)[0].plan) == ["plain"]


def test_a_lossy_remedy_that_changes_no_output_was_not_raced():
    _, trials, runner = searched(remedy("inert", by(1), tolerance=LOW_PRECISION))
    assert trials == [("inert", "not applicable")] and not runner.rounds_run


def test_a_winner_that_loses_quality_is_refused():
    result, trials, _ = searched(remedy("blunt", by(3), tolerance=LOW_PRECISION))
    assert trials == [("blunt", "different results")] and not result.plan


def test_one_that_loses_too_much_is_tried_more_carefully():
    adjustable = remedy("adjustable", by(3), tolerance=LOW_PRECISION, stage=Stage.GRAPH)
    result, _, _ = searched(remedy("exact", by(2)), adjustable)
    tries = [one for one in result.trials if one.loss]
    assert [one.outcome for one in tries] == ["different results"] * 2 + ["kept"]
    assert result.plan == {"exact": True, "adjustable": 3}
    assert [one.overall for one in tries] == pytest.approx([6] * 3)


@pytest.mark.parametrize(("between", "plan"), [(0.008, 4), (0.02, 16)])
def test_after_too_much_care_one_in_between_is_tried(monkeypatch, between, plan):
    def lost_quality(_, copy, deadline):
        lost = {1: 0.16, 4: between, 16: 0.001}[copy.choices[-1].settings]
        copy.loss = Loss("labels flipped", lost, 0.01)
        return "labels flip" if lost > 0.01 else None

    monkeypatch.setattr(PlantedRunner, "lost_quality", lost_quality)
    monkeypatch.setattr(PlantedRunner, "more_careful", lambda _, choice, excess: round(excess))
    monkeypatch.setattr(
        PlantedRunner,
        "_ms",
        lambda _, copy: math.prod([100, *(0.2 + one.settings / 50 for one in copy.choices)]),
    )
    monkeypatch.setattr(Gap, "__eq__", lambda *_: False)
    result, trials, _ = searched(
        remedy("adjustable", by(3), tolerance=LOW_PRECISION, stage=Stage.GRAPH)
    )
    assert result.plan == {"adjustable": plan} and len(trials) == 4


@pytest.mark.parametrize(
    ("gain", "plan", "outcomes"),
    [(3, "engine", ["kept", "not applicable"]), (1.2, "layers", ["kept", "kept", "slower"])],
)
def test_layers_are_tried_only_against_an_engine_that_gains_little(gain, plan, outcomes):
    traits = {"takes_all_calls": lambda *_: True, "leaves_of": lambda *_: None}
    engine = remedy("engine", by(gain), stage=Stage.ENGINE, **traits)
    result, trials, _ = searched(remedy("layers", by(1.5)), engine)
    assert [*result.plan] == [plan] and [outcome for _, outcome in trials[:-1]] == outcomes


def test_one_name_allows_a_precision_in_every_engine():
    engines = [remedy(name, by(2), side_effect="It rounds.", consent="int8") for name in "ab"]
    assert searched(*engines)[1] == [("int8", "not allowed")]
    assert [*searched(*engines, allow=["int8"])[0].plan] == ["a", "b"]


@pytest.mark.parametrize(("steps", "outcome"), [(500, "not worth its set-up"), (700, "kept")])
def test_compiling_must_pay_within_the_job(steps, outcome):
    _, trials, _ = searched(
        remedy("graph", by(2), stage=Stage.GRAPH, sets_up_in_calls=True), steps_ahead=steps
    )
    assert trials == [("graph", outcome)]


@pytest.mark.parametrize(("later_gain", "is_kept"), [(1, False), (1.1, True)])
def test_small_gains_are_judged_on_steady_ground_which_must_then_win_by_itself(later_gain, is_kept):
    heap = remedy(
        "heap",
        lambda names: later_gain if "small" in names else 1,
        stage=Stage.PROCESS,
        steadies_times=True,
    )
    hidden_by_luck = remedy("small", lambda names: 1.05 if "heap" in names else 1.03)
    result, trials, runner = searched(heap, hidden_by_luck)
    assert trials[1] == ("small", "kept") and result.trials[1].timing.ratio == pytest.approx(1.05)
    assert ("heap" in result.plan, runner.ground) == (is_kept, ())
    assert result.proof.ratio == pytest.approx(1.05 * 1.1 if is_kept else 1.03)
