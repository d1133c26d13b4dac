"""A step by the engine's stages: in the forward pass or between passes, hidden or on the critical path."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from gpuscope.analysis.arrays import groups
from gpuscope.analysis.frames import frame
from gpuscope.analysis.host import time_in
from gpuscope.analysis.intervals import Intervals
from gpuscope.analysis.stages import IN_PASS, NAMES, time_by_stage
from gpuscope.analysis.timeline import SYNCS, CallKind, Lane, Phase
from gpuscope.analysis.window import Window
from gpuscope.replay.blame import as_recorded, host_pieces
from gpuscope.replay.edges import Link
from gpuscope.replay.pace import StepPaths
from gpuscope.replay.path import Path, critical_path
from gpuscope.replay.predict import Predictor
from gpuscope.trace import Floats, Ints

_COLUMNS = "phase stage in_pass time_ns share critical_ns hidden_ns waiting_ns unprofiled_critical_ns"


def stage_frame(steady: StepPaths, lane: Lane) -> pd.DataFrame:
    """Shares of the lead's typical steps as recorded, so that the times add up to the phase's median step."""
    records: list[dict[str, Any]] = []
    graph, lead = steady.predictor.job.graph, steady.predictor.window
    for window in dict.fromkeys(lead.by_phase.values()):
        if window.whole or window.lead not in lane.rank:
            continue
        own = steady if window is lead else StepPaths(replace(steady.predictor, window=window))
        slow = own.predictor.outliers
        typical = {phase: rows[~slow[rows]] for phase, rows in window.representative.items()}
        stretches = _stretches(window, np.concatenate(list(typical.values())))
        path = critical_path(graph, graph.recorded, window, stretches)
        waits = _waits(own.predictor, window.lead)
        for phase, rows in typical.items():
            if lead.by_phase[phase] is window and (steps := _stretches(window, rows)).length:
                records += _records(own, phase, lane, steps, path.clipped(steps), waits)
    return frame(records, _COLUMNS)


def _stretches(window: Window, rows: Ints) -> Intervals:
    steps = window.timeline.steps.take(window.steps[rows])
    return Intervals.union(steps.start, steps.end)


def _waits(predictor: Predictor, rank: int) -> Lane:
    """When the rank's threads were blocked by the device: in a sync, or at a full launch queue."""
    graph, calls = predictor.job.graph, predictor.job.timeline.calls
    blocked = calls.of_kind(*SYNCS, CallKind.BLOCKING_COPY)
    blocked[graph.edges.call[graph.edges_of(Link.QUEUE)]] = True
    own = calls.take(blocked & (calls.rank == rank))
    return Lane.of(len(own), start=own.start, end=own.end, thread=own.thread, rank=rank)


def _unprofiled(steady: StepPaths, phase: Phase, lane: Lane) -> Floats:
    """The host's time on a step's path without the profiler. A piece keeps the stages that it had."""
    predictor, path = steady.predictor, steady.typical(phase)
    job, ns = predictor.job, np.zeros(len(NAMES))
    replayed, recorded = (host_pieces(job.timeline, each) for each in (path, as_recorded(job.graph, path)))
    length = replayed.end - replayed.start
    left = length / np.maximum(recorded.end - recorded.start, 1)
    for rows in groups(lane.name):
        ns[lane.name[rows[0]]] = (time_in(recorded, lane.take(rows)) * left).sum()
    ns[NAMES.index("other")] += max(length.sum() - ns.sum(), 0)
    return ns * predictor.baseline.step_ns[phase] / max(int((path.end - path.start).sum()), 1)


def _records(
    steady: StepPaths, phase: Phase, lane: Lane, steps: Intervals, path: Path, waits: Lane
) -> Iterator[dict[str, Any]]:
    window = steady.predictor.window
    timeline, thread = window.timeline, lane.thread[lane.rank == window.lead][0]
    on_host, waits = host_pieces(timeline, path), waits.take(waits.thread == thread)
    critical, blocked = (Intervals.union(each.start, each.end) for each in (on_host, waits))
    # Between two neighbouring edges, the thread is of one kind throughout.
    edges = np.unique(np.concatenate([np.append(e.start, e.end) for e in (steps, critical, blocked)]))
    pieces = Lane.of(len(edges) - 1, start=edges[:-1], end=edges[1:], thread=thread, rank=window.lead)
    in_step, exposed, waiting = (each.holding(pieces.start) >= 0 for each in (steps, critical, blocked))

    time = time_by_stage(lane, pieces.take(in_step))
    parts = {"critical_ns": time_by_stage(lane, on_host)}
    if not timeline.on_cpu:  # where one thread does everything, nothing is hidden
        parts["hidden_ns"] = time_by_stage(lane, pieces.take(in_step & ~exposed & ~waiting))
        parts["waiting_ns"] = time_by_stage(lane, pieces.take(in_step & ~exposed & waiting))
    scale = np.median(window.step_ns[window.representative[phase]]) / steps.length
    unprofiled = _unprofiled(steady, phase, lane)
    used = np.flatnonzero(time + parts["critical_ns"] + unprofiled)
    for row in sorted(used.tolist(), key=lambda row: (not IN_PASS[NAMES[row]], -time[row])):
        yield (
            {"phase": str(phase), "stage": NAMES[row], "in_pass": IN_PASS[NAMES[row]]}
            | {"time_ns": round(time[row] * scale), "share": time[row] / steps.length}
            | {"hidden_ns": None, "waiting_ns": None}
            | {key: round(ns[row] * scale) for key, ns in parts.items()}
            | {"unprofiled_critical_ns": round(unprofiled[row])}
        )
