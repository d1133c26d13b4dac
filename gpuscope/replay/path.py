"""The critical path: the window, with one cause for each nanosecond."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gpuscope.analysis.arrays import at, latest, sum_by
from gpuscope.analysis.intervals import Intervals
from gpuscope.analysis.window import Window
from gpuscope.jit import loop
from gpuscope.replay.edges import CAUSES, Cause, Link
from gpuscope.replay.graph import Graph, Schedule
from gpuscope.trace import MISSING, Int8, Int32, Int64, Ints, Table


@dataclass(frozen=True, eq=False)
class Path(Table):
    """Pieces in order of time, none of them empty."""

    start: Int64
    end: Int64
    cause: Int8
    link: Int8
    op: Int64
    call: Int64
    rank: Int32
    edge: Int64

    @property
    def running(self) -> Ints:
        """The op whose own running each piece is, if any."""
        return np.where(np.isin(self.link, (Link.RUN, Link.TRANSFER, Link.DRAIN)), self.op, MISSING)

    def clipped(self, stretches: Intervals) -> Self:
        """The parts that lie in the stretches."""
        if (
            len(self)
            and len(stretches.start) == 1
            and stretches.start[0] <= self.start.min()
            and self.end.max() <= stretches.end[0]
        ):
            return self
        first = np.searchsorted(stretches.end, self.start, "right")
        counts = np.maximum(np.searchsorted(stretches.start, self.end) - first, 0)
        rows = np.repeat(np.arange(len(self)), counts)
        stretch = first[rows] + np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
        pieces = self.take(rows)
        start, end = (
            np.maximum(pieces.start, stretches.start[stretch]),
            np.minimum(pieces.end, stretches.end[stretch]),
        )
        return replace(pieces, start=start, end=end)

    def by_cause(self, ns: Ints) -> dict[str, int]:
        return dict(zip(map(str, CAUSES), sum_by(self.cause, ns, len(CAUSES)).tolist(), strict=True))


def critical_path(
    graph: Graph, schedule: Schedule, window: Window, stretches: Intervals | None = None
) -> Path:
    """Each stretch is followed back from its own end. By default they are the window's unbroken ones."""
    timeline, times = window.timeline, schedule.times
    stretches = stretches or window.stretches(schedule.begin, schedule.finish)
    # Each stretch ends with an op: on the lead, unless the window is everything.
    rows = np.flatnonzero(window.whole | (timeline.ops.rank == window.lead))
    ending = np.concatenate((rows, graph.nodes.finish(rows)))
    last = ending[
        np.argmax(times[ending], keepdims=True) if window.whole else latest(times[ending], stretches.end)
    ]
    pieces = np.empty((3, len(times) + 2 * len(last)), np.int64)
    first = _walk(last, stretches.start, times, schedule.decided_by, graph.edges.source, pieces)
    start, end, edge = pieces[:, first:]
    edges = graph.edges
    path = Path.of(
        len(edge),
        start=start,
        end=end,
        cause=at(edges.cause, edge, Cause.UNEXPLAINED.code),
        link=at(edges.link, edge),
        op=at(edges.op, edge),
        call=at(edges.call, edge),
        edge=edge,
    )
    return replace(path, rank=at(timeline.ops.rank, path.op, at(timeline.calls.rank, path.call)))


@loop
def _walk(last: Ints, opens: Ints, times: Ints, decided_by: Ints, source: Ints, pieces: Ints) -> int:
    """Follows each stretch back from its last node. What lies before a node with no cause is unexplained.

    Fills `pieces` from its end, and returns where they begin.
    """
    place: int = pieces.shape[1]
    for stretch in range(len(last) - 1, -1, -1):
        node, now = last[stretch], times[last[stretch]]
        while now > opens[stretch]:
            edge = decided_by[node]
            earlier = opens[stretch] if edge < 0 else max(times[source[edge]], opens[stretch])
            if earlier < now:
                place -= 1
                pieces[0, place], pieces[1, place], pieces[2, place] = earlier, now, edge
            if edge >= 0:
                node = source[edge]
            now = earlier
    return place
