"""A line each on the device, launches, communication and peers."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pandas as pd

from gpuscope.analysis.collectives import FUSED
from gpuscope.analysis.launches import SHORT_KERNEL_NS
from gpuscope.units import count, duration, percent

if TYPE_CHECKING:
    from gpuscope.replay.breakdown import Breakdown
    from gpuscope.results.analysis import Analysis

Rows = Iterator[tuple[str, str]]
_NOTABLE = 0.005


def launches(part: "Breakdown", each: int) -> Rows:
    """`each` divides totals down to one step of one rank."""
    found, devices = part.launches, part.devices
    if found is None:
        return
    busy = devices["busy_ns"].sum() / each
    short = f", {found.short_kernels / each:,.0f} under {duration(SHORT_KERNEL_NS)}" * bool(
        found.short_kernels
    )
    depth = "" if found.median_queue_depth is None else f"; queue depth {found.median_queue_depth:,}"
    yield (
        "GPU",
        f"busy {duration(busy)} with {count(devices['kernels'].sum() / each, 'kernel')}{short}{depth}",
    )
    if found.call_ns is not None and found.starved_ns is not None and found.latency_ns is not None:
        graphs = f" ({count(found.graph_calls / each, 'graph')})" * bool(found.graph_calls)
        call, starved, latency, gap = (
            duration(ns / each) for ns in (found.call_ns, found.starved_ns, found.latency_ns, found.gap_ns)
        )
        yield (
            "launches",
            f"{call} in {count(found.calls / each, 'call')}{graphs}; the GPU starves for {starved}, "
            f"and loses {latency} to latency and {gap} to gaps",
        )


def communication(part: "Breakdown", each: int) -> Rows:
    if not len(part.overlap):
        return
    total, exposed = (part.devices[key].sum() / each for key in ("own_comm_ns", "own_exposed_ns"))
    kinds = part.overlap.groupby(["library", "collective"])[["total_ns", "exposed_ns"]].sum() / each
    listed = [
        f"{' '.join(kind)} {duration(row['exposed_ns'])} of {duration(row['total_ns'])}"  # type: ignore[arg-type]
        for kind, row in kinds.sort_values("exposed_ns", ascending=False).head(3).iterrows()
    ]
    words = f"{duration(exposed)} of {duration(total)} is exposed: {', '.join(listed)}"
    words = f"{listed[0]} is exposed" if len(kinds) == 1 else words
    if pd.notna(sms := part.overlap["sms"].max()):
        words += f"; holds up to {count(sms, 'SM')}"
    yield "communication", words


def peers(analysis: "Analysis") -> Rows:
    """Totals over the window."""
    found, path = analysis.collectives, analysis.critical_path
    if found is None or path is None:
        return
    if found.matched:
        shift = max(map(abs, found.clock_shift_ns.values()))
        drift = max(map(abs, found.clock_drift_ppm.values()))
        moved = f"clocks moved by up to {duration(shift)}" if shift or drift else "clocks agree"
        moved += f" and {drift:.3g} ppm" * bool(drift)
        yield (
            "collectives",
            f"{found.matched:,} matched; {moved}, residual {duration(found.residual_ns or 0)}",
        )
    for kind in found.kinds.dropna(subset=["wait_share"]).head(4).to_dict("records"):
        words = f"{percent(kind['wait_share'])} is waiting for peers"
        if kind["collective"] == FUSED:
            yield "fused kernels", f"{words}; the rest is their work and transfer"
            continue
        if pd.notna(kind["bus_gbps"]):
            bound = "no less than " * bool(kind["bus_is_lower_bound"])
            words += f"; the rest moves at {bound}{kind['bus_gbps']:.3g} GB/s"
            words += f" (link: {kind['link_gbps']:g})" if pd.notna(kind["link_gbps"]) else ""
        yield kind["collective"], f"{words}; verdict: {kind['verdict']}"
    for title, table, note in (
        ("late rank", found.late_ranks, " in all"),
        ("one-off wait", found.one_off_waits, ", which the means for GPU and communication include"),
    ):
        late = next(iter(table.to_dict("records")), None)
        if late and late["caused_ns"] > _NOTABLE * path.length_ns:
            plain = {"started later": "started later", "its pipeline stage": "they need its stage's output"}
            reason = plain.get(late["reason"], f"more time in {late['reason']}")
            yield (
                title,
                f"rank {late['rank']} came last {count(late['times_last'], 'time')} ({reason}), and kept "
                f"its peers waiting for {duration(late['caused_ns'])}{note}",
            )
    if len(analysis.imbalance):
        sums = (
            analysis.imbalance.groupby(["phase", "work"], sort=False)[["mean_ns", "excess_ns"]]
            .mean()
            .reset_index()
        )
        uneven = sums[sums["excess_ns"] > 0.02 * sums["mean_ns"]].sort_values("excess_ns", ascending=False)
        for row in uneven.head(2).to_dict("records"):
            phase = "" if row["phase"] == "unknown" else f"{row['phase']} "
            yield (
                "imbalance",
                f"{row['work']} in a {phase}layer: the slowest rank takes {duration(row['excess_ns'])} "
                f"more than the mean of {duration(row['mean_ns'])}",
            )
