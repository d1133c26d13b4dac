"""The recording of an engine's worker. It begins with the first request, and the engine marks its steps."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpuscope.collectors.recording.guest import Guest
from gpuscope.collectors.recording.inbox import HURRY, WORKER
from gpuscope.collectors.recording.recorder import end_programs_spans
from gpuscope.collectors.recording.saving import Saved
from gpuscope.collectors.recording.window import Window

# Sampling and the scheduler's work follow a forward pass within this long.
_TAIL_S = 0.5
_POLL_S = 0.2


class EngineGuest(Guest):
    def __init__(self, window: Window, order: dict[str, Any]) -> None:
        super().__init__(window, order)
        self.marked = True
        self.started = False  # whether a request has come
        self.describe: Callable[[Path], None] | None = None  # adds the engine's settings to a saved run
        self._quiet_from = 0.0

    def wants_marks(self) -> bool:
        """Not from an idle scheduler, whose loop would write tens of thousands a second."""
        recorder = self._recorder
        running = recorder is not None and not recorder.paused
        return running and (self._open_steps > 0 or time.monotonic() < self._quiet_from)

    @contextmanager
    def step(self, traffic: bool) -> Iterator[None]:
        """Around each batch. One that is not `traffic` neither begins a recording nor counts in it."""
        counted = False
        with self.guard():
            # Only now is the last step over.
            if self._has_all_steps():
                self._fill()
            if traffic and not (self.closed or self._full) and time.time() >= self._due:
                counted = True
                self._begin()
        try:
            yield
        finally:
            with self._lock:
                now = time.monotonic()
                self._open_steps -= counted
                if counted:
                    self._quiet_from = now + _TAIL_S
                if counted and self.window.steps:
                    self._deadline = now + (_TAIL_S if self._has_all_steps() else self.window.seconds)

    def begin_step(self, marked: bool = True) -> str:
        """The program's own `gpuscope.step` does not count beside the engine's."""
        return "step"

    def end_step(self, marked: bool = True) -> None:
        pass

    def _begin(self) -> None:
        self._open_steps += 1
        if not self.window.steps:
            self.open()
        else:
            self._count_step()
            # The engine's marks do not tell a warm-up step from the others, so the file must not hold one.
            if self._recorder and self._begun == self.window.warmup + 1 > 1:
                self._recorder.begin(afresh=True)
        if not self.started:
            self.started = True
            self._inbox.tell(f"{WORKER}{os.getpid()}")
            threading.Thread(target=self._await_hurry, name="gpuscope-hurry", daemon=True).start()

    def _has_all_steps(self) -> bool:
        return bool(self.window.steps) and self._begun >= self.window.warmup + self.window.steps

    def _await_hurry(self) -> None:
        while not self.closed:
            if self._inbox.heard(f"{HURRY}{os.getpid()}"):
                return self._on_main_thread(self.close_at_death, 0)
            time.sleep(_POLL_S)

    def _save(self, folder: Path) -> Saved:
        assert self._recorder
        self._timed_out = self._timed_out and not self._has_all_steps()
        self._recorder.synchronise()
        self._pause()
        end_programs_spans()  # an idle scheduler is interrupted inside one
        saved = super()._save(folder)
        if self.describe:
            self.describe(folder)
        return replace(saved, stepped=True)
