"""Hand-built side tables, for traces from `sketch`. Times are its microseconds."""

from sketch import ORIGIN, US

from gpuscope.collectors.side_tables import write_table
from gpuscope.side_format import METRICS

FACTS = {
    "name": "NVIDIA H100 80GB HBM3",
    "max_sm_mhz": 1980,
    "power_limit_w": 700,
    "memory_bytes": 80 * 2**30,
}


def at(time):
    return round((ORIGIN + time) * US)


def write_samples(folder, times, rank=0, facts=None, device=0, **metrics):
    """Each metric is a constant, or a function of the time."""
    rows = [
        {"time_ns": at(time), "device": device}
        | {name: value(time) if callable(value) else value for name, value in metrics.items()}
        for time in times
    ]
    columns = {"time_ns": "int64", "device": "int32"} | dict.fromkeys(METRICS, "double")
    gpus = [{"device": device, "key": f"gpu{rank}"} | FACTS | (facts or {})]
    write_table(folder, rank, "nvml", columns, rows, gpus=gpus)


def write_processes(folder, times, processes, rank=0, pid=100):
    """`processes` are (pid, mps, memory_bytes, utilisation)."""
    columns = {"time_ns": "int64", "device": "int32", "pid": "int64", "mps": "bool"}
    columns |= {"memory_bytes": "double", "utilisation": "double"}
    rows = [dict(zip(columns, (at(time), 0, *each), strict=True)) for time in times for each in processes]
    write_table(folder, rank, "processes", columns, rows, pid=pid)


def write_routes(folder, calls, rank=0, placement=None):
    """`calls` are (time in nanoseconds, layer, tokens for each expert). `placement` is by layer."""
    columns = {"time_ns": "int64", "layer": "int32", "tokens": "int32[]"}
    rows = [dict(zip(columns, call, strict=True)) for call in calls]
    write_table(folder, rank, "routing", columns, rows, placement=placement or {})
