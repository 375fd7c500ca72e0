"""`%%dlscale`."""

from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, magics_class
from IPython.core.magic_arguments import MagicArgumentParser
from IPython.display import display

from dlprof_jupyter.notebook.arguments import usage_errors, words_of
from dlprof_jupyter.notebook.cells import CompiledCell


def layout(text: str) -> tuple[int, int]:
    ranks, threads = text.lower().replace("×", "x").split("x")
    return int(ranks), int(threads)


_PARSER = MagicArgumentParser(prog="%dlscale")
_PARSER.add_argument("-o", "--output", metavar="VAR")
_PARSER.add_argument("--model", metavar="VAR")
_PARSER.add_argument("--batch", metavar="VAR")
_PARSER.add_argument("--layouts", metavar="RxT", nargs="+", type=layout)
_PARSER.add_argument("--budget", metavar="SECONDS", type=float, default=120)
_PARSER.add_argument("--timeout", metavar="SECONDS", type=float, default=180)


@magics_class
class ScaleMagic(Magics):
    shell: Any

    @cell_magic
    def dlscale(self, line: str, cell: str) -> None:
        """Run a copy of the cell, one training step, under DDP for each ranks × threads layout.

        `%%dlscale [-o VAR] [--model VAR] [--batch VAR] [--layouts 1x4 2x2] [--budget SECONDS]
        [--timeout SECONDS]`. `--batch` names the variable from which the cell takes its batch
        size, and `--timeout` limits one layout.
        """
        __tracebackhide__ = True
        from dlprof_jupyter.distributed.scaling import scale

        options = _PARSER.parse_args(words_of(line))
        names = self.shell.user_ns
        if options.output and not options.output.isidentifier():
            raise UsageError(f"-o needs the name of a variable, not {options.output!r}.")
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
