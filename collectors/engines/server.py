"""`gpuscope record --server`: the order of a recording, from its checks to its folder."""

import logging
import math
import os
import shutil
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Protocol

from gpuscope.collectors.engines.endpoints import Server, Unanswered
from gpuscope.collectors.engines.experts import ExpertRecorder
from gpuscope.collectors.engines.identity import Engine, identify
from gpuscope.collectors.engines.load import Clients, Load
from gpuscope.collectors.engines.metrics import Watch
from gpuscope.collectors.engines.model_config import ModelConfig, find_config
from gpuscope.collectors.engines.profiler import Profiler
from gpuscope.collectors.engines.trace_files import TraceFiles, contents
from gpuscope.collectors.recording.folder import Share, disk_is_full, is_full, write_manifest
from gpuscope.collectors.recording.window import Window
from gpuscope.errors import FULL_DISK, InputError

_log = logging.getLogger("gpuscope")


@dataclass(frozen=True)
class ServerOptions:
    url: str
    server_dir: Path | None = None  # where the server writes its traces unasked, seen from here
    timeout: float = 600
    load: Load | None = None
    config: Path | None = None
    asked: frozenset[str] = frozenset()  # the window's options that were given, and are not just defaults

    def __post_init__(self) -> None:
        if not 0 < self.timeout < math.inf:
            raise InputError("--timeout", f"{self.timeout} is not a length of time", "Give a number above 0.")
        if (folder := self.server_dir) and not (folder.is_dir() and os.access(folder, os.R_OK | os.X_OK)):
            remedy = "Give the server's trace folder as this machine sees it, and create it if need be."
            raise InputError(folder, "there is no such folder that can be read", remedy)


class _Part(Protocol):
    def save(self, folder: Path) -> None: ...


def record_server(folder: Path, window: Window, options: ServerOptions) -> int:
    """Returns the number of traces."""
    server, server_dir = Server(options.url), options.server_dir
    if not (server_dir or server.is_local):
        remedy = "Run this command there, or mount its trace folder and pass --server-dir."
        raise InputError(server.url, "the server writes its traces on its own machine", remedy)
    share = Share(folder)
    try:
        engine = identify(server)
        profiler = Profiler(server, engine, window, options.timeout)
        profiler.check(share.folder, server_dir, options.asked)
        config, watch = find_config(engine, options.config), Watch(server, engine.name)
        experts = ExpertRecorder(server, engine, config.top_k, server_dir, options.timeout)
        with (
            _interruptions() as interruptions,
            _loaded(server, engine, options, config, interruptions) as load,
        ):
            watch.before(window.seconds, lambda: interruptions)
            if interruptions:
                raise KeyboardInterrupt
            files = TraceFiles(server_dir or share.folder)
            profiler.check_free()
            with experts.recording():
                trouble = profiler.run(files, None if server_dir else share.folder, lambda: interruptions)
            traces = files.await_whole(engine.ranks, options.timeout, interruptions)
            full = is_full(files.folder)
            if full and not traces:
                raise disk_is_full(files.folder, "the server could not write its trace")
            if not traces:
                raise trouble or _no_traces(server, engine, files.folder)
            if not isinstance(trouble, Unanswered):
                watch.after(window.seconds, lambda: interruptions)
            settings = load()
        with _interruptions():
            experts.place(traces)
            settings = _honoured(window, profiler, traces) | settings
            _keep(share, traces, engine, settings, [config, watch, experts])
        if isinstance(trouble, Unanswered):
            raise trouble
        if full and files.lacking:
            raise disk_is_full(
                files.folder, f"traces are cut short or missing. The rest is saved in {folder}"
            )
        return len(traces)
    finally:
        share.release()


def record_metrics(folder: Path, window: Window, options: ServerOptions) -> None:
    """`--metrics-only`. The server may be anywhere, as it writes no files."""
    server, share = Server(options.url), Share(folder)
    try:
        engine = identify(server)
        watch = Watch(server, engine.name)
        watch.require()
        config = find_config(engine, options.config)
        with (
            _interruptions() as interruptions,
            _loaded(server, engine, options, config, interruptions) as load,
        ):
            watch.alone(window.seconds, lambda: interruptions)
            _keep(share, [], engine, {"seconds": window.seconds} | load(), [config, watch])
    finally:
        share.release()


@contextmanager
def _loaded(
    server: Server, engine: Engine, options: ServerOptions, config: ModelConfig, interruptions: list[int]
) -> Iterator[Callable[[], dict[str, object]]]:
    """Yields what gives run.json's settings for the load: none, unless the server has kept to it."""
    if options.load is None:
        yield dict
        return
    options.load.check(engine)
    clients = Clients(server, engine, options.load, config.vocabulary, options.timeout)
    with clients.running(interruptions):
        yield clients.settings


def _honoured(window: Window, profiler: Profiler, traces: Sequence[Path]) -> dict[str, object]:
    """The window's settings, less those that the engine ignored."""
    settings: dict[str, object] = {"steps": window.steps} if profiler.counts_steps else {}
    settings["seconds"] = window.seconds
    held = contents(traces[0])
    for name, wanted in (("stacks", window.stacks), ("shapes", window.shapes)):
        if (name in held) == wanted:
            settings[name] = wanted
        elif "step_marks" in held:
            how = "without" if wanted else "with"
            _log.warning("gpuscope: the server recorded %s %s, as it was started to.", how, name)
    if "step_marks" not in held:
        _log.warning("gpuscope: the trace has no step marks. If the server was idle, record with --load.")
    return settings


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


def _keep(
    share: Share, traces: Sequence[Path], engine: Engine, settings: dict[str, object], parts: Sequence[_Part]
) -> None:
    environment = {"gpuscope": version("gpuscope"), "engine": engine.name, engine.name: engine.version}
    try:
        for file in traces:
            if not (share.folder / file.name).exists():
                shutil.copyfile(file, share.staging / file.name)
        for part in parts:
            part.save(share.staging)
        write_manifest(share.staging, {"settings": settings | engine.settings, "environment": environment})
        share.publish(share.staging)
    except OSError as error:
        remedy = f"The server's traces are still in {traces[0].parent}." if traces else "Record again."
        if error.errno in FULL_DISK:
            remedy = f"Free some space, or use another disk. {remedy}"
        raise InputError(share.folder, f"the run cannot be saved ({error.strerror})", remedy) from None


def _no_traces(server: Server, engine: Engine, folder: Path) -> InputError:
    where = "its torch_profiler_dir" if engine.name == "vllm" else "its SGLANG_TORCH_PROFILER_DIR"
    remedy = f"If the server writes elsewhere or runs in a container, pass {where} as --server-dir."
    return InputError(
        server.url, f"the profiler ran and was stopped, but no trace appeared in {folder}", remedy
    )
