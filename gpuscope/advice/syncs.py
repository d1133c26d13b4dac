"""Remove a sync: `.item()`, pageable copies and allocator calls make the host wait for the device."""

from collections.abc import Iterator

import numpy as np

from gpuscope.advice.diagnosis import Diagnosis, Proposal
from gpuscope.analysis.arrays import at, codes, last_where, marked, next_where
from gpuscope.analysis.timeline import PHASES
from gpuscope.replay.edges import Link
from gpuscope.replay.edits.host import find_waits, remove_waits
from gpuscope.trace import Ints, Mask
from gpuscope.units import duration


def propose(diagnosis: Diagnosis) -> Iterator[Proposal]:
    timeline = diagnosis.timeline
    calls, waits = timeline.calls, find_waits(timeline)
    kinds = [
        ("sync", "sync", "Remove syncs inside the step", waits.in_step & ~diagnosis.loops.calls),
        ("pageable_copy", "pageable_copy", "Copy from pinned memory", waits.pageable),
        ("allocator", "allocator", "Keep cudaMalloc and cudaFree out of the step", waits.allocator),
    ]
    # One sync between steps may be the benchmark's own, and with one step there is no next one to launch.
    hasty = waits.between_steps & _awaits_newest_step(diagnosis)
    if len(diagnosis.window.steps) > 1 and np.count_nonzero(hasty & diagnosis.window.calls) > 1:
        kinds.append(("sync", "sync_between_steps", "Launch the next step before syncing", hasty))
    for kind, key, title, chosen in kinds:
        if len(rows := np.flatnonzero(chosen & diagnosis.window.calls)):
            often, ns = diagnosis.each_step(calls.step[rows], "blocking call"), calls.duration[rows]
            evidence = [f"{often}, {_blocked(diagnosis, rows)}: {diagnosis.sites(rows, ns + 1)}."]
            delayed = at(calls.first_op, next_where(timeline.fan_out > 0)[rows])
            yield Proposal(
                kind,
                title,
                remove_waits(diagnosis.job, chosen),
                evidence,
                diagnosis.fix(key),
                delayed[delayed >= 0],
                removes=chosen,
            )


def _blocked(diagnosis: Diagnosis, rows: Ints) -> str:
    """In the steps that `each_step` counts."""
    calls, steps = diagnosis.timeline.calls, diagnosis.timeline.calls.step[rows]
    mine = rows[at(diagnosis.window.phase, steps) == PHASES.index(diagnosis.phase_of(steps))]
    if not len(mine):
        return f"{duration(calls.duration[rows].sum())} in all"
    by_step = np.bincount(codes(calls.step[mine]), calls.duration[mine])
    return f"{duration(np.median(by_step))} a step"


def _awaits_newest_step(diagnosis: Diagnosis) -> Mask:
    """A sync that waits for an older step comes from a loop that launches the next one first already."""
    timeline, graph = diagnosis.timeline, diagnosis.job.graph
    wakes = graph.edges.take(graph.edges_of(Link.WAKE))
    launch = last_where(timeline.fan_out > 0)[wakes.call]
    newest = at(timeline.ops.step, at(timeline.calls.first_op, launch))
    return marked(
        wakes.call[timeline.ops.step[wakes.source - graph.nodes.ops] >= newest], len(timeline.calls)
    )
