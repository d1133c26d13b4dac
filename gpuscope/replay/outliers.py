"""The steps that took far longer than their like, each with its cause."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from gpuscope.analysis.arrays import at, sum_by
from gpuscope.analysis.cpu import INLINE_CALL
from gpuscope.analysis.frames import frame
from gpuscope.analysis.intervals import Intervals
from gpuscope.analysis.outliers import usual_times
from gpuscope.analysis.timeline import PHASES
from gpuscope.analysis.window import Window
from gpuscope.replay.blame import host_pieces, host_time_by_name
from gpuscope.replay.edges import CAUSES, Cause, Link
from gpuscope.replay.graph import Graph
from gpuscope.replay.path import Path, critical_path
from gpuscope.replay.predict import RECURRING
from gpuscope.trace import MISSING, Finding
from gpuscope.units import count, duration, step_name

# Finding a name takes a pass over the host's events, so only the slowest get one.
_MOST_NAMED = 10


def outlier_frame(graph: Graph, windows: list[Window]) -> pd.DataFrame:
    """The slowest first. `step` is a row of the recording's steps."""
    records = [record for window in windows for record in _outliers(graph, window)]
    records.sort(key=lambda record: record["usual_ns"] - record["duration_ns"])
    return frame(records, "step rank phase duration_ns usual_ns cause name")


def outlier_findings(outliers: pd.DataFrame) -> Iterator[Finding]:
    for worst in outliers.head(1).to_dict("records"):
        where = f" ({worst['name']})" if pd.notna(worst["name"]) else ""
        recur = outliers["phase"].value_counts().max() >= RECURRING
        yield Finding(
            "outlier_steps",
            f"The verdict leaves out {count(len(outliers), 'step')} far slower than the rest. The worst, a "
            f"{step_name(worst['phase'])}, took {duration(worst['duration_ns'])} and not "
            f"{duration(worst['usual_ns'])}; the cause is {worst['cause']}{where}.",
            "They are under outliers in --json."
            + (
                " They recur, so they count in the gains."
                if recur
                else " Record more steps to see if they recur."
            ),
        )


def _outliers(graph: Graph, window: Window) -> Iterator[dict[str, Any]]:
    usual, slow = usual_times(window)
    if not slow.any():
        return
    steps, ns = window.timeline.steps.take(window.steps), window.step_ns
    spans = Intervals(steps.start, steps.end)
    path = critical_path(graph, graph.recorded, window, spans)
    step = spans.holding(path.start)
    cell = np.where(step == MISSING, MISSING, step * len(CAUSES) + path.cause)
    spent = sum_by(cell, path.end - path.start, len(ns) * len(CAUSES)).reshape(len(ns), -1)
    phase = window.phase[window.steps]
    typical = {each: np.median(spent[(phase == each) & ~slow], axis=0) for each in np.unique(phase[slow])}
    for place, row in enumerate(sorted(np.flatnonzero(slow), key=lambda row: usual[row] - ns[row])):
        cause = CAUSES[np.argmax(spent[row] - typical[phase[row]])]
        named = place < _MOST_NAMED
        yield {
            "step": int(window.steps[row]),
            "rank": window.lead,
            "phase": str(PHASES[phase[row]]),
            "duration_ns": int(ns[row]),
            "usual_ns": round(usual[row]),
            "cause": str(cause),
            "name": _name(window, path.take((step == row) & (path.cause == cause.code))) if named else None,
        }


def _name(window: Window, pieces: Path) -> str | None:
    """What ran in the longest of the pieces."""
    timeline = window.timeline
    longest = pieces.take(np.argsort(pieces.start - pieces.end)[:1])
    if (longest.cause == Cause.HOST.code).any():
        for lane in (timeline.frames, timeline.operators):
            spent = host_time_by_name(timeline, lane, host_pieces(timeline, longest))
            if len(spent) and 2 * spent["ns"][0] > (longest.end - longest.start)[0]:
                return str(spent["name"][0])
        call = timeline.text(int(at(timeline.calls.name, longest.call)[0]))
        if call == INLINE_CALL:
            return f"before {timeline.kernel(timeline.calls.first_op[longest.call[0]]).short}"
        return call and (call if longest.link[0] == Link.CALL else f"before {call}")
    return next((timeline.kernel(op).short for op in longest.op if op != MISSING), None)
