"""Fewer boxes for a chart, with no time lost."""

import numpy as np
import pandas as pd

MERGED = "Short neighbours are drawn as one box, as wide as their times together."


def merged(spans: pd.DataFrame, lane: list[str], most: int) -> pd.DataFrame:
    """Each lane keeps its total. A merged row is its longest part's in all but name and times."""
    if len(spans) <= most:
        return spans
    spans = spans.reset_index(drop=True)
    starts, lengths = spans["start_ms"].to_numpy(), spans["total_ms"].to_numpy()
    lanes = spans.groupby(lane, observed=True, dropna=False, sort=False).ngroup().to_numpy()
    reach = max(np.ptp(starts), lengths.max(), 1e-9)
    for cells in most >> np.arange(most.bit_length()):
        width = reach / cells
        shared = lanes * (cells + 1) + ((starts - starts.min()) / width).astype(int)
        groups, kinds = pd.factorize(np.where(lengths < width, shared, -1 - spans.index))
        if len(kinds) <= most:
            break
    grouped = spans.groupby(groups)
    rows = spans.loc[grouped["total_ms"].idxmax()].reset_index(drop=True)
    others = grouped.size() - 1
    names = rows["name"].astype(str)
    return rows.assign(
        name=names.where(others == 0, names + " and " + others.astype(str) + " more"),
        start_ms=grouped["start_ms"].min(),
        total_ms=grouped["total_ms"].sum(),
    )
