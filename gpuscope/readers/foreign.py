"""Names the device formats that gpuscope does not read. Their host events would pass for a CPU run."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from gpuscope.errors import InputError
from gpuscope.trace import Finding

_NEVER = "(?!)"
_ROCM = "Record with torch.profiler, which works on ROCm (SGLang: the activities CPU and GPU)."
_HEAD_BYTES = 1 << 16


class ForeignFormatError(InputError):
    """A sound recording, in a format that has no reader."""


@dataclass(frozen=True)
class _Format:
    """Any one of the patterns gives it away."""

    name: str
    remedy: str
    category: str = _NEVER
    event: str = _NEVER
    process: str = _NEVER  # the name of a process or a thread
    backend: str = _NEVER  # torch.distributed's
    table: str = _NEVER
    path: str = _NEVER


def _elsewhere(viewer: str) -> str:
    return f"gpuscope reads NVIDIA and AMD GPUs, and CPU runs. Open it in {viewer}."


_FORMATS = (
    _Format(
        "an Ascend NPU profile",
        _elsewhere("MindStudio Insight"),
        event=r"AscendCL@|aclnn[A-Z]|aclrt[A-Z]|npu::|(En|De)queue@",
        process="Ascend Hardware|CANN",
        table="CANN_API|COMPUTE_TASK_INFO|NPU_INFO",
        path=r"_ascend_(pt|ms)/|(^|/)(ASCEND_PROFILER_OUTPUT|PROF_\d+_\d+_\w+)/",
    ),
    _Format("an RPD (rocmProfileData) profile", _ROCM, process=r"Hip \d+", table="rocpd_op", path=r"\.rpd$"),
    _Format("a rocprofv3 database (rocpd)", "Record with `--output-format json`.", table="rocpd_.*"),
    _Format("a trace of the first rocprof", _ROCM, process="CPU (HIP|HSA) API"),
    _Format("an Intel XPU trace", _elsewhere("Perfetto"), category="xpu_.*", backend="xccl"),
    _Format("an Intel Gaudi (HPU) trace", _elsewhere("Perfetto"), category="hpu_.*", event="hpu::"),
    _Format("an Ascend or Gaudi trace", _elsewhere("Perfetto"), backend="hccl"),
    _Format("an MTIA trace", _elsewhere("Perfetto"), category="mtia_.*"),
    _Format("a Cambricon MLU trace", _elsewhere("Perfetto"), category="mlu_.*", backend="cncl"),
    _Format("an Enflame GCU trace", _elsewhere("Perfetto"), category="gcu_.*"),
    _Format(
        "a trace of an out-of-tree torch device", _elsewhere("Perfetto"), category="(privateuse1|glow)_.*"
    ),
    _Format("a TPU profile", _elsewhere("XProf"), process=r'[^"]*/device:TPU:\d[^"]*', backend="xla"),
    _Format(
        "an XLA (JAX or TensorFlow) profile",
        "Record a GPU job with Nsight Systems, or open this in XProf.",
        process=r'[^"]*/(device:[A-Z]+|host:CPU)[^"]*',
        path=r"\.xplane\.pb$",
    ),
    _Format("an AWS Neuron profile", _elsewhere("neuron-profile"), path=r"\.ntff$"),
    _Format(
        "a Perfetto protobuf trace",
        "Pass the profiler's JSON (rocprofv3: `--output-format json`).",
        path=r"\.(pftrace|perfetto-trace)$",
    ),
)


def check_events(
    path: Path, head: bytes, categories: Collection[str], words: Collection[str], backend: str | None
) -> None:
    """For a Chrome trace with no kernels. `words` are its distinct texts."""
    rows = re.findall(r'"name"\s*:\s*"([^"]{1,200})"\s*\}', head[:_HEAD_BYTES].decode(errors="replace"))
    for each in _FORMATS:
        if (
            _any(each.category, categories)
            or _any(each.process, rows)
            or _any(each.backend, [backend or ""])
            or any(map(re.compile(each.event).match, words))
        ):
            raise _refusal(path, each)
    if not {"cuda_runtime", "cuda_driver", "runtime"} & set(categories) and _any(
        r"(hip\w*|cu|cuda)(LaunchKernel|GraphLaunch)\w*", words
    ):
        cause = "it is a GPU trace that another tool converted, which gpuscope does not read"
        raise ForeignFormatError(path, cause, "Pass the file that torch.profiler or Nsight Systems wrote.")


def about_device(categories: Collection[str]) -> list[Finding]:
    """For a trace with kernels, which read as any others do."""
    return [
        Finding(
            "other_device",
            f"This is {each.name}. Its kernels are read, but its syncs and kernel names are not known, "
            "so there are times, but no verdict and no advice.",
            each.remedy,
        )
        for each in _FORMATS
        if _any(each.category, categories)
    ][:1]


def check_tables(path: Path, tables: Collection[str]) -> None:
    for each in _FORMATS:
        if _any(each.table, map(str, tables)):
            raise _refusal(path, each)


def check_path(path: Path) -> None:
    """For a file that no reader knows."""
    for each in _FORMATS:
        if re.search(each.path, path.absolute().as_posix()):
            raise _refusal(path, each)


def _any(pattern: str, texts: Iterable[str]) -> bool:
    return any(map(re.compile(pattern).fullmatch, texts))


def _refusal(path: Path, found: _Format) -> InputError:
    return ForeignFormatError(path, f"it is {found.name}, which gpuscope does not read", found.remedy)
