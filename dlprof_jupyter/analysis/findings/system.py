"""What the machine did to the run: page faults, threads, quotas, sockets and caches."""

import math

from dlprof_jupyter.analysis.findings.finding import Finding
from dlprof_jupyter.analysis.findings.prepared_profile import HEAVY, PreparedProfile, named, total
from dlprof_jupyter.analysis.findings.snippets import (
    by_hand,
    compiling,
    setting_threads,
)
from dlprof_jupyter.analysis.plausibility import cores_busy
from dlprof_jupyter.base.units import counted, duration

_MANY_FAULTS = 2000
# After a fork each first write to a page faults, as does reading a worker's batch.
_MANY_FAULTS_BESIDE_WORKERS = 20_000
# System time has other causes too, such as reading files; a fault seldom takes longer than this.
_FAULT_MS = 0.004
# Operators shorter than this gain little from more threads.
_PARALLEL_MS = 0.2
_TUNE = by_hand(
    "Put %%dltune at the top of a cell that runs one step. It times the thread counts on a copy, "
    "and applies one that is clearly better."
)
_KEEP_MEMORY = """\
import dlprof_jupyter

# Memory then stays at its peak, and only a restart undoes this.
dlprof_jupyter.apply_remedies(allocator=True);"""


def page_faults(run: PreparedProfile) -> Finding | None:
    faults, system_ms = run.usage.step_page_faults or 0, run.usage.step_system_ms or 0
    # Threads fault side by side.
    step_ms = min(system_ms, faults * _FAULT_MS) / max(run.machine.intra_threads or 1, 1)
    preloaded = run.machine.variables.get("LD_PRELOAD", "")
    has_workers = any(loader.workers for loader in run.setup.loaders)
    many = _MANY_FAULTS_BESIDE_WORKERS if has_workers else _MANY_FAULTS
    if faults < many or "malloc" in preloaded or "Linux" not in (run.machine.system or ""):
        return None
    if run.machine.allocator == "other":
        return None
    if not run.exceeds(step_ms * run.steps, 0.04 * run.steady_share):
        return None
    return Finding(
        id="page_faults",
        title="Keep freed memory in the process",
        evidence=(
            f"After warm-up a step still has {faults:,.0f} page faults and "
            f"{duration(system_ms)} of system time. glibc hands large tensors back to the "
            "kernel, which must clear their pages again. Unless memory is growing, this stops it."
        ),
        saving_ms=min(0.75 * step_ms * run.steps, run.whole_ms / 2),
        method="three quarters of the system time, at most 4 µs a fault, shared among the threads",
        code=_KEEP_MEMORY,
        remedy="allocator",
    )


def too_many_threads(run: PreparedProfile) -> Finding | None:
    machine, queued = run.machine, run.usage.queued_ms
    threads, cores = machine.intra_threads, machine.usable_cores
    if not (threads and cores) or threads <= cores or not run.exceeds(_parallel_ms(run), 0.1):
        return None
    # One thread on each hardware thread may or may not pay, but nothing waits for a core.
    if cores == machine.physical_cores and threads <= (machine.logical_cores or 0):
        return None
    switches = run.usage.involuntary_switches
    evidence = f"{threads} threads share {counted(cores, 'usable core')}."
    if switches:
        evidence += f" They are taken off a core {switches:,} times."
    if queued:
        evidence += f" The main thread waits {run.amount(queued)} for one."
    return Finding(
        id="too_many_threads",
        title="Use one thread for each core",
        evidence=evidence,
        saving_ms=run.saving(queued, 0.25) if queued else math.nan,
        method="a quarter of the main thread's wait for a core" if queued else None,
        code=setting_threads(machine.fast_cores or cores),
    )


def idle_cores(run: PreparedProfile) -> Finding | None:
    machine = run.machine
    # An operator is split evenly, so a thread on an efficiency core would hold up the others.
    threads, cores = machine.intra_threads, machine.fast_cores or machine.usable_cores
    # Other ranks, workers or programs may be using the cores that this process leaves.
    if not (threads and cores) or (machine.world_size or 1) > 1 or _is_crowded(run):
        return None
    cores -= max((one.workers for one in run.setup.loaders), default=0)
    heavy = named(run.ops, HEAVY)
    heavy = heavy[heavy["self_ms"] >= 5 * _PARALLEL_MS * heavy["calls"]]
    ms, busy = total(heavy, "self_ms"), _busy_cores(run)
    if threads > cores / 2 or not busy <= 1.2 * threads or not run.exceeds(ms, 0.3):
        return None
    return Finding(
        id="idle_cores",
        title="Use the idle cores",
        evidence=(
            f"Only {threads} of {cores} free cores get a thread, while large products and "
            f"convolutions take {run.amount(ms)}."
        ),
        saving_ms=run.saving(ms, (1 - threads / cores) / 2),
        method="half of what perfect scaling of those calls would save",
        code=setting_threads(cores),
        module=run.module_of(heavy),
    )


def starved_threads(run: PreparedProfile) -> Finding | None:
    """Threads with nothing to do either spin or sleep."""
    threads, busy = run.machine.intra_threads or 0, _busy_cores(run)
    computing = total(run.ops, "self_ms")
    if not 4 <= threads <= (run.machine.usable_cores or 0) or run.compiled or _is_crowded(run):
        return None
    if not run.exceeds(computing, 0.3) or computing > 1.1 * run.whole_ms:
        return None
    parallel = _parallel_ms(run)
    useful = 1 + (threads - 1) * min(1, parallel / run.whole_ms)
    opening = f"Operators long enough to share take {run.amount(parallel)}"
    if busy - useful >= max(2, busy / 2):
        return Finding(
            id="spinning_threads",
            title="Use fewer threads: most of them spin",
            evidence=(
                f"{opening}, which is work for about {useful:.1f} cores, yet {busy:.1f} are busy. "
                "The rest is threads spinning while they wait, which costs other work its cores."
            ),
            code=_TUNE,
        )
    if busy < threads / 3 and not run.exceeds(run.phases.get("data", 0), 0.2):
        return Finding(
            id="sleeping_threads",
            title="Give the threads more to do",
            evidence=(
                f"{opening}, and on average {busy:.1f} of {threads} threads are busy. Larger "
                "batches, or several ranks with fewer threads each, would use the rest."
            ),
            code=_TUNE,
        )
    return None


def throttling(run: PreparedProfile) -> Finding | None:
    throttled, cores = run.usage.throttled_ms or 0, run.machine.usable_cores or 1
    threads = run.machine.intra_threads or 1
    ms = throttled / max(threads, 1)
    if not run.exceeds(ms, 0.05):
        return None
    others = "" if threads > cores else " Workers or other processes share that quota."
    return Finding(
        id="throttling",
        title="Stay within the CPU quota",
        evidence=(
            f"The cgroup's quota stops its threads for {duration(throttled)} in all, or about "
            f"{run.amount(ms)} for each of {threads}.{others}"
        ),
        saving_ms=run.saving(ms, 0.25),
        method="a quarter of the stopped time, since the quota still limits the work",
        code=f"{setting_threads(max(1, min(cores, threads - 1)))}  # or raise the quota",
    )


def across_sockets(run: PreparedProfile) -> Finding | None:
    machine = run.machine
    sockets, threads, cores = machine.sockets or 1, machine.intra_threads or 1, machine.socket_cores
    ranks = machine.world_size or 1
    if sockets < 2 or not cores or threads < 2 or not run.exceeds(_parallel_ms(run), 0.3):
        return None
    subject = f"This rank's {threads} threads" if ranks > 1 else f"The {threads} threads"
    launch = by_hand(
        "Memory stays where it was first touched, so bind the process from its start. In a "
        "terminal, with your script for train.py:",
        "numactl --cpunodebind=0 --membind=0 python train.py",
    )
    if threads > cores or ranks > 1:
        processes = max(ranks, sockets)
        launch = by_hand(
            "This binds each rank to a socket. The script must use torch.distributed, and more "
            "ranks make a larger batch unless each takes its share. In a terminal, with your "
            "script for train.py:",
            f"OMP_NUM_THREADS={max(1, cores * sockets // processes)} "
            f"torchrun --nproc-per-node={processes} --no-python \\\n"
            f"    sh -c 'exec numactl -l -N $((LOCAL_RANK % {sockets})) python train.py'",
        )
    verb = "run" if threads > cores else "are free to move"
    return Finding(
        id="across_sockets",
        title="Keep each process on one socket",
        evidence=(
            f"{subject} {verb} across {sockets} sockets of {cores} cores. Memory that belongs "
            "to another socket is slower to reach, so one rank for each socket often does better."
        ),
        code=launch,
    )


def memory_bound(run: PreparedProfile) -> Finding | None:
    usage = run.usage
    if not (usage.instructions and usage.cycles and usage.last_level_misses):
        return None
    per_cycle = usage.instructions / usage.cycles
    misses = 1000 * usage.last_level_misses / usage.instructions
    if per_cycle >= 0.7 or misses < 10 or not run.exceeds(total(run.ops, "self_ms"), 0.5):
        return None
    return Finding(
        id="memory_bound",
        title="Move less memory",
        evidence=(
            f"The cores finish {per_cycle:.2f} instructions a cycle and miss the last cache "
            f"{misses:.0f} times in 1,000 instructions, so they mostly wait for memory. Fused "
            "operators or a smaller batch keep more in cache."
        ),
        code=compiling(run, None),
        remedy="compile",
    )


def _busy_cores(run: PreparedProfile) -> float:
    return cores_busy(run.profile).value


def _is_crowded(run: PreparedProfile) -> bool:
    return run.exceeds(run.usage.queued_ms or 0, 0.1)


def _parallel_ms(run: PreparedProfile) -> float:
    ops = run.ops
    return total(ops[ops["self_ms"] >= _PARALLEL_MS / 4 * ops["calls"]], "self_ms")
