"""Sets of nanoseconds, held as sorted disjoint intervals."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gpuscope.analysis.arrays import at
from gpuscope.trace import MISSING, Ints


@dataclass(frozen=True, eq=False)
class Intervals:
    start: Ints
    end: Ints

    @classmethod
    def union(cls, start: Ints, end: Ints) -> Self:
        if not len(start):
            return cls(start, end)
        order = np.argsort(start, kind="stable")
        start, reach = start[order], np.maximum.accumulate(end[order])
        breaks = start[1:] > reach[:-1]
        return cls(start[np.r_[True, breaks]], reach[np.r_[breaks, True]])

    @property
    def length(self) -> int:
        return int((self.end - self.start).sum())

    def holding(self, times: Ints) -> Ints:
        """The interval that holds each time."""
        rows = np.searchsorted(self.start, times, "right") - 1
        return np.where(times < at(self.end, rows, times), rows, MISSING)

    def overlap(self, start: Ints, end: Ints) -> Ints:
        """How much of each given interval lies in this set."""
        if not len(self.start):
            return np.zeros(len(start), np.int64)
        # `interp` searches on from its last hit, and is exact for sets that span under 100 days.
        origin, lengths = self.start[0], self.end - self.start
        corners = (np.column_stack((self.start, self.end)).ravel() - origin).astype(float)
        covered = np.repeat(np.append(0.0, np.cumsum(lengths)), 2)[1:-1]
        before, by_end = (np.interp(times - origin, corners, covered) for times in (start, end))
        return np.asarray(by_end - before, np.int64)

    def shared(self, other: Self) -> int:
        return int(self.overlap(other.start, other.end).sum())
