"""Launch overhead in its four parts: in total, by kernel and by the op that launched."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gpuscope.analysis.arrays import at, by_key, median, named, sum_by
from gpuscope.analysis.frames import texts
from gpuscope.analysis.intervals import Intervals
from gpuscope.analysis.timeline import CallKind, Texts, Timeline
from gpuscope.trace import MISSING, Ints, Mask, OpKind

# A kernel shorter than this takes about as long as launching it.
SHORT_KERNEL_NS = 10_000
PROFILER_WORK = r"^(Activity Buffer Request|Buffer Flush|Instrumentation)"
_PARTS = ["call_ns", "latency_ns", "gap_ns", "starved_ns"]


@dataclass(frozen=True, eq=False)
class Launches:
    """Sums over all ranks. Without launch records, the parts that need them are None."""

    calls: int
    graph_calls: int
    call_ns: int | None  # host time in launch calls, whether or not the device waited
    latency_ns: int | None  # from a launch onto an idle device until its op starts
    gap_ns: int  # idle time between ops that were already queued
    starved_ns: int | None  # idle time before the next op was launched
    profiler_ns: int | None  # the profiler's own work inside launch calls; not part of call_ns
    median_call_ns: int | None
    short_kernels: int
    short_kernel_ns: int
    median_queue_depth: int | None
    max_queue_depth: int | None
    idle_ns: dict[str, int | None]
    by_kernel: pd.DataFrame
    by_op: pd.DataFrame


def launch_overhead(timeline: Timeline, in_window: Mask, opens: Mask) -> Launches:
    """`opens` marks the ops that begin the window: idle time before them lies outside it."""
    ops, calls = timeline.ops, timeline.calls
    rows = np.flatnonzero(in_window)
    launch, inside = ops.launch[rows], ~opens[rows]
    own = timeline.operators.take(named(timeline.strings, timeline.operators.name, PROFILER_WORK))
    profiler = np.zeros(len(calls), np.int64)
    calls_of = by_key(calls.rank) if len(own) else {}
    for rank, work in by_key(own.rank).items():
        mine, spans = calls_of.get(rank, work[:0]), own.take(work)
        profiler[mine] = Intervals.union(spans.start, spans.end).overlap(calls.start[mine], calls.end[mine])
    # A blocking copy's call is a wait, not a launch.
    launching = calls.of_kind(CallKind.LAUNCH, CallKind.GRAPH_LAUNCH)
    shares = sum_by(launch, np.ones(len(rows)), len(calls))
    counted = launching & (shares > 0)
    call_ns = (calls.duration - profiler) * counted
    each, rest = np.divmod(call_ns, np.maximum(shares, 1))

    table = {
        "count": np.ones(len(rows), np.int64),
        "total_ns": ops.duration[rows],
        "running_ns": (ops.finish - ops.begin)[rows],
        "call_ns": at(each, launch, 0) + at(rest, launch, 0) * (at(calls.first_op, launch) == rows),
        "latency_ns": ops.latency_ns[rows] * inside,
        "gap_ns": ops.gap_ns[rows] * inside,
        "starved_ns": ops.starved_ns[rows] * inside,
    }
    names, roles, kind = timeline.by_kernel(rows)
    operator = texts(timeline.strings, at(calls.operator, launch))
    waits = np.cumsum(~launching)
    # The host was itself waiting for the device if it made a blocking call since its last launch.
    last_launch = np.append(
        MISSING, np.maximum.accumulate(np.where(launching, np.arange(len(calls)), MISSING))
    )
    after_sync = at(waits - ~launching - at(waits, last_launch[:-1], 0) > 0, launch, False)
    short = (ops.kind[rows] == OpKind.KERNEL) & (ops.duration[rows] < SHORT_KERNEL_NS)
    depth, linked = ops.depth[rows][launch != MISSING], bool((launch != MISSING).any())
    totals = {part: int(table[part].sum()) for part in _PARTS}
    starved_after_sync = int(table["starved_ns"][after_sync].sum())
    by_host = {
        "host": totals["starved_ns"] - starved_after_sync,
        "after_sync": starved_after_sync,
        "launch_call": int(ops.in_call_ns[rows][inside].sum()),
        "latency": totals["latency_ns"],
    }
    return Launches(
        calls=int(counted.sum()),
        graph_calls=int((counted & calls.of_kind(CallKind.GRAPH_LAUNCH)).sum()),
        call_ns=totals["call_ns"] if linked else None,
        latency_ns=totals["latency_ns"] if linked else None,
        gap_ns=totals["gap_ns"],
        starved_ns=totals["starved_ns"] if linked else None,
        profiler_ns=int(profiler[counted].sum()) if linked else None,
        median_call_ns=median(call_ns[counted]) if counted.any() else None,
        short_kernels=int(short.sum()),
        short_kernel_ns=int(ops.duration[rows][short].sum()),
        median_queue_depth=median(depth) if linked else None,
        max_queue_depth=int(depth.max()) if linked else None,
        idle_ns={
            **(by_host if linked else dict.fromkeys(by_host)),
            "gap": totals["gap_ns"],
            "unexplained": int(ops.unexplained_ns[rows][inside].sum()),
        },
        by_kernel=_totals(table, kind, "running_ns", linked, kernel=names, role=roles),
        by_op=_totals(table, operator.codes, "starved_ns", linked, op=operator.categories.to_numpy()),
    )


def _totals(table: dict[str, Ints], group: Ints, first: str, linked: bool, **labels: Texts) -> pd.DataFrame:
    """A row for each group, those with most of `first` at the top."""
    size = len(next(iter(labels.values())))
    sums = {name: sum_by(group, column, size) for name, column in table.items()}
    order = np.argsort(-sums[first], kind="stable")
    columns: dict[str, Any] = {name: pd.Series(each[order], dtype=object) for name, each in labels.items()}
    columns |= {name: each[order] for name, each in sums.items()}
    unknown = {} if linked else dict.fromkeys(["call_ns", "latency_ns", "starved_ns"], pd.NA)
    return pd.DataFrame(columns | unknown, copy=False)
