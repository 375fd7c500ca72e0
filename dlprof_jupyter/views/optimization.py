"""The Optimization view: the before and after, every trial, and the code of the winner."""

from collections.abc import Iterator

from dlprof_jupyter.base.units import duration, is_known
from dlprof_jupyter.optimization.outcomes import Outcome, SearchResult, Trial
from dlprof_jupyter.optimization.report import OptimizationReport, optimizations
from dlprof_jupyter.profiles.profile import ModelIdentity
from dlprof_jupyter.views.blocks import (
    Block,
    Chart,
    Code,
    Columns,
    Figure,
    Figures,
    Heading,
    Link,
    Table,
    Text,
    ViewOptions,
    first_columns,
    table_of,
)
from dlprof_jupyter.views.charts import Bar, bar_chart
from dlprof_jupyter.views.theme import ACCENT, ink

_COLUMNS: Columns = {
    **dict.fromkeys(("Remedy", "Outcome")),
    "Speed-up": lambda ratio: _ratio(ratio),
    "Interval": None,
    **dict.fromkeys(("Before", "After"), duration),
    **dict.fromkeys(("Against", "Detail")),
}
_UNTRIED = (Outcome.NOT_APPLICABLE, Outcome.NOT_ALLOWED)
_FINAL = (Outcome.CONFIRMED, Outcome.NOT_CONFIRMED)


def optimization(report: OptimizationReport, options: ViewOptions) -> Iterator[Block]:
    found = report.found
    yield from _headline(found)
    if found.plan and (proof := found.proof):
        times = (("Before", proof.baseline_ms), ("After", proof.candidate_ms))
        bars = [
            Bar(name, duration(ms), [(ms, colour, f"{duration(ms)} a step")])
            for (name, ms), colour in zip(times, (ink(options.dark).muted, ACCENT), strict=True)
        ]
        caption = f"Measured in {proof.rounds} alternating rounds, in two processes."
        yield Chart("Step time", caption, bar_chart(bars, options.dark))
    yield from _trials_table(found, brief=False)
    yield from _advice(found)
    if found.plan:
        yield Heading("The same as code")
        yield Code(report.code)
    if idle := _ending_in(found, Outcome.NOT_APPLICABLE):
        rows = ((_name(one), one.detail) for one in idle)
        yield table_of("Not applicable", "", dict.fromkeys(("Remedy", "Why")), rows, (0,))


def summary(report: OptimizationReport) -> Iterator[Block]:
    found = report.found
    yield from _headline(found)
    yield from _trials_table(found, brief=True)
    for trial in _ending_in(found, Outcome.FAILED, Outcome.DIFFERENT):
        yield Text(f"{_name(trial)}: {trial.detail}")
    if idle := _ending_in(found, Outcome.NOT_APPLICABLE):
        yield Text(f"Not applicable (.trials says why): {', '.join(map(_name, idle))}.")
    yield from _advice(found)


def evidence_for(remedy: str, models: list[ModelIdentity]) -> tuple[list[Block], bool]:
    """What the latest search on one of these models says of a remedy, and whether it settled it."""
    report = next((one for one in reversed(optimizations.recent) if one.model in models), None)
    trials = [one for one in report.found.trials if remedy in _added(one)] if report else []
    if not trials:
        return [], False
    # The gain of a combination is not this remedy's own, so a trial that adds only it comes first.
    trial = min(reversed(trials), key=lambda one: len(_added(one)))
    if trial.outcome is Outcome.NOT_ALLOWED:
        return [Text(f"dl.optimize was not allowed to try {remedy}: {trial.detail}")], False
    beside = f", on top of {', '.join(trial.against)}" if trial.against else ""
    figures = [Figure("Outcome", str(trial.outcome))]
    if timing := trial.timing:
        figures.append(Figure("Step before", duration(timing.baseline_ms)))
        figures.append(Figure("Step after", duration(timing.candidate_ms)))
        figures.append(Figure("Speed-up", _ratio(timing.ratio), _interval(trial)))
    tried = f"The latest dl.optimize run on this model tried {', '.join(_added(trial))}{beside}:"
    blocks: list[Block] = [Text(tried), Figures("", figures)]
    if trial.detail:
        blocks.append(Text(trial.detail))
    if report is optimizations.latest:
        blocks.append(Link("Show the trial", optimizations.kind))
    return blocks, trial.outcome is not Outcome.OUT_OF_TIME


def _ending_in(found: SearchResult, *outcomes: Outcome) -> list[Trial]:
    return [trial for trial in found.trials if trial.outcome in outcomes]


def _headline(found: SearchResult) -> Iterator[Block]:
    if found.plan and (proof := found.proof):
        yield Text(
            f"{proof} faster: {duration(proof.baseline_ms)} → {duration(proof.candidate_ms)} a "
            f"step, with {', '.join(found.plan)}.",
            "verdict",
        )
        yield Text(f"Results agree within {found.tolerance}. Nothing changes before .apply().")
    else:
        yield Text("No remedy made this step clearly faster.", "verdict")
    yield from map(Text, found.notes)
    if _ending_in(found, Outcome.OUT_OF_TIME):
        yield Text("The budget ran out before every remedy was tried.", "warning")


def _advice(found: SearchResult) -> Iterator[Block]:
    if withheld := _ending_in(found, Outcome.NOT_ALLOWED):
        yield Heading("Worth trying, if you allow it")
        yield from (Text(f"{_name(trial)}: {trial.detail}") for trial in withheld)


def _added(trial: Trial) -> list[str]:
    return [name for name in trial.remedies if name not in trial.against]


def _name(trial: Trial) -> str:
    return "All that were kept" if trial.outcome in _FINAL else ", ".join(_added(trial))


def _ratio(ratio: float | None) -> str:
    return f"{ratio:.2f}×" if is_known(ratio) else ""


def _interval(trial: Trial) -> str:
    timing = trial.timing
    return f"{timing.low:.2f} to {timing.high:.2f}" if timing and is_known(timing.high) else ""


def _trials_table(found: SearchResult, brief: bool) -> Iterator[Table]:
    trials = [trial for trial in found.trials if trial.outcome not in _UNTRIED]
    rows = []
    for place, trial in enumerate(trials):
        name, t = _name(trial), trial.timing
        earlier = (one for one in trials[:place] if _name(one) == name)
        if any(len(one.against) > len(trial.against) for one in earlier):
            name += ", alone"
        ratio, *times = (t.ratio, t.baseline_ms, t.candidate_ms) if t else (None, None, None)
        against = f"on top of {', '.join(trial.against)}" if trial.against else None
        rows.append(
            (name, str(trial.outcome), ratio, _interval(trial), *times, against, trial.detail)
        )
    if rows:
        caption = "Each remedy is timed on top of those kept before it."
        yield table_of(
            "Trials", caption, first_columns(_COLUMNS, 6 if brief else None), rows, (0, 2)
        )
