"""One GPU through NVML. Support differs by call, card and driver, so any reading may be None."""

import hashlib
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import util
from typing import Any

from gpuscope.errors import InputError, missing_extra
from gpuscope.side_format import GpuFacts

_NOT_FOUND = 6
_POWER_INSTANT = 186
# A bare field id would mean link 0 alone.
_ALL_LINKS = 0xFFFFFFFF
# Running totals sent and received, and their unit in bytes. NVLink 5 has only the second pair.
_NVLINK_FIELDS = ((138, 139, 1024), (202, 204, 1))
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
_MIB_TO_GB = 2**20 / 1e9
_GPM_METRICS = {
    2: ("sm_active", 0.01),
    3: ("sm_occupancy", 0.01),
    5: ("tensor_active", 0.01),
    10: ("dram_active", 0.01),
    20: ("pcie_tx_gbps", _MIB_TO_GB),
    21: ("pcie_rx_gbps", _MIB_TO_GB),
    60: ("nvlink_rx_gbps", _MIB_TO_GB),
    61: ("nvlink_tx_gbps", _MIB_TO_GB),
}
_LEAST_GPM_NS = 110_000_000

Readings = dict[str, float | None]
lent_module: str | None = None  # `gpuscope record`'s own pynvml.py, for a Python that has none


@dataclass(frozen=True)
class Process:
    pid: int  # inside a container, the host's number for it
    mps: bool
    memory_bytes: int | None
    utilisation: float | None


def connect() -> Any:
    """The `pynvml` module, initialised. It is never shut down, as the host program may use it too."""
    if lent_module and "pynvml" not in sys.modules and not util.find_spec("pynvml"):
        spec: Any = util.spec_from_file_location("pynvml", lent_module)
        sys.modules["pynvml"] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["pynvml"])
    try:
        import pynvml
    except ImportError:
        raise missing_extra("NVML", "nvidia-ml-py", "nvml") from None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        remedy = "Check that nvidia-smi runs. A container needs NVIDIA_DRIVER_CAPABILITIES=compute,utility."
        raise InputError("NVML", f"no NVIDIA driver answers ({error})", remedy) from None
    return pynvml


def cuda_gpu(device: int) -> "Monitor | None":
    """The GPU that CUDA numbers `device`, or None without NVML. This initialises CUDA."""
    import torch

    try:
        nvml = connect()
    except InputError:
        return None
    return find_gpu(nvml, str(torch.cuda.get_device_properties(device).uuid))


def find_gpu(nvml: Any, uuid: str) -> "Monitor | None":
    """NVML's indexes ignore CUDA_VISIBLE_DEVICES and CUDA's order, so only a UUID is safe."""
    bare = uuid.removeprefix("GPU-").removeprefix("MIG-")
    for prefix in ("GPU-", "MIG-"):
        try:
            return Monitor(nvml, nvml.nvmlDeviceGetHandleByUUID(prefix + bare), bare)
        except nvml.NVMLError:
            continue
    return None


def devices_in_use() -> dict[int, str]:
    """The UUID of each GPU on which this process has a context. It never initialises CUDA."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return {}
    from gpuscope.collectors.torch_names import has_context

    used = filter(has_context, range(torch.cuda.device_count()))
    return {device: str(torch.cuda.get_device_properties(device).uuid) for device in used}


class Monitor:
    """For a MIG slice, memory, processes and GPM are the slice's, and the rest is the whole card's."""

    def __init__(self, nvml: Any, handle: Any, uuid: str) -> None:
        self._nvml, self._handle, self._uuid = nvml, handle, uuid
        self._slice = bool(self._ask("nvmlDeviceIsMigDeviceHandle", handle))
        parent = self._ask("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", handle) if self._slice else None
        self._card = handle if parent is None else parent
        self._gpm: tuple[int, Any] | None = None
        self._nvlink: tuple[int, float, float] | None = None
        self._listed_us = time.time_ns() // 1000

    def facts(self, device: int) -> GpuFacts:
        memory = self._memory()
        return GpuFacts(
            device,
            hashlib.sha256(self._uuid.encode()).hexdigest()[:12],
            self._ask("nvmlDeviceGetName", self._handle),
            self.mig(),
            None if memory is None else memory.total,
            _scaled(self._ask("nvmlDeviceGetEnforcedPowerLimit", self._card), 1e-3),
            self._ask("nvmlDeviceGetMaxClockInfo", self._card, self._nvml.NVML_CLOCK_SM),
        )

    def energy_j(self) -> float | None:
        """A running total since the driver loaded, which moves only every few tens of milliseconds."""
        return _scaled(self._ask("nvmlDeviceGetTotalEnergyConsumption", self._card), 1e-3)

    def mig(self) -> bool | None:
        """Whether MIG is on. None on a card that has no MIG."""
        mode = self._ask("nvmlDeviceGetMigMode", self._card)
        return self._slice or (None if mode is None else bool(mode[0]))

    def mps(self) -> bool | None:
        """Whether any process is using the GPU through MPS now."""
        clients = self._ask("nvmlDeviceGetMPSComputeRunningProcesses", self._handle)
        return None if clients is None else bool(clients)

    def processes(self) -> list[Process]:
        """Utilisation covers the time since the last call."""
        plain = self._ask("nvmlDeviceGetComputeRunningProcesses", self._handle) or []
        clients = self._ask("nvmlDeviceGetMPSComputeRunningProcesses", self._handle) or []
        through_mps = {client.pid for client in clients}
        # The driver books the work of MPS clients to their server.
        busy = None if clients else self._busy_by_pid()
        listed = [*clients, *(each for each in plain if each.pid not in through_mps)]
        return [
            Process(
                p.pid, p.pid in through_mps, p.usedGpuMemory, None if busy is None else busy.get(p.pid, 0)
            )
            for p in listed
        ]

    def read(self) -> Readings:
        """The metrics that are quick to ask for."""
        nvml, card = self._nvml, self._card
        energy = self.energy_j()
        rates, memory = self._ask("nvmlDeviceGetUtilizationRates", card), self._memory()
        # The plain call averages over a second on Ampere and later.
        (power,) = self._fields((_POWER_INSTANT, 0))
        reasons = self._ask("nvmlDeviceGetCurrentClocksEventReasons", card)
        if reasons is None:
            reasons = self._ask("nvmlDeviceGetCurrentClocksThrottleReasons", card)
        return {
            "energy_j": energy,
            "utilisation": None if rates is None else rates.gpu / 100,
            "memory_activity": None if rates is None else rates.memory / 100,
            "memory_used_bytes": None if memory is None else memory.used,
            "power_w": _scaled(power or self._ask("nvmlDeviceGetPowerUsage", card), 1e-3),
            "sm_mhz": self._ask("nvmlDeviceGetClockInfo", card, nvml.NVML_CLOCK_SM),
            "memory_mhz": self._ask("nvmlDeviceGetClockInfo", card, nvml.NVML_CLOCK_MEM),
            "temperature_c": self._ask("nvmlDeviceGetTemperature", card, nvml.NVML_TEMPERATURE_GPU),
            "clock_reasons": reasons,
        }

    def read_rates(self) -> Readings:
        """GPM's metrics and link traffic, as means since the last call. It can block for 40 ms."""
        support = self._ask("nvmlGpmQueryDeviceSupport", self._card)
        has_gpm = support is not None and support.isSupportedDevice
        readings: Readings = dict(self._gpm_metrics()) if has_gpm else {}
        readings = dict(self._nvlink_rates()) | readings
        if self._gpm is None:
            nvml = self._nvml
            for name, counter in (("tx", nvml.NVML_PCIE_UTIL_TX_BYTES), ("rx", nvml.NVML_PCIE_UTIL_RX_BYTES)):
                kilobytes = self._ask("nvmlDeviceGetPcieThroughput", self._card, counter)
                readings[f"pcie_{name}_gbps"] = _scaled(kilobytes, 1e-6)
        return readings

    def close(self) -> None:
        if self._gpm:
            self._ask("nvmlGpmSampleFree", self._gpm[1])
            self._gpm = None

    def _gpm_metrics(self) -> Iterator[tuple[str, float]]:
        nvml, now = self._nvml, time.time_ns()
        if self._gpm and now - self._gpm[0] < _LEAST_GPM_NS:
            return
        if (sample := self._gpm_sample()) is None:
            return
        if self._gpm:
            query = nvml.c_nvmlGpmMetricsGet_t()
            query.version, query.numMetrics = nvml.NVML_GPM_METRICS_GET_VERSION, len(_GPM_METRICS)
            query.sample1, query.sample2 = self._gpm[1], sample
            for place, number in enumerate(_GPM_METRICS):
                query.metrics[place].metricId = number
            if self._ask("nvmlGpmMetricsGet", query) is not None:
                for metric, (name, unit) in zip(query.metrics, _GPM_METRICS.values(), strict=False):
                    if not metric.nvmlReturn:
                        yield name, metric.value * unit
        self.close()
        self._gpm = now, sample

    def _gpm_sample(self) -> Any:
        if (sample := self._ask("nvmlGpmSampleAlloc")) is None:
            return None
        if not self._slice:
            taken = self._ask("nvmlGpmSampleGet", self._card, sample)
        elif (instance := self._ask("nvmlDeviceGetGpuInstanceId", self._handle)) is not None:
            taken = self._ask("nvmlGpmMigSampleGet", self._card, instance, sample)
        else:
            taken = None
        if taken is None:
            self._ask("nvmlGpmSampleFree", sample)
        return taken

    def _nvlink_rates(self) -> Iterator[tuple[str, float]]:
        for sent_field, received_field, unit in _NVLINK_FIELDS:
            sent, received = self._fields((sent_field, _ALL_LINKS), (received_field, _ALL_LINKS))
            if sent is not None and received is not None:
                before, self._nvlink = self._nvlink, (now := time.time_ns(), sent, received)
                # Counters fall back when someone resets them.
                if before and now > before[0] and sent >= before[1] and received >= before[2]:
                    yield "nvlink_tx_gbps", (sent - before[1]) * unit / (now - before[0])
                    yield "nvlink_rx_gbps", (received - before[2]) * unit / (now - before[0])
                return

    def _busy_by_pid(self) -> dict[int, float] | None:
        since, self._listed_us = self._listed_us, time.time_ns() // 1000
        try:
            samples = self._nvml.nvmlDeviceGetProcessUtilization(self._handle, since)
        except self._nvml.NVMLError as error:
            return {} if error.value == _NOT_FOUND else None
        return {each.pid: each.smUtil / 100 for each in sorted(samples, key=lambda each: each.smUtil)}

    def _memory(self) -> Any:
        # The first version counts what the driver reserves as used.
        memory = self._ask("nvmlDeviceGetMemoryInfo", self._handle, self._nvml.nvmlMemory_v2)
        return self._ask("nvmlDeviceGetMemoryInfo", self._handle) if memory is None else memory

    def _fields(self, *wanted: tuple[int, int]) -> list[float | None]:
        values = self._ask("nvmlDeviceGetFieldValues", self._card, list(wanted))
        if values is None:
            return [None] * len(wanted)
        return [
            getattr(each.value, _VALUE_MEMBERS[each.valueType])
            if not each.nvmlReturn and each.valueType < len(_VALUE_MEMBERS)
            else None
            for each in values
        ]

    def _ask(self, function: str, *arguments: object) -> Any:
        try:
            return getattr(self._nvml, function)(*arguments)
        except (self._nvml.NVMLError, AttributeError):  # the latter where the binding predates the call
            return None


def _scaled(value: float | None, factor: float) -> float | None:
    return None if value is None else value * factor
