"""A profile in words: its verdict, its figures and its caveats."""

from collections.abc import Iterator

import pandas as pd

from dlprof_jupyter.analysis.findings.finding import Finding
from dlprof_jupyter.analysis.plausibility import cores_busy, recording_slowdown, share_of
from dlprof_jupyter.analysis.step_times import main_steps
from dlprof_jupyter.base.units import (
    UNKNOWN,
    count,
    counted,
    duration,
    is_known,
    percent,
    rate,
    scaled,
)
from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.views.blocks import Figure, Text
from dlprof_jupyter.views.generation import generation_figures, stages_in_words

_PHASE_SUBJECTS = {
    "data": "Waiting for data",
    "forward": "The forward pass",
    "loss": "The loss",
    "backward": "The backward pass",
    "optimizer": "The optimizer",
    "other": "Code outside the model",
}
_LIBRARIES = {"onednn": "oneDNN", "mkl": "MKL"}
_LONGEST_NAME = 80
_CROWDED, _LEAST_QUEUED_MS = 0.2, 20
TOP_FINDINGS = 3


def shortened(name: object, length: int = _LONGEST_NAME) -> str:
    text = str(name)
    return text if len(text) <= length else f"{text[: length - 1]}…"


def cut_in_the_middle(name: object, length: int = _LONGEST_NAME) -> str:
    """For a path, whose end tells it from its neighbours."""
    text = str(name)
    if len(text) <= length:
        return text
    head = shortened(text.partition(".")[0], length * 3 // 5)
    tail = text[len(head) + len(" … ") - length :]
    # From a whole name on, where one fits.
    return f"{head} … {tail.partition('.')[2] or tail}"


def operators_of(profile: ProfileData) -> pd.DataFrame:
    """Without labels, whose self time is Python's."""
    return profile.ops[profile.ops["kind"] == "op"]


def primitive_names(primitives: pd.DataFrame) -> "pd.Series[str]":
    direction = " " + primitives["direction"].str.replace("_", " ")
    library = primitives["library"].replace(_LIBRARIES)
    return library + " " + primitives["kind"] + direction.replace(" undef", "")


def whole_ms(profile: ProfileData) -> float:
    """What shares are shares of."""
    return profile.primitives["total_ms"].sum() if profile.source == "log" else profile.wall_ms


def basis(profile: ProfileData) -> str:
    """How the operator-level figures came about."""
    if not profile.stats.sampled:
        return "measured"
    return f"sampled, covering {percent(profile.stats.coverage)} of the time"


def verdict(profile: ProfileData) -> str:
    """One sentence. `profile` holds one rank."""
    wall, operators = profile.wall_ms, operators_of(profile)
    if profile.source == "log":
        return _log_verdict(profile)
    if len(profile.kernels):
        name, ms = _largest(profile.kernels, "name", "total_ms")
        return (
            f"The GPU is busy for {_part(profile.stats.device_busy_ms, wall)} of "
            f"{duration(wall)}; its costliest kernel is {shortened(name)} ({duration(ms)})."
        )
    if operators.empty:
        found = "were recorded" if profile.stats.sampled else "ran"
        return f"No PyTorch operators {found} in {duration(wall)}."
    phase, phase_ms = _largest(profile.phases, "phase", "total_ms")
    name, ms = _largest(operators, "name", "self_ms")
    inside = operators["self_ms"].sum()
    if phase == "other" and (profile.stats.compile_ms or 0) > phase_ms / 2:
        opening = f"Compiling takes {percent(profile.stats.compile_ms, wall)} of {duration(wall)}"
    elif (text := profile.stats.generation) and text.decode_ms + text.prefill_ms > wall / 2:
        opening = stages_in_words(text, wall)
    elif phase == "other" and phase_ms > 0.99 * wall:
        opening = f"Operators take {_part(inside, wall)} of {duration(wall)}"
    else:
        subject = _PHASE_SUBJECTS.get(phase, phase)
        opening = f"{subject} takes {percent(phase_ms, wall)} of {duration(wall)}"
        if inside < wall / 2 and phase != "data" and (profile.stats.coverage or 1) > 0.9:
            opening += f", and only {percent(inside, wall)} of the time is inside operators"
    return f"{opening}; the costliest operator is {shortened(name)} ({_part(ms, wall)})."


def _log_verdict(profile: ProfileData) -> str:
    calls = profile.primitives
    if calls.empty:
        return "The log has no executed primitives, only their creation or graph partitions."
    name, ms = _largest(calls.assign(name=primitive_names(calls)), "name", "total_ms")
    whole, number = whole_ms(profile), counted(int(calls["calls"].sum()), "call")
    return f"{shortened(name)} takes {percent(ms, whole)} of the {duration(whole)} in {number}."


def _largest(table: pd.DataFrame, key: str, time: str) -> tuple[str, float]:
    totals = table.groupby(key)[time].sum()
    return str(totals.idxmax()), float(totals.max())


def key_figures(profile: ProfileData) -> Iterator[Figure]:
    stats, wall, threads = profile.stats, profile.wall_ms, profile.environment.intra_threads
    if pd.notna(wall):
        steps = len(main_steps(profile.steps))
        yield Figure("Wall time", duration(wall), counted(steps, "step") if steps else "")
    if stats.waited_ms is not None and stats.waited_ms > 1.01 * wall:
        yield Figure("You waited", duration(stats.waited_ms), "with the profiler's pauses")
    yield from generation_figures(profile)
    yield from _throughput(profile)
    if stats.step_p50_ms is not None and not _is_decoding(profile):
        tail = f"p95 {duration(stats.step_p95_ms)}, p99 {duration(stats.step_p99_ms)}"
        yield Figure("Median step", duration(stats.step_p50_ms), tail)
    if stats.cpu_ms is not None and wall > 0:
        busy, reason = cores_busy(profile)
        hint = f"CPU time {duration(stats.cpu_ms)}, {counted(threads or 0, 'thread')}"
        cores = UNKNOWN if reason else f"{busy:.1f} of {profile.environment.usable_cores}"
        yield Figure("Cores busy", cores, reason or hint)
    for library, ms in (("oneDNN", stats.onednn_ms), ("MKL", stats.mkl_ms)):
        if ms is not None and len(profile.ops) + len(profile.primitives):
            yield _share_figure(f"Inside {library}", ms, whole_ms(profile))
    if stats.device_busy_ms is not None:
        yield _share_figure("GPU busy", stats.device_busy_ms, wall)
    yield from _work(profile)
    if stats.compile_ms:
        yield Figure("Compiling", duration(stats.compile_ms), "in no step or module")
    if stats.cache_misses:
        hint = f"creation took {duration(stats.create_ms)}"
        yield Figure("oneDNN cache misses", count(stats.cache_misses), hint)
    if stats.page_faults is not None:
        yield Figure("Page faults", count(stats.page_faults))
    if (usage := stats.usage) and usage.instructions and usage.cycles:
        hint = f"{count(usage.last_level_misses)} misses of the last cache"
        yield Figure("Instructions per cycle", f"{usage.instructions / usage.cycles:.2f}", hint)
    if stats.peak_bytes is not None:
        bound = "≥ " if stats.peak_sampled or stats.sampled else ""
        peak = bound + scaled(stats.peak_bytes, "B")
        yield Figure("Peak memory", peak, "tensors, above the start")


def _is_decoding(profile: ProfileData) -> bool:
    return bool(profile.stats.generation) and not (profile.steps["kind"] == "train").any()


def _throughput(profile: ProfileData) -> Iterator[Figure]:
    stats, steps = profile.stats, main_steps(profile.steps)
    if len(steps) < 2 or _is_decoding(profile):
        return
    if stats.samples_per_s:
        yield Figure("Samples a second", rate(stats.samples_per_s), "after warm-up")
    if stats.tokens_per_s:
        padding = steps["padding"].sum()
        hint = f"and {percent(padding, padding + steps['tokens'].sum())} of each batch is padding"
        yield Figure("Tokens a second", rate(stats.tokens_per_s), hint if padding else "")


def _share_figure(label: str, ms: float, whole: float) -> Figure:
    share = share_of(ms, whole)
    excess = ", more than the wall time: added over threads, or scaled from a sample"
    return Figure(label, percent(share), duration(ms) + (excess if ms and pd.isna(share) else ""))


def _part(ms: float | None, wall: float) -> str:
    """As a time, where threads that overlap leave it no share."""
    share = share_of(ms, wall)
    return percent(share) if is_known(share) else duration(ms)


def usage_figures(profile: ProfileData) -> Iterator[Figure]:
    if (usage := profile.stats.usage) is None:
        return
    per_cycle = usage.instructions / usage.cycles if usage.instructions and usage.cycles else None
    for label, value, show, hint in (
        ("Instructions per cycle", per_cycle, "{:.2f}".format, "in user mode, spinning included"),
        ("Last-level cache misses", usage.last_level_misses, count, ""),
        ("System time", usage.system_ms, duration, "over all threads"),
        ("Page faults in a step", usage.step_page_faults, count, "after warm-up"),
        ("Waiting for a core", usage.queued_ms, duration, "the main thread"),
        ("Involuntary switches", usage.involuntary_switches, count, ""),
        ("Throttled", usage.throttled_ms, duration, "over the cgroup's cores"),
        ("CPU time of workers", usage.worker_cpu_ms, duration, ""),
    ):
        if value is not None:
            yield Figure(label, show(value), hint)


def saving_text(finding: Finding) -> str:
    known = is_known(finding.saving_ms)
    return f"may save {duration(finding.saving_ms)}" if known else "saving unknown"


def _work(profile: ProfileData) -> Iterator[Figure]:
    table = profile.primitives if profile.source == "log" else operators_of(profile)
    known = table[table["flops"].notna()]
    own = "total_ms" if profile.source == "log" else "self_ms"
    if known["flops"].sum() > 0 and table[own].sum() > 0:
        share = percent(min(1, known["total_ms"].sum() / table[own].sum()))
        moved = scaled(known["bytes"].sum(min_count=1), "B")
        hint = f"{moved} moved, in {share} of {'call' if own == 'total_ms' else 'operator'} time"
        yield Figure("Work", scaled(known["flops"].sum(), "FLOP"), hint)


def recording_note(profile: ProfileData) -> str | None:
    """What was sampled, and what recording cost."""
    stats, steps = profile.stats, profile.steps
    if profile.source != "run" or (profile.ops.empty and not stats.sampled):
        return None
    if not stats.sampled:
        text = "Measured: the whole run was recorded."
    else:
        part = percent(stats.recorded_share) + " of the run"
        if steps["recorded"].any():
            part = f"{steps['recorded'].sum():,} of {counted(len(steps), 'step')}"
        text = (
            f"Sampled: phases and steps are timed throughout; operators were recorded in {part} "
            f"and scaled to {percent(stats.coverage)} of the time. Calls shown with ≈ or as a "
            "range are estimates."
        )
    slowdown, reason = recording_slowdown(profile)
    if reason:
        text += f" What recording cost is unknown: {reason}."
    elif stats.slowdown is None:
        text += " What recording cost is unknown: too few like steps ran unrecorded to measure it."
    elif slowdown < 1.005:
        text += " Recording did not slow it noticeably."
    elif is_known(slowdown):
        amount = percent(slowdown - 1)
        slowed = (
            "those steps" if stats.slowdown_measured else "that part" if stats.sampled else "it"
        )
        amount = amount if stats.slowdown_measured else f"an estimated {amount}"
        text += f" Recording slowed {slowed} by {amount}."
    if stats.paused_ms and stats.paused_ms > 0.01 * profile.wall_ms:
        text += f" Pauses to read events ({duration(stats.paused_ms)}) are not in the wall time."
    return text


def crowding(profile: ProfileData) -> Iterator[Text]:
    """It bears on every other figure, so it stands above them."""
    usage, wall = profile.stats.usage, profile.wall_ms
    if usage and (queued := usage.queued_ms or 0) > max(_CROWDED * wall, _LEAST_QUEUED_MS):
        yield Text(
            f"The cores were crowded: the run waited {_part(queued, wall)} of the time for one, "
            "and its times include that.",
            "warning",
        )


def caveats(profile: ProfileData) -> list[str]:
    """`profile` holds all ranks."""
    found = list(profile.notes)
    if (rank := profile.stats.slowest_rank) is not None:
        ranks = pd.concat(
            [profile.ops["rank"], profile.primitives["rank"], profile.kernels["rank"]]
        )
        meaning = (
            "it spends the most time in oneDNN and MKL"
            if profile.source == "log"
            else "if no rank waited for another, it would end the run last"
        )
        words = f"This is rank {rank}, the slowest of {ranks.nunique()}: {meaning}."
        found.insert(0, f"{words} The profile's data frames hold every rank.")
    for damage in profile.damaged:
        lines = ", ".join(map(str, damage.lines[:10])) + (", …" if damage.count > 10 else "")
        found.append(
            f"{damage.file}: {counted(damage.count, 'damaged line')} not counted: {lines}."
        )
    return found


def environment_figures(profile: ProfileData) -> Iterator[Figure]:
    env = profile.environment
    cores = f"{env.usable_cores} usable, {env.physical_cores} physical, {env.logical_cores} logical"
    inter = f", {env.inter_threads} inter-op" if env.inter_threads else ""
    described = {
        "Processor": ", ".join(filter(None, (env.cpu, env.isa))),
        "Cores": env.usable_cores and cores,
        "GPU": env.device,
        "Threads": env.intra_threads and f"{env.intra_threads} intra-op{inter}",
        "Ranks": env.world_size and f"{env.world_size} {env.backend or ''}".strip(),
        "torch": env.torch,
        "oneDNN": env.onednn,
        "MKL": env.mkl,
        "Python": env.python,
        **env.variables,
    }
    return (Figure(label, shortened(value, 200)) for label, value in described.items() if value)
