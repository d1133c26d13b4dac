"""Inside a worker: runs each tenant's steps back to back on a thread, and times them."""

import os
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import IO, Any

from gpuscope.collectors.interference.processes import descendants, end_descendants
from gpuscope.collectors.interference.settings import Tenant
from gpuscope.collectors.interference.worker import TrialError, ending
from gpuscope.errors import InputError
from gpuscope.patterns import UserPattern


@dataclass(frozen=True)
class Seat:
    """Where a tenant runs: a core, or on a GPU one of the worker's streams."""

    core: int | None = None
    nice: int = 0  # above the worker's own
    stream: str | None = None


@dataclass(frozen=True)
class Report:
    """The steps that lay wholly in the window, and what the system says of where they ran."""

    steps_ns: list[int]
    cores: frozenset[int]
    nice: int
    cpu_ns: int | None


@dataclass(eq=False)
class _Loop:
    tenant: Tenant
    seat: Seat
    step: Callable[[], object] | None
    steps: list[tuple[int, int, int]] = field(default_factory=list)  # start, end, CPU time
    stop: threading.Event = field(default_factory=threading.Event)
    starting: threading.Lock = field(default_factory=threading.Lock)
    thread: threading.Thread | None = None
    cores: frozenset[int] = frozenset()
    nice: int = 0
    error: str | None = None


_built: dict[str, Callable[[], object]] = {}
_captured: dict[tuple[str, str], Callable[[], object]] = {}
_loops: list[_Loop] = []


def prepare(seated: list[tuple[Tenant, Seat]]) -> None:
    _loops[:] = [_Loop(tenant, seat, _step(tenant, seat)) for tenant, seat in seated]


def start(at_ns: int) -> None:
    """The monotonic clock is common to the processes of a machine."""
    for loop in _loops:
        loop.thread = threading.Thread(target=_run, args=(loop, at_ns), daemon=True)
        loop.thread.start()


def fewest_steps(since_ns: int) -> int:
    for loop in _loops:
        if loop.error:
            raise TrialError(f"{loop.tenant.name} {loop.error}")
    return min(sum(step[0] >= since_ns for step in loop.steps[-100:]) for loop in _loops)


def finish(since_ns: int, until_ns: int) -> list[Report]:
    loops = list(_loops)
    for loop in loops:
        # A command is free to move itself.
        for pid in descendants(os.getpid()) if loop.tenant.command else ():
            with suppress(OSError):
                loop.cores |= os.sched_getaffinity(pid)
    abandon(None)
    reports = []
    for loop in loops:
        steps = [step for step in loop.steps if step[0] >= since_ns and step[1] <= until_ns]
        cpu_ns = None if loop.tenant.command else sum(step[2] for step in steps)
        reports.append(Report([end - begin for begin, end, _ in steps], loop.cores, loop.nice, cpu_ns))
    return reports


def abandon(patience: float | None = 2) -> None:
    loops, _loops[:] = list(_loops), []
    for loop in loops:
        with loop.starting:
            loop.stop.set()
    if any(loop.tenant.command for loop in loops):
        end_descendants()
    for loop in loops:
        if loop.thread:
            loop.thread.join(patience)


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:300]}"


def _step(tenant: Tenant, seat: Seat) -> Callable[[], object] | None:
    if tenant.build is None:
        return None
    if tenant.name not in _built:
        _built[tenant.name] = tenant.build("cpu" if seat.stream is None else "cuda")
    if seat.stream is None:
        return _built[tenant.name]
    if (key := (tenant.name, seat.stream)) not in _captured:
        _captured[key] = import_module(f"{__package__}.cuda").capture(_built[tenant.name], seat.stream)
    return _captured[key]


def _run(loop: _Loop, at_ns: int) -> None:
    try:
        time.sleep(max(at_ns - time.monotonic_ns(), 0) / 1e9)
        if loop.step:
            _sit(loop)
        while not loop.stop.is_set():
            if loop.step:
                begin, cpu = time.monotonic_ns(), time.thread_time_ns()
                loop.step()
                loop.steps.append((begin, time.monotonic_ns(), time.thread_time_ns() - cpu))
            else:
                _run_command(loop)
    except TrialError as error:
        loop.error = str(error)
    except InputError as error:
        loop.error = f"could not be followed ({error})"
    except Exception as error:  # noqa: BLE001 - the runner reports it
        loop.error = f"failed with {describe(error)}"


def _sit(loop: _Loop) -> None:
    """Linux applies both to the calling thread alone. Niceness cannot be undone, but the thread can go."""
    if loop.seat.core is not None:
        os.sched_setaffinity(0, {loop.seat.core})
    loop.nice, loop.cores = os.nice(loop.seat.nice), frozenset(os.sched_getaffinity(0))


def _run_command(loop: _Loop) -> None:
    pattern = loop.tenant.step_pattern
    with tempfile.TemporaryFile() as log:
        begin = time.monotonic_ns()
        # It inherits its seat from a thread of its own, so that this one does not queue behind it.
        with ThreadPoolExecutor(1) as pool:
            process = pool.submit(_spawn, loop, log if pattern is None else subprocess.PIPE).result()
        if process is None:
            return
        with process:
            marks, last = _follow(loop, process.stdout, pattern) if process.stdout and pattern else (2, b"")
        if pattern is None:
            loop.steps.append((begin, time.monotonic_ns(), 0))
            log.seek(max(log.seek(0, os.SEEK_END) - 2000, 0))
            last = log.read()
    if process.returncode:
        raise TrialError(ending(process.returncode, last))
    if marks < 2:
        raise TrialError("ended before it had printed two lines that --step matches")


def _spawn(loop: _Loop, output: Any) -> "subprocess.Popen[bytes] | None":
    _sit(loop)
    with loop.starting:
        if loop.stop.is_set():
            return None
        return subprocess.Popen(
            loop.tenant.command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
        )


def _follow(loop: _Loop, output: IO[bytes], pattern: str) -> tuple[int, bytes]:
    """A step runs from one matching line to the next, which leaves the start-up out."""
    marks, previous, last, search = 0, 0, b"", UserPattern(re.compile(pattern), "--step").search
    while line := output.readline(65_536):
        now, last = time.monotonic_ns(), line if line.strip() else last
        if search(line.decode(errors="replace")):
            if marks:
                loop.steps.append((previous, now, 0))
            marks, previous = marks + 1, now
    return marks, last
