"""`gpuscope record` in each process that imports torch: it records a plain program, or an engine's worker."""

import os
import signal
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from gpuscope.collectors.marks.model_steps import Batch, ModelCalls
from gpuscope.collectors.recording import engine_hooks, environment
from gpuscope.collectors.recording.engine_guest import EngineGuest
from gpuscope.collectors.recording.faults import warn
from gpuscope.collectors.recording.guest import Guest
from gpuscope.collectors.recording.inbox import ENGINE, Inbox
from gpuscope.collectors.recording.window import Window
from gpuscope.collectors.telemetry import machine_costs, nvml
from gpuscope.collectors.torch_names import when_cuda_starts

_LAUNCHERS = {"torchrun", "torch.distributed.run", "torch.distributed.launch"}
# Set for the processes that an engine starts, so that none runs a profiler before its graphs are captured.
_IN_ENGINE = "GPUSCOPE_ENGINE"
_SAVING_S = 60


def attend(order: dict[str, Any]) -> "Attendant | None":
    words = [Path(word).name for word in sys.orig_argv[:3]]
    if not _LAUNCHERS.isdisjoint(words):
        return None
    machine_costs.given_home, nvml.lent_module = Path(order["calibration"]), order["pynvml"]
    environment.given_version = order["version"]
    attendant = Attendant(order)
    if _IN_ENGINE in os.environ or engine_hooks.is_server(words):
        attendant.join_engine()
    else:
        attendant.watch_program()
    return attendant


class Attendant:
    def __init__(self, order: dict[str, Any]) -> None:
        self.inbox = Inbox(Path(order["inbox"]))
        self._order, self._window = order, Window(**order["window"])
        self._calls = ModelCalls(self._on_model_call)
        self._program: Guest | None = None
        self._worker: EngineGuest | None = None
        self._in_engine = False
        os.register_at_fork(after_in_child=self._after_fork)

    def watch_program(self) -> None:
        self._program = Guest(self._window, self._order)
        if self._window.steps:
            self._calls.install()
        if self._window.stacks and self._window.steps:
            return  # start-up's imports would flood the trace with frames, so this waits for a step
        # Recording earlier would start CUDA, and a process that has done so cannot fork workers that use it.
        if torch.cuda.device_count():
            when_cuda_starts(self._open_when_due)
        elif self._order["delay"]:
            self._open_when_due()
        else:
            self._program.open()

    def hook(self, module: ModuleType) -> None:
        try:
            engine_hooks.HOOKS[module.__name__](module, self)
        except AttributeError as error:
            warn(f"this release of the engine may not be recorded ({error}). Try gpuscope record --server")

    def join_engine(self) -> None:
        """From now on, only an engine's own steps are recorded, here and in this process's children."""
        if self._in_engine:
            return
        self._in_engine, self._calls.watching = True, False
        os.environ[_IN_ENGINE] = "1"
        self.inbox.tell(ENGINE)
        program, self._program = self._program, None
        if program:
            program.retire()
        kill = os.kill

        # Both engines end their workers by SIGKILL, sooner than a trace can be saved.
        def kill_when_saved(pid: int, number: int, /) -> None:
            if number == signal.SIGKILL:
                self.inbox.hurry(pid, _SAVING_S)
            kill(pid, number)

        os.kill = kill_when_saved

    def worker(self) -> EngineGuest:
        self.join_engine()
        self._worker = self._worker or EngineGuest(self._window, self._order)
        return self._worker

    def _open_when_due(self) -> None:
        if self._program:
            self._program.open_when_due()

    def _on_model_call(self, batch: Batch, recount: bool) -> None:
        if program := self._program:
            program.infer_step(batch, recount)
            self._calls.watching = not (program.closed or program.marked)

    def _after_fork(self) -> None:
        self._worker = None
        if self._program:
            self._program, self._calls.watching = Guest(self._window, self._order), True
