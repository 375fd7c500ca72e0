"""`%%dlprof` and `%dldiff`. Each parses its arguments and calls the library."""

import argparse
import os
import re
import sys
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.magic import (
    Magics,
    line_cell_magic,
    line_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)
from IPython.display import display

from dlprof_jupyter.base.errors import DlprofError
from dlprof_jupyter.notebook.arguments import UNSEEN_LINE, MagicParser, usage_errors, words_of
from dlprof_jupyter.notebook.cells import CompiledCell, current_cell, ends_in_semicolon
from dlprof_jupyter.notebook.optimize_magic import OptimizeMagic
from dlprof_jupyter.notebook.scale_magic import ScaleMagic
from dlprof_jupyter.notebook.session import session_of
from dlprof_jupyter.notebook.tune_magic import TuneMagic

if TYPE_CHECKING:
    from dlprof_jupyter.api.profile import Profile

_WORD = r"""(?:"[^"]*"|'[^']*'|[^\s"'])+"""
# In line form the options end where the statement begins, and the statement may start with "-".
_LEADING_OPTIONS = re.compile(
    rf"(?:\s*(?:(?:-o|--output|--name|--save)\s+{_WORD}|(?:--[a-z]|-q\b)\S*)(?=\s|$))*"
)
_PARSER = MagicParser("%%dlprof", "Profile", allow_abbrev=False)
_PARSER.add_argument("--name", metavar="N", help="name the profile")
_PARSER.add_argument("--full", action="store_true", help="record everything; do not sample")
_PARSER.add_argument("--memory", action="store_true", help="add the peak and who allocated it")
_PARSER.add_argument("--project", action="store_true", help="add how fast it could be here")
_PARSER.add_argument("--save", metavar="PATH", help="save the profile to this file")
_PARSER.add_argument("-q", "--quiet", action="store_true", help="show no summary")


@magics_class
class DlprofMagics(Magics):
    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._session = session_of(shell)

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    @_PARSER.documents
    def dlprof(self, line: str, cell: str | None = None, local_ns: Any = None) -> Any:
        """Run a cell (`%%dlprof`) or one statement (`%dlprof STATEMENT`) once, and profile it."""
        __tracebackhide__ = True
        from dlprof_jupyter.api.recording import record

        if cell is None:
            leading = _LEADING_OPTIONS.match(line)
            split = leading.end() if leading else 0
            line, source = line[:split], line[split:].strip()
        else:
            source = cell
        options = self._profile_options(self.shell.var_expand(line))
        if not source.strip():
            raise UsageError("%dlprof needs a statement to run; for a whole cell, use %%dlprof.")
        code = CompiledCell(
            self.shell, source, first_line=1 if cell is None or line == UNSEEN_LINE else 2
        )
        name = options.name or options.output or f"In [{current_cell(self.shell)[0]}]"
        recording = record(name, options.full, options.memory)
        has_begun, failing = False, True
        try:
            with recording:
                has_begun = True
                value = code.run(self.shell.user_ns if local_ns is None else local_ns)
            failing = False
        except DlprofError as error:
            if has_begun:
                raise
            raise UsageError(str(error)) from None
        finally:
            if has_begun:
                # A statement in a function has variables that are gone by the time of a button.
                if local_ns is None or local_ns is self.shell.user_ns:
                    self._session.history.note_source(recording.profile, source)
                self._deliver(recording.profile, options, failing)
        return None if ends_in_semicolon(source) else value

    @line_magic
    def dldiff(self, line: str) -> Any:
        """`%dldiff A B` explains the time of B against the reference A.

        Each is a variable, the name of a recent profile, or a file.
        """
        from dlprof_jupyter.api.profile import compare

        words = words_of(line)
        if len(words) != 2:
            raise UsageError("Usage: %dldiff A B, where each is a variable, a name or a file.")
        with usage_errors():
            return compare(*map(self._find_profile, words))

    def _profile_options(self, line: str) -> argparse.Namespace:
        from dlprof_jupyter.profiles.writing import check_writable

        options = _PARSER.read(line)
        if options.save is not None:
            with usage_errors():
                options.save = check_writable(options.save)
        return options

    def _deliver(self, profile: "Profile", options: argparse.Namespace, failing: bool) -> None:
        if options.output:
            self.shell.user_ns[options.output] = profile
        self._session.announce()
        if not options.quiet:
            display(profile)
        try:
            if options.save:
                profile.save(options.save)
        except DlprofError as error:
            # The cell's own error must not be hidden behind this one.
            if not failing:
                raise UsageError(str(error)) from None
            print(error, file=sys.stderr)
        if options.project and not failing:
            self._project(profile, options.quiet)

    def _project(self, profile: "Profile", quiet: bool) -> None:
        from dlprof_jupyter.api.profile import project_with_curve

        try:
            projection = project_with_curve(profile)
        except DlprofError as error:
            # The cell itself has run, and its value must not be lost.
            print(f"Not projected. {error}", file=sys.stderr)
            return
        self._session.announce()
        if not quiet:
            display(projection)

    def _find_profile(self, word: str) -> "Profile":
        from dlprof_jupyter.api.profile import Profile, read

        value = self.shell.user_ns.get(word)
        if isinstance(value, Profile):
            return value
        if (named := self._session.history.named(word)) is not None:
            return named
        if os.path.exists(os.path.expanduser(word)):
            return read(word)
        if word in self.shell.user_ns:
            raise UsageError(f"{word} is a {type(value).__name__}, not a Profile.")
        raise UsageError(f"{word!r} is not a variable, the name of a recent profile, or a file.")


def register(shell: Any) -> None:
    shell.register_magics(
        DlprofMagics(shell), OptimizeMagic(shell), TuneMagic(shell), ScaleMagic(shell)
    )
