"""A file's traces as one Parquet table: a row for each trace, a list for each of its columns.

Arrays cross as raw buffers, because pyarrow's own conversions import pandas.
"""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuscope.trace import Calls, Device, Finding, Ints, Messages, Ops, Spans, Syncs, Table, Trace

_TABLES: dict[str, type[Table]] = {
    "ops": Ops,
    "calls": Calls,
    "spans": Spans,
    "syncs": Syncs,
    "messages": Messages,
}
_PLAIN = ("source", "strings", "rank", "world_size", "environment", "synthetic")


def encode(traces: list[Trace]) -> memoryview:
    columns = {
        f"{table}.{name}": _lists([getattr(getattr(trace, table), name) for trace in traces])
        for table, kind in _TABLES.items()
        for name in kind.schema()
    }
    about = [json.dumps(_about(trace)).encode() for trace in traces]
    buffers = [None, _offsets(about), pa.py_buffer(b"".join(about))]
    columns["about"] = pa.Array.from_buffers(pa.large_string(), len(about), buffers)
    table = pa.Table.from_arrays(list(columns.values()), list(columns))
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="lz4", use_dictionary=False, write_statistics=False)
    return memoryview(sink.getvalue())


def decode(data: memoryview) -> list[Trace]:
    file = pq.ParquetFile(pa.BufferReader(data))

    def column(name: str) -> Any:  # one at a time, so that only one is ever held twice
        return file.read([name], use_threads=False).column(0)

    abouts = [json.loads(text) for text in column("about").to_pylist()]
    tables: list[dict[str, Any]] = [{} for _ in abouts]
    for table, kind in _TABLES.items():
        lists = {name: _arrays(column(f"{table}.{name}"), dtype) for name, dtype in kind.schema().items()}
        for row, found in enumerate(tables):
            found[table] = kind(**{name: arrays[row] for name, arrays in lists.items()})
    return [_trace(about, found) for about, found in zip(abouts, tables, strict=True)]


def _about(trace: Trace) -> dict[str, Any]:
    return {name: getattr(trace, name) for name in _PLAIN} | {
        "devices": {index: vars(device) for index, device in trace.devices.items()},
        "findings": [vars(finding) for finding in trace.findings],
    }


def _trace(about: dict[str, Any], tables: dict[str, Any]) -> Trace:
    devices = {int(index): _device(**values) for index, values in about["devices"].items()}
    findings = tuple(Finding(**finding) for finding in about["findings"])
    return Trace(**{name: about[name] for name in _PLAIN}, **tables, devices=devices, findings=findings)


def _device(compute_capability: Any, **others: Any) -> Device:
    return Device(compute_capability=compute_capability and tuple(compute_capability), **others)


def _offsets(parts: list[Any]) -> Any:
    return pa.py_buffer(np.cumsum([0, *map(len, parts)], dtype=np.int64))


def _lists(arrays: list[Ints]) -> Any:
    values = np.concatenate(arrays)
    kind = pa.from_numpy_dtype(values.dtype)
    child = pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])
    listed = pa.large_list(pa.field("element", kind, nullable=False))
    return pa.Array.from_buffers(listed, len(arrays), [None, _offsets(arrays)], children=[child])


def _arrays(lists: Any, dtype: np.dtype[Any]) -> list[Ints]:
    def copy(values: Any) -> Ints:
        if not len(values):
            return np.empty(0, dtype)
        return np.frombuffer(values.buffers()[1], dtype, len(values), values.offset * dtype.itemsize).copy()

    return [copy(row.values) for row in lists]
