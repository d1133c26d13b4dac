"""Captures eager launches in CUDA graphs."""

from dataclasses import dataclass

import numpy as np

from gpuscope.analysis.arrays import at, marked, named, next_where, run_starts
from gpuscope.analysis.host import time_in
from gpuscope.analysis.idle import MOST_GAP_NS, freak_launches
from gpuscope.analysis.timeline import SYNCS, CallKind, Timeline
from gpuscope.replay.assumptions import GRAPH_GAP_LEFT, GRAPH_NODE_NS, Assumption
from gpuscope.replay.costs import Costs, Edit
from gpuscope.replay.edges import Link
from gpuscope.replay.edits.host import DATA_LOADING, gaps_before_calls
from gpuscope.replay.job import TracedJob
from gpuscope.replay.profiler import GRAPH_LAUNCH_NS
from gpuscope.side_format import MachineCosts
from gpuscope.trace import MISSING, Ints, Mask


@dataclass(frozen=True)
class _GraphCosts:
    """The defaults are for a machine that was not measured."""

    launch_ns: float = GRAPH_LAUNCH_NS
    node_ns: Assumption = GRAPH_NODE_NS
    gap_left: Assumption = GRAPH_GAP_LEFT


@dataclass(frozen=True, eq=False)
class Capture:
    graph: Ints  # for each call, the graph that would replace it
    blockers: Ints  # the calls inside the model that end a graph

    @property
    def calls(self) -> Mask:
        mask: Mask = self.graph != MISSING
        return mask


def plan_capture(job: TracedJob, removed: Mask | None = None) -> Capture:
    """`removed` are the waits that another change takes away."""
    timeline = job.timeline
    calls = timeline.calls
    inside = timeline.in_model if len(timeline.steps) else np.ones(len(calls), bool)
    blocks = _blocks_capture(timeline) & inside
    if removed is not None:
        blocks &= ~removed
    # A one-off cost stays on both sides, so that it does not pass for a gain.
    inside = inside & ~blocks & ~freak_launches(timeline.ops, calls) & (not timeline.on_cpu)
    # The host must itself run before these: it polled the device, or fetched data.
    resumes = marked(job.graph.edges.call[job.graph.edges_of(Link.SPIN)], len(calls))
    loading = timeline.ranges.take(named(timeline.strings, timeline.ranges.name, DATA_LOADING))
    if len(loading):
        resumes |= time_in(gaps_before_calls(job), loading) > 0
    graph = np.where(inside, np.cumsum(run_starts(inside, calls.step, calls.rank) | resumes) - 1, MISSING)
    # One call alone, which may be a graph already, has nothing to gain.
    launches = np.bincount(graph + 1, timeline.fan_out > 0)[graph + 1]
    return Capture(np.where(launches > 1, graph, MISSING), np.flatnonzero(blocks | (resumes & inside)))


def _blocks_capture(timeline: Timeline) -> Mask:
    calls = timeline.calls
    uploads = at(named(timeline.strings, timeline.ops.name, "Pageable"), calls.first_op, False)
    # A graph's memory comes from its own pool. An allocation between graphs was left out on purpose.
    graph_follows = at(calls.of_kind(CallKind.GRAPH_LAUNCH), next_where(timeline.fan_out > 0), False)
    allocates = calls.of_kind(CallKind.ALLOCATE, CallKind.FREE)
    mask: Mask = calls.of_kind(*SYNCS, CallKind.BLOCKING_COPY) | uploads | (allocates & graph_follows)
    return mask


def capture_graphs(job: TracedJob, capture: Capture) -> Edit:
    timeline, typical = job.timeline, job.graph.typical
    measured = None if timeline.on_cpu else job.side.machine_costs
    prices = _measured_costs(measured) if measured else _GraphCosts()
    calls = np.flatnonzero(capture.calls)
    opens = run_starts(capture.graph[calls])
    first, rest = calls[opens], calls[~opens]
    graph = at(capture.graph, timeline.ops.launch)
    ops = np.flatnonzero(graph != MISSING)
    nodes = np.bincount(graph[ops], minlength=len(timeline.calls))[capture.graph[first]]
    eager = ops[timeline.launched_by(CallKind.LAUNCH)[ops]]
    in_first = marked(first, len(timeline.calls))[timeline.ops.launch[ops]]

    def apply(costs: Costs) -> None:
        costs.host[rest] = costs.call[rest] = 0
        costs.waits[calls] = False
        costs.call[first] = prices.launch_ns + nodes * costs.pick(prices.node_ns)
        costs.launch[ops] = np.where(
            costs.launch[ops] < 0,
            costs.launch[ops],
            typical.latency_ns + in_first * costs.call[timeline.ops.launch[ops]],
        )
        known = eager[costs.gap[eager] <= MOST_GAP_NS]
        costs.gap[known] *= costs.pick(prices.gap_left)

    return Edit(
        apply,
        "Shapes are fixed, so the host's work between launches goes away. Kernels take as long as before, "
        "and a sync still ends a graph." + " Launch costs are gpuscope doctor's." * bool(measured),
        stage=3,
    )


def _measured_costs(measured: MachineCosts) -> _GraphCosts:
    node_ns, gap_left = measured.graph_node_ns, GRAPH_GAP_LEFT
    if measured.stream_gap_ns and measured.graph_gap_ns is not None:
        left = min(measured.graph_gap_ns / measured.stream_gap_ns, 1)
        gap_left = gap_left._replace(likely=left, high=min(left, gap_left.high))
    return _GraphCosts(
        measured.graph_launch_ns,
        Assumption(max(measured.profiled_graph_node_ns, node_ns), node_ns, node_ns),
        gap_left,
    )
