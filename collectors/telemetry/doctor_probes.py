"""Measures what launching costs on one GPU, with and without the profiler, and its bandwidths."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile, record_function

from gpuscope.analysis.arrays import at, named, row_of
from gpuscope.collectors.torch_names import hold_stream, profiler_options
from gpuscope.readers import read_file
from gpuscope.side_format import MachineCosts
from gpuscope.trace import MISSING, Ints, OpKind, Trace

# Well under the launch queue's depth, at which a launch would block.
_KERNELS = 256
_REPEATS = 15
_COPY_BYTES = 256 * 2**20
_FEWEST_CASES = 10


@contextmanager
def traced(cuda: bool) -> Iterator[list[Trace]]:
    """Profiles the block as a recording would. The list is filled when the block ends."""
    traces: list[Trace] = []
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * cuda]
    options, _ = profiler_options(enable_cuda_sync_events=True)
    with profile(activities=activities, record_shapes=True, **options) as profiler:
        yield traces
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(file := Path(folder, "trace.json")))
        traces += read_file(file, cache=False)


def calibrate(device: int) -> tuple[MachineCosts, Trace]:
    """CUPTI stays attached once it has run, so this must be the process's first profile."""
    with torch.cuda.device(device):
        cell = torch.zeros(1, device="cuda")
        one, many = _graph(cell, 1), _graph(cell, _KERNELS)

        def eager() -> None:
            for _ in range(_KERNELS):
                cell.add_(1)

        def costs() -> tuple[float, float, float]:
            small, large = _host_ns(one.replay), _host_ns(many.replay)
            return _host_ns(eager) / _KERNELS, small, max(large - small, 0) / (_KERNELS - 1)

        bandwidths = _bandwidths(device)
        launch, graph_launch, node = costs()
        with traced(cuda=True) as traces:
            profiled_launch, _, profiled_node = costs()
            for name, work in (("stream", eager), ("graph", many.replay)):
                hold_stream(cell.device)
                with record_function(f"probe::{name}"):
                    work()
                torch.cuda.synchronize()
            with record_function("probe::idle"):
                for _ in range(4 * _REPEATS):
                    cell.add_(1)
                    torch.cuda.synchronize()
    name, trace = torch.cuda.get_device_name(device), traces[0]
    on_device = delays(trace) | bandwidths
    return MachineCosts(name, launch, profiled_launch, graph_launch, node, profiled_node, **on_device), trace


def delays(trace: Trace) -> dict[str, float | None]:
    """The device's side of launching, defined as `analyze` defines it."""
    ops, calls = trace.ops, trace.calls
    launch = row_of(calls.correlation, ops.correlation)
    called, returned = at(calls.start, launch), at(calls.end, launch)

    def probe(name: str) -> Ints:
        spans = trace.spans.take(named(trace.strings, trace.spans.name, f"^probe::{name}$"))
        inside = ((spans.start[:, None] <= called) & (called <= spans.end[:, None])).any(0)
        return np.flatnonzero(inside & (launch != MISSING) & (ops.kind == OpKind.KERNEL))

    def gaps(rows: Ints) -> Ints:
        # A kernel that was not yet launched when the last one ended was waiting for the host.
        queued = returned[rows[1:]] <= ops.end[rows[:-1]]
        return (ops.start[rows[1:]] - ops.end[rows[:-1]])[queued]

    idle = probe("idle")
    found = {
        "latency_ns": ops.start[idle] - returned[idle],
        "stream_gap_ns": gaps(probe("stream")),
        "graph_gap_ns": gaps(probe("graph")),
    }
    return {k: max(float(np.median(ns)), 0) if len(ns) >= _FEWEST_CASES else None for k, ns in found.items()}


def _graph(cell: torch.Tensor, kernels: int) -> torch.cuda.CUDAGraph:
    cell.add_(1)  # a kernel's first launch loads it, which a capture does not allow
    graph = torch.cuda.CUDAGraph()
    # The default capture stream belongs to whichever GPU first asked for it.
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        for _ in range(kernels):
            cell.add_(1)
    return graph


def _host_ns(work: Callable[[], object]) -> float:
    times = []
    for _ in range(_REPEATS):
        torch.cuda.synchronize()
        began = time.perf_counter_ns()
        work()
        times.append(time.perf_counter_ns() - began)
    torch.cuda.synchronize()
    return statistics.median(times)


def _bandwidths(device: int) -> dict[str, float | None]:
    size = min(_COPY_BYTES, torch.cuda.mem_get_info()[0] // 8)
    here = torch.zeros(size, dtype=torch.uint8, device="cuda")
    others = (each for each in range(torch.cuda.device_count()) if each != device)
    peer = next((each for each in others if torch.cuda.can_device_access_peer(device, each)), None)

    def rate(make: Callable[[], torch.Tensor], inward: bool = False, passes: int = 1) -> float | None:
        try:
            there = make()
        except RuntimeError:  # no room, or a limit on pinned memory
            return None
        return passes * (_copy_gbps(there, here) if inward else _copy_gbps(here, there))

    def pinned() -> torch.Tensor:
        return torch.zeros(size, dtype=torch.uint8, pin_memory=True)

    return {
        "memory_gbps": rate(here.clone, passes=2),  # each byte is read and written
        "to_device_gbps": rate(pinned, inward=True),
        "to_host_gbps": rate(pinned),
        "peer_gbps": None if peer is None else rate(lambda: here.to(f"cuda:{peer}")),
    }


def _copy_gbps(source: torch.Tensor, target: torch.Tensor) -> float:
    def copy(times: int) -> int:
        began = time.perf_counter_ns()
        for _ in range(times):
            target.copy_(source, non_blocking=True)
        for each in (source, target):
            if each.is_cuda:
                torch.cuda.synchronize(each.device)
        return time.perf_counter_ns() - began

    copy(2)
    return source.nbytes * _REPEATS / copy(_REPEATS)
