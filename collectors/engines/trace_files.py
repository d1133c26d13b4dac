"""Waits for the traces that a server writes, and sees how they were recorded."""

import gzip
import logging
import time
import zlib
from contextlib import suppress
from pathlib import Path

from gpuscope.collectors.recording.export import is_whole
from gpuscope.readers.files.names import is_front_end
from gpuscope.units import count

_log = logging.getLogger("gpuscope")
POLL_S = 0.2
_SETTLE_S = 2.0  # for another rank's file to follow
_STALLED_S = 30.0  # for a file that is due to appear, or to grow
_ENDINGS = (".json", ".gz", ".tmp")
_SIGNS = {
    "stacks": (b'"python_function"',),
    "shapes": (b'"Input Dims"', b'"record_shapes": 1'),
    "step_marks": (b'"step[', b'"execute_'),
}
_OVERLAP = 32


class TraceFiles:
    """The traces that appear in a folder from now on."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.lacking = False  # whether a trace that was awaited is cut short or missing
        self._old: set[Path] = set()
        self._old = set(self.new())

    def new(self) -> dict[Path, int]:
        sizes = {}
        for file in self.folder.glob("*.trace.json*"):
            # Kineto writes to a .tmp file first. It counts as progress, but not as a trace.
            if file not in self._old and file.name.endswith(_ENDINGS) and not is_front_end(file.name):
                try:
                    sizes[file] = file.stat().st_size
                except OSError:
                    continue
        return sizes

    def await_whole(self, expected: int | None, timeout: float, interruptions: list[int]) -> list[Path]:
        began = changed = time.monotonic()
        sizes: dict[Path, int] = {}
        whole: dict[Path, bool] = {}
        while True:
            now, before, sizes = time.monotonic(), sizes, self.new()
            if sizes != before:
                changed = now
            # A file is read once it has stopped growing, and again only if it grows.
            steady = [file for file in sizes if sizes[file] == before.get(file)]
            whole = {file: whole[file] if file in whole else _is_whole(file) for file in steady}
            done = bool(sizes) and sum(whole.values()) == len(sizes)
            if done and (len(sizes) >= expected if expected else now - changed >= _SETTLE_S):
                break
            if now - changed > _STALLED_S or now - began > timeout or len(interruptions) > 1:
                break
            time.sleep(POLL_S)
        traces = sorted(file for file in sizes if file.suffix != ".tmp")
        for file in traces:
            if not (whole.get(file) or _is_whole(file)):
                self.lacking = True
                _log.warning("gpuscope: %r is cut short. What it holds can still be analysed.", file.name)
        if expected and 0 < len(traces) < expected:
            self.lacking = True
            found = f"{len(traces)} of {count(expected, 'trace')}"
            _log.warning("gpuscope: only %s appeared. Ranks on other machines write theirs there.", found)
        return traces


def _is_whole(file: Path) -> bool:
    try:
        if file.suffix != ".gz":
            return file.suffix == ".json" and is_whole(file)
        size = 0
        with gzip.open(file) as packed:
            while block := packed.read(1 << 24):
                size += len(block)
        return size > 0
    except (OSError, EOFError, zlib.error):
        return False


def contents(file: Path) -> set[str]:
    """Which of stacks, shapes and step marks it holds. A server's own settings can overrule a request."""
    found: set[str] = set()
    opener = gzip.open if file.suffix == ".gz" else open
    with suppress(OSError, EOFError, zlib.error), opener(file, "rb") as stream:
        text = b""
        while block := stream.read(1 << 22):
            text = text[-_OVERLAP:] + block
            found |= {name for name in _SIGNS.keys() - found if any(sign in text for sign in _SIGNS[name])}
    return found
