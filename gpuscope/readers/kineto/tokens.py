"""JSON tokens in an array of bytes. Compiled into the scanner.

Only `peek` and `word` index the text, and both check the position, so that no input can make the
scanner read outside its buffer.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuscope.jit import inlined, part

Text = NDArray[np.uint8]

END = 256  # what `peek` gives outside the text
INVALID = -(1 << 63)  # a number that is absent, malformed or too large

QUOTE, BACKSLASH, COMMA, COLON, SPACE = b'"\\,: '
OPEN_OBJECT, CLOSE_OBJECT, OPEN_LIST, CLOSE_LIST = b"{}[]"
ZERO, NINE, POINT, MINUS, PLUS, LOWER_E, UPPER_E = b"09.-+eE"

_ONES = np.uint64(0x0101010101010101)
_HIGH_BITS = np.uint64(0x8080808080808080)
_QUOTES, _BACKSLASHES = _ONES * np.uint64(QUOTE), _ONES * np.uint64(BACKSLASH)
_BYTE_INDEXES = np.uint64(0x0001020304050607)
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_FULL = 9 * 10**17  # one more digit could overflow


@inlined
def peek(text: Text, at: int) -> Any:
    return np.int64(text[np.uint64(at)]) if np.uint64(at) < np.uint64(text.size) else END


@inlined
def word(text: Text, at: int) -> np.uint64:
    """Eight bytes, the first lowest, with zeros past the end. LLVM makes one load of the first loop."""
    value = np.uint64(0)
    if 0 <= at <= text.size - 8:
        for k in range(8):
            value |= np.uint64(text[np.uint64(at + k)]) << np.uint64(8 * k)
    else:
        for k in range(min(text.size - at, 8)):
            value |= np.uint64(peek(text, at + k) & 255) << np.uint64(8 * k)
    return value


@inlined
def word_before(text: Text, at: int, end: int) -> np.uint64:
    """Like `word`, with zeros from `end` on."""
    return word(text, at) & (~np.uint64(0) >> np.uint64(64 - 8 * min(end - at, 8)))


@inlined
def digest(text: Text, start: int, end: int, seed: int) -> np.uint64:
    value = np.uint64(2 * (end - start) + seed + 1) * _MIXER
    while start < end:
        value = (value ^ (value >> np.uint64(32)) ^ word_before(text, start, end)) * _MIXER
        start += 8
    return value


@inlined
def skip_space(text: Text, at: int) -> int:
    """Control bytes count as space: a crash can leave a run of zeros in a file."""
    while peek(text, at) <= SPACE:
        at += 1
    return at


@inlined
def string_end(text: Text, at: int) -> int:
    """The position after the string that opens at `at`, or one past the text if it never closes."""
    at += 1
    while at < text.size:
        eight = word(text, at)
        quotes, slashes = eight ^ _QUOTES, eight ^ _BACKSLASHES
        hits = (((quotes - _ONES) & ~quotes) | ((slashes - _ONES) & ~slashes)) & _HIGH_BITS
        if not hits:
            at += 8
            continue
        lowest = (hits & (~hits + np.uint64(1))) >> np.uint64(7)
        at += int(np.int64((lowest * _BYTE_INDEXES) >> np.uint64(56)))
        if peek(text, at) == QUOTE:
            return at + 1
        at += 2
    return text.size + 1


@inlined
def bare_end(text: Text, at: int) -> int:
    """The end of a number, or of any other bare word: `true`, but also `inf` and `-nan(ind)`."""
    while True:
        byte = peek(text, at)
        if not MINUS <= byte <= NINE and (
            byte <= QUOTE or byte in (COMMA, COLON, CLOSE_OBJECT, CLOSE_LIST, OPEN_OBJECT, OPEN_LIST, END)
        ):
            return at
        at += 1


@part
def decimal(text: Text, at: int, end: int, shift: int) -> int:
    """The number in text[at:end], quoted or not, times 10**shift and rounded. No float is involved."""
    if peek(text, at) == QUOTE:
        at, end = at + 1, end - 1
    negative = peek(text, at) == MINUS
    at += negative
    first, value, dropped, in_fraction = at, 0, -1, False
    while at < end:
        byte = peek(text, at)
        if ZERO <= byte <= NINE:
            if value < _FULL:
                value = value * 10 + (byte - ZERO)
                shift -= in_fraction
            else:
                dropped = byte - ZERO if dropped < 0 else dropped
                shift += not in_fraction
        elif byte == POINT and not in_fraction:
            in_fraction = True
        else:
            break
        at += 1
    if at == first + in_fraction:
        return INVALID
    if at < end:
        exponent = _exponent(text, at, end)
        if exponent == INVALID:
            return INVALID
        shift += exponent
    while shift > 0 and value:
        if value >= _FULL:
            return INVALID
        value, shift = value * 10, shift - 1
    while shift < 0 and (value or dropped > 0):
        value, dropped, shift = value // 10, value % 10, shift + 1
    value += dropped >= 5
    return -value if negative else value


@part
def _exponent(text: Text, at: int, end: int) -> int:
    if peek(text, at) not in (LOWER_E, UPPER_E):
        return INVALID
    sign = peek(text, at + 1)
    at += 2 if sign in (MINUS, PLUS) else 1
    value = 0 if at < end else INVALID
    while at < end:
        if not ZERO <= peek(text, at) <= NINE:
            return INVALID
        value = min(value * 10 + (peek(text, at) - ZERO), 1 << 40)
        at += 1
    return -value if sign == MINUS and value > 0 else value


@part
def product(text: Text, at: int, end: int) -> int:
    """The product of a list of sizes, such as a launch grid."""
    if peek(text, at) == QUOTE:
        at += 1
    if peek(text, at) != OPEN_LIST:
        return INVALID
    value = 1
    while at < end and peek(text, at) != CLOSE_LIST:
        start = skip_space(text, at + 1)
        at = string_end(text, start) if peek(text, start) == QUOTE else bare_end(text, start)
        size = decimal(text, start, at, 0)
        if size <= 0 or size > (1 << 62) // value:
            return INVALID
        value *= size
        at = skip_space(text, at)
    return value
