"""Lets archives and standard input stand wherever a folder or a file may, as temporary copies.

A path may lead into an archive, as run.zip/before does, so one recording of several can be named.
"""

import functools
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import IO

from gpuscope.errors import STDIN, InputError
from gpuscope.readers.files.archives import is_archive, not_stored, unpack
from gpuscope.readers.files.listing import expanded
from gpuscope.readers.job.captures import SeveralCapturesError
from gpuscope.readers.wording import count, some
from gpuscope.trace import Finding

_STDIN_NAME = "standard input"
_PIPE = "Pipe a trace or an archive in, as in: cat trace.json.gz | gpuscope analyze -"


def container(path: Path) -> Path | None:
    """The archive that `path` is or leads into, or `-`."""
    if path.parts[:1] == (STDIN,):
        return Path(STDIN)
    file = next((each for each in (path, *path.parents) if os.path.lexists(each)), None)
    return file if file and is_archive(file) else None


def label(path: str | PathLike[str]) -> str:
    return _STDIN_NAME if str(path) == STDIN else str(path)


class Copies:
    """Made by `unpacking`, and gone when that ends."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._places: dict[Path, Path] = {}  # of each container's copy
        self._left_out: list[Path] = []

    @functools.cached_property
    def _folder(self) -> Path:
        made = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuscope-unpacked"))
        return Path(made).resolve()

    @property
    def containers(self) -> list[Path]:
        return list(self._places)

    def of(self, paths: Sequence[str | PathLike[str]]) -> list[Path]:
        """What to read in their place."""
        return [self.of_one(path) for path in expanded(paths)]

    def of_one(self, path: str | PathLike[str]) -> Path:
        return self._copy(Path(path), own) if (own := container(Path(path))) else Path(path)

    def holds(self, *paths: Path) -> bool:
        return bool(self._places) and any(path.is_relative_to(self._folder) for path in paths)

    def named(self, words: str) -> str:
        """With the user's name for each copy."""
        for given, place in sorted(self._places.items(), key=lambda each: -len(str(each[1]))):
            words = words.replace(f"{place}{os.sep}", f"{given}{os.sep}").replace(str(place), label(given))
        return words.replace(str(self._folder), "") if self._places else words

    def findings(self, found: Sequence[Finding]) -> tuple[Finding, ...]:
        """Those about the copies as about the originals, and what unpacking left out."""
        if self._left_out:
            links = f"{count(len(self._left_out), 'link')} or the like"
            message = f"Skipped {links}, which no archive may use: {some(list(map(str, self._left_out)))}."
            found = [*found, Finding("skipped_file", message, "Pack the files themselves, as tar -h does.")]
        return tuple(replace(f, message=self.named(f.message), remedy=self.named(f.remedy)) for f in found)

    def explained(self, error: InputError) -> InputError:
        if not self._places:
            return error
        remedy = " ".join([self.named(error.remedy), *(each.message for each in self.findings(()))])
        if f"'{STDIN}{os.sep}" in remedy:
            remedy += " Pipe it in again, and put -- before a path that starts with -."
        renamed = type(error)(self.named(error.source), self.named(error.cause), remedy)
        if isinstance(error, SeveralCapturesError) and isinstance(renamed, SeveralCapturesError):
            renamed.captures = {
                self.named(pick): [self._original(file) for file in files]
                for pick, files in error.captures.items()
            }
        return renamed

    def _original(self, file: Path) -> Path:
        for given, place in self._places.items():
            if file.is_relative_to(place):
                return given / file.relative_to(place)
        return file

    def _copy(self, path: Path, given: Path) -> Path:
        if given not in self._places:
            try:
                self._store(given)
            except OSError as error:
                raise not_stored(label(given), error) from None
        place = self._places[given]
        return _innermost(place) if path == given else place / path.relative_to(given)

    def _store(self, given: Path) -> None:
        # The words of a path tell nodes and phases apart, so the copy's has them too.
        parts = (_STDIN_NAME,) if str(given) == STDIN else (given.parent.resolve() / given.name).parts[1:]
        place = self._places[given] = self._folder.joinpath(*parts)
        if place.exists():  # by another spelling of its path
            return
        if str(given) == STDIN:
            (piped := _piped()).seek(0)
            with place.open("wb") as file:
                shutil.copyfileobj(piped, file)
            size = place.stat().st_size
            self._unpack_in_place(place, size)
        else:
            size = given.stat().st_size
            self._left_out += unpack(given, place, size)
        # CI services zip whatever they are given, a tar included.
        if place.is_dir():
            self._unpack_in_place(_innermost(place), size)

    def _unpack_in_place(self, file: Path, packed_bytes: int) -> None:
        if is_archive(file):
            spare = file.replace(self._folder / ".archive")
            self._left_out += unpack(spare, file, packed_bytes)
            spare.unlink()


@contextmanager
def unpacking() -> Iterator[Copies]:
    with ExitStack() as stack:
        copies = Copies(stack)
        try:
            yield copies
        except InputError as error:
            if copies.containers:
                raise copies.explained(error) from None
            raise


def _innermost(path: Path) -> Path:
    """Past the folders that hold just one thing, as most archives are made from above."""
    while path.is_dir() and len(inside := [e for e in path.iterdir() if not e.name.startswith(".")]) == 1:
        if inside[0].name == "run.json":  # a killed recording's traces are in a hidden folder
            break
        path = inside[0]
    return path


def _piped() -> IO[bytes]:
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError(_STDIN_NAME, "it is a terminal or closed, and nothing is piped in", _PIPE)
    return _spooled(sys.stdin.buffer)


@functools.lru_cache(1)
def _spooled(stream: IO[bytes]) -> IO[bytes]:
    """Kept, as a plan and a dashboard read again. A file with no name cannot be left behind."""
    with ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile())
        shutil.copyfileobj(stream, file)
        if not file.tell():
            raise InputError(_STDIN_NAME, "it is empty", "Check the command before the pipe.")
        weakref.finalize(stream, stack.pop_all().close)
    return file
