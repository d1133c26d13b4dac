"""Every run of one Python frame, host op, annotation or API call, and what they cost."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuscope.analysis.arrays import FOREVER, NEVER, at, groups, max_by, sum_by
from gpuscope.analysis.host import enclosing, time_in
from gpuscope.analysis.intervals import Intervals
from gpuscope.analysis.timeline import Lane, Timeline
from gpuscope.trace import MISSING, Ints


@dataclass(frozen=True, eq=False)
class Usage:
    """Columns with a row for each stretch of time, on one rank."""

    count: Ints
    total_ns: Ints
    self_ns: Ints
    ops: Ints
    ops_ns: Ints


@dataclass(frozen=True, eq=False)
class Occurrences:
    timeline: Timeline
    name: int

    @cached_property
    def whole(self) -> Lane:
        """In order of time."""
        lane = self.timeline.spans.take(self.timeline.spans.name == self.name)
        if not len(lane):
            calls = self.timeline.calls.take(self.timeline.calls.name == self.name)
            lane = Lane(calls.start, calls.end, calls.name, calls.thread, calls.rank)
        return lane.take(np.argsort(lane.start, kind="stable"))

    @cached_property
    def own(self) -> Lane:
        """Where it is the innermost of its kind. That is never so for torch's own frames, marks and calls."""
        lanes = self.timeline.frames, self.timeline.operators
        return Lane.concat([lane.take(lane.name == self.name) for lane in lanes])

    @cached_property
    def is_frame(self) -> bool:
        return bool((self.timeline.frames.name == self.name).any())

    @cached_property
    def launcher(self) -> Ints:
        """For each op, the outermost occurrence in which its launch began."""
        return at(enclosing(self.whole, self.timeline.calls), self.timeline.ops.launch)

    def at_time(self, time: int, rank: int, thread: int | None) -> int | None:
        """The innermost that holds the time."""
        whole = self.whole
        holds = (whole.rank == rank) & (whole.start <= time) & (time < np.maximum(whole.end, whole.start + 1))
        rows = np.flatnonzero(holds if thread is None else holds & (whole.thread == thread))
        return int(rows[-1]) if len(rows) else None

    def self_ns(self, row: int) -> int:
        return int(time_in(self.whole.take(np.array([row])), self.own)[0])

    def covering(self, pieces: Lane) -> int:
        """How much of the pieces lies inside it."""
        return int(time_in(pieces, self.whole).sum())

    def usage(self, rank: int, stretches: Intervals) -> Usage:
        size, ops = len(stretches.start), self.timeline.ops
        begun = np.where(self.whole.rank == rank, stretches.holding(self.whole.start), MISSING)
        mine = np.flatnonzero(at(self.whole.rank, self.launcher) == rank)
        launched = stretches.holding(self.timeline.calls.start[ops.launch[mine]])
        return Usage(
            sum_by(begun, np.ones(len(begun), np.int64), size),
            _time_in_each(self.whole, rank, stretches),
            _time_in_each(self.own, rank, stretches),
            sum_by(launched, np.ones(len(mine), np.int64), size),
            sum_by(launched, (ops.finish - ops.begin)[mine], size),
        )


def host_steps(timeline: Timeline, rank: int) -> tuple[Ints, Intervals]:
    """A rank's rows of `steps`, and the host's time for each, which ends with the step's last launch.

    The host may be steps ahead of the device. What follows the last launch of all counts for the last step.
    """
    ops = timeline.ops
    step = np.where((ops.rank == rank) & (ops.launch != MISSING), ops.step, MISSING)
    last = max_by(step, at(timeline.calls.end, ops.launch), len(timeline.steps))
    rows = np.flatnonzero(last != NEVER)
    rows = rows[np.argsort(last[rows], kind="stable")]
    edges = last[rows[:-1]]
    return rows, Intervals(np.append(NEVER, edges)[: len(rows)], np.append(edges, FOREVER)[: len(rows)])


def _time_in_each(lane: Lane, rank: int, stretches: Intervals) -> Ints:
    """A function that calls itself counts once, and each thread by itself."""
    lane, ns = lane.take(lane.rank == rank), np.zeros(len(stretches.start), np.int64)
    for rows in groups(lane.thread):
        union = Intervals.union(lane.start[rows], lane.end[rows])
        edges = (times.clip(union.start[0], union.end[-1]) for times in (stretches.start, stretches.end))
        ns += union.overlap(*edges)
    return ns
