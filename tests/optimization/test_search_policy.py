"""The order and the decisions of the search, with made-up remedies on a clock of their own."""

import math

import pytest

from dlprof_jupyter.base.errors import TrialError
from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.optimization.remedy import Choice, Footprint, NotApplicable, Remedy, Stage
from dlprof_jupyter.optimization.runner import DifferentResults, ReadyCopy
from dlprof_jupyter.optimization.search import RemedySearch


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
    step_seconds = 0.1

    def __init__(self):
        self.now, self.moved, self.alive = 0.0, [], []

    def original(self):
        return ReadyCopy((), None)

    def settings_for(self, remedy, kept):
        if remedy.name == "idle":
            raise NotApplicable("nothing to do")
        return True

    def choice_of(self, remedy, settings):
        return Choice(remedy, settings, f"the export of {remedy.name}")

    def prepare(self, choices, deadline):
        self.now += 1
        self._ms(copy := ReadyCopy(tuple(choices), None))
        self.alive.append(copy)
        return copy

    def rounds(self, *pair):
        def one_round():
            times = tuple(map(self._ms, pair))
            self.now += sum(times) / 1e3
            return times

        return one_round

    def footprint(self, copy, ms):
        return Footprint(ms, 0, 0)

    def dismiss(self, copy):
        if copy.choices:
            self.alive.remove(copy)

    def move_to_new_process(self, copy):
        self.moved.append(copy.names)

    def _ms(self, copy):
        return 100 / math.prod(one.remedy.gain(copy.names) for one in copy.choices)


def searched(*remedies, budget=300, allow=()):
    runner = PlantedRunner()
    search = RemedySearch(runner, Deadline(budget, lambda: runner.now), allow, lambda _: None)
    result = search.run(remedies)
    assert len(runner.alive) <= 1
    return result, [("+".join(one.remedies), one.outcome) for one in result.trials], runner


def test_every_trial_is_listed_and_only_winners_are_kept():
    result, trials, runner = searched(
        remedy("wrong", raises(DifferentResults("off by 2"))),
        remedy("crashes", raises(TrialError("status 3"))),
        remedy("slow", by(0.8)),
        remedy("idle", by(9)),
        remedy("lossy", by(9), side_effect="It rounds."),
        remedy("fast", by(2), stage=Stage.STEP),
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
    assert list(result.plan) == kept


def test_small_gains_are_tried_together_but_not_one_that_lasts():
    lasting = remedy("lasting", by(1.015), lasting_effect="It stays.")
    result, *_ = searched(lasting, remedy("a", by(1.015)), remedy("b", by(1.015)))
    assert list(result.plan) == ["a", "b"]


def test_a_loser_is_tried_again_once_its_helper_is_kept():
    helped = remedy("helped", lambda names: 1.5 if "helper" in names else 0.9, helped_by=["helper"])
    result, *_ = searched(helped, remedy("helper", by(1.2)))
    assert result.proof.ratio == pytest.approx(1.8)


def test_the_proof_keeps_its_share_of_a_short_budget():
    result, trials, runner = searched(*(remedy(name, by(1.2)) for name in "abcdef"), budget=8)
    assert trials[-2][1] == "out of time" and trials[-1][1] == "confirmed"
    assert result.plan and runner.now <= 8
