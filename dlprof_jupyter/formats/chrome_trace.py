"""A profile's timeline as a Chrome trace, for Perfetto."""

import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from dlprof_jupyter.base.errors import DlprofError
from dlprof_jupyter.profiles.profile import ProfileData
from dlprof_jupyter.profiles.writing import write_files

_CATEGORIES = {"op": "cpu_op", "label": "user_annotation", "copy": "gpu_memcpy"}
_DETAILS = {
    **dict.fromkeys(("op", "label"), "shapes"),
    **dict.fromkeys(("kernel", "copy"), "operator"),
    "module": "type",
}


def write_chrome_trace(profile: ProfileData, path: Path) -> list[Path]:
    if profile.events.empty:
        why = "a verbose log keeps only totals" if profile.source == "log" else "nothing ran"
        raise DlprofError(f"Cannot write a Chrome trace: the profile has no timeline, as {why}.")
    document = msgspec.json.encode(
        {"displayTimeUnit": "ms", "traceEvents": list(_records(profile))}
    )
    write_files({path: gzip.compress(document, 4) if path.suffix == ".gz" else document})
    return [path]


def _records(profile: ProfileData) -> Iterator[dict[str, Any]]:
    # Perfetto wants numbers as ids, so names go into metadata records.
    tracks: dict[tuple[int, str], int] = {}

    def span(name: str, category: str, row: Any, track: str) -> dict[str, Any]:
        start, end = round(row.start_ms * 1e6), round((row.start_ms + row.total_ms) * 1e6)
        return {
            "ph": "X",
            "cat": category,
            "name": name,
            "pid": row.rank + 1,
            "tid": tracks.setdefault((row.rank, track), len(tracks) + 1),
            "ts": start / 1000,
            "dur": (end - start) / 1000,
        }

    row: Any
    for row in profile.steps[profile.steps["recorded"]].fillna({"rank": 0}).itertuples():
        yield span(f"Step {row.step}", "step", row._replace(rank=int(row.rank)), "Steps")
    events = profile.events.fillna({"rank": 0}).astype({"rank": int})
    for row in events.sort_values(["start_ms", "depth"], kind="stable").itertuples():
        args = {"phase": row.phase, _DETAILS.get(row.kind, "problem"): row.detail}
        track = row.thread if row.kind in ("kernel", "copy") else f"Thread {row.thread}"
        record = span(row.name, _CATEGORIES.get(row.kind, row.kind), row, track)
        yield {**record, "args": {key: text for key, text in args.items() if isinstance(text, str)}}
    for (rank, name), number in tracks.items():
        place = {"ph": "M", "pid": rank + 1, "tid": number}
        process = profile.name if profile.stats.slowest_rank is None else f"Rank {rank}"
        yield {**place, "name": "thread_name", "args": {"name": name}}
        yield {**place, "name": "process_name", "args": {"name": process}}
