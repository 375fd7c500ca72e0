"""`%%dlscale`."""

from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, magics_class
from IPython.display import display

from dlprof_jupyter.notebook.arguments import MagicParser, usage_errors
from dlprof_jupyter.notebook.cells import CompiledCell


def layout(text: str) -> tuple[int, int]:
    ranks, threads = text.lower().replace("×", "x").split("x")
    return int(ranks), int(threads)


_PARSER = MagicParser("%%dlscale", "result")
_option = _PARSER.add_argument
_option("--model", metavar="VAR", help="the model to train, if the cell uses several")
_option("--batch", metavar="VAR", help="the variable from which the cell takes its batch size")
_option("--layouts", metavar="RxT", nargs="+", type=layout, help="ranks by threads, as in 1x4 2x2")
_option("--budget", metavar="SECONDS", type=float, default=120, help="in all (%(default)s)")
_option("--timeout", metavar="SECONDS", type=float, default=180, help="for a layout (%(default)s)")


@magics_class
class ScaleMagic(Magics):
    shell: Any

    @cell_magic
    @_PARSER.documents
    def dlscale(self, line: str, cell: str) -> None:
        """Run a copy of the cell, one training step, under DDP for each ranks × threads layout."""
        __tracebackhide__ = True
        from dlprof_jupyter.api.distributed import scale

        options = _PARSER.read(line)
        names = self.shell.user_ns
        for name in (options.model, options.batch):
            if name and (name not in names or not name.isidentifier()):
                raise UsageError(f"There is no variable called {name!r}.")
        if not cell.strip():
            raise UsageError("%%dlscale needs one training step in the cell below it.")
        with usage_errors():
            result = scale(
                CompiledCell(self.shell, cell, 2).as_step(),
                names[options.model] if options.model else None,
                layouts=options.layouts,
                batch=names[options.batch] if options.batch else None,
                resize=self._setter(options.batch) if options.batch else None,
                budget=options.budget,
                timeout=options.timeout,
            )
        if options.output:
            names[options.output] = result
        display(result)

    def _setter(self, name: str) -> Callable[[int], None]:
        """Defined among the notebook's globals, so that its copy sets those of the cell's copy."""
        scope: dict[str, Callable[[int], None]] = {}
        exec(f"def resize(_size_):\n global {name}\n {name} = _size_", self.shell.user_ns, scope)
        return scope["resize"]
