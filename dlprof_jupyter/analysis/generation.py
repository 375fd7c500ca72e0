"""Generating text: the time to the first token, the rate after it, and what each stage runs."""

import math

import numpy as np
import pandas as pd

from dlprof_jupyter.analysis.events import OP
from dlprof_jupyter.analysis.operator_costs import PRODUCTS
from dlprof_jupyter.profiles.facts import Generation
from dlprof_jupyter.profiles.profile import ProfileData

STAGES = {"prefill": "Prefill", "decode": "Decoding"}
_ENOUGH = 5


def generation_of(
    path: str,
    calls: pd.DataFrame,
    is_prefill: "pd.Series[bool]",
    is_decode: "pd.Series[bool]",
    slowdown: float,
) -> Generation:
    """A call lasts until the next one begins, so that choosing the token is part of it."""
    calls = calls.assign(ms=calls["start_ms"].diff().shift(-1), recorded=calls["recorded"] > 0)
    follows = is_decode.shift(-1, fill_value=False)
    # After a text's last token comes other work.
    timed = calls[is_decode & follows]
    plain, recorded = (timed[timed["recorded"] == flag] for flag in (False, True))
    if len(plain) >= _ENOUGH:
        timed = plain
        cost_ms = max(0.0, recorded["ms"].median() - plain["ms"].median()) if len(recorded) else 0.0
    else:
        cost_ms = timed["ms"].median() * (1 - 1 / slowdown) if len(timed) else 0.0
        timed = timed.assign(ms=timed["ms"] / np.where(timed["recorded"], slowdown, 1))
    # A prefill makes about as many calls as a step of decoding, so recording adds as much to it.
    own_ms = np.maximum(calls["ms"] - cost_ms * calls["recorded"], calls["ms"] / 2)
    runs = (is_prefill != is_prefill.shift()).cumsum()[is_prefill]
    prompts = calls.assign(ms=own_ms, follows=follows)[is_prefill].groupby(runs)
    first_ms = prompts["ms"].sum()[prompts["follows"].last()]
    decoded = calls[is_decode]
    return Generation(
        path=path,
        calls=len(first_ms),
        rows=int(decoded["rows"].median()),
        prompt_tokens=int(calls["tokens"][is_prefill].sum()),
        decoded_tokens=int(decoded["tokens"].sum()),
        recomputed_tokens=int((decoded["recomputed"] * decoded["rows"]).sum()),
        prefill_ms=float(first_ms.sum()),
        decode_ms=float(timed["ms"].mean() * len(decoded)) if len(timed) else 0.0,
        first_token_ms=float(first_ms.median()) if len(first_ms) else None,
        step_ms=float(timed["ms"].mean()) if len(timed) else None,
        tokens_per_s=float(1e3 * timed["tokens"].sum() / timed["ms"].sum()) if len(timed) else None,
    )


def typical_events(profile: ProfileData, stage: str) -> pd.DataFrame:
    """Those of a recorded step of that kind, with `self_ms`. There may be none."""
    events = profile.events[profile.events["kind"].isin([OP, "module"])]
    steps = profile.steps[profile.steps["recorded"] & (profile.steps["kind"] == stage)]
    ends = steps["start_ms"] + steps["total_ms"]
    # The timeline may have been cut off in its last step.
    steps = steps[ends <= events["start_ms"].max()] if len(steps) > 1 else steps
    if steps.empty:
        return events.iloc[:0].assign(self_ms=math.nan)
    step = steps.sort_values("total_ms").iloc[(len(steps) - 1) // 2]
    inside = events[
        events["start_ms"].between(step["start_ms"], step["start_ms"] + step["total_ms"], "left")
    ]
    inside = inside.sort_values(["thread", "start_ms", "depth"], kind="stable")
    own = inside["total_ms"].to_numpy().copy()
    around: list[tuple[int, int]] = []
    for place, (depth, ms) in enumerate(zip(inside["depth"], inside["total_ms"], strict=True)):
        while around and around[-1][0] >= depth:
            around.pop()
        if around:
            own[around[-1][1]] -= ms
        around.append((depth, place))
    return inside.assign(self_ms=own.clip(0))


def decoding_products(profile: ProfileData) -> tuple[float, float]:
    """The bytes that the products of one step of decoding move, and their time. NaN if unknown."""
    events = typical_events(profile, "decode")
    events = events[events["name"].isin(PRODUCTS)].astype({"name": object, "detail": object})
    ops = profile.ops[profile.ops["name"].isin(PRODUCTS)].groupby(["name", "shapes"])
    each = (ops["bytes"].sum(min_count=1) / ops["calls"].sum()).rename("bytes")
    if events.empty:
        return math.nan, math.nan
    moved = events.join(each, on=["name", "detail"])["bytes"]
    return float(moved.sum(skipna=False)), float(events["total_ms"].sum())


def bandwidth_bound(profile: ProfileData) -> float:
    """The milliseconds that a step of decoding would take if it only read its weights."""
    generation = profile.stats.generation
    if not (generation and generation.read_bytes_per_s) or generation.recomputed_tokens:
        return math.nan
    return 1e3 * decoding_products(profile)[0] / generation.read_bytes_per_s
