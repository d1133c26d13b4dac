"""What the writers and readers of side tables share. A recorded program imports it, and may lack NumPy."""

from dataclasses import dataclass

FORMAT = 1
METADATA_KEY = b"gpuscope"
MOST_EXPERTS = MOST_LAYERS = 4096
# Shares run from 0 to 1. A GPU may give any subset.
METRICS = (
    "utilisation",
    "memory_activity",
    "memory_used_bytes",
    "power_w",
    "energy_j",
    "sm_mhz",
    "memory_mhz",
    "temperature_c",
    "clock_reasons",
    "sm_active",
    "sm_occupancy",
    "tensor_active",
    "dram_active",
    "pcie_tx_gbps",
    "pcie_rx_gbps",
    "nvlink_tx_gbps",
    "nvlink_rx_gbps",
)


def table_name(rank: int, kind: str) -> str:
    return f"rank{rank}.{kind}.parquet"


@dataclass(frozen=True)
class GpuFacts:
    device: int  # CUDA's index in the recording process
    key: str  # a digest of the UUID: equal for ranks that share a GPU
    name: str | None = None
    mig: bool | None = None
    memory_bytes: float | None = None
    power_limit_w: float | None = None
    max_sm_mhz: float | None = None


@dataclass(frozen=True)
class MachineCosts:
    """What `gpuscope doctor` measured on one GPU."""

    gpu: str
    launch_ns: float  # the host's time for one small op
    profiled_launch_ns: float
    graph_launch_ns: float
    graph_node_ns: float  # what each kernel adds to a graph's launch call
    profiled_graph_node_ns: float
    latency_ns: float | None = None  # from the end of a launch call to its kernel, on an idle GPU
    stream_gap_ns: float | None = None
    graph_gap_ns: float | None = None
    memory_gbps: float | None = None
    to_device_gbps: float | None = None
    to_host_gbps: float | None = None
    peer_gbps: float | None = None
