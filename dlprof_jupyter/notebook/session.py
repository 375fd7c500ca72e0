"""What this package keeps for one IPython shell."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlprof_jupyter.api.observers import observers
from dlprof_jupyter.notebook.cell_optimizer import CellOptimizer
from dlprof_jupyter.notebook.cells import current_cell
from dlprof_jupyter.notebook.history import History
from dlprof_jupyter.notebook.thread_control import ThreadControl

if TYPE_CHECKING:
    from dlprof_jupyter.api.profile import Profile


class NotebookSession:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.history = History()
        self.threads = ThreadControl(shell)
        self.optimizer = CellOptimizer(shell)
        self.on_news: list[Callable[[], None]] = []
        """Called where a new profile may be shown: after a cell, and before a summary."""
        observers.append(self._remember)
        shell.events.register("post_run_cell", self._after_cell)

    def announce(self) -> None:
        for listener in self.on_news:
            listener()

    def _remember(self, profile: "Profile", was_recorded: bool) -> None:
        self.history.add(profile, *(current_cell(self.shell) if was_recorded else ()))

    def _after_cell(self, _: object) -> None:
        self.announce()
        self.threads.refresh()


def session_of(shell: Any) -> NotebookSession:
    if not hasattr(shell, "_dlprof_session"):
        shell._dlprof_session = NotebookSession(shell)
    session: NotebookSession = shell._dlprof_session
    return session
