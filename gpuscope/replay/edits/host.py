"""Changes on the host: waits for the device removed, and stretches of work shortened."""

from dataclasses import dataclass

import numpy as np

from gpuscope.analysis.arrays import at, codes, median, named, next_where
from gpuscope.analysis.host import time_in
from gpuscope.analysis.timeline import SYNCS, CallKind, Lane, Timeline
from gpuscope.patterns import Pattern
from gpuscope.replay import assumptions
from gpuscope.replay.costs import Costs, Edit, Level
from gpuscope.replay.job import TracedJob
from gpuscope.trace import MISSING, Mask

DATA_LOADING = r"DataLoader|dataloader\.py"
_USUAL_CALL_NS = 5_000


@dataclass(frozen=True, eq=False)
class Waits:
    """The calls that hold the host up for the device, by what would remove them."""

    in_step: Mask
    between_steps: Mask
    pageable: Mask
    allocator: Mask

    @property
    def all(self) -> Mask:
        mask: Mask = self.in_step | self.between_steps | self.pageable | self.allocator
        return mask


def find_waits(timeline: Timeline) -> Waits:
    calls, ops = timeline.calls, timeline.ops
    # A CPU run waits only for transfers, whose results it needs.
    real = np.full(len(calls), not timeline.on_cpu)
    uploads = at(named(timeline.strings, ops.name, "Pageable ->"), calls.first_op, False)
    # torch follows a copy from pageable memory with a stream sync.
    pageable = uploads | (np.append(False, uploads[:-1])[: len(calls)] & calls.of_kind(CallKind.STREAM_SYNC))
    syncs = calls.of_kind(*SYNCS, CallKind.BLOCKING_COPY) & ~pageable & real
    # One that no launch follows, as when the profiler stops, holds nothing up.
    syncs &= at(calls.rank, next_where(timeline.fan_out > 0)) == calls.rank
    inside = timeline.in_model | (len(timeline.steps) == 0)
    # The first layer's own sync comes before its first kernel, but from the same place as the others'.
    site = codes(calls.name, calls.operator, calls.frame)
    ahead = at(calls.step, next_where(inside)) == calls.step
    inside |= ahead & np.isin(site, site[syncs & inside])
    return Waits(syncs & inside, syncs & ~inside, pageable, calls.of_kind(CallKind.ALLOCATE, CallKind.FREE))


def remove_waits(job: TracedJob, chosen: Mask) -> Edit:
    timeline = job.timeline
    calls, ops = timeline.calls, timeline.ops
    launch_ns = median(calls.duration[calls.of_kind(CallKind.LAUNCH)], _USUAL_CALL_NS)
    rows = np.flatnonzero(chosen)
    copies = calls.first_op[rows][calls.first_op[rows] != MISSING]
    staged = copies[named(timeline.strings, ops.name[copies], "Pageable")]
    typical, pinned_gbps = job.graph.typical, _pinned_gbps(job)
    sized = staged[(ops.bytes[staged] > 0) & bool(pinned_gbps)]

    def apply(costs: Costs) -> None:
        costs.waits[rows] = False
        costs.call[rows] = np.minimum(
            costs.call[rows], np.where(calls.first_op[rows] == MISSING, 0, launch_ns)
        )
        costs.launch[copies] = np.minimum(costs.launch[copies], launch_ns + typical.latency_ns)
        costs.gap[copies] = np.minimum(costs.gap[copies], typical.gap_ns)
        before = costs.run[sized]
        costs.scale_work(staged, costs.pick(assumptions.PINNED_COPY_LEFT))
        if pinned_gbps and costs.level != Level.LOW:
            costs.run[sized] = np.minimum(before, timeline.least_kernel_ns + ops.bytes[sized] / pinned_gbps)

    return Edit(apply, "The host can go on without the result, and copies use pinned memory.", stage=2)


def _pinned_gbps(job: TracedJob) -> float | None:
    """The slower direction's rate, where `gpuscope doctor` measured both."""
    measured = job.side.machine_costs
    if measured and measured.to_device_gbps and measured.to_host_gbps:
        return min(measured.to_device_gbps, measured.to_host_gbps)
    return None


def gaps_before_calls(job: TracedJob) -> Lane:
    """For each call, the host's own work that leads up to it."""
    calls, nodes = job.timeline.calls, job.graph.nodes
    rows = np.arange(len(calls))
    end = job.graph.recorded.times[nodes.call_start(rows)]
    work = job.graph.edges.lag[3 * nodes.ops + nodes.calls + rows]
    return Lane.of(len(rows), start=end - work, end=end, thread=calls.thread, rank=calls.rank)


def host_ranges(timeline: Timeline, pattern: str | Pattern) -> Lane:
    """Annotations, ops and frames whose name the pattern finds, each with all that it encloses."""
    return timeline.spans.take(named(timeline.strings, timeline.spans.name, pattern))


def scale_ranges(job: TracedJob, ranges: Lane, factors: assumptions.Assumption, assumption: str) -> Edit:
    calls, gaps = job.timeline.calls, gaps_before_calls(job)
    share = time_in(gaps, ranges) / np.maximum(gaps.end - gaps.start, 1)
    own = Lane.of(len(calls), start=calls.start, end=calls.end, thread=calls.thread, rank=calls.rank)
    inside = 2 * time_in(own, ranges) > calls.duration

    def apply(costs: Costs) -> None:
        factor = costs.pick(factors)
        host = costs.host * (1 + share * (factor - 1))
        costs.scale_host(inside, factor)
        costs.host[:] = host

    return Edit(apply, assumption)


def shorten_gaps(chosen: Mask, in_model: bool) -> Edit:
    left = assumptions.MODEL_STALL_LEFT if in_model else assumptions.HOST_STALL_LEFT

    def apply(costs: Costs) -> None:
        costs.host[chosen] *= costs.pick(left)

    if in_model:
        return Edit(apply, "New code does that work in a tenth of the time; at the low end, it saves none.")
    return Edit(apply, "Nine tenths of that work can leave the thread that launches.")
