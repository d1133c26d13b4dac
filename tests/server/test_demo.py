import gc
from dataclasses import asdict
from importlib import import_module
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import gpuscope
from gpuscope.advice.advisor import Recommendation
from gpuscope.cli import app
from gpuscope.errors import InputError
from gpuscope.reference_kernels.server.worker import _heap
from gpuscope.render.demo import outcome
from gpuscope.render.terminal import as_text

MS = 1_000_000
# The ratios are 2, 3 and 2.5.
PAIRS = [(200 * MS, 100 * MS), (330 * MS, 110 * MS), (300 * MS, 120 * MS)]


def change(kind, speedup=2.0, high=2.6):
    return Recommendation(
        kind, kind, speedup, 1.2, high, "prefill", 280 * MS, 140 * MS, (), (), (), None, None
    )


def screen(*changes, on_cpu=True):
    recording = SimpleNamespace(synthetic=False, on_cpu=on_cpu)
    analysis = SimpleNamespace(recommendations=changes, recording=recording)
    return " ".join(as_text(outcome(analysis, PAIRS)).split())


def test_the_demo_finds_its_fault_and_keeps_an_earlier_run(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (earlier := tmp_path / "gpuscope-demo").mkdir()
    (earlier / "run.json").write_text("{}")
    demo, workload = import_module("gpuscope.cli.demo"), asdict(tiny(ranks=1, requests=8, output_tokens=1))
    del workload["gc"]
    monkeypatch.setattr(demo, "_WORKLOAD", workload | {"max_batch": 2})
    monkeypatch.setattr(demo, "_PAIRS", 1)

    output = CliRunner().invoke(app, ["demo"], catch_exceptions=False).stdout

    assert output.startswith("[CPU]") and len(output.splitlines()) <= 24
    assert "First change: Take long host work off the step" in output and "_free_memory" in output
    assert "Compare:   gpuscope diff gpuscope-demo-2 gpuscope-demo-2/fixed\n" in output
    assert (tmp_path / "gpuscope-demo-2/report.html").read_text().startswith("<!DOCTYPE html>")
    assert [gpuscope.load(run).ranks for run in ("gpuscope-demo-2", "gpuscope-demo-2/fixed")] == [[0], [0]]
    assert [file.name for file in earlier.iterdir()] == ["run.json"]


def test_the_demo_leaves_a_folder_of_other_files_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="already holds files"):
        CliRunner().invoke(app, ["demo", "-o", str(tmp_path)], catch_exceptions=False)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_the_measurement_is_the_median_ratio_of_the_pairs():
    shown = screen(change("host_stall"))
    assert "Predicted 280 ms 140 ms 2.00x (1.20-2.60) Measured 300 ms 110 ms 2.50x (2.00-3.00)" in shown
    assert shown.endswith("The prediction was 20% low, and its range held.")
    assert "[CPU]" in shown and "[CPU]" not in screen(change("host_stall"), on_cpu=False)


def test_a_miss_or_other_advice_is_admitted():
    assert "The prediction missed: it was 20% low" in screen(change("host_stall", high=2.4))
    second = screen(change("fusion", 9.0), change("host_stall"))
    assert "did not put it first" in second and "2.00x (1.20-2.60)" in second and "9.00x" not in second
    absent = screen(change("fusion"))
    assert "missed it" in absent and "Predicted" not in absent and "2.50x" in absent


def test_only_the_faulty_server_scans_its_whole_heap(tiny):
    try:
        with _heap(tiny(gc="each-step-frozen")):
            assert gc.get_freeze_count() > 10_000
        with _heap(tiny(gc="each-step")):
            assert gc.get_freeze_count() == 0
    finally:
        gc.unfreeze()
