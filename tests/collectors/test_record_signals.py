"""`gpuscope record -- COMMAND` when it is signalled or killed."""

import json
import os
import pty
import shutil
import signal
import sys
from signal import SIGHUP, SIGINT, SIGTERM

import pytest

import gpuscope
from gpuscope.collectors.recording.signals import deferred
from gpuscope.errors import InputError

RECORD = [sys.executable, "-m", "gpuscope", "record", "-o", "run"]
PROGRAM = [sys.executable, "program.py"]
WHOLE = ["rank0.pt.trace.json.gz", "run.json"]
# Prints each signal. `record` takes its handlers just after the start, and then collects from the inbox.
LISTENER = """
    import json, os, pathlib, signal, sys, time
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1]
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    if "apart" in sys.argv:
        os.setpgid(0, 0)
    saved = pathlib.Path(json.loads(os.environ["GPUSCOPE_RECORD"])["inbox"], "saved")
    saved.mkdir()
    (saved / "note").write_text(json.dumps({"rank": 0, "stepped": 1, "full": 1, "has_work": 1}))
    note = (saved / "note").rename(saved / ".saved.json")
    while note.exists():
        time.sleep(0.01)
    print(input() if os.isatty(0) else "ready", flush=True)
    while (number := signal.sigwait(numbers)) != signal.SIGUSR1:
        print(int(number), flush=True)
"""
# Stops twice for a line of input: among its steps, and while it saves.
MODEL = """
    import os, sys, torch
    from gpuscope.collectors.recording.recorder import Recorder

    def pause(word):
        print(word, flush=True)
        os.read(0, 1)

    def save(*args, save=Recorder.save):
        pause("saving")
        return save(*args)

    Recorder.save, model = save, torch.nn.Linear(8, 8)
    for _ in range(6):
        model(torch.ones(4, 8))
    pause("working")
"""


def hear(process, send, number):
    send(process.pid, number)
    assert process.stdout.readline() == f"{int(number)}\n"


def hears_no_more(process):
    """Signals are passed on in order, so a copy would come before this one."""
    process.send_signal(signal.SIGUSR1)
    return process.stdout.read() == "" and process.wait() == 0


@pytest.mark.parametrize("where", ["together", "apart"])
def test_each_signal_reaches_the_program_once(where, start):
    process = start([*RECORD, "--", *PROGRAM, where], LISTENER)
    assert process.stdout.readline() == "ready\n"
    for send in (os.kill, os.killpg):
        for number in (SIGINT, SIGTERM, SIGHUP):
            hear(process, send, number)
    assert hears_no_more(process)


def test_the_program_reads_its_terminal_and_gets_one_interrupt_from_it(start):
    keyboard, terminal = pty.openpty()
    # A session's leader takes the first terminal that it opens.
    shell = ["sh", "-c", f'exec "$@" <{os.ttyname(terminal)}', "sh"]
    process = start([*shell, *RECORD, "--", *PROGRAM], LISTENER)
    os.write(keyboard, b"typed\n")
    assert process.stdout.readline() == "typed\n"
    hear(process, lambda *_: os.write(keyboard, b"\x03"), SIGINT)
    assert hears_no_more(process)
    os.close(keyboard)
    os.close(terminal)


def test_held_signals_reach_their_handler_after_the_block():
    events = []
    before = signal.signal(SIGHUP, lambda number, frame: events.append(number))
    with deferred():
        signal.raise_signal(SIGHUP)
        events.append("saved")
    signal.signal(SIGHUP, before)
    assert events == ["saved", SIGHUP]


@pytest.fixture
def working(start):
    def working(*launcher):
        # A test run in the background or under nohup would pass on ignored signals.
        def heed():
            for number in (SIGINT, SIGHUP):
                signal.signal(number, signal.SIG_DFL)

        command = [*RECORD, "--seconds", "600", "--", *launcher, *PROGRAM]
        process = start(command, MODEL, stdin=-1, preexec_fn=heed)
        assert process.stdout.readline() == "working\n"
        return process

    return working


@pytest.mark.parametrize(
    ("number", "launcher"), [(SIGINT, []), (SIGHUP, []), (SIGTERM, ["sh", "-c", '"$@"; true', "sh"])]
)
def test_a_second_signal_while_saving_loses_nothing(number, launcher, working, tmp_path, listing):
    process = working(*launcher)
    os.killpg(process.pid, number)
    assert process.stdout.readline() == "saving\n"
    os.killpg(process.pid, number)
    _, errors = process.communicate("\n", timeout=240)
    assert (process.returncode, "Saved 1 trace" in errors) == (-number, True), errors
    assert listing(tmp_path / "run") == WHOLE
    assert len(gpuscope.load(tmp_path / "run").steps) == 4


def test_the_program_finishes_the_run_when_record_is_killed(working, tmp_path, listing, record):
    process, run = working(), tmp_path / "run"
    process.kill()
    process.wait()
    with pytest.raises(InputError, match="still going on"):
        gpuscope.load(run)
    assert record("-o", run, "--", "true")[0] == 2
    process.communicate("\n\n", timeout=240)
    assert record("-o", run, "--", "true")[0] == 2
    assert listing(run) == WHOLE
    assert len(gpuscope.load(run).steps) == 4


def test_a_trace_that_nobody_lived_to_move_is_read_where_it_lies(working, tmp_path, record):
    process, run = working(), tmp_path / "run"
    # Stopped, it is alive to the program, but moves nothing.
    process.send_signal(signal.SIGSTOP)
    process.stdin.write("\n\n")
    process.stdin.flush()
    while not (notes := list(run.glob(".recording/*/*/*/.saved.json"))):
        assert process.poll() is None
    os.killpg(process.pid, signal.SIGKILL)
    saved = notes[0].parent
    parent = shutil.copytree(saved, saved.with_name("process-1-parent"))
    (parent / ".saved.json").write_text(json.dumps({"rank": 0, "stepped": False, "has_work": True}))
    (parent / WHOLE[0]).write_bytes(b"not the worker's" * 10_000)
    assert record("-o", run, "--", "true")[0] == 2
    recording = gpuscope.load(run)
    assert (len(recording.steps), recording.environment["python"] in sys.version) == (4, True)
