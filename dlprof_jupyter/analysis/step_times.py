"""Percentiles of step time, throughput, and what recording did to it."""

from typing import Any

import numpy as np
import pandas as pd

from dlprof_jupyter.profiles.facts import Generation

_ENOUGH = 5
# In real code an event costs about this many times what it does in a tight loop, and at most that.
_COLD_COST, _MOST_COLD_COST = 3.5, 12
_NOISE, _MOST_SLOWDOWN = 1.25, 6
TRUSTED_ESTIMATE = 1.25
"""A slowdown that is not measured is known only up to here, where its error matters little."""


def main_steps(steps: pd.DataFrame) -> pd.DataFrame:
    """The steps that a run is about: those that train, or else those that decode, or all."""
    for kind in ("train", "decode"):
        if len(some := steps[steps["kind"] == kind]):
            return some
    return steps


def steady_steps(steps: pd.DataFrame) -> pd.DataFrame:
    """The main steps after warm-up, and of those the unrecorded ones if there are enough."""
    main = main_steps(steps)
    warm = main[~main["warmup"]]
    undisturbed = warm[~warm["recorded"]]
    return undisturbed if len(undisturbed) >= _ENOUGH else warm if len(warm) else main


def step_stats(steps: pd.DataFrame) -> dict[str, Any]:
    """Fields for `Stats`."""
    if steps.empty:
        return {}
    times = steady_steps(steps)["total_ms"]
    return {f"step_p{level}_ms": float(times.quantile(level / 100)) for level in (50, 95, 99)}


def throughput_stats(
    steps: pd.DataFrame, slowdown: float | None, generation: Generation | None = None
) -> dict[str, Any]:
    """Fields for `Stats`. Steps may differ in size, so all after warm-up count."""
    main = main_steps(steps)
    rates: dict[str, Any] = {"first_token_ms": generation and generation.first_token_ms}
    if generation and not (main["kind"] == "train").any():
        return {**rates, "tokens_per_s": generation.tokens_per_s}
    warm = main if main["warmup"].all() else main[~main["warmup"]]
    ms = (warm["total_ms"] / np.where(warm["recorded"], slowdown or 1, 1)).sum()
    for name in ("samples", "tokens"):
        if ms > 0 and warm[name].notna().all():
            rates[f"{name}_per_s"] = float(1e3 * warm[name].sum() / ms)
    return rates


def slowdown_stats(steps: pd.DataFrame, recorded_ns: int, overhead_ns: float) -> dict[str, Any]:
    """Fields for `Stats`. `overhead_ns` is what the recorded events would cost in a tight loop."""
    main = main_steps(steps)
    warm = main[~main["warmup"]]
    recorded, plain = (warm["total_ms"][warm["recorded"] == flag] for flag in (True, False))
    if len(recorded):
        # Warm-up and waits would hide what recording costs a typical step.
        every = main["total_ms"][main["recorded"]]
        recorded_ns -= max(0, round(1e6 * (every.sum() - len(every) * recorded.median())))
    if recorded_ns <= 0:
        return {}
    if len(recorded) > 1 and len(plain) >= _ENOUGH and plain.median() > 0:
        ratio = float(recorded.median() / plain.median())
        # Beyond these bounds the steps differ in something else than being recorded.
        events_share = min(_MOST_COLD_COST * overhead_ns / recorded_ns, 1 - 1 / _MOST_SLOWDOWN)
        if 1 / _NOISE < ratio < _NOISE / (1 - events_share):
            return {"slowdown": max(1.0, ratio), "slowdown_measured": True}
    share = _COLD_COST * overhead_ns / recorded_ns
    return {"slowdown": 1 / (1 - share)} if share < 1 - 1 / TRUSTED_ESTIMATE else {}
