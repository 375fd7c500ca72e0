"""Profiles a cell at the panel's request, without changing its source."""

import re
from typing import Any

from dlprof_jupyter.notebook.arguments import UNSEEN_LINE
from dlprof_jupyter.notebook.cells import current_cell, without_our_magic
from dlprof_jupyter.notebook.magics import register

_PROFILES_ITSELF = re.compile(r"^\s*(%%?dlprof\b|with\s+((dl|dlprof_jupyter)\.)?record\()", re.M)


class Arming:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._cells: set[str | None] = set()
        shell.input_transformers_cleanup.append(self._add_magic)
        # From here on, the magic transforms the body, which must not gain the magic again.
        shell.events.register("pre_run_cell", self._disarm)

    def arm(self, cell: str, armed: bool) -> None:
        if not armed:
            self._cells.discard(cell)
            return
        if self._shell.find_cell_magic("dlprof") is None:
            register(self._shell)
        self._cells.add(cell)

    def _add_magic(self, lines: list[str]) -> list[str]:
        if not (self._cells and lines and current_cell(self._shell)[1] in self._cells):
            return lines
        if _PROFILES_ITSELF.search(source := "".join(lines)):
            return lines
        return [f"%%dlprof {UNSEEN_LINE}\n", *without_our_magic(source).splitlines(keepends=True)]

    def _disarm(self, _: object) -> None:
        self._cells.discard(current_cell(self._shell)[1])
