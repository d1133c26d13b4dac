"""The edges into each op: its launch, its stream, other streams, and free SMs."""

from dataclasses import dataclass

import numpy as np

from gpuscope.analysis.arrays import NEVER, at, marked, max_by, median
from gpuscope.analysis.idle import MOST_GAP_NS, MOST_LATENCY_NS, awaits_missing_work, submitted
from gpuscope.analysis.timeline import CallKind, DeviceOps, Timeline
from gpuscope.replay import streams
from gpuscope.replay.edges import Cause, Edges, Link, Nodes, running_causes
from gpuscope.side_format import MachineCosts
from gpuscope.trace import Ints, Mask, Trace

# For traces with too few cases of their own, and no calibration; both are published figures for an H100.
USUAL_GAP_NS = 2_100
_USUAL_LATENCY_NS = 2_400
_FEWEST_CASES = 3
# How far dependent launch lets a kernel start before the one that it follows ends.
_EARLY_START_NS = 5_000


@dataclass(frozen=True)
class Typical:
    gap_ns: int
    latency_ns: int


def typical_delays(timeline: Timeline, measured: MachineCosts | None) -> Typical:
    ops = timeline.ops
    gap = ops.start - at(ops.finish, ops.previous, NEVER)
    queued = (submitted(ops, timeline.calls) < ops.start - gap) & (gap >= 0) & (gap <= MOST_GAP_NS)
    eager = queued & timeline.launched_by(CallKind.LAUNCH)
    gaps = gap[eager if eager.sum() >= _FEWEST_CASES else queued]
    latencies = ops.latency_ns[(ops.starved_ns > 0) & (ops.unexplained_ns == 0)]
    return Typical(
        median(gaps)
        if len(gaps) >= _FEWEST_CASES
        else round((measured and measured.stream_gap_ns) or USUAL_GAP_NS),
        median(latencies)
        if len(latencies) >= _FEWEST_CASES
        else round((measured and measured.latency_ns) or _USUAL_LATENCY_NS),
    )


def device_edges(
    trace: Trace, timeline: Timeline, call_start: Ints, call_cost: Ints, typical: Typical
) -> tuple[list[Edges], Ints]:
    """The edges, and the times of the extra nodes that they use."""
    ops, calls = timeline.ops, timeline.calls
    size, rows, nodes = len(ops), np.arange(len(ops)), Nodes(len(ops), len(calls))
    handed_over = submitted(ops, calls)
    freed = at(ops.finish, ops.previous, NEVER)
    awaited, waiter, link = _waits(trace, timeline)

    # What is late by every known measure waited for something that has no record.
    released = np.maximum(freed, max_by(waiter, ops.finish[awaited], size))
    ready = np.maximum(released, handed_over)
    expected = np.maximum(released + 2 * typical.gap_ns + 2_000, handed_over + 2 * typical.latency_ns + 5_000)
    anchored = awaits_missing_work(ops, calls)
    late = np.flatnonzero((ops.begin > expected) & ~anchored)
    ender = streams.just_finished(ops, late, ready)
    found = streams.can_delay(timeline, ender, late, ready)
    # An op cannot need the result of one that was launched after it.
    for_data = ops.order[ender[found]] < ops.order[late[found]]
    also = streams.repeated_waits(ops, ender[found][for_data], late[found][for_data])
    awaited, waiter = (
        np.concatenate((awaited, ender[found], also[0])),
        np.concatenate((waiter, late[found], also[1])),
    )
    link = np.concatenate(
        (link, np.where(for_data, Link.INFERRED, Link.ROOM), np.full(len(also[0]), Link.INFERRED))
    )
    blocker = streams.draining(ops, late[~found])
    holds = streams.can_delay(timeline, blocker, late[~found], ready)
    crowded, blocker = late[~found][holds], blocker[holds]

    released = np.maximum(freed, max_by(waiter, ops.finish[awaited], size))
    by_device = (released + typical.gap_ns >= handed_over + typical.latency_ns) | (
        ops.begin - released <= typical.gap_ns + 500
    )
    free = ~(anchored | marked(crowded, size))
    by_launch, by_device = free & ~by_device, free & by_device
    staged = timeline.launched_by(CallKind.BLOCKING_COPY)
    in_call = ops.begin <= at(calls.end, ops.launch, NEVER)

    def follows(source: Ints, target: Ints, links: Ints | Link) -> Edges:
        gap = ops.begin[target] - at(ops.finish, source, ops.begin[target])
        binds = by_device[target] & (at(ops.finish, source) == released[target])
        lag = np.where(binds, gap, np.minimum(gap, typical.gap_ns))
        cause = _delay_cause(lag <= MOST_GAP_NS, staged[target], in_call[target])
        cause = np.where(links == Link.ROOM, Cause.SM_WAIT.code, cause)
        return Edges.of(
            len(target),
            source=nodes.finish(source),
            target=target,
            lag=lag,
            link=links,
            cause=cause,
            op=target,
        )

    called = at(call_start, ops.launch, ops.begin)
    usual = np.minimum(np.maximum(handed_over - called, 0), at(call_cost, ops.launch, 0)) + typical.latency_ns
    lag = np.where(by_launch, ops.begin - called, np.minimum(ops.begin - called, usual))
    cause = _delay_cause(~by_launch | (ops.begin - handed_over <= MOST_LATENCY_NS), staged, in_call)
    launches = Edges.of(
        size,
        source=nodes.call_start(ops.launch),
        target=rows,
        lag=lag,
        link=Link.LAUNCH,
        cause=cause,
        op=rows,
    )
    runs = Edges.of(
        size,
        source=rows,
        target=nodes.finish(rows),
        lag=ops.finish - ops.begin,
        link=Link.RUN,
        cause=running_causes(ops),
        op=rows,
    )
    room, extra_times = _room_edges(ops, crowded, blocker, ready[crowded], nodes)
    return [
        runs,
        follows(ops.previous, rows, Link.STREAM),
        launches,
        follows(awaited, waiter, link),
        *room,
    ], extra_times


def _waits(trace: Trace, timeline: Timeline) -> tuple[Ints, Ints, Ints]:
    found = [
        streams.recorded_waits(trace, timeline),
        streams.announced_waits(trace, timeline),
        streams.graph_branches(timeline),
        streams.graph_ends(timeline),
        streams.step_order(timeline),
    ]
    awaited, waiter = (np.concatenate(side) for side in zip(*found, strict=True))
    return awaited, waiter, np.where(np.arange(len(waiter)) < len(found[0][0]), Link.EVENT, Link.INFERRED)


def _delay_cause(short: Mask, staged: Mask, in_call: Mask) -> Ints:
    return np.select(
        [short, staged, in_call],
        [Cause.LAUNCH.code, Cause.MEMORY.code, Cause.LAUNCH.code],
        Cause.UNEXPLAINED.code,
    )


def _room_edges(
    ops: DeviceOps, crowded: Ints, blocker: Ints, ready: Ints, nodes: Nodes
) -> tuple[list[Edges], Ints]:
    """Two edges along the blocker: its own time until the op was ready, then the op's wait for it."""
    ready = ready.clip(ops.begin[blocker], ops.begin[crowded])
    middle, own = nodes.extra + np.arange(len(crowded)), running_causes(ops)[blocker]
    # Within one graph, a start just before another's end is dependent launch across streams.
    follows = (ops.launch[blocker] == ops.launch[crowded]) & (
        ops.finish[blocker] - ops.begin[crowded] <= _EARLY_START_NS
    )
    legs = (
        (blocker, middle, ready - ops.begin[blocker], own),
        (middle, crowded, ops.begin[crowded] - ready, np.where(follows, own, Cause.SM_WAIT.code)),
    )
    return [
        Edges.of(
            len(crowded), source=source, target=target, lag=lag, link=Link.DRAIN, cause=cause, op=blocker
        )
        for source, target, lag, cause in legs
    ], ready
