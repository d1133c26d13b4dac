"""An engine's metrics, from the scrape to the report. The replies are synthetic, in the engines' formats."""

import gzip
import json
from pathlib import Path

import pandas as pd
import pytest

import gpuscope
from gpuscope.analysis.server_check import check_against, server_findings
from gpuscope.collectors.engines import metrics as watching
from gpuscope.collectors.engines.endpoints import Unanswered
from gpuscope.collectors.engines.metrics_tally import Tally
from gpuscope.readers.inputs.metrics import DecodeSteps, ServerMetrics, summarise
from gpuscope.readers.inputs.metrics_file import read_metrics
from gpuscope.readers.inputs.metrics_scrape import Scrape, parse_loads, parse_metrics

SAMPLE = Path(__file__).parents[2] / "traces" / "synthetic-moe-decode"
CORPUS = Path(__file__).parents[3] / "shared" / "corpus" / "engines"
MS = 1_000_000


def line(name, value, **labels):
    labels = {"model_name": "/secret/model"} | labels
    return name + "{" + ",".join(f'{key}="{each}"' for key, each in labels.items()) + f"}} {value}\n"


def loads(steps, running=4):
    """`steps` are (batch, microseconds)."""
    rows = [(1, b, t, b * b, b * t, b) for b, t in steps]
    load = {"num_running_reqs": running, "max_total_num_tokens": 1000}
    return {"loads": [load | {"decode_moments": [sum(each) for each in zip(*rows, strict=True)] or None}]}


def tallied(*scrapes, engine="sglang", apart=1):
    tally = Tally()
    for number, scrape in enumerate(scrapes):
        tally.add(number * apart, Scrape(engine, scrape) if isinstance(scrape, dict) else scrape)
    return summarise(engine, None, tally.stretch)


def test_replicas_add_up_and_their_ranks_do_not():
    text = "".join(
        line(
            "sglang:num_running_reqs", 3 + dp, dp_rank=dp, tp_rank=2 * dp + tp, pp_rank=pp, priority=priority
        )
        + line(
            "sglang:token_usage",
            0.25 * (1 + dp),
            dp_rank=dp,
            tp_rank=2 * dp + tp,
            pp_rank=pp,
            priority=priority,
        )
        for dp in (0, 1)
        for tp in (0, 1)
        for pp in (0, 1)
        for priority in ("", "7")
    ) + "".join(line("sglang:num_requests_total", 5, is_streaming=each) for each in ("true", "false"))
    scrape = parse_metrics(text)
    assert scrape.levels == {"running": 7, "kv_usage": 0.5, "replicas": 2}
    assert scrape.totals["input.count"] == 10


@pytest.mark.parametrize(("said", "tokens"), [({}, 3200), ({"kv_cache_size_tokens": 1500}, 3000)])
def test_vllm_gives_blocks_for_all_engines_and_tokens_for_each(said, tokens):
    text = "".join(
        line("vllm:cache_config_info", 1, engine=each, num_gpu_blocks=200, block_size=16, **said)
        for each in "01"
    )
    assert parse_metrics(text).levels["kv_capacity"] == tokens


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            line("vllm:num_requests_running", 1) + line("vllm:num_requests_running", 1, model_name="b"),
            "several servers",
        ),
        (line("vllm:num_requests_running", 1) * 2, "several scrapes"),
        ('vllm:num_requests_running{engine="0', "text format"),
        (
            '{"format": 1, "engine": "vllm", "unprofiled": {"totals": {"seconds": "x"}, "levels": {}}}',
            "counts",
        ),
        (
            "(APIServer pid=1) INFO Engine 000: Iteration(0): 1 context requests, 4 context tokens",
            "no step time",
        ),
    ],
)
def test_what_cannot_be_used_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "saved").write_text(text)
    with pytest.raises(gpuscope.InputError, match=cause):
        gpuscope.analyze(tmp_path / "saved")


def test_the_step_is_fitted_to_the_watched_steps_alone():
    warm_up, steps = [(1, 900_000)] * 5, [(b, 10_000 + 500 * b) for b in (2, 4, 6)] * 20
    fit = tallied(parse_loads(loads(warm_up)), parse_loads(loads(warm_up + steps))).decode
    assert (fit.steps, fit.batch, fit.step_ns, fit.per_request_ns) == (60, 4, 12 * MS, MS / 2)
    assert (fit.at(6), fit.at(16)) == (13 * MS, None)


def test_one_batch_size_gives_no_slope():
    fit = tallied(parse_loads(loads([])), parse_loads(loads([(8, 9000)] * 99 + [(7, 90_000)]))).decode
    assert (fit.per_request_ns, fit.at(8), fit.at(4)) == (None, 9.81 * MS, None)


def test_restarts_and_silences_are_left_out():
    counts = [{"input.count": n} for n in (100, 110, 3, 13)]
    found = tallied(*counts, None, {"input.count": 500}, {"input.count": 510})
    assert (found.seconds, found.requests, found.requests_per_s) == (3, 30, 10)
    assert any(note.startswith("3 s are left out") for note in found.notes)


def test_a_server_that_never_answers_again_was_not_idle():
    found = tallied({"input.count": 5}, None, None)
    assert (found.seconds, found.requests_per_s, len(found.notes)) == (0, None, 1)
    assert found.notes[0].startswith("2 s are left out")


def test_somebody_elses_profile_is_left_out():
    rows = [(0, 0, 2), (10, 1, 2), (11, 50, 3), (12, 90, 4), (13, 95, 4), (20, 96, 4), (30, 97, 4)]
    found = tallied(
        *({"ttft.count": n, "ttft.sum": s, "profile_calls": calls} for n, s, calls in rows), apart=30
    )
    assert (found.seconds, found.ttft_ns.mean) == (60, 100 * MS)


def test_hours_take_no_more_room_and_keep_the_busiest_minute():
    counts = [{"input.count": 10 * n + 240 * min(max(n - 100, 0), 6)} for n in range(2000)]
    assert tallied(*counts, apart=10).peak_requests_per_s == 25


def test_vllm_is_timed_only_where_no_prompt_was_being_computed():
    # Steps, their milliseconds, and the prompt tokens counted. The third has a prompt's early chunks.
    intervals = [(50, 20, 0), (50, 20, 0), (10, 100, 0), (10, 100, 4000), (50, 20, 0), (50, 20, 0)]
    scrapes = [dict.fromkeys(("iterations", "itl.count", "itl.sum", "prompt_tokens", "generated_tokens"), 0)]
    for steps, ms, prompt in intervals:
        grown = (steps, 4 * steps, 4 * steps * ms / 1e3, prompt, 8 * steps)
        scrapes.append({name: n + more for (name, n), more in zip(scrapes[-1].items(), grown, strict=True)})
    fit = tallied(*scrapes, engine="vllm").decode
    assert (fit.steps, fit.batch, fit.step_ns, fit.tokens_per_request) == (150, 4, 20 * MS, 2)


def test_an_idle_server_has_no_times():
    found = tallied(*[parse_loads(loads([(1, 5000)] * 50, running=0))] * 3)
    assert (found.decode, found.requests_per_s, found.notes) == (None, None, ("The server was idle.",))


class Sglang:
    """Each reply finds ten more steps. It publishes those of `late` only after the profiler has stopped."""

    url = "http://127.0.0.1"

    def __init__(self):
        self.steps, self.late, self.asked, self.up = [], [], [], True

    def ask(self, method, path):
        self.asked.append((method, path))
        return 404, ""

    def read(self, path):
        if not self.up:
            raise Unanswered(self.url, "it is down", "")
        reply = loads(self.steps)
        self.steps += [*self.late, *[(4, 10_000)] * 10]
        self.late = []
        return reply


def test_the_profilers_steps_count_neither_before_nor_after(tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "_QUICKEST_S", 0.001)
    server = Sglang()
    watch = watching.Watch(server, "sglang")
    watch.before(0.04, bool)
    server.steps += [(4, 30_000)] * 20
    server.late = [(4, 1_900_000)]
    watch.after(0.04, bool)
    watch.save(tmp_path)
    found = read_metrics(tmp_path)
    assert (found.decode.step_ns, found.decode_after.step_ns) == (10 * MS, 10 * MS)
    assert server.asked == [("GET", "/metrics")]
    assert any("--enable-metrics" in note for note in found.notes)


def test_an_interruption_keeps_what_was_read_and_analyze_reports_it(tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "_USUAL_S", 0.001)
    monkeypatch.setattr(watching, "_REST", 0)
    server = Sglang()
    watch = watching.Watch(server, "sglang")
    watch.alone(36_000, lambda: len(server.steps) > 50)
    watch.save(tmp_path)
    (tmp_path / "run.json").write_text('{"format": 1, "environment": {"engine": "sglang"}}')
    analysis = gpuscope.analyze(tmp_path)
    data = json.loads(json.dumps(analysis.to_dict(), allow_nan=False))
    assert (data["server"]["decode"]["step_ns"], data["server"]["check"]) == (10 * MS, None)
    assert (data["health"], data["phases"], data["environment"]) == ([], [], {"engine": "sglang"})
    assert "10.0 ms a step at 4.0 requests" in repr(analysis)


def test_a_server_with_no_metrics_is_refused_at_once():
    with pytest.raises(gpuscope.InputError, match="disable-log-stats"):
        watching.Watch(Sglang(), "vllm").require()


@pytest.mark.parametrize(
    ("before", "after", "batch", "agrees"),
    [(10, 10.9, 4, True), (15, None, 4, False), (5, 6, 4, False), (10, 15, 4, None), (15, 15, 32, "unlike")],
)
def test_the_estimate_is_checked_at_its_own_batch(before, after, batch, agrees):
    fits = [ms and DecodeSteps(100, batch, 0, ms * MS, None, 1) for ms in (before, after)]
    server = ServerMetrics("sglang", seconds=5, decode=fits[0], decode_after=fits[1])
    row = {"phase": "decode", "requests": 4, "tokens": 4, "unprofiled_ns": 10 * MS}
    check = check_against(
        server, pd.DataFrame([row | {"unprofiled_low_ns": 9 * MS, "unprofiled_high_ns": 10 * MS}])
    )
    assert (check.agrees if check else "unlike") == agrees
    assert len(list(server_findings(check))) == (agrees is False)


def test_damaged_metrics_cost_only_themselves(tmp_path):
    for file in SAMPLE.glob("*.gz"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / "run.json").write_text('{"format": 1}')
    (tmp_path / "metrics.json").write_text('{"format": 1, "eng')
    codes = set(gpuscope.load(tmp_path).health["code"])
    assert "unreadable_metrics" in codes
    assert "skipped_file" not in codes


@pytest.mark.skipif(not CORPUS.is_dir(), reason="the corpus is absent")
def test_real_scrapes(tmp_path):
    vllm, idle, sglang = (
        read_metrics(CORPUS / f"{name}-metrics.txt.gz") for name in ("vllm", "vllm-gpu", "sglang")
    )
    assert [each.kv_capacity_tokens for each in (vllm, idle, sglang)] == [524_288, 103_690 * 16, 32_768]
    assert (vllm.input_tokens.mean, sglang.input_tokens.mean, idle.input_tokens) == (64, 1030 / 17, None)
    # Both servers had been profiled, which made a token take over a second.
    assert (vllm.tpot_ns, sglang.tpot_ns, vllm.requests_per_s) == (None, None, None)
    text = gzip.decompress((CORPUS / "vllm-metrics.txt.gz").read_bytes()).decode()
    (tmp_path / "saved").write_text(text.replace("_profile", ""), "utf-16", newline="\r\n")
    assert read_metrics(tmp_path / "saved").tpot_ns.mean == pytest.approx(20.453963e9 / 16)
