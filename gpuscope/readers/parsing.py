"""Tells a file's format from its content, and calls that format's reader."""

import pkgutil
import re
from dataclasses import replace
from pathlib import Path

from gpuscope.errors import InputError
from gpuscope.readers import foreign
from gpuscope.readers.files.archives import TAR, ZIP
from gpuscope.readers.files.contents import OWN_OUTPUT
from gpuscope.readers.files.listing import unreadable
from gpuscope.readers.files.names import named_rank
from gpuscope.readers.files.source import ArchiveError, NoTraceError, OwnOutputError, Source
from gpuscope.readers.formats import format_of
from gpuscope.trace import Trace

_UNPACK = "Pass it by its own name, or pipe it in as -."
# Files that stand where a trace was meant to be, so a folder reports them.
_STAND_INS = {
    rb"[\s\x00]*\Z": ("it is empty", "The profiler may not have finished writing. Record again."),
    rb"version https://git-lfs": ("it is a Git LFS pointer, not the file itself", "Run `git lfs pull`."),
}
_ARCHIVES = {ZIP: ("it is a zip archive", _UNPACK), TAR: ("it is a tar archive", _UNPACK)}
_OTHER_KINDS = {
    rb"PAR1": ("it is a Parquet table", "Pass the folder that holds it, or the trace beside it."),
    rb"(?i)\s*<(!doctype|html)": ("it is a web page", "Download the raw file."),
}


def parse(path: Path) -> list[Trace]:
    try:
        with path.open("rb") as file:
            traces = _read(Source(path, file))
    except NoTraceError:
        foreign.check_path(path)
        raise
    except OSError as error:
        raise unreadable(path, error) from None
    except MemoryError:
        raise InputError(path, "its events do not fit in memory", "Record fewer steps.") from None
    return [_with_named_rank(trace, path, alone=len(traces) == 1) for trace in traces]


def _read(source: Source) -> list[Trace]:
    if OWN_OUTPUT.match(source.head):
        raise OwnOutputError(
            source.path, "it is gpuscope's own output", "Pass the traces that it was made from."
        )
    for kinds, error in ((_STAND_INS, InputError), (_ARCHIVES, ArchiveError), (_OTHER_KINDS, NoTraceError)):
        for pattern, (cause, remedy) in kinds.items():
            if re.match(pattern, source.head):
                raise error(source.path, cause, remedy)
    traces: list[Trace] = pkgutil.resolve_name(format_of(source.path, source.head).reader)(source)
    return traces


def _with_named_rank(trace: Trace, path: Path, alone: bool) -> Trace:
    """A file's name speaks for its only process; of several, each has just its own label."""
    if trace.rank is not None:
        return trace
    return replace(trace, rank=named_rank(trace.source if alone else trace.source.removeprefix(str(path))))
