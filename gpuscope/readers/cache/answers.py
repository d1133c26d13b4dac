"""Keeps what a command printed, under a key that covers all that it could have read."""

import hashlib
import importlib.util
import os
import re
import stat
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from gpuscope.errors import InputError
from gpuscope.readers.cache import CLOCK_STEP_NS, digest_of_ends, fetch, identity, store
from gpuscope.readers.files.listing import DEEPEST, STAGING, expanded, named_like_trace
from gpuscope.readers.files.source import NoTraceError

# Set when a file could not be read: with more memory, more disk or nsys, the answer may differ.
incomplete = threading.Event()

_SUFFIX = ".answer"
# What is looked for beside a trace or a config, and in the folders above.
_BESIDE = re.compile(r"(run|metrics|config|hf_quant_config)\.json|rank.*\.parquet")
_PACKAGES = ("gpuscope", "aiconfigurator_core")  # the code, the rules and the kernel tables
_MOST_FILES, _SAMPLE_BYTES = 5000, 64 << 10


def note_unread(errors: Iterable[InputError]) -> None:
    """A file that is no trace stays so, and leaves the answer whole."""
    if not all(isinstance(error, NoTraceError) for error in errors):
        incomplete.set()


def answer_key(question: str, paths: Sequence[Path]) -> str | None:
    """None where a change could go unseen: a pipe, a file just written, or too many files to look at."""
    digest = hashlib.sha256()
    try:
        for fact in (question, Path.cwd(), sys.version, *_inputs(paths), *_installed()):
            digest.update(ascii(fact).encode() + b"\0")
    except (OSError, ValueError, RuntimeError):  # the last for a loop of links
        return None
    return digest.hexdigest()[:32]


def recall(key: str) -> str | None:
    data = fetch(key, _SUFFIX)
    return None if data is None else str(data, errors="surrogatepass")


def remember(key: str, answer: str) -> None:
    store(key, _SUFFIX, lambda: answer.encode(errors="surrogatepass"))


def _inputs(paths: Sequence[Path]) -> Iterator[object]:
    if Path("-") in paths:
        raise ValueError("standard input")
    pending, above = expanded(paths), set[Path]()
    for path in pending:
        if len(pending) > _MOST_FILES:
            raise ValueError("too many files")
        if path.is_dir():
            yield path, path.resolve()
            # No reader enters .git or .venv.
            pending += sorted(e for e in path.iterdir() if not e.name.startswith(".") or STAGING in e.parts)
        else:
            yield _content(path)
            for place in (path.resolve(), path.parent.resolve() / path.name):
                above.update(place.parents[: DEEPEST + 1])
    for folder in sorted(above):
        names = []
        with suppress(PermissionError):  # a folder may be entered and yet not listed
            names = sorted(folder.iterdir())
        # A config's neighbour is opened by its name, with no listing.
        for path in names or filter(os.path.exists, [folder / "hf_quant_config.json"]):
            if _BESIDE.fullmatch(path.name):
                yield _content(path)
            elif named_like_trace(path):  # it decides whose side files these are
                yield path, path.is_file()


def _content(path: Path) -> object:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("not a plain file")
    if abs(time.time_ns() - status.st_mtime_ns) < CLOCK_STEP_NS:
        raise ValueError("a second write could leave its times as they are")
    return path, identity(status), digest_of_ends(path, _SAMPLE_BYTES)


def _installed() -> Iterator[object]:
    for folder in filter(os.path.isdir, sys.path):
        yield sorted(each.name for each in os.scandir(folder) if each.name.endswith(".dist-info"))
    for spec in filter(None, map(importlib.util.find_spec, _PACKAGES)):
        for root in spec.submodule_search_locations or ():
            yield from _tree(root)


def _tree(folder: str) -> Iterator[object]:
    for entry in sorted(os.scandir(folder), key=lambda each: each.name):
        if not entry.is_dir():
            yield entry.path, identity(entry.stat())
        elif entry.name != "__pycache__":
            yield from _tree(entry.path)
