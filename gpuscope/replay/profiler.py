"""What the profiler cost the host: a price for each event, read from the trace, times the events recorded.

`python -m benchmarks.unprofiled` tests the prices of ops and frames.
docs/reference/replay.md says which are assumed.
"""

from dataclasses import dataclass

import numpy as np

from gpuscope.analysis.arrays import NEVER, among, at, groups, median, named, previous_in_group, sum_by
from gpuscope.analysis.idle import MOST_GAP_NS
from gpuscope.analysis.intervals import Intervals
from gpuscope.analysis.launches import PROFILER_WORK
from gpuscope.analysis.matching import Matching
from gpuscope.analysis.timeline import CallKind, Phase, Timeline
from gpuscope.replay.edges import Edges, Link
from gpuscope.rules import Role, Trait
from gpuscope.side_format import MachineCosts
from gpuscope.trace import MISSING, Floats, Ints, SpanKind, Trace

# Each does next to nothing but call `as_strided`, so its own time is what recording that call cost.
_VIEWS = "^aten::(select|slice|transpose|permute|unsqueeze|squeeze|expand)$"
_FEWEST_SAMPLES = 8
# The quickest tenth of frames begin one stamp after their caller, and a frame has two stamps.
_QUICKEST, _STAMPS_A_FRAME = 10, 2
_OPS_A_MARK = 3
# Writing records also pushes the program's own data out of the caches, which slows all of it.
_WITH_CACHE_MISSES = 1.1
# For a trace with too few views: about what a view takes in published serving traces, 0.7 to 4.3 us.
_USUAL_OP_NS = 1_700
# With no profiler, a graph of any size is launched in about this time.
GRAPH_LAUNCH_NS = 10_000
# A step is host-bound if its GPU starves for this share of it.
_HOST_BOUND = 0.05
# However densely events lie, the program did something between them.
_MOST_OF_A_GAP, _MOST_OF_A_CALL = 0.9, 0.5


@dataclass(frozen=True)
class Prices:
    op_ns: float
    frame_ns: float
    call_ns: float  # of an API call that launches work
    query_ns: float  # of any other


@dataclass(frozen=True, eq=False)
class Events:
    """When one thread's events of one price began or ended, in order."""

    price_ns: float
    stamps: Ints


@dataclass(frozen=True, eq=False)
class Overhead:
    """The profiler's time on each thread of a rank."""

    prices: Prices
    events: dict[int, list[Events]]
    own_work: Intervals  # what the profiler reports of itself, such as getting a buffer

    def between(self, thread: Ints, start: Ints, end: Ints) -> Ints:
        """Half of an event's price falls at its start and half at its end."""
        ns = np.zeros(len(thread))
        for rows in groups(thread):
            for each in self.events.get(int(thread[rows[0]]), ()):
                stamps = np.searchsorted(each.stamps, end[rows], "right")
                ns[rows] += (stamps - np.searchsorted(each.stamps, start[rows])).clip(0) * each.price_ns / 2
        return np.asarray(np.minimum(ns, _MOST_OF_A_GAP * (end - start).clip(0)), np.int64)


def find_overhead(trace: Trace, timeline: Timeline, measured: MachineCosts | None) -> Overhead:
    spans, calls, (viewer, views) = trace.spans, trace.calls, _view_times(trace)
    prices = _prices(trace, views, measured)
    events: dict[int, list[Events]] = {int(thread): [] for thread in np.unique(timeline.calls.thread)}
    # A thread that polls is waiting, so its polls are no sign of work.
    queries = ~among(calls.correlation, timeline.calls.correlation)
    queries &= ~named(trace.strings, calls.name, "(Event|Stream)Query")
    for thread, found in events.items():
        # Where each op records its stack, it costs more on a thread with a deep one.
        mine, op = spans.thread == thread, _op_price(views[viewer == thread], prices.op_ns)
        misses = 1 if trace.synthetic else _WITH_CACHE_MISSES
        by_kind = {SpanKind.OP: op, SpanKind.ANNOTATION: op * _OPS_A_MARK, SpanKind.PYTHON: prices.frame_ns}
        for kind, price in by_kind.items():
            rows = mine & (spans.kind == kind)
            found.append(
                Events(price * misses, np.sort(np.concatenate((spans.start[rows], spans.end[rows]))))
            )
        rows = queries & (calls.thread == thread)
        found.append(Events(prices.query_ns, np.sort(np.concatenate((calls.start[rows], calls.end[rows])))))
    own = spans.take(spans.kind == SpanKind.OVERHEAD)
    own = own.take(named(trace.strings, own.name, PROFILER_WORK))
    return Overhead(prices, events, Intervals.union(own.start, own.end))


def in_calls(overhead: Overhead, timeline: Timeline, cost: Ints, measured: MachineCosts | None) -> Ints:
    """The profiler's part of each call's `cost`, which is its time without waits."""
    calls, nodes = timeline.calls, timeline.fan_out
    launches = calls.of_kind(CallKind.LAUNCH, CallKind.GRAPH_LAUNCH, CallKind.BLOCKING_COPY)
    ns: Floats = np.minimum(overhead.prices.call_ns, _MOST_OF_A_CALL * cost) * launches
    # Where a replay is recorded as one op, its nodes were not instrumented.
    graphs = np.flatnonzero(calls.of_kind(CallKind.GRAPH_LAUNCH) & (nodes > 1))
    bare = measured.graph_launch_ns + nodes[graphs] * measured.graph_node_ns if measured else GRAPH_LAUNCH_NS
    ns[graphs] = np.maximum(ns[graphs], cost[graphs] - bare)
    ns += overhead.own_work.overlap(calls.start, calls.end) * launches
    return np.minimum(ns, cost).astype(np.int64)


def in_gaps(timeline: Timeline, gap: Ints, usual_gap_ns: int) -> Ints:
    """The profiler's part of the gap before each op: a graph that is fed node by node waits for its call."""
    ops, calls = timeline.ops, timeline.calls
    fed = timeline.launched_by(CallKind.GRAPH_LAUNCH) & (at(ops.launch, ops.previous) == ops.launch)
    fed &= ops.begin <= at(calls.end, ops.launch, NEVER) + MOST_GAP_NS
    return np.where(fed, (gap - usual_gap_ns).clip(0), 0)


def price_unseen_peers(edges: Edges, timeline: Timeline, matching: Matching) -> None:
    """Peers out of view were profiled too. Where hosts set the pace, a wait for one holds that cost.

    The quickest of a collective's repeats is taken to have waited for nobody. A peer's profiler is taken to
    cost what this one's does, and that comes out of the waits.
    """
    ops, steps = timeline.ops, timeline.steps
    if len(timeline.processes) >= timeline.world_size or timeline.on_cpu:
        return
    starved = sum_by(ops.step, ops.starved_ns + ops.in_call_ns, len(steps))
    host_bound = (starved > _HOST_BOUND * (steps.end - steps.start)) & ~steps.of_phase(Phase.UNKNOWN)
    unseen = ops.plays(Role.COMMUNICATION) & ~ops.has(Trait.ONE_SIDED) & (matching.collective == MISSING)
    rows = np.flatnonzero(unseen & at(host_bound, ops.step, False))
    # A graph's first collective brings the ranks together. The later ones wait for uneven work alone.
    rows = rows[previous_in_group(ops.launch[rows]) == MISSING]
    step, wait = ops.step[rows], edges.lag[rows].astype(float)
    for group in groups(ops.name[rows], ops.blocks[rows], steps.phase[step], steps.tokens[step]):
        wait[group] = (wait[group] - np.percentile(wait[group], _QUICKEST)).clip(0)
    host = edges.take(np.isin(edges.link, (Link.HOST, Link.CALL, Link.BEFORE_WAIT)))
    cost = sum_by(timeline.calls.step[host.call], host.profiler.clip(0), len(steps))
    share = np.minimum(cost / np.maximum(sum_by(step, wait, len(steps)), 1), 1)
    edges.profiler[rows] = share[step] * wait


def in_ops(overhead: Overhead, timeline: Timeline) -> Ints:
    """The profiler's part of each op that a CPU thread ran itself: that of the ops nested in it."""
    ops, ns = timeline.ops, np.zeros(len(timeline.ops), np.int64)
    rows = np.flatnonzero(timeline.launched_by(CallKind.INLINE))
    thread = timeline.calls.thread[ops.launch[rows]]
    ns[rows] = overhead.between(thread, ops.begin[rows] + 1, ops.finish[rows] - 1)
    return ns


def _prices(trace: Trace, views: Ints, measured: MachineCosts | None) -> Prices:
    # No profiler ran for a simulator's trace, so it has only the costs that it shows.
    op = _op_price(views, 0 if trace.synthetic else _USUAL_OP_NS)
    frames = trace.spans.start[trace.spans.kind == SpanKind.PYTHON]
    apart = np.diff(frames)[np.diff(frames) > 0]
    frame = _STAMPS_A_FRAME * np.percentile(apart, _QUICKEST) if len(apart) >= _FEWEST_SAMPLES else op
    # `doctor` times one op that makes one launch.
    call = max(measured.profiled_launch_ns - measured.launch_ns - op, 0) if measured else op
    asks = named(trace.strings, trace.calls.name, "IsCapturing|GetCaptureInfo|Get(Device|Attribute)")
    query = median((trace.calls.end - trace.calls.start)[asks])
    return Prices(op, min(frame, op), call, min(query, op))


def _view_times(trace: Trace) -> tuple[Ints, Ints]:
    """Each view's thread, and its own time."""
    spans = trace.spans
    rows = np.flatnonzero(spans.kind == SpanKind.OP)
    inner = np.flatnonzero(named(trace.strings, spans.name[rows], "^aten::as_strided$"))
    outer, inner = at(rows, inner - 1, 0), rows[inner]
    nested = (spans.thread[outer] == spans.thread[inner]) & (spans.end[outer] >= spans.end[inner])
    nested &= named(trace.strings, spans.name[outer], _VIEWS)
    outer, inner = outer[nested], inner[nested]
    return spans.thread[outer], spans.end[outer] - spans.start[outer] - (
        spans.end[inner] - spans.start[inner]
    )


def _op_price(views: Ints, otherwise: float) -> float:
    """Views in a tight loop are cheaper than the rest, so no median. A few include a descheduling."""
    if len(views) < _FEWEST_SAMPLES:
        return otherwise
    return float(np.minimum(views, np.percentile(views, 90)).mean())
