"""The tables behind the report."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pandas as pd
from rich.console import RenderableType

from gpuscope.analysis.frames import texts
from gpuscope.render.terminal import heading, shorten, table
from gpuscope.trace import MISSING
from gpuscope.units import duration, step_name

if TYPE_CHECKING:
    from gpuscope.replay.breakdown import Breakdown
    from gpuscope.results.analysis import Analysis
    from gpuscope.results.recording import Recording

_ROWS = 12


def details(analysis: "Analysis") -> Iterator[RenderableType]:
    if analysis.total is None:
        return
    parts = {f"all {step_name(phase)}s": part for phase, part in analysis.by_phase.items()}
    for name, part in ({"the trace": analysis.total} if analysis.window == "all" else parts).items():
        yield from _breakdown(name, part, "Ops" if analysis.recording.on_cpu else "Kernels")
    yield from _by_shapes(analysis.recording)
    if len(analysis.batches) > 1:
        yield from frame_table("Steps by size", analysis.batches, "phase tokens steps step_ns", 2 * _ROWS)
    if analysis.collectives:
        yield from frame_table(
            "Late ranks", analysis.collectives.late_ranks, "rank times_last caused_ns reason"
        )
    if len(analysis.imbalance):
        uneven = analysis.imbalance.sort_values("excess_ns", ascending=False)
        yield from frame_table(
            "Most uneven layers", uneven, "phase work layer mean_ns excess_ns slowest_rank"
        )


def frame_table(title: str, frame: pd.DataFrame, columns: str, most: int = _ROWS) -> Iterator[RenderableType]:
    """Columns that end in _ns are shown as durations."""
    if not len(frame):
        return
    names = columns.split()
    yield heading(title + f" (first {most} of {len(frame)})" * (len(frame) > most))
    align = "".join(
        "r" if name.endswith("_ns") or pd.api.types.is_numeric_dtype(frame[name]) else "w" for name in names
    )
    rows = [[_cell(name, record[name]) for name in names] for record in frame.head(most).to_dict("records")]
    yield table(align, rows, [name.removesuffix("_ns").replace("_", " ") for name in names])


def _breakdown(name: str, part: "Breakdown", noun: str) -> Iterator[RenderableType]:
    path = part.critical_path
    yield from frame_table(
        f"{noun} on the critical path, in {name}",
        path.kernels.rename(columns={"ns": "time_ns"}),
        "name role time_ns",
    )
    for title, frame in (("Host ops", path.host_ops), ("Python frames", path.host_frames)):
        yield from frame_table(
            f"{title} on the critical path", frame.rename(columns={"ns": "time_ns"}), "name time_ns", 8
        )
    if launches := part.launches:
        overheads = "count running_ns call_ns latency_ns gap_ns starved_ns"
        yield from frame_table(
            "Launch overhead by kernel, over all ranks", launches.by_kernel, f"kernel {overheads}"
        )
        yield from frame_table("Launch overhead by launching op", launches.by_op, f"op {overheads}", 8)
        idle = pd.DataFrame({"cause": list(launches.idle_ns), "idle_ns": list(launches.idle_ns.values())})
        yield from frame_table("Idle time by cause", idle[idle["idle_ns"] > 0], "cause idle_ns")
        unknown = launches.by_kernel[launches.by_kernel["role"] == "unknown"]
        yield from frame_table("Kernels with no role", unknown, "kernel count total_ns")
    yield from frame_table(
        "Communication", part.overlap, "rank library collective count hidden_ns exposed_ns sms"
    )


def _by_shapes(recording: "Recording") -> Iterator[RenderableType]:
    from gpuscope.results.recording import job_of

    timeline = job_of(recording).timeline
    origins = timeline.origins
    # Types are known without shapes where an eager trace was at another batch.
    rows = origins.types != MISSING
    if not rows.any():
        return
    keys = ["operator", "shapes", "frame"]
    ops = pd.DataFrame({key: texts(timeline.strings, getattr(origins, key)[rows]) for key in keys})
    ops["ns"] = timeline.ops.duration[rows]
    totals = (
        ops.groupby(keys, observed=True, dropna=False)["ns"].agg(count="size", total_ns="sum").reset_index()
    )
    totals["source"] = totals["frame"].astype("string").str.replace(r"^\S*/", "", regex=True)
    totals["shapes"] = totals["shapes"].astype("string").str.replace(r"(, \[\])+(?=\]$)| ", "", regex=True)
    longest = totals.sort_values("total_ns", ascending=False)
    yield from frame_table(
        "Device time by operator, in the trace", longest, "operator shapes source count total_ns"
    )


def _cell(column: str, value: Any) -> str:
    if pd.isna(value):
        return "-"
    if isinstance(value, int | float):
        return duration(value) if column.endswith("_ns") else f"{value:,.0f}"
    return shorten(str(value), 60)
