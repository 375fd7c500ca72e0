"""`%dltune` and `%%dltune`."""

import re
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class
from IPython.display import display

from dlprof_jupyter.machine.cores import count_cores, processor_name
from dlprof_jupyter.notebook.arguments import UNSEEN_LINE, MagicParser, usage_errors, words_of
from dlprof_jupyter.notebook.cells import CompiledCell
from dlprof_jupyter.notebook.session import session_of
from dlprof_jupyter.notebook.thread_control import describe

if TYPE_CHECKING:
    from dlprof_jupyter.notebook.sliders import ThreadSliders

_TUNE_USAGE = "Usage: %dltune [intra=N] [inter=N], or %dltune reset"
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
        from dlprof_jupyter.api.tuning import tune

        options = {key: one for key, one in vars(_PARSER.read(line)).items() if one is not None}
        variable = options.pop("output", None)
        cell = CompiledCell(self.shell, source, first_line=1 if UNSEEN_LINE in line else 2)
        with usage_errors():
            result = tune(cell.as_step(), **options)
        if variable:
            self.shell.user_ns[variable] = result
        display(result)
        if result.speedup > 1 and result.replicas == 1:
            result.apply()
            print(f"Applied; `%dltune reset` undoes it. {describe(self._session.threads.apply())}")
        elif result.speedup > 1:
            print(f"Nothing was changed: that gain needs {result.replicas} processes.")
        else:
            print("Nothing was changed.")

    def _set(self, line: str) -> None:
        from dlprof_jupyter.threads.settings import INTER_OP_REMINDER

        control = self._session.threads
        words = words_of(re.sub(r"\s*=\s*", "=", line).replace(",", " "))
        wanted = {} if words == ["reset"] else _thread_counts(words)
        with usage_errors(f" {_TUNE_USAGE}"):
            settings = control.reset() if words == ["reset"] else control.apply(**wanted)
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
