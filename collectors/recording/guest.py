"""`gpuscope record` inside the recorded program: a session that saves as soon as it can, and at any death."""

import multiprocessing.util
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from types import FrameType
from typing import Any

from gpuscope.collectors import marks
from gpuscope.collectors.marks import ranges
from gpuscope.collectors.marks.model_steps import Batch
from gpuscope.collectors.recording import rivals
from gpuscope.collectors.recording.captures import any_capturing, capturing
from gpuscope.collectors.recording.faults import warn
from gpuscope.collectors.recording.inbox import Inbox
from gpuscope.collectors.recording.recorder import end_programs_spans
from gpuscope.collectors.recording.saving import Saved
from gpuscope.collectors.recording.session import Session
from gpuscope.collectors.recording.signals import ENDING, deferred, handle, handler_of, on_main
from gpuscope.collectors.recording.window import Window

# Ignored by default, so one that arrives late does no harm.
_NUDGE = signal.SIGURG
_RETRY_S = 0.02
_ENGINE_GUEST = f"{__package__}.engine_guest"
_DELICATE = ("torch._dynamo.convert_frame", "torch.autograd.profiler", "torch.profiler.profiler")


class Guest(Session):
    def __init__(self, window: Window, order: dict[str, Any]) -> None:
        super().__init__(window, self._hand_over)
        self._inbox, self._due = Inbox(Path(order["inbox"])), order["started"] + order["delay"]
        self._inferred: AbstractContextManager[None] | None = None
        self._uncounted = 0
        self._pid, self._saving = os.getpid(), False
        self._wanted: Callable[[], None] | None = None
        marks.session = self
        self._handle(_NUDGE, self._on_nudge)

    def open_when_due(self) -> None:
        with self.guard():
            self._on_main_thread(self.open, self._due - time.time())

    def open(self) -> None:
        with self.guard():
            if self._recorder or self.closed:
                return
            self._inbox.enter()
            super().open()
            if self.closed:
                return self._inbox.leave()
            # A forked worker leaves by os._exit, with no exit handlers but these.
            multiprocessing.util.Finalize(None, self.close_at_death, exitpriority=0)
            for number in ENDING:
                self._handle(number, self._on_terminate)

    def begin_step(self, marked: bool = True) -> str:
        with self.guard():
            self._end_inferred()
            if time.time() < self._due:
                self._uncounted += 1
                return self.kind
        return super().begin_step(marked)

    def end_step(self, marked: bool = True) -> None:
        with self.guard():
            if self._uncounted:
                self._uncounted -= 1
            else:
                super().end_step(marked)

    def infer_step(self, batch: Batch, recount: bool) -> None:
        with self.guard():
            if self.closed or self.marked or marks.in_step() or time.time() < self._due or capturing():
                return
            if self._full:
                return self.close()
            if recount:
                self.recount()
            if self._end_inferred():
                self.end_step(marked=False)
            kind = self.begin_step(marked=False)
            if not self.closed:
                self._inferred = ranges.step_mark(*batch, kind)
                self._inferred.__enter__()

    def retire(self) -> None:
        """Ends with nothing saved."""
        with self.guard():
            self._end_inferred()
            if self._recorder:
                end_programs_spans()
            self.closed = True
        self.close()

    def admit_another(self) -> None:
        warn("the program uses gpuscope.profile itself, so gpuscope record ends its recording here")
        self.close()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with deferred(), self._lock:
            if self._saving:  # a signal handler has interrupted this very method
                return
            self._saving = True
            try:
                with self.guard():
                    self._end_inferred()
                super().close()
            finally:
                self._saving = False
                with self.guard():
                    self._inbox.leave()
        self._restore_signals()

    def _end_inferred(self) -> bool:
        inferred, self._inferred = self._inferred, None
        if inferred:
            inferred.__exit__(None, None, None)
        return inferred is not None

    def _on_full(self) -> None:
        """A server may never exit, so the trace is saved now."""
        if threading.current_thread().name == "gpuscope-clock":
            self._on_main_thread(self.close, 0)
        else:
            self.close()

    def _hand_over(self, save: Callable[[Path], Saved]) -> None:
        self._inbox.put(lambda folder: asdict(save(folder)) | {"full": self._full})

    def _detach(self) -> None:
        super()._detach()
        self._restore_signals()

    def _restore_signals(self) -> None:
        for number in ENDING:
            if handler_of(number) == self._on_terminate and on_main():
                signal.signal(number, signal.SIG_DFL)

    def _handle(self, number: int, handler: Callable[[int, FrameType | None], None]) -> None:
        """Only where the program has no handler of its own."""
        present = handler_of(number)
        if on_main() and (present == signal.SIG_DFL or isinstance(getattr(present, "__self__", 0), Guest)):
            handle(number, handler)

    def _on_terminate(self, number: int, frame: FrameType | None) -> None:
        # A later handler of the program's may call the one that it replaced.
        if signal.getsignal(number) == self._on_terminate:
            try:
                self.close_at_death()
            finally:
                signal.signal(number, signal.SIG_DFL)
                os.kill(os.getpid(), number)

    def _on_main_thread(self, action: Callable[[], None], after_s: float) -> None:
        """Only the program's own thread can tell that it is not importing or compiling."""

        def nudge() -> None:
            time.sleep(max(after_s, 0))
            self._wanted = action
            while self._wanted is action and not self.closed:
                if handler_of(_NUDGE) != self._on_nudge:
                    return action()
                signal.pthread_kill(threading.main_thread().ident or 0, _NUDGE)
                time.sleep(_RETRY_S)

        threading.Thread(target=nudge, name="gpuscope-nudge", daemon=True).start()

    def _on_nudge(self, number: int, frame: FrameType | None) -> None:
        if self._wanted and not _busy(frame):
            with self.guard():
                if self._wanted is not None and not any_capturing():
                    action, self._wanted = self._wanted, None
                    action()


def _busy(frame: FrameType | None) -> bool:
    """Whether the interrupted code is importing part of torch, compiling, starting CUDA or profiling."""
    while frame:
        module, function = frame.f_globals.get("__name__") or "", frame.f_code.co_name
        if module in (__name__, _ENGINE_GUEST, Session.__module__, rivals.__name__, *_DELICATE):
            return True
        if module.startswith("torch") and function in ("<module>", "_lazy_init"):
            return True
        frame = frame.f_back
    return False
