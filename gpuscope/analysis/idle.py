"""Splits a device's idle time by what the next op was waiting for."""

from dataclasses import replace

import numpy as np

from gpuscope.analysis.arrays import NEVER, at, groups, median
from gpuscope.analysis.timeline import CallKind, DeviceOps, HostCalls
from gpuscope.trace import MISSING, Ints, Mask

# The longest delays that launching is known to cause. Longer ones have no explanation.
MOST_LATENCY_NS = 500_000
MOST_GAP_NS = 50_000
_MISSING_WORK_NS = _FREAK_NS = 1_000_000
# CUDA's queue holds about 1,024 launches, and some ops take several places.
DEEP_QUEUE = 400


def submitted(ops: DeviceOps, calls: HostCalls) -> Ints:
    """When the device had each op: as its launch returned, or earlier if the launch's work began by then."""
    handed_over = np.minimum(calls.end, at(ops.start, calls.first_op, calls.end))
    # A blocking copy is queued at once; its call is long because it then waits.
    handed_over = np.where(calls.of_kind(CallKind.BLOCKING_COPY), calls.start, handed_over)
    times: Ints = np.minimum(at(handed_over, ops.launch, NEVER), ops.start)
    return times


def split_idle_time(ops: DeviceOps, calls: HostCalls) -> DeviceOps:
    idle_from, depth = ops.start.copy(), np.full(len(ops), MISSING, np.int32)
    called = at(calls.start, ops.launch, NEVER)
    for rows in groups(ops.device):
        idle_from[rows[1:]] = np.minimum(np.maximum.accumulate(ops.end[rows])[:-1], ops.start[rows[1:]])
        launched = np.searchsorted(np.sort(called[rows]), called[rows])
        depth[rows] = (launched - np.searchsorted(np.sort(ops.end[rows]), called[rows], "right")).clip(0)
    known = ops.launch != MISSING
    call_began = called.clip(idle_from, ops.start)
    handed_over = submitted(ops, calls).clip(call_began, ops.start)
    rest = ops.start - handed_over
    # ROCm feeds a graph to the device while the launch call runs, and the device can catch up.
    fed_late = (rest > MOST_GAP_NS) & (ops.start <= at(calls.end, ops.launch, NEVER))
    latency = ~fed_late & (handed_over > idle_from) & (rest <= MOST_LATENCY_NS)
    gap = ~fed_late & ~latency & (rest <= MOST_GAP_NS)
    return replace(
        ops,
        starved_ns=call_began - idle_from,
        in_call_ns=handed_over - call_began + rest * fed_late,
        latency_ns=rest * latency,
        gap_ns=rest * gap,
        unexplained_ns=rest * ~(fed_late | latency | gap),
        depth=np.where(known, depth, MISSING).astype(np.int32),
    )


def freak_launches(ops: DeviceOps, calls: HostCalls) -> Mask:
    """Launches far slower than the rest onto a shallow queue: a module loading, or the profiler's buffers.

    For the buffers, see https://github.com/pytorch/kineto/issues/1020
    """
    # A CPU loads no kernels. There a slow call into gloo has lost its core to the transfer.
    launches = calls.of_kind(CallKind.LAUNCH) & (not calls.of_kind(CallKind.INLINE).any())
    slow = calls.duration > max(_FREAK_NS, 100 * median(calls.duration[launches]))
    mask: Mask = launches & slow & (at(ops.depth, calls.first_op) < DEEP_QUEUE)
    return mask


def awaits_missing_work(ops: DeviceOps, calls: HostCalls) -> Mask:
    """Ops that open their stream long after their launch, with nothing in the file to wait for."""
    late = ops.start - at(calls.end, ops.launch, ops.start) > _MISSING_WORK_NS
    idle = (ops.unexplained_ns > _MISSING_WORK_NS) | (np.arange(len(ops)) == 0)
    queues = not calls.of_kind(CallKind.INLINE).any()  # a CPU's worker thread is merely slow to wake
    mask: Mask = (ops.previous == MISSING) & late & idle & queues
    return mask
