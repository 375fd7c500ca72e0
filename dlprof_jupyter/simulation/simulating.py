"""`dl.simulate`: rebuilds a step from its parts, and changes them."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import pandas as pd

from dlprof_jupyter.base.checks import positive, whole
from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.base.units import counted
from dlprof_jupyter.formats.loading import PathLike, load
from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.simulation import what_ifs
from dlprof_jupyter.simulation.balance import balance_of
from dlprof_jupyter.simulation.collectives import Network, network_of
from dlprof_jupyter.simulation.engine import Playback, Span, play
from dlprof_jupyter.simulation.kernel_models import KernelModels
from dlprof_jupyter.simulation.overheads import (
    SHARED,
    TYPES,
    Overheads,
    overheads_of,
    pooled,
)
from dlprof_jupyter.simulation.recorded import RecordedSteps, collectives_of
from dlprof_jupyter.simulation.results import SimulationData, simulations
from dlprof_jupyter.simulation.tasks import Program

_UNEVEN = 1.1
# Recording has been seen to slow a GPU's host by up to 2.3 times.
_LEAST_HOST_SHARE = 0.25
_HOST_BOUND = 0.8


def simulate(
    profile: ProfileData | PathLike | Iterable[PathLike],
    *,
    step: int | None = None,
    overheads: str | Sequence[ProfileData] = "auto",
    kernels: str = "measured",
    batch_scale: float = 1,
    ranks: int | None = None,
    network: Network | float | None = None,
    bandwidth_scale: float = 1,
    faster: Mapping[str, float] | None = None,
    fuse: Sequence[Sequence[str]] = (),
) -> SimulationData:
    """Predict one step of a profile or trace from its operator order, kernels and overheads.

    `overheads` is "auto" (the other steps, if there are any), "shared", or other profiles.
    `kernels="modelled"` times each kernel from other shapes. The rest are what-ifs: `network` is
    a measured network or a bandwidth in GB/s, `faster` maps names to factors, and `fuse` lists
    runs of operator names.
    """
    if kernels not in ("measured", "modelled"):
        raise ArgumentError(f"kernels must be 'measured' or 'modelled', not {kernels!r}.")
    batch_scale = positive("batch_scale", batch_scale)
    bandwidth_scale = positive("bandwidth_scale", bandwidth_scale)
    ranks = None if ranks is None else whole("ranks", ranks)
    if network is not None and not isinstance(network, Network):
        network = network_of(positive("network, in GB/s,", network))
    if not isinstance(profile, ProfileData):
        profile = load(profile)

    recorded = RecordedSteps(profile, step)
    notes: list[str] = []
    programs = recorded.held_out(recorded.chosen, _shared(overheads, recorded, notes))
    models, own_network = KernelModels(recorded.every_program()), recorded.network()
    measured_ms = recorded.measured_ms[recorded.chosen]
    unprofiled = recorded.unprofiled_ms()
    if recorded.on_gpu and unprofiled > 0:
        programs, measured_ms = _without_recording_cost(programs, unprofiled), unprofiled
        notes.append("Host overheads are scaled to the steps that ran unrecorded.")
    elif unprofiled > 0:
        programs, measured_ms = _slowed(programs, unprofiled / play(programs).step_ms), unprofiled
        notes.append("Times are scaled to the steps that ran unrecorded, so the two agree.")
    elif (longest := max(recorded.rank_ms)) > _UNEVEN * (shortest := min(recorded.rank_ms)):
        notes.append(
            f"The ranks began or ended this step apart: it took them {shortest:,.1f} to "
            f"{longest:,.1f} ms. The measured time is their median."
        )
    if kernels == "modelled":
        pairs = [models.modelled(program) for program in programs]
        programs = [program for program, _ in pairs]
        notes.append(f"{pairs[0][1]:.0%} of the kernel time is modelled from other shapes.")
    if own_network and len(recorded.ranks) < recorded.world_size:
        notes.append(
            f"{len(recorded.ranks)} of {recorded.world_size} ranks were loaded, so the time of a "
            "collective includes waiting for the others."
        )
    unchanged = play(programs)
    is_host_bound = max(map(kernel_sum, programs)) < _HOST_BOUND * unchanged.step_ms
    if recorded.on_gpu and is_host_bound and not unprofiled > 0:
        notes.append(
            "The GPU is often idle, and the host's times include the profiler's own cost, so an "
            "unprofiled step may be much shorter. A longer run under %%dlprof corrects for that."
        )

    changes = []
    for name, factor in _checked_factors(faster, programs).items():
        programs = [what_ifs.with_faster(program, {name: factor}) for program in programs]
        changes.append(f"{name} {factor:g}× as fast")
    for names in _checked_runs(fuse):
        programs = [what_ifs.with_fused(program, names) for program in programs]
        changes.append(f"{' + '.join(names)} fused, at best")
    if batch_scale != 1:
        programs = [what_ifs.with_batch(one, batch_scale, models, own_network) for one in programs]
        changes.append(f"{batch_scale:g}× the batch")
    if network is not None or ranks not in (None, recorded.world_size):
        ranks = ranks or (recorded.world_size if own_network or not network else network.ranks)
        programs = _on_ranks(programs, own_network, network, ranks, batch_scale)
        notes += _network_notes(network or own_network, ranks)
        changes.append(f"{counted(ranks, 'rank')}, each with its own batch")
    if bandwidth_scale != 1:
        programs = _with_bandwidth(programs, network or own_network, bandwidth_scale)
        changes.append(f"{bandwidth_scale:g}× the bandwidth")
    playback = play(programs) if changes else unchanged

    idle = min(map(playback.idle, range(len(programs))), key=lambda causes: sum(causes.values()))
    result = SimulationData(
        name=profile.name,
        step=recorded.chosen,
        on_gpu=recorded.on_gpu,
        step_ms=playback.step_ms,
        active_ms=playback.step_ms - sum(idle.values()),
        idle=pd.DataFrame(list(idle.items()), columns=["cause", "total_ms"]),
        critical_path=_table(playback.critical_path(), playback, recorded),
        timeline=_table(playback.spans, playback, recorded),
        by_rank=balance_of(profile),
        measured_ms=measured_ms,
        unchanged_ms=unchanged.step_ms,
        kernel_sum_ms=max(map(kernel_sum, programs)),
        overheads=_mean_overheads(programs[0]),
        network=network or own_network,
        changes=changes,
        notes=notes,
    )
    simulations.publish(result)
    return result


def critical_path_of(profile: ProfileData) -> pd.DataFrame:
    """Of a middle step, with nothing changed and nothing published."""
    recorded = RecordedSteps(profile)
    playback = play(recorded.held_out(recorded.chosen, None))
    return _table(playback.critical_path(), playback, recorded).assign(lane="path")


def kernel_sum(program: Program) -> float:
    return sum(task.ms for task in program if task.kind in ("kernel", "work", "copy", "collective"))


def _shared(given: Any, recorded: RecordedSteps, notes: list[str]) -> Overheads | None:
    others = len(recorded.others(recorded.chosen))
    given = [given] if isinstance(given, ProfileData) else given
    if isinstance(given, list | tuple) and given and all(isinstance(p, ProfileData) for p in given):
        notes.append("Host overheads come from the profiles that were given.")
        return pooled(overheads_of(list(RecordedSteps(one).every_program())) for one in given)
    if not isinstance(given, str | os.PathLike) or given not in ("auto", "shared"):
        raise ArgumentError("overheads must be 'auto', 'shared' or a list of profiles.")
    if given == "shared" and not recorded.on_gpu:
        raise ArgumentError("The shared overheads are those of GPU traces; this ran on a CPU.")
    if given == "auto" and others:
        notes.append(f"Host overheads come from {counted(others, 'other step')}.")
    elif not recorded.on_gpu:
        notes.append("Only one step was recorded, so the gaps between operators are its own.")
    else:
        notes.append(
            "Host overheads are shared figures from other machines. Where the host sets the pace "
            "they can be far off; a trace with several steps supplies its own."
        )
        return SHARED
    return None


def _checked_factors(faster: Any, programs: list[Program]) -> dict[str, float]:
    if faster is not None and not isinstance(faster, Mapping):
        raise ArgumentError("faster must map names to factors, as in {'aten::mm': 2}.")
    timed = (task for program in programs for task in program if task.kind != "overhead")
    known = {name for task in timed for name in (task.name, *task.path)}
    for name in faster or {}:
        if name not in known:
            close = get_close_matches(str(name), known, 3, 0.4)
            hint = f" The nearest are {', '.join(close)}." if close else ""
            raise ArgumentError(f"faster names {name!r}, which does no work in this step.{hint}")
    return {name: positive(f"faster[{name!r}]", x) for name, x in (faster or {}).items()}


def _checked_runs(fuse: Any) -> list[Sequence[str]]:
    def is_run(names: Any) -> bool:
        is_list = isinstance(names, list | tuple)
        return is_list and len(names) > 1 and all(isinstance(name, str) for name in names)

    runs = [fuse] if is_run(fuse) else fuse
    if not isinstance(runs, list | tuple) or not all(map(is_run, runs)):
        raise ArgumentError("fuse must list runs of names, as in [('aten::add', 'aten::relu')].")
    return list(runs)


def _slowed(programs: list[Program], factor: float) -> list[Program]:
    return [[replace(task, ms=task.ms * factor) for task in program] for program in programs]


def _without_recording_cost(programs: list[Program], unprofiled_ms: float) -> list[Program]:
    """Recording slows the host and not the kernels, so only overheads shrink until it fits."""

    def scaled(factor: float) -> list[Program]:
        return [
            [replace(one, ms=one.ms * factor) if one.kind == "overhead" else one for one in program]
            for program in programs
        ]

    low, high = _LEAST_HOST_SHARE, 1.0
    for _ in range(8):
        middle = (low + high) / 2
        is_slow = play(scaled(middle)).step_ms > unprofiled_ms
        low, high = (low, middle) if is_slow else (middle, high)
    return scaled(high)


def _on_ranks(
    programs: list[Program], own: Network | None, given: Network | None, ranks: int, batch: float
) -> list[Program]:
    if ranks == 1:
        return [[task for task in programs[0] if task.kind != "collective"]]
    if own is not None:
        return [what_ifs.with_network(one, own, given or own, ranks) for one in programs[:ranks]]
    if given is None:
        raise ArgumentError(
            "This step makes no collective calls, so ranks needs network=: a bandwidth in GB/s, "
            "or what measure_network() gives on the result of dl.scale."
        )
    alone = [task for task in programs[0] if task.kind != "collective"]
    return [what_ifs.with_data_parallel(alone, given, ranks, batch)]


def _network_notes(network: Network | None, ranks: int) -> list[str]:
    if network is None or ranks == 1:
        return []
    if not network._samples:
        return ["The link is known only by its bandwidth, so latency and copies are left out."]
    if ranks != network.ranks:
        return [f"Collectives on {ranks} ranks are projected as a ring, from {network.ranks}."]
    return []


def _with_bandwidth(programs: list[Program], network: Network | None, by: float) -> list[Program]:
    if not collectives_of(programs[0]):
        raise ArgumentError("bandwidth_scale changes collectives, and this step makes none.")
    latencies = {kind: one.latency_ms for kind, one in network._curves.items()} if network else {}

    def changed(ms: float, kind: str) -> float:
        latency = min(ms, latencies.get(kind, 0))
        return latency + (ms - latency) / by

    return [
        [replace(t, ms=changed(t.ms, t.name)) if t.kind == "collective" else t for t in program]
        for program in programs
    ]


def _mean_overheads(program: Program) -> dict[str, float]:
    times = {name: [task.ms for task in program if task.name == name] for name in TYPES}
    return {name: sum(ms) / len(ms) if ms else math.nan for name, ms in times.items()}


def _table(spans: list[Span], playback: Playback, recorded: RecordedSteps) -> pd.DataFrame:
    """Within the step, and with neighbours of one name joined."""
    rows: list[list[Any]] = []
    for span in spans:
        start, end = max(span.start, playback.start), min(span.end, playback.end)
        what = [recorded.ranks[span.rank] or 0, span.lane, span.name, span.cause]
        if end <= start:
            continue
        if rows and rows[-1][:4] == what and start - playback.start - sum(rows[-1][4:]) < 1e-9:
            rows[-1][5] += end - start
        else:
            rows.append([*what, start - playback.start, end - start])
    return pd.DataFrame(rows, columns=["rank", "lane", "name", "cause", "start_ms", "total_ms"])
