"""Distributions that only a chart can show, and so are not part of `analyze`."""

import numpy as np
import pandas as pd

from gpuscope.analysis.arrays import groups, median, sum_by
from gpuscope.analysis.frames import frame, texts
from gpuscope.analysis.timeline import ROLES, Phase
from gpuscope.dashboards.timeline.inspection import Inspector
from gpuscope.trace import MISSING, Ints, OpKind

_BINS_IN_A_DECADE = 5


def ops_in(inspector: Inspector, phase: str | None) -> Ints:
    """The ops that a phase's breakdown counts; with no phase, those of the window."""
    window = inspector.window
    return np.flatnonzero(window.ops if phase is None else window.in_phase(Phase(phase)))


def kernel_durations(inspector: Inspector, rows: Ints) -> pd.DataFrame:
    """A histogram whose bins grow by a fixed ratio. Each holds `from_ns` and not `to_ns`."""
    ops = inspector.timeline.ops
    ns = ops.duration[rows[ops.kind[rows] == OpKind.KERNEL]]
    edges = np.append(0, np.rint(np.logspace(2, 18, 16 * _BINS_IN_A_DECADE + 1))).astype(np.int64)
    bins = np.searchsorted(edges, ns, "right") - 1
    used = np.arange(bins.min(), bins.max() + 1) if len(bins) else bins
    counts, totals = np.bincount(bins, minlength=len(edges)), sum_by(bins, ns, len(edges))
    return pd.DataFrame(
        {"from_ns": edges[used], "to_ns": edges[used + 1], "count": counts[used], "total_ns": totals[used]}
    )


def queue_depth(inspector: Inspector, start: int, end: int, points: int) -> pd.DataFrame:
    """Ops launched and not yet ended on the main rank, at even intervals from `start`."""
    ops = inspector.timeline.ops
    rows = np.flatnonzero((ops.rank == inspector.main_rank) & (ops.launch != MISSING))
    launched = np.minimum(inspector.timeline.calls.start[ops.launch[rows]], ops.end[rows])
    times = np.linspace(0, end - start, points if len(rows) else 0).astype(np.int64)
    begun, ended = (
        np.searchsorted(np.sort(each), start + times, "right") for each in (launched, ops.end[rows])
    )
    return pd.DataFrame({"time_ns": times, "ops": begun - ended})


def layer_roles(inspector: Inspector, rows: Ints) -> pd.DataFrame:
    """Each layer's running time by role, as a mean over the steps and ranks that have that layer."""
    ops = inspector.timeline.ops
    rows = rows[ops.layer[rows] != MISSING]
    table = pd.DataFrame(
        {
            "layer": ops.layer[rows],
            "step": ops.step[rows],
            "role": texts(ROLES, ops.role[rows]),
            "ns": (ops.finish - ops.begin)[rows],
        }
    )
    totals = table.groupby(["layer", "role"], observed=True, as_index=False)[["ns"]].sum()
    totals["ns"] /= totals["layer"].map(table.groupby("layer")["step"].nunique())
    return totals.astype({"role": str})


def typical_layer(inspector: Inspector, step: int) -> int | None:
    """The step's layer with the median running time."""
    ops = inspector.timeline.ops
    rows = np.flatnonzero((ops.step == step) & (ops.layer != MISSING))
    layers, code = np.unique(ops.layer[rows], return_inverse=True)
    ns = sum_by(code, (ops.finish - ops.begin)[rows], len(layers))
    return int(layers[np.argsort(ns, kind="stable")[len(ns) // 2]]) if len(layers) else None


def kernel_runs(inspector: Inspector, rows: Ints, short: str) -> pd.DataFrame:
    """The runs of the kernel with this short name, by role, each with its longest op."""
    timeline, ops = inspector.timeline, inspector.timeline.ops
    rows = rows[(timeline.short_names == short)[ops.name[rows]]]
    ns = ops.finish - ops.begin
    records = [
        {
            "name": timeline.strings[ops.name[mine[0]]],
            "role": str(ROLES[ops.role[mine[0]]]),
            "count": len(mine),
            "median_ns": median(ns[mine]),
            "longest_ns": int(ns[mine].max()),
            "op": int(mine[np.argmax(ns[mine])]),
        }
        for group in groups(ops.role[rows])
        for mine in [rows[group]]
    ]
    return frame(sorted(records, key=lambda r: -r["count"]), "name role count median_ns longest_ns op")
