"""A profile prepared once for all the checks."""

import json
import math
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property

import pandas as pd

from dlprof_jupyter.analysis.operator_costs import PRODUCTS
from dlprof_jupyter.analysis.plausibility import recording_slowdown
from dlprof_jupyter.analysis.step_times import main_steps, steady_steps
from dlprof_jupyter.base.units import duration, percent
from dlprof_jupyter.profiles.facts import Setup, Usage
from dlprof_jupyter.profiles.profile import ProfileData

CONVOLUTIONS = ("aten::mkldnn_convolution", "aten::convolution_backward")
HEAVY = (*PRODUCTS, *CONVOLUTIONS)
# Shapes are parsed only for the costliest rows, which hold all the time worth advice.
_MOST_PARSED = 1500
_LEAST_MS = _LONG_MS = 1

Shape = tuple[int, ...]


class PreparedProfile:
    """One rank's profile, with the tables and figures that several checks need."""

    def __init__(self, profile: ProfileData) -> None:
        self.profile, self.stats, self.machine = profile, profile.stats, profile.environment
        self.usage, self.setup = self.stats.usage or Usage(), self.stats.setup or Setup()
        self.ops = profile.ops[profile.ops["kind"] == "op"]
        self.primitives = profile.primitives[~matches(profile.primitives["engine"], "gpu")]
        self.onednn = self.primitives[self.primitives["library"] == "onednn"]
        self.phases: dict[str, float] = dict(profile.phases.itertuples(index=False))
        self.steps = len(main_steps(profile.steps))
        self.compiled = bool(self.stats.compile_ms) or self.ran("Torch-Compiled Region")
        self.trains = self.phases.get("backward", 0) > 0 or bool(
            matches(self.primitives["direction"], "backward").any()
        )
        self.whole_ms = profile.wall_ms - (self.stats.compile_ms or 0)
        """What shares are shares of."""
        if profile.source == "log":
            self.whole_ms = float(profile.primitives["total_ms"].sum())

    @cached_property
    def on_gpu(self) -> bool:
        return bool(len(self.profile.kernels) or self.stats.device_busy_ms) or self.ran(
            r"(cudnn|miopen)_(convolution|batch_norm|rnn)|^nccl|^cuda[A-Z]|^hip[A-Z]"
        )

    @cached_property
    def steady_share(self) -> float:
        """The part of recorded times that is neither warm-up nor the profiler's own overhead."""
        stats, main = self.stats, main_steps(self.profile.steps)
        slowdown = recording_slowdown(self.profile).value
        if self.profile.source == "run" and stats.waited_ms is not None and stats.slowdown is None:
            # It is unknown only if it is large, and a saving is better too low than too high.
            # Recording cannot have slowed long operators, though.
            ops = self.ops
            long_ms = total(ops[ops["self_ms"] >= _LONG_MS * ops["calls"]], "self_ms")
            slowdown = 1 / min(1, max(0.5, long_ms / (self.whole_ms or 1)))
        slowed = 1 - 1 / slowdown if slowdown > 1 else 0
        unprofiled = 1 - slowed * (1 if stats.recorded_share is None else stats.recorded_share)
        if len(main) < 2 or not main["total_ms"].sum() > 0:
            return unprofiled
        typical = steady_steps(self.profile.steps)["total_ms"].median()
        warm = min(1.0, float(typical * len(main) / main["total_ms"].sum()))
        # A measured slowdown means that the typical step is an unrecorded one already.
        return min(warm, unprofiled) if stats.slowdown_measured else warm * unprofiled

    @cached_property
    def shaped(self) -> pd.DataFrame:
        """The costliest operators, with `inputs` as tuples, the `largest` and its `elements`."""
        ops = self.ops[self.ops["shapes"].notna()].nlargest(_MOST_PARSED, "total_ms")
        parsed = {text: _shapes(text) for text in ops["shapes"].unique()}
        largest = {text: max(one, key=math.prod, default=()) for text, one in parsed.items()}
        texts = ops["shapes"].tolist()
        return ops.assign(
            inputs=pd.Series([parsed[text] for text in texts], ops.index, object),
            largest=pd.Series([largest[text] for text in texts], ops.index, object),
            elements=pd.Series([_size(largest[text]) for text in texts], ops.index, float),
        )

    @cached_property
    def _names(self) -> str:
        return "\n".join(self.profile.ops["name"].dropna().unique())

    def ran(self, pattern: str) -> bool:
        """Whether any operator or label has such a name."""
        return re.search(pattern, self._names, re.MULTILINE) is not None

    def saving(self, ms: float, fraction: float = 1) -> float:
        return float(min(ms, self.whole_ms) * fraction * self.steady_share)

    def exceeds(self, ms: float, share: float) -> bool:
        return bool(ms >= max(share * self.whole_ms, _LEAST_MS))

    def amount(self, ms: float) -> str:
        """As in `12.3 ms (8% of the time)`."""
        whole = "logged time" if self.profile.source == "log" else "time"
        return f"{duration(ms)} ({percent(min(ms, self.whole_ms), self.whole_ms)} of the {whole})"

    def module_of(self, ops: pd.DataFrame, weight: str = "total_ms") -> str | None:
        """The module with the most `weight`, given rows of `ops` or of `primitives`."""
        sites = self.profile.call_sites
        if "op_shapes" in ops:
            ops = ops.rename(columns={"op": "name", "op_shapes": "shapes"})
        keys = ["name", "shapes"]
        weights = ops.groupby(keys)[weight].sum().nlargest(_MOST_PARSED).rename("weight")
        sites = sites[sites["name"].isin(ops["name"].unique()) & sites["module"].notna()]
        if sites.empty or weights.empty:
            return None
        sites = sites.join(weights, on=keys, how="inner")
        # Modules that make the same call share its weight by their time in it.
        parts = sites["total_ms"] / sites.groupby(keys)["total_ms"].transform("sum")
        totals = (parts * sites["weight"]).groupby(sites["module"]).sum()
        return str(totals.idxmax()) if len(totals) else None


def matches(column: "pd.Series[str]", pattern: str) -> "pd.Series[bool]":
    """Searches each distinct text once."""
    search = re.compile(pattern).search
    return column.isin([text for text in column.dropna().unique() if search(text)])


def named(ops: pd.DataFrame, names: Collection[str]) -> pd.DataFrame:
    return ops[ops["name"].isin(names)]


def total(table: pd.DataFrame, column: str = "total_ms") -> float:
    return float(table[column].sum())


def costliest(table: pd.DataFrame, column: str) -> str:
    return str(table.groupby(column, dropna=False)["total_ms"].sum().idxmax())


def shape_text(shape: Shape) -> str:
    return " × ".join(f"{size:,}" for size in shape)


def _size(shape: Shape) -> int:
    return min(math.prod(shape), 1 << 63)


def _shapes(text: str) -> tuple[Shape, ...]:
    """An input that is no single tensor has the shape ()."""
    with suppress(ValueError, TypeError, RecursionError):
        return tuple(
            tuple(one) if isinstance(one, list) and all(type(n) is int for n in one) else ()
            for one in json.loads(text)
        )
    return ()
