"""Remove a host stall: data loading, or any other long stretch with no launch."""

from collections.abc import Iterator

import numpy as np

from gpuscope.advice.diagnosis import Diagnosis, Proposal
from gpuscope.analysis.arrays import at, marked, median, next_where, run_starts
from gpuscope.analysis.host import time_in
from gpuscope.analysis.stages import IN_PASS, NAMES, time_by_stage
from gpuscope.analysis.warm_up import SHORTEST_STALL_NS, first_uses
from gpuscope.replay import assumptions
from gpuscope.replay.blame import host_pieces, host_time_by_name
from gpuscope.replay.edges import Link
from gpuscope.replay.edits.host import (
    DATA_LOADING,
    gaps_before_calls,
    host_ranges,
    scale_ranges,
    shorten_gaps,
)
from gpuscope.replay.predict import RECURRING
from gpuscope.trace import Ints
from gpuscope.units import duration, percent

_TIMES_USUAL = 20


def propose(diagnosis: Diagnosis) -> Iterator[Proposal]:
    timeline, path = diagnosis.timeline, diagnosis.path
    calls, gaps = timeline.calls, gaps_before_calls(diagnosis.job)
    ns, length = gaps.end - gaps.start, max(int((path.end - path.start).sum()), 1)
    critical = marked(path.call[path.link == Link.HOST], len(calls))

    def delayed(rows: Ints) -> Ints:
        ops = at(calls.first_op, next_where(timeline.fan_out > 0)[rows - 1])
        return ops[ops >= 0]

    loading = host_ranges(timeline, DATA_LOADING)
    loads = time_in(gaps, loading)
    if len(rows := np.flatnonzero(critical & (loads > 0))):
        share = time_in(host_pieces(timeline, path), loading).sum() / length
        evidence = [f"The DataLoader is {percent(share)} of the critical path."]
        edit = scale_ranges(
            diagnosis.job, loading, assumptions.DATA_LOADING_LEFT, "Workers have each batch ready in time."
        )
        yield Proposal(
            "data_loading",
            "Load data ahead of the step",
            edit,
            evidence,
            diagnosis.fix("data_loading"),
            delayed(rows),
        )

    stalls = (ns > max(SHORTEST_STALL_NS, _TIMES_USUAL * median(ns))) & (2 * loads < ns)
    stalls &= ~first_uses(timeline.ops, calls, stalls)
    if len(diagnosis.window.steps) == 1:  # in a running job, the step before may hide work outside the model
        stalls &= timeline.in_model
    # One or two are outliers, and are reported as such.
    rows, steps = np.flatnonzero(stalls & critical), len(diagnosis.window.steps)
    if len(rows) and len(rows) >= min(RECURRING, steps - 1):
        pieces = host_pieces(timeline, path.take((path.link == Link.HOST) & at(stalls, path.call, False)))
        evidence = [
            f"{diagnosis.each_step(calls.step[rows], 'stall')}, typically {duration(median(ns[rows]))}, "
            f"before {diagnosis.sites(rows, ns[rows], 1)}."
        ]
        for lane in (timeline.frames, timeline.operators):
            spent = host_time_by_name(timeline, lane, pieces)
            if len(spent) and spent["ns"][0] > 0.1 * (pieces.end - pieces.start).sum():
                evidence.append(f"{duration(spent['ns'][0])} of them in all is spent in {spent['name'][0]}.")
                break
        if len(diagnosis.stages):
            evidence.append(_by_stage(time_by_stage(diagnosis.stages, pieces)))
        # The time before a pass's first call is the engine's.
        own = (timeline.in_model & ~run_starts(timeline.in_model, calls.step))[rows]
        inside = bool(len(diagnosis.stages) and 2 * ns[rows[own]].sum() > ns[rows].sum())
        if inside:
            evidence.append("Most of it is the model's own work between two ops, and cannot leave the step.")
        yield Proposal(
            "host_stall",
            "Shorten the model's own host work" if inside else "Take long host work off the step",
            shorten_gaps(stalls, inside),
            evidence,
            diagnosis.fix("host_stall"),
            delayed(rows),
        )


def _by_stage(ns: Ints) -> str:
    inside = np.array([bool(IN_PASS[name]) for name in NAMES])
    share, most = ns[inside].sum() / max(ns.sum(), 1), int(np.argmax(np.where(inside, 0, ns)))
    named = 2 * ns[most] > ns[~inside].sum() > 0 and NAMES[most] not in ("other", "unrecorded")
    where = f", mostly in {NAMES[most]}" * bool(named)
    return f"Of their time, {share:.0%} lies in the forward pass and {1 - share:.0%} between passes{where}."
