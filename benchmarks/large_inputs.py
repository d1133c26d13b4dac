"""Large inputs made from small real ones: python -m benchmarks.large_inputs KIND SOURCE MEGABYTES OUT"""

import gzip
import re
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing
from itertools import count
from pathlib import Path

_COUNTER = re.compile(r'"(ts|id|correlation|External id)": ?(\d+)|(ProfilerStep#)(\d+)')
_KERNEL_NAME = re.compile(r'("cat": ?"kernel",\s*"name": ?")([^"]+)')
_END_OF_EVENTS = re.compile(r"\}\s*\]")
_TRITON = (
    "poi_fused_add_mul",
    "red_fused__to_copy_add_mean_mul_pow_rsqrt",
    "poi_fused_mul_silu",
    "per_fused_sum",
)
# The columns that move with each copy of an export's rows, and the kind of each.
_MOVED = {"start": "time", "end": "time", "correlationId": "id"}
_GAP_US = 1000


def repeated(source: Path, megabytes: float, out: Path) -> None:
    """A Kineto trace, played again and again in the profiler's own text."""
    with out.open("w", encoding="utf-8") as file:
        file.writelines(_repeats(source, megabytes))


def renamed(source: Path, megabytes: float, out: Path) -> None:
    """The same, but no two kernels share a name.

    PyTorch's own become Triton's numbered kernels, and the others instances of their template.
    """
    numbers = count()

    def rename(found: re.Match[str]) -> str:
        name, number = found[2], next(numbers)
        if "at::native" in name:
            return f"{found[1]}triton_{_TRITON[len(name) % len(_TRITON)]}_{number}"
        return found[1] + (name.replace(">(", f", {number}>(", 1) if ">(" in name else f"{name}_{number}")

    with out.open("w", encoding="utf-8") as file:
        file.writelines(_KERNEL_NAME.sub(rename, text) for text in _repeats(source, megabytes))


def exported(source: Path, megabytes: float, out: Path) -> None:
    """An Nsight Systems export, with the rows of its timed tables played again and again."""
    out.write_bytes(_unpacked(source))
    with closing(sqlite3.connect(out)) as database, database:
        tables = [name for (name,) in database.execute("select name from sqlite_master where type = 'table'")]
        columns = {t: [row[1] for row in database.execute(f'pragma table_info("{t}")')] for t in tables}
        timed = {table: names for table, names in columns.items() if "start" in names}

        def most(column: str, how: str = "max") -> list[int]:
            queries = (
                f'select {how}("{column}") from "{t}"' for t, names in timed.items() if column in names
            )
            return [value for query in queries for (value,) in database.execute(query) if value is not None]

        span = max(most("end")) - min(most("start", "min")) + 1000 * _GAP_US
        stride = {"time": span, "id": max(most("correlationId")) + 1}
        for number, table in enumerate(timed):
            database.execute(f'create temp table first{number} as select * from "{table}"')
        size = "select page_count * page_size from pragma_page_count, pragma_page_size"
        for copy in count(1):
            if database.execute(size).fetchone()[0] >= megabytes * 1e6:
                break
            for number, (table, names) in enumerate(timed.items()):
                moved = (f'"{n}" + {copy * stride[_MOVED[n]]}' if n in _MOVED else f'"{n}"' for n in names)
                database.execute(f'insert into "{table}" select {", ".join(moved)} from first{number}')


def _repeats(source: Path, megabytes: float) -> Iterator[str]:
    text = _unpacked(source).decode()
    begin = text.index("[", text.index('"traceEvents"')) + 1
    end = [*_END_OF_EVENTS.finditer(text, begin)][-1].start() + 1
    counters = [
        (found[1] or found[3], int(found[2] or found[4])) for found in _COUNTER.finditer(text, begin, end)
    ]
    times = [value for key, value in counters if key == "ts"]
    ids = [value for key, value in counters if key not in ("ts", "ProfilerStep#")]
    steps = {value for key, value in counters if key == "ProfilerStep#"}
    stride = {"ts": max(times) - min(times) + _GAP_US, "ProfilerStep#": len(steps)}
    id_stride = max(ids, default=0) + 1
    moves = [(value, stride.get(key, id_stride)) for key, value in counters]
    template = _COUNTER.sub(
        lambda found: found[0].rstrip("0123456789") + "%d", text[begin:end].replace("%", "%%")
    )
    yield text[:begin]
    for copy in range(max(round(megabytes * 1e6 / len(text)), 1)):
        yield "," * bool(copy) + template % tuple(value + copy * by for value, by in moves)
    yield text[end:]


def _unpacked(source: Path) -> bytes:
    return gzip.decompress(source.read_bytes()) if source.suffix == ".gz" else source.read_bytes()


if __name__ == "__main__":
    make = {each.__name__: each for each in (repeated, renamed, exported)}[sys.argv[1]]
    make(Path(sys.argv[2]), float(sys.argv[3]), Path(sys.argv[4]))
