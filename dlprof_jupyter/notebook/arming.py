"""Profiles or tunes a cell at the panel's request, without changing its source."""

from typing import Any

from dlprof_jupyter.notebook.arguments import UNSEEN_LINE
from dlprof_jupyter.notebook.cells import current_cell
from dlprof_jupyter.notebook.magics import register


class Arming:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._magics: dict[str | None, str] = {}
        shell.input_transformers_cleanup.append(self._add_magic)
        # From here on, the magic transforms the body, which must not gain the magic again.
        shell.events.register("pre_run_cell", self._disarm)

    def arm(self, cell: str, armed: bool, magic: str) -> None:
        if not armed:
            self._magics.pop(cell, None)
            return
        if self._shell.find_cell_magic(magic) is None:
            register(self._shell)
        self._magics[cell] = magic

    def _add_magic(self, lines: list[str]) -> list[str]:
        magic = self._magics and self._magics.get(current_cell(self._shell)[1])
        if not magic or not lines:
            return lines
        present = ("%%dlprof", "%dlprof") if magic == "dlprof" else ("%%dltune",)
        if any(line.lstrip().startswith(present) for line in lines):
            return lines
        if lines[0].lstrip().startswith(("%%dlprof", "%%dltune", "%%dlopt")):
            # One of our magics stands in for the other; the blank keeps the line numbers.
            lines = ["\n", *lines[1:]]
        return [f"%%{magic} {UNSEEN_LINE}\n", *lines]

    def _disarm(self, _: object) -> None:
        self._magics.pop(current_cell(self._shell)[1], None)
