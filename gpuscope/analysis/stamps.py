"""Checks a trace's device times against each other and the host's, and mends what it can.

A stream runs its ops in order, after their launch and before the wait that awaits them. Where the
stamps clearly say otherwise, they are wrong. The host's clock is the one that moves, so that the
device's durations and totals stay as recorded.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from gpuscope.analysis.arrays import FOREVER, NEVER, at, codes, max_by
from gpuscope.analysis.bursts import in_bursts
from gpuscope.analysis.clock import Clock
from gpuscope.analysis.deadlines import EVERY_LANE, Queues, Waits
from gpuscope.analysis.device_clock import find_lead
from gpuscope.analysis.overruns import mended_ends, over_later_ops, past_the_recording, past_waits
from gpuscope.rules import Rules
from gpuscope.trace import Finding, Ints, Mask, Trace
from gpuscope.units import count, duration, percent

# An op stamped this far from where it can have run is a stray, and no effect of a clock.
_STRAY_NS = 1_000_000
_LATE_NS = 100_000
# More strays than this share of the ops, or lateness than this share of the time, leave no step to trust.
_MOST_STRAYS, _MOST_LATENESS = 0.1, 0.05
_FEWEST_WAITS = 3
_AGAIN = "Record again, with fewer steps. If it recurs, update the profiler, and CUDA or ROCm."


@dataclass(frozen=True)
class Stamps:
    host_clock: Clock = field(default_factory=Clock)  # what was applied to the host's times
    usable: bool = True


def mend_stamps(trace: Trace, rules: Rules) -> tuple[Trace, Stamps]:
    if not len(trace.ops):
        return trace, Stamps()
    queues = Queues(trace)
    if (wrong := over_later_ops(queues)).any():
        queues = _shorten(queues, wrong, "over later ops on the same stream")
    if (wrong := past_the_recording(queues, rules)).any():
        queues = _shorten(queues, wrong, "long past the end of the recording")
    clock = find_lead(queues)
    if clock is None and len(broken := _broken(queues)):
        deadline = queues.deadlines(broken)
        if (wrong := past_waits(queues, deadline)).any():
            queues = _shorten(queues, wrong, "long past a sync that awaited it", deadline)
            clock = find_lead(queues)
    if clock:
        return _move_host(queues.trace, clock), Stamps(host_clock=clock)
    trace, usable = _judge_the_rest(queues)
    return trace, Stamps(usable=usable)


def _shorten(queues: Queues, wrong: Mask, claim: str, deadline: Ints | None = None) -> Queues:
    ops = queues.trace.ops
    deadline = ops.end if deadline is None else deadline
    longest = duration(int((ops.end - ops.start)[wrong].max()))
    message = (
        f"{count(int(wrong.sum()), 'op claims', 'ops claim')} to run for up to {longest}, {claim}. Such an "
        "op is taken to end as the next one starts, or after its usual time."
    )
    trace = replace(queues.trace, ops=replace(ops, end=mended_ends(queues, wrong, deadline)))
    return Queues(_noted(trace, "impossible_times", message))


def _move_host(trace: Trace, clock: Clock) -> Trace:
    calls, spans = trace.calls, trace.spans
    first, last = (clock.shift_at(int(time)) for time in (calls.start[0], calls.start[-1]))
    lead = max(first, last, key=abs)
    drift = f", and drifts by {abs(clock.rate) * 1e6:,.0f} ppm" * bool(clock.rate)
    message = (
        f"The GPU's clock is {'up to ' * bool(drift)}{duration(abs(lead))} "
        f"{'ahead of' if lead > 0 else 'behind'} the host's{drift}. The host's times were moved to match, "
        "so launch latency is an estimate."
    )
    moved = replace(
        trace,
        calls=replace(calls, start=clock(calls.start), end=clock(calls.end)),
        spans=replace(spans, start=clock(spans.start), end=clock(spans.end)),
    )
    return _noted(moved, "clock_skew", message, "Record a shorter window if launch latency matters.")


def _broken(queues: Queues) -> Waits:
    """Waits that returned well before their work is said to have ended."""
    waits, ops = queues.waits, queues.trace.ops
    late = (queues.done != NEVER) & (queues.done - waits.end > _LATE_NS)
    guessed = np.flatnonzero(late & (waits.certain == 0))
    if not len(guessed):
        return waits.take(late)
    # Whatever a sync awaited, it cannot block and return while a GPU with queued work does nothing.
    start, end = waits.start[guessed], waits.end[guessed]
    pending = at(np.minimum.accumulate(queues.queued[::-1])[::-1], np.searchsorted(ops.start, end), FOREVER)
    unreleased = (queues.busy.overlap(start, end + _LATE_NS) == 0) & (pending <= start)
    # At the start of a file, a few may have awaited work that was launched before it.
    if unreleased.sum() < _FEWEST_WAITS:
        unreleased &= start > ops.end[np.argmax(queues.lane == np.argmax(np.bincount(queues.lane)))]
    late[guessed] = unreleased
    return replace(waits, lane=np.where(waits.certain, waits.lane, EVERY_LANE)).take(late)


def _judge_the_rest(queues: Queues) -> tuple[Trace, bool]:
    """What no clock and no wrong duration explains. A few strays are set aside; more leave nothing usable."""
    trace, ops, broken = queues.trace, queues.trace.ops, _broken(queues)
    strays, message = _early_strays(queues), ""
    if len(broken):
        deadline = queues.deadlines(broken)
        late = np.flatnonzero(ops.end - deadline > _LATE_NS)
        lateness = (ops.end - deadline)[late]
        message = (
            f"{count(len(late), 'op')} ({percent(len(late) / len(ops))}) ended up to "
            f"{duration(int(lateness.max()))} after a sync that awaited them, which no steady clock explains."
        )
        # On a GPU that looks busy at that moment, one such sync may have been for another device.
        idle = queues.busy.holding(deadline[late]) < 0
        far = idle & (ops.start[late] - deadline[late] > _STRAY_NS)
        wait = codes(deadline[late[~far]])
        worst = max_by(wait, lateness[~far], int(wait.max(initial=-1)) + 1)
        span = int(ops.end.max() - ops.start[0])
        wanders = len(worst) >= _FEWEST_WAITS and worst.sum() > max(_MOST_LATENESS * span, _STRAY_NS)
        if wanders or far.sum() > _MOST_STRAYS * len(ops):
            return _withheld(trace, message), False
        strays[late[far]] = True
    if (burst := in_bursts(queues)).mean() > _MOST_STRAYS:
        message = (
            f"{count(int(burst.sum()), 'op')} ({percent(burst.mean())}) are stamped in bursts: late, on an "
            "idle GPU, and far shorter than the same kernels elsewhere."
        )
        return _withheld(trace, message), False
    strays |= burst
    if strays.any():
        message = (
            f"Set aside {count(int(strays.sum()), 'op')} stamped long before their launch, or long after "
            "they can have run. That work is in no total, so go by the median step."
        )
        return _noted(_without(trace, strays), "impossible_times", message), True
    return (
        _noted(trace, "impossible_times", f"{message} They are kept as recorded.") if message else trace
    ), True


def _early_strays(queues: Queues) -> Mask:
    """Ops stamped before their launch, and before others that were ahead of them on their stream."""
    ops = queues.trace.ops
    strays: Mask = queues.called > ops.start + _STRAY_NS
    for rows in queues.lanes if strays.any() else ():
        called = np.where(queues.called[rows] == NEVER, FOREVER, queues.called[rows])
        strays[rows] &= np.minimum.accumulate(called[::-1])[::-1] < called
    strays &= strays.mean() <= _MOST_STRAYS
    return strays


def _without(trace: Trace, gone: Mask) -> Trace:
    messages = trace.messages.take(~gone[trace.messages.op])
    rows = np.cumsum(~gone) - 1
    return replace(trace, ops=trace.ops.take(~gone), messages=replace(messages, op=rows[messages.op]))


def _withheld(trace: Trace, message: str) -> Trace:
    return _noted(trace, "impossible_times", f"{message} Step times, verdicts and advice are withheld.")


def _noted(trace: Trace, code: str, message: str, remedy: str = _AGAIN) -> Trace:
    return replace(trace, findings=(*trace.findings, Finding(code, message, remedy)))
