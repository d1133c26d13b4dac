"""The step and the layer that a viewport is on, for the boxes above the timeline."""

from typing import Any

import numpy as np

from gpuscope.dashboards.timeline.inspection import Inspector
from gpuscope.dashboards.timeline.visible import Viewport
from gpuscope.trace import MISSING, Ints

# A view is on a step or a layer while it is at most so many times as long.
_STEPS_IN_VIEW, _LAYERS_IN_VIEW = 2, 3


def whereabouts(inspector: Inspector, viewport: Viewport, rank: int, op: int | None) -> dict[str, Any]:
    """Those of the selected op while it is in view, and otherwise those in the middle."""
    ops, steps = inspector.timeline.ops, inspector.timeline.steps
    width, middle = viewport.end - viewport.start, (viewport.start + viewport.end) // 2
    rows, layers = np.flatnonzero(steps.rank == rank), inspector.lanes.layers(rank).slices
    if op is not None and not (ops.finish[op] >= viewport.start and ops.begin[op] <= viewport.end):
        op = None
    if op is not None and ops.step[op] in rows:
        step, middle = int(ops.step[op]), int(ops.begin[op] + ops.finish[op]) // 2
    else:
        step = int(rows[_nearest(steps.start[rows], steps.end[rows], middle)]) if len(rows) else MISSING
    found = {"rank": rank, "steps": inspector.lanes.step_titles(rank), "layers": 0, "layer": "all"}
    first, last = inspector.extent(None)
    whole = viewport.start <= first and last <= viewport.end
    if step == MISSING or (whole and len(rows) > 1 and op is None):
        return found | {"step": "all"}
    start, end = int(steps.start[step]), int(steps.end[step])
    if width > _STEPS_IN_VIEW * (end - start) or end < viewport.start or start > viewport.end:
        seen = np.count_nonzero((steps.end[rows] > viewport.start) & (steps.start[rows] < viewport.end))
        if seen != 1:
            return found | {"step": "all" if whole else "several" if seen else "none"}
    layers = layers.take(viewport.rows(layers.start, layers.end))
    if len(layers) and (viewport.start > start or viewport.end < end) and (op is None or ops.layer[op] >= 0):
        row = _nearest(layers.start, layers.end, middle)
        if width <= _LAYERS_IN_VIEW * (layers.end - layers.start)[row] or len(layers) == 1:
            found["layer"] = str(layers.label[row] if op is None else ops.layer[op])
    return found | {"step": str(step), "layers": int(steps.layers[step])}


def _nearest(start: Ints, end: Ints, time: int) -> int:
    return int(np.argmin(np.maximum(start - time, time - end)))
