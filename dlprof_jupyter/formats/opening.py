"""Reads a file as blocks of UTF-8, whatever its compression and encoding, within stated limits."""

import codecs
import gzip
import os
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator
from io import BufferedReader
from pathlib import Path

from dlprof_jupyter.base.errors import BadContent

BLOCK_BYTES = 4 << 20
# Traces and saved profiles are parsed in one piece; logs are streamed and have no size limit.
MOST_BYTES_AT_ONCE = 4 << 30
# Real logs compress up to about 300 to 1; deflate's ceiling is 1,032.
MOST_EXPANSION, _EXPANSION_GRACE_BYTES = 600, 64 << 20

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a torch checkpoint",
    b"BZh9": "compressed with bzip2, and only gzip is read",
    b"\xfd7zXZ": "compressed with xz, and only gzip is read",
    b"\x28\xb5\x2f\xfd": "compressed with zstd, and only gzip is read",
}


class Content:
    """Iterate once. Afterwards, `cut_short` says whether a gzip stream ended early."""

    def __init__(self, path: Path, on_progress: Callable[[int], object]) -> None:
        self.cut_short = False
        self._path, self._on_progress = path, on_progress

    def __iter__(self) -> Iterator[bytes]:
        mode = self._path.stat().st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISFIFO(mode)):
            raise BadContent("it is not a regular file")
        with self._path.open("rb") as file:
            yield from _as_utf8(self._decompressed(file))

    def _decompressed(self, file: BufferedReader) -> Iterator[bytes]:
        start = file.peek(8)
        for signature, description in _OTHER_FORMATS.items():
            if start.startswith(signature):
                raise BadContent(f"it is {description}")
        stream = gzip.GzipFile(fileobj=file) if start.startswith(b"\x1f\x8b") else file
        produced = consumed = 0
        while block := self._next_block(stream):
            produced += len(block)
            position = file.tell() if file.seekable() else produced
            self._on_progress(position - consumed)
            consumed = position
            if produced > max(_EXPANSION_GRACE_BYTES, MOST_EXPANSION * consumed):
                raise BadContent(f"it expands more than {MOST_EXPANSION} times when decompressed")
            yield block

    def _next_block(self, stream: BufferedReader | gzip.GzipFile) -> bytes:
        # In small reads, because a large one loses what it had when the stream turns out cut.
        pieces, size = [], 0
        try:
            while (
                size < BLOCK_BYTES and not self.cut_short and (piece := stream.read1(BLOCK_BYTES))
            ):
                pieces.append(piece)
                size += len(piece)
        except EOFError:
            self.cut_short = True
        except (gzip.BadGzipFile, zlib.error) as error:
            raise BadContent(f"its gzip data is damaged ({error})") from error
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


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(blocks, b"")
    encoding = _wide_encoding(first[:256])
    if encoding is None:
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from blocks
        return
    decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
    yield decoder.decode(first).encode()
    for block in blocks:
        yield decoder.decode(block).encode()


def _wide_encoding(start: bytes) -> str | None:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, text, padding in (("utf-16-le", 0, 1), ("utf-16-be", 1, 0)):
        if len(start) >= 16 and all(start[text::2]) and not any(start[padding::2]):
            return encoding
    return None
