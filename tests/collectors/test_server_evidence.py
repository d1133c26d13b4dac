"""What `record --server` saves beside the traces: its load, the settings, the config and the routing."""

import gzip
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from stand_in_servers import Sglang, Vllm

import gpuscope
from gpuscope.collectors.engines.expert_dump import read_counts
from gpuscope.collectors.engines.expert_steps import first_pass
from gpuscope.readers.inputs.run_file import read_runs

CONFIG = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 4,
    "moe_intermediate_size": 128,
    "num_experts_per_tok": 2,
    "vocab_size": 400,
    "torch_dtype": "float32",
}
START, STOP, DUMP = (f"/{verb}_expert_distribution_record" for verb in ("start", "stop", "dump"))


def trace(*marks, op="aten::mm", rank=0):
    events = []
    for step, mark in enumerate(marks):
        span = {"ph": "X", "pid": 1, "tid": 1, "ts": 1000 * (step + 1)}
        events += [span | {"cat": "user_annotation", "name": mark, "dur": 900}]
        events += [span | {"cat": "cpu_op", "name": op, "ts": span["ts"] + 10, "dur": 800}] * bool(op)
    head = {"schemaVersion": 1, "distributedInfo": {"rank": rank, "world_size": 2}}
    return gzip.compress(json.dumps(head | {"traceEvents": events, "traceName": "x"}).encode())


def settings(tmp_path):
    return json.loads((tmp_path / "run" / "run.json").read_text())["settings"]


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    private = {"_name_or_path": "hush", "vision_config": {"tower": "/data/hush"}, "hf_token": "hush"}
    (folder / "config.json").write_text(json.dumps(CONFIG | private))
    return folder


@pytest.mark.parametrize("kind", [Sglang, Vllm])
def test_the_load_has_exact_lengths_and_shares_no_prefix(kind, serve, drive, model, tmp_path):
    engine = serve(kind, model=model)
    lengths = ("--input-tokens", 30, "--output-tokens", 7)
    assert drive(engine, "--server-dir", engine.folder, "--load", 3, *lengths)[0] == 0
    prompts = np.array([body.get("input_ids") or body["prompt"] for body in engine.requests])
    assert (prompts.shape[1], prompts.min() >= 40, prompts.max() < 300) == (30, True, True)
    salts = {body.get("extra_key") or body["cache_salt"] for body in engine.requests}
    assert len(salts) == len(prompts) >= 3
    assert all(body.get("sampling_params", body)["ignore_eos"] for body in engine.requests)
    assert [settings(tmp_path)[name] for name in ("load", "input_tokens", "output_tokens")] == [3, 30, 7]
    assert engine.errors == []


@pytest.mark.parametrize(
    ("kind", "options", "flags", "cause"),
    [
        (Vllm, {}, [], "torch_profiler_dir as --server-dir"),
        (Sglang, {}, ["--load", 2, "--input-tokens", 4090], "the server takes 4,096"),
        (Sglang, {}, ["--load", 0], "out of range"),
        (Sglang, {}, ["--load", 513], "out of range"),
        (Sglang, {}, ["--input-tokens", 5], "only for --load"),
        (Sglang, {}, ["--metrics-only", "--steps", 5], "for the profiler"),
        (Sglang, {}, ["--config", "absent.json"], "absent.json"),
        (Sglang, {"info": {"disaggregation_mode": "decode"}}, ["--load", 1], "its router"),
        (Sglang, {"info": {"internal_states": [{"env_vars": {"SGLANG_PROFILE_V2": "1"}}]}}, [], "V2"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(
    kind, options, flags, cause, serve, drive, tmp_path
):
    engine = serve(kind, **options)
    status, errors = drive(engine, *flags)
    assert (status, cause in errors, engine.posts, engine.errors) == (2, True, [], []), errors
    assert not (tmp_path / "run").exists()


def test_a_server_that_shortens_the_load_is_not_profiled(serve, drive):
    engine = serve(Sglang, most_tokens=3)
    status, errors = drive(engine, "--load", 4)
    assert (status, "keep to the lengths" in errors, engine.posts) == (2, True, ["/generate"])


def test_what_the_engine_ignored_is_not_stored(serve, drive, tmp_path):
    engine = serve(Vllm, fields=(), traces=[trace("execute_context_0(0)_generation_4(4)")])
    status, errors = drive(engine, "--server-dir", engine.folder, "--steps", 5)
    assert (status, "without shapes" in errors, engine.body) == (0, True, {})
    assert ("ignores --steps" in errors, "ignores --stacks" in errors) == (True, False)
    assert settings(tmp_path) == {"seconds": 0.05, "stacks": False}
    assert "plain_marks" in codes(tmp_path)


def test_vllms_front_end_is_neither_awaited_nor_kept(serve, drive, tmp_path):
    engine = serve(Vllm)
    engine.on_start = lambda: (engine.folder / "host_1.async_llm.1.pt.trace.json.gz").write_bytes(trace())
    status, errors = drive(engine, "--server-dir", engine.folder)
    assert (status, "Saved 2 traces" in errors, list(tmp_path.glob("run/*async*"))) == (0, True, [])


def test_the_config_is_saved_as_served_and_without_paths(serve, drive, model, tmp_path):
    info = {
        "dtype": "bfloat16",
        "json_model_override_args": '{"num_hidden_layers": 1}',
        "quantization": "fp8",
    }
    engine = serve(
        Sglang, model=model, info=info, traces=[trace("step[DECODE bs=4]", rank=r) for r in (0, 1)]
    )
    assert drive(engine)[0] == 0
    run = tmp_path / "run"
    text = "".join(file.read_text() for file in run.glob("*.json"))
    assert ("hush" in text, str(tmp_path) in text, "127.0" in text) == (False, False, False)
    found = read_runs([run]).deployment
    assert (len(found.served.shape.layers), found.weights.value.name) == (1, "fp8")
    assert found.activations.value.name == "bf16"
    saved, given = (gpuscope.analyze(gpuscope.load(run, config=each)).to_dict() for each in (None, model))
    assert [each["deployment"]["sources"]["model"] for each in (saved, given)] == ["config", "option"]
    (run / "config.json").write_text("{")
    assert "unreadable_run_file" in codes(tmp_path)


def test_a_hub_models_config_is_found_in_the_cache(serve, drive, tmp_path, monkeypatch):
    cached = tmp_path / "hub" / "models--lab--moe"
    for name, text in (("refs/main", "abc"), ("snapshots/abc/config.json", json.dumps(CONFIG))):
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text(text)
    monkeypatch.setenv("HF_HUB_CACHE", str(cached.parent))
    assert drive(serve(Sglang, model="lab/moe"))[0] == 0
    assert json.loads((tmp_path / "run" / "config.json").read_text()) == CONFIG


def test_vllms_settings_give_its_layout(serve, drive, tmp_path):
    sizes = {"tensor_parallel_size": 1, "data_parallel_size": 2, "pipeline_parallel_size": 1}
    config = {
        "parallel_config": sizes | {"enable_expert_parallel": True, "master_addr": "10.0.0.1"},
        "cache_config": {"cache_dtype": "fp8_e4m3"},
        "model_config": {"hf_token": "hush", "quantization": "/hush", "enforce_eager": True},
    }
    engine = serve(Vllm, info={"vllm_config": config})
    assert drive(engine, "--server-dir", engine.folder)[0] == 0
    found = read_runs([tmp_path / "run"]).deployment
    assert (str(found.parallel.value), found.cache.value.name) == ("dp2ep2", "fp8")
    assert set(found.engine.value.settings) == {
        *sizes,
        "enable_expert_parallel",
        "cache_dtype",
        "enforce_eager",
    }


def test_a_key_that_a_reply_repeats_is_not_printed(serve, drive, monkeypatch):
    monkeypatch.setenv("GPUSCOPE_API_KEY", "html")
    status, errors = drive(serve(Sglang, key="html", faults={"/start_profile": 502}))
    assert (status, "<[key]>" in errors, "html" in errors) == (2, True, False)


def codes(tmp_path):
    return [finding["code"] for finding in gpuscope.analyze(tmp_path / "run").to_dict()["health"]]


@pytest.mark.parametrize(
    ("recorded", "idle"),
    [
        (trace(), True),
        (trace(*["execute_context_0(0)_generation_0(0)"] * 3, op=""), True),
        (trace(*["scheduler.recv_requests"] * 9, op="aten::empty"), True),
        (trace(*["execute_context_0(0)_generation_4(4)"] * 3, op=""), False),
    ],
    ids=["empty", "empty batches", "polling", "lost kernels"],
)
def test_an_idle_server_gives_no_requests(recorded, idle, serve, drive, tmp_path):
    engine = serve(Vllm, traces=[recorded])
    assert drive(engine, "--server-dir", engine.folder)[0] == 0
    found = codes(tmp_path)
    assert ("no_requests" in found, "no_device_work" in found) == (idle, not idle)


class Counting(Sglang):
    """Its two ranks each route every token, and the dump is their sum."""

    earlier = ()

    def answer(self, path, body):
        if path == "/metrics":
            calls = [*self.earlier, *self.posts, "/model_info"]
            line = 'sglang:http_responses_total{{endpoint="{}",method="POST",status_code="200"}} {}\n'
            return 200, "".join(line.format(call, calls.count(call)) for call in set(calls)).encode()
        if path == DUMP:
            import torch

            counts = torch.zeros(100, 2, 4, dtype=torch.int32)
            # The first layer is dense. A pass of 3 tokens ran before the profiler, and one of 5 after it.
            passes = [[3, 3, 0, 0], [9, 5, 4, 0], [0, 2, 1, 1], [2, 0, 2, 0], [5, 5, 0, 0]]
            counts[:5, 1] = 2 * torch.tensor(passes)
            for rank in (0, 1):
                torch.save({"logical_count": counts}, self.dumps / f"expert_distribution_recorder_{rank}.pt")
        return (200, "") if path.endswith("_record") else super().answer(path, body)


@pytest.fixture
def counting(serve, model, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR", str(tmp_path))
    marks = ("step[EXTEND bs=1 toks=9]", "step[DECODE bs=2]", "step[DECODE bs=2]")
    info = {"expert_distribution_recorder_mode": "stat", "enable_metrics": True, "ep_size": 2}
    options = {"model": model, "dumps": tmp_path, "traces": [trace(*marks, rank=rank) for rank in (0, 1)]}
    return lambda earlier=(), **more: serve(Counting, info=info | more, earlier=earlier, **options)


def test_expert_counts_go_to_their_steps_once(counting, drive, tmp_path):
    engine = counting([START, STOP, DUMP])
    assert drive(engine)[0] == 0
    table = pq.read_table(tmp_path / "run" / "rank0.routing.parquet")
    assert table["tokens"].to_pylist() == [[9, 5, 4, 0], [0, 2, 1, 1], [2, 0, 2, 0]]
    assert (table["layer"].to_pylist(), np.diff(table["time_ns"]).tolist()) == ([1, 1, 1], [10**6, 10**6])
    assert json.loads(table.schema.metadata[b"gpuscope"])["placement"] == {"1": [0, 0, 1, 1]}


@pytest.mark.parametrize(
    "options",
    [
        {"earlier": [START]},
        {"earlier": [START, STOP]},
        {"enable_eplb": True},
        {"expert_balancedness_report_mode": "prometheus"},
        {"enable_metrics": False},
        {"enable_dp_attention_local_control_broadcast": True},
        {"expert_distribution_recorder_mode": "per_token"},
    ],
)
def test_a_recorder_that_may_be_in_use_is_left_alone(options, counting, drive):
    engine = counting(**options)
    status, errors = drive(engine)
    assert (status, "routing is not recorded" in errors, set(engine.posts)) == (0, True, {"/start_profile"})


def test_counts_are_not_forced_on_steps_of_other_sizes():
    assert first_pass(np.array([8.0, 4, 4, 3, 3, 3]), np.array([3, 3]), np.array([6, 6])) == 3
    assert first_pass(np.array([8.0, 4, 4, 4]), np.array([3, 3]), np.array([6, 6])) == 1
    with pytest.raises(ValueError, match="do not match"):
        first_pass(np.array([2.0, 64, 2]), np.array([3, 3]), np.array([6, 6]))


def test_a_dump_is_not_run(tmp_path):
    with zipfile.ZipFile(tmp_path / "dump.pt", "w") as archive:
        archive.writestr("dump/data.pkl", pickle.dumps({"logical_count": Path("x")}))
    with pytest.raises(ValueError, match="more than counts"):
        read_counts(tmp_path / "dump.pt")
