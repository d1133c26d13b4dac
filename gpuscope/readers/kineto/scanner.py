"""Turns a stretch of the event list into columns, in one compiled pass without the GIL."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuscope.jit import inlined, loop, part
from gpuscope.readers import limits
from gpuscope.readers.kineto import fields, record, tokens
from gpuscope.readers.kineto.fields import (
    BLOCK,
    DURATION,
    FIRST_RARE,
    FIRST_RARE_TEXT,
    FIRST_TEXT,
    GRID,
    PHASE,
    SLOTS,
    START,
    STORED,
)
from gpuscope.readers.kineto.record import BROKEN, TOO_DEEP, UNFINISHED, event_at, nested_end, read_record
from gpuscope.readers.kineto.tokens import (
    CLOSE_LIST,
    CLOSE_OBJECT,
    COMMA,
    END,
    INVALID,
    OPEN_LIST,
    OPEN_OBJECT,
    POINT,
    ZERO,
    Text,
    decimal,
    digest,
    peek,
    product,
    skip_space,
    word_before,
)

Longs = NDArray[np.int64]
Shorts = NDArray[np.int32]

COMPLETE, BEGIN, FINISH = b"XBE"

# Cells of `Batch.counts`. The last three tally how times are spelt; see `Collector.unpadded`.
ROWS, RARE, WORDS, SEEN, REPAIRED, LOST, SHORT_FRACTIONS, ZERO_FIRST, ZERO_LAST = range(9)


class Stop(IntEnum):
    NEEDS_MORE = 0  # the text ran out, between records or inside one
    CLOSED = 1
    FULL = 2
    TOO_DEEP = 3


_NEEDS_MORE, _CLOSED, _FULL, _TOO_DEEP = map(int, Stop)
_STOPS = len(Stop)


@dataclass(frozen=True)
class Batch:
    numbers: Longs  # [slot, event]
    texts: Shorts  # [slot - FIRST_TEXT, event]: indexes into `words`, or -1
    rare: Longs  # rows of event, slot and value
    words: list[bytes]  # distinct values as written, with their quotes
    counts: list[int]
    stop: Stop
    position: int  # of the first byte that was not used


def scan(data: bytes, position: int = 0, unpadded: bool = False) -> list[Batch]:
    """Read events from `position`, which lies between two of them, for as long as there are any."""
    text = np.frombuffer(data, np.uint8)
    batches: list[Batch] = []
    while not batches or batches[-1].stop is Stop.FULL:
        room = min((len(data) - position) // 128, 1 << 15) + 2 * SLOTS
        numbers = np.empty((FIRST_TEXT, room), np.int64)
        texts = np.empty((FIRST_RARE - FIRST_TEXT, room), np.int32)
        rare, words = np.empty((2 * room, 3), np.int64), np.empty((room, 2), np.int64)
        table = np.empty(2 << room.bit_length(), np.int32)
        found, counts = np.empty((SLOTS, 2), np.int64), np.zeros(ZERO_LAST + 1, np.int64)
        ending = _entry(text, position, unpadded, found, numbers, texts, rare, words, table, counts)
        position, stop = divmod(ending, _STOPS)
        rows = counts[ROWS]
        distinct = [data[start:end] for start, end in words[: counts[WORDS]].tolist()]
        columns = numbers[:, :rows], texts[:, :rows], rare[: counts[RARE]]
        batches.append(Batch(*columns, distinct, counts.tolist(), Stop(stop), position))
    return batches


def _scan(
    text: Text,
    at: int,
    unpadded: bool,
    found: Longs,
    numbers: Longs,
    texts: Shorts,
    rare: Longs,
    words: Longs,
    table: Shorts,
    counts: Longs,
) -> int:
    """Returns where it stopped and why, as one number."""
    for place in range(table.size):
        table[place] = -1
    while True:
        at = skip_space(text, at)
        byte = peek(text, at)
        if byte == COMMA:
            at += 1
            continue
        if byte == END:
            return at * _STOPS + _NEEDS_MORE
        if byte == CLOSE_LIST and not _event_follows(text, at + 1):
            return (at + 1) * _STOPS + _CLOSED
        if max(counts[ROWS], counts[RARE] // 2, counts[WORDS]) + SLOTS > numbers.shape[1]:
            return at * _STOPS + _FULL
        end, loose = BROKEN, False
        if byte == OPEN_OBJECT:
            end = read_record(text, at, found, loose)
            if end == BROKEN or (end >= 0 and not _between_events(peek(text, skip_space(text, end)))):
                loose = True
                end = read_record(text, at, found, loose)
        elif byte == OPEN_LIST and nested_end(text, at, loose) == TOO_DEEP:
            end = TOO_DEEP
        if end == TOO_DEEP:
            return at * _STOPS + _TOO_DEEP
        if end == UNFINISHED:
            return at * _STOPS + _NEEDS_MORE
        if end == BROKEN:
            end = at + 1
            while end < text.size and not event_at(text, end):
                end += 1
            if end == text.size:
                return at * _STOPS + _NEEDS_MORE
            counts[LOST] += 1
        elif found[PHASE, 1]:
            counts[SEEN] += 1
            counts[REPAIRED] += loose
            if peek(text, found[PHASE, 0] + 1) in (COMPLETE, BEGIN, FINISH):
                _keep(text, unpadded, found, numbers, texts, rare, words, table, counts)
        elif found[START, 1] or loose:
            counts[LOST] += 1
        at = end


@inlined
def _between_events(byte: int) -> bool:
    return byte in (COMMA, OPEN_OBJECT, CLOSE_LIST, CLOSE_OBJECT, END)


@part
def _event_follows(text: Text, at: int) -> bool:
    """A stray bracket must not end the list while events go on."""
    while peek(text, skip_space(text, at)) == COMMA:
        at = skip_space(text, at) + 1
    return event_at(text, skip_space(text, at))


@inlined
def _keep(
    text: Text,
    unpadded: bool,
    found: Longs,
    numbers: Longs,
    texts: Shorts,
    rare: Longs,
    words: Longs,
    table: Shorts,
    counts: Longs,
) -> None:
    row = counts[ROWS]
    counts[ROWS] += 1
    for slot in range(FIRST_TEXT):
        start, end = found[slot, 0], found[slot, 1]
        if not end:
            numbers[slot, row] = INVALID
        elif slot <= DURATION:
            numbers[slot, row] = _nanoseconds(text, start, end, unpadded, counts)
        else:
            numbers[slot, row] = decimal(text, start, end, 0)
    for slot in range(FIRST_TEXT, STORED):
        start, end = found[slot, 0], found[slot, 1]
        if not end:
            value = -1
        elif slot < FIRST_RARE or slot >= FIRST_RARE_TEXT:
            value = _intern(text, start, end, words, table, counts)
        elif slot in (GRID, BLOCK):
            value = product(text, start, end)
        else:
            value = decimal(text, start, end, 0)
        if slot < FIRST_RARE:
            texts[slot - FIRST_TEXT, row] = value
        elif value >= 0:
            entry = counts[RARE]
            rare[entry, 0], rare[entry, 1], rare[entry, 2] = row, slot, value
            counts[RARE] += 1


@inlined
def _nanoseconds(text: Text, start: int, end: int, unpadded: bool, counts: Longs) -> int:
    value = decimal(text, start, end, 3)
    for digits in range(1, min(4, end - start)):
        if peek(text, end - digits - 1) == POINT:
            counts[SHORT_FRACTIONS] += digits < 3
            counts[ZERO_FIRST] += digits > 1 and peek(text, end - digits) == ZERO
            counts[ZERO_LAST] += digits == 3 and peek(text, end - 1) == ZERO
            if unpadded and digits < 3 and value > 0:
                fraction = value % 1000
                value += fraction // (10 if digits == 2 else 100) - fraction
    return value


@inlined
def _intern(text: Text, start: int, end: int, words: Longs, table: Shorts, counts: Longs) -> int:
    place = np.int64(digest(text, start, end, 0) >> np.uint64(40))
    while True:
        place &= table.size - 1
        index: Any = np.int64(table[place])
        if index < 0:
            index = counts[WORDS]
            counts[WORDS] += 1
            table[place], words[index, 0], words[index, 1] = index, start, end
            break
        other, other_end = words[index, 0], words[index, 1]
        if other_end - other == end - start:
            at = start
            while at < end and word_before(text, at, end) == word_before(text, other, other_end):
                at, other = at + 8, other + 8
            if at >= end:
                break
        place += 1
    return int(index)


_entry = loop(_scan, uses=(fields, limits, record, tokens))
