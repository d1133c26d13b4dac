"""Stretches in which a thread that launches work shows no sign of doing anything. It may be waiting."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from gpuscope.analysis.arrays import at, groups, named, run_starts
from gpuscope.analysis.intervals import Intervals
from gpuscope.analysis.timeline import Timeline
from gpuscope.replay.profiler import Overhead
from gpuscope.trace import Int8, Int64, Ints, SpanKind, Table, Trace

# Blocking and waking a thread takes about this long, so a shorter silence hides no wait that matters.
_SHORTEST_NS = 50_000
_WAITING_FRAME = (
    r"^<built-in (method|function) (acquire|wait|e?poll|select|sleep|sched_yield|recv\w*)\b"
    r"|\): (wait\w*|acquire_read|poll|select)$"
)


class Sign(IntEnum):
    """What shows that a silence is a wait."""

    NONE = 0
    FRAME = 1  # a Python frame that blocks
    COLLECTIVE = 2  # gloo's span, on a thread of its own


@dataclass(frozen=True, eq=False)
class Silences(Table):
    """At most one in the host's time before each call. Its ends are counted back from that call's start."""

    call: Int64
    opens_ns: Int64
    closes_ns: Int64
    sign: Int8
    profiler_before: Int64  # the profiler's part of the work on either side
    profiler_after: Int64


def find_silences(trace: Trace, timeline: Timeline, overhead: Overhead, gaps: Intervals) -> Silences:
    """`gaps` has a row for each call: the host's time that leads up to it."""
    calls = timeline.calls
    launching = np.isin(calls.thread, calls.thread[timeline.fan_out > 0])
    long = np.flatnonzero(launching & (gaps.end - gaps.start >= _SHORTEST_NS))
    if timeline.on_cpu or not len(long):
        return Silences.of()
    found = []
    for group in groups(calls.thread[long]):
        rows = long[group]
        own = Intervals(gaps.start[rows], gaps.end[rows])
        for sign, each in _candidates(trace, overhead, int(calls.thread[rows[0]]), own).items():
            call = at(rows, own.holding(each.start))
            whole = (call >= 0) & (each.end <= gaps.end[call])
            found.append((call[whole], each.start[whole], each.end[whole], np.full(whole.sum(), sign)))
    call, start, end, signs = map(np.concatenate, zip(*found, strict=True))
    order = np.lexsort((start - end, -signs, call))
    best = order[run_starts(call[order])]
    call, start, end, thread = call[best], start[best], end[best], calls.thread[call[best]]
    return Silences.of(
        len(call),
        call=call,
        opens_ns=gaps.end[call] - start,
        closes_ns=gaps.end[call] - end,
        sign=signs[best],
        profiler_before=overhead.between(thread, gaps.start[call], start),
        profiler_after=overhead.between(thread, end, gaps.end[call]),
    )


def _candidates(trace: Trace, overhead: Overhead, thread: int, gaps: Intervals) -> dict[Sign, Intervals]:
    spans = trace.spans
    stamps: Ints = np.sort(
        np.concatenate((gaps.start, gaps.end, *(each.stamps for each in overhead.events[thread])))
    )
    quiet = np.flatnonzero(np.diff(stamps) >= _SHORTEST_NS)
    frames = np.flatnonzero((spans.kind == SpanKind.PYTHON) & (spans.end - spans.start >= _SHORTEST_NS))
    frames = frames[
        (spans.thread[frames] == thread) & named(trace.strings, spans.name[frames], _WAITING_FRAME)
    ]
    gloo = np.flatnonzero(spans.kind == SpanKind.ANNOTATION)
    gloo = gloo[named(trace.strings, spans.name[gloo], "^gloo:")]
    return {
        Sign.NONE: Intervals(stamps[quiet], stamps[quiet + 1]),
        Sign.FRAME: Intervals(spans.start[frames], spans.end[frames]),
        Sign.COLLECTIVE: Intervals(spans.start[gloo], spans.end[gloo]),
    }
