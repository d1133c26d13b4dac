"""Finds the tables' Parquet files, and cuts one shape's measurements out of them."""

import importlib.util
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from gpuscope.deployment.tables.backends import UNNAMED, backend_of
from gpuscope.deployment.tables.grid import Grid
from gpuscope.errors import InputError

# Columns, each with the values that it may have.
Wanted = tuple[tuple[str, tuple[str | float, ...]], ...]
# The oldest files lack these columns.
_DEFAULTS = {"window_size": 0}


@dataclass(frozen=True)
class Table:
    """One kind of file. A shape is picked by the columns in `keys`, and interpolated along `axes`."""

    folder: str
    name: str
    keys: tuple[str, ...]
    axes: tuple[str, ...]
    format: str | None = None  # the key that tells formats apart
    source: str | None = "kernel_source"  # the column that names the backend, or else the file's name does
    time: str = "latency"
    unit_ns: float = 1e6
    only: Wanted = ()  # the other rows are dropped on reading
    engines: str = "*"
    proportional: bool = True  # see Grid


@dataclass(frozen=True, eq=False)
class Measured:
    engine: str
    backend: str
    format: str
    version: str
    grid: Grid


@cache
def data_folder() -> Path | None:
    """The package is found and never imported: its API changes, and it can start downloads."""
    spec = importlib.util.find_spec("aiconfigurator_core")
    return Path(spec.origin).parent / "systems" / "data" if spec and spec.origin else None


@lru_cache(maxsize=4096)
def measured(gpu: Path, table: Table, *values: str | float | tuple[str, ...]) -> tuple[Measured, ...]:
    """Each engine's backends for the shape with these keys, in the newest version that has it."""
    wanted = tuple(
        (key, value if isinstance(value, tuple) else (value,))
        for key, value in zip(table.keys, values, strict=True)
    )
    found: dict[tuple[str, str, str], Measured] = {}
    for path in _files(gpu, table):
        engine, version = path.parts[-3:-1]
        newer = {(each.engine, each.format) for each in found.values()}
        for backend, format, rows in _by_backend(_select(_read(path, table), wanted), table):
            # An old version's unnamed backend is one of those that a newer version names.
            superseded = backend == UNNAMED and (engine, format) in newer
            if not superseded and (engine, backend, format) not in found:
                sizes = [rows[axis].to_numpy(float) for axis in table.axes]
                grid = Grid(sizes, rows[table.time].to_numpy(float) * table.unit_ns, table.proportional)
                found[engine, backend, format] = Measured(engine, backend, format, version, grid)
    return tuple(found.values())


@cache
def _files(gpu: Path, table: Table) -> list[Path]:
    paths = sorted(gpu.glob(f"{table.folder}/{table.engines}/*/{table.name}_perf.parquet"))
    return sorted(paths, key=lambda path: _age(path.parent.name), reverse=True)


def _age(version: str) -> tuple[list[int], bool, list[int]]:
    """1.3.0rc9 comes before 1.3.0rc10, and that before 1.3.0."""
    release, candidate = ([int(n) for n in re.findall(r"\d+", part)] for part in version.partition("rc")[::2])
    return release, not candidate, candidate


@lru_cache(maxsize=256)
def _read(path: Path, table: Table) -> pd.DataFrame:
    import pyarrow as pa
    import pyarrow.parquet as pq

    names = {*table.keys, *table.axes, table.time, *dict(table.only), *filter(None, [table.source])}
    try:
        # Text comes as categories, as it is stored. At this size, threads cost more than they save.
        columns = sorted(names & set(pq.read_schema(path).names))
        with pq.ParquetFile(path, read_dictionary=columns) as file:
            frame: pd.DataFrame = file.read(columns, use_threads=False).to_pandas(use_threads=False)
        frame = frame.assign(**{name: _DEFAULTS[name] for name in names - set(frame)})
    except (OSError, pa.ArrowException, KeyError) as error:
        cause = f"it has no column {error}" if isinstance(error, KeyError) else str(error).rstrip(". ")
        remedy = "Run: pip install --force-reinstall --no-deps aiconfigurator-core==0.12.0"
        raise InputError(path, f"this kernel table cannot be read: {cause}", remedy) from error
    timed = np.logical_and.reduce([frame[name].to_numpy() > 0 for name in (table.time, *table.axes)])
    return _select(frame if timed.all() else frame[timed], table.only)


def _select(frame: pd.DataFrame, wanted: Wanted) -> pd.DataFrame:
    keep = np.ones(len(frame), bool)
    for name, values in wanted:
        keep &= np.logical_or.reduce([frame[name].array == value for value in values], initial=False)
    return frame if keep.all() else frame[keep]


def _by_backend(rows: pd.DataFrame, table: Table) -> Iterator[tuple[str, str, pd.DataFrame]]:
    for format in rows[table.format].unique() if table.format else [""] if len(rows) else []:
        alike = rows[rows[table.format] == format] if table.format else rows
        if table.source is None:
            yield backend_of(table.name), format, alike
            continue
        backends = {source: backend_of(source) for source in alike[table.source].unique()}
        for backend in sorted(set(backends.values())):
            sources = tuple(source for source, name in backends.items() if name == backend)
            yield backend, format, _select(alike, ((table.source, sources),))
