"""Optimizes a cell, for `%%dlopt` and for the panel's buttons."""

import warnings
from typing import TYPE_CHECKING, Any

from dlprof_jupyter.base.errors import DlprofWarning
from dlprof_jupyter.notebook.cells import CompiledCell

if TYPE_CHECKING:
    from dlprof_jupyter.api.optimization import Optimization


class CellOptimizer:
    """Only the latest result is kept, since each keeps its models alive."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._latest: tuple[str, Optimization] | None = None

    def search(self, source: str, first_line: int = 1, **options: Any) -> "Optimization":
        __tracebackhide__ = True
        from dlprof_jupyter.api.optimization import optimize

        job = CompiledCell(self._shell, source, first_line).as_step()
        self._latest = (source.strip(), result := optimize(job, **options))
        return result

    def make_faster(self, source: str, first_line: int = 1, **options: Any) -> "Optimization":
        """On the same cell again, the new remedies take the place of the earlier ones."""
        __tracebackhide__ = True
        before = self._latest
        earlier = before[1] if before and before[0] == source.strip() else None
        if earlier and earlier.is_applied:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DlprofWarning)
                earlier.undo()
        else:
            earlier = None
        try:
            result = self.search(source, first_line, **options)
            if result.remedies:
                result.apply()
                earlier = None
            elif earlier:
                print("Nothing was confirmed this time, so the earlier remedies stay applied.")
        finally:
            if earlier:
                earlier.apply()
                self._latest = before
        return result
