"""How results reach the user: as cell output, and in the panel if they belong to no profile."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, ClassVar

latest: dict[str, Any] = {}
observers: list[Callable[[str], None]] = []
"""Called with the kind, on the thread that published it."""


def publish(kind: str, report: Any) -> None:
    latest[kind] = report
    for observer in list(observers):
        observer(kind)


class Shown:
    """A result that prints as text, and as HTML in a notebook."""

    _view: ClassVar[str]
    """`module.function` in `views`, which turns it into blocks. Named, so it loads when needed."""

    def __repr__(self) -> str:
        return self._shown_by("blocks_as_text")

    def _repr_html_(self) -> str:
        return self._shown_by("blocks_as_html")

    def _shown_by(self, writer: str) -> str:
        module, function = self._view.split(".")
        blocks = getattr(import_module(f"{__package__}.views.{module}"), function)(self)
        return str(getattr(import_module(f"{__package__}.views.static_blocks"), writer)(blocks))
