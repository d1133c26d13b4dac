"""Starts a Python process of gpuscope's own, and says how one ended.

`multiprocessing` would import the user's main script again, and cannot set a child's environment or group.
"""

import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import IO


def spawn(
    module: str,
    environment: Mapping[str, str],
    log: IO[bytes] | int,
    descriptors: Sequence[int] = (),
    own_group: bool = False,
) -> tuple["subprocess.Popen[bytes]", Connection]:
    """Runs `module`, which gets the connection's other end from `parent_connection`."""
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            # -P keeps the user's current folder from shadowing a module.
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=(theirs.fileno(), *descriptors),
            env=environment,
            # Not a new session: Linux gives each session an equal share of a core, whatever its niceness.
            process_group=0 if own_group else None,
        )
    return process, ours


def parent_connection() -> Connection:
    return Connection(int(sys.argv[1]))


def exit_cause(status: int) -> str:
    if status < 0:
        return f"died of signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
