"""Finds ops whose duration cannot be true, and gives each an end that can."""

import numpy as np
import pandas as pd

from gpuscope.analysis.arrays import FOREVER, at, codes, marked, run_starts
from gpuscope.analysis.deadlines import Queues
from gpuscope.rules import Role, Rules, Trait
from gpuscope.trace import MISSING, Floats, Ints, Mask, OpKind

# Dependent launch lets an op start long before the one ahead of it ends, but not end long before it.
_OUTLASTS_NS = 200_000
_PAST_WAIT_NS = 1_000_000
_UNUSUAL = 5
# With no other op of its name to compare, a shorter one might be real.
_NO_KERNEL_NS = 100_000_000


def over_later_ops(queues: Queues) -> Mask:
    """Ops that outlast one launched later on their stream. A graph's branches share a launch, and may."""
    ops, suspects = queues.trace.ops, []
    for rows in queues.lanes:
        end = ops.end[rows]
        if ops.stream[rows[0]] == MISSING or not (end[:-1] - end[1:] > _OUTLASTS_NS).any():
            continue
        rows = rows[ops.correlation[rows] != MISSING]
        rows = rows[np.argsort(ops.correlation[rows], kind="stable")]
        opens = run_starts(ops.correlation[rows])
        later = at(np.flatnonzero(opens), np.cumsum(opens), len(rows))
        first_end = at(np.minimum.accumulate(ops.end[rows][::-1])[::-1], later, FOREVER)
        covers = (ops.start[rows] < first_end) & (ops.end[rows] - first_end > _OUTLASTS_NS)
        suspects.append(rows[covers])
    found = marked(np.concatenate([ops.start[:0], *suspects]), len(ops))
    if not found.any():
        return found
    # Where ops of their usual length overlap too, several real streams are reported as one.
    usual = found & ((ops.end - ops.start) <= _UNUSUAL * usual_ns(queues, found))
    mask: Mask = found & _unusual(queues, found) & ~np.isin(queues.lane, queues.lane[usual])
    return mask


def past_waits(queues: Queues, deadline: Ints) -> Mask:
    """Ops that began in time, and spend most of their duration after the wait that awaited them.

    A hung collective is none of these, since the wait for it never returns.
    """
    ops = queues.trace.ops
    found: Mask = (ops.start < deadline) & (
        ops.end - deadline > np.maximum(deadline - ops.start, _PAST_WAIT_NS)
    )
    return found & _unusual(queues, found) if found.any() else found


def past_the_recording(queues: Queues, rules: Rules) -> Mask:
    """Ops of a hundred times their usual length that outlast all else, though the program went on."""
    trace, ops = queues.trace, queues.trace.ops
    last = max(ops.start[-1], trace.calls.end.max(initial=ops.start[-1]))
    found: Mask = ops.end > last + _NO_KERNEL_NS
    if not found.any():
        return found
    went_on = max(ops.start[-1], queues.waits.end.max(initial=ops.start[-1]))
    found &= (ops.start < went_on) & (ops.end - ops.start > 100 * usual_ns(queues, found))
    for name in np.unique(ops.name[found]):
        kernel = rules.kernel(trace.strings[name])
        if kernel.role == Role.COMMUNICATION or Trait.EXCHANGES in kernel.traits:  # it may truly hang
            found[ops.name == name] = False
    found &= ops.kind != OpKind.GRAPH  # it may hold a collective
    return found


def mended_ends(queues: Queues, wrong: Mask, deadline: Ints) -> Ints:
    """An op takes its usual time, or until the next on its stream if that was waiting and came soon."""
    ops, following = queues.trace.ops, np.full(len(wrong), MISSING)
    for rows in queues.lanes:
        following[rows[:-1]] = rows[1:]
    rows, end = np.flatnonzero(wrong), ops.end.copy()
    after, start = following[rows], ops.start[rows]
    latest = np.minimum.reduce([end[rows], at(ops.start, after, FOREVER), deadline[rows]])
    usual = usual_ns(queues, wrong)[rows]
    likely = np.where(np.isnan(usual), latest, start + np.nan_to_num(usual).astype(np.int64))
    # In a graph that hops streams, the next op on this one may come much later.
    waiting = (at(queues.queued, after, FOREVER) <= likely) & (latest - likely <= likely - start)
    end[rows] = np.maximum(np.where(waiting, latest, np.minimum(likely, latest)), start)
    return end


def usual_ns(queues: Queues, suspect: Mask) -> Floats:
    """For each op, the median duration of the others of its name and, for a copy, its size."""
    ops = queues.trace.ops
    unknown = suspect | ((ops.kind == OpKind.COPY) & (ops.bytes == MISSING))
    durations = pd.Series(np.where(unknown, np.nan, ops.end - ops.start))
    usual: Floats = durations.groupby(codes(ops.name, ops.bytes)).transform("median").to_numpy()
    return usual


def _unusual(queues: Queues, suspect: Mask) -> Mask:
    ops = queues.trace.ops
    usual = usual_ns(queues, suspect)
    mask: Mask = ops.end - ops.start > np.where(np.isnan(usual), _NO_KERNEL_NS, _UNUSUAL * usual)
    return mask
