"""Runs the body of a magic as IPython would run a cell."""

import ast
import dis
import inspect
import io
import re
import tokenize
from collections.abc import Callable
from contextlib import suppress
from types import CodeType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

_AS_STEP = """
def make(_statements_, _value_, _exec_, _eval_, _globals_):
    def cell():
        if _statements_ is None:
            return ({names})
        _exec_(_statements_, _globals_())
        return _value_ and _eval_(_value_, _globals_())
    return cell
"""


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
                "A magic cannot run top-level await. In an ordinary cell, write "
                "`with dlprof_jupyter.record() as r:` around the awaiting code instead."
            )

    def run(self, local_ns: dict[str, Any]) -> Any:
        """Returns the value of the last line, if that is an expression."""
        __tracebackhide__ = True
        exec(self._statements, self._shell.user_global_ns, local_ns)
        return self._value and eval(self._value, self._shell.user_global_ns, local_ns)

    def as_step(self) -> Callable[[], Any]:
        """The cell as a function of the variables it reads, to be copied to a worker."""
        statements, value, user_ns = self._statements, self._value, self._shell.user_ns
        read = _names_read(statements) | _names_read(value)
        if "get_ipython" in read:
            raise UsageError("A cell that runs in a worker process cannot hold magics or ! lines.")

        # Naming them as globals makes the copy share one namespace with the notebook's functions.
        names = "".join(f"{name}, " for name in sorted(read & user_ns.keys()))
        scope: dict[str, Any] = {}
        exec(_AS_STEP.format(names=names), user_ns, scope)
        step: Callable[[], Any] = scope["make"](statements, value, exec, eval, globals)
        return step


def _names_read(code: CodeType | None) -> set[str]:
    """Leaves out what the cell assigns before reading, such as an earlier run's iterator."""
    read: set[str] = set()
    assigned: set[str] = set()
    for instruction in dis.get_instructions(code) if code else ():
        if instruction.opname == "STORE_NAME":
            assigned.add(instruction.argval)
        elif instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
            read |= {instruction.argval} - assigned
        elif isinstance(instruction.argval, CodeType):
            read |= _names_read(instruction.argval) - assigned
    return read


def ends_in_semicolon(source: str) -> bool:
    """That hides a cell's value."""
    with suppress(tokenize.TokenError, SyntaxError):
        tokens = tokenize.generate_tokens(io.StringIO(source).readline)
        words = [
            one.string for one in tokens if one.string.strip() and one.type != tokenize.COMMENT
        ]
        return words[-1:] == [";"]
    return False


def without_our_magic(source: str) -> str:
    """A blank line takes its place, which keeps the numbers of the others."""
    return re.sub(r"\A(\s*)%%dl(prof|tune|opt|scale)\b.*", r"\1", source)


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
