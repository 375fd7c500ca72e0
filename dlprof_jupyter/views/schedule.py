"""The operator scheduler: which plan won, what runs where, and how each operator scales."""

from collections.abc import Iterator
from itertools import cycle

from dlprof_jupyter.base.units import count, counted, duration
from dlprof_jupyter.scheduler.planning import Schedule
from dlprof_jupyter.scheduler.policy import Variant
from dlprof_jupyter.scheduler.report import GraphReport, PassReport
from dlprof_jupyter.views.blocks import Block, Chart, Dropdown, Text, ViewOptions, table_of
from dlprof_jupyter.views.charts import Box, Line, Point, box_chart, line_chart
from dlprof_jupyter.views.theme import PHASE_COLOURS, colour_of

_MOST_OPERATORS, _MOST_BOXES, _MOST_ROWS = 60, 1500, 16


def schedule(graphs: list[GraphReport], options: ViewOptions) -> Iterator[Block]:
    chosen = options.choice if options.choice in range(len(graphs)) else None
    place = len(graphs) - 1 if chosen is None else chosen
    graph = graphs[place]
    if len(graphs) > 1:
        yield Dropdown("Graph", [(n, one.name) for n, one in enumerate(graphs)], place)
    if not graph.plans:
        reason = graph.note or "There is nothing to choose between."
        yield Text(f"{graph.name} runs as Dynamo traced it. {reason}", "verdict")
        return
    if graph.chosen is None:
        yield Text(f"{graph.name} runs as Dynamo traced it: no plan was clearly faster.", "verdict")
    else:
        yield Text(f"{graph.name} runs under the plan “{graph.chosen}”.", "verdict")
    if graph.note:
        yield Text(graph.note)
    for one in graph.passes:
        if one.schedule and graph.chosen:
            yield _by_core(one, one.schedule, graph.chosen, graph.cores, options.dark)
    yield table_of(
        "Plans",
        "Median time in the graph, measured while the plans took turns on your first steps.",
        {"Plan": None, "Time": duration, "Rounds": count},
        ((plan.name, plan.ms, plan.rounds) for plan in graph.plans),
    )
    yield from _scaling(graph, options.dark)


def _by_core(one: PassReport, plan: Schedule, variant: Variant, cores: int, dark: bool) -> Chart:
    per_row = -(-cores // _MOST_ROWS)
    boxes = []
    for stage in plan.stages:
        for pool, slots in enumerate(stage):
            first = pool * variant.threads if pool < variant.pools else cores + per_row - 1
            colour = colour_of(one.direction if len(stage) > 1 else "other")
            for slot in slots:
                operator, start, end = one.operators[slot.operator], slot.start_ms, slot.end_ms
                detail = f"{duration(end - start)} on {counted(slot.threads, 'thread')}"
                title = f"{operator.kind} {operator.shapes}"
                rows = range(first // per_row, (first + slot.threads - 1) // per_row + 1)
                boxes += [Box(start, end, y, operator.kind, colour, title, detail) for y in rows]
    boxes = sorted(boxes, key=lambda box: box.left - box.right)[:_MOST_BOXES]
    caption = "A row for each core" if per_row == 1 else f"A row for every {per_row} cores"
    caption += ", and the last for a sibling hardware thread" if variant.sibling else ""
    return Chart(
        f"{one.direction.capitalize()} schedule by core",
        f"{caption}. Projected from each operator's measured time.",
        box_chart(boxes, plan.total_ms, dark),
        [("side by side", colour_of(one.direction)), ("alone", colour_of("other"))],
        full_width=True,
    )


def _scaling(graph: GraphReport, dark: bool) -> Iterator[Block]:
    totals: dict[str, dict[int, float]] = {}
    for one in graph.passes:
        for operator in one.operators:
            name = f"{operator.kind} {operator.shapes} ({one.direction})"
            total = totals.setdefault(name, dict.fromkeys(operator.times, 0.0))
            for threads, ms in operator.times.items():
                total[threads] += ms
    names = sorted(totals, key=lambda name: -totals[name][1])[:_MOST_OPERATORS]
    counts = sorted({threads for name in names for threads in totals[name]})
    if len(counts) > 1:
        lines, points, legend = [], [], []
        for name, colour in zip(names[: len(PHASE_COLOURS)], cycle(PHASE_COLOURS.values())):
            gains = {threads: totals[name][1] / ms for threads, ms in totals[name].items()}
            lines.append(Line(list(gains), list(gains.values()), colour))
            points += [
                Point(n, y, colour, "circle", 7, name, f"{y:.2f}×") for n, y in gains.items()
            ]
            legend.append((name, colour))
        plot = line_chart(lines, points, ("Threads", "Speed-up"), dark)
        yield Chart(
            "How the longest operators scale", "Measured, against one thread.", plot, legend
        )
    yield table_of(
        "Operators by thread count",
        "Measured one at a time. Calls with the same shapes are added up.",
        {"Operator": None, **{counted(n, "thread"): duration for n in counts}},
        ((name, *map(totals[name].get, counts)) for name in names),
        essential=(0, 1, len(counts)),
    )
