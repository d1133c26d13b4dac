"""What this machine can record, and what was measured on it."""

from collections.abc import Iterator

from rich.console import RenderableType

from gpuscope.collectors.telemetry.doctor import Checkup
from gpuscope.render.terminal import heading, paragraph, table, text
from gpuscope.side_format import MachineCosts
from gpuscope.units import duration

_ANYWAY = "gpuscope can analyse any trace, and record a server or command that has its own torch."
_VERDICTS = {
    "gpu": "This machine can record GPU runs.",
    "cpu": f"This machine can record CPU runs only, with this torch. {_ANYWAY}",
    "nothing": f"This machine cannot record with this Python. {_ANYWAY}",
}
_STYLES = {"ok": "green", "warning": "yellow", "missing": "red"}


def checkup_lines(checkup: Checkup) -> Iterator[RenderableType]:
    yield text(_VERDICTS[checkup.records], "bold")
    yield text("")
    rows: list[tuple[object, ...]] = []
    for check in checkup.checks:
        rows.append((text(check.status, _STYLES[check.status]), check.name, check.detail))
        rows += [("", "", text(f"> {check.remedy}", "dim"))] if check.remedy else []
    yield table("llw", rows)
    if checkup.calibration:
        yield heading(f"Measured on {checkup.calibration.gpu}")
        yield table("lr", _figures(checkup.calibration))
        if checkup.kept:
            yield paragraph("Later recordings carry these, and the replay uses them in place of defaults.")


def _figures(measured: MachineCosts) -> list[tuple[str, str]]:
    times = {
        "Host time for one small op": measured.launch_ns,
        "  added by the profiler": max(measured.profiled_launch_ns - measured.launch_ns, 0),
        "Launch to start on an idle GPU": measured.latency_ns,
        "Gap between kernels in a stream": measured.stream_gap_ns,
        "Gap between kernels in a graph": measured.graph_gap_ns,
        "Host time for a graph launch": measured.graph_launch_ns,
        "  added by each kernel": measured.graph_node_ns,
        "  the same under the profiler": measured.profiled_graph_node_ns,
    }
    rates = {
        "Device memory, read and write": measured.memory_gbps,
        "Pinned host to device": measured.to_device_gbps,
        "Device to pinned host": measured.to_host_gbps,
        "Device to a peer": measured.peer_gbps,
    }
    return [
        *((name, "-" if ns is None else duration(ns)) for name, ns in times.items()),
        *((name, "-" if rate is None else f"{rate:,.1f} GB/s") for name, rate in rates.items()),
    ]
