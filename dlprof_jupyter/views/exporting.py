"""`Profile.export`, and the HTML report."""

import os
from collections.abc import Callable
from pathlib import Path

from dlprof_jupyter.base.errors import ArgumentError, DlprofError
from dlprof_jupyter.formats.benchdnn import write_benchdnn
from dlprof_jupyter.formats.chrome_trace import write_chrome_trace
from dlprof_jupyter.formats.csv_tables import write_csv
from dlprof_jupyter.profiles.writing import check_writable, write_files
from dlprof_jupyter.projection.results import ProfileWithProjection
from dlprof_jupyter.views import catalogue
from dlprof_jupyter.views.blocks import Action, Dropdown, ViewOptions
from dlprof_jupyter.views.static_blocks import blocks_as_html, templates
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


def _write_report(profile: ProfileWithProjection, path: Path) -> list[Path]:
    check_writable(path)
    static = Path(__file__).with_name("static")
    if not (static / "report.js").exists():
        raise DlprofError("The report's script is not built. In the checkout, run: npm run build")
    views = []
    for name, title in catalogue.views_of(profile):
        if name == "projection" and profile.projection is None:
            continue
        blocks = catalogue.build(profile, name, ViewOptions())
        # With no kernel behind the page, nothing can answer a choice or an action.
        fixed = [block for block in blocks if not isinstance(block, Dropdown | Action)]
        views.append({"id": name, "title": title, "blocks": catalogue.encoded(fixed)})
    page = templates().get_template("report.html")
    text = page.render(
        name=profile.name,
        summary=blocks_as_html(summary(profile)),
        views=views,
        bokeh=catalogue.bokeh_script(),
        script=(static / "report.js").read_text(encoding="utf-8"),
        style=(static / "report.css").read_text(encoding="utf-8"),
    )
    write_files({path: text.encode()})
    return [path]


_WRITERS: dict[str, Callable[[ProfileWithProjection, Path], list[Path]]] = {
    "html": _write_report,
    "csv": write_csv,
    "chrome": write_chrome_trace,
    "benchdnn": write_benchdnn,
}
