"""Replays a job without the profiler and with edits, and measures the result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpuscope.analysis.arrays import at, median
from gpuscope.analysis.outliers import usual_times
from gpuscope.analysis.timeline import Phase
from gpuscope.analysis.window import Window
from gpuscope.replay.costs import Costs, Edit, Level
from gpuscope.replay.floor import Floor
from gpuscope.replay.graph import Schedule
from gpuscope.replay.job import TracedJob
from gpuscope.trace import MISSING, Ints, Mask

# The profiler's cost may be this many times its estimate, at the least and at the most.
_PROFILER_RANGE = (0.65, 1.35)
# Tracing may also cost the GPU up to this for each op. Nothing in a trace shows it.
_MOST_ON_DEVICE_NS = 500
# Two runs of one program differ by this much, however steady each is.
_LEAST_DOUBT = 0.02
# Slow steps that come this often are part of the workload, and count towards gains.
RECURRING = 3


@dataclass(frozen=True)
class Timing:
    window_ns: int
    steady_ns: int  # what speedups compare: the window, without one-off steps and those that lack their gap
    step_ns: dict[Phase, int]  # medians
    floor_ns: int  # the device work in `steady_ns` that must run in order


@dataclass(frozen=True)
class Gain:
    before: Timing
    after: Timing
    speedup: float
    low: float
    high: float


@dataclass(frozen=True)
class StepRange:
    likely_ns: int
    low_ns: int
    high_ns: int


@dataclass(frozen=True, eq=False)
class Predictor:
    """Everything starts from the job without the profiler. With `profiler` 0 it is taken as recorded."""

    job: TracedJob
    window: Window
    profiler: float = 1

    def replay(self, edits: Sequence[Edit], level: Level = Level.LIKELY, profiler: float = 1) -> Schedule:
        return self.job.graph.replay(self.costs(edits, level, profiler).lags())

    def time(self, schedule: Schedule) -> Timing:
        window = self.window
        length = window.stretches(schedule.begin, schedule.finish).length
        steps = window.step_times(schedule.begin, schedule.finish)
        ns, least = steps.end - steps.start, self._floor.step_ns(schedule.lags)
        medians = {phase: median(ns[rows]) for phase, rows in window.representative.items()}
        if window.whole:
            return Timing(length, length, medians, int(least.sum()))
        return Timing(length, self._total(ns), medians, self._total(least))

    def gain(self, edits: Sequence[Edit], after: Timing) -> Gain:
        """Puts a range around the likely timing."""
        likely = ratio(self.baseline, after)
        traced = self.profiler and (self.job.graph.edges.profiler > 0).any()
        pairs = [
            (each.baseline, each.time(each.replay(edits, level)))
            for each in ((self.slower_host, self.quicker_host) if traced else (self,))
            for level in (Level.LOW, Level.HIGH)
        ]
        ratios = [likely, *(ratio(*pair) for pair in pairs)]
        doubt = 1 + self._sampling_error(next(iter(self.window.phases), None)) * bool(edits)
        possible = max(before.steady_ns / max(timing.floor_ns, 1) for before, timing in pairs)
        high = max(likely, min(max(ratios) * doubt, possible))
        return Gain(self.baseline, after, likely, min(ratios) / doubt, high)

    def step_ranges(self, edits: Sequence[Edit], likely: Timing, profiled: Timing) -> dict[Phase, StepRange]:
        """Each phase's step without the profiler, after the edits. `profiled` is the same with it."""
        little, much = _PROFILER_RANGE
        hopeful = self.costs(edits, Level.HIGH, much)
        timeline = self.job.timeline
        if not (timeline.on_cpu or any(process.synthetic for process in timeline.processes.values())):
            hopeful.run[:] -= np.minimum(hopeful.run / 2, _MOST_ON_DEVICE_NS)
        ends = (self.job.graph.replay(hopeful.lags()), self.replay(edits, Level.LOW, little))
        low, high = (self.time(schedule).step_ns for schedule in ends)
        found = {}
        for phase, ns in likely.step_ns.items():
            doubt = 1 + max(self._sampling_error(phase), _LEAST_DOUBT)
            # A quicker host may meet a wait that held nothing up in the recording, and so left no sign.
            high[phase] = max(high[phase], round(ns + (1 - little) * (profiled.step_ns[phase] - ns)))
            found[phase] = StepRange(
                ns, round(min(low[phase], ns / doubt)), round(max(high[phase], ns * doubt))
            )
        return found

    def with_baseline_doubt(
        self, edits: Sequence[Edit], ranges: dict[Phase, StepRange]
    ) -> dict[Phase, StepRange]:
        """A rescaled step inherits the error of the recorded one, to which the edits add their own."""
        recorded = self.step_ranges((), self.baseline, self.recorded)
        cautious, found = self.time(self.replay(edits, Level.LOW)).step_ns, {}
        for phase, each in ranges.items():
            inherited = recorded[phase].high_ns - recorded[phase].likely_ns
            high_ns = each.likely_ns + math.hypot(cautious[phase] - each.likely_ns, inherited)
            found[phase] = replace(each, high_ns=max(each.high_ns, round(high_ns)))
        return found

    @cached_property
    def unedited(self) -> Schedule:
        return self.replay(())

    @cached_property
    def recorded(self) -> Timing:
        return self.time(self.job.graph.recorded)

    @cached_property
    def baseline(self) -> Timing:
        # A schedule is large, and of another host only the timing is wanted.
        return self.time(self.unedited if self.profiler == 1 else self.replay(()))

    @cached_property
    def slower_host(self) -> "Predictor":
        """The same, if the profiler cost as little as it may have."""
        return replace(self, profiler=self.profiler * _PROFILER_RANGE[0])

    @cached_property
    def quicker_host(self) -> "Predictor":
        return replace(self, profiler=self.profiler * _PROFILER_RANGE[1])

    @cached_property
    def profiler_matters(self) -> bool:
        """Whether taking the profiler out moves any step by more than runs differ anyway."""
        recorded, bare = self.recorded, self.baseline
        pairs = (
            (recorded.steady_ns, bare.steady_ns),
            *zip(recorded.step_ns.values(), bare.step_ns.values(), strict=True),
        )
        return any(with_it > (1 + _LEAST_DOUBT) * without for with_it, without in pairs)

    @cached_property
    def outliers(self) -> Mask:
        """Among the lead's steps."""
        return usual_times(self.window)[1]

    def costs(self, edits: Sequence[Edit], level: Level, profiler: float = 1) -> Costs:
        costs = Costs(self.job, level, profiler * self.profiler)
        for edit in sorted(edits, key=lambda edit: edit.stage):
            edit.apply(costs)
        return costs

    def _sampling_error(self, phase: Phase | None) -> float:
        """Two standard errors of a phase's step time, as a share: other steps would differ."""
        if phase is None:
            return 0
        return 2 * (self.window.noise(phase) or 0) / math.sqrt(len(self.window.phases[phase]))

    @cached_property
    def _floor(self) -> Floor:
        return Floor.of(self.window)

    def _total(self, ns: Ints) -> int:
        return sum(int(ns[rows].mean() * weight) for rows, weight in self._steady)

    @cached_property
    def _steady(self) -> list[tuple[Ints, int]]:
        """For each phase, the steps that show its pace, and how many steps they stand for."""
        followed = self.job.timeline.steps.next_op[self.window.steps] != MISSING
        cut_short = ~followed & at(followed, np.arange(len(followed)) - 1, False)
        found = []
        for rows in self.window.phases.values():
            slow = self.outliers[rows]
            kept = rows if slow.sum() >= RECURRING else rows[~slow]
            found.append((kept if cut_short[kept].all() else kept[~cut_short[kept]], len(rows)))
        return found


def ratio(before: Timing, after: Timing) -> float:
    return max(before.steady_ns, 1) / max(after.steady_ns, 1)
