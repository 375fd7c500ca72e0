"""A temporary folder through which workers are given their work."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from dlprof_jupyter.base.errors import TrialError
from dlprof_jupyter.base.interrupts import interrupts_deferred


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """An interrupt does not leave it behind, and a failure on a full disk says so."""
    with ExitStack() as stack:
        with interrupts_deferred(), _explained():
            folder = tempfile.TemporaryDirectory(prefix="dlprof-", ignore_cleanup_errors=True)
            stack.callback(interrupts_deferred()(folder.cleanup))
        try:
            yield Path(folder.name)
        except (OSError, TrialError):
            # A process without room to write cannot leave a message about that either.
            with _explained():
                Path(folder.name, "probe").write_bytes(b"probe")
            raise


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrialError(
            f"Cannot write temporary files in {tempfile.tempdir or 'any folder'}: "
            f"{error.strerror}. Make room there, or set TMPDIR and restart."
        ) from error
