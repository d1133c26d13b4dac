"""A live SGLang on loopback, and requests for it."""

import http.client
import json
import os
import random
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.engine_check import ENGINES, SGLANG_PYTHON, VARIABLES
from benchmarks.engine_check.model import VOCABULARY

KV_TOKENS = 32768
API_KEY = "key-of-the-engine-check"
_ON_A_CPU = f"""
    --device cpu --load-format dummy --attention-backend torch_native --host 127.0.0.1 --sleep-on-idle
    --max-total-tokens {KV_TOKENS} --enable-metrics --api-key {API_KEY}
"""
PATIENCE_S = 900
_tokens = random.Random(0)


@dataclass(frozen=True)
class Sglang:
    process: subprocess.Popen[bytes]
    port: int
    log: Path

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def wait_for(self, words: str) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while words not in (log := self.log.read_text(errors="replace")):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"SGLang never said {words!r}:\n{log[-4000:]}")
            time.sleep(0.5)

    def generate(self, prompts: Sequence[int], output_tokens: int) -> list[dict[str, Any]]:
        """Sends new prompts of these lengths at once, and returns what the server says of each."""
        request = {
            "input_ids": [_tokens.choices(range(VOCABULARY - 1), k=length) for length in prompts],
            "sampling_params": {"max_new_tokens": output_tokens, "ignore_eos": True, "temperature": 0},
        }
        headers = {"Authorization": f"Bearer {API_KEY}", "Content-Type": "application/json"}
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)) as connection:
            connection.request("POST", "/generate", json.dumps(request), headers)
            return [answer["meta_info"] for answer in json.load(connection.getresponse())]


@contextmanager
def sglang(
    model: Path,
    log: Path,
    flags: Sequence[str] = (),
    *,
    ranks: int = 1,
    under: Sequence[object] = (),
    launcher: Sequence[object] = ("-m", "sglang.launch_server"),
) -> Iterator[Sglang]:
    """`under` is a command that runs the server's own."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*under, SGLANG_PYTHON, *launcher, "--model-path", model, "--port", port, "--tp-size", ranks]
    variables = os.environ | VARIABLES | {"SGLANG_DISABLED_MODEL_ARCHS": _other_models()}
    if ranks > 1:
        cores = sorted(os.sched_getaffinity(0))
        variables["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(str(cores[i % len(cores)]) for i in range(ranks))
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*map(str, command), *_ON_A_CPU.split(), *flags],
            env=variables,
            cwd=log.parent,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        server = Sglang(process, port, log)
        server.wait_for("fired up")
        yield server
    finally:
        _end(process)


def _other_models() -> str:
    """Importing them is much of its start-up."""
    files = ENGINES.glob("sglang/lib/*/site-packages/sglang/srt/models/*.py")
    return ",".join(file.stem for file in files if file.stem != "qwen3_moe")


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is not None:
        return
    family = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(60)
    for each in (*family, process):
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()
