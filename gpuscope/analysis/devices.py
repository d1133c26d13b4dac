"""Totals for each device, and its communication split into hidden and exposed."""

from collections import defaultdict

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gpuscope.analysis.arrays import groups, sum_by
from gpuscope.analysis.frames import frame
from gpuscope.analysis.intervals import Intervals
from gpuscope.analysis.roles import PEER_COPY
from gpuscope.analysis.timeline import ROLES, DeviceOps, Timeline
from gpuscope.rules import Role, Trait
from gpuscope.trace import Ints, Mask, OpKind


def device_totals(timeline: Timeline, in_window: Mask) -> pd.DataFrame:
    ops, records = timeline.ops, []
    is_kernel, moves = ops.kind == OpKind.KERNEL, ops.plays(Role.COMMUNICATION)
    for rows in by_device(ops, in_window):
        kernels = rows[is_kernel[rows]]
        communication = busy(ops, rows[moves[rows]])
        role_ns = sum_by(ops.role[kernels], ops.duration[kernels], len(ROLES))
        # A whole-graph record hides whatever communication is in it.
        visible = not (ops.kind[rows] == OpKind.GRAPH).any() or communication.length
        computes, own = kernels[~moves[kernels]], in_turn(ops, rows[moves[rows]])
        hidden, own_hidden = communication.shared(busy(ops, computes)), own.shared(in_turn(ops, computes))
        records.append(
            {
                "rank": ops.rank[rows[0]],
                "device": ops.device[rows[0]],
                "name": timeline.device(rows[0]).name or None,
                "ops": len(rows),
                "kernels": None if timeline.on_cpu else len(kernels),
                "span_ns": ops.end[rows].max() - ops.start[rows].min(),
                "busy_ns": busy(ops, rows).length,
                "comm_ns": communication.length if visible else None,
                "exposed_comm_ns": communication.length - hidden if visible else None,
                "own_comm_ns": own.length if visible else None,
                "own_exposed_ns": own.length - own_hidden if visible else None,
                "role_ns": {str(ROLES[role]): int(role_ns[role]) for role in np.unique(ops.role[kernels])},
            }
        )
    communicating = "comm_ns exposed_comm_ns own_comm_ns own_exposed_ns"
    return frame(records, f"rank device name ops kernels span_ns busy_ns {communicating} role_ns")


def communication_overlap(timeline: Timeline, in_window: Mask) -> pd.DataFrame:
    """By rank, library and collective. `sms` is how many SMs the kernels hold while they run."""
    ops, records = timeline.ops, []
    moves, waits = ops.plays(Role.COMMUNICATION), ops.has(Trait.PEER_WAIT)
    for rows in by_device(ops, in_window):
        compute = in_turn(ops, rows[(ops.kind[rows] == OpKind.KERNEL) & ~moves[rows]])
        rows = rows[moves[rows]]
        for (library, collective), group in communication_kinds(timeline, rows).items():
            mine = rows[group]
            union, sized = in_turn(ops, mine), mine[(ops.blocks[mine] > 0) & ~waits[mine]]
            hidden = union.shared(compute)
            sms = (
                np.average(held_sms(timeline, sized), weights=ops.duration[sized] + 1) if len(sized) else None
            )
            records.append(
                {
                    "rank": ops.rank[mine[0]],
                    "device": ops.device[mine[0]],
                    "library": library,
                    "collective": collective,
                    "count": len(mine),
                    "total_ns": union.length,
                    "hidden_ns": hidden,
                    "exposed_ns": union.length - hidden,
                    "sms": None if sms is None else round(sms),
                }
            )
    return frame(records, "rank device library collective count total_ns hidden_ns exposed_ns sms")


def communication_kinds(timeline: Timeline, rows: Ints) -> dict[tuple[str | None, str | None], Ints]:
    """Positions in `rows` by library and collective."""
    found = defaultdict(list)
    for group in groups(timeline.ops.name[rows]):
        kernel = timeline.kernels[timeline.ops.name[rows[group[0]]]]
        if kernel.role is Role.COPY:  # Its name is that of local copies too.
            kernel = PEER_COPY
        found[kernel.library, kernel.collective].append(group)
    return {kind: np.sort(np.concatenate(found[kind])) for kind in sorted(found, key=str)}


def held_sms(timeline: Timeline, rows: Ints) -> Ints:
    """A communication kernel keeps one block on each SM that it uses."""
    blocks, sms = timeline.ops.blocks[rows], timeline.sms[rows]
    return np.where(sms > 0, np.minimum(blocks, sms), blocks)


def by_device(ops: DeviceOps, in_window: Mask) -> list[Ints]:
    rows = np.flatnonzero(in_window)
    found = [rows[group] for group in groups(ops.rank[rows], ops.device[rows])]
    return sorted(found, key=lambda each: (ops.rank[each[0]], ops.device[each[0]]))


def busy(ops: DeviceOps, rows: Ints) -> Intervals:
    return Intervals.union(ops.start[rows], ops.end[rows])


def in_turn(ops: DeviceOps, rows: Ints) -> Intervals:
    """Without the time that an op launched early waits for the one before it, which hides nothing."""
    return Intervals.union(ops.begin[rows], ops.finish[rows])


def working_devices(busy_ns: ArrayLike) -> int:
    """How many of a process's devices do more than stray work."""
    ns = np.asarray(busy_ns, np.float64)
    return int(np.count_nonzero(ns >= 0.1 * ns.max())) if ns.any() else 1
