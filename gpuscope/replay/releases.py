"""Waits that leave no record: a thread is silent until another thread, or another rank, lets it go on.

Taken for the host's own work, such a silence stays as long when the GPU gets faster, and a step that
the GPU paces looks host-bound.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from gpuscope.analysis.arrays import (
    FOREVER,
    NEVER,
    at,
    codes,
    groups,
    latest,
    named,
    next_where,
    previous_in_group,
    row_of,
    run_starts,
    sum_by,
)
from gpuscope.analysis.matching import Matching
from gpuscope.analysis.timeline import Timeline
from gpuscope.replay.edges import Cause, Edges, Link, Nodes
from gpuscope.replay.silences import Sign, Silences
from gpuscope.trace import MISSING, Int8, Int32, Int64, Ints, Mask, Table

_SHORTEST_WAIT_NS = 20_000
# A host that keeps in step with a device that starves for less of a step than this is held back by it.
_SELDOM = 0.01
# A thread that goes on within this share of its wait was let go by the event.
_PROMPT = 0.25
_FEWEST_TO_REGRESS = 5
_SOME_AWAITED = 0.2  # a step may make several downloads, and sync on the last alone


class _Kind(IntEnum):
    SYNC = 0  # another thread's wait for the device ended
    ARRIVAL = 1  # a peer's host reached a CPU collective
    DOWNLOAD = 2  # a result reached the host, and whoever read it left no record


@dataclass(frozen=True, eq=False)
class _Events(Table):
    """What can let a thread go on."""

    time: Int64
    node: Int64  # at or before `time`
    resumed: Int64  # when the thread that synced made its next call
    reads: Int8  # 1 if that thread launches nothing, and only hands results on
    kind: Int8
    rank: Int32
    op: Int64
    call: Int64


def add_releases(
    times: Ints, edges: Edges, silences: Silences, timeline: Timeline, matching: Matching
) -> tuple[Ints, Edges]:
    """Splits the host's time before a call into its work before the wait, the wait, and its work after."""
    nodes = Nodes(len(timeline.ops), len(timeline.calls))
    host = 3 * nodes.ops + nodes.calls + silences.call
    resumed = times[nodes.call_start(silences.call)]
    # A call that polled for an op already has a wait before it.
    plain = at(times, edges.source[host], NEVER) + edges.lag[host] == resumed
    silences, host, resumed = silences.take(plain), host[plain], resumed[plain]
    if not len(silences):
        return times, edges
    opens = np.maximum(resumed - silences.opens_ns, times[edges.source[host]])
    closes = np.maximum(resumed - silences.closes_ns, opens)
    rank = timeline.calls.rank[silences.call]
    # Each silence gets two nodes: where the thread stops, and where it is let go.
    stops, goes = (len(times) + 2 * np.arange(len(silences)) + place for place in (0, 1))

    meets = np.flatnonzero(silences.sign == Sign.COLLECTIVE)
    arrivals = _Events.of(
        len(meets), time=opens[meets], node=stops[meets], kind=_Kind.ARRIVAL, rank=rank[meets]
    )
    events = _Events.concat([_syncs(times, edges, timeline), arrivals])
    found = _latest(events, rank, opens, closes, matching.clusters)
    downloads = _downloads(timeline, edges, nodes)
    seen = _latest(downloads, rank, opens, closes, {each: each for each in matching.clusters})
    found = np.where(found != MISSING, found, np.where(seen != MISSING, len(events) + seen, MISSING))
    events = _Events.concat([events, downloads])

    other_stage = _lookup(matching.lockstep, at(events.rank, found, rank)) != _lookup(matching.lockstep, rank)
    released = at(events.time, found, opens)
    # A peer's host that goes on together with this one has met it, however long both took to.
    peer_resumed = np.where(at(events.rank, found) == rank, MISSING, at(events.resumed, found))
    late = np.where(peer_resumed == MISSING, FOREVER, np.abs(resumed - peer_resumed))
    waited, guessed = _waited(
        timeline, silences, at(events.kind, found), other_stage, released - opens, closes - released, late
    )
    # What a reader does with a result is no work of the thread that it then lets go.
    handed_on = np.where(at(events.reads, found) == 1, at(events.resumed, found), MISSING)
    released = np.where((released < handed_on) & (handed_on <= closes), handed_on, released)
    released = np.where(waited, released, opens)
    split, rows = np.flatnonzero(waited | (silences.sign == Sign.COLLECTIVE)), np.flatnonzero(waited)
    host, call, by = host[split], silences.call[split], events.take(found[rows])

    times = np.concatenate((times, np.stack((opens, released), axis=1).ravel()))
    first = run_starts(call)
    source = np.where(first, edges.source[host], np.roll(goes[split], 1))
    spent = np.where(first, 0, np.roll(silences.profiler_to_close[split], 1))
    before = replace(
        edges.take(host),
        source=source.astype(np.int32),
        target=stops[split].astype(np.int32),
        lag=opens[split] - times[source],
        link=np.full(len(split), Link.BEFORE_WAIT, np.int8),
        profiler=silences.profiler_to_open[split] - spent,
    )
    unsure = [guessed[split] & ~other_stage[split], silences.sign[split] == Sign.NONE]
    waits = Edges.of(
        len(split),
        source=stops[split],
        target=goes[split],
        lag=0,
        link=np.select(unsure, [Link.LIKELY_WAIT, Link.SILENCE], Link.PROGRAM),
        cause=Cause.HOST.code,
        call=call,
    )
    releases = Edges.of(
        len(rows),
        source=by.node,
        target=goes[rows],
        lag=released[rows] - times[by.node],
        link=np.where(other_stage[rows], Link.TOKENS, Link.RELEASE),
        cause=Cause.HOST.code,
        op=by.op,
        call=by.call,
    )
    last = np.roll(first, -1)
    host, split = host[last], split[last]
    edges.source[host], edges.lag[host] = goes[split], (resumed - released)[split]
    edges.profiler[host] = silences.profiler_after[split]
    return times, Edges.concat([edges, before, waits, releases])


def _syncs(times: Ints, edges: Edges, timeline: Timeline) -> _Events:
    """The calls that the device kept waiting."""
    calls, nodes = timeline.calls, Nodes(len(timeline.ops), len(timeline.calls))
    wakes = edges.take(edges.link == Link.WAKE)
    done = times[wakes.source]
    wakes = wakes.take(
        (done > times[nodes.call_start(wakes.call)]) & (done + wakes.lag == times[wakes.target])
    )
    following = row_of(previous_in_group(calls.rank, calls.thread), wakes.call)
    thread = codes(calls.rank, calls.thread)
    return _Events.of(
        len(wakes),
        resumed=at(times, nodes.call_start(following)),
        reads=np.bincount(thread, timeline.fan_out)[thread[wakes.call]] == 0,
        time=times[wakes.target],
        node=wakes.source,
        kind=_Kind.SYNC,
        rank=calls.rank[wakes.call],
        op=wakes.source - nodes.ops,
        call=wakes.call,
    )


def _downloads(timeline: Timeline, edges: Edges, nodes: Nodes) -> _Events:
    """Those of ranks that show no sync for their results. Elsewhere the waits are on record."""
    ops = timeline.ops
    rows = np.flatnonzero(named(timeline.strings, ops.name, "^Memcpy DtoH"))
    awaited = np.isin(nodes.finish(rows), edges.source[edges.link == Link.WAKE])
    rank = codes(ops.rank[rows])
    rows = rows[(np.bincount(rank, awaited) < _SOME_AWAITED * np.bincount(rank))[rank]]
    return _Events.of(
        len(rows),
        time=ops.finish[rows],
        node=nodes.finish(rows),
        kind=_Kind.DOWNLOAD,
        rank=ops.rank[rows],
        op=rows,
    )


def _latest(events: _Events, rank: Ints, opens: Ints, closes: Ints, clusters: Mapping[int, int]) -> Ints:
    """The last event in each silence, among the ranks whose clocks are known to agree with its own."""
    found, theirs, mine = np.full(len(rank), MISSING), _lookup(clusters, events.rank), _lookup(clusters, rank)
    for rows in groups(mine):
        near = np.flatnonzero(theirs == mine[rows[0]])
        found[rows] = at(near, latest(events.time[near], closes[rows]))
    return np.where(at(events.time, found, NEVER) >= opens + _SHORTEST_WAIT_NS, found, MISSING)


def _lookup(values: Mapping[int, int], rank: Ints) -> Ints:
    ranks = sorted(values)
    return np.array([values[each] for each in ranks])[np.searchsorted(ranks, rank)]


def _waited(
    timeline: Timeline, silences: Silences, kind: Ints, other_stage: Mask, wait: Ints, lag: Ints, late: Ints
) -> tuple[Mask, Mask]:
    """Which silences an event ended, and for which that is a guess: it may fall into a stretch of work.

    `wait` and `lag` are the silence before and after the event. `late` is how far apart from the peer that
    synced this thread went on.
    """
    calls, ops, steps = timeline.calls, timeline.ops, timeline.steps
    call, hit, length = silences.call, kind != MISSING, silences.opens_ns - silences.closes_ns
    launched = at(calls.first_op, next_where(timeline.fan_out > 0)[call - 1])
    starved = sum_by(ops.step, ops.starved_ns + ops.in_call_ns, len(steps))
    fed = at(starved < _SELDOM * (steps.end - steps.start), at(ops.step, launched), False)
    waited: Mask = hit & (silences.sign != Sign.NONE)
    guessed = np.zeros(len(call), bool)
    place = (
        calls.rank[call],
        calls.thread[call],
        calls.name[call],
        calls.operator[call],
        silences.signs_before,
        at(ops.name, launched),
    )
    rows = np.flatnonzero(silences.sign == Sign.NONE)
    for group in groups(*(key[rows] for key in place)) if hit[rows].any() else ():
        alike = rows[group]
        mine = alike[hit[alike]]
        # A wait comes back with every step, so most silences of its place and length must hold an event.
        if not len(mine) or 2 * len(mine) < np.count_nonzero(2 * length[alike] >= np.median(length[mine])):
            continue
        if (follows := _follows(wait[mine], lag[mine])) is False:
            continue
        synced = kind[mine] == _Kind.SYNC
        prompt = np.median(np.minimum(lag, late)[mine]) <= _PROMPT * np.median(wait[mine])
        sure = (synced & bool(follows)) | (fed[mine] & (synced | bool(follows)))
        guessed[mine] = ~sure & (fed[mine] | (synced & (other_stage[mine] | prompt)))
        waited[mine] = sure | guessed[mine]
    return waited, guessed


def _follows(wait: Ints, lag: Ints) -> bool | None:
    """Whether the thread goes on later when the event comes later; None if the steps are too alike to tell.

    After a wait, the time from the event to the next call does not depend on when the event came. In a
    stretch of work it shrinks by as much as the event is late.
    """
    late = wait - wait.mean()
    if len(wait) < _FEWEST_TO_REGRESS or not late.any():
        return None
    slope = late @ lag / (late @ late)
    error = np.std(lag - slope * late, ddof=2) / np.sqrt(late @ late)
    return bool(slope > -0.5) if abs(slope + 0.5) > 3 * error else None
