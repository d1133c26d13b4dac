"""What a command costs."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

GPUSCOPE = (sys.executable, "-m", "gpuscope")
ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_mb: float


def cost(command: Sequence[object]) -> Cost:
    with tempfile.TemporaryFile() as errors:
        began = time.perf_counter()
        child = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - began, status
        if status:
            errors.seek(0)
            sys.exit(f"{child.args!r} failed:\n{errors.read().decode(errors='replace')[-2000:]}")
    peak_mb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return Cost(seconds, usage.ru_utime + usage.ru_stime, peak_mb)


def in_turn(commands: Sequence[Sequence[object]], repeats: int) -> list[list[Cost]]:
    """Each command's cost in each round. Taking turns spreads the machine's drift over all of them."""
    rounds = [[cost(command) for command in commands] for _ in range(repeats)]
    return [list(costs) for costs in zip(*rounds, strict=True)]


def simulate(folder: Path, **job: int) -> Path:
    """Writes a synthetic job, in a process of its own: children inherit their parent's peak memory."""
    code = (
        "import dataclasses, sys; sys.path.insert(0, sys.argv[1]); from simulator import SAMPLE, simulate; "
        f"simulate(dataclasses.replace(SAMPLE, **{job!r})).write(sys.argv[2])"
    )
    cost((sys.executable, "-c", code, ROOT / "tests", folder))
    return folder
