"""Sets NVML's samples against the window: means, throttling, other tenants and energy."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from gpuscope.analysis.arrays import groups
from gpuscope.analysis.clock import Clock
from gpuscope.analysis.intervals import Intervals
from gpuscope.analysis.window import Window
from gpuscope.side_format import METRICS, GpuFacts
from gpuscope.trace import MISSING, Floats, Ints
from gpuscope.trace.side import Samples, SideTables

# NVML's reasons for a lower clock, without the harmless ones: an idle GPU and a display's setting.
REASONS = {
    0x2: "application clocks",
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x10: "sync boost",
    0x20: "temperature",
    0x40: "temperature",
    0x80: "power brake",
    0x200: "board limit",
    0x400: "reliability",
}
MEANS = tuple(name for name in METRICS if name not in ("memory_used_bytes", "energy_j", "clock_reasons"))
# The energy counter moves about ten times a second, so a shorter window's error would pass 20%.
LEAST_ENERGY_NS = 500_000_000
# How far from the window a sample may lie and still stand for it, when none lies inside.
_NEAR_NS = 300_000_000


@dataclass(frozen=True, eq=False)
class Watched:
    """One rank's GPU during the window. Times are on the timeline's clock."""

    rank: int
    facts: GpuFacts
    stretches: Intervals
    tokens: int | None
    time: Ints
    metrics: dict[str, Floats]
    clock: Clock


def watch(side: SideTables, window: Window, clocks: dict[int, Clock]) -> list[Watched]:
    found = []
    ops, steps = window.timeline.ops, window.timeline.steps
    for rank, samples in sorted(side.samples.items()):
        own = slice(*np.searchsorted(ops.rank, (rank, rank + 1)))
        if not len(devices := pd.unique(ops.device[own])):
            continue
        sampled = pd.unique(window.period[own])
        sampled = sampled[sampled != MISSING]
        stretches = Intervals.union(steps.start[sampled], steps.end[sampled])
        if window.whole or not len(sampled):
            stretches = Intervals(ops.start[own].min(keepdims=True), ops.end[own].max(keepdims=True))
        counted = len(sampled) and (steps.tokens[sampled] != MISSING).all()
        tokens = int(steps.tokens[sampled].sum()) if counted else None
        for facts in _gpus(samples, devices, rank):
            rows = samples.device == facts.device
            metrics = {name: values[rows] for name, values in samples.metrics.items()}
            time = clocks[rank](samples.time[rows])
            found.append(Watched(rank, facts, stretches, tokens, time, metrics, clocks[rank]))
    return found


def _gpus(samples: Samples, traced: Ints, rank: int) -> list[GpuFacts]:
    """A stray context on another GPU is common under torchrun, and that GPU is not this rank's."""
    described = {facts.device: facts for facts in samples.gpus}
    used = np.intersect1d(samples.device, traced).tolist()
    return [described.get(device, GpuFacts(device, f"{rank}:{device}")) for device in used]


def during(time: Ints, stretches: Intervals) -> Ints:
    """The rows from the window's start to its end, or else the nearest one."""
    start, end = stretches.start[0], stretches.end[-1]
    away = np.maximum(np.maximum(start - time, time - end), 0)
    return np.flatnonzero(away <= min(away.min(initial=_NEAR_NS), _NEAR_NS))


def throttled(reasons: Floats) -> Floats:
    """1 or 0, and NaN where the reasons were not read."""
    return np.where(np.isnan(reasons), np.nan, _bits(reasons) & sum(REASONS) != 0)


def describe(gpu: Watched, side: SideTables) -> dict[str, Any]:
    def readings(name: str) -> Floats:
        known = np.flatnonzero(~np.isnan(gpu.metrics[name]))
        return gpu.metrics[name][known[during(gpu.time[known], gpu.stretches)]]

    rows = during(gpu.time, gpu.stretches)
    reasons, memory = gpu.metrics["clock_reasons"][rows], readings("memory_used_bytes")
    slowed, bits = throttled(reasons), _bits(reasons)
    commonest = sorted(REASONS, key=lambda bit: -np.count_nonzero(bits & bit))
    return {
        **asdict(gpu.facts),
        **{name: _mean(readings(name)) for name in MEANS},
        **_tenants(gpu, side),
        "rank": gpu.rank,
        "samples": len(rows),
        "memory_used_bytes": int(memory.max()) if len(memory) else None,
        "energy_j": energy(gpu, gpu.stretches),
        "tokens": gpu.tokens,
        "throttled": _mean(slowed),
        "throttled_sm_mhz": _mean(gpu.metrics["sm_mhz"][rows][slowed == 1]),
        "reasons": list(dict.fromkeys(REASONS[bit] for bit in commonest if (bits & bit).any())),
    }


def energy(gpu: Watched, stretches: Intervals) -> float | None:
    """Joules in the stretches: from the counter, or else from the power."""
    # A slice has no meter of its own.
    if gpu.facts.mig or stretches.length < LEAST_ENERGY_NS:
        return None
    for time, total in (_counter(gpu), _integrated_power(gpu)):
        if len(time) > 1 and (np.diff(total) >= 0).all():
            start, end = (edge.clip(time[0], time[-1]) - time[0] for edge in (stretches.start, stretches.end))
            if 2 * (covered := int((end - start).sum())) >= stretches.length:
                used = np.interp(end, time - time[0], total) - np.interp(start, time - time[0], total)
                return float(used.sum()) * stretches.length / covered
    return None


def _counter(gpu: Watched) -> tuple[Ints, Floats]:
    """Only a reading that differs from the one before it is fresh."""
    known = np.flatnonzero(~np.isnan(total := gpu.metrics["energy_j"]))
    fresh = known[1:][np.diff(total[known]) != 0]
    return gpu.time[fresh], total[fresh]


def _integrated_power(gpu: Watched) -> tuple[Ints, Floats]:
    known = ~np.isnan(power := gpu.metrics["power_w"])
    time, watts = gpu.time[known], power[known]
    return time, np.r_[0, np.cumsum(np.diff(time) * (watts[1:] + watts[:-1]) / 2e9)]


def _tenants(gpu: Watched, side: SideTables) -> dict[str, Any]:
    unknown = dict.fromkeys(("foreign_processes", "foreign_bytes", "foreign_utilisation", "mps"))
    if (table := side.tenants.get(gpu.rank)) is None:
        return unknown
    rows = np.flatnonzero(table.device == gpu.facts.device)
    if not len(rows := rows[during(gpu.clock(table.time[rows]), gpu.stretches)]):
        return unknown
    lists = [rows[each] for each in groups(table.time[rows])]
    # With MPS, the one process that is not a client is the server.
    lists = [each[table.mps[each]] if table.mps[each].any() else each for each in lists]
    # The job's own ranks are no strangers, even one that only holds a stray context here.
    sharers = {gpu.rank} | {
        rank for rank, each in side.samples.items() if any(g.key == gpu.facts.key for g in each.gpus)
    }
    mps, ours = bool(table.mps[rows].any()), [side.tenants[r].own_pid for r in sharers if r in side.tenants]
    if table.own_pid not in table.pid[rows]:
        # In a container the pids are the host's, so all that can be done is to count.
        return unknown | {"foreign_processes": max(max(map(len, lists)) - len(sharers), 0), "mps": mps}
    others = [each[~np.isin(table.pid[each], ours)] for each in lists]
    memory = float(np.max([table.memory_bytes[each].sum() for each in others]))
    return {
        "foreign_processes": max(map(len, others)),
        "foreign_bytes": None if np.isnan(memory) else int(memory),
        "foreign_utilisation": _mean(np.array([table.utilisation[each].sum() for each in others])),
        "mps": mps,
    }


def _bits(reasons: Floats) -> Ints:
    return np.nan_to_num(reasons).astype(np.int64)


def _mean(values: Floats) -> float | None:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else None
