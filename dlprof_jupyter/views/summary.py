"""The compact summary under a cell, as plain text and as static HTML."""

import re
from collections.abc import Iterator
from functools import cache
from textwrap import wrap
from typing import Any, NamedTuple

import pandas as pd
from jinja2 import Environment, PackageLoader

from dlprof_jupyter.analysis.comparison import Comparison
from dlprof_jupyter.base.units import count, counted, duration, percent, scaled
from dlprof_jupyter.profiles.profile import ProfileData, slowest_rank_of
from dlprof_jupyter.views import comparison_words, headlines
from dlprof_jupyter.views.blocks import Figure
from dlprof_jupyter.views.headlines import shortened
from dlprof_jupyter.views.theme import colour_of

_ROWS, _MOST_RANKS, _MOST_NOTES, _NAME_WIDTH = 6, 16, 12, 56
_INDENTED: dict[str, Any] = {"initial_indent": "   ", "subsequent_indent": "   "}
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class _Section(NamedTuple):
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]


class _Summary(NamedTuple):
    verdict: str
    figures: list[Figure]
    phases: list[tuple[str, str, float, str]]
    """Name, colour, percentage and text."""
    sections: list[_Section]
    notes: list[str]
    findings: tuple[tuple[str, str, str], ...] = ()
    """Title, saving and evidence."""


@cache
def templates() -> Environment:
    loader = PackageLoader("dlprof_jupyter.views")
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    # Bokeh's JSON defines each model where it first appears, so the order of keys must stay.
    environment.policies["json.dumps_kwargs"] = {"sort_keys": False}
    return environment


def as_html(subject: ProfileData | Comparison) -> str:
    return templates().get_template("summary.html").render(_summarise(subject)._asdict())


def as_text(subject: ProfileData | Comparison) -> str:
    summary = _summarise(subject)
    lines = [summary.verdict, ""]
    lines += _aligned([(one.label, one.value, one.hint) for one in summary.figures], last_left=True)
    if summary.phases:
        lines += ["", *_aligned([("Phase", "Time"), *((p[0], p[3]) for p in summary.phases)])]
    if summary.findings:
        lines += ["", "What to change"]
    for number, (title, saving, evidence) in enumerate(summary.findings, 1):
        lines += [f"{number}. {title} ({saving})", *wrap(evidence, 100, **_INDENTED)]
    for section in summary.sections:
        rows = [section.columns, *section.rows]
        lines += ["", *_aligned(rows, last_left=section.columns[-1] == "Change")]
    # A name from a file must not be able to steer the terminal.
    return "\n".join(_CONTROL.sub("?", line) for line in (*lines, "", *summary.notes)).rstrip()


def _aligned(rows: list[tuple[str, ...]], last_left: bool = False) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    left = {0, len(widths) - 1} if last_left else {0}
    return [
        "  ".join(
            cell.ljust(width) if index in left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def _summarise(subject: ProfileData | Comparison) -> _Summary:
    if isinstance(subject, Comparison):
        return _of_comparison(subject)
    profile = slowest_rank_of(subject)
    wall = profile.wall_ms
    phases = [
        (phase, colour_of(phase), 100 * ms / wall, f"{duration(ms)} ({percent(ms, wall)})")
        for phase, ms in profile.phases.itertuples(index=False)
        if ms > 0 and wall > 0 and len(profile.ops)
    ]
    machine = "; ".join(
        f"{one.label} {one.value}" for one in headlines.environment_figures(profile)
    )
    notes = [*headlines.caveats(subject)[:_MOST_NOTES], headlines.recording_note(profile), machine]
    found = profile.findings
    if found:
        where = "in the panel's Findings tab and in the profile's .findings"
        notes.insert(
            -2, f"Savings are estimates. {counted(len(found), 'finding')} with code: {where}."
        )
    sections = [section for section in _sections(profile) if section.rows]
    if subject.events["rank"].nunique() > 1:
        section, words = _of_ranks(subject)
        sections.insert(0, section)
        notes.insert(0, words)
    return _Summary(
        headlines.verdict(profile),
        list(headlines.key_figures(profile)),
        phases,
        sections,
        [shortened(note, 600) for note in notes if note],
        tuple(
            (shortened(one.title), headlines.saving_text(one), shortened(one.evidence, 400))
            for one in found[: headlines.TOP_FINDINGS]
        ),
    )


def _of_ranks(profile: ProfileData) -> tuple[_Section, str]:
    # Imported here, so that the summary of one rank does not wait for SciPy.
    from dlprof_jupyter.simulation.balance import balance_of
    from dlprof_jupyter.views.balance import balance_blocks

    verdict, table = balance_blocks(balance_of(profile))
    titles = (table.title, *(column.title for column in table.columns[1:]))
    rows = [tuple(text for _, text in row.cells) for row in table.rows[:_MOST_RANKS]]
    cut = f" The first {_MOST_RANKS} ranks are shown." if len(table.rows) > _MOST_RANKS else ""
    return _Section(titles, rows), f"{verdict.text} {table.caption}{cut}"


def _sections(profile: ProfileData) -> Iterator[_Section]:
    def top(title: str, table: pd.DataFrame, time: str, time_title: str) -> _Section:
        totals = table.groupby("name")[[time, "calls"]].sum().nlargest(_ROWS, time)
        whole = headlines.whole_ms(profile)
        rows = [
            (shortened(name, _NAME_WIDTH), duration(ms), percent(ms, whole), count(calls))
            for name, ms, calls in totals.itertuples()
        ]
        return _Section((title, time_title, "Share", "Calls"), list(rows))

    calls, ops = profile.primitives, profile.ops
    yield top("Operator", headlines.operators_of(profile), "self_ms", "Self time")
    yield top("Primitive", calls.assign(name=headlines.primitive_names(calls)), "total_ms", "Time")
    yield top("GPU kernel", profile.kernels, "total_ms", "Time")
    own_labels = ~ops["name"].str.match(r"Optimizer\.|enumerate\(DataLoader|ProfilerStep")
    yield top("Label", ops[(ops["kind"] == "label") & own_labels], "total_ms", "Time")
    modules = profile.modules
    own_time = modules["self_forward_ms"] + modules["self_backward_ms"]
    yield _Section(
        ("Module (own time)", "Forward", "Backward"),
        [
            (
                shortened(f"{row.path} ({row.type})", _NAME_WIDTH),
                duration(row.self_forward_ms),
                duration(row.self_backward_ms),
            )
            for row in modules.loc[own_time.nlargest(_ROWS).index].itertuples()
        ],
    )
    held = profile.memory[profile.memory["at_peak_bytes"] > 0].head(_ROWS)
    yield _Section(
        ("Held at the peak by", "Size"),
        [
            (shortened(holder_name(op, module), _NAME_WIDTH), scaled(size, "B"))
            for op, module, size in held[["op", "module", "at_peak_bytes"]].itertuples(index=False)
        ],
    )


def holder_name(op: object, module: object) -> str:
    name = op if isinstance(op, str) else "(no operator)"
    return f"{name} in {module}" if isinstance(module, str) else name


def _of_comparison(comparison: Comparison) -> _Summary:
    sections = [
        _Section(
            (title, "Difference", "Reference", "Compared", "Change"),
            [
                (
                    shortened(comparison_words.row_name(row), _NAME_WIDTH),
                    duration(row.difference_ms, signed=True),
                    duration(row.a_ms),
                    duration(row.b_ms),
                    comparison_words.row_change(row),
                )
                for row in rows[(rows["a_ms"] != 0) | (rows["b_ms"] != 0)].head(_ROWS).itertuples()
            ],
        )
        for title, rows in comparison_words.levels(comparison)
    ]
    settings = comparison_words.changed_settings(comparison)[:_MOST_NOTES]
    return _Summary(
        comparison_words.verdict(comparison),
        comparison_words.key_figures(comparison),
        [],
        sections,
        [*(f"Changed {setting}." for setting in settings), *comparison.notes],
    )
