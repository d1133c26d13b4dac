"""The Layouts view against `gpuscope plan`."""

import inspect
import json
import logging
import re
import shlex
import sys
from dataclasses import replace

import pytest
from dashboard_runs import attributes, context_of, found, words
from layout_runs import SWEEP, benchmarked
from model_configs import MOE
from serving_cases import served
from simulator.requests import Service, recorded
from sketch import DECODE, GEMM, PREFILL, Sketch, queued

import gpuscope
from gpuscope.cli import main
from gpuscope.dashboards.blocks import Chart, Control, Element
from gpuscope.dashboards.library import Library
from gpuscope.dashboards.views import layouts
from gpuscope.dashboards.views.context import Context
from gpuscope.dashboards.views.layouts_answer import answer
from gpuscope.dashboards.views.layouts_question import command_line, planned
from gpuscope.render.planning import report
from gpuscope.render.planning_words import PlanWords
from gpuscope.render.terminal import as_text

SMALL = {"chunk_tokens": "512", "max_batch": "16"}


def opened(paths, **query):
    library = Library(cache=False)
    library.add_paths(paths, lambda each: gpuscope.load(each, cache=False))
    return Context(next(iter(library.runs.values())), query, library)


def trace(folder):
    served([(0, 4), (512, 4), (0, 8), (256, 8), (0, 16)] * 2).write(folder / "rank0.json")
    query = {"workers": "2xtp1", "concurrency": "2,8", "price": "3", "output_tokens": "8", "seed": "5"}
    return opened([folder], **query), [folder]


def two_traces(folder):
    paths = [folder / "prefill.json", folder / "decode.json"]
    for take, (mark, ns) in enumerate(((PREFILL, 9000), (DECODE, 1000))):
        queued([GEMM], steps=4, ns=ns, mark=mark, sketch=Sketch(clock=take * 600_000_000)).write(paths[take])
    query = {"input_tokens": "512", "output_tokens": "4", "layout": "colocated", "gpus": "1"}
    context = opened(paths, **query)
    assert controls(context)["steps_from"].options[""] == "this run and decode.json"
    return context, paths


def benchmarks(folder):
    query = {"measured_gpus": 8, "rate": 20, "fewest_gpus": 1, "ttft_ms": 900, "tpot_ms": 40}
    run = benchmarked(folder)
    return context_of(run, **query, **SMALL), ["--benchmarks", *run.benchmarks]


def trace_and_benchmarks(folder):
    (folder / "trace").mkdir()
    context, paths = trace(folder / "trace")
    context.library.add(run := replace(benchmarked(folder), plan_options={"measured_gpus": 1}))
    assert "with sweep" in controls(context)["steps_from"].options
    (more := folder / "more.csv").write_text(SWEEP)
    query = context.query | {"steps_from": "with sweep", "benchmarks": context.library.add_file(more)}
    given = ["--benchmarks", *run.benchmarks, "--benchmarks", more, "--measured-gpus", 1]
    return replace(context, query=query), [*paths, *given]


def metrics(folder):
    recorded(folder, Service(rate=2, prompt=300, output=20), "sglang", 200)
    return opened([folder], gpus="2", **SMALL), [folder]


def config_and_gpu(folder):
    (config := folder / "config.json").write_text(json.dumps(MOE))
    run = replace(benchmarked(folder), options={"config": config, "gpu": "H100"})
    query = {"steps_from": "model", "workers": "1xtp1", "prefill_workers": "1xtp1", "rate": "2.5"}
    return context_of(run, **query, output_tokens=8), ["--config", config, "--gpu", "H100"]


def controls(context):
    return {control.name: control for control in found(layouts.page(context), Control)}


@pytest.mark.parametrize(
    ("source", "fitted_to"),
    [
        (trace, "trace"),
        (two_traces, "trace"),
        (benchmarks, "benchmarks"),
        (trace_and_benchmarks, "trace and benchmarks"),
        (metrics, "metrics"),
        (config_and_gpu, "roofline"),
    ],
)
def test_the_page_says_what_the_command_does(source, fitted_to, tmp_path, monkeypatch, capsys):
    context, arguments = source(tmp_path)
    for name, value in context.query.items():
        if name not in ("steps_from", "benchmarks"):
            arguments = [*arguments, f"--{name.replace('_', '-')}", *[value] * (name != "fewest_gpus")]
    typed = ["gpuscope", "plan", *map(str, arguments)]
    assert sorted(shlex.split(command_line(context))) == sorted(typed)
    monkeypatch.setattr(logging.getLogger("gpuscope"), "handlers", [])
    monkeypatch.setattr(sys, "argv", [*typed, "--json"])
    with pytest.raises(SystemExit):
        main()
    plan = planned(context)
    assert json.loads(capsys.readouterr().out) == json.loads(json.dumps(plan.to_dict()))
    assert plan.fit.source == fitted_to

    # The frontier is a chart on the page, and a table's marks are tags.
    printed = re.sub(r"Frontier.*?\n\n", "", as_text(report(plan), 2000), flags=re.DOTALL)
    cells = {cell.strip(" *?-") for cell in re.split(r"\n|  +|: ", printed)}
    shown = " ".join(words(card) for card in answer(PlanWords(plan), str) if card)
    assert [cell for cell in cells if cell not in shown] == []
    assert plan.summary in words(layouts.detail(context))


def test_every_input_of_plan_has_one_field_and_those_that_are_set_are_unfolded(tmp_path):
    context = context_of(benchmarked(tmp_path), max_batch=4)
    page = layouts.page(context)
    names = [each.name for each in found(page, Control)] + attributes(page, "data-field")
    wanted = set(inspect.signature(gpuscope.plan).parameters) - {"source", "rules"} | {"steps_from"}
    assert sorted(names) == sorted(wanted)
    unfolded = [each for each in found(page, Element) if "open" in each.attributes]
    assert [words(each.children[0]) for each in unfolded] == ["Workers and the search"]


@pytest.mark.parametrize(
    ("query", "named"),
    [
        ({"gpus": "many"}, "“GPUs” many"),
        ({"prefix_hit": "2"}, "“Cached share of prompts”"),
        ({"fewest_gpus": "1"}, "“Requests a second”"),
        ({"arrivals": "log.csv"}, "no such file"),
        ({"steps_from": "model", "measured_gpus": ""}, "“Model config”"),
    ],
)
def test_errors_name_fields(query, named, tmp_path):
    said = words(layouts.detail(context_of(benchmarked(tmp_path), **{"measured_gpus": 8} | query)))
    assert named in said and "--" not in said


@pytest.fixture(scope="module")
def unsized(tmp_path_factory):
    files = benchmarked(tmp_path_factory.mktemp("sweep")).benchmarks
    return gpuscope.plan(benchmarks=files, gpus=2, tpot_ms=14, chunk_tokens=[512], max_batch=16)


def test_the_terminal_warns_at_once_of_benchmarks_with_no_size(unsized):
    assert "--measured-gpus" in as_text(report(unsized), 2000).splitlines()[1]


def test_a_layout_that_the_verdict_leaves_out_comes_last_and_is_marked(unsized):
    first = unsized.layouts.sort_values("counted", kind="stable")
    plan = replace(unsized, layouts=first)
    assert first.kind.iloc[0] == "shared"
    ranking, frontier = as_text(report(plan), 200).split("Goodput in")[1].split("\n\n")[:2]
    rows = [line.strip() for line in ranking.splitlines()[2 : 2 + len(first)]]
    assert rows[0].startswith(plan.comparison.best) and re.match(r"shared.*\?$", rows[-1])
    assert frontier.splitlines()[-1].startswith("  shared ?")
    charts = [chart for card in answer(PlanWords(plan), str) if card for chart in found(card, Chart)]
    marked = [[line["line"]["dash"] for line in chart.figure["data"]][-2:] for chart in charts]
    assert marked == [["solid", "dot"]] * 2


def test_a_cpu_run_has_ranks_and_no_gpus(unsized):
    plan = replace(unsized, on_cpu=True, notes=())
    shown = " ".join(words(card) for card in answer(PlanWords(plan), str) if card)
    for said in (as_text(report(plan), 2000), shown):
        assert "2 CPU ranks; " in said and "x 1 CPU rank" in said and "GPU" not in said.replace("No GPU", "")
