"""`gpuscope record -- COMMAND` on stand-ins for the engines, and in a Python that has only torch."""

import json
import sys
import venv
from importlib import metadata
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from engine_stand_ins import SGLANG, VLLM, install
from packaging.requirements import Requirement

import gpuscope
from gpuscope.collectors.recording import engine_hooks, inbox
from gpuscope.collectors.recording.folder import Share


def record(start, program, *options, python=sys.executable, status=0, environment=None):
    command = [sys.executable, "-m", "gpuscope", "record", "-o", "run", *options, "--", python, "program.py"]
    process = start(command, program, environment, whole_torch=python != sys.executable)
    _, errors = process.communicate(timeout=240)
    assert process.returncode == status, errors
    assert "Traceback" not in errors
    assert "recording failed" not in errors
    return errors


def steps_of(folder):
    steps = gpuscope.load(folder).steps
    return list(zip(steps.phase, steps.tokens, steps.requests, strict=True))


def test_sglang_is_recorded_from_its_first_request_and_saved_before_it_is_killed(
    start, tmp_path, names, listing
):
    install(SGLANG, tmp_path)
    program = """
    from sglang.srt.entrypoints.http_server import launch_server

    def client(ask):
        ask((["HEALTH_CHECK_1"], 1, 1))
        ask((["a", "b", "c"], 16, 3))

    launch_server(client)
    """
    errors = record(start, program, "--warmup", "0", "--seconds", "200")
    assert steps_of(tmp_path / "run") == [("prefill", 48, 3), ("decode", 3, 3), ("decode", 3, 3)]
    assert names(tmp_path / "run", "step[")[-1] == "step[DECODE bs=3 g_sq=3]"
    assert listing(tmp_path / "run") == ["config.json", "rank0.pt.trace.json.gz", "run.json"]
    run = (tmp_path / "run" / "run.json").read_text()
    assert json.loads(run)["environment"]["engine"] == "sglang"
    assert json.loads(run)["settings"]["max_total_num_tokens"] == 4096
    assert "hunter2" not in run
    assert "Saved 1 trace" in errors


def test_an_engine_without_requests_leaves_nothing_and_says_why(start, tmp_path):
    install(SGLANG, tmp_path)
    program = """
    from sglang.srt.entrypoints.http_server import launch_server
    launch_server(lambda ask: ask((["HEALTH_CHECK_1"], 1, 1)))
    """
    assert "It needs requests" in record(start, program, status=2)
    assert not (tmp_path / "run").exists()


def test_vllm_counts_the_schedulers_batches_and_not_its_warm_up(start, tmp_path, names):
    install(VLLM, tmp_path)
    program = """
    from dataclasses import make_dataclass
    from types import SimpleNamespace as bag
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    def config(**values):
        return make_dataclass("Config", [(name, type(value)) for name, value in values.items()])(**values)

    def batch(prompt, decodes):
        context = int(prompt > 0), prompt
        return bag(context=context, generation=decodes, total_num_scheduled_tokens=prompt + decodes)

    wrapper = WorkerWrapperBase()
    wrapper.init_worker(config(model_config=config(model="model"), scheduler_config=config(max_num_seqs=7)))
    for _ in range(10):
        wrapper.worker.execute_model(batch(99, 0))
        wrapper.execute_model(batch(0, 0))
    for each in [(10, 0), (0, 1), (20, 1), (0, 2), (30, 2), (0, 3), (0, 3)]:
        wrapper.execute_model(batch(*each))
    """
    record(start, program, "--steps", "3")
    assert steps_of(tmp_path / "run") == [("mixed", 21, 2), ("decode", 2, 2), ("mixed", 32, 3)]
    assert names(tmp_path / "run", "execute_")[0] == "execute_21_context_1(sq20)_generation_1(sq1)"
    assert json.loads((tmp_path / "run" / "run.json").read_text())["settings"]["max_num_seqs"] == 7
    assert json.loads((tmp_path / "run" / "config.json").read_text())["num_experts"] == 8


@pytest.mark.parametrize(
    ("names", "mode", "peers", "started", "traffic"),
    [
        (["HEALTH_CHECK_1", "a"], "EXTEND", None, False, True),
        (["HEALTH_CHECK_1"], "EXTEND", None, True, False),
        (["a"], "PREBUILT", None, True, False),
        ([], "IDLE", [0, 1], False, False),
        ([], "IDLE", [0, 64], False, True),
        ([], "IDLE", [0, 1], True, True),
    ],
)
def test_which_of_sglangs_batches_are_traffic(names, mode, peers, started, traffic):
    requests = [SimpleNamespace(rid=name) for name in names]
    batch = SimpleNamespace(reqs=requests, forward_mode=SimpleNamespace(name=mode), global_num_tokens=peers)
    assert engine_hooks._is_traffic(batch, started) == traffic


def python_with_only_torch(folder):
    venv.create(folder, symlinks=True)
    packages, wanted = next(folder.glob("lib/*/site-packages")), ["torch"]
    while wanted:
        found = metadata.distribution(wanted.pop())
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(found.locate_file(top))
        needs = map(Requirement, found.requires or ())
        wanted += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return str(folder / "bin" / "python")


def test_a_python_with_only_torch_is_recorded_with_its_side_tables(start, tmp_path, listing):
    program = """
    import importlib.util
    for name in ("gpuscope", "numpy", "pyarrow", "platformdirs", "psutil", "pynvml"):
        assert importlib.util.find_spec(name) is None, name
    import torch
    import gpuscope

    model = torch.nn.Linear(8, 8)
    for _ in range(6):
        model(torch.ones(4, 8))
        gpuscope.record_routing(torch.tensor([0, 0, 2]), layer=0, experts=3, order=[2, 0, 1])
    """
    errors = record(start, program, "--steps", "3", python=python_with_only_torch(tmp_path / "bare"))
    assert "nvidia-ml-py" not in errors
    assert listing(tmp_path / "run") == ["rank0.pt.trace.json.gz", "rank0.routing.parquet", "run.json"]
    assert len(steps_of(tmp_path / "run")) == 3
    rows = pq.read_table(tmp_path / "run" / "rank0.routing.parquet")["tokens"].to_pylist()
    assert {tuple(row) for row in rows} == {(0, 1, 2)}


def test_the_models_path_stays_out_of_a_run_whose_tables_cannot_be_written(tmp_path, monkeypatch):
    def save(folder):
        (folder / "rank0.pt.trace.json.gz").touch()
        (folder / ".model.json").write_text('["vllm", {"name": "", "path": "/hush", "longest": 1}, {}]')
        return {"stepped": True, "full": True, "has_work": True, "rank": 0}

    monkeypatch.setattr(inbox, "finish_tables", lambda folder: (folder / "absent").read_text())
    box = inbox.Inbox(Share(tmp_path / "run").staging, host=True)
    box.put(save)
    box.put(save)
    box.leave()
    files = [file for file in (tmp_path / "run").rglob("*") if file.is_file()]
    assert [file.name for file in files] == ["rank0.pt.trace.json.gz"] * 2
