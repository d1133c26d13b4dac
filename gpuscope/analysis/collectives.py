"""Splits collectives into waiting for peers and transfer, and finds who was late and why."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpuscope.analysis.arrays import at, groups, max_by, named, previous_in_group, row_of, sum_by
from gpuscope.analysis.devices import communication_kinds
from gpuscope.analysis.frames import frame
from gpuscope.analysis.matching import Matching
from gpuscope.analysis.teams import hand_overs
from gpuscope.analysis.timeline import ROLES, Timeline
from gpuscope.rules import Role, Rules, Trait
from gpuscope.trace import MISSING, Floats, Ints, Mask


@dataclass(frozen=True, eq=False)
class Collectives:
    matched: int
    wait_ns: dict[int, int | None]  # None where no peer is in view and no kernel shows the wait
    transfer_ns: dict[int, int | None]
    clock_shift_ns: dict[int, int]
    residual_ns: int | None
    late_ranks: pd.DataFrame
    kinds: pd.DataFrame


def joined_at(timeline: Timeline, matching: Matching) -> Ints:
    """For each collective, when its last member started."""
    return max_by(matching.collective, timeline.ops.begin, matching.count)


def peer_waits(timeline: Timeline, matching: Matching) -> Ints:
    """For each op, how long it waited for peers, where that can be known."""
    ops = timeline.ops
    own = ops.finish - ops.begin
    waited = (at(joined_at(timeline, matching), matching.collective) - ops.begin).clip(0, own)
    return np.where(ops.has(Trait.PEER_WAIT), own, np.where(matching.collective == MISSING, MISSING, waited))


def summarise_collectives(timeline: Timeline, matching: Matching, held: Mask, rules: Rules) -> Collectives:
    ops = timeline.ops
    rows = np.flatnonzero(held & ops.plays(Role.COMMUNICATION))
    waits = peer_waits(timeline, matching)
    wait_ns: dict[int, int | None] = dict.fromkeys(timeline.processes)
    transfer_ns = wait_ns.copy()
    for group in groups(ops.rank[rows]):
        mine, rank = rows[group], int(ops.rank[rows[group[0]]])
        if (waits[mine] != MISSING).any():
            wait_ns[rank] = waited = int(waits[mine].clip(0).sum())
            transfer_ns[rank] = int((ops.finish - ops.begin)[mine].sum()) - waited
    return Collectives(
        matched=int(np.count_nonzero(np.unique(matching.collective[rows]) != MISSING)),
        wait_ns=wait_ns,
        transfer_ns=transfer_ns,
        clock_shift_ns=matching.shifts,
        residual_ns=matching.residual_ns,
        late_ranks=_late_ranks(timeline, matching, held, waits),
        kinds=_kinds(timeline, matching, rows, waits, rules),
    )


def _late_ranks(timeline: Timeline, matching: Matching, held: Mask, waits: Ints) -> pd.DataFrame:
    """A rank's reason is where it spent more time than its peers since their collective before."""
    ops, size = timeline.ops, matching.count
    rows = np.flatnonzero(matching.collective != MISSING)
    collective = matching.collective[rows]
    members = np.bincount(collective, minlength=size)
    is_last = ops.begin[rows] == joined_at(timeline, matching)[collective]
    last = max_by(collective[is_last], np.flatnonzero(is_last), size)
    caused = sum_by(collective, np.where(held[rows] & ~is_last, waits[rows], 0), size)

    before = at(rows, previous_in_group(ops.rank[rows]))
    since = np.where(before == MISSING, np.searchsorted(ops.rank, ops.rank[rows]), before + 1)
    spent = {}
    for role in np.unique(ops.role) if len(rows) else ():
        total = np.append(0, np.cumsum(np.where(ops.role == role, ops.finish - ops.begin, 0)))
        spent[str(ROLES[role])] = total[rows] - total[since]
    total = np.append(0, np.cumsum(ops.starved_ns + ops.in_call_ns + ops.latency_ns))
    spent["host"] = total[rows + 1] - total[since]
    spent["started later"] = np.where(before == MISSING, ops.begin[since] - ops.begin.min(), 0)
    excess = {why: ns[last] - sum_by(collective, ns, size) / members for why, ns in spent.items()}

    records, passed_on = [], hand_overs(timeline)[rows] if size else is_last
    for group in groups(ops.rank[rows[last]]):
        if caused_ns := int(caused[group].sum()):
            # Weighted, so that the collectives at which peers waited longest decide.
            reason = max(excess, key=lambda why: float(excess[why][group] @ (caused[group] / members[group])))
            # Pipeline stages do different work, so comparing their roles would mislead.
            if 2 * caused[group][passed_on[last[group]]].sum() > caused_ns:
                reason = "its pipeline stage"
            rank = ops.rank[rows[last[group[0]]]]
            records.append(
                {
                    "rank": rank,
                    "times_last": np.count_nonzero(caused[group]),
                    "caused_ns": caused_ns,
                    "reason": reason,
                }
            )
    records.sort(key=lambda record: -record["caused_ns"])
    return frame(records, "rank times_last caused_ns reason")


def _kinds(timeline: Timeline, matching: Matching, rows: Ints, waits: Ints, rules: Rules) -> pd.DataFrame:
    """By library and collective, summed over ranks."""
    ops, records = timeline.ops, []
    own = (ops.finish - ops.begin)[rows]
    for (library, collective), group in communication_kinds(timeline, rows).items():
        mine = rows[group]
        one_sided = ops.has(Trait.ONE_SIDED)[mine]
        known = (waits[mine] != MISSING) | one_sided
        wait = waits[mine].clip(0)
        bus_bytes, whole = _bus_bytes(timeline, matching, mine, collective)
        bus_bytes = np.where(ops.bytes[mine] > 0, ops.bytes[mine], bus_bytes)  # A copy records its own.
        sized = ~np.isnan(bus_bytes)
        transfer = int((own[group] - wait)[sized].sum())
        gpu = rules.gpu(timeline.device(mine[0]).name)
        share = wait.sum() / max(own[group].sum(), 1)
        records.append(
            {
                "library": library,
                "collective": collective,
                "count": len(mine),
                "wait_ns": int(wait.sum()) if known.any() else None,
                "transfer_ns": int((own[group] - wait).sum()) if known.any() else None,
                "verdict": _verdict(
                    share, bool((whole | one_sided).all() or ops.has(Trait.PEER_WAIT)[mine].any())
                ),
                "bus_gbps": float(bus_bytes[sized].sum() / transfer) if transfer else None,
                # With peers out of view, some waiting is counted as transfer.
                "bus_is_lower_bound": not whole[sized].all() if transfer else None,
                "link_gbps": gpu.link_gbps if gpu else None,
            }
        )
    columns = "library collective count wait_ns transfer_ns verdict bus_gbps bus_is_lower_bound link_gbps"
    return frame(records, columns)


def _verdict(waiting: float, all_waiting_seen: bool) -> str:
    if waiting > 2 / 3:
        return "skew"
    return "inconclusive" if not all_waiting_seen else "mixed" if waiting > 1 / 3 else "transfer"


def _bus_bytes(
    timeline: Timeline, matching: Matching, rows: Ints, collective: str | None
) -> tuple[Floats, Mask]:
    """Bytes over each member's link, as nccl-tests counts them, and whether all its peers are in view."""
    messages = timeline.messages
    message = row_of(messages.op, rows)
    members = np.bincount(matching.collective + 1)[matching.collective[rows] + 1] * (
        matching.collective[rows] >= 0
    )
    world = timeline.world_size
    size = np.where(at(messages.peer, message) != MISSING, 2, at(messages.group_size, message))
    size = np.where((size == MISSING) & (members == world), world, size)
    whole = (members > 0) & np.where(size == MISSING, world == len(timeline.processes), members >= size)

    payload = np.maximum(at(messages.bytes_in, message), at(messages.bytes_out, message))
    others = (size - 1) / np.maximum(size, 1)
    direct = (at(messages.peer, message) != MISSING) | (collective in ("broadcast", "reduce"))
    recorded = named(timeline.strings, at(messages.collective, message), r"(?i)all_?reduce")
    factor = np.where(direct, 1, np.where(recorded | (collective == "all_reduce"), 2, 1) * others)
    return np.where((payload > 0) & (size > 1), payload * factor, np.nan), whole
