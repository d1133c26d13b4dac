"""The dependency graph of all ranks, and its replay."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpuscope.analysis.arrays import NEVER, median
from gpuscope.analysis.matching import Matching
from gpuscope.analysis.timeline import Timeline
from gpuscope.jit import loop
from gpuscope.replay.dependencies import Dependencies
from gpuscope.replay.device_edges import Typical
from gpuscope.replay.edges import Edges, Link, Nodes
from gpuscope.replay.profiler import price_unseen_peers
from gpuscope.replay.ranks import join_ranks
from gpuscope.replay.releases import add_releases
from gpuscope.replay.silences import Silences
from gpuscope.trace import Floats, Ints


@dataclass(frozen=True, eq=False)
class Schedule:
    """A time for every node, and the edge that set it."""

    times: Ints
    decided_by: Ints
    lags: Ints
    nodes: Nodes

    @property
    def begin(self) -> Ints:
        return self.times[: self.nodes.ops]

    @property
    def finish(self) -> Ints:
        return self.times[self.nodes.ops : 2 * self.nodes.ops]


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: Nodes
    edges: Edges  # the regular ones first: run, stream and launch by op, then call and host by call
    typical: Typical
    order: Ints  # edges, each after all those into its source
    floor: Ints  # a node that no edge explains keeps its recorded time

    def replay(self, lags: Ints) -> Schedule:
        times, decided_by = _forward(self.order, *self._ends, lags, self.floor)
        return Schedule(times, decided_by, lags, self.nodes)

    @cached_property
    def recorded(self) -> Schedule:
        return self.replay(self.edges.lag)

    def slack(self, schedule: Schedule) -> Ints:
        """How much later each op could finish without delaying the last one."""
        deadline = np.full(len(self.floor), -NEVER)
        finishes = slice(self.nodes.ops, 2 * self.nodes.ops)
        deadline[finishes] = schedule.finish.max()
        source, target = self._ends
        # The same pass, backwards in time over the reversed edges.
        negated, _ = _forward(
            self.order[::-1].copy(), target[::-1].copy(), source[::-1].copy(), schedule.lags, -deadline
        )
        return -negated[finishes] - schedule.finish

    def edges_of(self, *links: Link) -> Ints:
        """Rows of the edges of irregular kinds."""
        if links not in self._by_links:
            first = self.nodes.regular_edges
            self._by_links[links] = first + np.flatnonzero(np.isin(self.edges.link[first:], links))
        return self._by_links[links]

    def lags_without(self, profiler: float) -> Floats:
        """A copy of the lags, less so many times the profiler's cost."""
        lags = np.empty(len(self.edges))
        _take_out(self.edges.lag, self.edges.profiler, float(profiler), lags)
        return lags

    @cached_property
    def _by_links(self) -> dict[tuple[Link, ...], Ints]:
        return {}

    @cached_property
    def _ends(self) -> tuple[Ints, Ints]:
        return self.edges.source[self.order], self.edges.target[self.order]


@loop
def _take_out(lag: Ints, profiler: Ints, times: float, left: Floats) -> None:
    for edge in range(len(lag)):
        cost = min(profiler[edge], lag[edge])
        left[edge] = max(lag[edge] - times * cost, (lag[edge] - cost) / 2) if cost > 0 else lag[edge]


def assemble(parts: Sequence[Dependencies], timeline: Timeline, matching: Matching) -> Graph:
    nodes = Nodes(len(timeline.ops), len(timeline.calls))
    times, edges = join_ranks(parts, timeline, matching, nodes)
    calls_before = np.cumsum([0, *(part.nodes.calls for part in parts[:-1])])
    silences = Silences.concat(
        [replace(p.silences, call=p.silences.call + n) for p, n in zip(parts, calls_before, strict=True)]
    )
    times, edges = add_releases(times, edges, silences, timeline, matching)
    price_unseen_peers(edges, timeline, matching)
    order, floor = _sort(edges.source, edges.target, edges.lag, times)
    typical = Typical(
        median(np.array([part.typical.gap_ns for part in parts])),
        median(np.array([part.typical.latency_ns for part in parts])),
    )
    return Graph(nodes, edges, typical, order, floor)


def _sort(source: Ints, target: Ints, lag: Ints, times: Ints) -> tuple[Ints, Ints]:
    """Orders the edges depth first. One that would close a cycle, as zero-length ops allow, is dropped."""
    order, floor = np.empty(len(source), np.int32), times.copy()
    work = np.empty((3, len(times)), np.int32), np.empty(len(source), np.int32), np.zeros(len(times), np.int8)
    return order[: _visit(source, target, lag, times, order, floor, *work)], floor


@loop
def _visit(
    source: Ints,
    target: Ints,
    lag: Ints,
    times: Ints,
    order: Ints,
    floor: Ints,
    by_node: Ints,
    following: Ints,
    state: Ints,
) -> int:
    first, unvisited, stack = by_node[0], by_node[1], by_node[2]
    for node in range(len(times)):
        first[node] = unvisited[node] = -1
    for edge in range(len(source) - 1, -1, -1):
        if source[edge] >= 0:
            following[edge], first[target[edge]] = first[target[edge]], edge
            unvisited[target[edge]] = edge
    count = 0
    for root in range(len(times)):
        depth = 0 if state[root] else 1
        stack[0] = root
        while depth:
            node = stack[depth - 1]
            state[node], edge = 1, unvisited[node]
            if edge >= 0:
                unvisited[node] = following[edge]
                if state[source[edge]] == 0:
                    stack[depth] = source[edge]
                    depth += 1
                continue
            edge = first[node]
            while edge >= 0:
                reach = times[source[edge]] + lag[edge]
                if state[source[edge]] == 2 and reach <= times[node]:
                    order[count] = edge
                    count += 1
                    if reach == times[node]:
                        floor[node] = NEVER
                edge = following[edge]
            state[node] = 2
            depth -= 1
    return count


def _forward(order: Ints, source: Ints, target: Ints, lags: Ints, floor: Ints) -> tuple[Ints, Ints]:
    """Each node comes as soon as its edges allow. A negative lag switches an edge off."""
    times, decided_by = floor.copy(), np.full(len(floor), -1, np.int32)
    _relax(order, source, target, lags, times, decided_by)
    return times, decided_by


@loop
def _relax(order: Ints, source: Ints, target: Ints, lags: Ints, times: Ints, decided_by: Ints) -> None:
    for place in range(len(order)):
        lag = lags[order[place]]
        if lag >= 0 and times[source[place]] + lag > times[target[place]]:
            times[target[place]] = times[source[place]] + lag
            decided_by[target[place]] = order[place]
