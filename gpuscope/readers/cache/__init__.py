"""Keeps parsed traces in the user's cache folder, so that a second look skips parsing.

An entry is named by a key that covers the file and the code that read it, so a stale one is never
found. It ends with its checksum, so a damaged one is never decoded.
Entries appear by rename and are never edited, which makes locks unnecessary.
"""

import functools
import hashlib
import os
import stat
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

from gpuscope.trace import Trace

MOST_BYTES = 2 << 30
_SAMPLE_BYTES = 4 << 20
CLOCK_STEP_NS = 2 * 10**9  # the coarsest file times in use
_ABANDONED_S = 3600
_SUFFIX = ".trace"
_added: dict[Path, int] = {}  # bytes that this process has stored in a folder since it trimmed that


def folder() -> Path:
    return platformdirs.user_cache_path("gpuscope") / "traces"


def cached(path: Path, parse: Callable[[Path], list[Trace]]) -> list[Trace]:
    """Trouble with the cache never fails a read."""
    key = _key(path)
    if key and (traces := _decoded(fetch(key, _SUFFIX))):
        return traces
    traces = parse(path)
    if key and key == _key(path):  # else the profiler is still writing it
        store(key, _SUFFIX, lambda: _encoded(traces))
    return traces


def identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def digest_of_ends(path: Path, each_bytes: int) -> bytes:
    with path.open("rb") as file:
        digest = hashlib.sha256(file.read(each_bytes))
        file.seek(max(os.fstat(file.fileno()).st_size - each_bytes, each_bytes))
        digest.update(file.read(each_bytes))
    return digest.digest()


def _key(path: Path) -> str | None:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            return None
        # A file rewritten within one step of the clock keeps its times. A small one is hashed
        # whole; a large one is hashed at both ends, and cached only once that step has passed.
        if status.st_size > 2 * _SAMPLE_BYTES and abs(time.time_ns() - status.st_mtime_ns) < CLOCK_STEP_NS:
            return None
        facts = str(path), identity(status), digest_of_ends(path, _SAMPLE_BYTES)
        digest = hashlib.sha256(code_version() + ascii(facts).encode())
    except (OSError, ValueError):
        return None
    return digest.hexdigest()[:32]


@functools.cache
def code_version() -> bytes:
    """A digest of the readers and the model. Rules and analyses come later and cannot change an entry."""
    package = Path(__file__).parents[2]
    files = sorted(file for part in ("readers", "trace") for file in (package / part).rglob("*.py"))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).digest()


def _checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(4)


def _decoded(data: memoryview | None) -> list[Trace] | None:
    if data is not None:
        with suppress(ImportError, OSError, ValueError):  # another pyarrow may have written it
            from gpuscope.readers.cache.parquet import decode

            return decode(data)
    return None


def _encoded(traces: list[Trace]) -> memoryview:
    from gpuscope.readers.cache.parquet import encode

    return encode(traces)


def fetch(key: str, suffix: str) -> memoryview | None:
    with suppress(OSError, RuntimeError):  # the latter where there is no home folder
        entry = folder() / f"{key}{suffix}"
        stored = memoryview(entry.read_bytes())
        if stored[-4:] == _checksum(stored[:-4]) and len(stored) > 4:
            with suppress(OSError):
                os.utime(entry)  # marks it as used
            return stored[:-4]
    return None


def store(key: str, suffix: str, encode: Callable[[], bytes | memoryview]) -> None:
    with suppress(OSError, RuntimeError, ImportError, MemoryError):
        home = folder()
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, spare = tempfile.mkstemp(".part", dir=home)
        try:
            with os.fdopen(handle, "wb") as file:
                file.writelines((data := encode(), _checksum(data)))
            if len(data) <= MOST_BYTES:
                Path(spare).replace(home / f"{key}{suffix}")
        finally:
            Path(spare).unlink(missing_ok=True)
        # Trimming looks at every entry, which is too slow to do for each of many ranks.
        _added[home] = _added.get(home, MOST_BYTES) + len(data)
        if _added[home] > MOST_BYTES // 64:
            _added[home] = 0
            _trim(home)


def _trim(home: Path) -> None:
    """Remove the least recently used entries, and what killed writers left behind."""
    entries = []
    for entry in home.iterdir():
        with suppress(FileNotFoundError):  # another process is trimming too
            status = entry.stat()
            if entry.suffix != ".part":
                entries.append((status.st_mtime_ns, status.st_size, entry))
            elif time.time() - status.st_mtime > _ABANDONED_S:
                entry.unlink()
    total = 0
    for _, size, entry in sorted(entries, reverse=True):
        total += size
        if total > MOST_BYTES:
            entry.unlink(missing_ok=True)
