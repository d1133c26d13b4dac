"""The timed tables of an export, for all of its processes together."""

import functools
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from gpuscope.readers.cleaning.assemble import UNNAMED, Strings
from gpuscope.readers.cleaning.calls import call_name
from gpuscope.readers.cleaning.operators import looks_like_operator
from gpuscope.readers.cleaning.text import list_text, printable
from gpuscope.readers.nsight.database import ABSENT, Columns, Database
from gpuscope.trace import MISSING, Calls, Ints, OpKind, Ops, SpanKind, Spans, Table

T = TypeVar("T", bound=Table)

ACTIVITY = "CUPTI_ACTIVITY_KIND_"
# A global id packs the thread into its low 24 bits, the process into the next 24, then the machine.
ID_BITS = 24
ID_MASK = (1 << ID_BITS) - 1

_ON_DEVICE = ("start", "end", "deviceId", "streamId", "correlationId", "globalPid")
_DIRECTIONS = {1: "HtoD", 2: "DtoH", 3: "HtoA", 4: "AtoH", 5: "AtoA", 6: "AtoD", 7: "DtoA", 8: "DtoD"}
_DIRECTIONS |= {9: "HtoH", 10: "PtoP", 11: "HtoD", 12: "DtoH", 13: "DtoD"}  # from 11, of unified memory
_MEMORIES = dict(
    enumerate(["Pageable", "Pinned", "Device", "Array", "Managed", "Device Static", "Managed Static"])
)
_NVTX_RANGES = (59, 60, 70, 71)  # push/pop and start/end, from the API and from NVTXT files
# What torch's emit_nvtx appends to a name.
_TORCH_SUFFIX = re.compile(r", (?:(seq)|op_id|sizes) = (?=[-\d\[])")
_COUNTERS = {
    re.compile(r", seq = -?\d+"): ", seq = 0",
    re.compile(r", op_id = -?\d+"): ", op_id = 0",
    re.compile(r"\], input_op_ids = \[[-\d(), ]*\]$"): "]",
}
_SIZES = re.compile(r", sizes = (\[[][\d, ]*\])")


@dataclass(frozen=True)
class Owned(Generic[T]):
    table: T
    process: Ints  # of each row, or -1


class Events:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.strings = Strings()
        self.ops = _joined([self._kernels(), self._copies(), self._memsets(), self._graphs()])
        self.calls = _joined([self._calls(ACTIVITY + "RUNTIME"), self._calls(ACTIVITY + "DRIVER")])
        overhead = [self._overhead("PROFILER_OVERHEAD"), self._overhead(ACTIVITY + "OVERHEAD")]
        self.spans = _joined([self._ranges(), *overhead])

    def _kernels(self) -> Owned[Ops]:
        grid, block = ([f"{part}{axis}" for axis in "XYZ"] for part in ("grid", "block"))
        shared = ["staticSharedMemory", "dynamicSharedMemory"]
        extra = ["demangledName", "shortName", "registersPerThread", *grid, *block, *shared]
        rows = self._database.integers(ACTIVITY + "KERNEL", *_ON_DEVICE, *extra)
        static, dynamic = (narrow(rows[name], 1 << 30) for name in shared)
        return _ops(
            rows,
            OpKind.KERNEL,
            name=self._names(np.where(rows["demangledName"] >= 0, rows["demangledName"], rows["shortName"])),
            blocks=_product([rows[name] for name in grid], 1 << 62),
            threads=_product([rows[name] for name in block], 1 << 31),
            registers=narrow(rows["registersPerThread"]),
            shared_bytes=np.where((static >= 0) & (dynamic >= 0), static + dynamic, MISSING),
        )

    def _copies(self) -> Owned[Ops]:
        def name(direction: int, source: int, target: int) -> str:
            return f"Memcpy {_DIRECTIONS.get(direction, 'Unknown')} ({_memory(source)} -> {_memory(target)})"

        kinds = ("copyKind", "srcKind", "dstKind")
        rows = self._database.integers(ACTIVITY + "MEMCPY", *_ON_DEVICE, "bytes", *kinds)
        names = self._spelt(name, *(rows[kind] for kind in kinds))
        return _ops(rows, OpKind.COPY, name=names, bytes=np.maximum(rows["bytes"], MISSING))

    def _memsets(self) -> Owned[Ops]:
        rows = self._database.integers(ACTIVITY + "MEMSET", *_ON_DEVICE, "bytes", "memKind")
        names = self._spelt(lambda kind: f"Memset ({_memory(kind)})", rows["memKind"])
        return _ops(rows, OpKind.MEMSET, name=names, bytes=np.maximum(rows["bytes"], MISSING))

    def _graphs(self) -> Owned[Ops]:
        rows = self._database.integers(ACTIVITY + "GRAPH_TRACE", *_ON_DEVICE, "graphId")
        names = self._spelt(
            lambda graph: f"CUDA graph {graph}" if graph >= 0 else "CUDA graph", rows["graphId"]
        )
        return _ops(rows, OpKind.GRAPH, name=names)

    def _calls(self, table: str) -> Owned[Calls]:
        rows = self._database.integers(table, "start", "end", "globalTid", "correlationId", "nameId")
        name, correlation = self._names(rows["nameId"], call_name), np.maximum(rows["correlationId"], MISSING)
        return _on_host(Calls, rows, name=name, correlation=correlation)

    def _overhead(self, table: str) -> Owned[Spans]:
        rows = self._database.integers(table, "start", "end", "globalTid", "nameId")
        return _on_host(Spans, rows, name=self._names(rows["nameId"]), kind=np.array(SpanKind.OVERHEAD))

    def _ranges(self) -> Owned[Spans]:
        rows = self._database.integers("NVTX_EVENTS", "start", "end", "globalTid", "eventType", "textId")
        registered = self._database.strings(rows["textId"])

        @functools.lru_cache(1 << 16)  # other counters than those known make every text new
        def parse(text: str) -> tuple[int, int, int]:
            text = printable(text)
            suffix = _TORCH_SUFFIX.search(text)
            if suffix is None:
                return self.strings.add(text or UNNAMED), SpanKind.ANNOTATION, MISSING
            name, sizes = text[: suffix.start()], _SIZES.search(text, suffix.start())
            # emit_nvtx gives `record_function` ranges the suffix too, but no sequence number.
            kind = SpanKind.OP if suffix[1] or looks_like_operator(name) else SpanKind.ANNOTATION
            return self.strings.add(name or UNNAMED), kind, self.strings.add(sizes and list_text(sizes[1]))

        # Without their counters the texts repeat, and few need parsing.
        texts = self._database.texts("NVTX_EVENTS", "text")
        for counter, zero in _COUNTERS.items():
            texts = map(functools.partial(counter.sub, zero), texts)
        parsed = np.fromiter(itertools.chain.from_iterable(map(parse, texts)), np.int32).reshape(-1, 3)
        whole = min(len(parsed), len(rows["start"]))  # damage can stop the two reads at different rows
        parsed, rows = parsed[:whole], {name: column[:whole] for name, column in rows.items()}
        by_id = np.flatnonzero((parsed[:, 0] == parse("")[0]) & (rows["textId"] >= 0))
        ids, which = np.unique(rows["textId"][by_id], return_inverse=True)
        parsed[by_id] = np.reshape([parse(registered.get(each, "")) for each in ids.tolist()], (-1, 3))[which]
        ranges = _on_host(Spans, rows, name=parsed[:, 0], kind=parsed[:, 1], shapes=parsed[:, 2])
        is_range = np.isin(rows["eventType"], _NVTX_RANGES)
        return Owned(ranges.table.take(is_range), ranges.process[is_range])

    def _names(self, ids: Ints, clean: Callable[[str], str] = str) -> Ints:
        texts = self._database.strings(ids) if len(ids) else {}
        return self._spelt(lambda key: clean(texts.get(key) or UNNAMED), ids)

    def _spelt(self, spell: Callable[..., str], *columns: Ints) -> Ints:
        """Intern the text for each distinct combination of values."""
        which = np.zeros(len(columns[0]), np.int64)
        for column in columns:
            values, codes = np.unique(column, return_inverse=True)
            _, examples, which = np.unique(
                which * len(values) + codes, return_index=True, return_inverse=True
            )
        texts = [spell(*(int(column[row]) for column in columns)) for row in examples]
        return np.array([self.strings.add(text) for text in texts], np.int32)[which]


def narrow(column: Ints, below: int = 1 << 31) -> Ints:
    return np.where((column >= 0) & (column < below), column, MISSING)


def process_of(global_ids: Ints) -> Ints:
    return np.where(global_ids >= 0, global_ids >> ID_BITS, -1)


def duration(table: Ops | Calls | Spans) -> Ints:
    """Negative where an end is absent, or a time so large that the difference would wrap."""
    sound = (table.end != ABSENT) & (np.abs(table.start >> 1) < 1 << 61) & (np.abs(table.end >> 1) < 1 << 61)
    return np.where(sound, table.end - table.start, -1)


def _memory(kind: int) -> str:
    return _MEMORIES.get(kind, "Unknown")


def _product(sizes: list[Ints], below: int) -> Ints:
    known = np.all([size > 0 for size in sizes], axis=0) & (np.prod(sizes, axis=0, dtype=np.float64) < below)
    return np.where(known, np.prod(sizes, axis=0), MISSING)


def _ops(rows: Columns, kind: OpKind, **columns: Ints) -> Owned[Ops]:
    ops = Ops.of(
        len(rows["start"]),
        start=rows["start"].copy(),
        end=rows["end"].copy(),
        kind=kind,
        device=np.maximum(narrow(rows["deviceId"]), 0),
        stream=np.maximum(rows["streamId"], MISSING),
        correlation=np.maximum(rows["correlationId"], MISSING),
        **columns,
    )
    return Owned(ops, process_of(rows["globalPid"]))


def _on_host(table: type[T], rows: Columns, **columns: Ints) -> Owned[T]:
    ids = rows["globalTid"]
    thread = np.where(ids >= 0, ids & ID_MASK, MISSING)
    made = table.of(len(ids), start=rows["start"].copy(), end=rows["end"].copy(), thread=thread, **columns)
    return Owned(made, process_of(ids))


def _joined(parts: list[Owned[T]]) -> Owned[T]:
    table = type(parts[0].table).concat([part.table for part in parts])
    return Owned(table, np.concatenate([part.process for part in parts]))
