import gzip
import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
# Collecting garbage, as torch loads and at exit, is nearly half of a short program's time.
FEW_COLLECTIONS = "import atexit, gc; gc.set_threshold(500_000); atexit.register(gc.freeze)\n"
# The profiler imports the whole compiler for this one flag, which takes longer than importing torch.
NO_COMPILER = """\
import sys, types
for name in ("torch._inductor", "torch._inductor.config"):
    sys.modules[name] = types.ModuleType(name)
sys.modules["torch._inductor"].config = sys.modules[name]
sys.modules[name].triton = types.SimpleNamespace(cudagraphs=False)
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def start(command, program="", environment=None, whole_torch=False, **options):
        preamble = FEW_COLLECTIONS + ("" if whole_torch else NO_COMPILER)
        (tmp_path / "program.py").write_text(preamble + textwrap.dedent(program))
        variables = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", **LOOPBACK, **(environment or {})}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(
            subprocess.Popen(
                command, cwd=tmp_path, env=os.environ | variables, start_new_session=True, **pipes, **options
            )
        )
        return started[-1]

    yield start
    for process in started:
        with process:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="session")
def events():
    """A run's spans whose names start with `prefix`, in order. Parsing it proves the file whole."""

    def read(folder, prefix, rank=0):
        trace = json.loads(gzip.decompress(Path(folder, f"rank{rank}.pt.trace.json.gz").read_bytes()))
        found = [e for e in trace["traceEvents"] if e["ph"] == "X" and e["name"].startswith(prefix)]
        return sorted(found, key=lambda event: event["ts"])

    return read


@pytest.fixture(scope="session")
def names(events):
    return lambda *args: [event["name"] for event in events(*args)]


@pytest.fixture(scope="session")
def listing():
    return lambda folder: sorted(entry.name for entry in folder.iterdir())


@pytest.fixture(scope="session")
def cuda():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture
def record(caplog):
    """Runs `gpuscope record` in this process, and returns its status and messages."""
    import typer
    from typer.testing import CliRunner

    from gpuscope.cli.record import record
    from gpuscope.errors import InputError

    app = typer.Typer()
    app.command()(record)

    def run(*arguments):
        try:
            result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        except InputError as error:
            return 2, caplog.text + str(error)
        return result.exit_code, caplog.text + result.stderr

    return run


@pytest.fixture
def serve(tmp_path, monkeypatch):
    import threading

    from gpuscope.collectors.engines import trace_files

    monkeypatch.setattr(trace_files, "POLL_S", 0.01)
    monkeypatch.setattr(trace_files, "_SETTLE_S", 0.5)
    monkeypatch.delenv("GPUSCOPE_API_KEY", raising=False)
    (tmp_path / "server").mkdir()
    engines = []

    def serve(kind, **options):
        engines.append(kind(tmp_path / "server", **options))
        threading.Thread(target=engines[-1].serve_forever, args=(0.01,)).start()
        return engines[-1]

    yield serve
    for engine in engines:
        engine.shutdown()
        engine.server_close()
        for writer in engine.writers:
            writer.join()


@pytest.fixture
def drive(record, tmp_path):
    return lambda engine, *more: record(
        "-o", tmp_path / "run", "--server", engine.url, "--seconds", 0.05, *more
    )
