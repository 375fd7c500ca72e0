"""`%%dlopt`."""

from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, magics_class
from IPython.display import display

from dlprof_jupyter.notebook.arguments import UNSEEN_LINE, MagicParser, usage_errors
from dlprof_jupyter.notebook.session import session_of

_PARSER = MagicParser("%%dlopt", "result")
_PARSER.add_argument("--budget", metavar="SECONDS", type=float, help="how long to search")
for _option, _purpose in (
    ("--allow", "also try these, which change more than speed"),
    ("--only", "try no remedy but these"),
    ("--skip", "leave these out"),
):
    _PARSER.add_argument(_option, metavar="NAME", nargs="+", action="extend", help=_purpose)
_PARSER.add_argument("--quality", metavar="FUNCTION", help="returns a score to keep")
_PARSER.add_argument("--max-loss", metavar="X", type=float, help="how far that score may fall")


@magics_class
class OptimizeMagic(Magics):
    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._optimizer = session_of(shell).optimizer

    @cell_magic
    @_PARSER.documents
    def dlopt(self, line: str, cell: str) -> None:
        """Find what makes this cell faster, prove it on a copy, and apply it to your models.

        The cell itself is not run here, so your variables stay as they are.
        """
        __tracebackhide__ = True
        options = self._options(line)
        variable = options.pop("output", None)
        with usage_errors():
            result = self._optimizer.make_faster(cell, 1 if UNSEEN_LINE in line else 2, **options)
        if variable:
            self.shell.user_ns[variable] = result
        display(result)
        if result.remedies:
            undo = f"`{variable}.undo()`" if variable else "Undo in the panel"
            print(f"Run the cell without %%dlopt to do its work. {undo} takes the remedies out.")

    def _options(self, line: str) -> dict[str, Any]:
        options = {key: one for key, one in vars(_PARSER.read(line)).items() if one is not None}
        for key in options.keys() & {"allow", "only", "skip"}:
            options[key] = [name for word in options[key] for name in word.split(",") if name]
        if (name := options.get("quality")) is not None:
            if name not in self.shell.user_ns:
                raise UsageError(f"--quality needs the name of a function, and {name!r} is none.")
            options["quality"] = self.shell.user_ns[name]
        return options
