"""`gpuscope record -- COMMAND`, and the `profile` example, in real processes."""

import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch import nn

import gpuscope
from gpuscope.collectors.marks.model_steps import ModelCalls

RECORD = [sys.executable, "-m", "gpuscope", "record", "-o", "run"]
JOB = """
    import os, torch, torch.distributed as dist
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=int(os.environ["RANK"]), world_size=2)

    class Model(torch.nn.Linear):
        def forward(self, batch):
            dist.all_reduce(super().forward(batch).detach())

    model, batches = Model(8, 8), [torch.ones(4, 8)] * 8
"""


def python(*options):
    return [*RECORD, *options, "--", sys.executable, "program.py"]


def torchrun(folder):
    """Through a file, as torchrun's TCP store would listen on every interface."""
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/meeting"]
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--local-addr=127.0.0.1",
        *meeting,
        "program.py",
    ]


def finish(process, status=0):
    output, errors = process.communicate(timeout=240)
    assert process.returncode == status, errors
    assert "Traceback" not in errors
    return output, errors


def test_the_example_sees_every_rank_under_torchrun(start, tmp_path, listing):
    example = """
    import gpuscope
    with gpuscope.profile("runs/baseline") as run:
        for batch in batches:
            with gpuscope.step("decode", tokens=len(batch)):
                model(batch)
    print(run.analyze())
    print("ranks:", run.analyze().recording.ranks)
    dist.destroy_process_group()
    """
    output, _ = finish(start(torchrun(tmp_path), JOB + example, {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}))
    assert output.count("A decode step takes") == output.count("[0, 1]") == 2
    files = ["rank0.pt.trace.json.gz", "rank1.pt.trace.json.gz", "run.json"]
    assert listing(tmp_path / "runs" / "baseline") == files


def test_forked_ranks_of_an_unmodified_program_are_recorded_over_the_same_steps(start, tmp_path):
    # Both ranks descend from a process that was already being recorded.
    before = """
    import os, torch
    os.environ["RANK"] = str(rank := int(os.fork() == 0))
    """
    after = """
    for batch in batches:
        model(batch)
    dist.barrier()
    rank or os.wait()
    os._exit(7)
    """
    program = before + JOB + after
    _, errors = finish(start(python("--steps", "3"), program), status=7)
    assert "Saved 2 traces" in errors
    analysis = gpuscope.analyze(tmp_path / "run")
    assert analysis.recording.steps["rank"].tolist() == [0, 0, 0, 1, 1, 1]
    assert analysis.to_dict()["collectives"]["matched"] == 3


def test_a_delayed_program_without_steps_is_saved_when_it_is_terminated(start, tmp_path, names, listing):
    program = """
        import time, torch
        from torch.autograd import profiler
        while not profiler._is_profiler_enabled:
            time.sleep(0.01)
        torch.eye(3)
        print("working", flush=True)
        time.sleep(600)
    """
    process = start(python("--delay", "0.1", "--seconds", "600"), program)
    assert process.stdout.readline() == "working\n"
    process.terminate()
    finish(process, -signal.SIGTERM)
    assert names(tmp_path / "run", "aten::eye")
    assert listing(tmp_path / "run") == ["rank0.pt.trace.json.gz", "run.json"]


def test_stacks_name_the_programs_modules_and_functions(start, tmp_path, names):
    program = """
        import contextlib, torch

        class Model(torch.nn.Linear):
            def forward(self, batch):
                with contextlib.suppress(Exception):  # a replay, as far as it gets without a GPU
                    torch.cuda.CUDAGraph.replay(None)
                return super().forward(batch)

        model = Model(8, 8)
        for _ in range(8):
            model(torch.ones(4, 8))
    """
    finish(start(python("--stacks", "--steps", "3"), program))
    assert len(gpuscope.load(tmp_path / "run").steps) == 3
    assert set(names(tmp_path / "run", "nn.Module: ")) == {"nn.Module: Model_0"}
    assert any(name.endswith(": forward") for name in names(tmp_path / "run", "program.py"))


def test_the_program_keeps_its_streams_path_status_and_sitecustomize(start, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("word = 'theirs'")
    program = "import sys, sitecustomize; print(sitecustomize.word, input(), sys.path[1]); sys.exit(3)"
    process = start(python(), program, {"PYTHONPATH": str(tmp_path / "site")}, stdin=subprocess.PIPE)
    process.stdin.write("typed\n")
    assert finish(process, 3)[0] == f"theirs typed {tmp_path / 'site'}\n"
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "nothing to record"),
        (["--", "./absent"], "cannot be run"),
        (["--", "true"], "nothing was recorded"),
        (["--steps", "-1", "--", "true"], "not a count"),
        (["--delay", "nan", "--", "true"], "not a length of time"),
        (["--server-dir", ".", "--", "true"], "only for --server"),
    ],
)
def test_a_command_that_cannot_be_recorded_leaves_no_folder(arguments, cause, tmp_path, record):
    status, errors = record("-o", tmp_path / "run", *arguments)
    assert (status, cause in errors) == (2, True), errors
    assert not list(tmp_path.iterdir())


def test_an_earlier_run_is_refused_before_the_command_starts(tmp_path, record, listing):
    (tmp_path / "run.json").touch()
    status, errors = record("-o", tmp_path, "--", "touch", tmp_path / "ran")
    assert (status, "never overwritten" in errors, listing(tmp_path)) == (2, True, ["run.json"])


def test_the_process_with_steps_is_the_run_and_no_other_is_lost(tmp_path, record):
    program = """
        import json, os, pathlib
        inbox = pathlib.Path(json.loads(os.environ["GPUSCOPE_RECORD"])["inbox"])
        for name, stepped, has_work in [("parent", 0, 1), ("idle", 0, 0), ("worker", 1, 1)]:
            (inbox / name).mkdir()
            (inbox / name / "rank0.pt.trace.json.gz").write_text(name)
            note = {"rank": 0, "stepped": stepped, "has_work": has_work, "full": False}
            (inbox / name / "note").write_text(json.dumps(note))
            (inbox / name / "note").rename(inbox / name / ".saved.json")
    """
    assert record("-o", tmp_path, "--", sys.executable, "-c", textwrap.dedent(program))[0] == 0
    kept = {file.parent.relative_to(tmp_path): file.read_text() for file in tmp_path.rglob("*.gz")}
    assert kept == {Path(): "worker", Path("parent"): "parent"}


@pytest.fixture
def inferred(monkeypatch):
    monkeypatch.setattr(nn.Module, "__call__", nn.Module.__call__)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    steps = []
    ModelCalls(lambda batch, recount: steps.append((*batch, recount))).install()
    return steps


def test_a_step_is_a_call_of_the_largest_outermost_module(inferred):
    small, loss = nn.Linear(2, 2), nn.ReLU()
    model = nn.Sequential(nn.Embedding(9, 2), nn.Linear(2, 2))
    small(loss(torch.ones(2)))
    for length in (5, 1):
        loss(small(model(torch.zeros(3, length, dtype=torch.int64))))
    torch.cuda.CUDAGraph.replay(None)
    unknown = ("unknown", None, None)
    assert inferred == [
        (*unknown, True),
        ("prefill", 15, 3, True),
        ("decode", 3, 3, False),
        (*unknown, False),
    ]


def test_a_compiled_model_stays_one_graph_and_its_calls_are_steps(inferred):
    graphs = []
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    model = torch.compile(
        model, backend=lambda graph, inputs: graphs.append(graph) or graph.forward, fullgraph=True
    )
    for _ in range(3):
        model(torch.ones(2))
    assert (len(graphs), len(inferred)) == (1, 3)


@pytest.mark.gpu
def test_an_unmodified_gpu_program_with_graphs_is_recorded(cuda, tmp_path):
    program = """
        import torch
        model, x, graph = torch.nn.Linear(512, 512).cuda(), torch.ones(8, 512).cuda(), torch.cuda.CUDAGraph()
        with torch.no_grad():
            model(x)
            with torch.cuda.graph(graph):
                model(x)
        for _ in range(30):
            graph.replay()
    """
    command = [*RECORD, "--steps", "5", "--", sys.executable, "-c", textwrap.dedent(program)]
    subprocess.run(command, cwd=tmp_path, check=True)
    recording = gpuscope.load(tmp_path / "run")
    assert (recording.on_cpu, len(recording.steps)) == (False, 5)


def test_a_full_disk_is_the_last_word(start, tmp_path):
    program = """
        import json, os, pathlib
        from gpuscope.collectors.recording.inbox import Inbox

        inbox = Inbox(pathlib.Path(json.loads(os.environ["GPUSCOPE_RECORD"])["inbox"]))
        try:
            inbox.put(lambda folder: pathlib.Path("/dev/full").write_text("a trace"))
        except OSError:
            pass
    """
    process = start(python(), program)
    last = process.communicate(timeout=240)[1].splitlines()[-1]
    assert (process.returncode, (tmp_path / "run").exists()) == (2, False)
    assert last.startswith("gpuscope: run: the disk is full, so nothing was saved.")
