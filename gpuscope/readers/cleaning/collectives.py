"""Message sizes, and messages for traces that hold only a range such as "nccl:all_reduce"."""

import math
import re
from dataclasses import replace

import numpy as np

from gpuscope.readers.cleaning.assemble import by_name
from gpuscope.readers.cleaning.nesting import around_launches
from gpuscope.readers.cleaning.text import json_list
from gpuscope.trace import MISSING, Ints, Messages, OpKind, Trace

MOST_ELEMENTS = 1 << 56

# A collective's range can also launch copies and reductions of its own, which carry no message.
TRANSFER = re.compile(r"[nr]ccl|msccl|oneccl", re.IGNORECASE)

# torch's scalar types, as ScalarType and C++ spell them. Quantised and packed types are left out.
_TYPES = {
    1: r"bool|byte|char|(un)?signed char|float8_\w+|u?int8(_t)?",
    2: r"half|bfloat16|short( unsigned)?( int)?|u?int16(_t)?",
    4: r"float|(unsigned )?int|u?int32(_t)?|complexhalf|complex<c10::half>",
    8: r"double|long( long)?( unsigned)?( int)?|u?int64(_t)?|complexfloat|complex<float>",
    16: r"complexdouble|complex<double>",
}


def type_bytes(name: str) -> int:
    name = name.lower().removeprefix("c10::")
    return next((width for width, pattern in _TYPES.items() if re.fullmatch(pattern, name)), MISSING)


def message_bytes(elements: Ints, width: Ints) -> Ints:
    return np.where((elements >= 0) & (width > 0), elements * width, MISSING)


def with_annotated_messages(draft: Trace) -> Trace:
    strings, ops = draft.strings, draft.ops
    # A search that ignores case is slow on many long names.
    wanted = by_name(strings, ops.name, lambda name: "ccl" in name.lower() and TRANSFER.search(name))
    wanted &= ops.kind == OpKind.KERNEL.value
    wanted[draft.messages.op] = False
    if not wanted.any():
        return draft
    rows = np.flatnonzero(wanted)
    marks = draft.spans.take(by_name(strings, draft.spans.name, lambda name: name.startswith("nccl:")))
    holder = around_launches(marks, draft.calls, ops.correlation[rows])
    rows, marks = rows[holder >= 0], marks.take(holder[holder >= 0])
    distinct, which = np.unique(np.c_[marks.name, marks.shapes, marks.dtypes], axis=0, return_inverse=True)
    text = [*strings, ""]  # MISSING indexes the last
    names = [text[name].removeprefix("nccl:") for name in distinct[:, 0]]
    sizes = np.array([_input_bytes(text[shapes], text[dtypes]) for _, shapes, dtypes in distinct], np.int64)
    found = Messages.of(
        len(rows), op=rows, collective=len(strings) + which.ravel(), bytes_in=sizes[which.ravel()]
    )
    return replace(draft, strings=strings + names, messages=Messages.concat([draft.messages, found]))


def _input_bytes(shapes: str, dtypes: str) -> int:
    shape, dtype = ((json_list(text) or [None])[0] for text in (shapes, dtypes))
    if not isinstance(shape, list) or not isinstance(dtype, str) or len(shape) > 64:
        return MISSING
    if not all(type(size) is int and 0 <= size < MOST_ELEMENTS for size in shape):
        return MISSING
    elements: int = math.prod(shape)
    return elements * type_bytes(dtype) if elements < MOST_ELEMENTS and type_bytes(dtype) > 0 else MISSING
