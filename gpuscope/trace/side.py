"""What a run folder holds beside its traces. Times are Unix nanoseconds on the rank's own host."""

from dataclasses import dataclass, field

from gpuscope.side_format import GpuFacts, MachineCosts
from gpuscope.trace.table import Floats, Ints, Mask


@dataclass(frozen=True, eq=False)
class Samples:
    """One rank's NVML readings, sorted by time. A value that was not read is NaN."""

    gpus: tuple[GpuFacts, ...]
    time: Ints
    device: Ints
    metrics: dict[str, Floats]


@dataclass(frozen=True, eq=False)
class Tenants:
    """The processes on one rank's GPUs: a row for each, each time that they were listed."""

    own_pid: int
    time: Ints
    device: Ints
    pid: Ints
    mps: Mask
    memory_bytes: Floats
    utilisation: Floats


@dataclass(frozen=True, eq=False)
class Routes:
    """One rank's router calls, sorted by time."""

    time: Ints
    layer: Ints
    experts: Ints
    tokens: Ints  # [calls, most experts]
    placement: dict[int, list[int]]  # by layer, the rank that holds each expert, where that was given


@dataclass(frozen=True, eq=False)
class SideTables:
    samples: dict[int, Samples] = field(default_factory=dict)  # by rank, as are the next two
    tenants: dict[int, Tenants] = field(default_factory=dict)
    routes: dict[int, Routes] = field(default_factory=dict)
    machine_costs: MachineCosts | None = None
