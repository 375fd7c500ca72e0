"""What all the magics share: reading a line, and reporting a mistake in it."""

import argparse
import keyword
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import cleandoc
from typing import Any, NoReturn, TypeVar

from IPython.core.error import UsageError

from dlprof_jupyter.base.errors import DlprofError
from dlprof_jupyter.base.interrupts import brief_interrupts

UNSEEN_LINE = "# added by the panel"
"""Marks a magic line that is not in the editor, and so must not shift line numbers."""
F = TypeVar("F", bound=Callable[..., Any])


class MagicParser(argparse.ArgumentParser):
    """The options of a magic, and so its help. Every one that has options takes `-o`."""

    def __init__(self, magic: str, result: str, allow_abbrev: bool = True) -> None:
        super().__init__(magic, add_help=False, allow_abbrev=allow_abbrev)
        purpose = f"put the {result} in this variable"
        self.add_argument("-o", "--output", metavar="VAR", type=_variable, help=purpose)

    def read(self, line: str) -> argparse.Namespace:
        return self.parse_args(words_of(line))

    def documents(self, magic: F) -> F:
        """A decorator that ends the docstring, which `%magic?` shows, with the options."""
        magic.__doc__ = f"{cleandoc(magic.__doc__ or '')}\n\n{self.format_help()}"
        return magic

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. Usage: {' '.join(self.format_usage().split()[1:])}")


def _variable(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise argparse.ArgumentTypeError(f"needs a variable name, not {name!r}")
    return name


def words_of(line: str) -> list[str]:
    lexer = shlex.shlex(re.sub(r"(^|\s)#[^\"']*$", "", line), posix=True)
    # Backslashes belong to Windows paths, and a # within a word to names such as "run#2".
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""
    try:
        return list(lexer)
    except ValueError as error:
        raise UsageError(f"Cannot read the arguments: {str(error).lower()}.") from None


@contextmanager
def usage_errors(advice: str = "") -> Iterator[None]:
    """IPython shows these as one line, without a traceback, and still stops Run All."""
    try:
        with brief_interrupts():
            yield
    except DlprofError as error:
        raise UsageError(f"{error}{advice}") from None
