"""The Optimization view: the before and after, every trial, and the code of the winner."""

from collections.abc import Iterator

from dlprof_jupyter.base.units import duration, is_known, rate
from dlprof_jupyter.optimization.outcomes import (
    BatchSizes,
    Extent,
    Outcome,
    SearchResult,
    Trial,
    notes_of,
)
from dlprof_jupyter.optimization.report import ModelReport, OptimizationReport, optimizations
from dlprof_jupyter.profiles.profile import ModelIdentity
from dlprof_jupyter.trials.timing import Speedup
from dlprof_jupyter.views.blocks import (
    Action,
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
from dlprof_jupyter.views.charts import Bar, Point, bar_chart, line_chart
from dlprof_jupyter.views.theme import ACCENT, PHASE_COLOURS, ink

_COLUMNS: Columns = {
    **dict.fromkeys(("Remedy", "Outcome")),
    "Speed-up": lambda ratio: _ratio(ratio),
    "Interval": None,
    **dict.fromkeys(("Before", "After"), duration),
    **dict.fromkeys(("Against", "Detail")),
}
_UNTRIED = (Outcome.NOT_APPLICABLE, Outcome.NOT_ALLOWED)
_EXPLAINED = (Outcome.FAILED, Outcome.DIFFERENT, Outcome.TOO_COSTLY, Outcome.NOT_CONFIRMED)
_TIME_OF = {
    Extent.WHOLE: "Time of the job",
    Extent.EXTRAPOLATED: "Estimated time of the job",
    Extent.FIRST_STEPS: "Time of the first steps",
}
_FINAL = (Outcome.CONFIRMED, Outcome.NOT_CONFIRMED)


def optimization(report: OptimizationReport, options: ViewOptions) -> Iterator[Block]:
    yield from _headline(report)
    if report.remedies:
        yield Text(f"The remedies are {'applied' if report.is_applied else 'not applied'}.")
        yield Action("Undo", "undo") if report.is_applied else Action("Apply", "apply")
    if proof := report.proof:
        times = (("Before", proof.baseline_ms), ("After", proof.candidate_ms))
        bars = [
            Bar(name, duration(ms), [(ms, colour, duration(ms))])
            for (name, ms), colour in zip(times, (ink(options.dark).muted, ACCENT), strict=True)
        ]
        title = _TIME_OF[report.job.extent] if report.job else "Step time"
        yield Chart(title, "Measured in turns, in two processes.", bar_chart(bars, options.dark))
    yield from _trials_tables(report, brief=False)
    for model in report.models:
        if any(trial.loss for trial in model.found.trials):
            yield _quality_chart(report, model, options)
            yield _quality_table(report, model)
    yield from _advice(report)
    if sizes := report.batch_sizes:
        yield _batch_sizes_chart(sizes, options)
    if report.remedies:
        yield Heading("The same as code")
        yield Code(report.code)
    if idle := _ending_in(report, Outcome.NOT_APPLICABLE):
        rows = ((name, trial.detail) for name, trial in idle)
        yield table_of("Not applicable", "", dict.fromkeys(("Remedy", "Why")), rows, (0,))


def summary(report: OptimizationReport) -> Iterator[Block]:
    yield from _headline(report)
    if report.remedies:
        yield Text(
            "The remedies are applied." if report.is_applied else "Nothing changes before .apply()."
        )
    yield from _trials_tables(report, brief=True)
    for model in report.models:
        if any(trial.loss for trial in model.found.trials):
            yield _quality_table(report, model)
    for name, trial in _ending_in(report, *_EXPLAINED):
        yield from [Text(f"{name}: {trial.detail}")] if trial.detail else []
    if idle := dict.fromkeys(_name(one) for _, one in _ending_in(report, Outcome.NOT_APPLICABLE)):
        yield Text(f"Not applicable (.trials says why): {', '.join(idle)}.")
    yield from _advice(report)


def evidence_for(remedy: str, models: list[ModelIdentity]) -> tuple[list[Block], bool]:
    """What the latest search on one of these models says of a remedy, and whether it settled it."""
    searches = ((r, one) for r in reversed(optimizations.recent) for one in r.models)
    report, model = next(((r, one) for r, one in searches if one.identity in models), (None, None))
    trials = [one for one in model.found.trials if remedy in _added(one)] if model else []
    if not trials:
        return [], False
    # The gain of a combination is not this remedy's own, so a trial that adds only it comes first.
    trial = min(reversed(trials), key=lambda one: len(_added(one)))
    if trial.outcome is Outcome.NOT_ALLOWED:
        return [Text(f"dl.optimize was not allowed to try {remedy}: {trial.detail}")], False
    beside = f", on top of {', '.join(trial.against)}" if trial.against else ""
    figures = [Figure("Outcome", str(trial.outcome))]
    if timing := trial.timing:
        what = "Job" if report and report.is_job and trial.outcome in _FINAL else "Step"
        figures.append(Figure(f"{what} before", duration(timing.baseline_ms)))
        figures.append(Figure(f"{what} after", duration(timing.candidate_ms)))
        figures.append(Figure("Speed-up", _ratio(timing.ratio), _interval(trial)))
    tried = f"The latest dl.optimize run on this model tried {', '.join(_added(trial))}{beside}:"
    blocks: list[Block] = [Text(tried), Figures("", figures)]
    if trial.detail:
        blocks.append(Text(trial.detail))
    if report is optimizations.latest:
        blocks.append(Link("Show the trial", optimizations.kind))
    return blocks, trial.outcome is not Outcome.OUT_OF_TIME


def _ending_in(report: OptimizationReport, *outcomes: Outcome) -> list[tuple[str, Trial]]:
    """Each with its name, and its model's if there are several."""
    return [
        (_name(trial) + ("" if trial.outcome in _FINAL else _of(report, model, " on ")), trial)
        for model in report.models
        for trial in model.found.trials
        if trial.outcome in outcomes
    ]


def _of(report: OptimizationReport, model: ModelReport, word: str) -> str:
    return word + model.name if len(report.models) > 1 else ""


def _headline(report: OptimizationReport) -> Iterator[Block]:
    if report.unfinished:
        yield Text(report.unfinished, "verdict")
        return
    if proof := report.proof:
        yield Text(_verdict(report, proof), "verdict")
        yield Text(f"The largest difference in any output was {report.difference:.2g}.")
    else:
        what = "job" if report.is_job else "step"
        yield Text(f"No remedy made this {what} clearly faster.", "verdict")
    if scores := next((m.found.scores for m in reversed(report.models) if m.found.scores), None):
        yield Text(f"Quality went from {scores.before:.4g} to {scores.after:.4g}.")
    if report.job and report.job.went_apart:
        yield Text(
            "The two runs soon fed the model other inputs, as when generate picks another token "
            "or data is drawn without a seed. Later outputs were not compared."
        )
    yield from (Text(note) for model in report.models for note in notes_of(model.found))
    if _ending_in(report, Outcome.OUT_OF_TIME):
        yield Text("The budget ran out first. Another call goes on from here.", "warning")


def _verdict(report: OptimizationReport, proof: Speedup) -> str:
    times = f"{duration(proof.baseline_ms)} → {duration(proof.candidate_ms)}"
    changed = (model for model in report.models if model.found.plan)
    means = "; ".join(", ".join(one.found.plan) + _of(report, one, " on ") for one in changed)
    if report.job is None:
        return f"{proof} faster: {times} a step, with {means}."
    figures = f"{times} ({proof.ratio:.2f}×, {proof.low:.2f} to {proof.high:.2f}), with {means}"
    return {
        Extent.WHOLE: f"The whole job: about {figures}.",
        Extent.EXTRAPOLATED: f"The whole job, going by its first steps: about {figures}.",
        Extent.FIRST_STEPS: f"The job's first steps: {figures}. Its length is not known.",
    }[report.job.extent]


def _quality_table(report: OptimizationReport, model: ModelReport) -> Table:
    columns: Columns = {"Candidate": None, "Speed-up": _ratio, "Lost": _share, "Limit": _share}
    rows = [
        (_name(trial), trial.overall, trial.loss.lost, trial.loss.limit, trial.loss.measure)
        for trial in model.found.trials
        if trial.loss
    ]
    caption = "The speed-up is over the original, multiplied from the races that led to it."
    title = f"Lower precision{_of(report, model, ' on ')}"
    return table_of(title, caption, {**columns, "Measure": None}, rows, (0, 1, 2))


def _quality_chart(report: OptimizationReport, model: ModelReport, options: ViewOptions) -> Chart:
    colours = {
        "full precision": ink(options.dark).muted,
        "within the limit": PHASE_COLOURS["optimizer"],
        "loses too much": PHASE_COLOURS["backward"],
    }
    exact, within, beyond = colours.values()
    trials = model.found.trials
    won = [one for one in trials if one.outcome is Outcome.KEPT]
    points = [Point(0, 1, exact, "circle", 8, "The original", "1.00×")]
    for trial in (one for one in trials if one.loss or one in won):
        lost, colour, detail = 0.0, exact, _ratio(trial.overall)
        if loss := trial.loss:
            lost, colour = loss.lost, within if loss.lost <= loss.limit else beyond
            detail += f", {loss.measure}: {_share(lost)}"
        is_winner = trial in won[-1:] and bool(model.found.plan)
        marker, size = ("diamond", 14) if is_winner else ("circle", 8)
        place = 100 * min(lost, 1)
        points.append(Point(place, trial.overall, colour, marker, size, _name(trial), detail))
    return Chart(
        f"Speed against quality{_of(report, model, ' on ')}",
        "Each candidate that is faster than the original. The diamond is the one that was kept.",
        line_chart([], points, ("Quality lost (%)", "Speed-up"), options.dark),
        list(colours.items()),
    )


def _share(share: float) -> str:
    return f"{share:.2%}"


def _batch_sizes_chart(sizes: BatchSizes, options: ViewOptions) -> Chart:
    muted = ink(options.dark).muted
    bars = [
        Bar(str(size), rate(speed), [(speed, ACCENT if size == sizes.best else muted, rate(speed))])
        for size, speed in sizes.samples_per_s.items()
    ]
    caption = "A usual batch of the job, cut or repeated, without remedies."
    return Chart("Samples a second, by batch size", caption, bar_chart(bars, options.dark))


def _advice(report: OptimizationReport) -> Iterator[Block]:
    if sizes := report.batch_sizes:
        rates = sizes.samples_per_s
        gain = rates[sizes.best] / rates[sizes.now]
        yield Text(
            f"No batch size from {min(rates)} to {max(rates)} is clearly better than {sizes.now}."
            if sizes.best == sizes.now
            else f"The best batch size is {sizes.best}: the model alone is {gain:.1f}× as fast as "
            f"with {sizes.now}, if no padding is added. That change is yours to make."
        )
    withheld = (one for _, one in _ending_in(report, Outcome.NOT_ALLOWED))
    if lines := dict.fromkeys(f"{_name(trial)}: {trial.detail}" for trial in withheld):
        yield Heading("Worth trying, if you allow it")
        yield from map(Text, lines)


def _added(trial: Trial) -> list[str]:
    """A remedy may also meet itself with other settings."""
    return [name for name in trial.remedies if name not in trial.against] or [trial.remedies[-1]]


def _name(trial: Trial) -> str:
    return "All that were kept" if trial.outcome in _FINAL else ", ".join(_added(trial))


def _ratio(ratio: float | None) -> str:
    return f"{ratio:.2f}×" if is_known(ratio) else ""


def _interval(trial: Trial) -> str:
    timing = trial.timing
    return f"{timing.low:.2f} to {timing.high:.2f}" if timing and is_known(timing.high) else ""


def _trials_tables(report: OptimizationReport, brief: bool) -> Iterator[Table]:
    caption = "Each remedy is timed on top of those kept before it."
    if report.is_job:
        caption += " Those for the model run on a few of the job's batches."
    columns = first_columns(_COLUMNS, 6 if brief else None)
    for model in report.models:
        if rows := _rows(model.found):
            yield table_of(f"Trials{_of(report, model, ' on ')}", caption, columns, rows, (0, 2))


def _rows(found: SearchResult) -> list[tuple[object, ...]]:
    trials = [trial for trial in found.trials if trial.outcome not in _UNTRIED]
    rows: list[tuple[object, ...]] = []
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
    return rows
