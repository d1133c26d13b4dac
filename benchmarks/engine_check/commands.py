"""gpuscope, as its user runs it against a server."""

import json
import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.engine_check.server import API_KEY, PATIENCE_S, Sglang
from benchmarks.processes import GPUSCOPE

WITH_KEY = {"GPUSCOPE_API_KEY": API_KEY}


def gpuscope(*arguments: object) -> str:
    command = [*GPUSCOPE, *map(str, arguments)]
    done = subprocess.run(
        command, env=os.environ | WITH_KEY, capture_output=True, text=True, timeout=PATIENCE_S
    )
    if done.returncode:
        raise RuntimeError(f"gpuscope {arguments[0]} ended with {done.returncode}:\n{done.stderr}")
    return done.stdout


def answer(*arguments: object) -> Any:
    return json.loads(gpuscope(*arguments, "--json"))


@contextmanager
def recording(server: Sglang, folder: Path) -> Iterator[None]:
    """Records all that the server does within the block, and ends as Ctrl-C would."""
    options = ["-o", folder, "--server", server.url, "--steps", 0, "--seconds", PATIENCE_S]
    command = [*GPUSCOPE, "record", *map(str, options)]
    with subprocess.Popen(command, env=os.environ | WITH_KEY, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        said = ""
        for line in process.stderr:
            said += line
            if line.startswith("Recording"):
                break
        try:
            yield
        finally:
            process.send_signal(signal.SIGINT)
            said += process.stderr.read()
    if process.returncode:
        raise RuntimeError(f"gpuscope record ended with {process.returncode}:\n{said}")
