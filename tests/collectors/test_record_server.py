"""`gpuscope record --server`, against loopback servers that behave as vLLM 0.33 and SGLang 0.5.23 do."""

import gzip
import json
import os
import signal
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import gpuscope
from gpuscope.collectors.engines import trace_files

SAMPLE = Path(__file__).parents[2] / "traces" / "synthetic-moe-decode"
SMALL = gzip.compress(b'{"traceEvents": [], "traceName": "x"}')


class Engine(ThreadingHTTPServer):
    """`faults` replaces a path's reply: a status, or None to hang up after acting."""

    def __init__(self, folder, **options):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.folder = f"http://127.0.0.1:{self.server_port}", folder
        self.profiling, self.posts, self.body, self.writers = False, [], None, []
        self.traces, self.faults, self.key, self.on_start = [SMALL, SMALL], {}, None, lambda: None
        self.model, self.info, self.requests, self.errors, self.most_tokens = "/m", {}, [], [], 10**6
        vars(self).update(options)

    def models(self, owner):
        return 200, {
            "data": [{"id": "moe", "root": str(self.model), "owned_by": owner, "max_model_len": 4096}]
        }

    def generate(self, body, prompt, tokens, key):
        self.requests.append(body)
        time.sleep(0.01)
        return 200, {key: {"prompt_tokens": len(prompt), "completion_tokens": min(tokens, self.most_tokens)}}

    def write(self):
        """Slowly and under the final names, one rank after another."""

        def write():
            for rank, data in enumerate(self.traces):
                with Path(self.folder, self.name(rank)).open("wb", buffering=0) as file:
                    for part in (data[:20], data[20:]):
                        file.write(part)
                        time.sleep(0.05)

        self.profiling = False
        self.writers.append(threading.Thread(target=write))
        self.writers[-1].start()


class Vllm(Engine):
    enabled, fields = True, ("max_iterations", "profiler_kwargs")

    def name(self, rank):
        return f"dp0_pp0_tp{rank}_dcp0_ep0_rank{rank}.1700000000.pt.trace.json.gz"

    def answer(self, path, body):
        if path == "/v1/models":
            return self.models("vllm")
        if path == "/version":
            return 200, {"version": "0.33.0"}
        if path == "/metrics":
            return 200, ""
        if path == "/openapi.json":
            routes = ["/version", *["/start_profile"] * self.enabled, *["/server_info"] * bool(self.info)]
            schemas = {"StartProfileRequest": {"properties": dict.fromkeys(self.fields)}}
            return 200, {"paths": dict.fromkeys(routes), "components": {"schemas": schemas}}
        if path == "/server_info?config_format=json" and self.info:
            return 200, self.info
        if path == "/v1/completions":
            return self.generate(body, body["prompt"], body["max_tokens"], "usage")
        if not (self.enabled and path.endswith("_profile")):
            return 404, {"detail": "Not Found"}
        if path == "/start_profile":
            if self.profiling:
                return 409, {"error": "a profile is already active"}
            self.profiling, self.body = True, body
            self.on_start()
        elif self.profiling:
            self.write()
        return 200, ""


class Sglang(Engine):
    busy = True

    def name(self, rank):
        return f"1700000000.5-TP-{rank}.trace.json.gz"

    def answer(self, path, body):
        if path == "/v1/models":
            return self.models("sglang")
        if path == "/server_info":
            info = {"tp_size": 2, "dp_size": 1, "version": "0.5.23", "api_key": "hush"}
            return 200, info | {"model_path": str(self.model)} | self.info
        if path in ("/metrics", "/v1/loads"):
            return 200, ""
        if path == "/generate":
            return self.generate(
                body, body["input_ids"], body["sampling_params"]["max_new_tokens"], "meta_info"
            )
        if not path.endswith("_profile"):
            return 404, ""
        if path == "/start_profile" and "start_step" in body:
            return (500, "Internal Server Error") if self.profiling else (200, "")
        if path == "/stop_profile" and not self.profiling:
            return 500, "Internal Server Error"
        if path == "/start_profile":
            self.profiling, self.body, self.folder = True, body, body.get("output_dir", self.folder)
        if path == "/stop_profile" or (self.busy and body.get("num_steps")):
            self.write()
        return 200, ""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        engine = self.server
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        engine.posts += [self.path] * (self.command == "POST")
        if engine.key and self.headers["Authorization"] != f"Bearer {engine.key}":
            status, reply = 401, ""
        elif engine.faults.get(self.path):
            status, reply = engine.faults[self.path], "<html>"
        else:
            status, reply = engine.answer(self.path, body)
            if self.path in engine.faults:
                return
        engine.errors += [self.path] * (status != 200)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_POST = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def serve(tmp_path, monkeypatch):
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
