"""Finds out what this machine can record. It works without torch, a GPU or a driver."""

import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module, metadata
from typing import Any, Literal

from gpuscope.collectors.telemetry import nvml
from gpuscope.collectors.telemetry.machine_costs import keep
from gpuscope.errors import InputError, missing_extra
from gpuscope.side_format import METRICS, MachineCosts
from gpuscope.trace import Trace

_OLDEST_TORCH = (2, 11)
_MOST_UTILISATION = 0.1
_GPM_WAIT_S = 0.15
_PACKAGES = (
    ("Triton", "triton", "triton", "gpuscope kernels and the fused reference server"),
    ("green contexts", "cuda-core", "green-contexts", "splitting SMs in gpuscope interference"),
    ("Dask", "distributed", "dask", "--scheduler"),
)
_PROGRAMS = (
    ("MPS", "nvidia-cuda-mps-control", "MPS in gpuscope interference", "It comes with the NVIDIA driver."),
    ("Nsight Systems", "nsys", "reading .nsys-rep files", "Install it, or pass a .sqlite export instead."),
)


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "missing"]
    detail: str
    remedy: str | None = None


@dataclass(frozen=True)
class Checkup:
    records: Literal["gpu", "cpu", "nothing"]
    checks: tuple[Check, ...]
    calibration: MachineCosts | None = None
    kept: bool = False  # whether later recordings carry the calibration


def diagnose(device: int = 0, measure: bool = True) -> Checkup:
    torch, torch_check = _torch()
    cuda = torch is not None and torch.cuda.is_available()
    if cuda and device >= (gpus := torch.cuda.device_count()):
        raise InputError("--device", f"there is no GPU {device}", f"Give 0 to {gpus - 1}.")
    # NVML goes first, while every process that it lists is someone else's.
    telemetry, busy = _telemetry(device if cuda else None)
    checks, calibration, trace = [torch_check], None, None
    if torch is not None:
        checks.append(_gpus(torch))
        try:
            calibration, trace = _probe(device if cuda else None, measure)
            checks.append(_tracing(trace, cuda))
        except (RuntimeError, OSError, InputError) as error:
            remedy = "Run it outside any other profiler, on a GPU with free memory."
            checks.append(Check("profiler", "missing", f"a trial recording failed: {_line(error)}", remedy))
        checks.append(_ranks(torch, cuda))
    checks += [*telemetry, *_tools()]
    records: Any = "nothing" if trace is None else "gpu" if len(trace.ops) else "cpu"
    kept = False
    # With no kernels in the trace the profiler was not really on, and its cost is unknown.
    if calibration := calibration if records == "gpu" else None:
        if problem := _keep(calibration, busy):
            checks.append(problem)
        kept = problem is None
    return Checkup(records, tuple(checks), calibration, kept)


def _torch() -> tuple[Any, Check]:
    install = missing_extra("", "torch", "torch").remedy
    try:
        import torch
    except (ImportError, OSError) as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "torch"
        detail = "not installed" if absent else f"does not load: {_line(error)}"
        return None, Check("torch", "missing", detail, install)
    version = str(torch.__version__)
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        return torch, Check("torch", "warning", f"{version} is older than {oldest}", install)
    return torch, Check("torch", "ok", version)


def _gpus(torch: Any) -> Check:
    if torch.cuda.is_available():
        names = [torch.cuda.get_device_name(each) for each in range(torch.cuda.device_count())]
        listed = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
        runtime = f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}"
        return Check("GPU", "ok", f"{listed}; {runtime}")
    if not (torch.version.cuda or torch.version.hip):
        return Check("GPU", "missing", "this torch is built for CPUs only", "Install a CUDA build of torch.")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return Check("GPU", "missing", f"none with CUDA_VISIBLE_DEVICES={visible!r}", "Unset or correct it.")
    remedy = f"Check that nvidia-smi runs and shows CUDA {torch.version.cuda} or later."
    return Check("GPU", "missing", "torch finds none", f"{remedy} A container needs --gpus all.")


def _probe(device: int | None, measure: bool) -> tuple[MachineCosts | None, Trace]:
    import torch

    from gpuscope.collectors.telemetry.doctor_probes import calibrate, traced

    if device is not None and measure:
        return calibrate(device)
    cell = torch.zeros(1, device="cpu" if device is None else f"cuda:{device}")
    with traced(cuda=device is not None) as traces:
        for _ in range(8):
            cell.add_(1).item()
    return None, traces[0]


def _tracing(trace: Trace, cuda: bool) -> Check:
    if not cuda:
        return Check("profiler", "ok", "records CPU ops")
    if not len(trace.ops):
        remedy = (
            "CUPTI serves one tool at a time: leave nsys or ncu. Otherwise check that libcupti loads, "
            "and that the driver is as new as torch's CUDA. KINETO_LOG_LEVEL=2 shows CUPTI's errors."
        )
        return Check("profiler", "missing", "records no kernels", remedy)
    if not len(trace.syncs):
        remedy = "Waits between streams will be inferred. A newer torch or driver may record them."
        return Check("profiler", "warning", "records kernels, but no sync records", remedy)
    return Check("profiler", "ok", "records kernels, launches and syncs")


def _ranks(torch: Any, cuda: bool) -> Check:
    backend = "nccl" if cuda else "gloo"
    if torch.distributed.is_available() and torch.distributed.is_backend_available(backend):
        return Check("several ranks", "ok", backend)
    return Check(
        "several ranks", "missing", f"this torch has no {backend}", "Install a Linux build of torch."
    )


def _telemetry(device: int | None) -> tuple[list[Check], bool]:
    """The checks, and whether someone is using the GPU."""
    try:
        driver = nvml.connect().nvmlSystemGetDriverVersion()
    except InputError as error:
        return [Check("NVML", "missing", error.cause, error.remedy)], False
    if device is None:
        return [Check("NVML", "ok", f"driver {driver}")], False
    if (gpu := nvml.cuda_gpu(device)) is None:
        remedy = "Check that nvidia-smi -L lists it."
        return [Check("NVML", "missing", f"driver {driver} does not know cuda:{device}", remedy)], False
    gpu.read_rates()
    time.sleep(_GPM_WAIT_S)
    readings, others = gpu.read() | gpu.read_rates(), gpu.processes()
    gpu.close()
    absent = [name for name in METRICS if readings.get(name) is None]
    detail = f"driver {driver}; " + (f"every metric but {', '.join(absent)}" if absent else "every metric")
    modes = [f"{name} is on" for name, on in (("MPS", gpu.mps()), ("MIG", gpu.mig())) if on]
    others = [each for each in others if each.pid != os.getpid()]
    busy = bool(others) and (readings["utilisation"] or 0) > _MOST_UTILISATION
    state = Check("GPU in use", "ok", "; ".join(["no other process is listed", *modes]))
    if others:
        doing = (
            f"{len(others)} other process{'es' * (len(others) > 1)}, {'busy' if busy else 'not seen busy'}"
        )
        remedy = "Record on a GPU that nothing else uses: see nvidia-smi."
        state = Check("GPU in use", "warning", "; ".join([doing, *modes]), remedy)
    return [Check("NVML", "ok", detail), state], busy


def _tools() -> Iterator[Check]:
    for name, package, extra, use in _PACKAGES:
        install = missing_extra(name, package, extra).remedy
        try:
            installed = f"{package} {metadata.version(package)}"
            # It installs without the cuda-bindings that it needs, or beside one that is too old.
            if package == "cuda-core":
                import_module("cuda.core")
            yield Check(name, "ok", installed)
        except metadata.PackageNotFoundError:
            yield Check(name, "missing", f"needed only for {use}", install)
        except ImportError as error:
            yield Check(name, "missing", f"{package} does not load: {_line(error)}", install)
    for name, program, use, remedy in _PROGRAMS:
        if shutil.which(program):
            yield Check(name, "ok", f"{program} is on PATH")
        else:
            yield Check(name, "missing", f"no {program} on PATH; needed only for {use}", remedy)


def _keep(calibration: MachineCosts, busy: bool) -> Check | None:
    if busy:
        return Check(
            "calibration", "warning", "not kept, as the GPU was busy", "Run this again when it is idle."
        )
    try:
        keep(calibration)
    except (OSError, RuntimeError) as error:  # the latter where there is no home folder
        remedy = "Set XDG_CACHE_HOME to a folder that you can write to."
        return Check("calibration", "warning", f"not kept: {_line(error)}", remedy)
    return None


def _line(error: Exception) -> str:
    return (error.cause if isinstance(error, InputError) else str(error)).strip().partition("\n")[0]
