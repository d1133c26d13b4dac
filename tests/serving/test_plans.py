import json
from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import pytest
from serving_cases import model, served
from sketch import load
from typer.testing import CliRunner

import gpuscope
from gpuscope.cli import app
from gpuscope.deployment.parallel import Parallel
from gpuscope.errors import InputError
from gpuscope.interference import planning as interference
from gpuscope.interference.planning import measured_slowdowns
from gpuscope.readers.inputs.configs import read_config
from gpuscope.readers.inputs.options import named_gpu
from gpuscope.rules import load_rules
from gpuscope.serving.events import WHOLE
from gpuscope.serving.expected import System
from gpuscope.serving.load import Load
from gpuscope.serving.memory import kv_bytes
from gpuscope.serving.planner.evidence import from_roofline
from gpuscope.serving.planner.flags import engine_flags
from gpuscope.serving.planner.layouts import KINDS, Layout, Setup
from gpuscope.serving.planner.splitting import best_split
from gpuscope.serving.simulator import Fleet, Pool, simulate
from gpuscope.serving.steptime import layout_of

TRUTH = replace(
    model((1, 4, 16), (2, 3), fixed=5, decode=0.02, context=6e-6, token=0.03), front=(10, 0.002, 1.5)
)
ONE, TP2, DP2 = map(Parallel.parse, ("tp1", "tp2", "dp2ep2"))
TIGHT = {"gpus": 4, "ttft_ms": 2000, "tpot_ms": 14, "chunk_tokens": [512], "max_batch": 64}


def truth(clients, prompt):
    outcome = simulate(Fleet((Pool(WHOLE, 1, TRUTH, 256),)), Load(prompt, 128).closed(clients))
    return outcome.ttft_ms.mean(), outcome.mean_tpot_ms


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    runs = [(1, 512), (4, 512), (16, 512), (64, 512), (4, 4096)]
    rows = [(clients, prompt, 128, *truth(clients, prompt)) for clients, prompt in runs]
    path = tmp_path_factory.mktemp("table") / "sweep.csv"
    pd.DataFrame(rows, columns=["concurrency", "input_tokens", "output_tokens", "ttft_ms", "tpot_ms"]).to_csv(
        path
    )
    return path


@pytest.fixture(scope="module")
def tight(table):
    return gpuscope.plan(benchmarks=table, **TIGHT)


def roofline_setup(path, name="H100"):
    known = from_roofline(System(read_config(path), named_gpu(load_rules(), name)), 2000)
    return Setup(
        known.calibration,
        known.calibration.model,
        known.checkpoint,
        known.gpu,
        kv_bytes=kv_bytes(known.checkpoint, 2000),
    )


def test_benchmarks_predict_runs_that_they_do_not_hold(table):
    options = ["--benchmarks", str(table), "--layout", "colocated", "--concurrency", "32,8,200", "--json"]
    result = json.loads(CliRunner().invoke(app, ["plan", *options], catch_exceptions=False).stdout)
    assert [point["concurrency"] for point in result["points"]] == [32, 8, 200]
    for point in result["points"]:
        ttft, tpot = truth(point["concurrency"], 4096)
        assert point["tpot_ms"] == pytest.approx(tpot, rel=0.04) and point["ttft_ms"] == pytest.approx(
            ttft, rel=0.05
        )
        assert point["tpot_low_ms"] < tpot < point["tpot_high_ms"]
    assert [point["extrapolated"] for point in result["points"]] == [[], [], ["batch"]]
    assert result["fit"]["tpot_error"] < 0.01 and result["fit"]["steps"][0]["experts_ms"] is None


def test_long_prompts_under_a_tight_tpot_limit_call_for_disaggregation(tight):
    assert tight.verdict == "disaggregate"
    best = tight.layouts[tight.layouts.counted].iloc[0]
    assert best.kind == "disaggregated" and best.speedup > 1.5 and best.gpus == 4
    assert (tight.layouts.low <= tight.layouts.goodput).all() and (
        tight.layouts.goodput <= tight.layouts.high
    ).all()
    assert tight.layouts.goodput.is_monotonic_decreasing
    assert "kv_producer" in tight.flags["vllm"] and "--disaggregation-mode decode" in tight.flags["sglang"]
    assert not tight.layouts[tight.layouts.kind == "shared"].counted.any()
    assert repr(tight).startswith("Disaggregate: prefill ")


def test_the_frontier_rises_and_passes_through_the_goodput(tight):
    for name, points in tight.frontier.groupby("layout"):
        assert (
            points.tokens_per_gpu_s.is_monotonic_increasing
            and points.tpot_ms.iloc[0] < points.tpot_ms.iloc[-1]
        )
        rate = tight.layouts.set_index("name").goodput[name] * tight.gpus
        assert points.attainment[(points.rate - rate).abs().idxmin()] >= 0.88


def test_the_ranking_turns_at_the_break_even_link(table, tight):
    even, slow = (
        gpuscope.plan(benchmarks=table, link_gbps=f * tight.break_even_gbps, **TIGHT) for f in (1, 0.2)
    )
    best = even.layouts.groupby("kind").goodput.max()
    assert best["disaggregated"] == pytest.approx(best[["colocated", "chunked"]].max(), rel=0.1)
    assert even.verdict == "too_close"
    assert slow.layouts[slow.layouts.counted].kind.iloc[0] != "disaggregated"


def test_a_slow_link_limits_both_of_its_ends(table):
    found = gpuscope.plan(
        benchmarks=table, **TIGHT | {"output_tokens": 32, "link_gbps": 1, "ttft_ms": 20_000}
    )
    apart = found.layouts[found.layouts.kind == "disaggregated"].set_index("name").goodput * 4
    one_link = 1e9 / (4096 * 70_272)
    assert apart["prefill 3 x 1, decode 1 x 1 GPU"] == pytest.approx(one_link, rel=0.02)
    assert apart["prefill 2 x 1, decode 2 x 1 GPU"] == pytest.approx(2 * one_link, rel=0.02)


def test_the_break_even_link_does_not_hang_on_the_link_given(table):
    slow, fast = (
        gpuscope.plan(benchmarks=table, link_gbps=link, **TIGHT | {"gpus": 10, "output_tokens": 32})
        for link in (0.5, 50)
    )
    assert slow.layouts[slow.layouts.kind == "disaggregated"].name.iloc[0].startswith("prefill 5 x 1")
    assert slow.break_even_gbps == pytest.approx(fast.break_even_gbps, rel=0.03) and fast.break_even_gbps


def test_sharing_measured_on_a_cpu_cannot_win_on_gpus(table, request):
    folder = request.config.rootpath / "traces/cpu-interference"
    found = gpuscope.plan(benchmarks=table, interference=folder, **TIGHT | {"gpus": 1})
    assert found.verdict == "not_compared"
    assert found.layouts[found.layouts.kind == "shared"].counted.tolist() == [False]
    assert "on a CPU" in " ".join(found.notes) and measured_slowdowns(folder, on_cpu=True).trusted


def test_with_almost_no_prefill_it_stays_colocated(table):
    found = gpuscope.plan(benchmarks=table, input_tokens=64, **TIGHT | {"gpus": 2, "tpot_ms": 50})
    assert (found.verdict, found.break_even_gbps) == ("stay_colocated", None)


def test_clients_get_no_more_than_the_capacity(table):
    options = {"layout": "colocated", "max_batch": 1, "concurrency": [64], "rate": [1000]}
    crowded, flooded = gpuscope.plan(benchmarks=table, **options).points.tokens_per_gpu_s
    assert crowded == pytest.approx(flooded, rel=0.01)


def test_limits_that_nothing_meets(table):
    found = gpuscope.plan(benchmarks=table, **TIGHT | {"tpot_ms": 1, "gpus": 2})
    assert (found.verdict, found.flags) == ("unreachable", {})
    assert "No layout meets the limits" in repr(found) and json.dumps(found.to_dict(), allow_nan=False)


def test_a_log_is_replayed_at_its_own_rate(table, tmp_path):
    lines = [
        json.dumps({"timestamp": 2000 * n, "input_length": 512, "output_length": n % 2 * 9}) for n in range(9)
    ]
    (log := tmp_path / "log.jsonl").write_text("\n".join(lines))
    point = gpuscope.plan(benchmarks=table, arrivals=log, layout="colocated", gpus=1).points.iloc[0]
    assert point.rate == 0.5 and point.tpot_ms == pytest.approx(truth(1, 512)[1], rel=0.02)


def test_a_trace_plans_for_fewer_gpus_where_the_model_fits(config):
    steps = [step for n in range(1, 5) for step in [(0, 4 * n)] * 3 + [(100 * n, 0)]]
    recording = load(*(served(steps, rank, 2, "experts") for rank in range(2)))
    options = {
        "gpus": 2,
        "input_tokens": 200,
        "output_tokens": 20,
        "max_batch": 16,
        "layout": "disaggregated",
    }
    found = gpuscope.plan(recording, config=config(), **options)
    assert found.layouts.name.tolist() == ["prefill 1 x 1, decode 1 x 1 GPU"]
    assert "worker size" in found.layouts.extrapolated[0]
    with pytest.raises(InputError, match="needs two workers"):
        gpuscope.plan(recording, config=config(num_experts=256), **options)


def test_attention_is_split_from_the_experts_only_where_the_conditions_hold(config):
    setup, load = roofline_setup(config()), Load(1024, 256)
    split = best_split(setup, load, 50, 32)
    assert split.micro_batches >= 3 and split.attention_gpus + split.expert_gpus <= 32
    assert best_split(replace(setup, link_gbps=0.01), load, 50, 32) is None
    assert best_split(setup, load, 2, 32) is None
    # A lone request passes through both sides in turn.
    alone = split.pool(setup, 1).model.decode_ms(1, 0).sum()
    assert alone > setup.model.decode_ms(1, load.context)[[0, 3]].sum()


def test_flags_leave_no_placeholder(config):
    setup = roofline_setup(config())
    for spread in (False, True):
        setup = replace(setup, model=replace(setup.model, parallel=layout_of(2, spread)))
        for kind in KINDS[:4]:
            for text in engine_flags(
                load_rules(), setup, Layout(kind, 3, layout_of(2, spread), 512, 1, TP2), 8
            ).values():
                assert not any(
                    f"{{{name}" in text for name in ("work", "gpus", "batch", "pr", "chunk", "step")
                )
    assert (
        "3 x vllm serve MODEL --data-parallel-size 2"
        in engine_flags(load_rules(), setup, Layout("colocated", 3, DP2), 8)["vllm"]
    )


def test_token_budgets_give_the_steps_that_were_simulated(config):
    setup = roofline_setup(config())
    setup = replace(setup, model=replace(setup.model, parallel=layout_of(2, True)))
    flags = engine_flags(load_rules(), setup, Layout("chunked", 1, DP2, 512), 100)
    # 512 prompt tokens and 50 decodes for each rank, in whole pages. SGLang's is for both ranks.
    assert flags["vllm"].endswith("--max-num-batched-tokens 576")
    assert "--chunked-prefill-size 1152 " in flags["sglang"]
    small = engine_flags(load_rules(), setup, Layout("chunked", 1, DP2, 32), 2)
    # vLLM refuses a budget under the batch limit, and one of 256 would not give chunks of 32.
    assert "--max-num-seqs 64 " in small["vllm"] and small["vllm"].endswith("tokens 64")
    busy = engine_flags(load_rules(), setup, Layout("chunked", 1, DP2, 32), 300)
    assert "--max-num-seqs 256 " in busy["vllm"] and busy["vllm"].endswith("tokens 256")
    setup = replace(setup, load=Load(29_000, 1000, spread=0))
    for layout in (Layout("colocated", 1, DP2), Layout("disaggregated", 1, DP2, 0, 1, DP2)):
        assert "--max_num_tokens 30256" in engine_flags(load_rules(), setup, layout, 2)["trtllm"]


def test_sharing_takes_the_best_measured_mode(monkeypatch, tmp_path):
    with pytest.raises(InputError, match="holds no result"):
        measured_slowdowns(tmp_path)
    modes = {"time_slicing": (2.1, 2.1), "streams": (1.2, 1.6), "mig": (1.1, 1.1)}
    rows = [
        {
            "victim": a,
            "aggressor": b,
            "mode": mode,
            "split": None,
            "mean_slowdown": each,
            "low": 1,
            "high": 1.02,
        }
        for mode, pair in modes.items()
        for a, b, each in zip("pd", "dp", pair, strict=True)
    ]
    tenants = {"name": ["p", "d"], "kind": ["prefill", "decode"]}
    result = SimpleNamespace(tenants=tenants, slowdowns=pd.DataFrame(rows), on_cpu=False)
    monkeypatch.setattr(interference, "read_interference", lambda folder: result)
    found = measured_slowdowns(tmp_path)
    assert (found.prefill, found.decode, found.measured) == (1.2, 1.6, "streams")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"benchmarks": ()}, "nothing to take step times from"),
        ({"gpus": 0}, "--gpus: 0 is out of range"),
        ({"ttft_ms": float("nan")}, "--ttft-ms: nan is out of range"),
        ({"concurrency": [8, 2.5]}, "--concurrency: .*2.5 is out of range"),
        ({"chunk_tokens": [1]}, "over 512 steps"),
        ({"layout": "split"}, "no such layout"),
        ({"gpu": "Z9"}, "no such GPU"),
        ({"gpus": 2, "measured_gpus": 4}, "a worker needs 4 GPUs"),
        ({"worker_gpus": [2]}, "nothing says how a step changes on 2 GPUs"),
        ({"layout": "attention-experts"}, "it needs --config"),
        ({"arrivals": "log.csv", "input_tokens": 5}, "a log has its own lengths"),
    ],
)
def test_options_that_cannot_be_used(table, options, message):
    with pytest.raises(InputError, match=message):
        gpuscope.plan(**{"benchmarks": table} | options)
