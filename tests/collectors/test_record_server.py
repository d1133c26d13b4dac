"""`gpuscope record --server` starts the profiler, always stops it, and waits for the files."""

import errno
import os
import signal
import socket
import sys
from pathlib import Path

import pytest
from stand_in_servers import SMALL, Sglang, Vllm

import gpuscope
from gpuscope.collectors.engines import trace_files
from gpuscope.collectors.engines.endpoints import Server

SAMPLE = Path(__file__).parents[2] / "traces" / "synthetic-moe-decode"


def saved(tmp_path):
    return {file.name: file.read_bytes() for file in (tmp_path / "run").glob("*.gz")}


def test_sglang_stops_by_itself_and_the_run_can_be_analysed(serve, drive, tmp_path):
    engine = serve(Sglang, traces=[file.read_bytes() for file in sorted(SAMPLE.glob("rank*.gz"))])
    assert drive(engine, "--steps", 5, "--seconds", 600)[0] == 0
    assert (engine.body["num_steps"], engine.body["with_stack"], engine.profiling) == (5, False, False)
    recording = gpuscope.load(tmp_path / "run")
    assert (recording.ranks, recording.environment["sglang"], recording.environment["tp_size"]) == (
        [0, 1],
        "0.5.23",
        "2",
    )
    assert (engine.body["detailed_annotations"], engine.errors) == (True, [])
    assert "hush" not in (tmp_path / "run" / "run.json").read_text()


def test_an_idle_sglang_is_stopped_and_its_own_folder_is_used(serve, drive, tmp_path):
    engine = serve(Sglang, busy=False)
    assert drive(engine, "--server-dir", engine.folder)[0] == 0
    assert ("output_dir" in engine.body, engine.profiling) == (False, False)
    assert list(saved(tmp_path).values()) == [SMALL, SMALL]


def test_only_vllms_new_traces_are_copied_once_they_are_whole(serve, drive, tmp_path, monkeypatch, listing):
    engine = serve(Vllm, key="secret")
    engine.url += "/v1/"
    (engine.folder / "earlier.pt.trace.json.gz").write_bytes(SMALL)
    assert "GPUSCOPE_API_KEY" in drive(engine)[1]
    monkeypatch.setenv("GPUSCOPE_API_KEY", "secret")
    assert drive(engine, "--server-dir", engine.folder)[0] == 0
    assert engine.body == {
        "max_iterations": 20,
        "profiler_kwargs": {"with_stack": False, "record_shapes": True},
    }
    assert saved(tmp_path) == {engine.name(0): SMALL, engine.name(1): SMALL}
    assert len(listing(engine.folder)) == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_window_and_keeps_the_traces(number, serve, drive, tmp_path):
    engine = serve(Vllm, on_start=lambda: os.kill(os.getpid(), number), traces=[SMALL])
    assert drive(engine, "--server-dir", engine.folder, "--seconds", 600)[0] == 0
    assert (engine.profiling, len(saved(tmp_path))) == (False, 1)


def test_a_start_with_no_answer_is_still_stopped(serve, drive):
    engine = serve(Vllm, faults={"/start_profile": None})
    status, errors = drive(engine, "--server-dir", engine.folder)
    assert (status, "gave no answer" in errors, engine.profiling) == (2, True, False)


def test_a_stop_with_no_answer_says_how_to_stop_it_and_keeps_the_traces(serve, drive, tmp_path):
    engine = serve(Sglang, busy=False, faults={"/stop_profile": None})
    status, errors = drive(engine)
    assert (status, f"curl -X POST {engine.url}/stop_profile" in errors) == (2, True)
    assert len(saved(tmp_path)) == 2


@pytest.mark.parametrize("kind", [Vllm, Sglang])
def test_somebody_elses_profile_is_left_running(kind, serve, drive):
    engine = serve(kind, profiling=True)
    status, errors = drive(engine, "--server-dir", engine.folder)
    assert (status, "already in progress" in errors, engine.posts) == (2, True, ["/start_profile"])


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"enabled": False}, "--profiler-config"),
        ({"faults": {"/version": 200}}, "neither as vLLM"),
        ({"faults": {"/stop_profile": 500}}, "may still be running"),
        ({}, "torch_profiler_dir as --server-dir"),
    ],
)
def test_a_server_that_gives_no_trace_is_explained(options, advice, serve, drive, tmp_path, monkeypatch):
    monkeypatch.setattr(trace_files, "_STALLED_S", 0.1)
    status, errors = drive(serve(Vllm, **options), "--server-dir", tmp_path)
    assert (status, advice in errors, (tmp_path / "run").exists()) == (2, True, False), errors


def test_a_cut_off_or_missing_rank_is_reported_and_the_rest_kept(serve, drive, tmp_path, monkeypatch):
    monkeypatch.setattr(trace_files, "_STALLED_S", 1)
    status, errors = drive(serve(Sglang, traces=[SMALL[:30]]))
    assert (status, "cut short" in errors, "only 1 of 2 traces" in errors) == (0, True, True)
    assert list(saved(tmp_path).values()) == [SMALL[:30]]


def test_a_closed_port_is_explained(record, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        status, errors = record("-o", tmp_path / "run", "--server", f"127.0.0.1:{unused.getsockname()[1]}")
    assert (status, "the server is up" in errors) == (2, True)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("ftp://127.0.0.1", "not an HTTP address"),
        ("http://127.0.0.1:port", "not an HTTP address"),
        ("", "not an HTTP address"),
        ("http://me:hush@127.0.0.1", "holds a password"),
        ("http://elsewhere.invalid", "--server-dir"),
    ],
)
def test_an_unusable_address_is_refused_without_a_request(url, cause, record, tmp_path, monkeypatch):
    monkeypatch.setattr("http.client.HTTPConnection.connect", lambda self: pytest.fail("it connected"))
    status, errors = record("-o", tmp_path / "run", "--server", url)
    assert (status, cause in errors, "hush" in errors) == (2, True, False)


def test_a_vllm_whose_key_guards_only_its_models_is_recorded_without_one(serve, drive, tmp_path):
    engine = serve(Vllm, faults={"/v1/models": 401})
    status, errors = drive(engine, "--server-dir", engine.folder)
    assert (status, "config.json is not saved" in errors, len(saved(tmp_path))) == (0, True, 2)


class Replicas(Sglang):
    """The first is busy, and stops by itself. The second is idle, and records until it is told."""

    def answer(self, path, body):
        if path == "/stop_profile":
            self.profiling = False
            (self.folder / self.name(1)).write_bytes(SMALL)
            return 500, "Internal Server Error"
        if path == "/start_profile" and "num_steps" in body:
            (self.folder / self.name(0)).write_bytes(SMALL)
        return super().answer(path, body)


def test_an_idle_replica_is_stopped_after_a_busy_one_has_stopped_itself(serve, drive, tmp_path, monkeypatch):
    monkeypatch.setattr(trace_files, "_STALLED_S", 0.1)
    engine = serve(Replicas, busy=False, info={"tp_size": 1, "dp_size": 2})
    status, errors = drive(engine, "--server-dir", engine.folder)
    assert (status, engine.profiling, len(saved(tmp_path))) == (0, False, 2), errors


def test_a_folder_that_would_end_another_users_sglang_is_refused(serve, drive, tmp_path, monkeypatch):
    engine = serve(Sglang)
    if sys.platform == "linux":
        assert Server(engine.url).local_user() == os.geteuid()
    monkeypatch.setattr(Server, "local_user", lambda self: os.geteuid() + 1)
    tmp_path.chmod(0o700)
    status, errors = drive(engine)
    assert (status, "cannot write there" in errors, engine.posts) == (2, True, [])
    assert drive(engine, "--server-dir", engine.folder)[0] == 0


@pytest.mark.parametrize(("traces", "loss"), [([], "could not write"), ([SMALL[:30]], "The rest is saved")])
def test_a_full_disk_is_the_last_word(traces, loss, serve, drive, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(trace_files, "_STALLED_S", 0.3)
    monkeypatch.setattr("tempfile.TemporaryFile", full)
    status, errors = drive(serve(Sglang, traces=traces))
    last = errors.splitlines()[-1]
    assert (status, "the disk is full" in last, loss in last) == (2, True, True), errors
