"""Reads a run folder's Parquet side tables. One that cannot be used costs only itself."""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from gpuscope.readers.files.names import natural
from gpuscope.side_format import (
    FORMAT,
    METADATA_KEY,
    METRICS,
    MOST_EXPERTS,
    MOST_LAYERS,
    GpuFacts,
    MachineCosts,
)
from gpuscope.trace import Finding, Floats, Ints
from gpuscope.trace.side import Routes, Samples, SideTables, Tenants

TABLE_NAME = re.compile(r"rank(\d{1,9})\.(nvml|processes|routing|calibration)\.parquet")
_BATCH_ROWS = 4096
_MOST_BYTES = 2**29
_MOST_INDEX = 2**31
_LATEST_NS = 2**62
_LOSSES = {
    "nvml": "its NVML samples are left out",
    "processes": "other processes on the GPU are unknown",
    "routing": "its expert routing is left out",
    "calibration": "the replay uses default launch costs",
}


def read_side_tables(paths: Sequence[str | PathLike[str]]) -> tuple[SideTables, list[Finding]]:
    found: dict[str, dict[int, Any]] = {kind: {} for kind in _READERS}
    findings = []
    for file, rank, kind in _files(paths):
        try:
            if rank in found[kind] and kind != "calibration":
                raise ValueError(f"another folder has one for rank {rank} too")
            table, about = _open(file)
            if len(table):
                found[kind].setdefault(rank, _READERS[kind](table, about))
        # Arrow's errors derive from these.
        except (OSError, ValueError, TypeError, NotImplementedError, MemoryError, RecursionError) as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")[:120]
            message = f"{file.name} could not be read ({cause}), so {_LOSSES[kind]}."
            remedy = "Restore the file, or upgrade gpuscope if a newer one wrote it."
            findings.append(Finding("unreadable_side_table", message, remedy))
    machine_costs = next(iter(found["calibration"].values()), None)
    return SideTables(found["nvml"], found["processes"], found["routing"], machine_costs), findings


def _files(paths: Sequence[str | PathLike[str]]) -> list[tuple[Path, int, str]]:
    folders = dict.fromkeys(Path(path).resolve() for path in paths if Path(path).is_dir())
    files = [
        file for each in folders for file in sorted(each.glob("*.parquet"), key=lambda f: natural(f.name))
    ]
    named = ((file, TABLE_NAME.fullmatch(file.name)) for file in files if file.is_file())
    return [(file, int(name[1]), name[2]) for file, name in named if name]


def _open(file: Path) -> tuple[Any, dict[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with file.open("rb") as stream:
        parquet = pq.ParquetFile(stream, page_checksum_verification=True)
        layout = parquet.metadata
        about = json.loads((layout.metadata or {}).get(METADATA_KEY, "{}"))
        if not isinstance(about, dict) or about.get("format") != FORMAT:
            raise ValueError(f"its format is not {FORMAT}")
        # Sized while it is read: Arrow aborts the process if asked about a column whose footer is damaged.
        batches, size = [], 0
        for batch in parquet.iter_batches(_BATCH_ROWS, use_threads=False):
            batches.append(batch)
            if (size := size + batch.nbytes) > _MOST_BYTES:
                raise ValueError("it is too large")
        table = pa.Table.from_batches(batches, parquet.schema_arrow)
    if len(table) != layout.num_rows:
        raise ValueError("rows are missing")
    if "time_ns" in table.column_names:
        table = table.take(np.argsort(_whole(table, "time_ns", _LATEST_NS), kind="stable"))
    return table, about


def _samples(table: Any, about: dict[str, Any]) -> Samples:
    gpus = tuple(_record(GpuFacts, each, ("key", "name")) for each in about.get("gpus") or ())
    metrics = {name: _reals(table, name) for name in METRICS}
    return Samples(gpus, _whole(table, "time_ns", _LATEST_NS), _whole(table, "device"), metrics)


def _tenants(table: Any, about: dict[str, Any]) -> Tenants:
    if not isinstance(pid := about.get("pid"), int):
        raise ValueError("it does not name the recording process")
    return Tenants(
        pid,
        _whole(table, "time_ns", _LATEST_NS),
        _whole(table, "device"),
        _whole(table, "pid", 2**32),
        _whole(table, "mps") > 0,
        _reals(table, "memory_bytes"),
        _reals(table, "utilisation"),
    )


def _routes(table: Any, about: dict[str, Any]) -> Routes:
    import pyarrow as pa
    import pyarrow.compute as pc

    lists = _column(table, "tokens")
    experts = _whole(pa.table({"tokens": pc.list_value_length(lists)}), "tokens", MOST_EXPERTS + 1)
    if not experts.min() or 4 * len(table) * experts.max() > _MOST_BYTES:
        raise ValueError("tokens has a value out of range")
    tokens = np.zeros((len(table), experts.max()), np.int32)
    counts = _whole(pa.table({"tokens": pc.list_flatten(lists)}), "tokens")
    tokens[np.arange(experts.max()) < experts[:, None]] = counts
    placement = about.get("placement") or {}
    if not isinstance(placement, dict) or not all(map(_is_ranks, placement.values())):
        raise ValueError("its placement is not a list of ranks for each layer")
    by_layer = {int(layer): ranks for layer, ranks in placement.items()}
    time, layer = _whole(table, "time_ns", _LATEST_NS), _whole(table, "layer", MOST_LAYERS)
    return Routes(time, layer, experts, tokens, by_layer)


def _machine_costs(table: Any, about: dict[str, Any]) -> MachineCosts:
    machine_costs: MachineCosts = _record(MachineCosts, table.slice(0, 1).to_pylist()[0], ("gpu",))
    # No launch or gap takes a second, and the replay must not overflow.
    if any(value and value > 1e9 for name, value in vars(machine_costs).items() if name.endswith("_ns")):
        raise ValueError("a time is out of range")
    return machine_costs


def _is_ranks(ranks: object) -> bool:
    return isinstance(ranks, list) and all(isinstance(r, int) and 0 <= r < _MOST_INDEX for r in ranks)


def _record(kind: Any, values: object, texts: tuple[str, ...]) -> Any:
    """Keys that a later version may add are passed over."""
    if not isinstance(values, dict):
        raise ValueError("its description is damaged")
    given = {each.name: values[each.name] for each in fields(kind) if values.get(each.name) is not None}
    for name, value in given.items():
        sound = isinstance(value, int | float) and 0 <= value < _LATEST_NS and math.isfinite(value)
        if not (isinstance(value, str) if name in texts else sound):
            raise ValueError(f"{name} has a value out of range")
    if missing := [each.name for each in fields(kind) if each.default is not None and each.name not in given]:
        raise ValueError(f"it has no {missing[0]}")
    return kind(**given)


def _column(table: Any, name: str) -> Any:
    if table.column_names.count(name) != 1:
        raise ValueError(f"it has no column {name}")
    return table.column(name)


def _whole(table: Any, name: str, limit: int = _MOST_INDEX) -> Ints:
    column = _column(table, name).cast("int64")
    values: Ints = column.to_numpy()
    if column.null_count or ((values < 0) | (values >= limit)).any():
        raise ValueError(f"{name} has a value that is missing or out of range")
    return values


def _reals(table: Any, name: str) -> Floats:
    if name not in table.column_names:
        return np.full(len(table), np.nan)
    values = _column(table, name).cast("float64", safe=False).to_numpy()
    return np.where((values >= 0) & (values < _LATEST_NS), values, np.nan)


_READERS: dict[str, Callable[[Any, dict[str, Any]], object]] = {
    "nvml": _samples,
    "processes": _tenants,
    "routing": _routes,
    "calibration": _machine_costs,
}
