"""Joins the ranks' graphs into one, on one clock, with an edge wherever ranks wait for each other."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpuscope.analysis.arrays import at
from gpuscope.analysis.clock import Clock
from gpuscope.analysis.collectives import joined_at
from gpuscope.analysis.matching import Matching
from gpuscope.analysis.timeline import Timeline
from gpuscope.replay.dependencies import Dependencies
from gpuscope.replay.edges import Edges, Link, Nodes
from gpuscope.trace import MISSING, Ints


def join_ranks(
    parts: Sequence[Dependencies], timeline: Timeline, matching: Matching, nodes: Nodes
) -> tuple[Ints, Edges]:
    """Each node's recorded time, and all edges."""
    times, blocks = _join(parts, [matching.clocks[rank] for rank in timeline.processes], nodes)

    # A collective ends a transfer time after its last member arrives.
    ops, members = timeline.ops, np.flatnonzero(matching.collective != MISSING)
    joined = joined_at(timeline, matching)
    hub = len(times) + matching.collective[members]
    transfer = ops.finish[members] - joined[matching.collective[members]]
    early = transfer < 0  # a sender or a broadcast's root, done before its peers came
    waits = ~early & ~matching.buffered[members]
    cause = np.concatenate([block.cause for block in blocks[: len(parts)]])[members]  # of the run edges
    arrived = np.where(early, nodes.finish(members), members)
    arrivals = Edges.of(len(hub), source=arrived, target=hub, lag=0, link=Link.JOIN, cause=cause, op=members)
    transfers = Edges.of(
        len(hub),
        source=hub,
        target=nodes.finish(members),
        lag=transfer,
        link=Link.TRANSFER,
        cause=cause,
        op=members,
    )
    edges = Edges.concat([*blocks, arrivals, transfers.take(waits)])
    edges.lag[members[waits]] = transfer[waits]
    return np.concatenate((times, joined)), edges


def _join(parts: Sequence[Dependencies], clocks: Sequence[Clock], nodes: Nodes) -> tuple[Ints, list[Edges]]:
    """The edges are left in blocks, by kind and then by rank, so that they are copied only once."""
    if len(parts) == 1:
        return parts[0].times, [*parts[0].regular, parts[0].others]
    times = np.empty(sum(len(part.times) for part in parts), np.int64)
    blocks: list[list[Edges]] = [[] for _ in range(6)]
    ops = calls = extras = 0
    for part, clock in zip(parts, clocks, strict=True):
        op = np.arange(ops, ops + part.nodes.ops, dtype=np.int32)
        call = np.arange(calls, calls + part.nodes.calls, dtype=np.int32)
        extra = extras + np.arange(len(part.times) - part.nodes.extra)
        node = np.concatenate(
            (op, nodes.finish(op), nodes.call_start(call), nodes.call_end(call), nodes.extra + extra),
            dtype=np.int32,
        )
        times[node] = clock(part.times)
        for block, edges in zip(blocks, (*part.regular, part.others), strict=True):
            source, target = at(node, edges.source), node[edges.target]
            lag = _stretched(edges.lag, part.times[edges.target], clock) if clock.rate else edges.lag
            own = {"op": at(op, edges.op), "call": at(call, edges.call)}
            block.append(replace(edges, source=source, target=target, lag=lag, **own))
        ops, calls, extras = ops + len(op), calls + len(call), extras + len(extra)
    return times, [edges for block in blocks for edges in block]


def _stretched(lag: Ints, until: Ints, clock: Clock) -> Ints:
    """Measured back from the edge's target, so that rounding leaves equal lags equal and the replay exact."""
    return np.where(lag > 0, clock(until) - clock(until - lag), lag)
