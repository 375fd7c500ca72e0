"""Percentiles of step time, and what recording did to it."""

from typing import Any

import pandas as pd

_ENOUGH = 5


def main_steps(steps: pd.DataFrame) -> pd.DataFrame:
    """The steps that a run is about: its training steps, if it has any."""
    training = steps[steps["kind"] == "train"]
    return training if len(training) else steps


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
    stats: dict[str, Any] = {
        f"step_p{level}_ms": float(times.quantile(level / 100)) for level in (50, 95, 99)
    }
    main = main_steps(steps)
    recorded = main["total_ms"][main["recorded"] & ~main["warmup"]]
    if len(recorded) and (~main["recorded"]).sum() >= _ENOUGH and stats["step_p50_ms"] > 0:
        stats["slowdown"] = float(recorded.median()) / stats["step_p50_ms"]
        stats["slowdown_measured"] = True
    return stats
