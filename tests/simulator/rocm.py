"""Writes a run as torch.profiler does on ROCm."""

from .kineto import RankWriter
from .program import Collective, Copy, Kernel

MI300X = {
    "name": "AMD Instinct MI300X",
    "totalGlobalMem": 206_141_652_992,
    "computeMajor": 9,
    "computeMinor": 4,
    "maxThreadsPerBlock": 1024,
    "maxThreadsPerMultiprocessor": 2048,
    "regsPerBlock": 131072,
    "warpSize": 64,
    "sharedMemPerBlock": 65536,
    "numSms": 304,
    "maxSharedMemoryPerMultiProcessor": 65536,
}
# Pinned and pageable memory have one name, so nothing but its length shows that a copy's call waited.
COPY_ENDS = {"HtoD": "Host -> Device", "DtoH": "Device -> Host", "DtoD": "Device -> Device"}
LAUNCH_ARGS = (
    "context",
    "registers per thread",
    "shared memory",
    "blocks per SM",
    "warps per SM",
    "grid",
    "block",
    "est. achieved occupancy %",
)


class RocmWriter(RankWriter):
    device, versions = MI300X, (("roctracer_version", 4.1), ("hip_runtime_version", 70253211))

    def events(self, spans):
        self.launched = {span.id: span.op for span in spans if span.op and not span.in_graph}
        return super().events([span for span in spans if span.category != "cuda_sync"])

    def spelling(self, span):
        if isinstance(span.op, Copy):
            return span.category, f"Memcpy {span.op.direction} ({COPY_ENDS[span.op.direction]})"
        if isinstance(span.op, Collective):  # RCCL has one kernel for every collective
            return span.category, "ncclDevKernel_Generic_1(ncclDevKernelArgsStorage<4096ul>)"
        if span.name == "cuLaunchKernelEx":
            return "cuda_runtime", "hipExtLaunchKernel"
        if span.category in ("cuda_runtime", "cuda_driver"):
            return "cuda_runtime", span.name.replace("cuda", "hip")
        return span.category, span.name

    def args(self, span):
        args = super().args(span)
        if span.op:
            kind = span.op.direction if isinstance(span.op, Copy) else "Dispatch Task"
            return {key: value for key, value in args.items() if key not in LAUNCH_ARGS} | {"kind": kind}
        # A kernel's shape is on its launch call, so a graph's nodes have none.
        if isinstance(op := self.launched.get(span.id), Kernel):
            shape = {"grid": [op.grid, 1, 1], "block": [op.block, 1, 1], "shared memory": op.shared_memory}
            return args | {"kernel": op.name} | shape
        return args
