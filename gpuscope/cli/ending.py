"""How a command ends when it fails or is told to stop. Exit code 1 is a result, so no failure has it."""

import atexit
import errno
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, NoReturn, TextIO, cast

import typer

from gpuscope.errors import REMEDIES, InputError

ENDING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_GRACE_S = 5
_MORE_MEMORY = "Give it fewer ranks or a shorter recording, or more memory."


class _Stream:
    """A reader that stops early, as `head` does, must not change the exit code. Nor must a lost message."""

    def __init__(self, stream: TextIO | None, holds_result: bool) -> None:
        # Python gives None for a closed one. Writing to this fails as writing to that would.
        self._stream = stream or os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")
        self._holds_result = holds_result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._explained():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._explained():
            self._stream.flush()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Python would try the buffer again when it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            if self._holds_result and not isinstance(error, BrokenPipeError):
                cause = f"it cannot be written ({error.strerror})"
                raise InputError(
                    "standard output", cause, "Send it to a disk with room, or a pipe."
                ) from None


@contextmanager
def failures_explained() -> Iterator[None]:
    with (
        redirect_stdout(cast(TextIO, _Stream(sys.stdout, holds_result=True))) as output,
        redirect_stderr(cast(TextIO, _Stream(sys.stderr, holds_result=False))),
    ):
        try:
            try:
                with _unwound_by_signals():
                    yield
            finally:
                output.flush()
        except SystemExit as ended:
            # Typer exits with 1 by itself on an EOFError or a broken pipe of any kind.
            chosen = isinstance(ended.__context__, typer.Exit)
            if chosen or (ended.code != 1 and not isinstance(ended.code, str)):
                raise
            _fail(ended.__context__ or ended)
        except KeyboardInterrupt:
            sys.exit(130)
        except BaseException as error:  # noqa: BLE001 - a library's panic is no Exception
            _fail(error)


def _fail(error: BaseException) -> NoReturn:
    try:
        # Imports and printing need memory, which the frames may be holding.
        if isinstance(error, MemoryError):
            error.__traceback__ = error.__context__ = None
        print(f"gpuscope: {_explain(error)}", file=sys.stderr, flush=True)
    finally:
        sys.exit(2)


def _explain(error: BaseException) -> str:
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return f"it ran out of memory. {_MORE_MEMORY}"
    if isinstance(error, OSError) and error.strerror and (error.filename or error.errno in REMEDIES):
        remedy = REMEDIES.get(error.errno, "Check the path.")
        error = InputError(error.filename or "a file", f"it cannot be used ({error.strerror})", remedy)
    if isinstance(error, InputError):
        from gpuscope.render.terminal import printable

        return printable(str(error))
    import traceback

    # Its text may come from a trace, and the code that cleans such text may be what failed.
    text = "".join(traceback.format_exception(error))
    if "failed to map segment" in text:  # the loader's words when there is no room for a library
        return f"a library could not be loaded, most likely for lack of memory. {_MORE_MEMORY}"
    print("".join(each if each.isprintable() or each == "\n" else "?" for each in text), file=sys.stderr)
    return f"it failed unexpectedly ({type(error).__name__}). Please report it with the lines above."


def forbid_exit_from_c() -> None:
    """OpenBLAS and libgomp call exit(1) when short of memory or threads. That now ends in SIGUSR1."""
    if sys.platform == "linux":
        import ctypes

        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["raise"], ctypes.c_void_p(signal.SIGUSR1), None)
        # Python's own exit runs this first, and an exit from C never does.
        atexit.register(signal.signal, signal.SIGUSR1, signal.SIG_IGN)


class _Stopped(BaseException):
    pass


@contextmanager
def _unwound_by_signals() -> Iterator[None]:
    """Leaves every `with` block, which removes the temporary files, and then dies of the signal."""
    seen: list[tuple[int, float]] = []

    def stop(number: int, frame: object) -> None:
        # `timeout` and systemd send two at once, and the second must not cut the cleaning short.
        if seen and time.monotonic() - seen[-1][1] < _GRACE_S:
            return
        seen.append((number, time.monotonic()))
        end_children()  # a thread may be waiting for one
        # A destructor or a callback from C would swallow the exception, and a thread may be slow to end.
        again = threading.Timer(_GRACE_S + 0.1, os.kill, (os.getpid(), number))
        again.daemon = True
        again.start()
        raise _Stopped

    with ExitStack() as handlers:
        for number in ENDING:
            if signal.getsignal(number) == signal.SIG_DFL:  # not under nohup
                handlers.callback(signal.signal, number, signal.signal(number, stop))
        try:
            yield
        finally:
            if seen:
                for number in ENDING:
                    signal.signal(number, signal.SIG_IGN)
                end_children()
                # This removes the temporary folders that other threads or objects hold.
                atexit._run_exitfuncs()  # noqa: SLF001
                die_of(seen[0][0])


def die_of(number: int) -> None:
    """A shell or a supervisor tells death by a signal from an exit."""
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    sys.exit(128 + number)  # a container's first process does not die of it


def end_children() -> None:
    import psutil

    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
