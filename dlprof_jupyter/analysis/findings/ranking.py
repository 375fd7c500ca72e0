"""Runs every check on a profile, and ranks what they find."""

import math
from collections.abc import Callable

from dlprof_jupyter.analysis.findings import (
    batching,
    data,
    generation,
    layers,
    libraries,
    operators,
    precision,
    python_lines,
    system,
)
from dlprof_jupyter.analysis.findings.finding import Finding
from dlprof_jupyter.analysis.findings.prepared_profile import PreparedProfile
from dlprof_jupyter.profiles.profile import ProfileData, slowest_rank_of

Check = Callable[[PreparedProfile], Finding | None]

_ON_ANY_DEVICE: tuple[Check, ...] = (
    data.data_wait,
    layers.autograd_in_inference,
    python_lines.hot_line,
    generation.cache_off,
)
_ON_A_CPU: tuple[Check, ...] = (
    batching.padding,
    batching.batch_size,
    generation.slow_weights,
    libraries.reorders,
    libraries.weight_reorders,
    libraries.reference_kernels,
    libraries.onednn_coverage,
    libraries.mkl_on_amd,
    libraries.changing_shapes,
    layers.frozen_batch_norm,
    layers.unfolded_batch_norm,
    layers.frozen_backward,
    layers.dense_embedding,
    operators.unfused_optimizer,
    operators.expensive_loss,
    operators.tiny_operators,
    operators.copies_around_products,
    precision.bf16_unused,
    precision.bf16_emulated,
    precision.bf16_loss,
    data.competing_workers,
    system.page_faults,
    system.too_many_threads,
    system.idle_cores,
    system.starved_threads,
    system.throttling,
    system.across_sockets,
    system.memory_bound,
)


def findings_of(profile: ProfileData) -> list[Finding]:
    """The largest saving comes first, and unknown ones last."""
    run = PreparedProfile(slowest_rank_of(profile))
    if not run.whole_ms > 0:
        return []
    checks = _ON_ANY_DEVICE if run.on_gpu else _ON_ANY_DEVICE + _ON_A_CPU
    found = [finding for check in checks if (finding := check(run))]
    return sorted(found, key=lambda one: math.inf if math.isnan(one.saving_ms) else -one.saving_ms)
