"""The lags of a graph, open to edits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from gpuscope.analysis.arrays import at
from gpuscope.analysis.efficiency.model import Part
from gpuscope.replay import assumptions
from gpuscope.replay.edges import Link
from gpuscope.replay.job import TracedJob
from gpuscope.trace import Floats, Ints, Mask

_OFF = -1


class Level(IntEnum):
    """How hopeful an edit's assumptions are."""

    LOW = 0
    LIKELY = 1
    HIGH = 2


class Costs:
    """`run`, `gap` and `launch` are by op; `call`, `host` and `waits` by call.

    `profiler` is how many times the profiler's estimated cost is taken out: 0 leaves the lags as recorded.
    """

    def __init__(self, job: TracedJob, level: Level = Level.LIKELY, profiler: float = 0) -> None:
        self.job, self.level = job, level
        graph = job.graph
        self._lags: Floats = graph.lags_without(profiler) if profiler else graph.edges.lag.astype(np.float64)
        as_work = {
            Link.SILENCE: assumptions.SILENCE_AS_WORK,
            Link.LIKELY_WAIT: assumptions.LIKELY_WAIT_AS_WORK,
        }
        for link, work in as_work.items() if level == Level.LOW else ():
            quiet, times = graph.edges_of(link), graph.recorded.times
            self._lags[quiet] = work * (times[graph.edges.target[quiet]] - times[graph.edges.source[quiet]])
        bounds = np.cumsum([graph.nodes.ops] * 3 + [graph.nodes.calls] * 2)
        self.run, self.gap, self.launch, self.call, self.host, _ = np.split(self._lags, bounds)
        self.waits = np.ones(graph.nodes.calls, bool)

    def pick(self, assumption: assumptions.Assumption) -> float:
        return assumption[self.level]

    def scale_work(self, ops: Ints, factor: Floats | float) -> None:
        """Scales the part of each op that is more than a kernel's fixed cost."""
        fixed = np.minimum(self.run[ops], self.job.timeline.least_kernel_ns)
        self.run[ops] = fixed + (self.run[ops] - fixed) * factor

    def retime(self, parts: Sequence[Part], ns: float) -> None:
        """These parts together now take so long in a step."""
        left = ns / max(sum(part.time_ns for part in parts), 1)
        for part in parts:
            self.run[part.ops] *= left

    def scale_host(self, calls: Ints | Mask | slice, factor: float) -> None:
        launch, chosen = self.job.timeline.ops.launch, np.zeros(len(self.call), bool)
        chosen[calls] = True
        # A launch edge runs through its call.
        ops = np.flatnonzero(at(chosen, launch, False) & (self.launch >= 0))
        self.launch[ops] += np.minimum(self.call[launch[ops]], self.launch[ops]) * (factor - 1)
        self.host[calls] *= factor
        self.call[calls] *= factor
        earlier = self.job.graph.edges_of(Link.BEFORE_WAIT)
        self._lags[earlier[chosen[self.job.graph.edges.call[earlier]]]] *= factor

    def absorb(self, ops: Ints, work_left: Floats | float) -> None:
        """Folds ops into a neighbouring kernel: only a share of their work remains."""
        fixed = self.job.timeline.least_kernel_ns
        self.run[ops] = np.maximum(self.run[ops] - fixed, 0) * work_left

    def unlaunch(self, ops: Ints) -> None:
        """These ops now follow the one before them at once, with no launch of their own."""
        timeline = self.job.timeline
        ops = ops[timeline.ops.previous[ops] >= 0]
        self.gap[ops], self.launch[ops] = 0, _OFF
        launch = timeline.ops.launch
        gone = np.bincount(launch[ops] + 1, minlength=len(self.call) + 1)[1:]
        calls = np.flatnonzero((gone == timeline.fan_out) & (gone > 0))
        if len(calls):
            usual = np.percentile(self.host[calls], self.pick(assumptions.DISPATCH_PERCENTILE))
            self.host[calls] = np.maximum(self.host[calls] - usual, 0)
            self.call[calls] = 0

    def lags(self) -> Ints:
        graph, edges = self.job.graph, self.job.graph.edges
        lags = np.rint(self._lags, out=np.empty(len(edges), np.int64), casting="unsafe")
        # Edges that run along an op stretch with it.
        along = graph.edges_of(Link.TRANSFER, Link.DRAIN)
        was, now = edges.lag[edges.op[along]], self.run[edges.op[along]]
        own = self._lags[along]
        lags[along] = np.rint(np.where(was > 0, own * now / np.maximum(was, 1), own))
        # What follows a wait is host time, and changes as that does.
        for link, costs in ((Link.SPIN, self.host), (Link.WAKE, self.call)):
            rows = graph.edges_of(link)
            lags[rows] = np.where(self._lags[rows] < 0, _OFF, np.rint(costs[edges.call[rows]]))
        wakes = graph.edges_of(Link.WAKE, Link.RELEASE)
        lags[wakes[~at(self.waits, edges.call[wakes], True)]] = _OFF
        return lags


@dataclass(frozen=True, eq=False)
class Edit:
    """A change to the job, as a change to its costs."""

    apply: Callable[[Costs], None]
    assumption: str
    # Edits run in this order: work is sized, then merged, then scheduled, then launched.
    stage: int = 0
