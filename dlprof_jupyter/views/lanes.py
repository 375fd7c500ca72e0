"""A step's stretches of work, with a row for each lane of each rank."""

from typing import Any

import pandas as pd

from dlprof_jupyter.base.units import duration
from dlprof_jupyter.simulation.engine import COMMUNICATION, COMPUTE, COPY, DATA
from dlprof_jupyter.views.blocks import Chart, ViewOptions
from dlprof_jupyter.views.charts import Box, box_chart
from dlprof_jupyter.views.merging import MERGED, merged
from dlprof_jupyter.views.theme import PHASE_COLOURS

_COLOURS = {
    COMPUTE: PHASE_COLOURS["forward"],
    COMMUNICATION: PHASE_COLOURS["backward"],
    COPY: PHASE_COLOURS["optimizer"],
    DATA: PHASE_COLOURS["data"],
}
_MOST_BOXES, _MOST_RANKS = 5000, 32


def lanes_chart(title: str, caption: str, spans: pd.DataFrame, options: ViewOptions) -> Chart:
    """A row for each lane, under the name of its rank. Rank -1 goes by its lane's name."""
    end = float((spans["start_ms"] + spans["total_ms"]).max()) if len(spans) else 0.0
    if (ranks := spans["rank"][spans["rank"] >= 0].nunique()) > _MOST_RANKS:
        caption += f" The first {_MOST_RANKS} of {ranks} ranks are drawn."
        spans = spans[spans["rank"].rank(method="dense") <= _MOST_RANKS + (spans["rank"].min() < 0)]
    if len(spans) > _MOST_BOXES:
        caption += f" {MERGED}"
        spans = merged(spans, ["rank", "lane"], _MOST_BOXES)
    boxes, y = [], 0
    span: Any
    for rank, of_rank in spans.groupby("rank"):
        heading = of_rank["lane"].iloc[0] if rank == -1 else f"Rank {rank}"
        boxes.append(Box(0, end, y, heading, "transparent", heading, ""))
        for lane, in_lane in of_rank.groupby("lane", sort=False):
            y += 1
            for span in in_lane.itertuples():
                left, right = round(span.start_ms, 4), round(span.start_ms + span.total_ms, 4)
                detail = f"{duration(span.total_ms)}, {lane}"
                name = span.name[:160]
                boxes.append(Box(left, right, y, name, _colour(span.cause), name, detail))
        y += 1
    legend = [(cause, _colour(cause)) for cause in spans["cause"].unique()]
    return Chart(title, caption, box_chart(boxes, end, options.dark), legend, full_width=True)


def _colour(cause: str) -> str:
    return _COLOURS.get(cause, PHASE_COLOURS["other"])
