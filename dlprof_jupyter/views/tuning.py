"""The thread search: its verdict, its curve, and the guideline beside the usual advice."""

from collections.abc import Iterator
from itertools import cycle, groupby

from dlprof_jupyter.base.units import count, duration, is_known
from dlprof_jupyter.threads.report import OBJECTIVES, ProcessFindings, TimedSetting, TuningReport
from dlprof_jupyter.views.blocks import (
    Block,
    Chart,
    Code,
    Columns,
    Heading,
    Table,
    Text,
    ViewOptions,
    row_of,
    table_of,
)
from dlprof_jupyter.views.charts import Line, Point, line_chart
from dlprof_jupyter.views.theme import PHASE_COLOURS


def summary(report: TuningReport) -> Iterator[Block]:
    return tuning(report, None)


def tuning(report: TuningReport, options: ViewOptions | None) -> Iterator[Block]:
    if report.current is not None:
        yield Text(_verdict(report, report.current), "verdict")
        yield from (Text(note, "warning") for note in report.notes)
        if winner := report.winner:
            pools = f", inter={winner.inter}" if winner.inter else ""
            where = f"  # in each of {winner.replicas} processes" if winner.replicas > 1 else ""
            yield Code(f"dl.set_threads(intra={winner.intra}{pools}){where}")
        if options is not None:
            yield _curve(report, options.dark)
        yield _trials(report)
        yield from _process(report.process)
    yield table_of(
        "Recommendations",
        f"From the graph's width of {report.width:.2f} and the cores; not measured. Pools help "
        'only under torch.compile(model, backend="dlprof").',
        {"Source": None, "Pools": count, "Threads": count},
        report.recommendations,
        essential=range(3),
    )


def _name(trial: TimedSetting, report: TuningReport) -> str:
    name = f"intra={trial.intra}" + (f" inter={trial.inter}" if trial.inter else "")
    return name if report.objective == "time" else f"{trial.replicas} × {name}"


def _verdict(report: TuningReport, current: TimedSetting) -> str:
    now, speedup = _name(current, report), report.speedup
    if report.challenger is None:
        return f"Keep {now}: these cores allow no other setting."
    other = _name(report.challenger, report)
    if speedup is None:
        return f"Keep {now}: the budget ended before it could be compared with {other}."
    if speedup.wins:
        return f"{other} is faster than {now}: {speedup}, measured."
    if speedup.loses:
        return f"Keep {now}. The next best, {other}, measured {speedup}."
    return f"Keep {now}. Against {other} there is {speedup}."


def _interval(trial: TimedSetting) -> str:
    known = is_known(trial.low_ms)
    return f"{duration(trial.low_ms)} to {duration(trial.high_ms)}" if known else "too few blocks"


def _curve(report: TuningReport, dark: bool) -> Chart:
    lines, points, legend = [], [], []
    colours = cycle(PHASE_COLOURS[name] for name in ("forward", "backward", "optimizer", "loss"))
    for inter, group in groupby(report.trials, key=lambda trial: trial.inter):
        trials, colour = list(group), next(colours)
        legend.append((f"inter={inter or 'automatic'}", colour))
        xs, ys, lows, highs = zip(*((t.intra, *t[3:6]) for t in trials), strict=True)
        lines.append(Line(xs, ys, colour, lows, highs))
        for trial in trials:
            is_best = trial == (report.winner or report.current)
            marker, size = ("diamond", 14) if is_best else ("circle", 7)
            title, detail = _name(trial, report), f"{duration(trial.ms)} ({_interval(trial)})"
            points.append(Point(trial.intra, trial.ms, colour, marker, size, title, detail))
    return Chart(
        "Thread curve",
        f"{OBJECTIVES[report.objective]}, measured, with 95% intervals. The diamond is the "
        "setting to use.",
        line_chart(lines, points, ("Intra-op threads", "ms"), dark),
        legend if len(legend) > 1 else [],
    )


def _trials(report: TuningReport) -> Table:
    columns: Columns = {"Setting": None, "Time": duration, "95% interval": None, "Blocks": count}
    if report.objective == "throughput":
        columns = {**columns, "Steps a second": count}
    rows = []
    for one in report.trials:
        name = _name(one, report)
        rows.append(row_of(columns, (name, one.ms, _interval(one), one.blocks, 1000 / one.ms)))
        # So that 16 threads sort after 2.
        rows[-1].cells[0] = (one.intra, name)
    caption = f"{OBJECTIVES[report.objective]}, measured on a copy."
    if report.objective != "time":
        caption += " A setting is replicas × threads, with all replicas busy."
    return table_of("Settings tried", caption, columns, rows)


def _process(findings: ProcessFindings) -> Iterator[Block]:
    if findings.screened:
        yield Heading("Settings that need a new process")
    if findings.best and findings.speedup and findings.speedup.wins:
        yield Text(f"With {findings.best.name}: a further {findings.speedup}, measured.", "verdict")
    elif findings.best:
        yield Text(f"The most promising, {findings.best.name}, did not clearly win when retried.")
    for where, code in findings.code:
        yield Text(where)
        yield Code(code)
    if tried := [(name, ratio) for name, ratio in findings.screened if is_known(ratio)]:
        yield table_of(
            "",
            "Measured in three rounds each, which is too few for a verdict.",
            {"Option": None, "Speed-up": lambda ratio: f"{ratio:.2f}×"},
            tried,
        )
    if untried := [name for name, ratio in findings.screened if not is_known(ratio)]:
        yield Text(f"Not tried, for lack of time or failing to start: {', '.join(untried)}.")
