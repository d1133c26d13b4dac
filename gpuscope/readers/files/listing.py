"""Turns the paths that a user gives into the files to read."""

import glob
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from gpuscope.errors import InputError, refuse_empty
from gpuscope.readers.files.names import natural, unpacked, without_stage
from gpuscope.readers.formats import FORMATS

_MERGED = re.compile(r"merged-(.+)\.trace\.json(\.gz|\.zst)?")
_LIKE_A_TRACE = re.compile("|".join(each.names for each in FORMATS))
DEEPEST = 3
# Where SGLang and vLLM put traces of their graphs' capture, and how they name them.
_CAPTURE_FOLDERS = ("graph_capture_profile", "capture_traces")
_CAPTURE = re.compile(r"(cuda_)?graph_capture.*\.json|\w*GraphRunner_.*\.json")
STAGING = ".recording"


@dataclass(frozen=True)
class Listing:
    paths: list[Path]  # as given, with patterns expanded
    files: list[Path]
    copies: dict[Path, Path]  # a file that need not be read, and one that stands for it
    unopened: list[Path]  # subfolders with traces, beside a folder's own
    graph_captures: list[Path] = field(default_factory=list)  # set aside, to be paired with the others


def list_files(paths: Sequence[str | PathLike[str]]) -> Listing:
    """Each file once, in the order given. A folder gives its files in natural order.

    Whether a file is a trace shows only when it is read, so a folder's other files are listed too.
    """
    files: dict[str, Path] = {}
    unopened: list[Path] = []
    graph_captures: list[Path] = []
    given_paths = expanded(paths)
    for given in given_paths:
        try:
            given.stat()
            found = _listing(given, DEEPEST, unopened) if given.is_dir() else [given]
            if any(named_like_trace(file) and not _is_capture(file, given) for file in found):
                below = [each for each in unopened if each.name in _CAPTURE_FOLDERS]
                unopened = [each for each in unopened if each not in below]
                found += [file for each in below for file in _listing(each, 0, [])]
                graph_captures += [file for file in found if _is_capture(file, given)]
                found = [file for file in found if not _is_capture(file, given)]
        except FileNotFoundError:
            from gpuscope.samples import samples

            remedy = (
                "`gpuscope samples` copies it into traces/." if given.name in samples() else "Check the path."
            )
            raise InputError(given, "there is no such file or folder", remedy) from None
        except (OSError, ValueError) as error:
            raise unreadable(given, error) from None
        if not found and (given / STAGING).is_dir():
            cause = "its recording is still going on, or was killed before it saved a trace"
            raise InputError(given, cause, "Wait for the program to end, or record again into a new folder.")
        if not found:
            raise InputError(
                given, "the folder holds no files", "Check where the profiler writes its traces."
            )
        for file in found:
            files.setdefault(os.path.realpath(file), file)
    if not files:
        raise InputError("(no path)", "nothing was given to read", "Pass a trace or a folder of traces.")
    listed = list(files.values())
    copies = {file: original for file in listed if (original := _stand_in(file, listed))}
    unopened = [each for each in unopened if not any(Path(f).is_relative_to(each.resolve()) for f in files)]
    kept = [file for file in listed if file not in copies]
    return Listing(given_paths, kept, copies, unopened, graph_captures)


def find_files(paths: Sequence[str | PathLike[str]]) -> list[Path]:
    return list_files(paths).files


def expanded(paths: Sequence[str | PathLike[str]]) -> list[Path]:
    """A pattern that no shell has expanded stands for its matches, so that it can name one side of a diff."""
    refuse_empty(paths=list(paths))
    found = []
    for path in (os.fspath(each) for each in paths):
        is_pattern = re.search(r"[*?\[]", path) and not os.path.lexists(path)
        found += (sorted(glob.glob(path), key=natural) if is_pattern else []) or [path]  # noqa: PTH207  may be absolute
    return [Path(path) for path in found]


def group_stages(files: Sequence[Path]) -> list[tuple[Path, ...]]:
    """Files that are stretches of one process, together. Most groups hold one file."""
    groups: dict[Path, list[Path]] = {}
    for file in files:
        staged = without_stage(file) != file
        groups.setdefault(unpacked(without_stage(file)) / "stages" if staged else file, []).append(file)
    return [tuple(group) for group in groups.values()]


def config_file(path: str | PathLike[str]) -> Path:
    """A model's folder stands for its config."""
    return Path(path, "config.json") if Path(path).is_dir() else Path(path)


def named_like_trace(file: Path) -> bool:
    return bool(_LIKE_A_TRACE.search(file.name))


def unreadable(path: Path, error: Exception) -> InputError:
    reason = getattr(error, "strerror", None) or str(error)
    return InputError(path, f"it cannot be read ({reason})", "Check the path and its permissions.")


def _is_capture(file: Path, given: Path) -> bool:
    return bool(_CAPTURE.match(file.name)) or (file.parent != given and file.parent.name in _CAPTURE_FOLDERS)


def _listing(folder: Path, depth: int, unopened: list[Path]) -> list[Path]:
    """A folder's files. Its subfolders count only if no file here is named like a trace."""
    entries = sorted(
        (e for e in folder.iterdir() if not e.name.startswith(".")), key=lambda e: natural(e.name)
    )
    # A dangling link is listed, so that a rank on an unmounted disk does not vanish without a word.
    files = [e for e in entries if e.is_file() or not e.exists()]
    below = [e for e in entries if depth and e.is_dir() and os.access(e, os.R_OK | os.X_OK)]
    if any(map(named_like_trace, files)):
        unopened += [each for each in below if any(map(named_like_trace, _listing(each, 1, [])))]
        return files + _stranded(folder, files)
    found = [file for each in below for file in _listing(each, depth - 1, unopened)]
    return files + _stranded(folder, files) + found


def _stranded(folder: Path, files: list[Path]) -> list[Path]:
    """Traces that were saved whole, but that a killed `gpuscope record` did not move into its folder."""
    stepped: dict[Path, bool] = {}
    with suppress(OSError):
        for trace in folder.glob(f"{STAGING}/**/rank*.json.gz"):
            stepped[trace] = False  # its process may have been killed before it wrote the note
            with suppress(OSError, ValueError, TypeError, KeyError):
                saved = json.loads(trace.with_name(".saved.json").read_text())
                stepped[trace] = bool(saved["stepped"])
                if not saved["has_work"]:
                    del stepped[trace]
    # Of several with one rank, the one that `record` would have kept comes last.
    ranked = sorted(stepped, key=lambda trace: (stepped[trace], trace.stat().st_size))
    traces = {trace.name: trace for trace in ranked}
    return [traces[name] for name in sorted(traces.keys() - {file.name for file in files}, key=natural)]


def _stand_in(file: Path, listed: list[Path]) -> Path | None:
    """A file beside it that holds the same recording in a form that is quicker to read."""
    if merged := _MERGED.fullmatch(file.name):
        parts = (each for each in listed if f"-{merged[1]}-TP-" in f"-{each.name}")
        return next((part for part in parts if part.parent == file.parent), None)
    for endings in ((each.export_ending, each.ending) for each in FORMATS if each.export_ending):
        pair = [file.with_suffix(ending) for ending in endings if file.suffix in endings]
        if pair and all(each in listed and each.is_file() for each in pair):
            newer = max(pair, key=lambda each: each.stat().st_mtime)  # the export, if they are as old
            return None if newer == file else newer
    return None
