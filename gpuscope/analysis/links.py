"""Joins ops to the calls that launched them and to the ops before them."""

from dataclasses import replace

import numpy as np

from gpuscope.analysis.arrays import (
    FOREVER,
    NEVER,
    at,
    groups,
    marked,
    max_by,
    min_by,
    named,
    previous_in_group,
    row_of,
)
from gpuscope.analysis.cpu import INLINE_CALL
from gpuscope.analysis.timeline import CallKind, DeviceOps, HostCalls
from gpuscope.trace import MISSING, Ints, OpKind, Trace

_WAITING_CALLS = {
    CallKind.STREAM_SYNC: r"StreamSynchronize",
    CallKind.EVENT_SYNC: r"EventSynchronize",
    CallKind.DEVICE_SYNC: r"(Device|Ctx|Thread)Synchronize",
    CallKind.ALLOCATE: r"(Malloc|MemAlloc|HostAlloc|MemCreate|MemMap|MemSetAccess)(?!.*Async)",
    CallKind.FREE: r"(Free|MemUnmap|MemRelease)(?!.*Async)",
}
# CUDA stages a pageable upload of up to this size without waiting for the stream.
_STAGED_BYTES = 64 * 1024
_LONGEST_ENQUEUE_NS = 30_000


def link(trace: Trace, rank: int) -> tuple[DeviceOps, HostCalls]:
    # Any call with the op's correlation id is its launch; a list of names would miss some.
    launch = row_of(trace.calls.correlation, trace.ops.correlation)
    kind = _call_kinds(trace, launch)
    kept = kind != MISSING
    launch = at(np.cumsum(kept) - 1, launch)
    rows = np.arange(len(launch))
    first_op = min_by(launch, rows, int(kept.sum()))
    calls = HostCalls.of(
        len(first_op),
        **trace.calls.take(kept).columns(),
        rank=rank,
        kind=kind[kept],
        first_op=np.where(first_op == FOREVER, MISSING, first_op),
    )
    ops = DeviceOps.of(
        len(launch), **trace.ops.columns(), rank=rank, launch=launch, order=_launch_order(launch)
    )
    return _chain_streams(ops), calls


def _call_kinds(trace: Trace, launch: Ints) -> Ints:
    ops, calls, strings = trace.ops, trace.calls, trace.strings
    kind = np.full(len(calls), MISSING)
    for value, pattern in _WAITING_CALLS.items():
        kind[named(strings, calls.name, pattern)] = value
    launches = marked(launch, len(calls))
    kind[launches] = CallKind.LAUNCH

    copy = ops.kind == OpKind.COPY
    copy_name = np.where(copy, ops.name, MISSING)
    download = named(strings, copy_name, r"-> Pageable")
    upload = named(strings, copy_name, r"Pageable ->") & (ops.bytes > _STAGED_BYTES)
    synchronous = at(named(strings, calls.name, r"Memcpy(?!.*Async)"), launch, False)
    # A call that returned before its copy began did not wait, whatever its name.
    waited = at(calls.end, launch) >= ops.start
    # HIP's names do not tell pageable memory from pinned.
    fetched = named(strings, copy_name, r"-> Host\)") & (at(calls.end, launch) >= ops.end)
    blocks = ((download | upload | synchronous) & waited) | fetched
    kind[launch[copy & blocks & (launch != MISSING)]] = CallKind.BLOCKING_COPY
    blocking = _held_up_copies(trace, launch)
    kind[blocking] = np.where(launches[blocking], CallKind.BLOCKING_COPY, CallKind.STREAM_SYNC)
    kind[launches & named(strings, calls.name, "GraphLaunch")] = CallKind.GRAPH_LAUNCH
    kind[launches & named(strings, calls.name, f"^{INLINE_CALL}$")] = CallKind.INLINE
    return kind


def _held_up_copies(trace: Trace, launch: Ints) -> Ints:
    """Copy calls that lasted until their stream or the device was done, whatever became of the copy itself.

    On ROCm it may run as a kernel, on a stream of its own, or leave no record.
    """
    ops, calls = trace.ops, trace.calls
    rows = np.flatnonzero(calls.end - calls.start > _LONGEST_ENQUEUE_NS)
    if not len(rows := rows[named(trace.strings, calls.name[rows], "Memcpy")]):
        return rows
    own = row_of(launch, rows)
    drained = at(np.maximum.accumulate(max_by(launch, ops.end, len(calls))), rows - 1, NEVER)
    freed = at(ops.end, at(previous_in_group(ops.device, ops.stream), own), NEVER)
    start, end = calls.start[rows] + _LONGEST_ENQUEUE_NS, calls.end[rows]
    outlasts = ((start < drained) & (drained <= end)) | ((start < freed) & (freed <= end))
    return rows[outlasts & (at(ops.start, own, NEVER) <= end)]


def _launch_order(launch: Ints) -> Ints:
    # An op with no launch record goes behind the one that started before it.
    known = np.maximum.accumulate(np.where(launch != MISSING, np.arange(len(launch)), MISSING))
    order = np.empty(len(launch), np.int64)
    order[np.argsort(at(launch, known), kind="stable")] = np.arange(len(launch))
    return order


def _chain_streams(ops: DeviceOps) -> DeviceOps:
    previous, begin, finish = np.full(len(ops), MISSING), ops.start.copy(), ops.end.copy()
    for rows in groups(ops.device, ops.stream):
        previous[rows[1:]] = rows[:-1]
        finish[rows] = np.maximum.accumulate(ops.end[rows])
        begin[rows[1:]] = np.maximum(ops.start[rows[1:]], finish[rows[:-1]])
    return replace(ops, previous=previous, begin=begin, finish=finish)
