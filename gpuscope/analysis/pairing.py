"""Pairs two ranks' sequences of collectives, and finds how their clocks differ.

The members of one collective start at different times but end together. So the right pairing is
the one whose differences in end time lie on a line, and that line is the difference of the clocks.
A send or a broadcast's root may leave its data in a buffer and end first, so those tell nothing
about clocks unless one side is seen to wait for the other.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpuscope.analysis.arrays import codes, run_starts, spread
from gpuscope.analysis.clock import JITTER_NS, Clock, fit_clock
from gpuscope.analysis.intervals import Intervals
from gpuscope.trace import Ints, Mask

_PROBE = 16
_LEAST_OVERLAP = 0.8
# A receive ends up to this long after its send, on one clock.
_LATENCY_NS = 20_000
# No copy to or from a buffer outlasts its other half by this much, or takes twice this on both sides.
_WAIT_NS = 50_000


class Coupling(IntEnum):
    """How the members of a collective are tied, from the best evidence about clocks to the worst."""

    TOGETHER = 0
    FUSED = 1  # they end together too, but for some work of their own
    SEND = 2  # the first sends to the second
    EITHER_WAY = 3  # sends whose direction is unknown
    ROOTED = 4  # a broadcast or reduce, in which any member may leave early


@dataclass(frozen=True, eq=False)
class Pairing:
    theirs: Ints  # positions in the reference's sequence
    mine: Ints
    clock: Clock  # from my times to the reference's
    residuals: Ints  # of the ends that should agree
    end_spread: float
    start_spread: float
    wanders: bool  # what passed for drift is a random walk, as between two groups that keep pace
    as_recorded: bool  # all members meet with the clocks left alone
    distance: int  # how far apart the clocks must be; where that is settled or unknown, the first ends


def pair(
    theirs: Intervals,
    mine: Intervals,
    coupling: Coupling,
    known: Clock | None,
    numbers: tuple[Ints, Ints] | None,
) -> Pairing | None:
    """`known` is the clocks' difference where it is settled. `numbers` are both sides' sequence numbers."""
    if numbers:
        _, left, right = np.intersect1d(_unique(numbers[0]), _unique(numbers[1]), return_indices=True)
        choices = [(left, right)] if len(right) else []
    else:
        choices, size = [], len(mine.end)
        for shift in sorted(_likely_shifts(theirs.end, (known or Clock())(mine.end), coupling)):
            right = np.arange(max(0, -shift), min(size, len(theirs.end) - shift))
            if len(right) >= min(_PROBE, (min(size, len(theirs.end)) + 1) // 2):
                choices.append((right + shift, right))

    pairings = []
    for left, right in choices:
        a, b = (Intervals(side.start[rows], side.end[rows]) for side, rows in ((theirs, left), (mine, right)))
        together = _end_together(a, b, coupling)
        fitted = known or (fit_clock(b.end[together], a.end[together]) if together.any() else Clock())
        errors = (a.end - fitted(b.end))[together]
        as_recorded = bool(_possible(a, b, known or Clock(), coupling, together).all())
        clock = known or _needed(fitted, errors, coupling)
        if as_recorded and len(left) < _PROBE and not _possible(a, b, clock, coupling, together).all():
            clock = known or Clock()
        possible = _possible(a, b, clock, coupling, together)
        if numbers or possible.mean() >= _LEAST_OVERLAP:
            keep = possible | bool(numbers)
            pairings.append(
                Pairing(
                    theirs=left[keep],
                    mine=right[keep],
                    clock=clock,
                    residuals=np.abs(a.end - clock(b.end))[keep & together],
                    end_spread=float(np.percentile(np.abs(errors), 75)) if len(errors) else 0,
                    start_spread=spread(a.start - fitted(b.start)),
                    wanders=bool(fitted.rate) and spread(errors) > 2 * spread(np.diff(errors)),
                    as_recorded=as_recorded,
                    distance=abs(
                        fitted.shift_at(int(b.end[0]))
                        if together.any() and not known
                        else int(a.end[0] - fitted(b.end)[0])
                    ),
                )
            )
    return _best(pairings) if pairings else None


def _best(pairings: list[Pairing]) -> Pairing:
    """Steps repeat, so several shifts can fit."""
    good = 2 * min((each.end_spread for each in pairings if len(each.residuals)), default=0) + JITTER_NS
    # Among a few ragged ends, as gloo's are, a wrong shift can be the steadier one by chance.
    fits = [p for p in pairings if p.end_spread <= good or (p.as_recorded and len(p.mine) < _PROBE)]
    # Clocks seldom differ by just a whole number of steps, so a fit that finds them agreeing is right.
    longest = max(len(each.mine) for each in fits)
    agreeing = [p for p in fits if p.distance <= 2 * JITTER_NS and 3 * len(p.mine) >= longest]
    return min(agreeing or fits, key=lambda each: (-len(each.mine), each.distance))


def _end_together(a: Intervals, b: Intervals, coupling: Coupling) -> Mask:
    if coupling not in (Coupling.SEND, Coupling.EITHER_WAY):
        return np.full(len(a.end), coupling != Coupling.ROOTED)
    shorter, longer = np.sort((a.end - a.start, b.end - b.start), axis=0)
    mask: Mask = (longer > 2 * shorter + _WAIT_NS) | (shorter > 2 * _WAIT_NS)
    return mask


def _needed(fitted: Clock, errors: Ints, coupling: Coupling) -> Clock:
    """An offset within the scatter of the ends, or within a send's latency, is no evidence."""
    doubt = max(spread(errors), _LATENCY_NS if coupling >= Coupling.SEND else 0)
    return fitted if fitted.rate or abs(fitted.offset) > doubt else Clock()


def _possible(a: Intervals, b: Intervals, clock: Clock, coupling: Coupling, together: Mask) -> Mask:
    start, end = clock(b.start), clock(b.end)
    apart = np.maximum(a.start, start) - np.minimum(a.end, end)
    # Data does not lie in a buffer for longer than the recording lasts.
    buffered = ~together & (apart <= max(a.end[-1] - a.start[0], end[-1] - start[0]))
    if coupling == Coupling.SEND:
        buffered &= end >= a.start
    mask: Mask = (apart <= JITTER_NS) | buffered
    return mask


def _unique(numbers: Ints) -> Ints:
    """Tells apart the several kernels that one collective may launch."""
    places = np.arange(len(numbers))
    return (
        numbers * 64 + (places - np.maximum.accumulate(np.where(run_starts(codes(numbers)), places, 0))) % 64
    )


def _likely_shifts(theirs: Ints, mine: Ints, coupling: Coupling) -> set[int]:
    """By how many collectives the two recordings' starts may differ."""
    middle = len(mine) // 2
    nearest = {int(np.argmin(np.abs(theirs - mine[place]))) - place for place in (0, middle, len(mine) - 1)}
    shifts = {0, len(theirs) - len(mine), *nearest}
    if coupling == Coupling.SEND:  # the nearest send may be the next one
        shifts |= {shift - 1 for shift in nearest}
    size = min(_PROBE, min(len(mine), len(theirs)) // 2)
    if size > 1:
        rhythms = sliding_window_view(np.diff(theirs), size)
        for place in {0, (len(mine) - size) // 2, len(mine) - size - 1}:
            misfit = np.abs(rhythms - np.diff(mine[place : place + size + 1])).sum(axis=1)
            shifts |= {int(best) - place for best in np.argsort(misfit, kind="stable")[:2]}
    return shifts
