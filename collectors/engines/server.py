"""`gpuscope record --server`: starts an engine's profiler, always stops it, and waits for the files."""

import gzip
import logging
import math
import os
import shutil
import signal
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from gpuscope.collectors.engines.endpoints import Engine, Server, Unanswered, identify
from gpuscope.collectors.engines.metrics import Watch
from gpuscope.collectors.recording.export import is_whole
from gpuscope.collectors.recording.folder import Share, write_manifest
from gpuscope.collectors.recording.window import Window
from gpuscope.errors import InputError
from gpuscope.units import count

_log = logging.getLogger("gpuscope")
_POLL_S = 0.2
_SETTLE_S = 2.0  # for another rank's file to follow
_STALLED_S = 30.0  # for a file that is due to appear, or to grow


def record_server(folder: Path, url: str, window: Window, server_dir: Path | None, timeout: float) -> int:
    """Returns the number of traces. `server_dir` is where the server writes them unasked, seen from here."""
    server = Server(url)
    if not 0 < timeout < math.inf:
        raise InputError("--timeout", f"{timeout} is not a length of time", "Give a number above 0.")
    if server_dir and not (server_dir.is_dir() and os.access(server_dir, os.R_OK | os.X_OK)):
        remedy = "Give the server's trace folder as this machine sees it, and create it if need be."
        raise InputError(server_dir, "there is no such folder that can be read", remedy)
    if not (server_dir or server.is_local):
        remedy = "Run this command there, or mount its trace folder and pass --server-dir."
        raise InputError(server.url, "the server writes its traces on its own machine", remedy)
    share = Share(folder)
    try:
        engine = identify(server)
        files = _Files(server_dir or share.folder)
        request = engine.request(window, None if server_dir else share.folder)
        watch = Watch(server, engine.name)
        with _interruptions() as interruptions:
            watch.before(window.seconds, lambda: interruptions)
            if interruptions:
                raise KeyboardInterrupt
            trouble = _profile(server, engine, request, window, files, timeout, interruptions)
            traces = files.await_whole(engine.ranks, timeout, interruptions)
            if traces and not isinstance(trouble, Unanswered):
                watch.after(window.seconds, lambda: interruptions)
        if not traces:
            raise trouble or _no_traces(server, engine, files.folder)
        _keep(share, traces, engine, window, watch)
        if isinstance(trouble, Unanswered):
            raise trouble
        return len(traces)
    finally:
        share.release()


def record_metrics(folder: Path, url: str, window: Window) -> None:
    """`--metrics-only`. The server may be anywhere, as it writes no files."""
    server, share = Server(url), Share(folder)
    try:
        engine = identify(server)
        watch = Watch(server, engine.name)
        watch.require()
        with _interruptions() as interruptions:
            watch.alone(window.seconds, lambda: interruptions)
            _keep(share, [], engine, window, watch)
    finally:
        share.release()


def _profile(
    server: Server,
    engine: Engine,
    request: object,
    window: Window,
    files: "_Files",
    timeout: float,
    interruptions: list[int],
) -> InputError | None:
    """Returns what went wrong in stopping."""
    try:
        status, text = server.ask("POST", "/start_profile", request, timeout)
    except (Unanswered, KeyboardInterrupt):
        _stop(server, timeout)
        raise
    if status != 200:
        # A profile that is in progress is somebody else's, and not ours to stop.
        raise engine.refusal(server.url, status, text)
    try:
        bound = f"{count(window.steps, 'step')}, or " * bool(window.steps) + f"{window.seconds:g} s"
        _log.info("Recording %s for %s. It needs requests meanwhile.", engine.name, bound)
        deadline = time.monotonic() + window.seconds
        # A file shows that the engine has stopped by itself, after its steps.
        while not interruptions and time.monotonic() < deadline and not files.new():
            time.sleep(_POLL_S)
        _log.info("Stopping the profiler. Writing the traces can take minutes.")
    finally:
        trouble = _stop(server, timeout)
    return trouble


def _stop(server: Server, timeout: float) -> InputError | None:
    remedy = f"The profiler may still be running. Stop it with: curl -X POST {server.url}/stop_profile"
    for _ in range(2):
        try:
            status, _text = server.ask("POST", "/stop_profile", timeout=timeout)
        except InputError as error:
            cause = error.cause
        else:
            # SGLang answers with an error once it has stopped by itself, so the files decide.
            return None if status == 200 else InputError(server.url, f"stopping gave HTTP {status}", remedy)
    _log.warning("gpuscope: %s", remedy)
    return Unanswered(server.url, cause, "Its log may give the cause.")


@contextmanager
def _interruptions() -> Iterator[list[int]]:
    """A first signal only ends the window, so that the profiler is still stopped. A third gives up."""
    seen: list[int] = []

    def note(number: int, frame: object) -> None:
        seen.append(number)
        if len(seen) > 2:
            raise KeyboardInterrupt

    names = ("SIGINT", "SIGTERM", "SIGHUP")
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    handlers = {number: signal.signal(number, note) for number in numbers}
    try:
        yield seen
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class _Files:
    """The traces that appear in a folder from now on."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._old: set[Path] = set()
        self._old = set(self.new())

    def new(self) -> dict[Path, int]:
        sizes = {}
        for file in self.folder.glob("*.trace.json*"):
            # Kineto writes to a .tmp file first. It counts as progress, but not as a trace.
            if file not in self._old and file.name.endswith((".json", ".gz", ".tmp")):
                try:
                    sizes[file] = file.stat().st_size
                except OSError:
                    continue
        return sizes

    def await_whole(self, expected: int | None, timeout: float, interruptions: list[int]) -> list[Path]:
        began = changed = time.monotonic()
        sizes: dict[Path, int] = {}
        whole: dict[Path, bool] = {}
        while True:
            now, before, sizes = time.monotonic(), sizes, self.new()
            if sizes != before:
                changed = now
            # A file is read once it has stopped growing, and again only if it grows.
            steady = [file for file in sizes if sizes[file] == before.get(file)]
            whole = {file: whole[file] if file in whole else _is_whole(file) for file in steady}
            done = bool(sizes) and sum(whole.values()) == len(sizes)
            if done and (len(sizes) >= expected if expected else now - changed >= _SETTLE_S):
                break
            if now - changed > _STALLED_S or now - began > timeout or len(interruptions) > 1:
                break
            time.sleep(_POLL_S)
        traces = sorted(file for file in sizes if file.suffix != ".tmp")
        for file in traces:
            if not (whole.get(file) or _is_whole(file)):
                _log.warning("gpuscope: %r is cut short. What it holds can still be analysed.", file.name)
        if expected and 0 < len(traces) < expected:
            found = f"{len(traces)} of {count(expected, 'trace')}"
            _log.warning("gpuscope: only %s appeared. Ranks on other machines write theirs there.", found)
        return traces


def _is_whole(file: Path) -> bool:
    try:
        if file.suffix != ".gz":
            return file.suffix == ".json" and is_whole(file)
        size = 0
        with gzip.open(file) as packed:
            while block := packed.read(1 << 24):
                size += len(block)
        return size > 0
    except (OSError, EOFError, zlib.error):
        return False


def _keep(share: Share, traces: list[Path], engine: Engine, window: Window, watch: Watch) -> None:
    names = ("steps", "seconds", "stacks", "shapes") if traces else ("seconds",)
    settings = {name: getattr(window, name) for name in names}
    environment = {"gpuscope": version("gpuscope"), "engine": engine.name, engine.name: engine.version}
    try:
        for file in traces:
            if not (share.folder / file.name).exists():
                shutil.copyfile(file, share.staging / file.name)
        watch.save(share.staging)
        write_manifest(share.staging, {"settings": settings | engine.settings, "environment": environment})
        share.publish(share.staging)
    except OSError as error:
        remedy = f"The server's traces are still in {traces[0].parent}." if traces else "Record again."
        raise InputError(share.folder, f"the run cannot be saved ({error.strerror})", remedy) from None


def _no_traces(server: Server, engine: Engine, folder: Path) -> InputError:
    where = "its torch_profiler_dir" if engine.name == "vllm" else "its SGLANG_TORCH_PROFILER_DIR"
    remedy = f"If the server writes elsewhere or runs in a container, pass {where} as --server-dir."
    return InputError(
        server.url, f"the profiler ran and was stopped, but no trace appeared in {folder}", remedy
    )
