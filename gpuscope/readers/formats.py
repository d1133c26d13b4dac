"""The trace formats that gpuscope reads. A new one is a folder with its reader, and an entry here."""

import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Format:
    reader: str  # takes a `Source` and returns its traces; named, since readers import what uses this table
    mark: bytes  # a pattern that the start of the content matches
    ending: str
    names: str  # a pattern found in the names that its files usually have
    # Of a closed format, whose mark may change: endings that are enough unless the content is a JSON trace.
    sure_endings: tuple[str, ...] = ()
    export_ending: str | None = None  # of a file beside it that holds the same recording

    def holds(self, path: Path, head: bytes) -> bool:
        named = not set(self.sure_endings).isdisjoint(path.suffixes)
        return bool(re.match(self.mark, head)) or (named and b'"ph"' not in head)


# The first that holds is taken.
FORMATS = (
    Format("gpuscope.readers.nsight:read_export", rb"SQLite format 3\x00", ".sqlite", r"\.sqlite"),
    Format(
        "gpuscope.readers.nsight:read_report",
        rb"NVIDIA Tegra Profiler Report",
        ".nsys-rep",
        r"\.nsys-rep",
        sure_endings=(".nsys-rep", ".qdrep"),
        export_ending=".sqlite",
    ),
    Format(
        "gpuscope.readers.rocprof:read", rb'(?s).{0,234}"rocprofiler-sdk-tool"', ".json", r"\.json\.(gz|zst)$"
    ),
    Format(
        "gpuscope.readers.kineto:read",
        rb'(?s).*?"(traceEvents|ph|schemaVersion|deviceProperties)"\s*:',
        ".json",
        r"(trace|rank).*\.json|\.json\.(gz|zst)$",
    ),
)


def format_of(path: Path, head: bytes) -> Format:
    """The last gets whatever is left, as its reader mends damage and says what else a file may be."""
    return next((each for each in FORMATS[:-1] if each.holds(path, head)), FORMATS[-1])
