"""Loopback servers that answer as vLLM 0.33 and SGLang 0.5.23 do."""

import gzip
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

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
        self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

    do_POST = do_GET

    def log_message(self, *args):
        pass
