"""The Code view: the user's Python lines, with the library calls beneath them."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import pandas as pd

from dlprof_jupyter.analysis.lines import LEAST_MS, by_line, grouped, most_of, place_of, with_causes
from dlprof_jupyter.analysis.plausibility import share_of
from dlprof_jupyter.base.units import count, counted, duration, percent
from dlprof_jupyter.profiles.profile import ProfileData, slowest_rank_of
from dlprof_jupyter.profiles.tables import PHASES
from dlprof_jupyter.views.blocks import (
    Block,
    Chart,
    Columns,
    Row,
    Table,
    Text,
    ViewOptions,
    row_of,
    table_of,
)
from dlprof_jupyter.views.charts import Bar, bar_chart
from dlprof_jupyter.views.headlines import cut_in_the_middle, shortened
from dlprof_jupyter.views.theme import colour_of, legend_of

_BARS, _MOST_BENEATH, _LEAST_SHARE = 8, 12, 0.02
_COLUMNS: Columns = {
    "Line": None,
    "Time": duration,
    "Share": percent,
    "Phase": None,
    "Samples": count,
}


def code(profile: ProfileData, options: ViewOptions) -> Iterator[Block]:
    lines, wall = profile.lines, profile.wall_ms
    innermost = by_line(lines)

    def row(name: str, rows: pd.DataFrame, children: list[Row]) -> Row:
        ms = rows["total_ms"].sum()
        values = name, ms, share_of(ms, wall), most_of(rows, "phase"), rows["samples"].sum()
        return row_of(_COLUMNS, values, children)

    def with_calls(rows: pd.DataFrame) -> Row:
        calls = grouped(rows, ["call", "inside"], _MOST_BENEATH) if rows["call"].any() else []
        return row(_name(rows), rows, [row(_call(one) or "(itself)", one, []) for one in calls])

    def with_lines(rows: pd.DataFrame) -> Row:
        beneath = grouped(rows, ["file", "line"], _MOST_BENEATH)
        return row(_name(rows, "outer_"), rows, [row(_name(one), one, []) for one in beneath])

    bars = [_bar(rows, wall) for rows in innermost[:_BARS]]
    caption = f"From {counted(int(lines['samples'].sum()), 'sample')} of the stack."
    legend = legend_of(pd.concat(innermost[:_BARS])["phase"].dropna().unique())
    yield Chart("Top lines", caption, bar_chart(bars, options.dark), legend)
    if profile.stats.lines_skewed:
        yield Text(
            "Other Python threads were busy, so operators and waits may have been charged for up "
            "to 5 ms of the Python before them.",
            "warning",
        )
    caption = "Time goes to your innermost line. Open one for the library calls beneath it."
    yield table_of("Your lines", caption, _COLUMNS, map(with_calls, innermost))
    own = lines[lines["file"].notna()]
    if ((own["file"] != own["outer_file"]) | (own["line"] != own["outer_line"])).any():
        caption = "The profiled code's own lines, with your functions that they call."
        outermost = map(with_lines, by_line(own, outer=True))
        yield table_of("Outermost lines", caption, _COLUMNS, outermost)


def brief_lines(profile: ProfileData, most: int) -> Table:
    """A line that runs a whole job has a row for each phase, so that `other` is explained too."""
    least = max(LEAST_MS, _LEAST_SHARE * profile.wall_ms)
    columns: Columns = {
        "Python line (sampled)": None,
        "Time": duration,
        "Share": percent,
        "Phase": None,
        "Costliest call": None,
    }
    rows = [
        (
            shortened(_name(part), 56),
            ms,
            share_of(ms, profile.wall_ms),
            most_of(part, "phase"),
            cut_in_the_middle(_last_call(grouped(part, ["call", "inside"], 1)[0]), 44),
        )
        for part in grouped(with_causes(profile.lines), ["file", "line", "phase", "cause"], most)
        if (ms := part["total_ms"].sum()) >= least
    ]
    return table_of("", "", columns, rows)


def heat(profile: ProfileData, file: str) -> list[dict[str, Any]]:
    """For a cell's gutter. A line of the profiled code includes the functions that it calls."""
    times: Counter[tuple[int, str]] = Counter()
    row: Any
    for row in slowest_rank_of(profile).lines.itertuples():
        places = {(row.file, row.line, row.code), (row.outer_file, row.outer_line, row.outer_code)}
        for in_file, line, text in places:
            if in_file == file and isinstance(text, str):
                times[int(line), text] += row.total_ms
    wall = profile.wall_ms
    return [
        {
            "line": line,
            "code": text,
            "share": min(1.0, ms / wall),
            "label": percent(min(ms, wall), wall),
            "detail": f"About {duration(ms)} of {duration(wall)}, by samples of the stack",
        }
        for (line, text), ms in sorted(times.items())
        if ms >= max(LEAST_MS, 0.01 * wall)
    ]


def _bar(rows: pd.DataFrame, wall: float) -> Bar:
    ms, phases = rows["total_ms"].sum(), rows.groupby("phase")["total_ms"].sum()
    parts = [
        (part, colour_of(phase), f"{phase}: {duration(part)}")
        for phase in PHASES
        if (part := phases.get(phase))
    ]
    return Bar(_name(rows), f"{duration(ms)} · {percent(share_of(ms, wall))}", parts)


def _name(rows: pd.DataFrame, prefix: str = "") -> str:
    file, line, text = (rows[f"{prefix}{column}"].iloc[0] for column in ("file", "line", "code"))
    return f"{place_of(file, line)}  {text if isinstance(text, str) else ''}".rstrip()


def _call(rows: pd.DataFrame) -> str:
    names = (most_of(rows, column) for column in ("call", "inside"))
    return " → ".join(dict.fromkeys(filter(None, names)))


def _last_call(rows: pd.DataFrame) -> str:
    """What the line called says most, unless that is a framework that runs the whole job."""
    call, inside = most_of(rows, "call") or "", most_of(rows, "inside")
    return inside if inside and not call.startswith(("torch.", "pandas.")) else call
