"""No failure exits with 1, which means "slower", and a signal leaves nothing behind."""

import errno
import gzip
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import typer

SAMPLE = Path(__file__).parents[2] / "traces" / "synthetic-moe-decode"
GATE = ("diff", SAMPLE, SAMPLE, "--fail-over", "5%")
GPUSCOPE = [sys.executable, "-m", "gpuscope"]
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (
            PermissionError(errno.EACCES, "Permission denied", "a"),
            "a: it cannot be used (Permission denied). Ch",
        ),
        (OSError(errno.ENOSPC, "No space left on device"), "Free some space"),
        (MemoryError(), "it ran out of memory"),
        (ImportError("a.so: failed to map segment from shared object"), "lack of memory"),
        (ValueError("\x1b[2J"), "unexpectedly (ValueError)"),
        (EOFError(), "unexpectedly"),
        (BrokenPipeError(errno.EPIPE, "Broken pipe"), "unexpectedly"),
        (SystemExit("a library gives up"), "unexpectedly"),
        (typer.Abort(), "unexpectedly"),
    ],
)
def test_a_crash_exits_with_2(command, monkeypatch, error, words):
    def crash(*_):
        raise error

    monkeypatch.setattr(sys.modules["gpuscope.cli.diff"], "read", crash)
    found = command(*GATE)
    assert (found.code, words in found.err.splitlines()[-1], "\x1b" in found.err) == (2, True, False)


@linux
def test_an_exit_from_c_is_not_slower():
    program = (
        "import ctypes, sys; from gpuscope.cli import main; import gpuscope.cli.diff\n"
        "sys.modules['gpuscope.cli.diff'].read = lambda *_: ctypes.CDLL(None).exit(1)\nmain()"
    )
    assert subprocess.run([sys.executable, "-c", program, *GATE], check=False).returncode == -signal.SIGUSR1


LONG = "x" * 300


@pytest.mark.parametrize(
    "arguments",
    [
        ("analyze", LONG),
        ("analyze", SAMPLE, "--config", LONG),
        ("diff", SAMPLE, LONG),
        ("plan", "--benchmarks", LONG),
        ("export", SAMPLE, "-o", LONG),
        ("record", "-o", LONG, "--", "true"),
    ],
)
def test_an_overlong_name_is_explained(command, arguments):
    found = command(*arguments)
    assert (found.code, LONG in found.err, "too long" in found.err) == (2, True, True), found.err


@linux
@pytest.mark.parametrize("arguments", [GATE, ("analyze", SAMPLE, "--json"), ("--help",), ("--version",)])
def test_a_full_standard_output_is_explained(command, monkeypatch, arguments):
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        found = command(*arguments)
    assert found.code == 2
    assert "standard output: it cannot be written (No space left on device)" in found.err


@pytest.mark.parametrize(("arguments", "code"), [(GATE, 0), (("--help",), 0), (("diff", "no", "such"), 2)])
def test_a_closed_pipe_changes_no_exit_code(command, monkeypatch, arguments, code):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        patch.setattr(sys, "stderr", pipe)
        assert command(*arguments).code == code


@linux
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_nsys_and_leaves_no_files(tmp_path, number):
    (nsys := tmp_path / "nsys").write_text(f"#!/bin/sh\nsleep 600 &\necho $! > {tmp_path}/pid\nwait\n")
    nsys.chmod(0o755)
    (report := tmp_path / "a.nsys-rep.gz").write_bytes(gzip.compress(b"NVIDIA Tegra Profiler Report 1"))
    (scratch := tmp_path / "scratch").mkdir()
    (noted := tmp_path / "pid").touch()
    variables = os.environ | {"TMPDIR": str(scratch), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with subprocess.Popen([*GPUSCOPE, "analyze", report], env=variables, stderr=subprocess.PIPE) as process:
        while not noted.read_text():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        assert list(scratch.iterdir())
        process.send_signal(number)
        process.send_signal(number)
        assert (process.stderr.read(), process.wait()) == (b"", -number)
    assert not list(scratch.iterdir())
    stat = Path("/proc", noted.read_text().strip(), "stat")
    assert not stat.exists() or stat.read_text().split()[2] in "ZX"


@linux
def test_a_signal_leaves_no_draft_and_the_earlier_output(tmp_path):
    (output := tmp_path / "out").write_text("earlier")
    program = f"""
import pathlib, signal
from gpuscope.cli.ending import failures_explained
from gpuscope.render.output import drafted
with failures_explained(), drafted(pathlib.Path({str(output)!r})) as draft:
    draft.write_text("half")
    signal.raise_signal(signal.SIGTERM)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == -signal.SIGTERM
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("out", "earlier")]
