"""Unpacks a zip or tar archive into a folder, within the limits. Only plain files are ever made."""

import errno
import io
import lzma
import os
import re
import stat
import time
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from gpuscope.errors import InputError
from gpuscope.readers import limits
from gpuscope.readers.files.source import Source

ZIP, TAR = rb"PK\x03\x04|PK\x05\x06", rb"(?s:.{257})ustar(\x00|  \x00)"
_TAR_BLOCK = 512
_CHUNK_BYTES = 1 << 18
_BY_HAND = "Unpack it yourself, and pass the folder."
_AGAIN = "Copy or pack it again."


@dataclass(frozen=True)
class _Member:
    name: str
    modified: float
    content: IO[bytes] | None = None  # of a plain file
    is_folder: bool = False
    same_as: str | None = None  # tar stores a file with two names once


def is_archive(path: Path) -> bool:
    """By its content. A pipe is not looked into, as that would use it up."""
    with suppress(OSError, ValueError, InputError):  # the trace readers explain these
        if path.is_file():
            with path.open("rb") as file:
                source = Source(path, file, _TAR_BLOCK)
                return bool(re.match(TAR if source.compressed else ZIP + b"|" + TAR, source.head))
    return False


def unpack(archive: Path, folder: Path, packed_bytes: int) -> list[Path]:
    """Returns the links and special files, which are left out. Errors name `folder`, as it stands for it."""
    import tarfile
    import zipfile

    names: dict[Path, str] = {}
    left_out, total, target = [], 0, folder
    try:
        folder.mkdir(parents=True)
        with archive.open("rb") as file, closing(_members(folder, file)) as members:
            for number, member in enumerate(members, 1):
                limits.check_members(folder, number)
                if member.is_folder or not (parts := _parts(member.name)):
                    continue
                target = folder.joinpath(*parts)
                if names.setdefault(target, member.name) != member.name:
                    raise InputError(target, "two members of the archive have this name", _BY_HAND)
                target.parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)  # one that was added later replaces the earlier
                if member.content:
                    with target.open("xb") as copy:
                        while chunk := member.content.read(_CHUNK_BYTES):
                            limits.check_expansion(folder, total := total + len(chunk), packed_bytes)
                            copy.write(chunk)
                    with suppress(OverflowError, ValueError):  # the newer of a report and its export is read
                        os.utime(target, (member.modified, member.modified))
                elif (first := folder.joinpath(*_parts(member.same_as or ""))).is_file():
                    target.hardlink_to(first)
                else:
                    left_out.append(target)
                target = folder
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, ValueError) as error:
        raise InputError(target, f"the archive is cut off or damaged ({error})", _AGAIN) from None
    except NotImplementedError as error:
        raise InputError(target, f"it is packed in a way that cannot be read ({error})", _BY_HAND) from None
    except OSError as error:
        raise not_stored(target, error) from None
    return left_out


def not_stored(path: Path | str, error: OSError) -> InputError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    remedy = "Free some space, or set TMPDIR to a larger disk." if full else _BY_HAND
    return InputError(path, f"it could not be unpacked ({error.strerror or error})", remedy)


def _parts(name: str) -> list[str]:
    """Without whatever leads out of the folder. None for what macOS adds."""
    parts = re.split(r"[/\\]", re.sub(r"^[A-Za-z]:[/\\]", "", name))
    parts = [os.path.splitdrive(part)[1] for part in parts]
    parts = [part for part in parts if part not in ("", ".", "..")]
    if len(parts) > limits.NESTING:
        raise ValueError(f"its folders nest more than {limits.NESTING} deep")
    return [] if any(part == "__MACOSX" or part.startswith("._") for part in parts) else parts


def _members(shown: Path, file: io.BufferedReader) -> Generator[_Member, None, None]:
    yield from _of_zip(shown, file) if re.match(ZIP, file.peek(4)) else _of_tar(Source(shown, file))


def _of_zip(shown: Path, file: io.BufferedReader) -> Iterator[_Member]:
    import zipfile

    if not zipfile.is_zipfile(file):
        raise EOFError("its list of members is missing")
    with zipfile.ZipFile(file) as archive:
        for each in archive.infolist():
            if each.flag_bits & 1:
                raise InputError(shown, "the archive is encrypted", _BY_HAND)
            modified = time.mktime((*each.date_time, 0, 0, -1))
            is_folder = each.filename.endswith(("/", "\\"))
            # What is zipped from a pipe is marked as one, and has content all the same.
            if is_folder or stat.S_ISLNK(each.external_attr >> 16):
                yield _Member(each.filename, modified, is_folder=is_folder)
            else:
                with archive.open(each) as content:
                    yield _Member(each.filename, modified, content)


def _of_tar(source: Source) -> Iterator[_Member]:
    import tarfile

    stream = _Stream(source.blocks())
    with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as archive:
        for each in archive:
            content = archive.extractfile(each) if each.isfile() else None
            yield _Member(
                each.name, each.mtime, content, each.isdir(), each.linkname if each.islnk() else None
            )
        end = archive.offset
    # tarfile takes a missing or damaged header for the end, which would lose ranks without a word.
    while stream.read(_CHUNK_BYTES):
        pass
    if source.damage:
        raise EOFError(f"the compressed data {source.damage}")
    if stream.size < end + _TAR_BLOCK or stream.last_data > end:
        raise EOFError("its members do not end as they should")


class _Stream(io.BytesIO):
    """Blocks as a file that is read once."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._block = blocks, io.BytesIO()
        self.size = self.last_data = 0  # so far; the latter is where only zeros follow

    def read(self, size: int | None = -1) -> bytes:
        while not (data := self._block.read(size)) and (block := next(self._blocks, b"")):
            if filled := len(block.rstrip(b"\0")):
                self.last_data = self.size + filled
            self._block, self.size = io.BytesIO(block), self.size + len(block)
        return data
