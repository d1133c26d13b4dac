"""Puts all ranks on one clock."""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from gpuscope.analysis.matching import Matching
from gpuscope.analysis.timeline import Timeline
from gpuscope.trace import Table

T = TypeVar("T", bound=Table)

_TABLES = ("ops", "calls", "steps", "operators", "frames", "ranges")
_TIMES = ("start", "end", "begin", "finish")


def shift_clocks(timeline: Timeline, matching: Matching) -> Timeline:
    shifts = matching.shifts
    if not any(shifts.values()):
        return timeline
    ranks = np.array(sorted(shifts))
    amounts = np.array([shifts[rank] for rank in ranks], np.int64)

    def shifted(table: T) -> T:
        columns = table.columns()
        amount = amounts[np.searchsorted(ranks, columns["rank"])]
        return replace(table, **{key: columns[key] + amount for key in _TIMES if key in columns})

    return replace(timeline, **{n: shifted(getattr(timeline, n)) for n in _TABLES})
