"""The tree of distinct calls, with what it takes to make each call again."""

from functools import cache
from typing import Any

import msgspec
import pandas as pd

from dlprof_jupyter.analysis.events import OP, Signature, Site
from dlprof_jupyter.analysis.tally import Tally
from dlprof_jupyter.profiles.tables import from_columns

_COLUMNS = (
    *("site", "parent", "name", "kind", "shapes", "strides", "dtypes", "arguments"),
    *("module", "phase", "calls", "self_ms", "total_ms", "flops", "bytes"),
)


def numbered_sites(tally: Tally) -> dict[Site, int]:
    return {site: n for n, site in enumerate(dict.fromkeys(site for site, _ in tally.ops))}


def call_site_table(tally: Tally, rank: int | None) -> pd.DataFrame:
    numbers, described = numbered_sites(tally), cache(_described)
    rows: dict[Site, list[Any]] = {}
    for (site, owns_cost), sums in tally.ops.items():
        if site not in rows:
            place = (numbers[site], numbers.get(site.parent) if site.parent else None)
            module = site.module.path if site.module else None
            figures = (0.0, 0.0, 0.0, None, None)
            rows[site] = [*place, *described(site.signature), module, site.phase or "other"]
            rows[site] += figures
        row = rows[site]
        row[-5] += sums.calls
        row[-4] += sums.own / 1e6
        row[-3] += sums.total / 1e6
        if owns_cost and (cost := site.signature.cost):
            row[-2] = (row[-2] or 0) + cost.flops * sums.calls
            row[-1] = (row[-1] or 0) + cost.bytes * sums.calls
    columns = dict(zip(_COLUMNS, map(list, zip(*rows.values(), strict=True)), strict=False))
    return from_columns("call_sites", {**columns, "rank": [rank] * len(rows)})


def _described(signature: Signature) -> tuple[str | None, ...]:
    is_whole = signature.kind == OP and signature.shapes
    return (
        signature.name,
        signature.kind,
        signature.shapes_text,
        str(signature.strides) if is_whole and signature.strides else None,
        ", ".join(signature.dtypes) or None,
        _json(signature.values) if is_whole and signature.values else None,
    )


def _json(values: Any) -> str:
    """Infinities and complex numbers become null."""
    return msgspec.json.encode(values, enc_hook=lambda _: None).decode()
