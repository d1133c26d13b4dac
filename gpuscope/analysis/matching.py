"""Matches collectives across ranks, and aligns the ranks' clocks on their ends.

The members of one collective start at different times but end together. So the right pairing
of two ranks' collectives is the one whose differences in end time are steady, and that steady
difference is the offset between their clocks.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpuscope.analysis.arrays import at, codes, groups, median, row_of, run_starts, spread
from gpuscope.analysis.teams import find_teams
from gpuscope.analysis.timeline import Timeline, Work
from gpuscope.rules import Role, Trait
from gpuscope.trace import MISSING, Ints, Mask

_PROBE = 16
# Ends of one collective differ by this much even on one clock.
_JITTER_NS = 3_000
_LEAST_OVERLAP = 0.8


@dataclass(frozen=True, eq=False)
class Matching:
    collective: Ints  # for each op, the collective that it is a member of
    count: int
    shifts: dict[int, int]  # to add to each rank's times
    residual_ns: int | None  # how far ends still typically differ
    clusters: dict[int, int]  # ranks with the same value are linked by collectives
    teams: dict[int, int]  # the same, for those that run each step together


@dataclass(frozen=True, eq=False)
class _Pairing:
    theirs: Ints  # positions in the reference's sequence
    mine: Ints
    offset: int
    end_spread: float
    start_spread: float
    as_recorded: bool  # all members meet with the clocks left alone


class _Clocks:
    def __init__(self, timeline: Timeline) -> None:
        self.shift = dict.fromkeys(timeline.processes, 0)
        self.cluster = {rank: rank for rank in timeline.processes}
        self.source = {rank: process.source for rank, process in timeline.processes.items()}

    def offset(self, reference: int, rank: int) -> int | None:
        linked = self.cluster[reference] == self.cluster[rank]
        if linked or self.source[reference] == self.source[rank]:  # one file has one clock
            return self.shift[rank] - self.shift[reference] if linked else 0
        return None

    def link(self, reference: int, rank: int, offset: int) -> None:
        moved, by = self.cluster[rank], self.shift[reference] + offset - self.shift[rank]
        for other in [r for r, cluster in self.cluster.items() if cluster == moved]:
            self.shift[other] += by
            self.cluster[other] = self.cluster[reference]


def match_collectives(timeline: Timeline) -> Matching:
    ops, clocks = timeline.ops, _Clocks(timeline)
    sequence = np.full(len(ops), MISSING)
    sequence[timeline.messages.op] = timeline.messages.sequence
    # Each member points at the op that stands for its collective.
    leader, residuals = np.full(len(ops), MISSING), []
    channels = _channels(timeline) if len(timeline.processes) > 1 else {}
    for key, sequences in sorted(channels.items(), key=lambda item: -len(item[1][0])):
        while len(sequences) > 1:
            reference = max(sequences, key=len)
            others = [rows for rows in sequences if rows is not reference]
            first = int(ops.rank[reference[0]])
            offsets = [clocks.offset(first, int(ops.rank[rows[0]])) for rows in others]
            numbers = sequence if key[0] == "group" else None
            pairings = [
                _pair(timeline, reference, *each, numbers) for each in zip(others, offsets, strict=True)
            ]
            best = min((pairing.end_spread for pairing in pairings if pairing), default=0)
            sequences = []
            for rows, pairing in zip(others, pairings, strict=True):
                if pairing is None or (key[0] == "kind" and _in_other_group(pairing, best)):
                    sequences.append(rows)
                    continue
                clocks.link(first, int(ops.rank[rows[0]]), pairing.offset)
                theirs, mine = reference[pairing.theirs], rows[pairing.mine]
                leader[theirs] = leader[mine] = theirs
                residuals.append(np.abs(ops.end[theirs] - ops.end[mine] - pairing.offset))
    leaders = np.unique(leader[leader != MISSING])
    residual = median(np.concatenate(residuals)) if residuals else None
    shifts = {
        rank: shift - clocks.shift[min(r for r in clocks.shift if clocks.cluster[r] == clocks.cluster[rank])]
        for rank, shift in clocks.shift.items()
    }
    collective = np.where(leader == MISSING, MISSING, np.searchsorted(leaders, leader))
    return Matching(
        collective, len(leaders), shifts, residual, clocks.cluster, find_teams(timeline, collective)
    )


def _channels(timeline: Timeline) -> dict[tuple[Hashable, ...], list[Ints]]:
    """Sequences of communication kernels, one a rank, that must come in the same order on each."""
    ops, messages = timeline.ops, timeline.messages
    rows = np.flatnonzero(ops.plays(Role.COMMUNICATION) & ~ops.has(Trait.ONE_SIDED))
    message = row_of(messages.op, rows)
    columns = [at(c, message) for c in (messages.group, messages.members, messages.peer, messages.collective)]
    parts: dict[tuple[Hashable, ...], dict[int, list[Ints]]] = defaultdict(lambda: defaultdict(list))
    for each in groups(ops.rank[rows], ops.name[rows], *columns):
        rank, kernel = int(ops.rank[rows[each[0]]]), timeline.kernel(rows[each[0]])
        group, members, peer, collective = (int(column[each[0]]) for column in columns)
        key: tuple[Hashable, ...]
        if peer != MISSING:
            receives = "recv" in (timeline.text(collective) or "")
            key = ("pair", group, *((peer, rank) if receives else (rank, peer)))
        elif group != MISSING:
            key = ("group", group, members)
        else:
            key = ("kind", kernel.library, kernel.collective, Trait.PEER_WAIT in kernel.traits)
        parts[key][rank].append(rows[each])
    return {
        key: [np.sort(np.concatenate(p)) for _, p in sorted(ranks.items())] for key, ranks in parts.items()
    }


def _in_other_group(pairing: _Pairing, best_spread: float) -> bool:
    """Groups that only run in step agree no better at their ends than at their starts."""
    return pairing.end_spread > max(5 * best_spread + _JITTER_NS, 0.5 * pairing.start_spread)


def _pair(
    timeline: Timeline, reference: Ints, rows: Ints, known: int | None, numbers: Ints | None
) -> _Pairing | None:
    ops = timeline.ops
    numbered = numbers is not None and min(numbers[reference].min(), numbers[rows].min()) != MISSING
    if numbers is not None and numbered:
        _, theirs, mine = np.intersect1d(
            _unique(numbers[reference]), _unique(numbers[rows]), return_indices=True
        )
        choices = [(theirs, mine)] if len(mine) else []
    else:
        choices = []
        for shift in _likely_shifts(ops.end[reference], ops.end[rows], known):
            mine = np.arange(max(0, -shift), min(len(rows), len(reference) - shift))
            if len(mine) >= min(_PROBE, (len(rows) + 1) // 2):
                choices.append((mine + shift, mine))

    pairings = []
    for theirs, mine in choices:
        a, b = reference[theirs], rows[mine]
        ends = ops.end[a] - ops.end[b]
        middle = int(np.sort(ends)[len(ends) // 2])
        # An offset within the scatter of the ends is no evidence that the clocks differ.
        offset = known if known is not None else middle if abs(middle) > spread(ends - middle) else 0
        as_recorded = bool(_meet(ops, a, b, known or 0).all())
        if as_recorded and len(a) < _PROBE and not _meet(ops, a, b, offset).all():
            offset = 0
        meet = _meet(ops, a, b, offset)
        if numbered or meet.mean() >= _LEAST_OVERLAP:
            keep = meet | numbered
            scatter = float(np.percentile(np.abs(ends - (middle if known is None else known)), 75))
            starts = spread(ops.start[a] - ops.start[b] - middle)
            pairings.append(_Pairing(theirs[keep], mine[keep], offset, scatter, starts, as_recorded))
    if not pairings:
        return None
    # Steps repeat, so several shifts can fit. Take the longest fit, then the one that trusts the clocks.
    good = 2 * min(pairing.end_spread for pairing in pairings) + _JITTER_NS
    # Among a few ragged ends, as gloo's are, a wrong shift can be the steadier one by chance.
    fits = (p for p in pairings if p.end_spread <= good or (p.as_recorded and len(p.mine) < _PROBE))
    return min(fits, key=lambda p: (-len(p.mine), abs(p.offset)))


def _meet(ops: Work, theirs: Ints, mine: Ints, offset: int) -> Mask:
    latest_start = np.maximum(ops.start[theirs], ops.start[mine] + offset)
    mask: Mask = latest_start <= np.minimum(ops.end[theirs], ops.end[mine] + offset) + _JITTER_NS
    return mask


def _unique(numbers: Ints) -> Ints:
    """Tells apart the several kernels that one collective may launch."""
    places = np.arange(len(numbers))
    return (
        numbers * 64 + (places - np.maximum.accumulate(np.where(run_starts(codes(numbers)), places, 0))) % 64
    )


def _likely_shifts(theirs: Ints, mine: Ints, known: int | None) -> set[int]:
    """By how many collectives the two recordings' starts may differ."""
    middle = len(mine) // 2
    nearest = int(np.argmin(np.abs(theirs - mine[middle] - (known or 0)))) - middle
    shifts = {0, len(theirs) - len(mine), nearest}
    size = min(_PROBE, len(mine) // 2)
    if size > 1:
        rhythms = sliding_window_view(np.diff(theirs), size)
        for place in {0, (len(mine) - size) // 2, len(mine) - size - 1}:
            misfit = np.abs(rhythms - np.diff(mine[place : place + size + 1])).sum(axis=1)
            shifts |= {int(best) - place for best in np.argsort(misfit, kind="stable")[:2]}
    return shifts
