"""The Overview's tiles: the step, what a GPU does in it, and the first change."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from gpuscope.analysis.arrays import at, groups, marked
from gpuscope.analysis.devices import device_totals, working_devices
from gpuscope.analysis.outliers import usual_times
from gpuscope.analysis.timeline import Phase
from gpuscope.dashboards.blocks import Element
from gpuscope.dashboards.parts import tile, tiles
from gpuscope.dashboards.timeline.inspection import Inspector
from gpuscope.dashboards.views import gaps
from gpuscope.dashboards.views.context import Context
from gpuscope.render.advice import change_title
from gpuscope.units import count, duration, numbers, percent, step_name

_IN_STEP = 0.1  # a rank is in step with the lead if its steps are this close in length


@dataclass(frozen=True)
class Use:
    """Shares of a step, as means over the GPUs of `ranks`. NaN where the trace cannot tell."""

    ranks: list[int]
    busy: float
    communication: float
    exposed: float


def figures(context: Context, first: bool = False) -> Element:
    """Only the `first` phase on a page has the tiles about the whole run."""
    analysis, scope = context.analysis, context.scope
    row = next((row for row in analysis.phases.to_dict("records") if row["phase"] == scope.phase), None)
    if row:
        ns, name = row["step_ns"], step_name(row["phase"])
        doubt = f"{duration(row['unprofiled_low_ns'])} to {duration(row['unprofiled_high_ns'])}"
        recorded = tile(f"Median {name}", duration(ns), f"of {count(scope.steps, 'step')}, as recorded")
        unprofiled = tile("Without the profiler", duration(row["unprofiled_ns"]), f"estimated: {doubt}")
    else:
        ns = scope.part.critical_path.length_ns
        recorded = tile("Window", duration(ns), "first op to last, as recorded")
        unprofiled = tile("Without the profiler", duration(scope.part.unprofiled_path.length_ns), "estimated")
    whole_run = (gaps.idle(context), _first_change(context)) if first else None
    return tiles(recorded, unprofiled, _use(context, ns), whole_run)


def _use(context: Context, step_ns: int) -> Iterator[Element]:
    recording, use = context.analysis.recording, usual_use(context.inspector, context.scope.phase)
    every = len(use.ranks) == len(recording.ranks)
    where = " on a rank" * (len(use.ranks) > 1) if every else f" on {numbers(use.ranks, 'rank')}"
    if pd.notna(use.busy):
        yield tile(
            "CPU lanes busy" if recording.on_cpu else "GPU busy",
            percent(use.busy),
            f"{duration(use.busy * step_ns)} of {duration(step_ns)}{where}, as recorded",
        )
    if pd.notna(use.exposed) and len(context.scope.part.overlap):
        yield tile(
            "Exposed communication",
            duration(use.exposed * step_ns),
            f"of {duration(use.communication * step_ns)}{where}, as recorded, with waits for peers",
        )


def _first_change(context: Context) -> Element | None:
    best = next((each for each in context.analysis.recommendations if not each.lengthens_step), None)
    if best is None:
        return None
    over = " in all" * (len(context.scopes) > 1)
    return tile("First change", f"{best.speedup:.2f}x", f"predicted{over}: {change_title(best)}")


def usual_use(inspector: Inspector, phase: str | None) -> Use:
    """Without outliers, and only on ranks whose steps last as the lead's do. With no phase, in the window."""
    window, steps = inspector.window, inspector.timeline.steps
    if phase is None:
        devices, path = inspector.analysis.devices, inspector.path
        spans = dict.fromkeys(devices["rank"], int((path.end - path.start).sum()))
    else:
        rows = np.flatnonzero(marked(window.period[window.in_phase(Phase(phase))], len(steps)))
        # A rank's first step may hold a long wait for a peer that the lead's steps do not show.
        views = (replace(window, steps=rows[own]) for own in groups(steps.rank[rows]))
        rows = np.concatenate([rows[:0], *(view.steps[~usual_times(view)[1]] for view in views)])
        lengths = pd.Series((steps.end - steps.start)[rows]).groupby(steps.rank[rows])
        usual, lead = lengths.median(), window.by_phase[Phase(phase)].lead
        if lead in usual.index:
            usual = usual[(usual - usual[lead]).abs() <= _IN_STEP * usual[lead]]
        rows = rows[np.isin(steps.rank[rows], usual.index)]
        devices = device_totals(inspector.timeline, at(marked(rows, len(steps)), window.period, False))
        spans = lengths.sum().to_dict()
    whole = sum(spans[rank] * working_devices(own) for rank, own in devices.groupby("rank")["busy_ns"])
    totals = (
        devices[key].astype(float).sum(min_count=1) for key in ("busy_ns", "own_comm_ns", "own_exposed_ns")
    )
    return Use(devices["rank"].unique().tolist(), *(min(ns / max(whole, 1), 1) for ns in totals))
