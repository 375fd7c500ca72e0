"""Waiting for batches, and what the workers that make them take from the model."""

import math

from dlprof_jupyter.analysis.findings import loader_code
from dlprof_jupyter.analysis.findings.finding import Finding
from dlprof_jupyter.analysis.findings.prepared_profile import PreparedProfile, matches, total
from dlprof_jupyter.analysis.findings.snippets import setting_threads
from dlprof_jupyter.base.units import duration
from dlprof_jupyter.profiles.facts import Loader

_FEWEST_SAMPLES = 20
_WITHOUT_WORKERS = (
    "Leave out prefetch_factor, persistent_workers, timeout and multiprocessing_context. No "
    f"worker_init_fn runs any more. {loader_code.OTHER_DRAWS}"
)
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
        code = loader_code.with_options(
            restarted, "persistent_workers=True", loader_code.KEPT_WORKERS
        )
    else:
        unseen = "Profile with num_workers=0 to see what takes them long."
        detail = f"Workers make the batches. {_split(run, in_workers=True) or unseen}"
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
            setting_threads(left)
            if left >= max(1, cores / 2)
            else loader_code.with_options(loaders, "num_workers=0", _WITHOUT_WORKERS)
        ),
    )


def _with_workers(run: PreparedProfile) -> list[Loader]:
    return [one for one in run.setup.loaders if one.workers]


def _worker_cores(run: PreparedProfile) -> float:
    # Workers run on while the profiler pauses the run.
    return (run.usage.worker_cpu_ms or 0) / (run.profile.wall_ms + (run.stats.paused_ms or 0))


def _split(run: PreparedProfile, in_workers: bool = False) -> str:
    setup = run.setup
    samples, transforms, hotspot = (
        (setup.worker_samples, setup.worker_transforms, setup.worker_hotspot)
        if in_workers
        else (setup.data_samples, setup.data_transforms, setup.data_hotspot)
    )
    number = sum(samples.values())
    if number < _FEWEST_SAMPLES:
        return ""
    ranked = sorted(samples, key=samples.__getitem__, reverse=True)
    if ranked == ["other"]:
        return f"By {number:,} stack samples, it is most often in {hotspot}."
    parts = ", ".join(f"{activity} {samples[activity] / number:.0%}" for activity in ranked)
    text = f"By {number:,} stack samples: {parts}; most often in {hotspot}. "
    costliest = sorted(transforms, key=transforms.__getitem__, reverse=True)[:3]
    if named := ", ".join(f"{name} {transforms[name] / number:.0%}" for name in costliest):
        text += f"By transform: {named}. "
    return text + _HINTS.get(ranked[0], "")


def _faster(run: PreparedProfile, loaders: list[Loader]) -> str:
    workers, threads = _more_workers(run, max(one.workers for one in loaders))
    return loader_code.faster(run, loaders, workers, threads)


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
