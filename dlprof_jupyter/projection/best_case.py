"""`Profile.project`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd
import torch

from dlprof_jupyter.analysis.plausibility import recording_slowdown
from dlprof_jupyter.analysis.step_times import TRUSTED_ESTIMATE, main_steps, steady_steps
from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.base.progress import Deadline, checked_budget
from dlprof_jupyter.machine.cores import count_cores, processor_name
from dlprof_jupyter.machine.thread_counts import checked_count
from dlprof_jupyter.profiles.profile import ProfileData, slowest_rank_of
from dlprof_jupyter.projection.ceilings import measure_ceilings
from dlprof_jupyter.projection.fusion import fusion_table
from dlprof_jupyter.projection.operator_rows import RecordedOperators, Unit, row_of
from dlprof_jupyter.projection.primitive_rows import primitive_rows, rebuilt, seen_inside
from dlprof_jupyter.projection.replay.calls import Replay
from dlprof_jupyter.projection.replay.replayer import OUT_OF_TIME, Replayer
from dlprof_jupyter.projection.replay.stopwatch import time_call
from dlprof_jupyter.projection.results import (
    COLUMNS,
    SLOWER_REPLAYS,
    ProfileWithProjection,
    ProjectionData,
    efficiency_of,
    table_of,
)
from dlprof_jupyter.projection.roofline import Ceilings

_ENOUGH_REPLAYED = 0.9
# Two timings of one call differ by this much.
_NOISE = 1.15


def project(profile: ProfileWithProjection, threads: int | None, budget: float) -> ProjectionData:
    threads = checked_count("threads", threads)
    return _projected(profile, threads, [], Deadline(checked_budget(budget)))


def project_with_curve(profile: ProfileWithProjection, budget: float) -> ProjectionData:
    """Also predicts the step time at enough thread counts to interpolate between them."""
    usable = count_cores().usable
    counts = {usable, *(1 << power for power in range(usable.bit_length()))}
    return _projected(profile, None, sorted(counts, reverse=True), Deadline(budget))


def _projected(
    whole: ProfileWithProjection, threads: int | None, others: list[int], deadline: Deadline
) -> ProjectionData:
    profile = slowest_rank_of(whole)
    _check(profile)
    stated = profile.environment.intra_threads
    own = stated if stated and 0 < stated <= 4 * count_cores().logical else torch.get_num_threads()
    if profile.environment.cpu != processor_name():
        own = min(own, count_cores().usable)
    threads = threads or own
    with Replayer(deadline, max(own, threads, *others)) as replayer:
        by_operator = profile.call_sites["shapes"].notna().any()
        replay = _of_operators if by_operator else _of_log
        projection = replay(profile, replayer, own, threads, others)
        projection.notes = list(_notes(profile, projection, replayer, own))
    if whole.projection is not None:
        projection.step_curve = whole.projection.step_curve | projection.step_curve
    projection.step_ms = projection.step_curve.get(threads, math.nan)
    return projection


def _check(profile: ProfileData) -> None:
    if len(profile.kernels):
        raise ArgumentError("This profile's work ran on a GPU. Use dl.simulate for it.")
    if profile.call_sites["shapes"].notna().any() or len(profile.primitives):
        return
    if profile.ops.empty:
        raise ArgumentError("This profile has no operators or library calls to replay.")
    raise ArgumentError(
        "This profile lacks the arguments of its operators, so they cannot be replayed. "
        "Profile the code again (for a trace, with record_shapes=True)."
    )


def _of_operators(
    profile: ProfileData, replayer: Replayer, own: int, threads: int, others: list[int]
) -> ProjectionData:
    operators = RecordedOperators(profile)
    units = operators.replayed(replayer, own)
    calls = [unit.call for unit in sorted(units, key=lambda u: -u.measured_ms) if unit.call]

    def replays_on(count: int) -> list[Replay | None]:
        results: dict[Any, Any] = replayer.measure(time_call, calls, count, f"Replaying on {count}")
        found = (results.get(unit.call) for unit in units)
        return [result if isinstance(result, Replay) else None for result in found]

    replays = {own: [unit.replay for unit in units]}
    replays[threads] = replays.get(threads) or replays_on(threads)
    ceilings = _ceilings(replayer, threads)
    graph = operators.forward_graph(replayer) if ceilings else []
    replays |= {count: replays_on(count) for count in others if count not in replays}
    rows = (
        row_of(unit, replay.best_ms if replay else None)
        for unit, replay in zip(units, replays[threads], strict=True)
    )
    inside = {
        count: {key: ms for replay in replays[count] if replay for key, ms in replay.primitives}
        for count in (own, threads)
    }
    timings = (seen_inside(profile.primitives, inside[count]) for count in (own, threads))
    as_it_ran = threads == own and profile.environment.cpu == processor_name()
    steps = {count: _step_ms(profile, units, each) for count, each in replays.items()}
    return ProjectionData(
        threads=threads,
        table=_ranked("operators", rows, ceilings, as_it_ran),
        primitives=_ranked(
            "primitives", primitive_rows(profile.primitives, *timings), ceilings, as_it_ran
        ),
        fusions=fusion_table(graph, ceilings) if ceilings else table_of("fusions"),
        ceilings=ceilings,
        step_curve={count: ms for count, ms in sorted(steps.items()) if not math.isnan(ms)},
    )


def _of_log(
    profile: ProfileData, replayer: Replayer, own: int, threads: int, _: list[int]
) -> ProjectionData:
    timings = {count: rebuilt(profile.primitives, replayer, count) for count in {own, threads}}
    ceilings = _ceilings(replayer, threads)
    rows = primitive_rows(profile.primitives, timings[own], timings[threads])
    table = _ranked("primitives", rows, ceilings, as_it_ran=False)
    return ProjectionData(threads=threads, table=table, primitives=table, ceilings=ceilings)


def _ceilings(replayer: Replayer, threads: int) -> Ceilings | None:
    found = replayer.measure(measure_ceilings, ["ceilings"], threads, "Measuring the machine")
    return ceilings if isinstance(ceilings := found["ceilings"], Ceilings) else None


def _ranked(
    kind: str, rows: Iterable[dict[str, Any]], ceilings: Ceilings | None, as_it_ran: bool
) -> pd.DataFrame:
    """Adds up the rows that differ only in where they were called from."""
    identity = list(COLUMNS[kind])[: list(COLUMNS[kind]).index("calls")]
    merged: dict[tuple[Any, ...], dict[str, Any]] = {}
    for row in rows:
        key = (*(row[column] for column in identity), row["note"])
        if (first := merged.setdefault(key, row)) is not row:
            for column in row.keys() - {*identity, "note"}:
                first[column] += row[column]
    for row in merged.values():
        measured, calls = row["measured_ms"], row["calls"]
        row["coverage"] = row["covered_ms"] / measured if measured > 0 else 0.0
        row["efficiency"] = 1 - row["gain_ms"] / measured if row["coverage"] else math.nan
        if row["gain_ms"] < 0:
            _settle_slower_replay(row, as_it_ran)
        if ceilings and calls and row["bytes"] >= 0:
            floor = ceilings.floor(row["flops"] / calls, row["bytes"] / calls, row["dtype"])
            row["floor_ms"], row["bound"] = floor.ms * calls, floor.bound
    return table_of(kind, sorted(merged.values(), key=lambda row: -row["gain_ms"]))


def _settle_slower_replay(row: dict[str, Any], as_it_ran: bool) -> None:
    """A replay that the run itself beat is no best case, and shows nothing to be won."""
    ratio = 1 - row["gain_ms"] / row["measured_ms"] if row["measured_ms"] > 0 else math.inf
    is_level = ratio <= _NOISE
    row["efficiency"] = 1.0 if is_level and row["coverage"] else math.nan
    row["gain_ms"] = 0.0
    if as_it_ran:
        row["projected_ms"] = row["measured_ms"]


def _step_ms(profile: ProfileData, units: list[Unit], replays: list[Replay | None]) -> float:
    """The measured step, plus what each operator gains or loses on the other thread count."""
    steps, change, compared, total = main_steps(profile.steps), 0.0, 0.0, 0.0
    recurring = _recurring(units, len(steps))
    for unit, replay in zip(units, replays, strict=True):
        if _role(unit) not in recurring:
            continue
        total += unit.measured_ms
        if unit.replay and replay:
            # What it takes in place beyond its replay is mostly page faults, which threads do
            # not share out.
            alone = min(unit.site.row.calls * unit.replay.typical_ms, unit.measured_ms)
            change += alone * (replay.typical_ms / unit.replay.typical_ms - 1)
            compared += unit.measured_ms
    is_own = all(unit.replay is replay for unit, replay in zip(units, replays, strict=True))
    if compared < _ENOUGH_REPLAYED * total and not is_own:
        return math.nan
    if profile.stats.step_p50_ms is None:
        measured = (profile.wall_ms - (profile.stats.compile_ms or 0)) / _slowdown_in_steps(profile)
    else:
        measured = profile.stats.step_p50_ms / _slowdown_in_steps(profile)
        change *= steps["total_ms"].sum() / profile.steps["total_ms"].sum() / len(steps)
    return float(measured + change) if measured + change > 0 else math.nan


def _slowdown_in_steps(profile: ProfileData) -> float:
    """What recording added to the median step: nothing, if enough steps ran unrecorded."""
    stats, steps = profile.stats, steady_steps(profile.steps)
    was_recorded = steps["recorded"].any() if len(steps) else (stats.recorded_share or 1) > 0.1
    if not was_recorded or profile.source != "run":
        return 1.0
    if not stats.slowdown_measured and (stats.slowdown or math.inf) > TRUSTED_ESTIMATE:
        return math.nan
    slowdown = recording_slowdown(profile).value
    return 1.0 if slowdown < 1 else slowdown


def _recurring(units: list[Unit], steps: int) -> set[tuple[str, ...]]:
    """What a typical step calls, as against setting up or a final evaluation."""
    calls: dict[tuple[str, ...], float] = defaultdict(float)
    for unit in units:
        calls[_role(unit)] += unit.site.row.calls
    return {role for role, count in calls.items() if count >= steps / 2}


def _role(unit: Unit) -> tuple[str, ...]:
    """Without the shapes, which may differ from step to step."""
    row = unit.site.row
    return row.name, str(row.module), str(row.phase)


def _notes(
    profile: ProfileData, projection: ProjectionData, replayer: Replayer, own: int
) -> Iterator[str]:
    table, there = projection.table, profile.environment
    if (table["note"] == OUT_OF_TIME.reason).any() or not replayer.deadline.left:
        yield (
            f"The budget of {replayer.deadline.seconds:g} s ran out. What was measured is kept, "
            "so projecting again goes on from there."
        )
    yield from replayer.notes()
    if there.cpu is None:
        isa = f" (it states only {there.isa})" if there.isa else ""
        yield (
            f"The file does not name its processor{isa}. Replays are on {processor_name()}; if "
            "that is another one, the efficiency compares two machines."
        )
    elif there.cpu != processor_name():
        yield f"Measured on {there.cpu}, but replayed on {processor_name()}."
    if there.torch not in (None, torch.__version__):
        yield f"Measured with torch {there.torch}, but replayed with {torch.__version__}."
    if there.intra_threads != own:
        stated = f"used {there.intra_threads}" if there.intra_threads else "does not state its"
        yield f"The profile {stated} threads; its efficiency is against a replay on {own}."
    other = table["note"].str.contains("replayed as", na=False)
    if other.any():
        share = table["measured_ms"][other].sum() / projection.measured_ms
        yield f"{share:.0%} of the time was replayed with another implementation than the log's."
    if efficiency_of(table)[1] == SLOWER_REPLAYS:
        yield (
            "Most replays were slower than the run: this is a slower or busier machine, or the "
            "time depends on the values of the inputs."
        )
    if math.isnan(_slowdown_in_steps(profile)):
        yield (
            "Every step was recorded, at an unknown cost, so the real step is not predicted. "
            "Profile more steps, without --full, or use dl.predict."
        )
    if profile.steps["warmup"].any() and len(profile.steps) < 10 and len(profile.ops):
        yield "Measured times include the warm-up step. Profile more steps to see less of it."
