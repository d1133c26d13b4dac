"""A deployment from the URL gives what the same options give on the command line."""

import json
import threading

import pytest
from dashboard_runs import found, words
from model_configs import MOE
from typer.testing import CliRunner

import gpuscope
from gpuscope.cli import app
from gpuscope.dashboards import corrections, server
from gpuscope.dashboards.blocks import Control
from gpuscope.dashboards.corrections import corrected
from gpuscope.dashboards.library import Library
from gpuscope.dashboards.views import VIEWS, draw, layouts_question
from gpuscope.dashboards.views.context import Context
from gpuscope.samples import samples

SAMPLE = samples()["synthetic-moe-decode"]


def printed(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


@pytest.fixture
def started(monkeypatch):
    """The library that `gpuscope dashboard` would serve."""

    def start(*arguments):
        served = []

        def listen(library, *_):
            served.append(library)
            raise KeyboardInterrupt

        monkeypatch.setattr(server, "listen", listen)
        monkeypatch.setattr("signal.signal", lambda *_: None)
        CliRunner().invoke(app, ["dashboard", *map(str, arguments)], catch_exceptions=False)
        return served[0]

    return start


@pytest.fixture(scope="module")
def own():
    library = Library()
    library.add_paths([SAMPLE], gpuscope.load)
    return library


def shown(library, view, patience_s=None, **query):
    run = corrected(library.find(None), query, library, patience_s)
    return draw(VIEWS[view], Context(run, query, library))


def test_the_url_goes_over_the_command_line_and_leaves_the_run_as_it_was(started):
    library = started(SAMPLE, "--gpu", "A100", "--precision", "fp8", "--window", "all")
    run, query = library.find(None), {"gpu": "B200", "parallel": "dp2ep2", "context": "900"}
    changed = corrected(run, query, library)
    flags = [word for name, value in query.items() for word in (f"--{name}", value)]
    expected = printed("analyze", SAMPLE, "--precision", "fp8", "--window", "all", *flags)
    assert json.loads(json.dumps(changed.analysis.to_dict())) == expected
    assert changed.options == query | {"context": 900, "precision": "fp8"}
    assert corrected(run, query, library) is changed and corrected(run, {"gpu": ""}, library) is run
    assert run.analysis.deployment["gpu"].startswith("A100") and library.runs["cpu-moe-serving"].options == {}


def test_a_config_and_separate_phases_give_the_command_lines_results(corpus, started):
    decode, prefill = (corpus / f"moe/vllm-olmoe-rtxpro6000/{each}.json.gz" for each in ("decode", "prefill"))
    library, config = started(decode, prefill), corpus / "models/OLMoE-1B-7B"
    query = {"config": library.add_file(config), "gpu": "H100", "workers": "1xtp1", "concurrency": "2"}
    run, flags = corrected(library.runs[decode.name], query, library), ["--config", config, "--gpu", "H100"]
    assert json.loads(json.dumps(run.analysis.to_dict())) == printed("analyze", decode, *flags)
    expected = printed("plan", decode, prefill, *flags, "--workers", "1xtp1", "--concurrency", "2")
    assert (
        json.loads(json.dumps(layouts_question.planned(Context(run, query, library)).to_dict())) == expected
    )


def test_an_eager_and_a_graphed_trace_are_two_runs_and_can_be_paired(corpus, started):
    folder = corpus / "pairs/mlp-eager-vs-cudagraph-rtx5080"
    eager, graphed = folder / "eager.json.gz", folder / "full_graph.json.gz"
    library = started(eager, graphed)
    assert [run.paths for run in library.runs.values() if not run.sample] == [[eager], [graphed]]
    run = corrected(library.runs[graphed.name], {"eager": library.add_file(eager)}, library)
    assert json.loads(json.dumps(run.analysis.to_dict())) == printed("analyze", graphed, "--eager", eager)


def test_a_config_and_a_gpu_alone_open_layouts(started, tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(MOE))
    library = started("--config", config, "--gpu", "H100")
    assert library.find(None).first_view == "layouts"
    assert "GPU B200 given by you" in words(shown(library, "deployment", gpu="B200"))


def test_facts_have_their_sources_and_conflicts_name_fields(own):
    said = words(shown(own, "deployment", gpu="B200"))
    assert "“GPU” says B200, but the trace was recorded on H100" in said and "Model unknown" in said
    report = draw(VIEWS["deployment"], Context(own.find(None)))
    assert "GPU H100 SXM the trace" in words(report) and not found(report, Control)


@pytest.mark.parametrize(
    ("query", "error"),
    [
        ({"gpu": "abacus"}, "“GPU” abacus: there is no such GPU"),
        ({"context": "many"}, "“Mean context” many: it is not a whole number"),
        ({"config": str(SAMPLE)}, "this dashboard has no such file"),
        ({"config": "config.json"}, "config.json: it has 1 layer, but the trace's steps run 12"),
    ],
)
def test_a_bad_value_leaves_the_form_and_stops_the_other_views(own, tmp_path, query, error):
    (config := tmp_path / "config.json").write_text(json.dumps(MOE | {"num_hidden_layers": 1}))
    own.files["config.json"] = config
    page = shown(own, "deployment", **query)
    assert error in words(page) and len(found(page, Control)) == 6
    assert error in (said := words(shown(own, "overview", **query))) and said.endswith("Correct it")


def test_a_slow_analysis_does_not_hold_up_the_page(own, monkeypatch):
    go = threading.Event()
    monkeypatch.setattr(corrections, "analyze", lambda *_, **__: go.wait() and own.find(None).analysis)
    page, other = (shown(own, view, 0, context="77") for view in ("deployment", "overview"))
    go.set()
    assert "Analysing again" in words(page) and found(page, Control) and "Analysing" in words(other)
    assert "In force" in words(shown(own, "deployment", context="77"))
