"""Empty paths, and what `-o` may replace."""

import gzip
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from side_tables import write_samples
from sketch import GEMM, queued

import gpuscope


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The current folder is a run, so an empty path would quietly work."""
    monkeypatch.chdir(tmp_path)
    queued([GEMM], steps=3).write(tmp_path / "rank0.json")
    return tmp_path


@pytest.mark.parametrize(
    "words",
    [
        *(f"{name} _" for name in ("analyze", "whatif", "plan", "dashboard")),
        *(f"{name} -o _" for name in ("export .", "report .", "record", "demo", "workload", "interference")),
        *(f"plan --{name} _" for name in ("benchmarks", "config", "arrivals", "interference")),
        *("diff . _ --fail-over 5%", "diff _ .", "analyze . _", "analyze . --rules=", "doctor --into _"),
        "interference --from _",
    ],
)
def test_an_empty_path_is_an_error(command, run, words):
    found = command(*(word.strip("_") for word in words.split()))
    assert found.code == 2 and "the path is empty" in found.err


@pytest.mark.parametrize(
    "call",
    [
        lambda: gpuscope.load(""),
        lambda: gpuscope.analyze([".", ""]),
        lambda: gpuscope.load(".", rules=""),
        lambda: gpuscope.diff(".", ""),
        lambda: gpuscope.export(".", ""),
        lambda: gpuscope.plan(""),
        lambda: gpuscope.plan(config="", gpu="H100"),
        lambda: gpuscope.profile(""),
    ],
)
def test_an_empty_path_is_an_error_in_python(run, call):
    with pytest.raises(gpuscope.InputError, match="the path is empty"):
        call()


@pytest.mark.parametrize("name", ["export", "report"])
def test_no_input_is_overwritten(command, run, tmp_path_factory, name):
    write_samples(run, [1])
    other = tmp_path_factory.mktemp("other")
    trace = (run / "rank0.json").read_bytes()
    files = {
        "trace": trace,
        "logged": b"Saving the trace\n" + trace,
        "packed": gzip.compress(trace),
        "cut": gzip.compress(trace)[:30],
        "wide": trace.decode().encode("utf-16"),
        "run.json": b"{",
        "mine.toml": b"# none yet",
        "rules": b"# given with --rules",
        "bench.json": b'{"mean_ttft_ms": 3}',
        "config.json": b'{"model_type": "olmoe"}',
    }
    for file, data in files.items():
        (other / file).write_bytes(data)
    (other / "soft").symlink_to(run / "rank0.nvml.parquet")
    (other / "hard").hardlink_to(run / "rank0.json")
    for target in [*other.iterdir(), *run.iterdir()]:
        before = target.read_bytes()
        found = command(name, run, "--rules", other / "rules", "-o", target)
        assert (found.code, target.read_bytes()) == (2, before) and "another name for -o" in found.err


@pytest.mark.parametrize("words", ["export out.trace.json.gz", "export out.json", "report out.html"])
def test_an_earlier_output_is_replaced(command, run, words):
    name, output = words.split()
    for _ in range(2):
        assert command(name, *sorted(run.iterdir()), "-o", output).code == 0


def test_links_and_devices_are_written_through(run, tmp_path_factory):
    out, recording = tmp_path_factory.mktemp("out"), gpuscope.load(run)
    gpuscope.export(recording, out / "plain")
    whole = (out / "plain").read_text()
    for name in "ab":
        (out / name).write_text("old")
    (out / "soft").symlink_to("a")
    (out / "hard").hardlink_to(out / "b")
    (out / "dangling").symlink_to("c")
    os.mkfifo(out / "pipe")
    with ThreadPoolExecutor() as pool:
        piped = pool.submit((out / "pipe").read_text)
        for name in ("pipe", "soft", "hard", "dangling"):
            gpuscope.export(recording, out / name)
    assert {piped.result(), *((out / name).read_text() for name in "abc")} == {whole}
    assert (out / "soft").is_symlink() and (out / "pipe").is_fifo()


def test_standard_output_can_be_named(run):
    printed = subprocess.check_output([sys.executable, "-m", "gpuscope", "export", run, "-o", "/dev/fd/1"])
    assert json.loads(printed)["traceEvents"]
