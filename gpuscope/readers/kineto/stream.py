"""Finds the event lists in a stream of text, and scans each on several threads.

Chunks are cut where an event seems to end and scanned ahead on that guess. The guess is checked:
a chunk's result is used only if the chunk before it ended exactly between two events.
"""

import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path

from gpuscope.errors import InputError
from gpuscope.readers import limits
from gpuscope.readers.files.source import NoTraceError
from gpuscope.readers.kineto.events import Collector
from gpuscope.readers.kineto.header import split_documents
from gpuscope.readers.kineto.scanner import LOST, SEEN, Batch, Stop, scan
from gpuscope.threads import cores

_EVENT_LIST = re.compile(rb'"traceEvents"\s*:\s*\[')
_PHASE = re.compile(rb'"ph"\s*:')
_BARE_EVENTS = re.compile(rb'\s*(\[\s*){0,2}(?=\{.{0,65536}?"ph"\s*:)', re.DOTALL)
_NEXT_BARE_LIST = re.compile(rb"[\s,]*(\xef\xbb\xbf)?\[")
_BETWEEN_EVENTS = re.compile(rb'\}[\s,]{0,200}(?=\{\s{0,200}")')
_PROPER_END = re.compile(rb'\}\s*\]\s*(,\s*"\w+"\s*:|\}\s*\Z|\Z)')
_KINETO_HEADER = re.compile(rb'\A\s*\{\s*"(schemaVersion|deviceProperties)"')
_RECORD_AGAIN = "Let the profiler finish writing, and record the trace again."
_HOW_TO_RECORD = "Pass a trace from torch.profiler (.json, .json.gz) or Nsight Systems (.nsys-rep, .sqlite)."


@dataclass
class Document:
    head: bytes  # the text before the event list, which is empty for a bare list
    events: Collector
    tail: bytes = b""
    cut: bool = False
    zeroed: bool = False  # whether a stretch of the list is zeros, as a crash leaves unwritten blocks


def documents(path: Path, blocks: Iterator[bytes], unpadded: bool = False) -> list[Document]:
    """Usually one. Files that were joined with `cat` or `jq -s` give several."""
    threads = min(cores(), 4)  # one thread reads and collects, and cannot feed more
    with ThreadPoolExecutor(threads, "gpuscope-scan") as pool:
        return _Reader(path, _chunks(blocks), pool, threads + 1, unpadded).read()


def _chunks(blocks: Iterator[bytes]) -> Iterator[bytes]:
    carried = b""
    for block, following in pairwise(chain(blocks, [None])):
        assert block is not None
        gap = following and _BETWEEN_EVENTS.search(block, max(len(block) - (1 << 14), len(block) // 2))
        cut = gap.end() if gap and len(block) > 1 << 16 else len(block)
        yield b"".join((carried, memoryview(block)[:cut]))
        carried = block[cut:]


class _Reader:
    def __init__(
        self, path: Path, chunks: Iterator[bytes], pool: ThreadPoolExecutor, depth: int, unpadded: bool
    ) -> None:
        self._path, self._chunks, self._pool = path, chunks, pool
        self._depth, self._unpadded = depth, unpadded
        self._ahead: deque[tuple[bytes, Future[list[Batch]]]] = deque()

    def read(self) -> list[Document]:
        text = next(self._chunks, b"")
        found: list[Document] = []
        if not _EVENT_LIST.search(text) and (bare := _BARE_EVENTS.match(text)):
            head, rest = b"", text[bare.end() :]
        else:
            head, listed = self._outside(text, first=True)
            if listed is None and _KINETO_HEADER.search(head, 0, 4096) and not head.rstrip().endswith(b"}"):
                raise InputError(self._path, "it ends before its first whole event", _RECORD_AGAIN)
            if listed is None:
                raise NoTraceError(self._path, 'it has no "traceEvents" list', _HOW_TO_RECORD)
            rest = listed
        while True:
            document = Document(head, Collector())
            found.append(document)
            limits.check_processes(self._path, len(found))
            rest = self._events(document, rest)
            if not head and (bare := _NEXT_BARE_LIST.match(rest)):
                rest = rest[bare.end() :]
                continue
            between, listed = self._outside(rest, first=False)
            if listed is None:
                document.tail = between
                document.events.counts[LOST] += sum(1 for _ in _PHASE.finditer(between))
                return found
            document.tail, head = split_documents(head, between)
            rest = listed

    def _outside(self, start: bytes, first: bool) -> tuple[bytes, bytes | None]:
        """The text up to the next event list, and what has been read of that list."""
        text, searched = bytearray(start), 0
        while not (key := _EVENT_LIST.search(text, searched)):
            if len(text) > limits.METADATA_BYTES:
                size = f"{limits.METADATA_BYTES // limits.MIB} MiB"
                if first:
                    raise NoTraceError(self._path, f'its first {size} hold no "traceEvents"', _HOW_TO_RECORD)
                raise InputError(self._path, f"over {size} follow its events", "Remove that text.")
            chunk = self._ahead.popleft()[0] if self._ahead else next(self._chunks, None)
            if chunk is None:
                return bytes(text), None
            searched = max(len(text) - 4096, 0)
            text += chunk
        return bytes(text[: key.end() - 1]), bytes(text[key.end() :])

    def _events(self, document: Document, text: bytes) -> bytes:
        """Scan one list, and return the text that has been read beyond it."""
        first: Future[list[Batch]] = Future()
        first.set_result(scan(text, 0, self._unpadded))  # here, so that a small file starts no thread
        self._ahead.appendleft((text, first))
        left = b""
        while self._scan_ahead():
            text, guess = self._ahead.popleft()
            if left:
                guess.cancel()
                text = left + text
            batches = scan(text, 0, self._unpadded) if left else guess.result()
            for batch in batches:
                document.events.add(batch)
            document.zeroed |= 0 in text and text.find(bytes(64), 0, batches[-1].position) >= 0
            left = text[batches[-1].position :]
            if batches[-1].stop is Stop.CLOSED:
                return left
            self._check_limits(batches[-1].stop, left)
        if closing := _PROPER_END.search(left):  # the list is whole, and its last record unreadable
            document.events.counts[LOST] += 1
            return left[left.index(b"]", closing.start()) + 1 :]
        if left.strip() == b"}" and document.head:  # only the closing bracket is missing
            return left
        # The format lets a bare list stay open, so only half a record shows that one was cut.
        document.cut = bool(left or document.head)
        if not document.events.counts[SEEN] and document.cut:
            raise InputError(self._path, "it ends before its first whole event", _RECORD_AGAIN)
        return b""

    def _scan_ahead(self) -> bool:
        while len(self._ahead) < self._depth and (chunk := next(self._chunks, None)) is not None:
            self._ahead.append((chunk, self._pool.submit(scan, chunk, 0, self._unpadded)))
        return bool(self._ahead)

    def _check_limits(self, stop: Stop, left: bytes) -> None:
        if stop is Stop.TOO_DEEP:
            cause = f"a value is nested deeper than the limit of {limits.NESTING} levels"
        elif len(left) > limits.RECORD_BYTES:
            cause = f"one record is longer than the limit of {limits.RECORD_BYTES // limits.MIB} MiB"
        else:
            return
        raise InputError(self._path, cause, "No profiler writes that: copy or record the trace again.")
