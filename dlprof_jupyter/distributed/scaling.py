"""`dl.scale`: runs a step under real DDP in every layout of ranks and threads that fits."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd
from torch import distributed, nn

from dlprof_jupyter.base.checks import positive, whole
from dlprof_jupyter.base.errors import ArgumentError, DlprofError, TrialError
from dlprof_jupyter.base.progress import Deadline, announce, checked_budget, progress_bar
from dlprof_jupyter.distributed.job import run_on_ranks
from dlprof_jupyter.distributed.layouts import Layout, cpus_of, layouts_for
from dlprof_jupyter.distributed.on_ranks import Measured, measure
from dlprof_jupyter.distributed.results import ScalingData, scalings
from dlprof_jupyter.formats.loading import merged
from dlprof_jupyter.machine.memory import free_bytes
from dlprof_jupyter.machine.topology import Topology, read_topology
from dlprof_jupyter.trials.copying import names_used_by, snapshot_of
from dlprof_jupyter.trials.timing import speedup_between, typical

_FEWEST_SECONDS, _MOST_SECONDS = 0.3, 6.0
_USABLE_MEMORY = 0.9


def scale(
    step: Callable[[], object],
    model: nn.Module | None = None,
    *,
    layouts: Iterable[tuple[int, int]] | None = None,
    batch: int | None = None,
    resize: Callable[[int], object] | None = None,
    budget: float = 120,
    timeout: float = 180,
) -> ScalingData:
    """Measure a training step for each (ranks, threads) layout, on copies under torchrun.

    Every rank runs the whole step. `resize(n)` sets the step's batch to n, so that strong scaling
    is measured too. `timeout` is the most seconds that one layout may take.
    """
    deadline, timeout = Deadline(checked_budget(budget)), positive("timeout", timeout)
    batch = None if batch is None else whole("batch", batch)
    if resize is not None and not callable(resize):
        raise ArgumentError("resize must be a function that sets the step's batch size.")
    if not distributed.is_available():
        raise DlprofError("This build of torch has no torch.distributed.")
    topology = read_topology()
    wanted = _in_order(layouts_for(topology) if layouts is None else _checked(layouts, topology))
    results: dict[Layout, list[Measured]] = {}
    reasons: dict[Layout, str] = {}
    with snapshot_of(step, _model_of(step, model), resize) as snapshot:
        listed = ", ".join(f"{ranks}×{threads}" for ranks, threads in wanted)
        announce(
            f"Running a copy of the step under torchrun, in layouts {listed}. "
            "Your variables and files stay as they are."
        )
        with progress_bar("Scaling", len(wanted)) as bar:
            for done, layout in enumerate(wanted):
                if reason := _why_not(layout, results, deadline):
                    reasons[layout] = reason
                    continue
                share = deadline.left / (len(wanted) - done) / 3
                seconds = min(max(share, _FEWEST_SECONDS), _MOST_SECONDS, timeout / 4)
                arguments = snapshot, layout.threads, seconds, batch
                cpus = cpus_of(layout, topology) or []
                try:
                    results[layout] = run_on_ranks(measure, arguments, cpus, timeout)
                except TrialError as error:
                    if not results:
                        raise
                    reasons[layout] = str(error)
                bar.update()
    result = summarise(results, reasons, topology)
    scalings.publish(result)
    return result


def summarise(
    results: dict[Layout, list[Measured]], reasons: dict[Layout, str], topology: Topology
) -> ScalingData:
    times = {layout: typical(ranks[0].blocks)[0] for layout, ranks in results.items()}
    base = min(times)
    first = results[base][0]

    def throughput(layout: Layout, ms: float) -> float:
        return layout.ranks / ms * times[base] / base.ranks

    rows = []
    for layout in sorted({*results, *reasons}):
        row: dict[str, Any] = {**layout._asdict(), "problem": reasons.get(layout)}
        if layout in results:
            measured = results[layout][0]
            ms, shortest, longest = typical(measured.blocks)
            alone = times.get(Layout(1, layout.threads), math.nan)
            shared, basis = ms if layout.ranks == 1 else measured.shared_batch_ms, "measured"
            if math.isnan(shared):
                saved = alone * (1 - measured.update_share * ms / alone) * (1 - 1 / layout.ranks)
                shared, basis = max(ms - saved, alone / layout.ranks), "projected"
            cores = layout.ranks * layout.threads / base.threads
            row |= {
                "step_ms": ms,
                "throughput": throughput(layout, ms),
                "low": throughput(layout, longest),
                "high": throughput(layout, shortest),
                "samples_per_s": 1e3 * layout.ranks * (first.batch or math.nan) / ms,
                "weak_efficiency": alone / ms,
                "strong_efficiency": times[base] / shared / cores if base.ranks == 1 else math.nan,
                "strong_basis": basis,
                "peak_bytes": sum(rank.peak_bytes for rank in results[layout]),
            }
        rows.append(row)
    table = pd.DataFrame(rows)
    order = sorted(times, key=lambda layout: times[layout] / layout.ranks)
    best, notes = order[0], []
    if len(order) > 1:
        first_two = ([ms / one.ranks for ms in results[one][0].blocks] for one in order[1::-1])
        if not speedup_between(*first_two).wins:
            notes.append(
                f"There is no clear difference from {order[1].ranks} × {order[1].threads}."
            )
    several = next((results[layout] for layout in order if layout.ranks > 1), [])
    parts = [(rank, one.profile) for rank, one in enumerate(several) if one.profile is not None]
    return ScalingData(
        ranks=best.ranks,
        threads=best.threads,
        table=table[[*table.columns.drop("problem"), "problem"]],
        batch=first.batch,
        profile=merged(list(parts), "dl.scale") if parts else None,
        notes=notes,
        _cpus=cpus_of(best, topology) or [],
        _update_share=results.get(Layout(1, best.threads), [first])[0].update_share,
    )


def _in_order(layouts: list[Layout]) -> list[Layout]:
    """One rank first, to learn its memory; then those that fill the machine, in case time ends."""
    first = max(layouts, key=lambda layout: (-layout.ranks, layout.threads))
    return sorted(set(layouts), key=lambda one: (one != first, -one.ranks * one.threads, one.ranks))


def _why_not(layout: Layout, results: dict[Layout, list[Measured]], deadline: Deadline) -> str:
    if not results:
        return ""
    if not deadline.left:
        return "The budget ran out before it; raise budget."
    one = next(iter(results.values()))[0]
    # DDP keeps a second copy of the gradients, in its buckets.
    needed = layout.ranks * (one.peak_bytes + one.gradient_bytes)
    if layout.ranks > 1 and needed > _USABLE_MEMORY * (free := free_bytes()):
        return f"It needs about {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free."
    return ""


def _checked(layouts: Any, topology: Topology) -> list[Layout]:
    try:
        pairs = [(ranks, threads) for ranks, threads in layouts]
    except (TypeError, ValueError):
        pairs = []
    if not pairs:
        raise ArgumentError("layouts must list (ranks, threads) pairs, as in [(1, 2), (2, 1)].")
    checked = [Layout(whole("ranks", ranks), whole("threads", threads)) for ranks, threads in pairs]
    for layout in checked:
        if cpus_of(layout, topology) is None:
            raise ArgumentError(
                f"{layout.ranks} ranks × {layout.threads} threads do not fit: {topology.usable} "
                f"cores are usable, {topology.cores_per_socket} on a socket."
            )
    return checked


def _model_of(step: Any, model: Any) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if model is not None:
        raise ArgumentError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    names = names_used_by(step) | getattr(getattr(step, "__self__", None), "__dict__", {})
    for function in [value for value in names.values() if hasattr(value, "__code__")]:
        names = names_used_by(function) | names
    found = {
        value: name
        for name, value in names.items()
        if isinstance(value, nn.Module) and any(one.requires_grad for one in value.parameters())
    }
    inner = {part for module in found for part in module.modules() if part is not module}
    outermost = [module for module in found if module not in inner]
    if len(outermost) != 1:
        seen = " and ".join(found[module] for module in outermost) or "no trainable module"
        raise ArgumentError(f"The step uses {seen}. Name the one to train: model=, or --model.")
    return outermost[0]
