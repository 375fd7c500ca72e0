"""`dl.compare`: what changed between two profiles, and what each change cost."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import pandas as pd

from dlprof_jupyter.analysis.like_steps import Extent, basis_of, extent_of
from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.profiles.profile import ProfileData, slowest_rank_of

REST = {
    "phase": "(rounding)",
    "module": "(outside modules)",
    "operator": "(outside operators)",
    "primitive": "(outside oneDNN and MKL)",
    "kernel": "(GPU idle, less overlap)",
}
# A sampled count is an estimate, so smaller differences in calls are not reported.
_SAMPLED_TOLERANCE = 0.05
_SHARE_MOVED = 0.02


@dataclass(eq=False, repr=False, frozen=True)
class ComparisonData:
    """How `b` differs from `a`. In `table`, the rows of each level add up to `difference_ms`."""

    names: tuple[str, str]
    basis: str
    """What the times are: wall time per `step` or `sample`, of the `run`, or `library` time."""
    a_ms: float
    b_ms: float
    a_median_ms: float | None
    b_median_ms: float | None
    extents: tuple[Extent, Extent]
    table: pd.DataFrame
    settings: pd.DataFrame
    notes: list[str]

    @property
    def difference_ms(self) -> float:
        return self.b_ms - self.a_ms


def compare(a: ProfileData, b: ProfileData) -> ComparisonData:
    """Explain the time of `b` against the reference `a`: per step, if their steps are alike."""
    for given in (a, b):
        if not isinstance(given, ProfileData):
            hint = (
                " Read a file with dl.load first." if isinstance(given, str | os.PathLike) else ""
            )
            raise ArgumentError(f"compare needs two profiles, not {type(given).__name__}.{hint}")
    a, b = slowest_rank_of(a), slowest_rank_of(b)
    names = (a.name, b.name) if a.name != b.name else (f"{a.name} (A)", f"{b.name} (B)")
    basis, reason = basis_of(a, b)
    if basis == "library" and (a.primitives.empty or b.primitives.empty):
        raise ArgumentError(
            f"{a.name} and {b.name} have nothing in common: a verbose log can be compared only "
            "with a profile that has oneDNN or MKL calls."
        )
    extents = extent_of(a), extent_of(b)
    per = [extent.units(basis) for extent in extents]
    totals = [
        float(profile.primitives["total_ms"].sum() if basis == "library" else profile.wall_ms) / n
        for profile, n in zip((a, b), per, strict=True)
    ]
    rows = [_rows(a, per[0], {}), _rows(b, per[1], _root_aliases(a, b))]
    tolerance = _SAMPLED_TOLERANCE if a.stats.sampled or b.stats.sampled else 1e-9
    levels = [
        _level(level, rows[0][level], rows[1][level], totals, tolerance)
        for level in (["primitive"] if basis == "library" else REST)
        if _is_comparable(level, a, b, rows)
    ]
    table = pd.concat(levels, ignore_index=True).sort_values(
        "difference_ms", key=abs, ascending=False, kind="stable", ignore_index=True
    )
    notes = list(_notes(a, b, names, basis, totals))
    return ComparisonData(
        names,
        basis,
        totals[0],
        totals[1],
        a.stats.step_p50_ms,
        b.stats.step_p50_ms,
        extents,
        table,
        _changed_settings(a, b),
        [reason, *notes] if reason else notes,
    )


def _is_comparable(
    level: str, a: ProfileData, b: ProfileData, rows: list[dict[str, pd.DataFrame]]
) -> bool:
    """A level that one side could not have recorded would show everything as new."""
    filled = [not side[level].empty for side in rows]
    return all(filled) or (any(filled) and a.source == b.source == "run")


def _root_aliases(a: ProfileData, b: ProfileData) -> dict[str, str]:
    """Pairs models that differ in the name of their variable: by type, or as the only one left."""

    def roots(profile: ProfileData, other: ProfileData) -> dict[str, str]:
        own = profile.modules[profile.modules["parent"].isna()]
        own = own[~own["path"].isin(other.modules["path"])]
        return dict(zip(own["path"], own["type"], strict=True))

    ours, theirs, aliases = roots(a, b), roots(b, a), {}
    for path, kind in list(theirs.items()):
        if match := next((name for name, other in ours.items() if other == kind), None):
            aliases[path] = match
            del ours[match], theirs[path]
    if len(ours) == len(theirs) == 1:
        aliases[next(iter(theirs))] = next(iter(ours))
    return aliases


def _rows(profile: ProfileData, units: int, aliases: dict[str, str]) -> dict[str, pd.DataFrame]:
    """For each level: name, phase, ms, calls, and the text whose change is worth naming."""

    def renamed(path: str) -> str:
        root = next((root for root in aliases if f"{path}.".startswith(f"{root}.")), None)
        return path if root is None else aliases[root] + path[len(root) :]

    def level(table: pd.DataFrame, ms: str, **columns: object) -> pd.DataFrame:
        blank = {"calls": math.nan, "shapes": None, "implementation": None}
        missing = {name: value for name, value in blank.items() if name not in table}
        rows = table.assign(**{**missing, **columns})  # type: ignore[arg-type]
        return rows.assign(ms=rows[ms] / units, calls=rows["calls"] / units)

    modules, calls = profile.modules, profile.primitives
    paths = modules["path"].map(renamed)
    backward = level(modules, "self_backward_ms", name=paths, phase="backward", calls=math.nan)
    ops = profile.ops
    return {
        "phase": level(profile.phases, "total_ms", name=profile.phases["phase"]),
        "module": pd.concat(
            [
                level(modules, "self_forward_ms", name=paths, phase="forward"),
                backward[backward["ms"] > 0],
            ]
        ),
        "operator": level(ops[ops["self_ms"].notna()], "self_ms"),
        "primitive": level(
            calls,
            "total_ms",
            name=calls["library"] + " " + calls["kind"],
            phase=calls["direction"].replace("undef", ""),
            shapes=calls["problem"],
            implementation=calls["implementation"] + calls["layout"].map(_source_layout),
        ),
        "kernel": level(profile.kernels, "total_ms", phase=""),
    }


def _source_layout(layout: object) -> str:
    return f" {layout.split()[0]}" if isinstance(layout, str) else ""


def _level(
    level: str, a: pd.DataFrame, b: pd.DataFrame, totals: list[float], tolerance: float
) -> pd.DataFrame:
    before, after = _grouped(a), _grouped(b)
    rows = []
    for key in {**before, **after}:
        old, new = before.get(key), after.get(key)
        rows.append(
            {
                "name": key[0],
                "phase": key[1],
                "a_ms": old.ms if old else 0.0,
                "b_ms": new.ms if new else 0.0,
                "a_calls": old.calls if old else 0.0,
                "b_calls": new.calls if new else 0.0,
                **_changes(old, new, totals, tolerance),
            }
        )
    rest = [total - float(side["ms"].sum()) for total, side in zip(totals, (a, b), strict=True)]
    if max(map(abs, rest)) > 1e-9 * max(totals):
        unchanged = {"phase": "", "changes": (), "detail": ""}
        rows.append({"name": REST[level], "a_ms": rest[0], "b_ms": rest[1], **unchanged})
    table = pd.DataFrame(rows).assign(
        level=level,
        change=lambda rows: rows["changes"].map(", ".join),
        difference_ms=lambda rows: rows["b_ms"] - rows["a_ms"],
        a_share=lambda rows: rows["a_ms"] / (totals[0] or math.nan),
        b_share=lambda rows: rows["b_ms"] / (totals[1] or math.nan),
    )
    order = "level name phase difference_ms a_ms b_ms a_calls b_calls a_share b_share change detail"
    return table.reindex(columns=[*order.split(), "changes"])


@dataclass
class _Group:
    ms: float
    calls: float
    variants: dict[str, dict[str, float]]
    """Time by shape, and by implementation."""


def _grouped(rows: pd.DataFrame) -> dict[tuple[str, str], _Group]:
    groups: dict[tuple[str, str], _Group] = {}
    columns = rows[["name", "phase", "ms", "calls", "shapes", "implementation"]]
    for name, phase, ms, calls, *texts in columns.itertuples(index=False):
        group = groups.setdefault((name, phase), _Group(0, 0, {"shapes": {}, "implementation": {}}))
        group.ms += ms
        group.calls += calls
        for times, text in zip(group.variants.values(), texts, strict=True):
            if isinstance(text, str):
                times[text] = times.get(text, 0) + ms
    return groups


def _changes(
    old: _Group | None, new: _Group | None, totals: list[float], tolerance: float
) -> dict[str, object]:
    if old is None or new is None:
        return {"changes": ("appeared" if old is None else "vanished",), "detail": ""}
    changes, details = [], []
    if abs(new.calls - old.calls) > tolerance * old.calls:
        changes.append("calls")
    for what, before in old.variants.items():
        after = new.variants[what]
        if before and after and before.keys() != after.keys():
            changes.append(what)
            details.append(
                f"{_costliest_only_in(before, after)} → {_costliest_only_in(after, before)}"
            )
    if all(totals) and abs(new.ms / totals[1] - old.ms / totals[0]) >= _SHARE_MOVED:
        changes.append("share")
    return {"changes": tuple(changes), "detail": "; ".join(details)}


def _costliest_only_in(times: dict[str, float], others: dict[str, float]) -> str:
    return max(
        (text for text in times if text not in others), key=times.__getitem__, default="none"
    )


def _changed_settings(a: ProfileData, b: ProfileData) -> pd.DataFrame:
    old, new = (msgspec.structs.asdict(profile.environment) for profile in (a, b))
    if a.source == b.source == "run":
        for name in sorted({*old["variables"], *new["variables"]}):
            old[name], new[name] = (side["variables"].get(name, "unset") for side in (old, new))
    rows = [
        (name, str(old[name]), str(new[name]))
        for name in old
        if name != "variables" and None not in (old[name], new[name]) and old[name] != new[name]
    ]
    return pd.DataFrame(rows, columns=["setting", "a", "b"])


def _notes(
    a: ProfileData, b: ProfileData, names: tuple[str, str], basis: str, totals: list[float]
) -> Iterator[str]:
    for profile, name, mean in zip((a, b), names, totals, strict=True):
        median = profile.stats.step_p50_ms
        if basis == "step" and median and mean > 1.25 * median:
            yield (
                f"In {name}, wall time per step is {mean / median:.1f} times the median "
                "step: it includes warm-up, recording and work outside the steps."
            )
        if profile.stats.slowest_rank is not None:
            yield f"For {name} this is rank {profile.stats.slowest_rank}, the slowest."
    if a.stats.sampled != b.stats.sampled:
        yield "One run was sampled and the other recorded whole, which slows it more."
    yield "Each side is one profiled run, so a small difference may be noise."
