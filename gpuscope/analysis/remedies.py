"""Words a finding's remedy for the profiler that wrote the trace, and for the engine that ran it.

Findings are written for torch.profiler. One whose remedy names a setting of it needs an entry here.
"""

from collections.abc import Iterable
from dataclasses import replace

from gpuscope.analysis.timeline import Process
from gpuscope.trace import Finding

_ENGINES_TIME = "Set the engine's own step time beside the range."
_NVTX = "Record with nsys profile -t cuda,nvtx, and"
_OWN_MARKS = f"{_NVTX} mark steps with gpuscope.step(phase=...)."
_ENGINE_MARKS = {
    "vllm": f"""{_NVTX} start vLLM with --profiler-config '{{"profiler":"cuda"}}'. """
    "It marks its steps after /start_profile.",
    "sglang": "SGLang 0.5.23 marks its steps only for torch.profiler: use gpuscope record --server.",
}
_NSIGHT_CUDA = "record with nsys profile -t cuda, of the process that owns the GPU"
_NSIGHT = {
    "no_device_work": f"While it serves requests, {_NSIGHT_CUDA}. Only one profiler at a time sees the GPU.",
    "cpu_only": f"For a GPU run, {_NSIGHT_CUDA}.",
    "different_devices": "Record both with their GPU work: nsys profile -t cuda.",
    "launches_without_kernels": (
        "Record a shorter window after graph capture, and let nsys stop before the program is killed."
    ),
    "kernels_without_launches": "Synchronise before the capture range starts, as with cudaProfilerStart.",
    "inferred_phases": "{marks}",
    "unmarked_steps": "Check the count of steps. {marks}",
    "no_steps": "Take several steps. {marks}",
    "path_disagrees": "Record every rank. With -t cuda,nvtx,osrt, Nsight Systems shows where a thread waits.",
    "close_verdict": _ENGINES_TIME,
    "unexplained_time": "Record whole steps with nsys profile -t cuda, on a GPU that nothing else uses.",
    "different_profiler_costs": "Record both with the same profiler and options, or time them with none.",
}
# Only rocprofv3's kernels are read, so no option of it brings marks or launches.
_TORCH = "torch.profiler works on ROCm: record with it for"
_ROCPROF = {
    "no_device_work": "Record with rocprofv3 --kernel-trace, while the process serves requests.",
    "cpu_only": "For a GPU run, record with rocprofv3 --kernel-trace.",
    "different_devices": "Record both with their GPU work: rocprofv3 --kernel-trace.",
    "kernels_without_launches": f"{_TORCH} the launches.",
    "inferred_phases": f"{_TORCH} the engine's step marks.",
    "unmarked_steps": f"Check the count of steps. {_TORCH} step marks.",
    "no_steps": f"Take several steps. {_TORCH} step marks.",
    "path_disagrees": f"{_TORCH} the host's side, on every rank.",
    "close_verdict": _ENGINES_TIME,
    "unexplained_time": f"Record on a GPU that nothing else uses. {_TORCH} the host's side.",
    "different_profiler_costs": _NSIGHT["different_profiler_costs"],
}
_BY_FORMAT = {"nsight": _NSIGHT, "rocprofv3": _ROCPROF}
_BY_ENGINE = {
    "vllm": {"stack_tracing": "Record again with torch_profiler_with_stack off in vLLM's --profiler-config."},
    "sglang": {"stack_tracing": """Record again with "with_stack": false in SGLang's /start_profile."""},
}


def fitted(finding: Finding, processes: Iterable[Process]) -> Finding:
    """`processes` are those that it is about. Where their profilers differ, each one's remedy is given."""
    remedies = dict.fromkeys(_remedy(finding, process) for process in processes)
    return replace(finding, remedy=" ".join(remedies) or finding.remedy)


def _remedy(finding: Finding, process: Process) -> str:
    own = _BY_FORMAT.get(process.environment.get("format", ""), _BY_ENGINE.get(process.engine, {}))
    if finding.code not in own:
        return finding.remedy
    return own[finding.code].replace("{marks}", _ENGINE_MARKS.get(process.engine, _OWN_MARKS))
