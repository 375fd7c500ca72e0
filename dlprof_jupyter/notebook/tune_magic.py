"""`%dltune`."""

import re
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_magic, magics_class
from IPython.display import display

from dlprof_jupyter.machine.cores import count_cores, processor_name
from dlprof_jupyter.notebook.arguments import usage_errors, words_of
from dlprof_jupyter.notebook.session import session_of
from dlprof_jupyter.notebook.thread_control import describe

if TYPE_CHECKING:
    from dlprof_jupyter.notebook.sliders import ThreadSliders

_TUNE_USAGE = "Usage: %dltune [intra=N] [inter=N], or %dltune reset"


@magics_class
class TuneMagic(Magics):
    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._session = session_of(shell)
        self._sliders: ThreadSliders | None = None

    @line_magic
    def dltune(self, line: str) -> None:
        """Set threads (`%dltune intra=14 inter=2`), put them back (`%dltune reset`), or with no
        arguments show the machine, the settings and sliders.
        """
        from dlprof_jupyter.tuning.threads import INTER_OP_REMINDER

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
