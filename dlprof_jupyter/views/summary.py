"""The compact summary of a profile, as it stands under a cell."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import pandas as pd

from dlprof_jupyter.analysis.findings.ranking import findings_of
from dlprof_jupyter.analysis.plausibility import share_of
from dlprof_jupyter.base.units import counted, duration, percent, scaled
from dlprof_jupyter.profiles.profile import ProfileData, slowest_rank_of
from dlprof_jupyter.views import code, headlines, modules
from dlprof_jupyter.views.blocks import Columns, Figures, Table, Text, table_of
from dlprof_jupyter.views.call_counts import calls_in, shown
from dlprof_jupyter.views.headlines import shortened
from dlprof_jupyter.views.memory import holder_name
from dlprof_jupyter.views.static_blocks import Footnotes, Ranking, Shares, StaticBlock
from dlprof_jupyter.views.theme import colour_of

BRIEF_ROWS, MOST_NOTES, _NAME_WIDTH = 6, 12, 56


def summary(whole: ProfileData) -> Iterator[StaticBlock]:
    profile = slowest_rank_of(whole)
    yield Text(headlines.verdict(profile), "verdict")
    yield from headlines.crowding(profile)
    yield Figures("", list(headlines.key_figures(profile)))
    wall = profile.wall_ms
    if wall > 0 and len(profile.ops):
        parts = [
            (phase, colour_of(phase), 100 * ms / wall, f"{duration(ms)} ({percent(ms, wall)})")
            for phase, ms in profile.phases.itertuples(index=False)
            if ms > 0
        ]
        yield Shares(("Phase", "Time"), parts)
    notes = list(headlines.caveats(whole)[:MOST_NOTES])
    if found := findings_of(profile):
        top = [
            (shortened(one.title), headlines.saving_text(one), shortened(one.evidence, 400))
            for one in found[: headlines.TOP_FINDINGS]
        ]
        yield Ranking("What to change", top)
        where = "in the panel's Findings tab and in the profile's .findings"
        notes.append(f"Savings are estimates. {counted(len(found), 'finding')} with code: {where}.")
    if whole.events["rank"].nunique() > 1:
        # Imported here, so that the summary of one rank does not wait for SciPy.
        from dlprof_jupyter.simulation.balance import balance_of
        from dlprof_jupyter.views.balance import balance_blocks

        verdict, table = balance_blocks(balance_of(whole), whole.stats.slowest_rank)
        yield table
        notes.insert(0, verdict.text)
    yield from (table for table in _tables(profile) if table.rows)
    machine = (f"{one.label} {one.value}" for one in headlines.environment_figures(profile))
    notes += [headlines.recording_note(profile) or "", "; ".join(machine)]
    notes.append("The panel has charts and whole tables. So does .explore(), under the cell.")
    yield Footnotes([shortened(note, 600) for note in notes if note])


def brief_table(
    columns: Columns, rows: Iterable[tuple[Any, ...]], cut: Callable[[Any, int], str] = shortened
) -> Table:
    """Each row is a name and its figures."""
    short = ((cut(name, _NAME_WIDTH), *rest) for name, *rest in rows)
    return table_of("", "", columns, short)


def _tables(profile: ProfileData) -> Iterator[Table]:
    def top(title: str, table: pd.DataFrame, time: str, time_title: str) -> Table:
        groups = table.groupby("name")
        rows = (
            (name, ms, ms, calls_in(groups.get_group(name).itertuples(), whole_name=True))
            for name, ms in groups[time].sum().nlargest(BRIEF_ROWS).items()
        )
        share = partial(_share, whole=headlines.whole_ms(profile))
        columns: Columns = {title: None, time_title: duration, "Share": share, "Calls": shown}
        return brief_table(columns, rows)

    calls, ops = profile.primitives, profile.ops
    yield code.brief_lines(profile, BRIEF_ROWS)
    yield top("Operator", headlines.operators_of(profile), "self_ms", "Self time")
    yield top("Primitive", calls.assign(name=headlines.primitive_names(calls)), "total_ms", "Time")
    yield top("GPU kernel", profile.kernels, "total_ms", "Time")
    own_labels = ~ops["name"].str.match(r"Optimizer\.|enumerate\(DataLoader|ProfilerStep")
    yield top("Label", ops[(ops["kind"] == "label") & own_labels], "total_ms", "Time")
    yield modules.models_table(profile, BRIEF_ROWS)
    yield modules.brief_groups(profile, BRIEF_ROWS)
    held = profile.memory[profile.memory["at_peak_bytes"] > 0].head(BRIEF_ROWS).itertuples()
    yield brief_table(
        {"Held at the peak by": None, "Size": lambda size: scaled(size, "B")},
        ((holder_name(row.op, row.module), row.at_peak_bytes) for row in held),
        headlines.cut_in_the_middle,
    )


def _share(ms: float, whole: float) -> str:
    return percent(share_of(ms, whole))
