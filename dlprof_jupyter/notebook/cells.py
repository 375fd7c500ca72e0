"""Runs the body of a magic as IPython would run a cell."""

import ast
import inspect
from types import CodeType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell


class CompiledCell:
    """Compiled beforehand, so that a syntax error records nothing and compiling is not timed."""

    def __init__(self, shell: InteractiveShell, source: str, first_line: int) -> None:
        __tracebackhide__ = True
        self._shell = shell
        # Blank lines stand in for the magic's own, so tracebacks number lines as the editor does.
        padding = "\n" * (first_line - 1)
        python = padding + _leading_blank_lines(source) + shell.transform_cell(source)
        compiler: Any = shell.compile
        filename = compiler.cache(python, _cell_number(shell), raw_code=padding + source)
        tree = shell.transform_ast(compiler.ast_parse(python, filename=filename))
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        with compiler.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
            self._statements: CodeType = compiler(tree, filename, "exec")
            self._value: CodeType | None = last and compiler(
                ast.Expression(last.value), filename, "eval"
            )
        if any(
            one and one.co_flags & inspect.CO_COROUTINE for one in (self._statements, self._value)
        ):
            raise UsageError(
                "%%dlprof cannot run top-level await. In an ordinary cell, write "
                "`with dlprof_jupyter.record() as r:` around the awaiting code instead."
            )

    def run(self, local_ns: dict[str, Any]) -> Any:
        """Returns the value of the last line, if that is an expression."""
        __tracebackhide__ = True
        exec(self._statements, self._shell.user_global_ns, local_ns)
        return self._value and eval(self._value, self._shell.user_global_ns, local_ns)


def _cell_number(shell: InteractiveShell) -> int:
    result = shell.displayhook.exec_result
    return int(getattr(result, "execution_count", None) or shell.execution_count)


def current_cell(shell: InteractiveShell) -> tuple[int, str | None]:
    """The running cell's prompt number, and its id in the notebook if the front end sent one."""
    kernel = getattr(shell, "kernel", None)
    request = kernel.get_parent() if hasattr(kernel, "get_parent") and kernel else {}
    cell_id = request.get("metadata", {}).get("cellId")
    return _cell_number(shell), cell_id if isinstance(cell_id, str) else None


def _leading_blank_lines(source: str) -> str:
    """IPython's transformer drops these."""
    return "\n" * source[: len(source) - len(source.lstrip())].count("\n")
