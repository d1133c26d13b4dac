"""Replays a job with edits, and measures the result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuscope.analysis.arrays import at, median
from gpuscope.analysis.timeline import Phase
from gpuscope.analysis.window import Window
from gpuscope.replay.costs import Costs, Edit, Level
from gpuscope.replay.graph import Schedule
from gpuscope.replay.model import Model
from gpuscope.trace import MISSING, Ints

# How much of the recorded host time may remain without the profiler, and how much of that without stacks.
_HOST_WITHOUT_PROFILER, _HOST_WITHOUT_STACKS = 0.8, 0.625


@dataclass(frozen=True)
class Timing:
    window_ns: int
    paced_ns: int  # what speedups compare: the window, without a last step that lacks its pause
    step_ns: dict[Phase, int]  # medians


@dataclass(frozen=True)
class Gain:
    before: Timing
    after: Timing
    speedup: float
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Predictor:
    model: Model
    window: Window

    def replay(self, edits: Sequence[Edit], level: Level = Level.LIKELY, host: float = 1) -> Schedule:
        costs = Costs(self.model, level)
        if host != 1:
            costs.scale_host(slice(None), host)
        for edit in sorted(edits, key=lambda edit: edit.stage):
            edit.apply(costs)
        return self.model.graph.replay(costs.lags())

    def time(self, schedule: Schedule) -> Timing:
        window = self.window
        length = window.stretches(schedule.begin, schedule.finish).length
        steps = window.step_times(schedule.begin, schedule.finish)
        ns = steps.end - steps.start
        paced = length if window.whole else sum(int(ns[rows].mean() * weight) for rows, weight in self._paced)
        return Timing(length, paced, {phase: median(ns[rows]) for phase, rows in window.paced.items()})

    def gain(self, edits: Sequence[Edit], after: Timing) -> Gain:
        """Puts a range around the likely timing."""
        # A profiler slows the host, so the low end supposes a quicker one on both sides.
        ratios = (
            ratio(self.baseline, after),
            ratio(self._unprofiled, self.time(self.replay(edits, Level.LOW, self._host))),
            ratio(self.baseline, self.time(self.replay(edits, Level.LOW))),
            ratio(self.baseline, self.time(self.replay(edits, Level.HIGH))),
        )
        doubt = 1 + self._sampling_error * bool(edits)
        return Gain(self.baseline, after, ratios[0], min(ratios) / doubt, max(ratios) * doubt)

    @cached_property
    def _sampling_error(self) -> float:
        """Two standard errors of the main phase's step time, as a share: other steps would differ."""
        for phase, rows in self.window.phases.items():
            return 2 * (self.window.noise(phase) or 0) / math.sqrt(len(rows))
        return 0

    @cached_property
    def baseline(self) -> Timing:
        return self.time(self.model.graph.recorded)

    @cached_property
    def _host(self) -> float:
        stacks = any(process.stacks for process in self.model.timeline.processes.values())
        measured = None if self.model.timeline.on_cpu else self.model.side.calibration
        share = measured.host_without_profiler if measured else _HOST_WITHOUT_PROFILER
        return share * (_HOST_WITHOUT_STACKS if stacks else 1)

    @cached_property
    def _unprofiled(self) -> Timing:
        return self.time(self.replay((), host=self._host))

    @cached_property
    def _paced(self) -> list[tuple[Ints, int]]:
        """For each phase, the steps that show its pace, and how many steps they stand for."""
        followed = self.model.timeline.steps.next_op[self.window.steps] != MISSING
        cut_short = ~followed & at(followed, np.arange(len(followed)) - 1, False)
        phases = self.window.phases.values()
        return [(rows if cut_short[rows].all() else rows[~cut_short[rows]], len(rows)) for rows in phases]


def ratio(before: Timing, after: Timing) -> float:
    return max(before.paced_ns, 1) / max(after.paced_ns, 1)
