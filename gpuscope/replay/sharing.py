"""Who slows whom in a trace, and what that costs on the critical path."""

from dataclasses import dataclass, fields

import numpy as np
import pandas as pd

from gpuscope.analysis.arrays import codes, marked, max_by, sum_by
from gpuscope.analysis.contention.matrix import COLUMNS, contention
from gpuscope.analysis.contention.neighbours import KINDS, neighbour_kinds
from gpuscope.analysis.contention.processes import ProcessPair
from gpuscope.analysis.frames import frame
from gpuscope.analysis.window import Window
from gpuscope.replay.edges import Cause, Link
from gpuscope.replay.graph import Graph
from gpuscope.replay.job import TracedJob
from gpuscope.replay.path import Path
from gpuscope.trace import Ints

_WAIT_COLUMNS = "victim aggressor count wait_ns longest_ns path_ns"


@dataclass(frozen=True, eq=False)
class Sharing:
    """Times are totals over the window and all ranks; `path_` ones are the part on the critical path.

    `matrix` has a row for each victim (a role), aggressor (a role, "peer_wait" or
    "several") and scope ("streams" or "processes"): samples, solo_samples, slowdown with its 95%
    interval from low to high, verdict, beside_ns, matched_ns, lost_ns, path_ns and aggressor_sms.
    The verdict is slower, faster, no_change or inconclusive, or says why slowdown is null:
    too_few_samples, never_alone or solo_times_disagree. `kernels` is the same by kernel name.
    `sm_waits`: victim, aggressor, count, wait_ns, longest_ns, path_ns.
    `processes` lists the ranks that share a GPU: rank, other_rank, evidence (uuid or timing), mode
    (concurrent, time_sliced or unknown), overlap_ns, switched_out_ns.
    """

    matrix: pd.DataFrame
    kernels: pd.DataFrame
    sm_waits: pd.DataFrame
    processes: pd.DataFrame
    beside_ns: int  # ops' time beside a neighbour
    compared_ns: int  # the part of it on which a slowdown rests
    lost_ns: int | None  # only where a slowdown is shown; null where none could be measured
    path_lost_ns: int | None
    sm_wait_ns: int | None  # null without a GPU
    path_sm_wait_ns: int | None


def sharing_in(job: TracedJob, window: Window, path: Path, running_ns: Ints) -> Sharing | None:
    """None if no op had a neighbour or waited for one. `running_ns` is each op's time on the path."""
    on_cpu = window.timeline.on_cpu
    found = contention(window.timeline, job.matching.clusters, window.ops, running_ns)
    waits = None if on_cpu else _sm_waits(job.graph, window, path)
    if waits is None and not (found and (len(found.matrix) or found.processes)):
        return None
    waits = frame([], _WAIT_COLUMNS) if waits is None else waits
    matrix, kernels = (found.matrix, found.kernels) if found else (frame([], COLUMNS), frame([], COLUMNS))
    pairs = [vars(pair) for pair in (found.processes if found else ())]
    measured = matrix["lost_ns"].notna().any()
    return Sharing(
        matrix,
        kernels,
        waits,
        frame(pairs, " ".join(field.name for field in fields(ProcessPair))),
        int(matrix["beside_ns"].sum()),
        int(matrix["matched_ns"][matrix["slowdown"].notna()].sum()),
        int(matrix["lost_ns"].sum()) if measured else None,
        int(matrix["path_ns"].sum()) if measured else None,
        None if on_cpu else int(waits["wait_ns"].sum()),
        None if on_cpu else int(waits["path_ns"].sum()),
    )


def _sm_waits(graph: Graph, window: Window, path: Path) -> pd.DataFrame | None:
    """The ops that the dependency graph shows starting late for want of room."""
    rows = graph.edges_of(Link.ROOM, Link.DRAIN)
    waits = graph.edges.take(rows[graph.edges.cause[rows] == Cause.SM_WAIT.code])
    waits = waits.take(window.ops[waits.target])
    if not len(waits):
        return None
    edges, times, ops = graph.edges, graph.recorded.times, window.timeline.ops
    others = np.flatnonzero(marked(waits.target, len(times))[edges.target])
    others = others[(edges.cause[others] != Cause.SM_WAIT.code) & (edges.source[others] >= 0)]
    ready = max_by(edges.target[others], times[edges.source[others]] + edges.lag[others], len(ops))
    begin, drains = ops.begin[waits.target], waits.link == Link.DRAIN
    # An edge from the end of the blocker holds only the last moment of the wait.
    blocker = np.where(drains, waits.op, waits.source - len(ops))
    since = np.maximum(ready[waits.target], ops.begin[blocker])
    ns = np.where(drains, waits.lag, np.maximum(begin - since, waits.lag))

    pieces = path.take(path.cause == Cause.SM_WAIT.code)
    key = codes(np.concatenate((waits.op, pieces.op)), np.concatenate((begin, pieces.end)))
    by_key = sum_by(key[len(waits) :], pieces.end - pieces.start, len(key))
    first = np.unique(key[: len(waits)], return_index=True)[1]
    on_path = np.where(marked(first, len(waits)), by_key[key[: len(waits)]], 0)

    kind = neighbour_kinds(ops)
    cell = codes(kind[waits.target], kind[blocker])
    first = np.unique(cell, return_index=True)[1]
    table = pd.DataFrame(
        {
            "victim": [KINDS[each] for each in kind[waits.target[first]]],
            "aggressor": [KINDS[each] for each in kind[blocker[first]]],
            "count": np.bincount(cell),
            "wait_ns": sum_by(cell, ns, len(first)),
            "longest_ns": max_by(cell, ns, len(first)),
            "path_ns": sum_by(cell, on_path, len(first)),
        }
    )
    return table.sort_values("wait_ns", ascending=False, kind="stable", ignore_index=True)
