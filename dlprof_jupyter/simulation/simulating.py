"""`dl.simulate`: rebuilds a step from its parts, and changes them."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import pandas as pd

from dlprof_jupyter.base.checks import positive, whole
from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.base.units import counted, duration
from dlprof_jupyter.formats.loading import PathLike, load
from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.simulation import what_ifs
from dlprof_jupyter.simulation.balance import balance_of
from dlprof_jupyter.simulation.collectives import Network, network_of
from dlprof_jupyter.simulation.engine import OVERHEAD, Playback, Span, play
from dlprof_jupyter.simulation.kernel_models import KernelModels
from dlprof_jupyter.simulation.overheads import (
    SHARED,
    TYPES,
    Overheads,
    overheads_of,
    pooled,
    with_overheads,
)
from dlprof_jupyter.simulation.recorded import RecordedSteps, collectives_of
from dlprof_jupyter.simulation.results import SimulationData, simulations
from dlprof_jupyter.simulation.tasks import Program, Run

_UNEVEN, _RAN_AHEAD = 1.1, 1.05
# Recording has been seen to slow a GPU's host by up to 2.3 times.
_LEAST_HOST_SHARE = 0.25
_HOST_BOUND = 0.2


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
    """Replay one step of a profile or trace as a graph of dependencies, and change it.

    `overheads` is "auto" (the step's own host times), "shared", or other profiles.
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
    runs, measured_ms, notes = recorded.runs, recorded.measured_ms, _notes(profile, recorded)
    models, own_network = KernelModels(recorded.every_program()), recorded.network()
    slowdown = profile.stats.slowdown if profile.stats.slowdown_measured else None
    if shared := _shared(overheads, recorded, notes):
        runs = changed(runs, with_overheads, shared)
    elif slowdown and slowdown > 1:
        runs, measured_ms = _without_recording_cost(runs, slowdown), measured_ms / slowdown
        notes.append(f"Recording made steps {slowdown:.2f}× as long. That is taken off the host.")
    if kernels == "modelled":
        share = models.modelled(runs[0][-1])[1]
        runs = changed(runs, lambda program: models.modelled(program)[0])
        notes.append(f"{share:.0%} of the kernel time is modelled from other shapes.")
    unchanged = play(runs, 0) if shared else play(runs)

    changes = []
    for name, factor in _checked_factors(faster, runs).items():
        runs = changed(runs, what_ifs.with_faster, {name: factor})
        changes.append(f"{name} {factor:g}× as fast")
    for names in _checked_runs(fuse):
        runs = _fused(runs, names)
        changes.append(f"{' + '.join(names)} fused, at best")
    if batch_scale != 1:
        runs = changed(runs, what_ifs.with_batch, batch_scale, models, own_network)
        changes.append(f"{batch_scale:g}× the batch")
    if network is not None or ranks not in (None, recorded.world_size):
        ranks = ranks or (recorded.world_size if own_network or not network else network.ranks)
        runs = _on_ranks(runs, own_network, network, ranks, batch_scale)
        notes += _network_notes(network or own_network, ranks)
        changes.append(f"{counted(ranks, 'rank')}, each with its own batch")
    if bandwidth_scale != 1:
        if not any(collectives_of(run[-1]) for run in runs):
            raise ArgumentError("bandwidth_scale changes collectives, and this step makes none.")
        runs = changed(runs, what_ifs.with_bandwidth, network or own_network, bandwidth_scale)
        changes.append(f"{bandwidth_scale:g}× the bandwidth")
    playback = play(runs, 0 if shared else unchanged.behind_ms) if changes else unchanged

    speedup = unchanged.step_ms / playback.step_ms
    if unchanged.sustained_ms > _RAN_AHEAD * unchanged.step_ms:
        speedup = unchanged.sustained_ms / playback.sustained_ms
        then = f", and {duration(playback.sustained_ms)} with the changes" if changes else ""
        notes.append(
            "The host ran ahead of the device in this step. With the work that it left queued, "
            f"the step takes {duration(unchanged.sustained_ms)}{then}."
        )
    waits = [playback.idle(rank) for rank in range(len(runs))]
    idle = min(waits, key=lambda causes: sum(causes.values()))
    host_ms = sum(one.end - one.start for one in playback.critical_path() if one.cause == OVERHEAD)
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
        kernel_sum_ms=max(kernel_sum(run[-1]) for run in runs),
        overheads=_mean_overheads(runs[0][-1]),
        network=network or own_network,
        speedup=speedup,
        includes_recording=not slowdown and host_ms > _HOST_BOUND * playback.step_ms,
        changes=changes,
        notes=notes,
    )
    simulations.publish(result)
    return result


def critical_path_of(profile: ProfileData) -> tuple[int, pd.DataFrame]:
    """A usual step's number and its path, with nothing changed and nothing published."""
    recorded = RecordedSteps(profile)
    playback = play(recorded.runs)
    path = _table(playback.critical_path(), playback, recorded).assign(lane="path")
    return recorded.chosen, path


def kernel_sum(program: Program) -> float:
    return sum(task.ms for task in program if task.kind in ("kernel", "work", "copy", "collective"))


def changed(runs: list[Run], change: Callable[..., Program], *arguments: Any) -> list[Run]:
    return [[change(program, *arguments) for program in run] for run in runs]


def _notes(profile: ProfileData, recorded: RecordedSteps) -> list[str]:
    notes = ["The trace marks no steps, so all of it is played."] if recorded.is_whole_trace else []
    if (longest := max(recorded.rank_ms)) > _UNEVEN * (shortest := min(recorded.rank_ms)):
        notes.append(
            f"The ranks began or ended this step apart: it took them {shortest:,.1f} to "
            f"{longest:,.1f} ms. The step's time is their median."
        )
    if not recorded.ranks_meet:
        notes.append(
            "The ranks make different numbers of collective calls, so each is played alone, and "
            "the time of a collective includes waiting for the others."
        )
    elif len(recorded.ranks) < recorded.world_size and collectives_of(recorded.runs[0][-1]):
        notes.append(
            f"{len(recorded.ranks)} of {recorded.world_size} ranks were loaded, so the time of a "
            "collective includes waiting for the others."
        )
    if not recorded.on_gpu and profile.events["name"].str.startswith("nccl:", na=False).any():
        notes.append("It ran on a GPU but holds no kernels, so only the host's side is played.")
    return notes


def _shared(given: Any, recorded: RecordedSteps, notes: list[str]) -> Overheads | None:
    given = [given] if isinstance(given, ProfileData) else given
    if isinstance(given, list | tuple) and given and all(isinstance(p, ProfileData) for p in given):
        notes.append("Host overheads come from the profiles that were given.")
        return pooled(overheads_of(RecordedSteps(one).every_program()) for one in given)
    if not isinstance(given, str | os.PathLike) or given not in ("auto", "shared"):
        raise ArgumentError("overheads must be 'auto', 'shared' or a list of profiles.")
    if given == "auto":
        return None
    if not recorded.on_gpu:
        raise ArgumentError("The shared overheads are those of GPU traces; this ran on a CPU.")
    notes.append(
        "Host overheads are shared figures from other machines. On public traces they put the "
        "step a third off on average, and most where the host sets the pace."
    )
    return SHARED


def _checked_factors(faster: Any, runs: list[Run]) -> dict[str, float]:
    if faster is not None and not isinstance(faster, Mapping):
        raise ArgumentError("faster must map names to factors, as in {'aten::mm': 2}.")
    timed = (task for run in runs for task in run[-1] if task.kind != "overhead")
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


def _fused(runs: list[Run], names: Sequence[str]) -> list[Run]:
    fused = changed(runs, what_ifs.with_fused, names)
    if all(old is new for old, new in zip(runs[0][-1], fused[0][-1], strict=True)):
        raise ArgumentError(
            f"fuse names {', '.join(names)}, but the step never calls these one after another as "
            "outermost operators. The Timeline view shows their order."
        )
    return fused


def _without_recording_cost(runs: list[Run], slowdown: float) -> list[Run]:
    """Recording slows the host and not the kernels, so the host gives up all of its cost."""
    recorded = play(runs)
    low = min(_LEAST_HOST_SHARE, 1 / slowdown)
    high = share = 1 / slowdown
    for _ in range(8):
        lighter = changed(runs, what_ifs.with_host_scaled, share)
        miss = play(lighter, recorded.behind_ms).step_ms * slowdown / recorded.step_ms - 1
        if abs(miss) < 0.005:
            break
        low, high = (low, share) if miss > 0 else (share, high)
        share = (low + high) / 2
    return lighter


def _on_ranks(
    runs: list[Run], own: Network | None, given: Network | None, ranks: int, batch: float
) -> list[Run]:
    alone = changed(runs[:1], what_ifs.without_collectives)
    if ranks == 1:
        return alone
    if own is not None:
        return changed(runs[:ranks], what_ifs.with_network, own, given or own, ranks)
    if given is None:
        raise ArgumentError(
            "This step makes no collective calls, so ranks needs network=: a bandwidth in GB/s, "
            "or what measure_network() gives on the result of dl.scale."
        )
    parallel = changed(alone, what_ifs.with_data_parallel, given, ranks, batch)
    if len(parallel[0][-1]) == len(alone[0][-1]):
        raise ArgumentError(
            "ranks needs the sizes of the gradients, and this step shows none. Profile a training "
            "step, with record_shapes=True if it is a trace."
        )
    return parallel


def _network_notes(network: Network | None, ranks: int) -> list[str]:
    if network is None or ranks == 1:
        return []
    if not network._samples:
        return ["The link is known only by its bandwidth, so latency and copies are left out."]
    if ranks != network.ranks:
        return [f"Collectives on {ranks} ranks are projected as a ring, from {network.ranks}."]
    return []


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
