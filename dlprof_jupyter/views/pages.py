"""Views as one page that needs nothing else: the HTML report, and `explore()`."""

from html import escape
from pathlib import Path
from typing import NamedTuple

from dlprof_jupyter.base.errors import DlprofError
from dlprof_jupyter.views.blocks import Action, Block, Dropdown
from dlprof_jupyter.views.static_blocks import templates

_STATIC = Path(__file__).with_name("static")


class ShownView(NamedTuple):
    id: str
    title: str
    blocks: list[Block]


class InlinePage:
    """It shows itself when it is a cell's value, or is given to `display`."""

    def __init__(self, title: str, page: str) -> None:
        self._title, self._page = title, page

    def __repr__(self) -> str:
        return f"The views of this {self._title.lower()} need a notebook that shows HTML."

    def _repr_html_(self) -> str:
        # The sandbox keeps its scripts and styles apart from the notebook's.
        return (
            '<div style="height:640px;resize:vertical;overflow:hidden">'
            f'<iframe title="{escape(self._title)}" sandbox="allow-scripts" '
            'style="width:100%;height:100%;border:0;background:#fff" '
            f'srcdoc="{escape(self._page)}"></iframe></div>'
        )


def inline_page(title: str, views: list[ShownView]) -> InlinePage:
    return InlinePage(title, whole_page(title, views))


def whole_page(name: str, views: list[ShownView], summary: str = "") -> str:
    """`summary` is HTML for a reader without scripts. With it, the page also gets a heading."""
    from dlprof_jupyter.views.catalogue import bokeh_script, encoded

    if not (_STATIC / "report.js").exists():
        raise DlprofError("The report's script is not built. In the checkout, run: npm run build")
    # With no kernel behind the page, nothing can answer a choice or an action.
    fixed = [
        {
            "id": one.id,
            "title": one.title,
            "blocks": encoded(b for b in one.blocks if not isinstance(b, Dropdown | Action)),
        }
        for one in views
    ]
    page = templates().get_template("report.html")
    return page.render(
        name=name,
        summary=summary,
        views=fixed,
        bokeh=bokeh_script(),
        script=(_STATIC / "report.js").read_text(encoding="utf-8"),
        style=(_STATIC / "report.css").read_text(encoding="utf-8"),
    )
