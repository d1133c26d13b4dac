"""A recorded program ends as it would have, beside captures, forks, native handlers and its own profilers."""

import signal
import sys
from pathlib import Path

import pytest

import gpuscope

RECORD = [sys.executable, "-m", "gpuscope", "record", "-o", "run", "--no-nvml"]
PROGRAM = [sys.executable, "program.py"]
# With stacks, recording begins at the first step, and so after the stand-in is in place.
CAPTURING = """
    import os, signal, threading, time, torch, fake_cuda
    from gpuscope.collectors import marks
    from gpuscope.collectors.recording import captures
    from gpuscope.collectors.recording import session
    gpu, model = fake_cuda.install(), torch.nn.Linear(2, 2)
    gpu.during = lambda call: gpu.captures and print(call, flush=True)
    captures.watch()
    session._OVERRUN_S, session._LONGEST_CAPTURE_S = 0.05, 600
    for _ in range(3):
        model(torch.ones(2))
"""


def beside_captures(start, program):
    command = [*RECORD, "--stacks", "--warmup", "0", "--seconds", "600", "--", *PROGRAM]
    process = start(command, CAPTURING + program, {"PYTHONPATH": str(Path(__file__).parents[1])})
    return process, *process.communicate(timeout=60)


def test_record_saves_between_captures_when_time_runs_out_in_one(start, tmp_path):
    program = """
    session = marks.session
    with torch.cuda.graph():
        session._deadline = 0
        while not session._full:
            model(torch.ones(2))
            time.sleep(0.01)
        time.sleep(0.1)
    while not session.closed:
        with torch.cuda.graph():
            pass
        time.sleep(0.01)
    print(gpu.spoiled, gpu.contexts)
    """
    process, output, errors = beside_captures(start, program)
    assert (process.returncode, output) == (0, "[] {1}\n"), errors
    assert len(gpuscope.load(tmp_path / "run").steps) == 3


@pytest.mark.parametrize(
    "begin", ["begin()", "(other := threading.Thread(target=begin)).start(); other.join()"]
)
def test_sigterm_during_a_capture_saves_and_ends_the_program(begin, start, tmp_path):
    program = f"""
    begin = torch.cuda.CUDAGraph().capture_begin
    {begin}
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(600)
    """
    process, output, errors = beside_captures(start, program)
    assert (process.returncode, output) == (-signal.SIGTERM, "stop\n"), errors
    assert len(gpuscope.load(tmp_path / "run").steps) == 3


def test_record_leaves_a_profiler_in_its_warm_up_alone(start):
    program = """
        import torch
        model = torch.nn.Linear(2, 2)
        with torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=2, active=3)) as theirs:
            for _ in range(5):
                model(torch.ones(2))
                theirs.step()
        raise SystemExit(3)
    """
    process = start([*RECORD, "--stacks", "--", *PROGRAM], program)
    _, errors = process.communicate(timeout=60)
    assert (process.returncode, "another profiler is running" in errors) == (3, True), errors


def test_forked_children_profile_and_exit_and_so_does_an_open_block(start, tmp_path, names, listing):
    program = """
        import contextlib, ctypes, os, sys, torch, gpuscope
        gpuscope.profile("parent", stacks=True, nvml=False).__enter__()
        torch.ones(1)
        for block in (contextlib.nullcontext(), torch.profiler.profile(), gpuscope.profile("child")):
            if not os.fork():
                with block:
                    torch.eye(1)
                ctypes.CDLL(None).printf(b"flushed ")
                sys.exit(5)
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    """
    process = start(PROGRAM, program)
    output, errors = process.communicate(timeout=60)
    assert (process.returncode, output.split()) == (0, ["flushed", "5"] * 3), errors
    assert names(tmp_path / "child", "aten::eye") and not names(tmp_path / "parent", "aten::eye")
    assert listing(tmp_path / "parent") == ["rank0.pt.trace.json.gz", "run.json"]


def test_native_handlers_and_the_status_survive_a_python_with_only_torch_and_a_dead_pipe(start, tmp_path):
    program = """
        import faulthandler, signal, sys, warnings
        sys.modules.update(dict.fromkeys(["platformdirs", "psutil", "pyarrow", "pandas", "numba"]))
        faulthandler.register(signal.SIGTERM, sys.stdout)
        import torch
        faulthandler.register(signal.SIGHUP, sys.stdout)
        warnings.simplefilter("error")
        model = torch.nn.Linear(2, 2)
        for _ in range(6):
            model(torch.ones(2))
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGHUP)
        sys.exit(3)
    """
    process = start([*RECORD, "--steps", "2", "--", *PROGRAM], program, whole_torch=True)
    process.stderr.close()
    assert (process.stdout.read().count("most recent call first") >= 2, process.wait()) == (True, 3)
    assert len(gpuscope.load(tmp_path / "run").steps) == 2
