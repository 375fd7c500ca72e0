"""The Optimization view: the before and after, every trial, and the code of the winner."""

from collections.abc import Iterator
from typing import Any

from dlprof_jupyter.base.units import duration, is_known
from dlprof_jupyter.views.blocks import (
    Block,
    Chart,
    Code,
    Column,
    Heading,
    Row,
    Table,
    Text,
    ViewOptions,
    number_cell,
    text_cell,
)
from dlprof_jupyter.views.charts import Bar, bar_chart
from dlprof_jupyter.views.theme import ACCENT, ink


def optimization(result: Any, options: ViewOptions) -> Iterator[Block]:
    yield from _headline(result)
    if result.remedies:
        times = (("Before", result._proof.baseline_ms), ("After", result._proof.candidate_ms))
        bars = [
            Bar(name, duration(ms), [(ms, colour, f"{duration(ms)} a step")])
            for (name, ms), colour in zip(times, (ink(options.dark).muted, ACCENT), strict=True)
        ]
        caption = f"Measured in {result._proof.rounds} alternating rounds, in two processes."
        yield Chart("Step time", caption, bar_chart(bars, options.dark))
    tried, idle = _split(result)
    yield _trials_table(tried, brief=False)
    if result.remedies:
        yield Heading("The same as code")
        yield Code(result.code)
    if idle:
        columns = [Column("Remedy", numeric=False, essential=True), Column("Why", numeric=False)]
        rows = [Row([text_cell(one.remedies), text_cell(one.detail)]) for one in idle]
        yield Table("Not applicable", "", columns, rows)


def summary(result: Any) -> Iterator[Block]:
    yield from _headline(result)
    tried, idle = _split(result)
    yield _trials_table(tried, brief=True)
    for trial in tried:
        if trial.outcome in ("failed", "different results"):
            yield Text(f"{_name(trial)}: {trial.detail}")
    if idle:
        names = ", ".join(one.remedies for one in idle)
        yield Text(f"Not applicable (.trials says why): {names}.")


def _split(result: Any) -> tuple[list[Any], list[Any]]:
    trials, is_idle = result.trials, result.trials["outcome"] == "not applicable"
    return list(trials[~is_idle].itertuples()), list(trials[is_idle].itertuples())


def _headline(result: Any) -> Iterator[Block]:
    if result.remedies:
        proof = result._proof
        yield Text(
            f"{proof} faster: {duration(proof.baseline_ms)} → {duration(proof.candidate_ms)} a "
            f"step, with {', '.join(result.remedies)}.",
            "verdict",
        )
        yield Text(f"Results agree within {result.tolerance}. Nothing changes before .apply().")
        yield from (Text(note) for note in result.notes)
    else:
        yield Text("No remedy made this step clearly faster.", "verdict")
    if (result.trials["outcome"] == "out of time").any():
        yield Text("The budget ran out before every remedy was tried.", "warning")


def _name(trial: Any, is_alone: bool = False) -> str:
    if "confirmed" in trial.outcome:
        return "All that were kept"
    names, before = trial.remedies.split("+"), trial.against.split("+")
    return ", ".join(name for name in names if name not in before) + ", alone" * is_alone


def _trials_table(trials: list[Any], brief: bool) -> Table:
    def cells(trial: Any) -> list[Any]:
        earlier = [one for one in trials if one.Index < trial.Index and _name(one) == _name(trial)]
        is_alone = any(len(one.against) > len(trial.against) for one in earlier)
        interval = f"{trial.low:.2f} to {trial.high:.2f}" if is_known(trial.high) else None
        return [
            text_cell(_name(trial, is_alone)),
            text_cell(trial.outcome),
            number_cell(trial.speedup, lambda ratio: f"{ratio:.2f}×" if is_known(ratio) else ""),
            text_cell(interval),
            *(number_cell(ms, duration) for ms in (trial.before_ms, trial.after_ms)),
            text_cell(f"on top of {trial.against.replace('+', ', ')}" if trial.against else None),
            text_cell(trial.detail),
        ]

    columns = [
        Column("Remedy", numeric=False, essential=True),
        Column("Outcome", numeric=False),
        Column("Speed-up", essential=True),
        Column("Interval", numeric=False),
        *map(Column, ("Before", "After")),
        *(Column(title, numeric=False) for title in ("Against", "Detail")),
    ][: 6 if brief else None]
    rows = [Row(cells(trial)[: len(columns)]) for trial in trials]
    return Table("Trials", "Each remedy is timed on top of those kept before it.", columns, rows)
