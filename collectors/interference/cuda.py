"""Inside a worker on a GPU: its streams, and the green contexts behind some of them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from gpuscope.collectors.interference.worker import TrialError, UnavailableError
from gpuscope.errors import missing_extra

_streams: dict[str, torch.cuda.Stream] = {}
# A green context must outlive its stream and the graphs captured on it.
_contexts: list[object] = []


def facts() -> tuple[str, str, int]:
    """The device's name, UUID and SMs. Under MPS, the SMs are as many as the cap allows."""
    if not torch.cuda.is_available():
        raise TrialError(f"torch {torch.__version__} finds no CUDA device")
    # An MPS server hears of a client only once it has a context.
    torch.zeros(1, device="cuda")
    found = torch.cuda.get_device_properties(0)
    return found.name, str(found.uuid), found.multi_processor_count


def make_streams(priorities: dict[str, int]) -> list[tuple[int, int]]:
    """The handle and the granted priority of each."""
    for name, priority in priorities.items():
        _streams[name] = torch.cuda.Stream(priority=priority)  # type: ignore[no-untyped-call]
    return [(_streams[name].cuda_stream, _streams[name].priority) for name in priorities]


def make_partitions(share: float) -> list[tuple[str, int, set[int]]]:
    """Two green contexts: each one's stream, the SMs it was granted, and those that a kernel ran on."""
    torch.zeros(1, device="cuda")
    try:
        from cuda.core import ContextOptions, Device, SMResourceOptions

        from gpuscope.collectors.interference.sm_probe import sms_reached
    except ImportError as error:
        # cuda.core's own words name the cuda-bindings that it wants.
        remedy = missing_extra("green contexts", "cuda-core", "green-contexts", "triton").remedy
        raise UnavailableError(f"cuda.core or Triton does not load ({error}). {remedy}") from None
    device = Device(0)
    device.set_current()
    whole = device.resources.sm
    count = partition_size(share, whole.sm_count, whole.min_partition_size, whole.coscheduled_alignment)
    # torch's own GreenContext splits the whole device afresh each time, so two of them overlap.
    groups, rest = whole.split(SMResourceOptions(count=count))
    found = []
    for part in (groups[0], rest):
        context = device.create_context(ContextOptions(resources=[part]))
        stream, name = context.create_stream(), f"green {len(_contexts)}"
        _contexts.append((context, stream))
        _streams[name] = torch.cuda.ExternalStream(int(stream.handle))  # type: ignore[no-untyped-call]
        found.append((name, part.sm_count, sms_reached(lambda step, name=name: capture(step, name))))
    return found


def partition_size(share: float, sms: int, least: int, alignment: int) -> int:
    """The nearest size that the driver grants and that leaves a partition for the neighbour."""
    unit = max(alignment, 2)
    sizes = [size for size in range(unit, sms, unit) if least <= size <= sms - least]
    if not sizes:
        raise TrialError(f"{sms} SMs are too few to split")
    return min(sizes, key=lambda size: abs(size - share * sms))


def capture(step: Callable[[], object], name: str) -> Callable[[], None]:
    """As a graph, a step needs next to no Python, so two threads do not measure each other's GIL."""
    stream: Any = _streams.get(name) or _plain_stream(name)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # Compiling kernels and making cuBLAS's workspace are not allowed during capture.
        step()
    stream.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        step()

    def replay() -> None:
        with torch.cuda.stream(stream):
            graph.replay()
        stream.synchronize()

    return replay


@cache
def _plain_stream(name: str) -> torch.cuda.Stream:
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]
