"""Steps that took far longer than their like. They set no verdict."""

import numpy as np

from gpuscope.analysis.arrays import groups, spread
from gpuscope.analysis.window import Window
from gpuscope.trace import MISSING, Floats, Ints, Mask

_FEWEST_ALIKE = 3
# Among steps of one size: this many deviations above the usual time, and at least this share.
_DEVIATIONS, _LEAST_EXCESS = 6, 0.25
# Among steps of different sizes, once the time has been allowed to grow with the tokens.
_TIMES_UNLIKE = 3


def usual_times(window: Window) -> tuple[Floats, Mask]:
    """For each of the lead's steps, the time of its like, and whether it is an outlier."""
    ns, tokens = window.step_ns.astype(float), window.timeline.steps.tokens[window.steps].clip(1)
    usual, limit = ns.copy(), ns.copy()
    for phase, rows in window.phases.items():
        representative = window.representative[phase]
        growth = np.maximum(tokens / _middle(tokens[representative]), 1)
        usual[rows] = _middle((ns / growth)[representative]) * growth[rows]
        limit[rows] = _TIMES_UNLIKE * usual[rows]
        for alike in (representative[group] for group in groups(tokens[representative])):
            if len(alike) >= _FEWEST_ALIKE:
                usual[alike] = middle = _middle(ns[alike])
                limit[alike] = middle + max(_DEVIATIONS * spread(ns[alike]), _LEAST_EXCESS * middle)
    # A step that nothing follows runs to its last op, which an overlapping loop's steps do not.
    last = window.timeline.steps.next_op[window.steps] == MISSING
    return usual, ns > np.where(last, _TIMES_UNLIKE * usual, limit)


def _middle(values: Floats | Ints) -> float:
    """The lower median, so that one slow step of two does not move it."""
    return float(np.sort(values)[(len(values) - 1) // 2])
