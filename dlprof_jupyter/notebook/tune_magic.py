"""`%dltune` and `%%dltune`."""

import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class
from IPython.display import display

from dlprof_jupyter.machine.cores import count_cores, processor_name
from dlprof_jupyter.machine.thread_counts import checked_count
from dlprof_jupyter.notebook.arguments import MagicParser, usage_errors, words_of
from dlprof_jupyter.notebook.cells import CompiledCell
from dlprof_jupyter.notebook.session import session_of
from dlprof_jupyter.notebook.thread_control import ThreadControl, describe, is_on_main_thread

if TYPE_CHECKING:
    from dlprof_jupyter.api.tuning import Tuning
    from dlprof_jupyter.notebook.sliders import ThreadSliders

_TUNE_USAGE = "Usage: %dltune [intra=N] [inter=N], or %dltune reset"
_ONCE_FREE = (
    "This is a subshell. The notebook takes the setting as soon as no cell of its own runs."
)
_PARSER = MagicParser("%%dltune", "result")
_PARSER.add_argument("--budget", metavar="SECONDS", type=float, help="how long to search")
_PARSER.add_argument("--objective", metavar="time|p50|p99|throughput", help="what to improve")


@magics_class
class TuneMagic(Magics):
    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._session = session_of(shell)
        self._sliders: ThreadSliders | None = None

    @line_cell_magic
    @_PARSER.documents
    def dltune(self, line: str, cell: str | None = None) -> None:
        """Set threads (`%dltune intra=14 inter=2`), put them back (`%dltune reset`), or with no
        arguments show the machine, the settings and sliders.

        `%%dltune` times a copy of the cell under several settings, and applies a clear winner.
        """
        __tracebackhide__ = True
        if cell is None:
            self._set(line)
        else:
            self._search(line, cell)

    def _search(self, line: str, source: str) -> None:
        __tracebackhide__ = True
        options = {key: one for key, one in vars(_PARSER.read(line)).items() if one is not None}
        variable = options.pop("output", None)
        with usage_errors():
            result = tune_cell(self.shell, source, 2, **options)
        if variable:
            self.shell.user_ns[variable] = result
        display(result)
        print(apply_winner(result, self._session.threads))

    def _set(self, line: str) -> None:
        from dlprof_jupyter.threads.settings import INTER_OP_REMINDER

        control = self._session.threads
        words = words_of(re.sub(r"\s*=\s*", "=", line).replace(",", " "))
        wanted = {} if words == ["reset"] else _thread_counts(words)
        change = control.reset if words == ["reset"] else partial(control.apply, **wanted)
        with usage_errors(f" {_TUNE_USAGE}"):
            if not is_on_main_thread():
                _pass_on(control, change, wanted if words else None)
                return
            settings = change()
        if not words:
            cores = count_cores()
            print(
                f"{processor_name()}: {cores.usable} usable of {cores.physical} physical and "
                f"{cores.logical} logical cores"
            )
        print(describe(settings))
        for warning in settings.warnings:
            print(f"Warning: {warning}")
        if "inter" in wanted or not words:
            print(INTER_OP_REMINDER)
        if not words and hasattr(self.shell, "kernel"):
            from dlprof_jupyter.notebook.sliders import ThreadSliders

            self._sliders = self._sliders or ThreadSliders(control)
            display(self._sliders.widget)


def tune_cell(shell: Any, source: str, first_line: int, **options: Any) -> "Tuning":
    __tracebackhide__ = True
    from dlprof_jupyter.api.tuning import tune_job

    return tune_job(CompiledCell(shell, source, first_line).as_step(), **options)


def apply_winner(result: "Tuning", control: ThreadControl) -> str:
    """Says what became of it."""
    if result.speedup <= 1:
        return "Nothing was changed."
    if result.replicas > 1:
        return f"Nothing was changed: that gain needs {result.replicas} processes."
    control.on_main_thread(lambda: (result.apply(), control.apply()))
    words = control.state.summary if is_on_main_thread() else _ONCE_FREE
    return f"Applied; `%dltune reset` undoes it. {words}"


def _pass_on(
    control: ThreadControl, change: Callable[[], object], wanted: dict[str, Any] | None
) -> None:
    """A subshell has thread counts of its own, and it is the notebook's that are meant."""
    for name, count in (wanted or {}).items():
        checked_count(name, count)
    if wanted is None:
        print(control.state.summary)
    else:
        control.on_main_thread(change)
        print(_ONCE_FREE)


def _thread_counts(words: list[str]) -> dict[str, Any]:
    wanted: dict[str, Any] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if key not in ("intra", "inter") or not equals:
            raise UsageError(f"Unknown setting {word!r}. {_TUNE_USAGE}")
        if key in wanted:
            raise UsageError(f"{key} is given twice. {_TUNE_USAGE}")
        wanted[key] = int(value) if re.fullmatch(r"-?[0-9]{1,9}", value) else value
    return wanted
