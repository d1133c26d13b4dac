"""The What if view gives what `gpuscope whatif` and `gpuscope analyze` give."""

import json
import shlex
from dataclasses import replace
from urllib.parse import parse_qsl

import pytest
from dashboard_runs import EAGER, attributes, context_of, found, rescalable, words
from simulator import simulate
from typer.testing import CliRunner

import gpuscope
from gpuscope.cli import app
from gpuscope.dashboards.blocks import Chart, Control
from gpuscope.dashboards.corrections import corrected
from gpuscope.dashboards.library import Library, Run
from gpuscope.dashboards.views import advice, batch_curve, choices, overview, whatif
from gpuscope.dashboards.views.context import Context
from gpuscope.results.analysis import proposals_of
from gpuscope.results.changes import Changes

ALL = ",".join(choices.SWITCHES)
ALL_FLAGS = "--cuda-graphs --fuse --group-experts --overlap --balance --remove-syncs"


def opened(path, **options):
    run = Run.of(gpuscope.analyze(gpuscope.load(path, cache=False, **options)))
    run.paths, run.options = [path], options
    return run


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    trace, options = rescalable(tmp_path_factory.mktemp("served"))
    return opened(trace, **options)


@pytest.fixture(scope="module")
def looped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("looped")
    simulate(replace(EAGER, grouped=False, experts=16, layers=2)).write(folder)
    return opened(folder)


def predicted(run, **query):
    context = context_of(run, **{"on": ""} | query)
    return choices.bench(context).predict(choices.changes(context))


def assert_agrees(run, query, flags):
    context = context_of(run, **{"on": ""} | query)
    line = choices.command_line(context, choices.changes(context))
    assert line.endswith(f" {flags}") and line in words(whatif.detail(context))
    outcome = CliRunner().invoke(
        app, [*shlex.split(line)[1:], "--json", "--no-cache"], catch_exceptions=False
    )
    printed, shown = json.loads(outcome.stdout), predicted(run, **query).to_dict()
    assert {key: printed[key] for key in shown} == shown


def curve_of(context):
    assert "Replaying the trace" in words(whatif.detail(context)) or not context.live
    return [chart.figure for chart in found(whatif.detail(context), Chart)]


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(batch_curve, "_PAUSE_S", 0)


@pytest.mark.parametrize(
    ("query", "flags"),
    [
        *(({"on": name}, "--" + name.replace("_", "-")) for name in choices.SWITCHES),
        ({"link": 2}, "--link 2"),
        ({"expert_gemm": 0.5}, "--scale expert_gemm=0.5"),
        ({"on": ALL, "expert_gemm": 0, "link": 0.5}, f"{ALL_FLAGS} --scale expert_gemm=0 --link 0.5"),
    ],
)
def test_switches_and_sliders_give_the_commands_json(looped, query, flags):
    assert_agrees(looped, query, flags)


@pytest.mark.parametrize(
    ("query", "flags"),
    [
        ({"to_batch": 64}, "--to-batch 64"),
        ({"to_context": 4000}, "--to-context 4000"),
        ({"to_precision": "int4"}, "--to-precision int4"),
        ({"to_parallel": "tp2"}, "--to-parallel tp2"),
        ({"to_gpu": "B200"}, "--to-gpu B200"),
        (
            {"on": ALL, "attention": 0.5, "to_batch": 8, "to_parallel": "tp2", "to_gpu": "B200"},
            f"{ALL_FLAGS} --scale attention=0.5 --to-batch 8 --to-parallel tp2 --to-gpu B200",
        ),
    ],
)
def test_targets_give_the_commands_json(served, query, flags):
    assert_agrees(served, query, flags)


def assert_try_it_agrees(run):
    analysis = run.analysis
    places = {each.title: str(place) for place, each in enumerate(proposals_of(analysis))}
    tried = [(each, places[each.title]) for each in analysis.recommendations if each.title in places]
    if analysis.plan:
        tried.append((analysis.plan, ",".join(places[title] for title in analysis.plan.changes)))
    assert tried
    for each, on in tried:
        shown = predicted(run, on=on)
        assert (shown.speedup, shown.low, shown.high) == pytest.approx(
            (each.speedup, each.low, each.high), 1e-3
        )


def test_try_it_gives_the_recommendations_figure(looped, served):
    assert_try_it_agrees(looped)
    assert_try_it_agrees(served)


def test_a_real_trace_agrees_with_both_commands(corpus):
    run = opened(corpus / "moe/vllm-olmoe-rtxpro6000/decode.json.gz", config=corpus / "models/OLMoE-1B-7B")
    assert_try_it_agrees(run)
    query = {"on": "0,fuse", "to_batch": 32}
    assert_agrees(run, query, "--fuse --to-batch 32 --to-precision fp8")


def test_a_switch_means_the_same_after_a_correction_and_a_tried_batch_explains_its_figure(corpus):
    bare, config = opened(corpus / "moe/vllm-olmoe-rtxpro6000/decode.json.gz"), corpus / "models/OLMoE-1B-7B"
    run = corrected(bare, {"config": "config"}, Library(cache=False, files={"config": config}))
    assert [proposals_of(each.analysis)[0].kind == "fusion" for each in (bare, run)] == [True, False]

    def tries(run):
        links = attributes(advice.changes(context_of(run)), "href")
        return [dict(parse_qsl(each[1:], keep_blank_values=True)) for each in links if "=whatif" in each]

    [control] = found(choices.switches(context_of(bare)), Control)
    for on in (tries(bare)[0]["on"], control.value):
        assert choices.changes(context_of(run, on=on)) == Changes(frozenset({"fuse"}))

    [batch] = (each["to_batch"] for each in tries(run) if "to_batch" in each)
    [gain] = (each.speedup for each in run.analysis.recommendations if each.lengthens_step)
    assert f"The Overview's {gain:.2f}x" in words(whatif.detail(context_of(run, on="", to_batch=batch)))
    assert "The Overview's" not in words(whatif.detail(context_of(run, on="fuse", to_batch=batch)))


def test_the_result_names_a_change_that_nobody_switched_on(looped):
    said = f"This includes “{proposals_of(looped.analysis)[0].title}”"
    assert said in words(whatif.detail(context_of(looped, expert_gemm=0.5)))
    assert said not in words(whatif.detail(context_of(looped, expert_gemm=0.5, on="")))


def test_the_command_has_the_eager_trace_of_the_command_line_or_the_page(looped, tmp_path):
    run, library = replace(looped, eager=tmp_path / "given"), Library(files={"sent": tmp_path / "sent"})
    for query, name in (({}, "given"), ({"eager": "sent"}, "sent")):
        line = shlex.split(choices.command_line(Context(run, query, library), Changes()))
        assert line[3:] == ["--eager", str(tmp_path / name)]


def test_a_correction_that_the_trace_contradicts_is_named_by_its_field(served):
    context = context_of(corrected(served, {"gpu": "B200"}, Library(cache=False)), on="")
    for view in (overview.page, whatif.detail):
        assert "“GPU” says B200" in (said := words(view(context))) and "--gpu" not in said


def test_a_plan_with_balance_gives_one_figure_whatever_the_order(corpus):
    folder = corpus / "moe/sglang-qwen3-30b-a3b-tp4ep4-gb300"
    run = opened(folder, config=corpus / "models/Qwen3-30B-A3B")
    assert run.analysis.plan.changes == ("Rebalance the experts", "Serve the weights in FP8")
    assert predicted(run, on="0,1").speedup == run.analysis.plan.speedup


def test_a_part_of_a_switch_has_its_own_name_and_never_counts_twice(looped):
    places = {each.kind: f"{each.kind}.1" for each in proposals_of(looped.analysis)}
    [control] = found(choices.switches(context_of(looped)), Control)
    assert "not the same as “Fuse every chain that repeats”" in control.options[places["fusion"]]
    assert "fuse" in control.options and "group_experts" not in control.options
    part, whole, both = places["fusion"], "fuse", f"{places['fusion']},fuse"
    assert predicted(looped, on=part).speedup < predicted(looped, on=whole).speedup
    assert predicted(looped, on=both).speedup == predicted(looped, on=whole).speedup
    assert "is left out, since" in words(whatif.detail(context_of(looped, on=both)))
    assert "No option of gpuscope whatif" in words(whatif.detail(context_of(looped, on=part)))


def test_a_longer_step_with_more_tokens_shows_as_a_gain(served):
    said = words(whatif.detail(context_of(served, on="", to_batch=64)))
    [step] = predicted(served, to_batch=64).phases.query("phase == 'decode'").itertuples()
    gain = 64 / 4 * step.baseline_unprofiled_ns / step.unprofiled_ns
    assert step.unprofiled_ns > step.baseline_unprofiled_ns and gain > 1
    assert f"Tokens a second for each GPU {gain:.2f}x" in said and "Speedup" not in said
    assert "but it does not fit in memory" in words(whatif.detail(context_of(served, to_batch=60_000)))


def test_each_point_of_the_curve_is_a_what_if_and_memory_ends_it(served):
    times, rates = curve_of(context_of(served, on="fuse", to_context=50_000, to_batch=3))
    band, line, recorded, chosen = times["data"]
    # 3 layers of K and V, with 8 heads of 128 in two bytes, in what 5.6 GB of weights leave of 72 to 78 GB.
    most = times["layout"]["shapes"][0]["x0"]
    assert 66e9 < most * 50_000 * 3 * 2 * 8 * 128 * 2 < 73e9
    assert (recorded["x"], chosen["x"]) == ([4], [3])
    for batch in (1, 3, most, 128):
        told = gpuscope.whatif(served.analysis.recording, fuse=True, to_context=50_000, to_batch=batch)
        [step], place = told.phases.query("phase == 'decode'").itertuples(), line["x"].index(batch)
        shown = band["y"][place], line["y"][place], band["y"][-1 - place]
        assert [ms * 1e6 for ms in shown] == pytest.approx(
            [step.unprofiled_low_ns, step.unprofiled_ns, step.unprofiled_high_ns]
        )
        assert rates["data"][1]["y"][place] == step.tokens_per_gpu_s and told.memory.fits == (batch <= most)


def test_a_file_has_the_curve_at_once(served):
    page = whatif.page(Context(served, {"phase": "decode"}))
    assert len(found(page, Chart)) == 2 and not found(page, Control) and not attributes(page, "data-poll")


def test_a_huge_batch_leaves_the_prefill_step_before_it(served):
    phases = gpuscope.whatif(served.analysis.recording, to_batch=60_000).phases.set_index("phase")
    assert phases.unprofiled_ns["prefill"] == pytest.approx(phases.baseline_unprofiled_ns["prefill"], 0.01)


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("to_batch", "0", "“New batch”: 0 is out of range"),
        ("to_context", "1.5", "“New context” 1.5: it is not a whole number"),
        ("to_parallel", "tp3", "“New layout” tp3"),
        ("to_precision", "fp4", "another GPU with “New GPU”"),
        ("to_gpu", "abacus", "“New GPU” abacus"),
    ],
)
def test_an_error_names_its_field_and_leaves_the_form(served, name, value, said):
    page = whatif.page(context_of(served, **{name: value}))
    assert said in words(page) and "--to-" not in words(page)
    assert {each.name: each.value for each in found(page, Control)}[name] == value


def test_without_a_config_it_says_where_to_give_one(looped):
    page = whatif.page(context_of(looped, to_batch=8))
    assert "the model's sizes are unknown" in words(page) and "to_batch" in [
        c.name for c in found(page, Control)
    ]
    assert any("view=deployment" in each for each in attributes(page, "href"))


def test_a_speedup_beside_recorded_times_says_that_it_is_without_the_profiler(looped):
    shown = predicted(looped, on="fuse")
    said = words(next(whatif.outcome(shown, None)))
    assert "window, as recorded" in said and f"{shown.high:.2f}x, without the profiler" in said
