"""Waiting for batches, and what the workers that make them take from the model."""

import math

from dlprof_jupyter.analysis.findings.case import Case, matches, time_text, total
from dlprof_jupyter.analysis.findings.finding import Finding
from dlprof_jupyter.analysis.findings.snippets import variable
from dlprof_jupyter.profiles.facts import Loader

_FEWEST_SAMPLES = 20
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


def data_wait(case: Case) -> Finding | None:
    ops, loader = case.profile.ops, _main_loader(case)
    ms = case.phases.get("data", 0)
    restarts = loader.workers and loader.starts > 2 and not loader.persistent
    fetches = ops[matches(ops["name"], r"^enumerate\(DataLoader\)")]
    if len(fetches) and not restarts:
        # Starting the workers once is warm-up.
        ms = min(ms, total(fetches))
    # A GPU that is still busy with the last batch is not waiting.
    ms = min(ms, case.whole_ms - (case.stats.device_busy_ms or 0))
    if not case.exceeds(ms, 0.2) or not case.exceeds(case.saving(ms), 0.1):
        return None
    name = variable(loader.variable, "loader")
    if restarts:
        detail = f"The workers are started {loader.starts:,} times."
        code = _rebuilt(name, f"num_workers={loader.workers}, persistent_workers=True")
    elif loader.workers or case.ran("_MultiProcessingDataLoaderIter"):
        detail = "Workers make the batches. Profile with num_workers=0 to see what takes them long."
        code = _more_workers(case, loader, name) or _cached(name)
    else:
        detail, code = _split(case), _faster_in_process(case, loader, name)
    return Finding(
        id="data_wait",
        title="Wait less for data",
        evidence=f"Fetching batches takes {case.amount(ms)}. {detail}".strip(),
        saving_ms=case.saving(ms, 0.5),
        method="half of the wait",
        code=code,
    )


def competing_workers(case: Case) -> Finding | None:
    loader, busy = _main_loader(case), _worker_cores(case)
    threads, cores = case.machine.intra_threads, case.machine.usable_cores
    if not (loader.workers and threads and cores) or busy < 0.2 or threads + busy <= cores:
        return None
    computing = sum(case.phases.get(phase, 0) for phase in ("forward", "backward", "optimizer"))
    queued = case.usage.queued_ms
    if not case.exceeds(computing, 0.3) or (queued is not None and not case.exceeds(queued, 0.05)):
        return None
    left = cores - math.ceil(busy)
    waited = "" if queued is None else f" The main thread waits {case.amount(queued)} for a core."
    return Finding(
        id="competing_workers",
        title="Stop the data workers from taking the model's cores",
        evidence=(
            f"The workers use {time_text(case.usage.worker_cpu_ms or 0)} of CPU time, or "
            f"{busy:.1f} cores, and the model's {threads} threads share {cores} with them.{waited}"
        ),
        saving_ms=math.nan if queued is None else case.saving(queued, 1 / 3),
        method=None if queued is None else "a third of the main thread's wait for a core",
        code=(
            f"torch.set_num_threads({left})"
            if left >= max(1, cores / 2)
            else _rebuilt(variable(loader.variable, "loader"), "num_workers=0")
        ),
    )


def _main_loader(case: Case) -> Loader:
    return max(case.setup.loaders, key=lambda one: one.workers, default=Loader(dataset=""))


def _worker_cores(case: Case) -> float:
    # Workers run on while the profiler pauses the run.
    return (case.usage.worker_cpu_ms or 0) / (case.profile.wall_ms + (case.stats.paused_ms or 0))


def _split(case: Case) -> str:
    samples = case.setup.data_samples
    number = sum(samples.values())
    if number < _FEWEST_SAMPLES:
        return ""
    ranked = sorted(samples, key=samples.__getitem__, reverse=True)
    parts = ", ".join(f"{activity} {samples[activity] / number:.0%}" for activity in ranked)
    return (
        f"By {number:,} stack samples: {parts}; most often in {case.setup.data_hotspot}. "
        + _HINTS.get(ranked[0], "")
    )


def _faster_in_process(case: Case, loader: Loader, name: str) -> str:
    if loader.dataset == "TensorDataset" and loader.batches:
        return _SLICES.format(name)
    return _more_workers(case, loader, name) or _cached(name)


def _more_workers(case: Case, loader: Loader, name: str) -> str | None:
    """None where more workers would only take cores that the model needs."""
    cores, threads = case.machine.usable_cores, case.machine.intra_threads
    if not (cores and threads):
        return _rebuilt(name, f"num_workers={name}.num_workers + 2, persistent_workers=True")
    workers = max(2 * loader.workers, min(max(cores - threads, cores // 4), 8), 1)
    code = _rebuilt(name, f"num_workers={workers}, persistent_workers=True")
    # Fetches that mostly wait for a disk or a network need no core of their own.
    if loader.workers:
        waiting = _worker_cores(case) < loader.workers / 4
    else:
        samples = case.setup.data_samples
        waiting = samples.get("reading", 0) > sum(samples.values()) / 2
    if waiting or case.on_gpu or workers + threads <= cores:
        return code
    return f"{code}\ntorch.set_num_threads({cores - workers})" if 2 * workers < cores else None


def _cached(name: str) -> str:
    return _CACHE + "\n" + _rebuilt(name, "num_workers=0", f"Cached({name}.dataset)")


def _rebuilt(name: str, settings: str, dataset: str | None = None) -> str:
    return (
        f"{name} = torch.utils.data.DataLoader(\n"
        f"    {dataset or f'{name}.dataset'},\n"
        f"    batch_sampler={name}.batch_sampler,  # or the batch_size and sampler that it had\n"
        f"    collate_fn={name}.collate_fn,\n"
        f"    {settings},\n"
        ")"
    )
