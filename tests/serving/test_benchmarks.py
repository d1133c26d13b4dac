"""What benchmark results say of their deployment, and whether a plan gives their runs back."""

import json
from dataclasses import replace

import pytest
from serving_cases import model, served
from sketch import load

import gpuscope
from gpuscope.deployment.parallel import Parallel
from gpuscope.errors import InputError
from gpuscope.readers.inputs.benchmark_choice import chosen_benchmarks
from gpuscope.readers.inputs.benchmarks import read_benchmarks
from gpuscope.readers.inputs.options import Options, read_options
from gpuscope.rules import load_rules
from gpuscope.serving.events import CHUNKED, WHOLE
from gpuscope.serving.expected import System, expected_steps
from gpuscope.serving.load import Load
from gpuscope.serving.planner.benchmarked import from_benchmarks
from gpuscope.serving.simulator import UNLIMITED, Fleet, Pool, simulate

HEADER = "concurrency,input_tokens,output_tokens,ttft_ms,tpot_ms"
RUNS = ("4,1024,256,56,7.2", "16,1024,256,74,9.2")
TRUTH = replace(
    model((1, 4, 16), (2, 3), fixed=5, decode=0.02, context=6e-6, token=0.03), front=(10, 0.002, 1.5)
)
POOL = Pool(WHOLE, 1, TRUTH, 256)
SWEEP = [(1, 512), (4, 512), (16, 512), (32, 512), (4, 4096)]


def means(pool, clients, prompt, spread=0.1, requests=None):
    outcome = simulate(Fleet((pool,)), Load(prompt, 128, spread).closed(clients, requests))
    return outcome.ttft_ms.mean(), outcome.mean_tpot_ms


def simulated(pool, runs, spread=0.1):
    return ["{},{},128,{},{}".format(*run, *means(pool, *run, spread)) for run in runs]


@pytest.fixture
def table(tmp_path):
    """Writes the runs once for each of the `values` of further columns."""

    def write(columns="", *values, runs=RUNS):
        lines = [f"{columns},{HEADER}", *(f"{each},{run}" for each in values or [""] for run in runs)]
        (path := tmp_path / "runs.csv").write_text("\n".join(lines))
        return path

    return write


def chosen(path, gpus=None, **options):
    rules = load_rules()
    return chosen_benchmarks(
        [path], read_options(Options(**options), rules), rules, options.get("config"), gpus
    )


@pytest.mark.parametrize(
    ("columns", "values", "options", "workers", "layout", "note"),
    [
        ("GPUs", "8", {}, 1, "tp8", "1 worker of 8 GPUs"),
        ("gpu", "8xH100", {}, 1, "tp8", "1 worker of 8 GPUs"),
        ("workers", "4xtp2ep2", {}, 4, "tp2ep2", "4 workers of 2 GPUs"),
        ("gpus,tp,ep", "8,4,4", {}, 2, "tp4ep4", "2 workers of 4 GPUs"),
        ("gpus,workers", "8,2", {}, 2, "tp4", "2 workers of 4 GPUs"),
        ("gpus", "8", {"parallel": "tp2"}, 4, "tp2", "4 workers of 2 GPUs"),
        ("gpus", "6", {"parallel": "tp4"}, 1, "tp4", "say 6 GPUs, but 1xtp4"),
        ("gpus", "8", {"gpus": 4}, 1, "tp4", "say 8 GPUs, but --measured-gpus 4"),
        ("tp", "8", {"parallel": "tp4"}, 1, "tp4", "say tp8, but --parallel tp4"),
        ("gpu", "H100", {"gpu": "B200"}, 1, "tp1", "but --gpu B200"),
        ("gpu", "Z9", {}, 1, "tp1", "GPU 'Z9' is not known"),
    ],
)
def test_columns_give_the_workers_and_options_win(table, columns, values, options, workers, layout, note):
    found = chosen(table(columns, values), **options)
    assert (found.workers, str(found.parallel)) == (workers, layout) and note in " ".join(found.notes)


def test_a_table_of_several_deployments_needs_options_that_pick_one(table, config, tmp_path):
    name = tmp_path.name
    kinds = [f"{name},H100,,1xtp2", f"{name},H100,,1xtp4", "Other,H100,,1xtp4", f"{name},B200,1xtp2,2xtp4"]
    path = table("model,gpu,prefill_workers,workers", *kinds)
    with pytest.raises(InputError, match=r"(?s)4 deployments.*--parallel.*Other H100 1xtp4"):
        chosen(path)
    with pytest.raises(InputError, match="the options match 2"):
        chosen(path, parallel="tp4")
    with pytest.raises(InputError, match="the options match none"):
        chosen(path, parallel="tp8")
    with pytest.raises(InputError, match="disaggregated"):
        chosen(path, gpu="B200")
    found = chosen(path, config=config(), parallel="tp4")
    assert found.rows.origin.tolist() == ["runs.csv, line 4", "runs.csv, line 5"]
    assert found.deployment.gpu.source == "benchmarks"


def test_the_words_of_a_deployments_name_select_it_and_are_a_guess(table, config):
    path = table(
        "deployment,gpus", "M h100_sxm vllm-0.18 fp8 tp4 ep4,4", "M b200_sxm vllm-0.18 fp4 tp2 ep1,2"
    )
    found = chosen(path, gpu="H100", config=config())
    assert (str(found.parallel), found.deployment.weights.value.name, len(found.rows)) == ("tp4ep4", "fp8", 2)
    assert (
        found.deployment.parallel.source == "guess"
        and chosen(path, gpus=2).deployment.gpu.value.name == "B200"
    )


@pytest.mark.parametrize(
    "last",
    ["Total,20,2048,512,130,16.4", "Mean:,10,1024,256,65,8.2", "Grand total,20", ",20,2048,512,130,16.4"],
)
def test_a_summary_row_is_no_run(table, last):
    (path := table("name", "sweep")).write_text(f"{path.read_text()}\n{last}")
    found = chosen(path)
    assert found.rows.concurrency.tolist() == [4, 16] and "line 4 sums up" in found.notes[0]


def test_spellings_of_one_name_are_one_deployment(table):
    assert len(chosen(table("model,gpu", "Caf\u00e9,H100", "CAFE\u0301,h100", ",")).rows) == 6


def test_of_a_column_of_statistics_the_means_are_read(table):
    assert read_benchmarks([table("stat", "p99", "mean")]).origin.str[-1].tolist() == ["4", "5"]
    assert len(read_benchmarks([table("data set", "summary")])) == 2


def test_several_workers_share_the_clients(table):
    pool = replace(POOL, workers=4)
    path = table("workers", "4xtp2", runs=simulated(pool, [(4 * n, prompt) for n, prompt in SWEEP]))
    found = gpuscope.plan(benchmarks=path, concurrency=[32], input_tokens=512, layout="colocated")
    assert found.gpus == 8 and found.deployment["sources"]["parallel"] == "benchmarks"
    assert found.points.tpot_ms[0] == pytest.approx(means(pool, 32, 512)[1], rel=0.04)


def test_sglangs_settings_and_clients_are_those_of_the_prediction(tmp_path):
    pool = replace(POOL, budget=1024, kv_tokens=16_000, engine="sglang")
    info = {"tp_size": 2.0, "chunked_prefill_size": 1024, "max_total_num_tokens": 16_000, "version": "0.5.23"}
    runs = [
        {"max_concurrency": n, "completed": 3 * n, "total_input_tokens": 3 * n * prompt}
        | {"total_output_tokens": 3 * n * 128, "dataset_name": "random", "random_range_ratio": 1}
        | dict(zip(("mean_ttft_ms", "mean_tpot_ms"), means(pool, n, prompt, 0, 3 * n), strict=True))
        | {"server_info": info}
        for n, prompt in SWEEP
    ]
    (path := tmp_path / "runs.jsonl").write_text("\n".join(map(json.dumps, runs)))
    found = gpuscope.plan(benchmarks=path, concurrency=[16, 32], input_tokens=512, layout="colocated")
    assert found.points.ttft_ms.tolist() == pytest.approx(
        [run["mean_ttft_ms"] for run in runs[2:4]], rel=0.03
    )
    assert [found.deployment[key] for key in ("engine_version", "parallel")] == ["0.5.23", "tp2"]


def predicted(evidence, clients, prompt):
    duty, room = CHUNKED if evidence.chunk else WHOLE, evidence.kv_tokens or UNLIMITED
    pool = Pool(duty, 1, evidence.calibration.model, 256, room, evidence.prefill_tokens)
    return means(pool, clients, prompt, evidence.load.spread)


def test_clients_of_one_length_get_their_ttft_back(table):
    evidence, _ = from_benchmarks(chosen(table(runs=simulated(POOL, SWEEP, 0))), spread=0)
    assert predicted(evidence, 24, 512) == pytest.approx(means(POOL, 24, 512, 0), rel=0.04)


def test_a_jump_in_ttft_shows_the_kv_capacity_and_leaves_the_steps_alone(table):
    runs = simulated(replace(POOL, kv_tokens=25_000), [*SWEEP, (16, 4096)])
    evidence, _ = from_benchmarks(chosen(table(runs=runs)))
    assert evidence.kv_tokens == pytest.approx(25_000, rel=0.06)
    step_ms = evidence.calibration.model.decode_ms(16, 4160).sum()
    assert step_ms == pytest.approx(TRUTH.decode_ms(16, 4160).sum(), rel=0.06)


@pytest.mark.parametrize(
    ("options", "cache", "least"), [({}, "fp8", None), ({"kv_precision": "bf16"}, "bf16", 48 * 4224)]
)
def test_runs_that_did_not_wait_overrule_the_configs_capacity(table, config, options, cache, least):
    # One H100 has room for some 140,000 tokens of this model's 16-bit cache.
    path = table("gpus,gpu", "1,H100", runs=simulated(POOL, [(4, 4096), (48, 4096)]))
    evidence, deployment = from_benchmarks(chosen(path, config=config(), **options))
    assert deployment.cache.value.name == cache
    assert evidence.kv_tokens == (least and pytest.approx(least, rel=0.02))


def test_with_a_config_one_run_gives_the_cost_models_curve(table, config):
    said = read_options(Options(config(), "H200"), load_rules())
    steps = expected_steps(System(said.served, said.gpu.value, "vllm", 1024, 1088), Parallel(tp=2))
    pool = Pool(CHUNKED, 1, replace(steps, coefficients=1.3 * steps.coefficients), 256)
    path = table("gpu,engine,tp", "H200,vLLM,2", runs=simulated(pool, [(8, 1024)]))
    evidence, _ = from_benchmarks(chosen(path, config=config()))
    assert evidence.chunk == 8192
    for run in ((1, 1024), (128, 1024), (16, 8192)):
        assert predicted(evidence, *run)[1] == pytest.approx(means(pool, *run)[1], rel=0.08)


def test_benchmarks_set_the_totals_of_a_trace(table):
    steps = [step for n in range(1, 5) for step in [(0, 4 * n)] * 3 + [(100 * n, 0)]]
    recording = load(*(served(steps, rank, 2, "experts") for rank in range(2)))
    options = {"layout": "colocated", "input_tokens": 200, "output_tokens": 128, "concurrency": [8, 16]}
    alone = gpuscope.plan(recording, **options)
    ttft, tpot = alone.points.ttft_ms[0], alone.points.tpot_ms
    runs = [f"8,200,128,{1.5 * ttft},{1.5 * tpot[0]}"]
    both = gpuscope.plan(recording, benchmarks=table(runs=runs), **options)
    assert both.points.tpot_ms.tolist() == pytest.approx((1.5 * tpot).tolist(), rel=0.04)
    assert both.fit.steps.experts_ms[0] == pytest.approx(1.5 * alone.fit.steps.experts_ms[0], rel=0.1)
    assert "a trace and 1 benchmark run" in repr(both)
    with pytest.raises(InputError, match="their worker is tp8"):
        gpuscope.plan(recording, benchmarks=table("tp", "8", runs=runs), **options)


def test_with_no_config_the_range_widens_past_the_largest_batch(tmp_path):
    rows = "concurrency,input_tokens,output_tokens,ttft_ms,tpot_ms\n32,1024,256,150,20\n64,1024,256,200,28\n"
    (path := tmp_path / "runs.csv").write_text(rows)
    points = gpuscope.plan(benchmarks=path, concurrency=[64, 256]).points
    near, far = points.tpot_high_ms / points.tpot_low_ms
    assert near < 1.25 and far > 2
    # A step that grew with the same power of the batch as between the two runs would take 55 ms.
    assert points.tpot_low_ms[1] < 28 * 1.4**2 < points.tpot_high_ms[1]


def test_the_range_of_ttft_holds_what_the_fit_missed(tmp_path):
    # No step times give a TTFT that falls and rises in turn as clients are added.
    runs = [f"{2**n},1024,256,{(150, 100)[n % 2]},{10 + n}" for n in range(6)]
    header = "concurrency,input_tokens,output_tokens,ttft_ms,tpot_ms"
    (path := tmp_path / "runs.csv").write_text("\n".join((header, *runs)))
    plan = gpuscope.plan(benchmarks=path, concurrency=[2])
    point, missed = plan.points.iloc[0], plan.fit.ttft_error
    assert missed > 0.1
    assert point.ttft_low_ms * (1 + 2 * missed) < point.ttft_ms < point.ttft_high_ms / (1 + 2 * missed)
    assert point.tpot_high_ms / point.tpot_low_ms < 1.25
