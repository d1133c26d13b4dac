"""A file's content in blocks, whatever it was compressed or encoded with."""

import bz2
import codecs
import gzip
import io
import itertools
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gpuscope.errors import InputError
from gpuscope.readers import limits

BLOCK_BYTES = 4 << 20


def _open_zstd(file: Any) -> Any:
    import pyarrow as pa

    return io.BufferedReader(pa.CompressedInputStream(pa.PythonFile(file, "r"), "zstd"))


_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    b"\x50\x2a\x4d\x18": _open_zstd,  # pzstd starts with a frame to skip
}


class NoTraceError(InputError):
    """A sound file of some other kind. In a folder it is passed over without a word."""


class ArchiveError(NoTraceError):
    """One that was not named itself, and so was not unpacked."""


class OwnOutputError(NoTraceError):
    """An export or a report, which may lie beside the traces that it was made from."""


class Source:
    """Reads a file once, front to back, so that pipes work too."""

    def __init__(self, path: Path, file: io.BufferedReader, block_bytes: int | None = None) -> None:
        self.path = path
        self._block_bytes = size = block_bytes or BLOCK_BYTES
        self.damage: str | None = None  # why a compressed stream ended early
        self._packed = _Counting(file)
        stream: Any = file
        self.compressed = False
        for _ in range(2):  # a browser or a second `gzip` can add a layer
            if unpack := self._unpacker(stream):
                stream = unpack(stream if self.compressed else self._packed)
                self.compressed = True
        blocks = self._unpacked(stream) if self.compressed else iter(lambda: file.read(size), b"")
        self.head = next(blocks, b"")
        self._rest = blocks

    def blocks(self) -> Iterator[bytes]:
        return itertools.chain([self.head], self._rest)

    def text_blocks(self) -> Iterator[bytes]:
        """The content as UTF-8 without a byte-order mark."""
        # Four zero bytes are a damaged start, and no UTF-32.
        encoding = json.detect_encoding(self.head) if any(self.head[:4]) else "utf-8"
        if not encoding.startswith("utf-8"):
            decoder = codecs.getincrementaldecoder(encoding)("replace")
            return (decoder.decode(block).encode() for block in self.blocks())
        return itertools.chain([self.head.removeprefix(codecs.BOM_UTF8)], self._rest)

    def _unpacker(self, stream: Any) -> Callable[[Any], Any] | None:
        try:
            start = stream.peek(8)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if not self.compressed:
                raise
            cause = f"the compressed data is damaged from the start ({error})"
            raise InputError(self.path, cause, "Copy or record it again.") from None
        return next((unpack for magic, unpack in _UNPACKERS.items() if start.startswith(magic)), None)

    def _unpacked(self, stream: Any) -> Iterator[bytes]:
        total = 0
        while self.damage is None and (block := self._read_block(stream)):
            limits.check_expansion(self.path, total := total + len(block), self._packed.count)
            yield block

    def _read_block(self, stream: Any) -> bytes:
        # `read` would throw away what it had gathered on reaching the damage; `read1` does not.
        parts, size, most = [], 0, self._block_bytes
        try:
            while size < most and (part := stream.read1(min(most - size, 1 << 18))):
                parts.append(part)
                size += len(part)
        except EOFError:
            self.damage = "ends early"
        except (OSError, zlib.error, lzma.LZMAError) as error:
            self.damage = f"is damaged ({error})"
        return b"".join(parts)


class _Counting:
    """Counts the compressed bytes, as a pipe has neither size nor position."""

    closed = False

    def close(self) -> None:
        """The file is its opener's to close."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self.count = 0

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        self.count += len(data)
        return data
