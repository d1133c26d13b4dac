import json
import sys
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from fake_nvml import Card, Driver
from simulator import FAULTS, simulate
from sketch import ADD, Sketch
from typer.testing import CliRunner

import gpuscope
from gpuscope.cli import app
from gpuscope.collectors.recording.sidecars import Sidecars
from gpuscope.collectors.telemetry import doctor, doctor_probes
from gpuscope.collectors.telemetry.machine_costs import add_to_run
from gpuscope.readers import read_file
from gpuscope.readers.inputs.side_tables import read_side_tables
from gpuscope.side_format import MachineCosts

MEASURED = MachineCosts("NVIDIA H100", 4_000, 8_000, 10_000, 0, 1_500, 2_400, 2_000, 1_200, 2_900.0)


@pytest.fixture(autouse=True)
def quiet_kineto(monkeypatch):
    monkeypatch.setenv("KINETO_LOG_LEVEL", "6")


def command(*arguments):
    return CliRunner().invoke(app, ["doctor", *map(str, arguments)], catch_exceptions=False).stdout


def checks(diagnosis):
    return {check.name: check for check in diagnosis.checks}


def probe_trace(folder):
    """Gaps of 2 us in a stream and 0.5 us in a graph, and 3 us onto an idle GPU."""
    sketch = Sketch()
    sketch.mark("probe::stream", 10, 100)
    sketch.kernel("spin_kernel", 5, 1000, launch=0)
    for place in range(20):
        sketch.kernel(ADD, 1002 + 3 * place, 1003 + 3 * place, launch=12 + 2 * place)
    sketch.mark("probe::graph", 2000, 2100)
    graph = sketch.call("cudaGraphLaunch", 2010, 2050)
    for place in range(20):
        sketch.kernel(ADD, 3000 + 1.5 * place, 3001 + 1.5 * place, by=graph)
    sketch.mark("probe::idle", 4000, 5000)
    for place in range(20):
        sketch.kernel(ADD, 4014 + 20 * place, 4015 + 20 * place, launch=4010 + 20 * place)
    return read_file(sketch.write(folder / "probe.json"), cache=False)[0]


@pytest.fixture
def gpu(monkeypatch, tmp_path_factory):
    """A machine with one GPU, whose measuring gives MEASURED."""
    trace, card = probe_trace(tmp_path_factory.mktemp("probe")), Card(utilisation=0)
    answers = {
        "is_available": True,
        "is_initialized": True,
        "device_count": 1,
        "get_device_name": MEASURED.gpu,
    }
    for name, answer in (answers | {"get_device_properties": SimpleNamespace(uuid="aaaa")}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *device, answer=answer: answer)
    monkeypatch.setattr(doctor_probes, "calibrate", lambda device: (MEASURED, trace))
    monkeypatch.setattr(doctor, "_GPM_WAIT_S", 0)
    Driver(monkeypatch, card)
    return card


def carried(folder):
    Sidecars(1, nvml=False).save(folder)
    return read_side_tables([folder])[0].machine_costs


def test_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    found = json.loads(command("--json"))
    status = {check["name"]: check["status"] for check in found["checks"]}
    assert (found["schema"], found["records"], found["calibration"]) == (1, "cpu", None)
    assert (status["GPU"], status["profiler"], status["Triton"]) == ("missing", "ok", "ok")
    assert all(check["remedy"] for check in found["checks"] if check["status"] != "ok")


def test_without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    words = command()
    assert words.startswith("This machine cannot record") and "'torch>=" in words


def test_a_cuda_core_that_does_not_load_is_not_called_ok(monkeypatch):
    def load(name):
        raise ImportError("requires cuda-bindings >= 13.5")

    monkeypatch.setattr(doctor.metadata, "version", lambda package: "1.0")
    monkeypatch.setattr(doctor, "import_module", load)
    check = next(check for check in doctor._tools() if check.name == "green contexts")
    assert (check.status, "cuda-bindings >= 13.5" in check.detail) == ("missing", True)


def test_hidden_gpus_are_explained(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert doctor._gpus(torch).detail == "none with CUDA_VISIBLE_DEVICES=''"


def test_delays_come_from_the_probes_trace(tmp_path):
    found = doctor_probes.delays(probe_trace(tmp_path))
    assert found == {"latency_ns": 3_000, "stream_gap_ns": 2_000, "graph_gap_ns": 500}


def test_the_probes_run_through_with_the_cpu_standing_in(monkeypatch):
    graph, zeros = SimpleNamespace(replay=lambda: None), torch.zeros
    answers = dict.fromkeys(("synchronize", "_sleep", "Stream")) | {"CUDAGraph": graph, "device_count": 1}
    answers |= {"device": nullcontext(), "graph": nullcontext(), "mem_get_info": (2**20, 2**20)}
    for name, answer in (answers | {"get_device_name": "stand-in"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    monkeypatch.setattr(torch, "zeros", lambda size, dtype=None, **where: zeros(size, dtype=dtype))
    traced = doctor_probes.traced
    monkeypatch.setattr(doctor_probes, "traced", lambda cuda: traced(False))
    measured, trace = doctor_probes.calibrate(0)
    assert measured.launch_ns > 0 and measured.memory_gbps > 0 and "probe::graph" in trace.strings
    assert measured.stream_gap_ns is measured.latency_ns is measured.peer_gbps is None


def test_later_runs_carry_what_was_measured(gpu, tmp_path):
    assert carried(tmp_path) is None
    words = " ".join(command().split())
    assert "can record GPU runs" in words and "added by the profiler 4.00 us" in words
    assert carried(tmp_path) == MEASURED


def test_a_busy_gpus_figures_are_not_kept(gpu, tmp_path):
    gpu.utilisation, gpu.processes = 95, {7: 100}
    found = doctor.diagnose()
    assert checks(found)["GPU in use"].detail == "1 other process, busy"
    assert not found.kept and carried(tmp_path) is None


def test_a_profiler_that_sees_no_kernels(gpu, monkeypatch, tmp_path):
    trace = probe_trace(tmp_path)
    monkeypatch.setattr(doctor_probes, "calibrate", lambda _: (MEASURED, replace(trace, ops=trace.ops.of())))
    found = doctor.diagnose()
    assert (found.records, found.calibration) == ("cpu", None) and "CUPTI" in checks(found)["profiler"].remedy


def test_refusals(gpu, tmp_path):
    command("--into", tmp_path)
    assert read_side_tables([tmp_path])[0].machine_costs == MEASURED
    refused = {
        "already": ("--into", tmp_path),
        "no such": ("--into", tmp_path / "x"),
        "0 to 0": ("--device", 1),
    }
    for words, arguments in refused.items():
        with pytest.raises(gpuscope.InputError, match=words):
            command(*arguments)


def test_the_replay_uses_the_measured_costs(tmp_path):
    simulate(replace(FAULTS["eager_launches"][0], ranks=1, layers=2)).write(tmp_path)

    def predicted(**changes):
        if changes:
            add_to_run(replace(MEASURED, **changes), tmp_path)
        return gpuscope.whatif(gpuscope.load(tmp_path, cache=False), cuda_graphs=True).predicted_step_ns

    default = predicted()
    assert predicted(graph_gap_ns=1_200) == default
    assert predicted(graph_gap_ns=200) < default < predicted(graph_gap_ns=2_000)
    assert predicted(graph_launch_ns=5_000_000) > 5_000_000


def test_a_calibration_out_of_range_is_refused(tmp_path):
    add_to_run(replace(MEASURED, graph_node_ns=float("inf")), tmp_path)
    side, (finding,) = read_side_tables([tmp_path])
    assert side.machine_costs is None and "graph_node_ns" in finding.message


@pytest.mark.gpu
def test_a_real_gpu_gives_plausible_figures(cuda):
    found = doctor.diagnose()
    measured = found.calibration
    assert found.records == "gpu" and checks(found)["profiler"].status == "ok"
    assert 500 < measured.launch_ns < 100_000 and 500 < measured.graph_launch_ns < 500_000
    assert (
        measured.graph_gap_ns < 20_000 and measured.stream_gap_ns < 20_000 and measured.latency_ns < 100_000
    )
    assert 1 < measured.to_device_gbps < measured.memory_gbps < 30_000
