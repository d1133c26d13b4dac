"""Whether one recording's steps take longer than another's."""

import math
from dataclasses import dataclass

import numpy as np

from gpuscope.trace import Floats, Ints

FEWEST_STEPS = 3
# Errors of a median, relative to those of a mean; and a normal law's spreads, in standard deviations.
MEDIAN_ERROR, MAD = 1.253, 0.6745
_IQR = 1.349
# This far past the limit, a change is too large to pass for noise.
_GROSS = 1.1
_FEWEST_TO_CLIP = 5


@dataclass(frozen=True, eq=False)
class StepTimes:
    ns: Floats
    size: Ints  # what the time grows with, usually tokens


@dataclass(frozen=True)
class Growth:
    """Changes as shares of the time before. The noise is the baseline's alone, so that a regression
    cannot excuse itself by its own jitter. It is None where the baseline has too few steps."""

    median: float
    mean: float
    least: float  # over all quantiles
    left_out: float  # what the one slowest step would add to the mean
    median_noise: float | None
    mean_noise: float | None

    def exceeds(self, limit: float) -> bool:
        return (
            self.median > max(limit, self.median_noise or 0)
            or self.by_mean(limit)
            or 1 + self.least > (1 + limit) * _GROSS
        )

    def by_mean(self, limit: float) -> bool:
        """Whether the mean shows a slowdown that the median step does not."""
        return self.median <= max(limit, self.median_noise or 0) and self.mean > max(
            limit, self.mean_noise or 0
        )

    def shown(self, limit: float) -> float:
        return self.mean if self.by_mean(limit) else self.median

    def may_exceed(self, limit: float) -> bool:
        return self.exceeds(limit) or 1 + min(self.median, self.mean) > (1 + limit) * _GROSS


@dataclass(frozen=True)
class Slowdown:
    """`alike` is over the sizes that both sides have. `at_least` and `at_most` bound it over all sizes,
    where those leave it open."""

    alike: Growth | None
    at_least: Growth | None
    at_most: Growth | None

    @classmethod
    def of(cls, before: StepTimes, after: StepTimes) -> "Slowdown":
        sizes = np.unique(before.size)
        shared = np.isin(after.size, sizes)
        if shared.all():
            return cls(_growth(before, after), None, None)
        enough = shared.sum() >= min(FEWEST_STEPS, len(before.ns), len(after.ns))
        alike = _growth(before, StepTimes(after.ns[shared], after.size[shared])) if enough else None
        logs = np.log(sizes)
        nearest = sizes[np.searchsorted((logs[1:] + logs[:-1]) / 2, np.log(after.size))]
        ratio = after.size / nearest
        # A larger step is never quicker, and at worst its attention is quadratic.
        at_least = _growth(before, StepTimes(after.ns / np.maximum(ratio, 1) ** 2, nearest))
        at_most = _growth(before, StepTimes(after.ns / np.minimum(ratio, 1), nearest))
        return cls(alike, at_least, None if alike and shared.mean() >= 0.5 else at_most)

    def proof(self, limit: float) -> Growth | None:
        """What shows the steps to be slower by more than the limit, if anything does."""
        return next((each for each in (self.alike, self.at_least) if each and each.exceeds(limit)), None)

    def open(self, limit: float) -> bool:
        """Whether that cannot be ruled out."""
        growth = self.at_most or self.alike
        return growth is None or growth.may_exceed(limit)


def _growth(before: StepTimes, after: StepTimes) -> Growth:
    """Each size counts by the steps that both sides have of it. `after` has no size that `before` lacks."""
    sizes, new_size, new_count = np.unique(after.size, return_inverse=True, return_counts=True)
    kept = np.isin(before.size, sizes)
    old_ns, old_size = before.ns[kept], np.searchsorted(sizes, before.size[kept])
    old_count, level = np.bincount(old_size), _medians(old_ns, old_size)
    weight = np.minimum(old_count, new_count) * level
    weight /= weight.sum()
    old: Floats = old_ns / level[old_size]
    new: Floats = after.ns / level[new_size]
    median = float(weight @ _medians(new, new_size))
    old_left, new_left = ((each.max() - _clipped(each).max()) / len(each) for each in (old, new))
    old, new = _clipped(old), _clipped(new)
    old_mean = np.bincount(old_size, old) / old_count
    mean = float(weight @ (np.bincount(new_size, new) / new_count)) / float(weight @ old_mean)
    quantiles = np.linspace(0, 1, 21)
    least = (np.quantile(new, quantiles) / np.quantile(old, quantiles)).min()

    median_noise = mean_noise = None
    if (spread := old_count[old_size] >= FEWEST_STEPS).any():
        freedom = int(spread.sum() - (old_count >= FEWEST_STEPS).sum())
        # Student's t at 99%, to first order.
        errors = (2.33 + 3.74 / freedom) * math.sqrt(weight**2 @ (1 / old_count + 1 / new_count))
        # The quartiles notice steps of two kinds, between which a median jumps.
        low, high = np.quantile(old[spread], (0.25, 0.75))
        deviation = max(np.median(np.abs(old[spread] - 1)) / MAD, (high - low) / _IQR)
        standard = math.sqrt(np.square(old - old_mean[old_size])[spread].sum() / freedom)
        # Clipping narrows the spread, by about the share of the steps that it moved.
        standard /= 1 - 2 / len(old) if len(old) >= _FEWEST_TO_CLIP else 1
        median_noise = float(errors * MEDIAN_ERROR * max(deviation, min(standard, 2 * deviation)))
        mean_noise = float(errors * standard / (weight @ old_mean))
    # Rounded, so that equal times differ by nothing.
    median, mean, least = (round(float(ratio) - 1, 9) for ratio in (median, mean, least))
    return Growth(median, mean, least, float(new_left - old_left), median_noise, mean_noise)


def _clipped(ratios: Floats) -> Floats:
    """The slowest and the quickest step count as the next ones do, so no single step sets a verdict."""
    if len(ratios) < _FEWEST_TO_CLIP:
        return ratios
    ordered = np.sort(ratios)
    clipped: Floats = ratios.clip(ordered[1], ordered[-2])
    return clipped


def _medians(values: Floats, group: Ints) -> Floats:
    ordered, counts = values[np.lexsort((values, group))], np.bincount(group)
    first = np.cumsum(counts) - counts
    medians: Floats = (ordered[first + (counts - 1) // 2] + ordered[first + counts // 2]) / 2
    return medians
