"""Whole-column idioms that stand in for loops over events."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpuscope.patterns import Pattern
from gpuscope.trace import MISSING, Floats, Ints, Mask

# Before and after every real time, with room left to add a duration.
NEVER, FOREVER = -(2**62), 2**62


def at(column: NDArray[Any], rows: Ints, default: Any = MISSING) -> NDArray[Any]:
    """`column[rows]`, with `default` where a row is out of range."""
    if not len(column):
        return np.full(len(rows), default, np.result_type(column, default))
    found = column.take(rows, mode="clip").astype(np.result_type(column, default), copy=False)
    if found.size and (rows.min() < 0 or rows.max() >= len(column)):
        np.copyto(found, default, where=(rows < 0) | (rows >= len(column)))
    return found


def row_of(keys: Ints, wanted: Ints) -> Ints:
    """The first row that holds each wanted key."""
    order = np.argsort(keys, kind="stable")
    rows = at(order, np.searchsorted(keys[order], wanted))
    return np.where((at(keys, rows) == wanted) & (wanted != MISSING), rows, MISSING)


def among(values: Ints, known: Ints) -> Mask:
    """`np.isin` for ids. On scattered ones that is ten times as slow, as it first finds the distinct."""
    known = np.sort(known).astype(np.int64, copy=False)
    return at(known, np.searchsorted(known, values), NEVER) == values  # type: ignore[no-any-return]


def latest(times: Ints, limit: Ints) -> Ints:
    """The row with the greatest time at or before each limit; the last such row on a tie."""
    order = np.argsort(times, kind="stable")
    return at(order, np.searchsorted(times[order], limit, "right") - 1)


def last_where(mask: Mask) -> Ints:
    """For each row, the nearest earlier row in the mask."""
    rows = np.maximum.accumulate(np.where(mask, np.arange(len(mask)), MISSING))
    return np.concatenate(([MISSING], rows))[:-1]


def next_where(mask: Mask) -> Ints:
    """For each row, the nearest later row in the mask, or the number of rows."""
    return len(mask) - 1 - last_where(mask[::-1])[::-1]


def codes(*keys: NDArray[Any]) -> Ints:
    """Numbers the distinct combinations of keys from 0, in order of appearance."""
    varying = [key for key in keys if len(key) and (key != key[0]).any()]
    if not varying:
        return np.zeros(len(keys[0]), np.intp)
    code = pd.factorize(varying[0])[0]
    for key in varying[1:]:
        more, distinct = pd.factorize(key)
        code = pd.factorize(code * len(distinct) + more)[0]
    return code


def groups(*keys: NDArray[Any]) -> Iterator[Ints]:
    """The rows of each distinct combination of keys, in their order."""
    if not (size := len(keys[0])):
        return
    # Ranks and threads come in long runs, and then only each run's first row needs looking up.
    starts = np.flatnonzero(run_starts(*keys))
    if len(starts) == 1:
        yield np.arange(size)
        return
    lengths, code = np.diff(starts, append=size), codes(*(key[starts] for key in keys))
    if code[-1] == len(starts) - 1:
        yield from np.split(np.arange(size), starts[1:])
    else:
        code = np.repeat(code, lengths)
        yield from np.split(_by_code(code), np.cumsum(np.bincount(code))[:-1])


def by_key(key: Ints) -> dict[int, Ints]:
    """The rows of each value. A mask for each rank would cost the square of their number."""
    return {int(key[rows[0]]): rows for rows in groups(key)}


def _by_code(code: Ints) -> Ints:
    # NumPy sorts 16-bit keys by radix, several times as fast.
    return np.argsort(code.astype(np.min_scalar_type(code.max(initial=0))), kind="stable")


def previous_in_group(*keys: NDArray[Any]) -> Ints:
    code = codes(*keys)
    order = _by_code(code)
    previous = np.full(len(code), MISSING)
    previous[order[1:]] = np.where(code[order[1:]] == code[order[:-1]], order[:-1], MISSING)
    return previous


def run_starts(*keys: NDArray[Any]) -> Mask:
    """True where any key differs from the row before."""
    starts = np.zeros(len(keys[0]), bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def reduce_by(how: np.ufunc, group: Ints, values: NDArray[Any], size: int, initial: int) -> Ints:
    """An exact integer reduction for each group. Rows with a MISSING group are left out."""
    result = np.full(size + 1, initial, np.int64)
    how.at(result, group.astype(np.intp, copy=False), values.astype(np.int64, copy=False).view(np.int64))
    return result[:-1]


def sum_by(group: Ints, values: NDArray[Any], size: int) -> Ints:
    return reduce_by(np.add, group, values, size, 0)


def min_by(group: Ints, values: Ints, size: int) -> Ints:
    return reduce_by(np.minimum, group, values, size, FOREVER)


def max_by(group: Ints, values: Ints, size: int) -> Ints:
    return reduce_by(np.maximum, group, values, size, NEVER)


def marked(rows: Ints, size: int) -> Mask:
    """A mask that holds the given rows. MISSING ones are left out."""
    mask = np.zeros(size + 1, bool)
    mask[rows] = True
    return mask[:-1]


def compacted(keys: Ints, size: int) -> tuple[Ints, Ints]:
    """The distinct keys in order, and each row's place among them. Keys lie below `size`, or are MISSING."""
    distinct, place = np.flatnonzero(marked(keys, size)), np.full(size + 1, MISSING)
    place[distinct] = np.arange(len(distinct))
    return distinct, place.take(keys)


def median(values: Ints | Floats, default: int = 0) -> int:
    return round(float(np.median(values))) if len(values) else default


def spread(values: Ints | Floats) -> float:
    """A standard deviation that ignores outliers, from the median absolute deviation."""
    return 1.4826 * float(np.median(np.abs(values - np.median(values)))) if len(values) else 0.0


def named(strings: Sequence[str], names: Ints, pattern: str | Pattern) -> Mask:
    """Which rows have a name that the pattern finds. Each distinct name is searched once."""
    if not len(names):
        return np.zeros(0, bool)
    search = (re.compile(pattern) if isinstance(pattern, str) else pattern).search
    # With few strings, searching them all is quicker than finding which are used.
    few = 100 * len(strings) < len(names)
    used = np.arange(len(strings)) if few else np.flatnonzero(marked(names, len(strings)))
    hits = np.array([name for name in used.tolist() if search(strings[name])], np.int64)
    return marked(hits, len(strings) + 1).take(names)  # the extra cell answers for MISSING
