"""What sets the pace: the critical path of typical steps without the profiler, checked against the GPU."""

from dataclasses import dataclass, replace

import numpy as np

from gpuscope.analysis.arrays import groups
from gpuscope.analysis.intervals import Intervals
from gpuscope.analysis.timeline import Phase
from gpuscope.replay.blame import PathSummary, summarise_path
from gpuscope.replay.path import Path, critical_path
from gpuscope.replay.predict import Predictor
from gpuscope.rules import Role
from gpuscope.trace import MISSING, Ints

# A device that works for this share of the time is not held up by its host.
BUSY = 0.9


@dataclass(frozen=True, eq=False)
class Pace:
    path: PathSummary  # a total over `steps`
    steps: int
    # The least busy GPU's share of that time, where the path blames the host all the same.
    contradicted: float | None


def typical_steps(predictor: Predictor, phase: Phase | None = None) -> Ints:
    """Positions among the lead's steps, of one phase or of all."""
    paced = predictor.window.paced
    rows = np.sort(
        np.concatenate([predictor.window.steps[:0], *(paced.values() if phase is None else [paced[phase]])])
    )
    return rows[~predictor.outliers[rows]]


def step_paths(predictor: Predictor) -> Path:
    """Each step's own path, back from its end. One path through them all would blame the host for every
    step before its one stall, if it had been running ahead until then."""
    window, schedule = predictor.window, predictor.unedited
    steps = None if window.whole else window.step_times(schedule.begin, schedule.finish)
    return critical_path(predictor.model.graph, schedule, window, steps)


def stretches_of(predictor: Predictor, rows: Ints) -> Intervals:
    window, schedule = predictor.window, predictor.unedited
    if window.whole:
        return window.stretches(schedule.begin, schedule.finish)
    steps = window.step_times(schedule.begin, schedule.finish)
    return Intervals.union(steps.start[rows], steps.end[rows])


def find_pace(predictor: Predictor, path: Path, phase: Phase | None = None) -> Pace:
    """`path` is from `step_paths`."""
    rows, model = typical_steps(predictor, phase), predictor.model
    stretches = stretches_of(predictor, rows)
    summary = summarise_path(model.timeline, path, stretches, model.graph)
    if summary.bound in ("host", "launch") and not model.timeline.on_cpu:
        busy = _least_busy(predictor, stretches)
        if busy >= BUSY:
            return Pace(replace(summary, bound=None), len(rows), busy)
    return Pace(summary, len(rows), None)


def _least_busy(predictor: Predictor, stretches: Intervals) -> float:
    """A wait for peers is no work, and an unmatched transfer may be one. Copies run beside an idle GPU."""
    ops, matching, schedule = predictor.model.timeline.ops, predictor.model.matching, predictor.unedited
    team = [rank for rank in matching.teams if matching.teams[rank] == matching.teams[predictor.window.lead]]
    works = ~ops.plays(Role.COPY, Role.COMMUNICATION) | (matching.collective != MISSING)
    rows = np.flatnonzero(works & np.isin(ops.rank, team))
    finish = schedule.finish[rows]
    begin = finish - schedule.lags[rows]
    busy = (Intervals.union(begin[own], finish[own]).shared(stretches) for own in groups(ops.rank[rows]))
    return min(busy, default=0) / max(stretches.length, 1)
