"""The grammar of one event. Compiled into the scanner.

A record is first read strictly. Kineto does not escape names, so one that fails is read again
loosely: a string then ends only at a quote that is followed by something that could come next.
"""

import numpy as np
from numpy.typing import NDArray

from gpuscope.jit import inlined, part
from gpuscope.readers.kineto.fields import ARGS, ARGUMENT_KEYS, EVENT_KEYS, PHASE, SLOTS, UNKNOWN
from gpuscope.readers.kineto.tokens import (
    CLOSE_LIST,
    CLOSE_OBJECT,
    COLON,
    COMMA,
    END,
    OPEN_LIST,
    OPEN_OBJECT,
    QUOTE,
    SPACE,
    Text,
    bare_end,
    digest,
    peek,
    skip_space,
    string_end,
)
from gpuscope.readers.limits import NESTING

# Functions that return a position return one of these where there is none.
BROKEN, UNFINISHED, TOO_DEEP = -1, -2, -3

_IN_EVENT, _IN_ARGS = 0, 1
_KEY_BITS = 10


def _key_table() -> tuple[NDArray[np.uint64], NDArray[np.int8]]:
    digests, slots = np.zeros(1 << _KEY_BITS, np.uint64), np.full(1 << _KEY_BITS, UNKNOWN, np.int8)
    for level, keys in ((_IN_EVENT, EVENT_KEYS), (_IN_ARGS, ARGUMENT_KEYS)):
        for key, slot in keys.items():
            with np.errstate(over="ignore"):
                value = digest(np.frombuffer(key.encode(), np.uint8), 0, len(key), level)
            place = int(value) >> (64 - _KEY_BITS)
            while digests[place]:
                place = (place + 1) % len(digests)
            digests[place], slots[place] = value, slot
    return digests, slots


_KEY_DIGESTS, _KEY_SLOTS = _key_table()


@inlined
def _slot(text: Text, start: int, end: int, level: int) -> int:
    """The slot for the quoted key in text[start:end]."""
    value = digest(text, start + 1, end - 1, level)
    place = np.int64(value >> np.uint64(64 - _KEY_BITS))
    while _KEY_DIGESTS[place] and _KEY_DIGESTS[place] != value:
        place = (place + 1) & ((1 << _KEY_BITS) - 1)
    return int(np.int64(_KEY_SLOTS[place]))


@inlined
def _failure(text: Text, at: int) -> int:
    return UNFINISHED if at >= text.size else BROKEN


@part
def read_record(text: Text, at: int, found: NDArray[np.int64], loose: bool) -> int:
    """Read the object at `at`, and note each known value's start and end in `found`."""
    for slot in range(SLOTS):
        found[slot, 1] = 0
    level = _IN_EVENT
    at += 1
    while True:
        at = skip_space(text, at)
        byte = peek(text, at)
        if byte == COMMA:  # stray ones too: Kineto has written them around empty args
            at += 1
            continue
        if byte == CLOSE_OBJECT:
            at += 1
            if level == _IN_EVENT:
                return at
            level = _IN_EVENT
            continue
        if byte != QUOTE:
            return _failure(text, at)
        end = string_end(text, at)
        colon = skip_space(text, end)
        if peek(text, colon) != COLON:
            return _failure(text, colon)
        slot = _slot(text, at, end, level)
        if slot == PHASE and found[PHASE, 1]:  # the text between two events is missing
            return BROKEN
        at = skip_space(text, colon + 1)
        byte = peek(text, at)
        if byte == OPEN_OBJECT and slot == ARGS:
            level = _IN_ARGS
            at += 1
            continue
        if byte in (OPEN_OBJECT, OPEN_LIST):
            end = nested_end(text, at, loose)
        elif byte == QUOTE:
            end = _loose_string_end(text, at, level) if loose else string_end(text, at)
        else:
            end = _garbage_end(text, at, level) if loose else bare_end(text, at)
        if end < 0:
            return end
        found[slot, 0], found[slot, 1] = at, end if end > at else 0
        at = skip_space(text, end)
        if not loose and peek(text, at) != COMMA and peek(text, at) != CLOSE_OBJECT:
            return _failure(text, at)


@part
def nested_end(text: Text, at: int, loose: bool) -> int:
    """Skip a list or an object. Brackets must match, or a lost one would swallow later events."""
    objects = 1  # a stack of bits under a leading one, set for each open object
    previous = COLON
    while True:
        at = skip_space(text, at)
        byte = peek(text, at)
        if byte == QUOTE:
            at = string_end(text, at)
            while peek(text, skip_space(text, at)) not in (COMMA, COLON, CLOSE_LIST, CLOSE_OBJECT, END):
                if not loose:
                    return BROKEN
                at = string_end(text, at - 1)
        elif byte in (OPEN_OBJECT, OPEN_LIST):
            if objects & 1 and previous != COLON:
                return BROKEN
            if objects >> NESTING:
                return TOO_DEEP
            objects = 2 * objects + (byte == OPEN_OBJECT)
            at += 1
        elif byte in (CLOSE_OBJECT, CLOSE_LIST):
            if objects & 1 != (byte == CLOSE_OBJECT):
                return BROKEN
            objects >>= 1
            at += 1
            if objects == 1:
                return at
        elif byte == END or (byte == COLON and not objects & 1):
            return _failure(text, at)
        else:
            at += 1
        previous = byte


@part
def _key_at(text: Text, at: int, level: int) -> bool:
    """Whether a key starts here. Outside args it must be one that the format defines."""
    if peek(text, at) != QUOTE:
        return False
    end = string_end(text, at)
    if peek(text, skip_space(text, end)) != COLON:
        return False
    return level == _IN_ARGS or _slot(text, at, end, level) != UNKNOWN


@part
def event_at(text: Text, at: int) -> bool:
    """Whether an event seems to start here, and not a value or the inside of a name."""
    if peek(text, at) != OPEN_OBJECT or not _key_at(text, skip_space(text, at + 1), _IN_EVENT):
        return False
    before = at - 1
    while peek(text, before) <= SPACE:
        before -= 1
    return peek(text, before) not in (COLON, QUOTE)


@part
def _value_can_end(text: Text, at: int, level: int) -> bool:
    while True:
        byte = peek(text, at)
        if byte == CLOSE_OBJECT:
            level -= 1
        elif byte > SPACE and byte != COMMA:
            break
        at += 1
    if level < _IN_EVENT:
        return level == _IN_EVENT - 1 and byte in (OPEN_OBJECT, CLOSE_LIST, END)
    return _key_at(text, at, level)


@part
def _loose_string_end(text: Text, at: int, level: int) -> int:
    while at < text.size:
        at += 1
        if peek(text, at) == QUOTE and _value_can_end(text, at + 1, level):
            return at + 1
        if event_at(text, at):
            return BROKEN
    return UNFINISHED


@part
def _garbage_end(text: Text, at: int, level: int) -> int:
    """Kineto has written uninitialised memory as a value in args. Elsewhere nothing is forgiven."""
    if level == _IN_EVENT:
        return bare_end(text, at)
    end = at
    while peek(text, at) not in (COMMA, CLOSE_OBJECT, OPEN_OBJECT, QUOTE, END):
        at += 1
        if peek(text, at - 1) > SPACE:
            end = at
    return end
