"""What all the magics share: reading a line, and reporting a mistake in it."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from IPython.core.error import UsageError

from dlprof_jupyter.base.errors import DlprofError

UNSEEN_LINE = "# added by the panel"
"""Marks a magic line that is not in the editor, and so must not shift line numbers."""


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
        yield
    except DlprofError as error:
        raise UsageError(f"{error}{advice}") from None
