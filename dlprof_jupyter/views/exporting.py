"""`Profile.export`, and the HTML report."""

import os
from collections.abc import Callable
from pathlib import Path

from dlprof_jupyter.base.errors import ArgumentError
from dlprof_jupyter.formats.benchdnn import write_benchdnn
from dlprof_jupyter.formats.chrome_trace import write_chrome_trace
from dlprof_jupyter.formats.csv_tables import write_csv
from dlprof_jupyter.profiles.writing import check_writable, write_files
from dlprof_jupyter.projection.results import ProfileWithProjection
from dlprof_jupyter.views import catalogue
from dlprof_jupyter.views.blocks import ViewOptions
from dlprof_jupyter.views.pages import ShownView, whole_page
from dlprof_jupyter.views.static_blocks import blocks_as_html
from dlprof_jupyter.views.summary import summary

_SUFFIXES = {
    ".html": "html",
    ".htm": "html",
    ".csv": "csv",
    ".json": "chrome",
    ".json.gz": "chrome",
}


def export(
    profile: ProfileWithProjection, path: str | os.PathLike[str], format: str | None
) -> list[str]:
    target = Path(os.path.expanduser(path))
    if format is None:
        name = target.name.lower()
        format = next((kind for suffix, kind in _SUFFIXES.items() if name.endswith(suffix)), None)
        if format is None:
            raise ArgumentError(
                f"The name {target.name!r} does not show a format. End it in .html, .csv or "
                f".json, or pass format= one of {', '.join(_WRITERS)}."
            )
    if format not in _WRITERS:
        raise ArgumentError(f"There is no {format!r} format. Choose from {', '.join(_WRITERS)}.")
    return [str(written) for written in _WRITERS[format](profile, target)]


def views_to_keep(profile: ProfileWithProjection) -> list[ShownView]:
    """For a page with no kernel behind it."""
    return [
        ShownView(name, title, catalogue.build(profile, name, ViewOptions()))
        for name, title in catalogue.views_of(profile)
        if name != "projection" or profile.projection is not None
    ]


def _write_report(profile: ProfileWithProjection, path: Path) -> list[Path]:
    check_writable(path)
    page = whole_page(profile.name, views_to_keep(profile), blocks_as_html(summary(profile)))
    write_files({path: page.encode()})
    return [path]


_WRITERS: dict[str, Callable[[ProfileWithProjection, Path], list[Path]]] = {
    "html": _write_report,
    "csv": write_csv,
    "chrome": write_chrome_trace,
    "benchdnn": write_benchdnn,
}
