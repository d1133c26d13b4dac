"""Names what lies on the critical path: roles, kernels, host ops and Python frames."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from gpuscope.analysis.arrays import at, sum_by
from gpuscope.analysis.host import time_in
from gpuscope.analysis.intervals import Intervals
from gpuscope.analysis.timeline import Lane, Texts, Timeline
from gpuscope.replay.edges import Cause, Link
from gpuscope.replay.graph import Graph
from gpuscope.replay.path import Path
from gpuscope.trace import MISSING, Ints

_BOUNDS = {
    "compute": (Cause.COMPUTE, Cause.SM_WAIT),
    "communication": (Cause.COMMUNICATION, Cause.PEER_WAIT),
    "host": (Cause.HOST, Cause.LAUNCH),
    "copy": (Cause.MEMORY,),
    "unexplained": (Cause.UNEXPLAINED,),
}


@dataclass(frozen=True, eq=False)
class PathSummary:
    """Time on the critical path. `bound` is the verdict: compute, communication, host, launch or copy."""

    length_ns: int
    bound: str | None
    cause_ns: dict[str, int]
    role_ns: dict[str, int]
    rank_ns: dict[int, int]
    kernels: pd.DataFrame
    host_ops: pd.DataFrame
    host_frames: pd.DataFrame


def summarise_path(
    timeline: Timeline, path: Path, stretches: Intervals | None = None, replayed: Graph | None = None
) -> PathSummary:
    """Give the graph for a path through a replay, whose host time lies elsewhere than the recorded events."""
    if stretches is not None:
        path = path.clipped(stretches)
    ns = path.end - path.start
    cause_ns = path.by_cause(ns)
    running = np.where(path.cause == Cause.SM_WAIT.code, MISSING, path.running)
    names, roles, kind = timeline.by_kernel(running[running != MISSING])
    kernel_ns = sum_by(kind, ns[running != MISSING], len(names))
    roles = roles.astype(str)
    role_ns = Counter({role: int(kernel_ns[roles == role].sum()) for role in np.unique(roles).tolist()})
    ranks, index = np.unique(path.rank, return_inverse=True)
    pieces, left = host_pieces(timeline, path), 1.0
    if replayed is not None:
        recorded = host_pieces(timeline, as_recorded(replayed, path))
        pieces, left = (
            recorded,
            (pieces.end - pieces.start).sum() / max((recorded.end - recorded.start).sum(), 1),
        )
    return PathSummary(
        int(ns.sum()),
        bound_of(cause_ns),
        cause_ns,
        dict(role_ns.most_common()),
        {int(r): int(t) for r, t in zip(ranks, sum_by(index, ns, len(ranks)), strict=True) if r != MISSING},
        _ranked(kernel_ns, name=names, role=roles.astype(object)),
        host_time_by_name(timeline, timeline.operators, pieces, left),
        host_time_by_name(timeline, timeline.frames, pieces, left),
    )


def as_recorded(graph: Graph, path: Path) -> Path:
    """Each piece of a path through a replay, at the time of the events that it stands for."""
    end = at(graph.recorded.times, at(graph.edges.target, path.edge))
    return replace(path, start=end - at(graph.edges.lag, path.edge), end=end)


def host_pieces(timeline: Timeline, path: Path) -> Lane:
    """The path's time on host threads, in launch calls too."""
    on_host = (path.cause == Cause.HOST.code) | ((path.link == Link.CALL) & (path.cause == Cause.LAUNCH.code))
    mine = path.take(on_host & (path.call != MISSING))
    return Lane.of(
        len(mine), start=mine.start, end=mine.end, thread=at(timeline.calls.thread, mine.call), rank=mine.rank
    )


def host_time_by_name(timeline: Timeline, lane: Lane, pieces: Lane, share: float = 1) -> pd.DataFrame:
    ns = (share * sum_by(lane.name, time_in(lane, pieces), len(timeline.strings))).astype(np.int64)
    names = np.flatnonzero(ns)
    return _ranked(ns[names], name=np.array([timeline.strings[name] for name in names], object))


def _ranked(ns: Ints, **labels: Texts) -> pd.DataFrame:
    order = np.argsort(-ns, kind="stable")
    return pd.DataFrame({name: column[order] for name, column in {**labels, "ns": ns}.items()}, copy=False)


def bound_of(cause_ns: dict[str, int]) -> str | None:
    bound = max(_BOUNDS, key=lambda name: sum(cause_ns[cause] for cause in _BOUNDS[name]))
    if bound == "unexplained" or not any(cause_ns.values()):
        return None
    return "launch" if bound == "host" and cause_ns[Cause.LAUNCH] > cause_ns[Cause.HOST] else bound
