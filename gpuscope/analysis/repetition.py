"""Finds what repeats in a sequence of kernel names: steps without marks, layers without attention."""

import numpy as np

from gpuscope.analysis.arrays import at, groups
from gpuscope.trace import Ints, Mask

# Of the sequence, how much the repeats must span.
_COVERAGE = 0.5
# Of the kernels in two neighbouring repeats, how many must be the same.
_LIKENESS = 0.85
_MOST_TRIES = 64


def find_repeats(names: Ints, weights: Ints, fewest: int) -> Ints:
    """The bounds of the longest repeating unit: n + 1 positions for n repeats, or none.

    A name that occurs once in each unit cuts the sequence into pieces that are alike. Rare
    names are tried first, so a step wins over the layers inside it. Units may differ in length,
    as they do when the experts in use change.
    """
    anchors = sorted((rows for rows in groups(names) if len(rows) >= fewest), key=len)
    total = np.concatenate(([0], np.cumsum(weights)))
    tried = 0
    for rows in anchors:
        if (rows[-1] - rows[0]) * len(rows) < _COVERAGE * len(names) * (len(rows) - 1) / 2:
            continue
        if (tried := tried + 1) > _MOST_TRIES:
            break
        # A name that occurs k times in each unit also cuts it, at every k-th occurrence.
        for stride in range(1, min(len(rows) // fewest, 4) + 1):
            bounds = _bounds(names, rows[::stride])
            if len(bounds) > fewest and total[bounds[-1]] - total[bounds[0]] >= _COVERAGE * total[-1]:
                return bounds
    return np.empty(0, np.int64)


def group_repeats(names: Ints, bounds: Ints, gemms: Mask) -> Ints:
    """Joins units into passes where an extra GEMM, the output head, closes every n-th of them.

    A plain model's head and embedding use the same kernels as its layers, so no name gives them away.
    """
    counts = np.diff(np.append(0, np.cumsum(gemms))[bounds])
    heads = np.flatnonzero(counts[:-1] > np.median(counts)) if len(counts) else counts
    period = int(heads[0]) + 1 if len(heads) else 0
    if (
        period < 2
        or len(counts) % period
        or not np.array_equal(heads + 1, np.arange(period, len(counts), period))
    ):
        return bounds
    passes = _bounds(names, bounds[:-1:period])
    return passes if len(passes) else bounds


def _bounds(names: Ints, anchors: Ints) -> Ints:
    lengths = np.diff(anchors)
    # Start-up may use the anchor's kernel too, at other distances.
    regular = np.flatnonzero(np.abs(lengths / np.median(lengths) - 1) < 0.5)
    if len(regular) < 0.75 * len(lengths):
        return anchors[:0]
    anchors = anchors[regular[0] : regular[-1] + 2]
    length = int(anchors[1] - anchors[0])

    # A unit starts where the kernels before the first two anchors stop agreeing.
    back = np.arange(1, length + 1)
    differ = at(names, anchors[0] - back) != at(names, anchors[1] - back)
    starts = anchors - (int(np.argmax(differ)) if differ.any() else 0)
    last = starts[-1] + (starts[-1] - starts[-2])
    bounds = np.append(starts, min(last, len(names)))
    if not _alike(names, bounds[-3:]):  # the recording stopped inside the last unit
        bounds = bounds[:-1]
    sampled = np.unique(np.linspace(0, len(bounds) - 3, 8 * (len(bounds) > 2)).astype(int))
    alike = [_alike(names, bounds[i : i + 3]) for i in sampled]
    return bounds if alike and np.mean(alike) >= 0.75 else bounds[:0]


def _alike(names: Ints, bounds: Ints) -> bool:
    first, second = names[bounds[0] : bounds[1]], names[bounds[1] : bounds[2]]
    size = int(max(first.max(), second.max(initial=0))) + 1
    common = np.minimum(np.bincount(first, minlength=size), np.bincount(second, minlength=size)).sum()
    return bool(common >= _LIKENESS * max(len(first), len(second)))
