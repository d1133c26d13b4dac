"""A clock's correction: an offset and a rate."""

from dataclasses import dataclass

import numpy as np

from gpuscope.analysis.arrays import median, spread
from gpuscope.trace import Ints

# Ends of one collective differ by this much even on one clock.
JITTER_NS = 3_000
# Quartz errs by up to 100 ppm, and NTP slews a clock by up to 500 ppm either way.
_MOST_RATE = 1.2e-3
_FEWEST_POINTS = 6


@dataclass(frozen=True)
class Clock:
    """Adds `offset` to the time `origin`, and `rate` more for each nanosecond after it."""

    offset: int = 0
    rate: float = 0
    origin: int = 0

    def __call__(self, times: Ints) -> Ints:
        """Never swaps two times."""
        if not self.rate:
            return times + self.offset
        gained: Ints = np.rint(self.rate * (times - self.origin)).astype(np.int64)
        return times + self.offset + gained

    @property
    def moves(self) -> bool:
        return bool(self.offset or self.rate)

    def shift_at(self, time: int) -> int:
        return self.offset + round(self.rate * (time - self.origin))

    def then(self, other: "Clock") -> "Clock":
        origin = self.origin if self.rate else other.origin - self.offset
        offset = self.offset + other.shift_at(origin + self.offset)
        return Clock(offset, self.rate + other.rate + self.rate * other.rate, origin)

    def inverse(self) -> "Clock":
        return Clock(-self.offset, -self.rate / (1 + self.rate), self.origin + self.offset)


def fit_clock(times: Ints, targets: Ints) -> Clock:
    """The correction that takes most times to their targets. It has a rate only where they clearly drift."""
    gaps = targets - times
    middle = int(np.sort(gaps)[len(gaps) // 2])
    half, gaps = len(times) // 2, gaps - middle
    apart = times[half : 2 * half] - times[:half]
    if len(times) < _FEWEST_POINTS or apart.min() <= 0:
        return Clock(middle)
    # Slopes between points half the recording apart, weighted by taking medians of both sides.
    rate = float(np.median(gaps[half : 2 * half] - gaps[:half]) / np.median(apart))
    origin = int(times[half])
    for _ in range(2):  # bursts of collectives make that rough, so refine it on the points near the line
        left = gaps - rate * (times - origin)
        near = np.abs(left - np.median(left)) <= 3 * spread(left) + 1
        along = times[near] - origin - (times[near] - origin).mean()
        rate += float(along @ left[near] / max(along @ along, 1))
    left = gaps - rate * (times - origin)
    drift = abs(rate) * float(np.ptp(times))
    if abs(rate) > _MOST_RATE or drift < max(JITTER_NS, 4 * spread(left)):
        return Clock(middle)
    return Clock(middle + median(left), rate, origin)
