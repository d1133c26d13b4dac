"""Launches, MoE and Sharing. The sketches' H100 SXM has 989 TFLOP/s and 3.35 TB/s."""

import io

import pandas as pd
import pytest
from dashboard_runs import attributes, barely_compared, context_of, found, graph_replays, run_of, words
from sketch import ALL_REDUCE, DECODE, GEMM, Sketch, queued

import gpuscope
from gpuscope.dashboards.blocks import Chart, el
from gpuscope.dashboards.library import Run
from gpuscope.dashboards.views import launches, moe, roofline, sharing
from gpuscope.dashboards.views.headline import usual_use
from gpuscope.render.analysis import report
from gpuscope.render.overheads import communication
from gpuscope.render.sharing import thin_evidence
from gpuscope.render.terminal import as_text


def drawn(run, **query):
    block = el("div", roofline.cards(context_of(run, **query)))
    return block, {trace["name"]: trace for chart in found(block, Chart) for trace in chart.figure["data"]}


def downloads(block):
    files = zip(attributes(block, "data-file"), attributes(block, "data-csv"), strict=True)
    return {name: pd.read_csv(io.StringIO(text)) for name, text in files}


def test_a_graph_replays_roles_are_placed_under_the_roof(tmp_path):
    block, traces = drawn(graph_replays(tmp_path))
    gemms = [(4096, 6144), (4096, 4096), (4096, 16_384), (8192, 4096)] * 3 + [(4096, 32_000)]
    flops = sum(2 * 8 * k * n for k, n in gemms)
    moved = sum(2 * (k * n + 8 * (k + n)) for k, n in gemms)
    assert traces["dense_gemm"]["x"] == pytest.approx([flops / moved], rel=1e-3)
    assert traces["dense_gemm"]["y"] == pytest.approx([flops / 610e-6 / 1e12])
    roof = traces["bf16 roof, 989 TFLOP/s"]
    assert (roof["x"][1], roof["y"][1]) == pytest.approx((989 / 3.35, 989), rel=1e-3)
    # Attention's context is unknown, and a norm's FLOPs are not counted.
    assert not {"attention", "norm", "activation"} & traces.keys()
    assert "3 roles with no count of FLOPs, 15% of the time" in words(block)
    rows = downloads(block)["roofline.csv"].set_index("role")
    assert rows["tflops"].isna().to_dict() == {"dense_gemm": False} | dict.fromkeys(
        ("attention", "norm", "activation"), True
    )
    assert "--context" not in words(block)


def test_no_dot_hides_another(tmp_path):
    _, traces = drawn(graph_replays(tmp_path, context=1000))
    dots = {name: each["marker"] for name, each in traces.items() if "marker" in each}
    sizes = {name: each["size"] for name, each in dots.items() if each["symbol"] == "circle"}
    assert list(sizes) == ["dense_gemm", "attention"] and sizes["dense_gemm"] > sizes["attention"] + 4


def test_each_precision_has_its_roof(tmp_path):
    _, traces = drawn(graph_replays(tmp_path, precision="fp8", context=1000))
    assert {"fp8 roof, 1,979 TFLOP/s", "bf16 roof, 989 TFLOP/s", "attention"} <= traces.keys()


def test_a_gemm_is_placed_by_its_shapes_without_a_config():
    sketch = Sketch()
    sketch.span(
        "cpu_op", "aten::mm", 0, 9, **{"Input Dims": [[4096, 4096]] * 2, "Input type": ["c10::BFloat16"] * 2}
    )
    sketch.kernel(GEMM, 10, 288, 1)
    point = drawn(run_of(sketch))[1]["GEMM by shape"]
    assert (*point["x"], *point["y"]) == pytest.approx((4096 / 3, 2 * 4096**3 / 278e-6 / 1e12))


@pytest.mark.parametrize(("gpu", "needed"), [(True, "the model's config"), (False, "Name the GPU")])
def test_without_a_config_or_a_gpu_the_roofline_says_which(gpu, needed):
    block, traces = drawn(run_of(queued([GEMM], steps=3, sketch=Sketch(gpu=gpu))))
    assert not traces and needed in words(block) and "view=deployment" in attributes(block, "href")[0]


def test_the_best_measured_is_drawn_at_its_rate_and_the_phase_is_followed(corpus):
    trace, config = corpus / "moe/sglang-qwen3-30b-a3b-tp4ep4-gb300", corpus / "models/Qwen3-30B-A3B"
    run = Run.of(gpuscope.analyze(gpuscope.load(trace, config=config)))
    for phase, rows in run.analysis.efficiency.dropna(subset="flops").groupby("phase"):
        traces, best = drawn(run, phase=phase)[1], rows.dropna(subset="best_ns")
        assert [traces[role]["y"][0] for role in rows["role"]] == list(rows["tflops"])
        rates = list(best["flops"] / best["best_ns"] / 1e3)
        assert traces.get("best measured", {"y": []})["y"] == pytest.approx(rates)


def test_page_and_terminal_say_how_little_was_compared():
    run = barely_compared()
    caveat = thin_evidence(run.analysis.sharing)
    assert caveat.startswith("Only 910 us of the 9.04 ms")
    page = words(sharing.page(context_of(run)))
    assert caveat in page and caveat in " ".join(as_text(report(run.analysis, True)).split())
    assert "Lost beside neighbours unknown about 240 us where" in page
    assert "No figure for attention (never seen alone)." in page
    assert list(downloads(sharing.page(context_of(run)))["interference.csv"]["victim"]) == [
        "attention",
        "dense_gemm",
    ]


def test_the_experiments_csvs_hold_what_is_shown(library):
    files = downloads(sharing.page(context_of(library.runs["experiment"])))
    assert sorted(files["slowdowns.csv"]["slowdown"]) == [1.1, 3]
    assert list(files["sweep.csv"]["split"]) == [0.25, 0.5, 0.75]


def steps_of(lengths):
    """A GEMM of each length, and then an all-reduce of 50 us."""
    sketch, now = Sketch(), 1000
    for step, us in enumerate(lengths):
        sketch.mark(DECODE, 10 * step, 10 * step + 8)
        sketch.kernel(GEMM, now, now + us, 10 * step + 1)
        sketch.kernel(ALL_REDUCE, now + us, now := now + us + 50, 10 * step + 3)
    return context_of(run_of(sketch))


def test_a_mean_that_an_outlier_moves_is_set_beside_the_overviews():
    assert "Overview" not in words(launches.page(steps_of([100] * 10)))
    said = words(launches.page(steps_of([100] * 5 + [10_100] + [100] * 4)))
    assert "1.15 ms busy. The Overview's 150 us is for the median step." in said


def test_the_communication_csv_is_for_a_step_as_its_chart_is():
    [row] = downloads(moe.page(steps_of([100] * 10)))["communication.csv"].itertuples()
    assert (row.exposed_ns, row.hidden_ns) == (50_000, 0)


def test_overlap_from_dependent_launch_is_not_passed_off_as_hidden():
    sketch, now = Sketch(), 1000
    for step in range(6):
        sketch.mark(DECODE, 10 * step, 10 * step + 8)
        sketch.kernel(ALL_REDUCE, now, now + 50, 10 * step + 1)
        sketch.kernel(GEMM, now + 10, now := now + 150, 10 * step + 3)
    context = context_of(run_of(sketch))
    assert "50.0 us of 50.0 us is exposed" in words(moe.page(context))
    assert usual_use(context.inspector, "decode").exposed == pytest.approx(50 / 150)
    part = context.scope.part
    assert dict(communication(part, part.rank_steps)) == {
        "communication": "NCCL all_reduce 50.0 us of 50.0 us is exposed; holds up to 132 SMs"
    }
    assert part.devices["exposed_comm_ns"].sum() == 10_000 * part.rank_steps
