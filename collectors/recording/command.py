"""`gpuscope record -- COMMAND`: runs it with a recorder in each Python process, and gathers the traces."""

import json
import logging
import math
import os
import shutil
import subprocess
import tempfile
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import gpuscope
from gpuscope.collectors.recording.engine_hooks import HOOKS
from gpuscope.collectors.recording.folder import Share, is_full
from gpuscope.collectors.recording.window import Window
from gpuscope.collectors.telemetry import machine_costs
from gpuscope.errors import InputError

_log = logging.getLogger("gpuscope")
_POLL_S = 0.1
# A shell dies of a signal at once, while the program under it is still saving.
_LINGER_S = 10


@dataclass(frozen=True)
class Outcome:
    status: int  # negative for a signal
    traces: int
    outlived: bool  # by a process that is still recording
    engine: bool  # whether vLLM or SGLang started
    full_disk: bool


def record_command(folder: Path, command: Sequence[str], window: Window, delay: float = 0) -> Outcome:
    if not 0 <= delay < math.inf:
        raise InputError(
            "--delay", f"{delay} is not a length of time", "Give a number of seconds, 0 or more."
        )
    if os.name != "posix":
        raise InputError("gpuscope record", "it needs Linux or macOS", "Use gpuscope.profile in the program.")
    if "GPUSCOPE_RECORD" in os.environ:
        raise InputError("gpuscope record", "it is already recording this process", "Use it only once.")
    # These need POSIX even to be imported.
    from gpuscope.collectors.recording.inbox import ENGINE, NO_ROOM, Inbox
    from gpuscope.collectors.recording.signals import relay

    # A name of its own, so that a process left over from an earlier command cannot save into this one's.
    share = Share(folder, job=uuid.uuid4().hex)
    inbox = Inbox(share.staging, host=True)
    try:
        inbox.enter()
        with tempfile.TemporaryDirectory(prefix="gpuscope-", ignore_cleanup_errors=True) as startup:
            shutil.copyfile(Path(__file__).with_name("sitecustomize.py"), Path(startup, "sitecustomize.py"))
            child = _start(command, startup, share.staging, window, delay)
            with relay(child) as pass_on:
                engine = False
                while child.poll() is None:
                    if not engine and (engine := inbox.heard(ENGINE)):
                        _log.info("gpuscope: recording begins with the first request once the engine is up.")
                    time.sleep(_POLL_S)
                    pass_on()
                    with suppress(OSError):  # leaving tries again, and reports it
                        inbox.collect(final=False)
                deadline = time.monotonic() + _LINGER_S
                while (outlived := inbox.has_guests()) and time.monotonic() < deadline:
                    time.sleep(_POLL_S)
                engine, full = inbox.heard(ENGINE), inbox.heard(NO_ROOM) or is_full(share.folder)
                inbox.leave()  # while signals still do no harm
    finally:
        inbox.leave()
        share.remove_if_empty()
    return Outcome(child.returncode, inbox.traces, outlived, engine, full)


def _start(
    command: Sequence[str], startup: str, inbox: Path, window: Window, delay: float
) -> "subprocess.Popen[bytes]":
    order = {
        "inbox": str(inbox),
        "window": asdict(window),
        "started": time.time(),
        "delay": delay,
        "modules": list(HOOKS),
        # The rest is for a Python that has nothing but torch.
        "version": version("gpuscope"),
        "calibration": str(machine_costs.home()),
        "pynvml": spec.origin if (spec := find_spec("pynvml")) else None,
        "packages": {
            "gpuscope": str(Path(gpuscope.__file__).parent),
            "gpuscope.collectors": str(Path(__file__).parents[1]),
        },
    }
    path = os.pathsep.join(filter(None, (startup, os.environ.get("PYTHONPATH"))))
    try:
        added = {"PYTHONPATH": path, "GPUSCOPE_RECORD": json.dumps(order)}
        return subprocess.Popen(command, env=os.environ | added, close_fds=False)
    except OSError as error:
        remedy = "Give a program and its arguments, as in: -- python serve.py"
        raise InputError(command[0], f"it cannot be run ({error.strerror})", remedy) from None
