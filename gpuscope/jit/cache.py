"""Keeps a loop's machine code beside its source or, for a read-only install, in the user's cache folder."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from gpuscope.jit import native

_OWN_SOURCES = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]


def digest_of(modules: Sequence[ModuleType]) -> bytes:
    """Of their sources, and of the code that compiles them."""
    sources = [Path(str(module.__file__)).read_bytes() for module in modules]
    return hashlib.sha256(b"\0".join([*sources, *_OWN_SOURCES])).digest()


class Entry:
    """A digest of the sources and the code comes first in the file, so stale or damaged code never runs."""

    def __init__(self, function: Callable[..., Any], kinds: Hashable, sources: bytes) -> None:
        file = Path(function.__code__.co_filename)
        self._home, self._sources = file.parent, sources
        build = str(file), kinds, native.processor(), os.environ.get("NUMBA_BOUNDSCHECK")
        variant = hashlib.sha256(ascii(build).encode()).hexdigest()[:16]
        self._name = f"{file.stem}.{function.__name__}-{variant}.loop"

    def read(self) -> bytes | None:
        for folder in self._folders():
            with suppress(OSError):
                data = (folder / self._name).read_bytes()
                if data[:32] == self._digest(data[32:]):
                    return data[32:]
        return None

    def write(self, code: bytes) -> None:
        """With nowhere to write, each process compiles."""
        for folder in self._folders():
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=folder) as spare:
                    (draft := Path(spare, self._name)).write_bytes(self._digest(code) + code)
                    draft.replace(folder / self._name)
                return

    def _digest(self, code: bytes) -> bytes:
        return hashlib.sha256(self._sources + code).digest()

    def _folders(self) -> Iterator[Path]:
        if chosen := os.environ.get("NUMBA_CACHE_DIR"):
            yield Path(chosen)
        yield self._home / "__pycache__"
        import platformdirs

        with suppress(RuntimeError):  # where there is no home folder
            yield platformdirs.user_cache_path("gpuscope") / "loops"
