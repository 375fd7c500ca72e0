"""Writing a file completely or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dlprof_jupyter.errors import DlprofError


def check_writable(path: str | os.PathLike[str]) -> Path:
    """Fail now, rather than after a long run, if `path` cannot be written."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if os.path.isdir(target):
        cause = "it is a folder"
    elif os.path.exists(target) and not os.path.isfile(target):
        cause = "it is not a regular file"
    elif not os.path.isdir(target.parent):
        cause = f"the folder {target.parent} does not exist"
    elif not os.access(target.parent, os.W_OK):
        cause = f"the folder {target.parent} is not writable"
    else:
        return target
    raise DlprofError(f"Cannot write {path}: {cause}.")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole; until then `path` is untouched."""
    target = check_writable(path)
    draft = target.with_name(f".dlprof-{secrets.token_hex(6)}.tmp")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise DlprofError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            draft.unlink()
