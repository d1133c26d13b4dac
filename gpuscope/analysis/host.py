"""What the host was doing: the ops, annotations and Python frames around each moment."""

import re
from dataclasses import replace

import numpy as np

from gpuscope.analysis.arrays import FOREVER, at, groups, named
from gpuscope.analysis.intervals import Intervals
from gpuscope.analysis.marks import ANY_MARK
from gpuscope.analysis.timeline import CallKind, HostCalls, Lane, Timeline
from gpuscope.jit import loop
from gpuscope.rules.stages import ENCLOSING
from gpuscope.trace import MISSING, Ints, Mask, SpanKind, Spans, Trace

# Frames that every call passes through, and so say nothing about whose call it is.
_PLUMBING = re.compile(
    r"^(<built-in|<frozen|<string>|nn\.Module|contextlib|functools|typing|threading)|(^|/)(torch|triton)/"
    r"|(^|/)(aiter/jit/|torch_guard\.py)"
)
_SLICES = r"^aten::(slice|narrow|select|split\w*|chunk|unbind|expand\w*|unfold|diagonal)$"
_AT_ONCE = 1 << 18  # rows of a lane, which can have millions: its temporary columns would set the peak


def describe_host(trace: Trace, calls: HostCalls, rank: int) -> tuple[HostCalls, Lane, Lane]:
    """The calls with their op and frame, and the lanes of operators and frames."""
    spans = trace.spans
    python = spans.kind == SpanKind.PYTHON
    python[python] = ~named(trace.strings, spans.name[python], _PLUMBING)
    labels = spans.kind != SpanKind.PYTHON
    # A mark names nothing, and neither does what lies around it: the time inside is the model's own.
    mute = labels.copy()
    mute[labels] = named(trace.strings, spans.name[labels], f"{ANY_MARK}|{ENCLOSING}")
    operators, operator = _flatten(spans, labels, mute, calls, rank)
    frames, frame = _flatten(spans, python, mute, calls, rank)
    launches = calls.start[calls.of_kind(CallKind.LAUNCH, CallKind.INLINE)]
    first, last = (np.searchsorted(launches, at(edge, operator)) for edge in (spans.start, spans.end))
    slices = spans.start[named(trace.strings, spans.name, _SLICES)]
    before = at(launches, np.searchsorted(launches, calls.start) - 1, 0)
    calls = replace(
        calls,
        operator=at(spans.name, operator),
        shapes=at(spans.shapes, operator),
        types=at(spans.dtypes, operator),
        frame=at(spans.name, frame),
        sole=(last - first == 1).astype(np.int8),
        after_slice=(np.searchsorted(slices, calls.start) > np.searchsorted(slices, before)).astype(np.int8),
    )
    return calls, operators, frames


def lane_of(spans: Spans, rank: int) -> Lane:
    return Lane.of(
        len(spans), start=spans.start, end=spans.end, name=spans.name, thread=spans.thread, rank=rank
    )


def enclosing(lane: Lane, moments: Lane | HostCalls, any_thread: bool = False) -> Ints:
    """For each moment's start, the outermost stretch of the lane that holds it on its rank and thread."""

    def by_thread(table: Lane | HostCalls) -> dict[tuple[int, ...], Ints]:
        keys = (table.rank,) if any_thread else (table.rank, table.thread)
        return {tuple(key[rows[0]] for key in keys): rows for rows in groups(*keys)}

    around, stretches = np.full(len(moments), MISSING), by_thread(lane)
    for key, mine in by_thread(moments).items():
        if (rows := stretches.get(key)) is not None:
            rows, times = rows[np.lexsort((-lane.end[rows], lane.start[rows]))], moments.start[mine]
            # The first stretch that ends after a time holds it, unless it has not begun.
            first = at(rows, np.searchsorted(np.maximum.accumulate(lane.end[rows]), times, "right"))
            around[mine] = np.where(at(lane.start, first, FOREVER) <= times, first, MISSING)
    return around


def launched_under(timeline: Timeline, chosen: Mask, any_thread: bool = False) -> Ints:
    """For each op, the outermost of the chosen `Timeline.spans` in which its launch began."""
    rows = np.flatnonzero(chosen)
    return at(at(rows, enclosing(timeline.spans.take(rows), timeline.calls, any_thread)), timeline.ops.launch)


def time_in(lane: Lane, pieces: Lane) -> Ints:
    """For each stretch of the lane, how much of it the pieces on its own thread cover."""
    covered = np.zeros(len(lane), np.int64)
    wanted = {
        (pieces.rank[rows[0]], pieces.thread[rows[0]]): Intervals.union(pieces.start[rows], pieces.end[rows])
        for rows in groups(pieces.rank, pieces.thread)
    }
    for first in range(0, len(lane), _AT_ONCE) if wanted else ():
        part = lane.take(slice(first, first + _AT_ONCE))
        for rows in groups(part.rank, part.thread):
            if union := wanted.get((part.rank[rows[0]], part.thread[rows[0]])):
                covered[first + rows] = union.overlap(part.start[rows], part.end[rows])
    return covered


def _flatten(spans: Spans, chosen: Mask, mute: Mask, calls: HostCalls, rank: int) -> tuple[Lane, Ints]:
    """The lane of innermost chosen spans, and the span around each call. `mute` ones leave a gap."""
    candidates = np.flatnonzero(chosen)
    around, lanes = np.full(len(calls), MISSING), []
    for group in groups(spans.thread[candidates]):
        rows = candidates[group]
        thread = spans.thread[rows[0]]
        start, end, owner = innermost(spans.start[rows], spans.end[rows])
        kept = ~mute[rows[owner]]
        start, end, owner = start[kept], end[kept], owner[kept]
        lanes.append(
            Lane.of(len(start), start=start, end=end, name=spans.name[rows[owner]], thread=thread, rank=rank)
        )
        mine = calls.thread == thread
        around[mine] = at(rows[owner], Intervals(start, end).holding(calls.start[mine]))
    return Lane.concat(lanes), around


def innermost(start: Ints, end: Ints) -> tuple[Ints, Ints, Ints]:
    """Cuts nested spans, parents first, into pieces: their starts, ends and spans."""
    pieces = np.empty((3, 2 * len(start)), np.int64)
    count = _cut(start, end, pieces, np.empty(len(start), np.int64))
    return pieces[0, :count], pieces[1, :count], pieces[2, :count]


@loop
def _cut(start: Ints, end: Ints, pieces: Ints, stack: Ints) -> int:
    count, depth, now = 0, 0, start[0]
    for row in range(len(start) + 1):
        while depth:
            top = stack[depth - 1]
            closes = row == len(start) or end[top] <= start[row]
            until = end[top] if closes else start[row]
            if until > now:
                pieces[0, count], pieces[1, count], pieces[2, count] = now, until, top
                count, now = count + 1, until
            if not closes:
                break
            depth -= 1
        if row < len(start):
            stack[depth], now = row, start[row]
            depth += 1
    return count
