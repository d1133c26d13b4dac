"""The edges into each call: its thread's earlier work, other threads, and waits for the device."""

from dataclasses import dataclass

import numpy as np

from gpuscope.analysis.arrays import (
    NEVER,
    at,
    codes,
    groups,
    latest,
    marked,
    max_by,
    named,
    previous_in_group,
    row_of,
)
from gpuscope.analysis.idle import DEEP_QUEUE
from gpuscope.analysis.timeline import SYNCS, CallKind, Timeline
from gpuscope.replay import streams
from gpuscope.replay.edges import Cause, Edges, Link, Nodes
from gpuscope.rules import Trait
from gpuscope.trace import MISSING, Ints, Mask, SyncKind, Trace

# A host that is woken later than this after an op's end was waiting for something else.
_MOST_WAKE_NS = 500_000
_PROMPT_WAKE_NS = 50_000
# Threads whose calls overlap more often than this run side by side, and do not take turns.
_MOST_OVERLAP = 0.02
_LONGEST_RESULT_NS = 200_000
_OVERLAP_LOOP = r"\): event_loop_overlap"  # SGLang's frame


@dataclass(frozen=True, eq=False)
class HostTimes:
    start: Ints
    end: Ints
    cost: Ints  # a call's duration without its wait for the device


def host_edges(trace: Trace, timeline: Timeline) -> tuple[list[Edges], HostTimes]:
    ops, calls = timeline.ops, timeline.calls
    size, rows, nodes = len(calls), np.arange(len(calls)), Nodes(len(ops), len(calls))
    start, end = _ordered_times(timeline)
    previous = previous_in_group(calls.thread)

    op, call = _sync_targets(trace, timeline, end)
    full_op, full_call, usual = _full_queue(timeline, start, end)
    link = np.repeat([Link.WAKE, Link.QUEUE], [len(op), len(full_op)])
    op, call = np.concatenate((op, full_op)), np.concatenate((call, full_call))
    woken = max_by(call, ops.finish[op], size)
    cost = end - np.maximum(start, woken)
    tail = np.select(
        [
            calls.of_kind(CallKind.BLOCKING_COPY),
            calls.of_kind(*SYNCS) & (cost > _MOST_WAKE_NS),
            calls.first_op != MISSING,
        ],
        [Cause.MEMORY.code, Cause.UNEXPLAINED.code, Cause.LAUNCH.code],
        Cause.HOST.code,
    )
    wakes = Edges.of(
        len(op),
        source=nodes.finish(op),
        target=nodes.call_end(call),
        lag=cost[call],
        link=link,
        cause=tail[call],
        call=call,
    )
    cost[full_call] = np.minimum((end - start)[full_call], usual)
    in_call = Edges.of(
        size,
        source=nodes.call_start(rows),
        target=nodes.call_end(rows),
        lag=cost,
        link=Link.CALL,
        cause=tail,
        call=rows,
    )

    before = _hand_overs(calls.thread, timeline.fan_out > 0, start, end, previous)
    spin_op, spin_call = _spins(timeline, start, previous)
    resumed = np.maximum(at(end, before, start), max_by(spin_call, ops.finish[spin_op], size))
    handed = np.flatnonzero((before != previous) & (previous != MISSING))

    def into_start(source: Ints, target: Ints, lag: Ints | int, link: Link) -> Edges:
        target_node = nodes.call_start(target)
        return Edges.of(
            len(target),
            source=source,
            target=target_node,
            lag=lag,
            link=link,
            cause=Cause.HOST.code,
            call=target,
        )

    between = into_start(nodes.call_end(before), rows, start - resumed, Link.HOST)
    spins = into_start(nodes.finish(spin_op), spin_call, (start - resumed)[spin_call], Link.SPIN)
    in_order = into_start(nodes.call_end(previous[handed]), handed, 0, Link.PROGRAM)
    return [in_call, between, wakes, spins, in_order], HostTimes(start, end, cost)


def _ordered_times(timeline: Timeline) -> tuple[Ints, Ints]:
    """Call times, moved just enough that no op precedes its launch and a thread's calls do not nest."""
    calls = timeline.calls
    start = np.minimum(calls.start, at(timeline.ops.start, calls.first_op, calls.start))
    end = calls.end.copy()
    for rows in groups(calls.thread):
        start[rows] = np.minimum.accumulate(start[rows][::-1])[::-1]
        end[rows[:-1]] = np.minimum(end[rows[:-1]], start[rows[1:]])
    return start, end


def _hand_overs(thread: Ints, launches: Mask, start: Ints, end: Ints, previous: Ints) -> Ints:
    """The call that each one follows: its thread's last, unless threads take turns, as autograd's do."""
    switch = np.flatnonzero(thread[1:] != thread[:-1]) + 1
    # A thread that only waits for results has no turn of its own.
    launching = np.isin(thread, thread[launches]) if len(switch) else launches
    switch = switch[launching[switch] & launching[switch - 1]]
    pair = codes(
        np.minimum(thread[switch], thread[switch - 1]), np.maximum(thread[switch], thread[switch - 1])
    )
    overlaps = start[switch] < end[switch - 1]
    take_turns = (np.bincount(pair, overlaps) <= _MOST_OVERLAP * np.bincount(pair))[pair]
    switch = switch[take_turns & ~overlaps & (end[switch - 1] >= at(end, previous[switch], NEVER))]
    before = previous.copy()
    before[switch] = switch - 1
    return before


def _sync_targets(trace: Trace, timeline: Timeline, end: Ints) -> streams.Pairs:
    """The ops that calls waited for, or would have waited for had they not been done."""
    ops, calls, syncs = timeline.ops, timeline.calls, trace.syncs
    record = row_of(syncs.correlation, calls.correlation)
    launched = streams.launch_times(timeline)
    target = np.full(len(calls), MISSING)

    copies = calls.of_kind(CallKind.BLOCKING_COPY, CallKind.INLINE)
    own = calls.first_op[copies]
    # An upload returns once its data is staged, which needs only the stream's earlier work done.
    target[copies] = np.where(ops.finish[own] <= end[copies], own, ops.previous[own])

    on_stream = calls.of_kind(CallKind.STREAM_SYNC)
    stream = np.where(at(syncs.kind, record) == SyncKind.STREAM, at(syncs.stream, record), MISSING)
    last = at(ops.in_order, np.searchsorted(launched[ops.in_order], calls.start[on_stream], "right") - 1)
    exact = streams.last_on_stream(timeline, stream[on_stream], calls.start[on_stream])
    target[on_stream] = np.where(stream[on_stream] != MISSING, exact, last)

    on_event = calls.of_kind(CallKind.EVENT_SYNC)
    exact = at(streams.awaited_events(trace, timeline), record[on_event])
    if on_event.any():
        guess = _guess_events(trace, timeline, launched, np.flatnonzero(on_event), end)
        target[on_event] = np.where(exact != MISSING, exact, guess)

    # A long wait that the guess above does not explain ended with whichever op ended last.
    target[at(ops.finish, target, NEVER) > end] = MISSING
    unsure = np.flatnonzero(
        (on_stream | on_event | calls.of_kind(CallKind.ALLOCATE))
        & (end - np.maximum(at(ops.finish, target, NEVER), calls.start) > _PROMPT_WAKE_NS)
    )
    ender = latest(ops.finish, end[unsure])
    explains = (at(ops.finish, ender, NEVER) > calls.start[unsure]) & (
        at(launched, ender) <= calls.start[unsure]
    )
    # An allocation waits only sometimes; the sign is that it ends as the device drains.
    drained = (
        at(ops.order, ender) == np.searchsorted(launched[ops.in_order], calls.start[unsure], "right") - 1
    ) & (end[unsure] - at(ops.finish, ender) <= _PROMPT_WAKE_NS)
    explains &= drained | ~calls.of_kind(CallKind.ALLOCATE)[unsure]
    target[unsure[explains]] = ender[explains]

    everything = np.flatnonzero(calls.of_kind(CallKind.DEVICE_SYNC, CallKind.FREE))
    used = np.unique(ops.stream) if len(everything) else everything
    lasts = streams.last_on_stream(
        timeline, np.repeat(used, len(everything)), np.tile(calls.start[everything], len(used))
    )
    op, call = (
        np.concatenate((target, lasts)),
        np.concatenate((np.arange(len(calls)), np.tile(everything, len(used)))),
    )
    keep: Mask = (op != MISSING) & (at(ops.finish, op) <= end[call])
    return op[keep], call[keep]


def _guess_events(trace: Trace, timeline: Timeline, launched: Ints, syncs: Ints, end: Ints) -> Ints:
    """An event may stand behind a download, or an op launched just before it: the last that was done."""
    ops, calls = timeline.ops, timeline.calls
    recorded = trace.calls.start[named(trace.strings, trace.calls.name, "EventRecord")]
    last = at(ops.in_order, np.searchsorted(launched[ops.in_order], recorded, "right") - 1)
    # An offload of the KV cache is a download too, but takes far longer than fetching a result.
    copy, short = (
        named(timeline.strings, ops.name, "^Memcpy DtoH|rocclr_copyBuffer"),
        ops.duration <= _LONGEST_RESULT_NS,
    )
    behind = np.flatnonzero(np.where(copy, short, marked(last, len(ops))))
    guess = at(behind, latest(ops.finish[behind], end[syncs]))

    # Overlap scheduling waits for the result before the newest. With a slow host both are done by then.
    downloads = np.flatnonzero(copy & short)
    newest = at(downloads, latest(launched[downloads], calls.start[syncs]))
    overtakes = at(ops.finish, newest, NEVER) > end[syncs]
    thread = codes(calls.thread[syncs])
    overlaps = (np.bincount(thread, overtakes) > 0)[thread]
    overlaps |= named(trace.strings, np.arange(len(trace.strings)), _OVERLAP_LOOP).any()
    idle = end[syncs] - calls.start[syncs] <= _PROMPT_WAKE_NS
    before = at(calls.start[syncs], previous_in_group(thread), NEVER)
    older = at(downloads, latest(launched[downloads], before))
    return np.where(overlaps & idle & (newest != older), older, guess)


def _full_queue(timeline: Timeline, start: Ints, end: Ints) -> tuple[Ints, Ints, Ints]:
    """Launches that blocked until an op ended: those ops, the calls, and what the calls usually take."""
    ops, calls = timeline.ops, timeline.calls
    depth, usual = at(ops.depth, calls.first_op), np.zeros(len(calls), np.int64)
    deep = depth >= max(DEEP_QUEUE, 0.8 * depth.max(initial=0))
    for kind in (CallKind.LAUNCH, CallKind.GRAPH_LAUNCH):
        if (mine := calls.of_kind(kind)).any():
            shallow = (end - start)[mine & ~deep]
            usual[mine] = np.median(shallow) if len(shallow) else (end - start)[mine].min()
    slow = np.flatnonzero(deep & (usual > 0) & (end - start > 2 * usual))
    ender = latest(ops.finish, end[slow])
    waited = (at(ops.finish, ender, NEVER) > start[slow]) & (at(ops.launch, ender) < slow)
    return ender[waited], slow[waited], usual[slow[waited]]


def _spins(timeline: Timeline, start: Ints, previous: Ints) -> streams.Pairs:
    """Ops that the host polls for, and the next call of the thread that launched them."""
    ops = timeline.ops
    op = np.flatnonzero(ops.has(Trait.HOST_WAITS) & (ops.launch != MISSING))
    call = row_of(previous, ops.launch[op])
    waited = ops.finish[op] <= at(start, call, NEVER)
    return op[waited], call[waited]
