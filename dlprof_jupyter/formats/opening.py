"""Reads a file, decompressed, as blocks of UTF-8, within stated limits."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any

import webencodings
from xopen import xopen

from dlprof_jupyter.base.errors import BadContent

BLOCK_BYTES = 4 << 20
# Traces and saved profiles are parsed in one piece; logs are streamed and have no size limit.
MOST_BYTES_AT_ONCE = 4 << 30
# Real logs compress up to about 300 to 1; deflate's ceiling is 1,032.
MOST_EXPANSION, _EXPANSION_GRACE_BYTES = 600, 64 << 20


class Content:
    """Iterate once. Afterwards, `cut_short` says whether compressed data ended early."""

    def __init__(self, path: Path, on_progress: Callable[[int], object]) -> None:
        self.cut_short = False
        self._path, self._on_progress = path, on_progress

    def __iter__(self) -> Iterator[bytes]:
        mode = self._path.stat().st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISFIFO(mode)):
            raise BadContent("it is not a regular file")
        # With no name to go by, xopen goes by the content.
        with open(os.open(self._path, os.O_RDONLY), "rb") as file:
            texts, _ = webencodings.iter_decode(self._decompressed(file), "utf-8")
            yield from (text.encode() for text in texts)

    def _decompressed(self, file: BufferedReader) -> Iterator[bytes]:
        if file.peek(4).startswith(b"PK\x03\x04"):
            raise BadContent("it is a zip archive or a torch checkpoint")
        stream = xopen(file, "rb", threads=0)
        produced = consumed = 0
        while block := self._next_block(stream):
            produced += len(block)
            position = file.tell() if file.seekable() else produced
            self._on_progress(position - consumed)
            consumed = position
            if produced > max(_EXPANSION_GRACE_BYTES, MOST_EXPANSION * consumed):
                raise BadContent(f"it expands more than {MOST_EXPANSION} times when decompressed")
            yield block

    def _next_block(self, stream: Any) -> bytes:
        # In small reads, because a large one loses what it had when the stream turns out cut.
        pieces, size = [], 0
        try:
            while (
                size < BLOCK_BYTES
                and not self.cut_short
                and (piece := stream.read1(min(BLOCK_BYTES, 1 << 16)))
            ):
                pieces.append(piece)
                size += len(piece)
        except EOFError:
            self.cut_short = True
        except Exception as error:
            # Each decompressor has its own exception, and none gives it an errno.
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            raise BadContent(f"its compressed data is damaged ({error})") from error
        return b"".join(pieces)


def joined(blocks: Iterable[bytes], path: Path) -> bytearray:
    too_large = BadContent(f"it is larger than the limit of {MOST_BYTES_AT_ONCE >> 30} GiB")
    if os.path.getsize(path) > MOST_BYTES_AT_ONCE:
        raise too_large
    whole = bytearray()
    for block in blocks:
        whole += block
        if len(whole) > MOST_BYTES_AT_ONCE:
            raise too_large
    return whole
