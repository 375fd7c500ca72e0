"""The profiles and reports that the panel lists. A view is stale once its revision has risen."""

from dataclasses import dataclass, field
from typing import Any

from dlprof_jupyter.base import report_store
from dlprof_jupyter.notebook.history import Entry, History


@dataclass
class _Listed:
    facts: dict[str, Any]
    projection: object
    optimization: int
    """The revision of that report, whose trials the findings show."""
    revision: int
    previews: dict[int, list[str]] = field(default_factory=dict)
    """By the slider's maximum."""


class Listing:
    def __init__(self, history: History) -> None:
        self._history = history
        self._listed: dict[Entry, _Listed] = {}

    def newcomer(self) -> Entry | None:
        """The newest profile, if it has not been listed yet."""
        entries = self._history.entries
        return entries[-1] if entries and entries[-1] not in self._listed else None

    def is_stale(self) -> bool:
        return not all(self._is_current(entry) for entry in self._history.entries)

    def revision_of(self, entry: Entry) -> int:
        return self._listed[entry].revision

    def profiles(self, most_threads: int) -> list[dict[str, Any]]:
        self._listed = {
            entry: self._listed[entry] if self._is_current(entry) else self._list(entry)
            for entry in self._history.entries
        }
        for entry, listed in self._listed.items():
            if most_threads not in listed.previews:
                listed.previews[most_threads] = _previews(entry, most_threads)
        return [
            {
                **listed.facts,
                "name": entry.profile.name,
                "records": entry.source is None,
                "revision": listed.revision,
                "previews": listed.previews[most_threads],
            }
            for entry, listed in self._listed.items()
        ]

    def reports(self) -> list[dict[str, Any]]:
        return [
            {"kind": kind, "title": kind.capitalize(), "revision": number, "quiet": is_quiet(kind)}
            for kind, number in dict(report_store.revisions).items()
        ]

    def _is_current(self, entry: Entry) -> bool:
        listed = self._listed.get(entry)
        return (
            listed is not None
            and listed.projection is entry.profile.projection
            and listed.optimization == report_store.revisions.get("optimization", 0)
        )

    def _list(self, entry: Entry) -> _Listed:
        facts = self._listed[entry].facts if entry in self._listed else _describe(entry)
        optimization = report_store.revisions.get("optimization", 0)
        return _Listed(facts, entry.profile.projection, optimization, report_store.next_revision())


def is_quiet(kind: str) -> bool:
    """Running code publishes these unasked, perhaps every step, so they never take the stage."""
    return kind == "schedule"


def _describe(entry: Entry) -> dict[str, Any]:
    from dlprof_jupyter.base.units import counted, duration
    from dlprof_jupyter.views.catalogue import views_of
    from dlprof_jupyter.views.code import heat
    from dlprof_jupyter.views.headlines import whole_ms

    profile = entry.profile
    step, threads = profile.stats.step_p50_ms, profile.environment.intra_threads
    time = f"{duration(step)} a step" if step else duration(whole_ms(profile))
    return {
        "id": entry.id,
        "prompt": entry.prompt,
        "cell": entry.cell,
        "summary": f"{time}, {counted(threads, 'thread')}" if threads else time,
        "views": views_of(profile),
        "heat": heat(profile, f"In [{entry.prompt}]") if entry.cell else [],
    }


def _previews(entry: Entry, most_threads: int) -> list[str]:
    if entry.profile.projection is None:
        return []
    from dlprof_jupyter.views.projection import previews

    return previews(entry.profile, most_threads)
