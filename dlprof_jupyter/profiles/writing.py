"""Writing files completely or not at all."""

import hashlib
import os
import secrets
import shutil
import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

from dlprof_jupyter.base.errors import DlprofError
from dlprof_jupyter.machine import store

_WRITTEN, _REMEMBERED_SECONDS = "written files", 365 * 24 * 3600
_OPEN_FILES, _ABANDONED_SECONDS = "/proc/self/fd", 3600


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


def write_files(contents: Mapping[Any, bytes], unnamed: Collection[Any] = ()) -> None:
    """By path. No old file is replaced until all the new ones are whole.

    We chose the names in `unnamed`, so these replace only what we wrote and nobody has changed.
    """
    targets = {path: check_writable(path) for path in contents}
    digests = {path: hashlib.sha256(contents[path]).digest() for path in unnamed}
    drafts = {
        path: target.with_name(f".dlprof-{secrets.token_hex(6)}.tmp")
        for path, target in targets.items()
    }
    try:
        ours = {*store.recall(_WRITTEN), *digests.values()} if unnamed else set()
        for path in unnamed:
            if targets[path].exists() and _digest(targets[path]) not in ours:
                raise DlprofError(
                    f"Nothing was written, because that would replace {path}, which is not an "
                    "unchanged export of ours. Choose another name, or move that file."
                )
        with ExitStack() as stack:
            files = {}
            for path, draft in drafts.items():
                _remove_abandoned_drafts(draft.parent)
                file = files[path] = stack.enter_context(_open_draft(draft))
                file.write(contents[path])
                file.flush()
                os.fsync(file.fileno())
            for path, draft in drafts.items():
                if not draft.exists():
                    # Only with a `src_dir_fd` does Python ask the system to follow the link.
                    number = files[path].fileno()
                    os.link(f"{_OPEN_FILES}/{number}", draft, src_dir_fd=number)
                if targets[path].exists():
                    shutil.copymode(targets[path], draft)
        for path, draft in drafts.items():
            draft.replace(targets[path])
    except OSError as error:
        raise DlprofError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()
    store.remember(_WRITTEN, dict.fromkeys(digests.values(), b""), _REMEMBERED_SECONDS)


def _open_draft(draft: Path) -> BinaryIO:
    """Where the system allows, it has no name yet, so it goes if the process is killed."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OPEN_FILES):
        with suppress(OSError):
            return open(os.open(draft.parent, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return draft.open("xb")


def _remove_abandoned_drafts(folder: Path) -> None:
    """Elsewhere, as on NFS or macOS, a killed process leaves its draft."""
    with suppress(OSError):
        for draft in folder.glob(f".dlprof-{'[0-9a-f]' * 12}.tmp"):
            if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                draft.unlink()


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
