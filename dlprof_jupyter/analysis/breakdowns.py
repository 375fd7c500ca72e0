"""A tally turned into the profile's tables."""

from collections import defaultdict
from collections.abc import Mapping
from math import isnan, nan
from operator import itemgetter
from typing import Any

import pandas as pd

from dlprof_jupyter.analysis.call_sites import call_site_table
from dlprof_jupyter.analysis.events import ModuleNode, Signature
from dlprof_jupyter.analysis.library_costs import call_bytes, call_flops
from dlprof_jupyter.analysis.tally import CallSite, Sums, Tally
from dlprof_jupyter.profiles.tables import PHASES, from_columns, from_rows

NS_PER_MS = 1e6


def tables_from(tally: Tally, rank: int | None = None) -> dict[str, Any]:
    builders = {
        "ops": (_ops, "self_ms"),
        "modules": (_modules, None),
        "primitives": (_primitives, "total_ms"),
        "partitions": (_partitions, "total_ms"),
        "kernels": (_kernels, "total_ms"),
    }
    tables = {"call_sites": call_site_table(tally, rank)}
    for name, (build, longest_first) in builders.items():
        rows = [{**row, "calls": round(row["calls"]), "rank": rank} for row in build(tally)]
        if longest_first:
            rows.sort(key=itemgetter(longest_first), reverse=True)
        tables[name] = from_rows(name, rows)
    return tables


def phase_table(ns_by_phase: Mapping[str, float]) -> pd.DataFrame:
    times = [ns_by_phase.get(phase, 0) / NS_PER_MS for phase in PHASES]
    return from_columns("phases", {"phase": PHASES, "total_ms": times})


def creation_totals(tally: Tally) -> dict[str, Any]:
    """For `Stats`. It includes primitives that were created and never run."""
    if not tally.creations:
        return {}
    return {
        "create_ms": sum(sums.total for sums in tally.creations.values()) / NS_PER_MS,
        "cache_misses": round(sum(sums.calls for sums in tally.creations.values())),
    }


def _accumulate(row: dict[str, Any], **amounts: float) -> None:
    """Add known amounts; a column that never gets one stays unknown."""
    for column, amount in amounts.items():
        if not isnan(amount):
            row[column] = row.get(column, 0) + amount


def _counts(sums: Sums) -> dict[str, float]:
    return {
        "calls": sums.calls,
        "recorded_calls": sums.recorded,
        "calls_error": sums.error,
        "name_calls_error": sums.name_error,
    }


def _ops(tally: Tally) -> list[dict[str, Any]]:
    rows: dict[tuple[Any, ...], dict[str, Any]] = {}
    merged: dict[tuple[Signature, str | None, bool], Sums] = defaultdict(Sums)
    for (site, owns_cost), sums in tally.ops.items():
        merged[site.signature, site.phase, owns_cost].absorb(sums)
    for (signature, phase, owns_cost), sums in merged.items():
        identity = {
            "name": signature.name,
            "shapes": signature.shapes_text,
            "phase": phase or "other",
            "dtypes": ", ".join(signature.dtypes) or None,
            "kind": signature.kind,
        }
        row = rows.setdefault(tuple(identity.values()), identity)
        _accumulate(
            row,
            **_counts(sums),
            self_ms=sums.own / NS_PER_MS,
            total_ms=sums.total / NS_PER_MS,
            device_ms=sums.device / NS_PER_MS if tally.kernels else nan,
        )
        if owns_cost and (cost := signature.cost):
            _accumulate(row, flops=cost.flops * sums.calls, bytes=cost.bytes * sums.calls)
    return list(rows.values())


def _modules(tally: Tally) -> list[dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {}

    def row_of(node: ModuleNode) -> dict[str, Any]:
        if node.path not in rows:
            times = ("forward_ms", "backward_ms", "self_forward_ms", "self_backward_ms")
            rows[node.path] = {
                "path": node.path,
                "type": node.type,
                "parent": node.parent.path if node.parent else None,
                **dict.fromkeys(("calls", "recorded_calls", "calls_error", *times), 0),
            }
        return rows[node.path]

    for (node, backward), sums in tally.modules.items():
        lineage = [node]
        while lineage[0].parent is not None:
            lineage.insert(0, lineage[0].parent)
        column = "backward_ms" if backward else "forward_ms"
        for member in lineage:
            row_of(member)[column] += sums.own / NS_PER_MS
        row_of(node)[f"self_{column}"] += sums.own / NS_PER_MS
        _accumulate(row_of(node), **_counts(sums))
    return list(rows.values())


def _primitives(tally: Tally) -> list[dict[str, Any]]:
    def key(site: CallSite) -> tuple[Any, ...]:
        op = site.op
        return site.call, site.direction, site.phase, op and op.name, op and op.shapes_text

    rows: dict[tuple[Any, ...], dict[str, Any]] = {}
    for site, sums in tally.calls.items():
        if key(site) not in rows:
            rows[key(site)] = _describe(site)
            if tally.creations and site.call.library == "onednn":
                rows[key(site)].update(create_ms=0, cache_misses=0)
        _accumulate(
            rows[key(site)],
            **_counts(sums),
            total_ms=sums.total / NS_PER_MS,
            flops=_flops(site, sums),
            bytes=call_bytes(site.call) * sums.calls,
        )
    for site, sums in tally.creations.items():
        if row := rows.get(key(site)):
            _accumulate(row, create_ms=sums.total / NS_PER_MS, cache_misses=round(sums.calls))
    return list(rows.values())


def _flops(site: CallSite, sums: Sums) -> float:
    op = site.op
    # A batched product prints only pointers, but it is the whole of its operator's work.
    if site.call.kind == "gemm_batch" and op and op.cost and "bmm" in op.name:
        return op.cost.flops * sums.calls
    return call_flops(site.call) * sums.calls


def _describe(site: CallSite) -> dict[str, Any]:
    printed = (*site.call.__struct_fields__, "dtype", "layout", "post_ops")
    return {
        **{name: getattr(site.call, name) for name in printed},
        "direction": site.direction,
        "op": site.op and site.op.name,
        "op_shapes": site.op and site.op.shapes_text,
        "phase": site.phase,
    }


def _partitions(tally: Tally) -> list[dict[str, Any]]:
    return [
        {
            "kind": call.kind,
            "ops": call.problem,
            "calls_error": sums.error,
            "calls": sums.calls,
            "total_ms": sums.total / NS_PER_MS,
        }
        for call, sums in tally.partitions.items()
    ]


def _kernels(tally: Tally) -> list[dict[str, Any]]:
    rows: dict[tuple[Any, ...], dict[str, Any]] = defaultdict(dict)
    for site, sums in tally.kernels.items():
        row = rows[site.name, site.op, site.phase]
        row.update(name=site.name, op=site.op, phase=site.phase)
        _accumulate(
            row,
            **_counts(sums),
            total_ms=sums.total / NS_PER_MS,
            message_bytes=nan if site.message_bytes is None else site.message_bytes * sums.calls,
        )
    return list(rows.values())
