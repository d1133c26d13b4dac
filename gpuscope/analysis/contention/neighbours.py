"""Finds what ran beside each op on its GPU, on other streams and in other processes."""

from dataclasses import dataclass

import numpy as np

from gpuscope.analysis.timeline import ROLES, DeviceOps
from gpuscope.jit import loop
from gpuscope.rules import Trait
from gpuscope.trace import Int64, Ints, Mask, Table

KINDS = [*map(str, ROLES), "peer_wait", "several"]
SEVERAL = KINDS.index("several")
# One kind of neighbour gets the blame if it is this much of all that ran beside an op.
_DOMINANT = 0.8
# Within one graph, a start just before another's end is dependent launch across streams.
_HANDOVER_NS = 5_000


@dataclass(frozen=True, eq=False)
class Overlaps(Table):
    """Pairs of ops that ran at once, the one that began first before the other."""

    first: Int64
    second: Int64
    ns: Int64


@dataclass(frozen=True, eq=False)
class Company:
    """For each op of the timeline."""

    ns: Ints  # with any other op running
    neighbour: Ints  # the op that it overlaps most, where there is any
    mixed: Mask  # where no one kind of neighbour dominates


def overlaps(ops: DeviceOps, rows: Ints) -> Overlaps:
    """In the order in which they began. `begin` and `finish` keep the ops of one stream from pairing up."""
    rows = rows[np.argsort(ops.begin[rows], kind="stable")]
    given = rows, ops.begin, ops.finish, ops.launch, np.empty(len(rows), np.int64)
    pairs = np.empty((3, _pair_up(*given, np.empty((3, 0), np.int64))), np.int64)
    _pair_up(*given, pairs)
    return Overlaps(*pairs)


def company(ops: DeviceOps, by_gpu: list[Overlaps], kind: Ints) -> Company:
    found, sort = Overlaps.concat(by_gpu), ops.rank.astype(np.int64) * len(KINDS) + kind
    tallies = np.zeros((6, len(ops.begin)), np.int64)
    _tally(found.first, found.second, found.ns, ops.begin, sort, tallies)
    ns, neighbour, alike, total = tallies[:4]
    return Company(ns, neighbour, alike < _DOMINANT * total)


@loop
def _pair_up(rows: Ints, begin: Ints, finish: Ints, launch: Ints, running: Ints, pairs: Ints) -> int:
    """Counts the pairs, and notes as many as there is room for."""
    count = depth = 0
    for op in rows:
        kept = 0
        for place in range(depth):
            other = running[place]
            left = finish[other] - begin[op]
            if left > 0:
                running[kept] = other
                kept += 1
                handover = launch[op] >= 0 and launch[op] == launch[other] and left <= _HANDOVER_NS
                if finish[op] > begin[op] and not handover:
                    if count < pairs.shape[1]:
                        pairs[0, count], pairs[1, count] = other, op
                        pairs[2, count] = min(left, finish[op] - begin[op])
                    count += 1
        running[kept], depth = op, kept + 1
    return count


@loop
def _tally(first: Ints, second: Ints, ns: Ints, begin: Ints, sort: Ints, found: Ints) -> None:
    """By op: the union of its overlaps, its longest neighbour, its time with that sort, and with all."""
    union, neighbour, alike, total, longest, reach = 0, 1, 2, 3, 4, 5
    for summing in range(2):
        for pair in range(len(ns)):
            start = begin[second[pair]]
            for op, other in ((first[pair], second[pair]), (second[pair], first[pair])):
                if summing:
                    found[alike, op] += ns[pair] * (sort[other] == sort[found[neighbour, op]])
                    continue
                since = max(start, found[reach, op]) if found[total, op] else start
                found[reach, op] = max(since, start + ns[pair])
                found[union, op] += found[reach, op] - since
                found[total, op] += ns[pair]
                if ns[pair] > found[longest, op]:
                    found[longest, op], found[neighbour, op] = ns[pair], other


def neighbour_kinds(ops: DeviceOps) -> Ints:
    """Indexes into KINDS. A kernel that only waits for peers holds SMs, but moves no data."""
    return np.where(ops.has(Trait.PEER_WAIT), KINDS.index("peer_wait"), ops.role)
