"""Cuts a rank's ops into steps, by their launches and never by their own times."""

from dataclasses import replace

import numpy as np

from gpuscope.analysis.arrays import (
    FOREVER,
    NEVER,
    at,
    codes,
    groups,
    marked,
    max_by,
    min_by,
    sum_by,
)
from gpuscope.analysis.idle import awaits_missing_work, freak_launches
from gpuscope.analysis.intervals import Intervals
from gpuscope.analysis.layers import attention_blocks
from gpuscope.analysis.marks import Mark
from gpuscope.analysis.pauses import adopt_loose_ops, find_pauses
from gpuscope.analysis.repetition import find_repeats, group_repeats
from gpuscope.analysis.timeline import PHASES, SYNCS, HostCalls, Phase, Steps, Work
from gpuscope.rules import Kernel, Role
from gpuscope.trace import MISSING, Ints, Mask, Trace

# A first step that is this much slower than its like was still warming up; less will do if it loaded kernels.
_WARM_UP, _WARM_UP_LOADING = 2, 1.2


def find_steps(
    trace: Trace, ops: Work, calls: HostCalls, marks: list[Mark], kernels: dict[int, Kernel]
) -> tuple[Work, HostCalls, Steps]:
    bounds = Intervals(
        np.array([m.start for m in marks], np.int64), np.array([m.end for m in marks], np.int64)
    )
    step = at(bounds.holding(calls.start), ops.launch)
    if (step == MISSING).all():
        marks, step = [], _steps_by_repetition(ops, calls)
    used = np.unique(step[step != MISSING])
    ops = replace(ops, step=np.where(step == MISSING, MISSING, np.searchsorted(used, step)).astype(np.int32))
    steps = Steps.of(len(used), rank=trace.rank or 0, phase=PHASES.index(Phase.UNKNOWN))
    if not len(steps):
        return ops, replace(calls, step=np.full(len(calls), MISSING, np.int32)), steps
    if marks:
        marks, bounds = [marks[i] for i in used], Intervals(bounds.start[used], bounds.end[used])
        steps = replace(
            steps,
            phase=np.array([PHASES.index(m.batch.phase) for m in marks], np.int8),
            tokens=np.array([m.batch.tokens or MISSING for m in marks], np.int64),
            requests=np.array([m.batch.requests or MISSING for m in marks], np.int64),
            mark=np.array([m.name for m in marks], np.int32),
        )
    else:
        bounds = _launch_bounds(ops, calls, len(steps))

    senders = [name for name, kernel in kernels.items() if kernel.collective == "send_recv"]
    paused = find_pauses(trace, ops, steps, bounds, np.isin(ops.name, senders))
    if marks:
        step = adopt_loose_ops(trace, ops, calls, bounds, paused)
        if steps.of_phase(Phase.UNKNOWN)[-1]:  # what follows a loop is no part of it
            step = np.where(at(calls.start, ops.launch) >= bounds.end[-1], MISSING, step)
        ops = replace(ops, step=step.astype(np.int32))
        launched = _launch_bounds(ops, calls, len(steps))
        bounds = Intervals(np.minimum(bounds.start, launched.start), np.maximum(bounds.end, launched.end))
    else:
        bounds = Intervals(bounds.start, np.append(bounds.start[1:], bounds.end[-1]))
    calls = replace(calls, step=bounds.holding(calls.start).astype(np.int32))
    steps = _time_steps(steps, ops, calls, paused)
    return ops, calls, replace(steps, warm_up=_warm_up(steps, ops, calls).astype(np.int8))


def _steps_by_repetition(ops: Work, calls: HostCalls) -> Ints:
    rows = ops.in_order
    bounds = find_repeats(ops.name[rows], (ops.duration + 1)[rows], fewest=2)
    # Syncs before the repeats, as in loading the weights, say nothing about them.
    launches = ops.launch[rows[bounds[0] : bounds[-1]]] if len(bounds) else bounds
    syncs = calls.of_kind(*SYNCS)[launches[launches != MISSING].min(initial=len(calls)) :].sum()
    if syncs < len(bounds) - 2:
        bounds = group_repeats(ops.name[rows], bounds, ops.plays(Role.DENSE_GEMM)[rows])
    step = Intervals(bounds[:-1], bounds[1:]).holding(ops.order)
    repeats = len(bounds) - 1
    if repeats > 0:
        # One pass through a model repeats too. Its units are layers: few attention blocks, no sync.
        blocks = int((step[attention_blocks(ops)] != MISSING).sum())
        few_syncs = syncs < repeats - 1
        # A graph replay is whole steps, however often its kernels repeat.
        graphs = len(np.unique(ops.launch[(step != MISSING) & (ops.launch != MISSING)]))
        if not ((0 < blocks <= 2 * repeats and few_syncs) or 0 < graphs < repeats):
            return step
    return np.zeros(len(ops), np.int64) if len(attention_blocks(ops)) > 1 else np.full(len(ops), MISSING)


def _launch_bounds(ops: Work, calls: HostCalls, size: int) -> Intervals:
    """Each step's host time, from its first launch to its last."""
    known = ops.launch != MISSING
    first = min_by(ops.step[known], calls.start[ops.launch[known]], size)
    last = max_by(ops.step[known], calls.end[ops.launch[known]], size)
    start = np.minimum.accumulate(first[::-1])[::-1]
    return Intervals(start, np.maximum(last, start))


def _time_steps(steps: Steps, ops: Work, calls: HostCalls, paused: Mask) -> Steps:
    size, rows = len(steps), np.arange(len(ops))
    # A side stream can run a step's first ops while the step before is still on the main one.
    stream = codes(ops.device, ops.stream)
    computing = np.where(ops.plays(Role.COMMUNICATION, Role.COPY), 0, ops.duration)
    main = stream == np.argmax(np.bincount(stream, computing))
    busy_until = np.append(NEVER, max_by(ops.step[main], rows[main], size)[:-1])
    earliest = min_by(ops.step, rows, size)
    first = min_by(np.where(rows > at(busy_until, ops.step), ops.step, MISSING), rows, size)
    first = np.where(first == FOREVER, earliest, first)

    waiting = awaits_missing_work(ops, calls) & main
    resumed = min_by(ops.step[waiting], rows[waiting], size)
    skipped = np.where(resumed == FOREVER, 0, at(ops.begin, resumed) - ops.begin[first]).clip(0)
    first = np.where(skipped > 0, resumed, first)

    start, own_end = ops.begin[first], max_by(ops.step, ops.finish, size)
    ends_last = ops.finish == at(own_end, ops.step)
    last = max_by(ops.step[ends_last], rows[ends_last], size)
    direct = (~paused[:-1] | (start[1:] <= own_end[:-1])) & (start[1:] > start[:-1])
    next_op = np.append(np.where(direct, first[1:], MISSING), MISSING)
    end = at(ops.begin, next_op, own_end)
    return replace(
        steps,
        start=start,
        end=end,
        first_op=first,
        last_op=last,
        after_op=busy_until.clip(MISSING),
        next_op=next_op,
        skipped_ns=skipped,
        idle_ns=np.append((start[1:] - end[:-1]).clip(0), 0),
    )


def _warm_up(steps: Steps, ops: Work, calls: HostCalls) -> Mask:
    """The first step, where it does the same work as later ones and takes far longer."""
    duration = steps.end - steps.start
    busy = sum_by(ops.step, ops.duration, len(steps))
    like = next(groups(steps.phase, steps.tokens), np.empty(0, np.int64))[1:]
    loading = (freak_launches(ops, calls) & (calls.step == 0)).any()
    slow = len(like) >= 2 and duration[0] > (_WARM_UP_LOADING if loading else _WARM_UP) * np.median(
        duration[like]
    )
    more_work = slow and busy[0] > _WARM_UP * np.median(busy[like])
    return marked(np.array([0] if slow and not more_work else [], np.int64), len(steps))
