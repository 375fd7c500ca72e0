"""What the buttons in the panel's views do."""

from collections.abc import Iterable

from dlprof_jupyter.base.errors import DlprofError
from dlprof_jupyter.notebook.cell_optimizer import CellOptimizer
from dlprof_jupyter.notebook.history import Entry
from dlprof_jupyter.views.blocks import Action, Block

_ON_THE_CELL = ("optimize", "try")


def possible(blocks: Iterable[Block], entry: Entry) -> list[Block]:
    """Without the buttons that need a cell's code, if that is not known."""
    return [
        block
        for block in blocks
        if entry.source or not isinstance(block, Action) or _verb(block.action) not in _ON_THE_CELL
    ]


def perform(action: str, entry: Entry | None, optimizer: CellOptimizer) -> None:
    match action.split():
        case ["apply" | "undo" as verb]:
            from dlprof_jupyter.api.optimization import on_show

            on_show().apply() if verb == "apply" else on_show().undo()
        case ["project"] if entry:
            from dlprof_jupyter.api.profile import project_with_curve

            project_with_curve(entry.profile)
        case ["optimize"] if entry and entry.source:
            optimizer.make_faster(entry.source)
        case ["try", remedy] if entry and entry.source:
            from dlprof_jupyter.optimization.catalogue import REMEDIES

            # Nothing is applied, so its side effect is the user's to accept afterwards.
            has_effect = remedy in REMEDIES and REMEDIES[remedy].side_effect
            optimizer.search(entry.source, only=[remedy], allow=[remedy] if has_effect else [])
        case _:
            raise DlprofError("That cannot be done with this profile.")


def _verb(action: str) -> str:
    return action.partition(" ")[0]
