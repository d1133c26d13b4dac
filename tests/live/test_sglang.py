"""The user's whole way with a live SGLang. No time is asserted, as the machine may be busy."""

import json
import re
import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

from benchmarks.engine_check import ROOT
from benchmarks.engine_check.commands import answer, gpuscope, recording
from benchmarks.engine_check.model import CONFIG
from benchmarks.engine_check.server import API_KEY, KV_TOKENS, Sglang, sglang
from benchmarks.processes import GPUSCOPE

LAYERS, TOP_K = CONFIG["num_hidden_layers"], CONFIG["num_experts_per_tok"]
# Prompts that are sent together, and the tokens asked of each.
BURSTS = [([40], 5), ([24, 24, 24], 6), ([40], 5), ([16, 30], 4), ([40], 5)]
PREFILLED = sum(sum(prompts) for prompts, _ in BURSTS)
# A request's first token comes from its prefill.
DECODED = sum(len(prompts) * (output - 1) for prompts, output in BURSTS)
CHUNK = 16


@dataclass(frozen=True)
class Before:
    server: Sglang
    ranks: int
    folder: Path

    @property
    def run(self):
        return self.folder / "before"


def send_bursts(server):
    for prompts, output in BURSTS:
        said = server.generate(prompts, output)
        assert [(each["prompt_tokens"], each["completion_tokens"]) for each in said] == [
            (length, output) for length in prompts
        ]


def steps_of(analysis, rank, phase):
    return [step for step in analysis["steps"] if (step["rank"], step["phase"]) == (rank, phase)]


def tokens_of(analysis, rank, phase):
    return [step["tokens"] for step in steps_of(analysis, rank, phase)]


def batches_logged(log):
    return [int(tokens) for tokens in re.findall(r"Prefill batch.*?#new-token: (\d+)", log)]


@pytest.fixture(scope="module", params=[1, 2], ids=["one-rank", "two-ranks"])
def before(request, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sglang")
    flags = ["--expert-distribution-recorder-mode", "stat", "--export-metrics-to-file"]
    flags += ["--export-metrics-to-file-dir", str(folder / "requests")]
    with sglang(model, folder / "server.log", flags, ranks=request.param) as server:
        with recording(server, folder / "before"):
            send_bursts(server)
        yield Before(server, request.param, folder)


@pytest.fixture(scope="module")
def analysis(before):
    return answer("analyze", before.run)


def test_steps_and_tokens_are_those_sent(before, analysis):
    assert {step["rank"] for step in analysis["steps"]} == set(range(before.ranks))
    assert {(step["phase"], step["layers"]) for step in analysis["steps"]} == {
        ("prefill", LAYERS),
        ("decode", LAYERS),
    }
    for rank in range(before.ranks):
        prefills = tokens_of(analysis, rank, "prefill")
        assert sum(prefills) == PREFILLED
        assert prefills == batches_logged(before.server.log.read_text())[-len(prefills) :]
        assert sum(step["requests"] for step in steps_of(analysis, rank, "prefill")) == 8
        assert sum(tokens_of(analysis, rank, "decode")) == DECODED


def test_the_run_needs_no_options(before, analysis):
    deployment = analysis["deployment"]
    assert (deployment["engine"], deployment["parallel"]) == ("sglang", f"tp{before.ranks}")
    # Two embeddings, and each layer's attention, router and experts. Norms are not counted.
    layer = 256 * (256 + 2 * 128 + 256) + 8 * 256 + 8 * 3 * 256 * 128
    assert deployment["model"]["parameters"] == 2 * 4096 * 256 + LAYERS * layer
    assert {"expert_gemm", "attention", "dense_gemm"} <= {row["role"] for row in analysis["efficiency"]}
    assert not any(API_KEY.encode() in file.read_bytes() for file in before.run.iterdir())


def test_collectives_are_matched(before, analysis):
    # After the embedding, and after each layer's attention and experts. Each rank's op counts.
    passes = len(steps_of(analysis, 0, "prefill")) + len(steps_of(analysis, 0, "decode"))
    kinds = {kind["collective"]: kind["count"] for kind in analysis["collectives"]["kinds"]}
    assert kinds.get("all_reduce") == (2 * (2 * LAYERS + 1) * passes if before.ranks == 2 else None)


def test_expert_counts_are_the_routing(analysis):
    assert [layer["tokens"] for layer in analysis["routing"]["layers"]] == [
        TOP_K * (PREFILLED + DECODED)
    ] * LAYERS


def test_the_forward_pass_is_not_blamed_on_the_scheduler(analysis):
    stages = Counter()
    for row in analysis["stages"]:
        stages[row["stage"]] += row["share"] * (row["phase"] == "decode")
    assert stages.total() == pytest.approx(1, abs=0.01)
    assert stages.most_common(1)[0][0] == "forward"
    assert "scheduler.run_batch" not in [op["name"] for op in analysis["critical_path"]["host_ops"]]


def test_an_idle_server_gives_no_requests(before):
    gpuscope("record", "-o", before.folder / "idle", "--server", before.server.url, "--seconds", 1)
    idle = answer("analyze", before.folder / "idle")
    assert "no_requests" in [finding["code"] for finding in idle["health"]]
    assert idle["recommendations"] == []


def test_its_own_load_is_as_asked(before):
    load = ["--load", 3, "--input-tokens", 20, "--output-tokens", 6]
    gpuscope("record", "-o", before.folder / "own", "--server", before.server.url, "--seconds", 120, *load)
    own = answer("analyze", before.folder / "own")
    prefills = steps_of(own, 0, "prefill")
    assert prefills and all(step["tokens"] == 20 * step["requests"] for step in prefills)
    assert max(tokens_of(own, 0, "decode")) == 3


def test_metrics_alone_give_the_load_and_a_plan(before):
    folder, profiles = before.folder / "metrics", before.server.log.read_text().count("/start_profile")
    load = ["--load", 4, "--input-tokens", 32, "--output-tokens", 8]
    gpuscope("record", "-o", folder, "--server", before.server.url, "--metrics-only", "--seconds", 20, *load)
    assert before.server.log.read_text().count("/start_profile") == profiles
    server = answer("analyze", folder)["server"]
    assert server["kv_capacity_tokens"] == KV_TOKENS
    assert (server["input_tokens"]["mean"], server["output_tokens"]["mean"]) == (32, 8)
    plan = answer("plan", folder)
    assert (plan["input_tokens"], plan["output_tokens"], plan["on_cpu"]) == (32, 8, True)
    assert "metrics" in plan["fit"]["source"]


def test_a_plan_from_the_trace_and_the_request_log(before):
    logs = before.folder / "requests"
    logged = [json.loads(line) for file in logs.iterdir() for line in file.read_text().splitlines()]
    plan = answer("plan", before.run, "--arrivals", logs, "--gpus", 2 * before.ranks)
    lengths = [each["prompt_tokens"] for each in logged]
    assert min(lengths) < plan["input_tokens"] < max(lengths)
    assert {"colocated", "disaggregated"} <= {layout["kind"] for layout in plan["layouts"]}
    assert "sglang.launch_server" in plan["flags"]["sglang"]


def test_the_manuals_commands_work_as_printed(before, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "recording.md").read_text()
    commands = re.findall(r"^gpuscope (record .*127.0.0.1:30000.*)$", page, re.MULTILINE)
    assert commands
    for command in dict.fromkeys(commands):
        words = shlex.split(command.replace("http://127.0.0.1:30000", before.server.url), comments=True)
        # A later option wins. The manual's times and lengths are for a GPU.
        words += ["--seconds", 3, *(["--input-tokens", 16, "--output-tokens", 4] * ("--load" in words))]
        gpuscope(*words)
        assert "SGLang 0.5.23" in gpuscope("analyze", words[words.index("-o") + 1])


def test_the_servers_log_has_no_error(before):
    log = before.server.log.read_text().partition("fired up")[2]
    assert not re.findall(r'.*(?:Traceback|Error|ERROR|HTTP/1.1" [45]).*', log)


def test_a_changed_setting_shows_in_the_next_recording(before, analysis, model):
    """The changed server is recorded both ways: through its launch command, and then by its address."""
    launched, after = before.folder / "launched", before.folder / "after"
    under = [*GPUSCOPE, "record", "-o", launched, "--warmup", 0, "--steps", 7, "--"]
    flags = ["--chunked-prefill-size", str(CHUNK)]
    with sglang(model, before.folder / "changed.log", flags, ranks=before.ranks, under=under) as server:
        server.generate([40], 5)
        server.generate([8], 2)
        with recording(server, after):
            send_bursts(server)
    first, second = answer("analyze", launched), answer("analyze", after)
    for rank in range(before.ranks):
        assert tokens_of(first, rank, "prefill") == [CHUNK, CHUNK, 40 - 2 * CHUNK]
        assert tokens_of(first, rank, "decode") == [1] * 4
        assert max(prefills := tokens_of(second, rank, "prefill")) == CHUNK
        assert (sum(prefills), sum(tokens_of(second, rank, "decode"))) == (PREFILLED, DECODED)
    assert not list(launched.glob("process-*"))

    diff = answer("diff", before.run, after)
    settings = {row["key"]: row["after"] for row in diff["environment"]}
    assert settings["chunked_prefill_size"] == str(CHUNK)
    phases = {row["phase"]: row for row in diff["phases"]}
    assert phases["prefill"]["after_tokens"] < phases["prefill"]["before_tokens"]
    assert phases["decode"]["change_ns"] is not None
