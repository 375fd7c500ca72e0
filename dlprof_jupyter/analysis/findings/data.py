"""Waiting for batches, and what the workers that make them take from the model."""

import math
import re
from collections.abc import Callable

from dlprof_jupyter.analysis.findings.finding import Finding
from dlprof_jupyter.analysis.findings.prepared_profile import PreparedProfile, matches, total
from dlprof_jupyter.analysis.findings.snippets import variable
from dlprof_jupyter.base.units import duration
from dlprof_jupyter.profiles.facts import Loader

_FEWEST_SAMPLES, _MOST_LISTED = 20, 4
_STREAM, _PERSISTENT = "IterableDataset", "persistent_workers=True"
_FORKED = ', multiprocessing_context="fork"'
_UNNAMED = "# `loader` stands for yours. If a framework makes it, give it these options instead.\n"
_SHARDING = "# Each worker must yield only its share: see torch.utils.data.get_worker_info().\n"
_BATCHES_ONCE = """\
# Makes the batches once, if the stream ends and fits in memory. Shuffle and augment afterwards.
{0} = list({0})"""
_CACHE = """\
# Keeps each item after its first use, so apply random augmentation afterwards.
class Cached(torch.utils.data.Dataset):
    def __init__(self, dataset):
        self.dataset, self.items = dataset, {}

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        if index not in self.items:
            self.items[index] = self.dataset[index]
        return self.items[index]

"""
_SLICES = """\
# Index the tensors once for each batch, instead of once for each item.
{0} = torch.utils.data.DataLoader({0}.dataset, sampler={0}.batch_sampler, batch_size=None)"""
_HINTS = {
    "reading": "Keep the files in memory or on a local disk.",
    "decoding": "Decode once and keep the result, or use a faster decoder.",
    "transforms": "Transform whole batches, or do the fixed transforms once.",
    "collating": "Have the dataset return whole batches.",
}


def data_wait(run: PreparedProfile) -> Finding | None:
    fetches = run.profile.ops[matches(run.profile.ops["name"], r"^enumerate\(DataLoader\)")]
    in_workers = total(fetches[matches(fetches["name"], "_MultiProcessing")])
    in_process = total(fetches) - in_workers
    ms = run.phases.get("data", 0)
    restarted = [
        one for one in run.setup.loaders if one.workers and one.starts > 2 and not one.persistent
    ]
    if len(fetches) and not restarted:
        # Starting the workers once is warm-up.
        ms = min(ms, total(fetches))
    # A GPU that is still busy with the last batch is not waiting.
    ms = min(ms, run.whole_ms - (run.stats.device_busy_ms or 0))
    if not run.exceeds(ms, 0.2) or not run.exceeds(run.saving(ms), 0.1):
        return None
    if in_process > ms / 2 or not (in_workers or _with_workers(run)):
        loaders = [one for one in run.setup.loaders if not one.workers]
        detail, code = _split(run), _faster(run, loaders or [Loader(dataset="")])
    elif restarted:
        starts = sum(one.starts for one in restarted)
        detail = f"The workers are started anew for each pass, {starts:,} times in all."
        code = _for_each(
            restarted, lambda one: _rebuilt(one, f"num_workers={one.workers}, {_PERSISTENT}")
        )
    else:
        detail = "Workers make the batches. Profile with num_workers=0 to see what takes them long."
        code = _faster(run, _with_workers(run) or [Loader(dataset="")])
    return Finding(
        id="data_wait",
        title="Wait less for data",
        evidence=f"Fetching batches takes {run.amount(ms)}. {detail}".strip(),
        saving_ms=run.saving(ms, 0.5),
        method="half of the wait",
        code=code,
    )


def competing_workers(run: PreparedProfile) -> Finding | None:
    loaders, busy = _with_workers(run), _worker_cores(run)
    threads, cores = run.machine.intra_threads, run.machine.usable_cores
    if not (loaders and threads and cores) or busy < 0.2 or threads + busy <= cores:
        return None
    computing = sum(run.phases.get(phase, 0) for phase in ("forward", "backward", "optimizer"))
    queued = run.usage.queued_ms
    if not run.exceeds(computing, 0.3) or (queued is not None and not run.exceeds(queued, 0.05)):
        return None
    # The workers cannot have cost more than they used; other programs cause the rest of the wait.
    caused = min(queued or 0, run.usage.worker_cpu_ms or 0)
    left = cores - math.ceil(busy)
    waited = "" if queued is None else f" The main thread waits {run.amount(queued)} for a core."
    return Finding(
        id="competing_workers",
        title="Stop the data workers from taking the model's cores",
        evidence=(
            f"The workers keep {busy:.1f} of the {cores} cores busy "
            f"({duration(run.usage.worker_cpu_ms or 0)} of CPU time), and the model asks for "
            f"{threads}.{waited}"
        ),
        saving_ms=math.nan if queued is None else run.saving(caused, 1 / 3),
        method=None if queued is None else "a third of the wait for a core that they can cause",
        code=(
            f"torch.set_num_threads({left})"
            if left >= max(1, cores / 2)
            else _for_each(loaders, lambda one: _rebuilt(one, "num_workers=0"))
        ),
    )


def _with_workers(run: PreparedProfile) -> list[Loader]:
    return [one for one in run.setup.loaders if one.workers]


def _worker_cores(run: PreparedProfile) -> float:
    # Workers run on while the profiler pauses the run.
    return (run.usage.worker_cpu_ms or 0) / (run.profile.wall_ms + (run.stats.paused_ms or 0))


def _split(run: PreparedProfile) -> str:
    samples = run.setup.data_samples
    number = sum(samples.values())
    if number < _FEWEST_SAMPLES:
        return ""
    ranked = sorted(samples, key=samples.__getitem__, reverse=True)
    if ranked == ["other"]:
        return f"By {number:,} stack samples, it is most often in {run.setup.data_hotspot}."
    parts = ", ".join(f"{activity} {samples[activity] / number:.0%}" for activity in ranked)
    return (
        f"By {number:,} stack samples: {parts}; most often in {run.setup.data_hotspot}. "
        + _HINTS.get(ranked[0], "")
    )


def _faster(run: PreparedProfile, loaders: list[Loader]) -> str:
    """The wait is not known for each loader, so each gets its code."""
    workers, threads = _more_workers(run, max(one.workers for one in loaders))

    def is_sliced(loader: Loader) -> bool:
        is_plain = loader.batches and not loader.workers and not loader.own_collate
        return loader.dataset == "TensorDataset" and is_plain

    def faster(loader: Loader) -> str:
        if is_sliced(loader):
            return _SLICES.format(_name(loader))
        if workers:
            caution = _SHARDING if loader.dataset == _STREAM else ""
            forked = _FORKED if not loader.workers and _must_ask_for_fork(run) else ""
            return caution + _rebuilt(loader, f"num_workers={workers}, {_PERSISTENT}{forked}")
        if loader.dataset == _STREAM:
            return _BATCHES_ONCE.format(_name(loader))
        return _rebuilt(loader, "num_workers=0", f"Cached({_name(loader)}.dataset)")

    code = _for_each(loaders, faster)
    if "Cached(" in code:
        return f"{_CACHE}\n{code}"
    if threads and not all(map(is_sliced, loaders)):
        return f"{code}\ntorch.set_num_threads({threads})"
    return code


def _must_ask_for_fork(run: PreparedProfile) -> bool:
    """From Python 3.14, workers start afresh, and cannot find a class defined in a notebook."""
    version = tuple(map(int, re.findall(r"\d+", run.machine.python or "")))
    return version >= (3, 14) and (run.machine.system or "").startswith("Linux")


def _more_workers(run: PreparedProfile, now: int) -> tuple[int | None, int | None]:
    """The workers, unless they would only take the model's cores, and any new thread count."""
    cores, threads = run.machine.usable_cores, run.machine.intra_threads
    if not (cores and threads):
        return max(2 * now, 4), None
    workers = max(2 * now, min(max(cores - threads, cores // 4), 8), 1)
    # Fetches that mostly wait for a disk or a network need no core of their own.
    if now:
        waiting = _worker_cores(run) < now / 4
    else:
        samples = run.setup.data_samples
        waiting = samples.get("reading", 0) > sum(samples.values()) / 2
    if waiting or run.on_gpu or workers + threads <= cores:
        return workers, None
    return (workers, cores - workers) if 2 * workers < cores else (None, None)


def _name(loader: Loader) -> str:
    return variable(loader.variable, "loader")


def _for_each(loaders: list[Loader], code_for: Callable[[Loader], str]) -> str:
    by_name = {_name(one): one for one in reversed(loaders[:_MOST_LISTED])}
    code = "\n".join(code_for(one) for one in reversed(by_name.values()))
    unnamed = any(name != one.variable for name, one in by_name.items())
    return _UNNAMED + code if unnamed else code


def _rebuilt(loader: Loader, settings: str, dataset: str | None = None) -> str:
    """It gives the same batches as before."""
    name = _name(loader)
    if loader.dataset == _STREAM:
        batching = f"batch_size={name}.batch_size, drop_last={name}.drop_last"
    elif loader.batches:
        batching = f"batch_sampler={name}.batch_sampler"
    else:
        batching = f"sampler={name}.sampler, batch_size=None"
    options = ["collate_fn", "worker_init_fn", "pin_memory"]
    if loader.workers and _PERSISTENT in settings:
        options.append("multiprocessing_context")
    kept = (f"{one}={name}.{one}" for one in options)
    arguments = (dataset or f"{name}.dataset", settings, batching, *kept)
    listed = "".join(f"    {argument},\n" for argument in arguments)
    return f"{name} = torch.utils.data.DataLoader(\n{listed})"
