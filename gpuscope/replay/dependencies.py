"""One rank's part of the dependency graph. Building it needs no other rank."""

from dataclasses import dataclass

import numpy as np

from gpuscope.analysis.arrays import at
from gpuscope.analysis.intervals import Intervals
from gpuscope.analysis.timeline import Timeline
from gpuscope.replay.device_edges import USUAL_GAP_NS, Typical, device_edges, typical_delays
from gpuscope.replay.edges import Cause, Edges, Nodes
from gpuscope.replay.host_edges import host_edges
from gpuscope.replay.profiler import find_overhead, in_calls, in_gaps, in_ops
from gpuscope.replay.silences import Silences, find_silences
from gpuscope.side_format import MachineCosts
from gpuscope.threads import both
from gpuscope.trace import Ints, Trace


@dataclass(frozen=True, eq=False)
class Dependencies:
    nodes: Nodes
    times: Ints  # of each node, as recorded
    # One edge for each op or call, in its row: run, stream, launch; then call, host.
    regular: tuple[Edges, Edges, Edges, Edges, Edges]
    others: Edges
    typical: Typical
    silences: Silences


def find_dependencies(trace: Trace, timeline: Timeline, measured: MachineCosts | None) -> Dependencies:
    ops, measured = timeline.ops, None if timeline.on_cpu else measured
    typical = typical_delays(timeline, measured)
    on_host, overhead = both(
        lambda: host_edges(trace, timeline), lambda: find_overhead(trace, timeline, measured), len(ops)
    )
    (call, host, *waits), times = on_host
    gaps = Intervals(times.start - host.lag, times.start)
    on_device, silences = both(
        lambda: device_edges(trace, timeline, times.start, times.cost, typical),
        lambda: find_silences(trace, timeline, overhead, gaps),
        len(ops),
    )
    (run, stream, launch, *crossings), extra = on_device
    others = Edges.concat([*crossings, *waits])
    if timeline.on_cpu:  # handing work to another thread is the host's own time
        for edges in (stream, launch, call, others):
            edges.cause[edges.cause == Cause.LAUNCH.code] = Cause.HOST.code

    host.profiler[:] = overhead.between(timeline.calls.thread, gaps.start, gaps.end)
    call.profiler[:] = in_calls(overhead, timeline, times.cost, measured)
    # A launch edge runs through its call.
    through = np.minimum(launch.lag / np.maximum(at(times.cost, ops.launch), 1), 1)
    launch.profiler[:] = at(call.profiler, ops.launch, 0) * through
    stream.profiler[:] = in_gaps(timeline, stream.lag, min(typical.gap_ns, USUAL_GAP_NS))
    run.profiler[:] = in_ops(overhead, timeline)
    return Dependencies(
        Nodes(len(ops), len(timeline.calls)),
        np.concatenate((ops.begin, ops.finish, times.start, times.end, extra)),
        (run, stream, launch, call, host),
        others,
        typical,
        silences,
    )
