"""The Optimization view: the before and after, every trial, and the code of the winner."""

from collections.abc import Iterator
from typing import Any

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
from dlprof_jupyter.views.units import duration, is_known


def optimization(result: Any, options: ViewOptions) -> Iterator[Block]:
    yield from _headline(result)
    if result.remedies:
        times = (("Before", result.proof.baseline_ms), ("After", result.proof.candidate_ms))
        bars = [
            Bar(name, duration(ms), [(ms, colour, f"{duration(ms)} a step")])
            for (name, ms), colour in zip(times, (ink(options.dark).muted, ACCENT), strict=True)
        ]
        caption = f"Measured in {result.proof.rounds} alternating rounds, in two processes."
        yield Chart("Step time", caption, bar_chart(bars, options.dark))
    yield _trials_table(list(result.trials.itertuples()), brief=False)
    if result.remedies:
        yield Heading("The same as code")
        yield Code(result.code)


def summary(result: Any) -> Iterator[Block]:
    yield from _headline(result)
    trials = list(result.trials.itertuples())
    yield _trials_table([one for one in trials if one.outcome != "not applicable"], brief=True)
    for trial in trials:
        if trial.outcome in ("failed", "different results"):
            yield Text(f"{_name(trial)}: {trial.detail}")
    if idle := [one.remedies for one in trials if one.outcome == "not applicable"]:
        yield Text(f"Not applicable (.trials says why): {', '.join(idle)}.")


def _headline(result: Any) -> Iterator[Block]:
    if result.remedies:
        proof = result.proof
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


def _name(trial: Any) -> str:
    if "confirmed" in trial.outcome:
        return "All that were kept"
    names, before = trial.remedies.split("+"), trial.against.split("+")
    added = ", ".join(name for name in names if name not in before)
    return added + (" alone" if trial.outcome == "faster" else "")


def _trials_table(trials: list[Any], brief: bool) -> Table:
    def cells(trial: Any) -> list[Any]:
        interval = f"{trial.low:.2f} to {trial.high:.2f}" if is_known(trial.high) else None
        return [
            text_cell(_name(trial)),
            text_cell(trial.outcome),
            number_cell(trial.speedup, lambda ratio: f"{ratio:.2f}×" if is_known(ratio) else ""),
            text_cell(interval),
            *(number_cell(ms, duration) for ms in (trial.before_ms, trial.after_ms)),
            text_cell(trial.against.replace("+", ", ") or None),
            text_cell(trial.detail),
        ]

    columns = [
        Column("Remedy", numeric=False, essential=True),
        Column("Outcome", numeric=False, essential=True),
        Column("Speed-up", essential=True),
        Column("Interval", numeric=False),
        *map(Column, ("Before", "After")),
        *(Column(title, numeric=False) for title in ("On top of", "Detail")),
    ][: 6 if brief else None]
    rows = [Row(cells(trial)[: len(columns)]) for trial in trials]
    return Table("Trials", "Each remedy is timed on top of those kept before it.", columns, rows)
