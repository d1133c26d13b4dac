"""Samples the GPUs that this process uses, from a thread, on the clock that Kineto stamps traces with."""

import logging
import os
import threading
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gpuscope.collectors.side_tables import write_table
from gpuscope.collectors.telemetry import nvml
from gpuscope.side_format import METRICS, GpuFacts

INTERVAL_S = 0.05
# GPM needs more than 100 ms between samples, and PCIe's counters and the process lists are slow.
_SLOW_EVERY = 5
_MOST_TICKS = 72_000  # an hour, should nobody stop it
_PATIENCE_S = 2
_TENANT_COLUMNS = {
    "time_ns": "int64",
    "device": "int32",
    "pid": "int64",
    "mps": "bool",
    "memory_bytes": "double",
    "utilisation": "double",
}

_log = logging.getLogger("gpuscope")


class Sampler:
    def __init__(self) -> None:
        """Raises InputError where there is no NVML."""
        self._nvml = nvml.connect()
        self._gpus: dict[int, nvml.Monitor | None] = {}
        self._facts: list[GpuFacts] = []
        self._samples: list[dict[str, Any]] = []
        self._tenants: list[dict[str, Any]] = []
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="gpuscope-nvml", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Returns at once. The thread takes a last sample."""
        self._stopped.set()

    def sample(self, slow: bool) -> None:
        if slow or not self._gpus:
            self._find_gpus()
        rows = {
            device: (gpu, {"time_ns": time.time_ns(), "device": device, **gpu.read()})
            for device, gpu in self._gpus.items()
            if gpu
        }
        for device, (gpu, row) in rows.items():
            self._samples.append(row)
            if slow:
                when = {"time_ns": row["time_ns"], "device": device}
                self._tenants += [when | asdict(process) for process in gpu.processes()]
                row |= gpu.read_rates()

    def save(self, folder: Path, rank: int) -> None:
        self.stop()
        if self._thread.is_alive():
            # A call into a wedged driver never returns, and must not hold up the program.
            self._thread.join(_PATIENCE_S)
        if self._samples:
            columns = {"time_ns": "int64", "device": "int32"} | dict.fromkeys(METRICS, "double")
            gpus = [asdict(facts) for facts in self._facts]
            write_table(folder, rank, "nvml", columns, self._samples.copy(), gpus=gpus)
        if self._tenants:
            write_table(folder, rank, "processes", _TENANT_COLUMNS, self._tenants.copy(), pid=os.getpid())

    def _find_gpus(self) -> None:
        for device, uuid in nvml.devices_in_use().items():
            if device not in self._gpus:
                gpu = self._gpus[device] = nvml.find_gpu(self._nvml, uuid)
                if gpu:
                    self._facts.append(gpu.facts(device))
                else:
                    _log.warning("gpuscope: NVML does not know cuda:%d, so it is not sampled.", device)

    def _run(self) -> None:
        try:
            for tick in range(_MOST_TICKS):
                self.sample(tick % _SLOW_EVERY == 0)
                if self._stopped.wait(INTERVAL_S):
                    break
            self.sample(True)
        except Exception as error:  # noqa: BLE001 - the samples so far are still good
            _log.warning("gpuscope: NVML sampling ended early (%s).", error)
        finally:
            for gpu in filter(None, self._gpus.values()):
                gpu.close()
