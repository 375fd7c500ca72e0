"""The Operators, Primitives and Kernels views: a chart, and a table that opens level by level."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from math import nan
from typing import Any

from dlprof_jupyter.analysis.plausibility import share_of
from dlprof_jupyter.base.units import duration, giga_per_second, is_known, percent, rate
from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.views import costliest, headlines
from dlprof_jupyter.views.blocks import Block, Columns, Row, ViewOptions, row_of, table_of
from dlprof_jupyter.views.call_counts import calls_in, shown
from dlprof_jupyter.views.generation import stages_by_operator

_MOST_ROWS, _MOST_CHILDREN, _LONGEST_NAME = 300, 40, 300

# A row of one of the profile's tables, with `ms` as the time that adds up.
_Item = Any


def operators(profile: ProfileData, options: ViewOptions) -> Iterator[Block]:
    whole = profile.wall_ms
    beneath = _grouped(_primitives(profile), lambda call: (call.op, call.op_shapes, call.phase))
    launched = _grouped(_kernels(profile), lambda kernel: (kernel.op, kernel.phase))

    def calls_of(ops: list[_Item]) -> list[Row]:
        calls = beneath.get((ops[0].name, ops[0].shapes, ops[0].phase), [])
        return _rows(calls, lambda call: f"{call.name} {call.problem}", whole, _implementations)

    def shapes_of(ops: list[_Item]) -> list[Row]:
        rows = (
            _rows(ops, _shape_name, whole, _dtypes, calls_of)
            if len(ops[0].shapes or "") > 2
            else []
        )
        kernels = [
            k for phase in {op.phase for op in ops} for k in launched.get((ops[0].name, phase), [])
        ]
        return rows + _rows(kernels, lambda kernel: f"GPU: {kernel.name}", whole, _nothing)

    ops = profile.ops.assign(ms=profile.ops["self_ms"]).astype({"shapes": object})
    ops["shapes"] = ops["shapes"].where(ops["shapes"].notna(), None)
    if len(headlines.operators_of(profile)):
        yield costliest.operators_chart(profile, options)
    yield from stages_by_operator(profile)
    yield table_of(
        "Operators and labels",
        f"Open a row for its shapes, then the calls beneath; {headlines.basis(profile)}.",
        _columns("Operator", "Self time", "Detail"),
        _rows(ops.itertuples(), lambda op: op.name, whole, _label_or_phases, shapes_of, _MOST_ROWS),
    )


def primitives(profile: ProfileData, options: ViewOptions) -> Iterator[Block]:
    whole = headlines.whole_ms(profile)

    def problems_of(calls: list[_Item]) -> list[Row]:
        return _rows(calls, _problem_name, whole, _implementations, callers_of)

    def callers_of(calls: list[_Item]) -> list[Row]:
        return _rows(calls, _caller_name, whole, _layouts)

    yield costliest.primitives_chart(profile, options)
    yield table_of(
        "oneDNN and MKL calls",
        f"Open a row for its problems, then their callers and layouts; {headlines.basis(profile)}.",
        _columns("Primitive", "Time", "Implementation"),
        _rows(_primitives(profile), lambda call: call.name, whole, _implementations, problems_of),
    )
    if len(profile.partitions):
        parts = profile.partitions.assign(ms=profile.partitions["total_ms"], flops=nan, bytes=nan)
        yield table_of(
            "Graph partitions",
            "A partition's time contains its primitives, so do not add the two.",
            _columns("Partition", "Time", "Detail"),
            _rows(parts.itertuples(), lambda part: f"{part.kind}: {part.ops}", whole, _nothing),
        )


def kernels(profile: ProfileData, options: ViewOptions) -> Iterator[Block]:
    whole = profile.wall_ms

    def launchers_of(found: list[_Item]) -> list[Row]:
        return _rows(found, lambda one: _text(one.op) or "(no operator)", whole, _label_or_phases)

    yield costliest.kernels_chart(profile, options)
    yield table_of(
        "GPU kernels",
        "Open a row for the operators that launched it. Streams overlap, so shares can pass 100%.",
        _columns("Kernel", "Time", "Phase"),
        _rows(
            _kernels(profile), lambda k: k.name, whole, _label_or_phases, launchers_of, _MOST_ROWS
        ),
    )


def _primitives(profile: ProfileData) -> Iterable[_Item]:
    calls = profile.primitives
    return calls.assign(name=headlines.primitive_names(calls), ms=calls["total_ms"]).itertuples()


def _kernels(profile: ProfileData) -> Iterable[_Item]:
    found = profile.kernels
    return found.assign(ms=found["total_ms"], flops=nan, bytes=nan, kind="kernel").itertuples()


def _columns(name: str = "Name", time: str = "Time", detail: str = "Detail") -> Columns:
    figures: Columns = {"Share": percent, "Calls": shown, "Per call": duration}
    return {name: None, time: duration, **figures, "GFLOP/s": rate, "GB/s": rate, detail: None}


def _grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> dict[Any, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _rows(
    items: Iterable[_Item],
    name: Callable[[_Item], str],
    whole: float,
    detail: Callable[[list[_Item]], str],
    children: Callable[[list[_Item]], list[Row]] | None = None,
    most: int = _MOST_CHILDREN,
) -> list[Row]:
    """One row for each name, costliest first. Past `most`, the rest share one row."""
    groups = sorted(
        _grouped(items, name).items(),
        key=lambda group: -sum(item.ms for item in group[1] if is_known(item.ms)),
    )
    rows = [
        _row(title, group, whole, detail(group), children(group) if children else [])
        for title, group in groups[:most]
    ]
    if rest := [item for _, group in groups[most:] for item in group]:
        rows.append(_row(f"({len(groups) - most:,} more)", rest, whole, "", []))
    return rows


def _row(name: str, group: list[_Item], whole: float, detail: str, children: list[Row]) -> Row:
    def total(column: str, where: str) -> float:
        known = [getattr(item, column) for item in group if is_known(getattr(item, where))]
        return sum(known) if known else nan

    def speed(amount: str) -> float:
        # A rate from a minor part of the row would be read as the rate of all of it.
        typical = total("ms", amount) >= ms / 2
        return giga_per_second(total(amount, amount), total("total_ms", amount)) if typical else nan

    ms = total("ms", "ms")
    calls = calls_in(group, whole_name=name == getattr(group[0], "name", None))
    figures = ms, share_of(ms, whole), calls, ms / calls if calls else nan
    title = headlines.shortened(name, _LONGEST_NAME)
    return row_of(_columns(), (title, *figures, speed("flops"), speed("bytes"), detail), children)


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _listed(values: Iterable[object]) -> str:
    distinct = [text for text in dict.fromkeys(map(_text, values)) if text]
    return headlines.shortened(", ".join(distinct), 120)


def _shape_name(op: _Item) -> str:
    tensors = str(op.shapes)[1:-1].replace(", []", "").replace("[], ", "")
    return f"{tensors} {op.phase}"


def _problem_name(call: _Item) -> str:
    fused = f" + {call.post_ops}" if call.post_ops else ""
    return f"{call.problem or '(sizes not logged)'} {_text(call.dtype)}{fused}"


def _caller_name(call: _Item) -> str:
    return _text(call.op) or _text(call.layout) or "(operator unknown)"


def _nothing(_: list[_Item]) -> str:
    return ""


def _implementations(calls: list[_Item]) -> str:
    return _listed(call.implementation for call in calls)


def _layouts(calls: list[_Item]) -> str:
    return _listed(call.layout if _text(call.op) else call.implementation for call in calls)


def _dtypes(ops: list[_Item]) -> str:
    return _listed(_text(op.dtypes).partition(",")[0] for op in ops)


def _label_or_phases(ops: list[_Item]) -> str:
    if ops[0].kind == "label":
        return f"label, {duration(sum(op.total_ms for op in ops))} with its contents"
    return _listed(op.phase for op in ops)
