"""What each view says, without a browser."""

import csv
import io
import itertools
import re
from urllib.parse import parse_qsl

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import pytest
from dashboard_runs import (
    FORMULA,
    MARKUP,
    attributes,
    both_phases,
    context_of,
    found,
    run_of,
    words,
    write_experiment,
)
from distortions import burst
from simulator import COSTLY, Loop, Stall, serve
from sketch import DECODE, GEMM, PREFILL, Sketch, load, load_run, queued

import gpuscope
from gpuscope.dashboards import palette
from gpuscope.dashboards.blocks import Chart, Control
from gpuscope.dashboards.components import as_component
from gpuscope.dashboards.library import Library, Run
from gpuscope.dashboards.markup import as_html
from gpuscope.dashboards.report import write_report
from gpuscope.dashboards.tables import as_csv
from gpuscope.dashboards.timeline.inspection import Inspector
from gpuscope.dashboards.timeline.lanes import SHADES
from gpuscope.dashboards.views import VIEWS, draw, timeline
from gpuscope.dashboards.views.context import Context
from gpuscope.dashboards.views.headline import usual_use
from gpuscope.results.analysis import proposals_of
from gpuscope.units import duration


def page(library, run, view, detail=False, **query):
    context = Context(library.runs[run], {"view": view, **query}, library)
    return draw(VIEWS[view], context, VIEWS[view].detail if detail else None)


def draw_all(run):
    context = context_of(run, gpus=1)
    for view in VIEWS.values():
        for block in (draw(view, context), draw(view, context, view.detail)):
            as_component(block)
            assert not re.search(r"\b(nan|None)\b|<NA>", words(block))


@pytest.mark.parametrize("view", VIEWS)
def test_figures_are_valid_and_their_axes_are_named(library, view):
    blocks = [
        page(library, run, view, view == "layouts", gpus="2") for run in ("eager", "phases", "experiment")
    ]
    assert all(words(block) for block in blocks)
    for chart in (chart for block in blocks for chart in found(block, Chart)):
        layout = go.Figure(chart.figure).layout
        assert layout.xaxis.title.text and (
            layout.yaxis.title.text or chart.figure["data"][0]["orientation"] == "h"
        )


def odd_traces():
    no_launch, instant, host_only, cpu = Sketch(), Sketch(), Sketch(), Sketch(gpu=False)
    no_launch.kernel(GEMM, 5, 50)
    instant.kernel(GEMM, 5, 5, 0)
    host_only.call("cudaGetDevice", 0, 5)
    cpu.mark(DECODE, 0, 100)
    cpu.span("cpu_op", "aten::mm", 10, 90)
    return {
        "no_launch": no_launch,
        "instant": instant,
        "host_only": host_only,
        "cpu": cpu,
        "phases": both_phases(),
    }


@pytest.mark.parametrize(("name", "window"), [*((name, "steps") for name in odd_traces()), ("phases", "all")])
def test_odd_traces_draw_in_every_view_and_as_a_report(name, window, tmp_path):
    run = run_of(odd_traces()[name], window=window)
    draw_all(run)
    write_report(run.analysis, tmp_path / "report.html")
    assert "<h1>" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("name", ["moe/sglang-qwen3-30b-a3b-decode", "multirank/dlrm-8xv100-complete"])
def test_real_traces_draw(corpus, name):
    draw_all(Run.of(gpuscope.analyze(corpus / name)))


def test_the_overview_gives_the_terminals_verdict_and_labels_what_is_synthetic(library):
    analysis, said = library.runs["eager"].analysis, words(page(library, "eager", "overview"))
    verdict = " ".join(repr(analysis).split()).removeprefix("[synthetic] ").partition(" path.")[0]
    times, _, pace = verdict.partition(" It is ")
    assert times in said and f"A decode step is {pace}" in said and "synthetic" in said
    assert f"{analysis.recommendations[0].speedup:.2f}x" in said


def overview_of(run):
    shown = Run.of(gpuscope.analyze(load_run(run)))
    draw_all(shown)
    return shown.analysis, words(draw(VIEWS["overview"], context_of(shown)))


def test_the_tiles_give_the_step_with_and_without_the_profiler():
    analysis, said = overview_of(serve(Loop(graphs=None, stacks=True, profiler=COSTLY, steps=4)))
    recorded, bare = (duration(analysis.phases[key][0]) for key in ("step_ns", "unprofiled_ns"))
    assert recorded != bare
    assert f"Median decode step {recorded}" in said and f"Without the profiler {bare}" in said


def test_the_overview_shows_outliers_pauses_and_bubbles():
    loop = Loop(prompt=2048, waves=3, steps=6, pause_ns=300_000_000, stalls=(Stall("host", 20_000_000),))
    analysis, said = overview_of(serve(loop))
    assert re.search(r"Outliers .* decode step 4 2\d.\d ms", said) and "in 2 pauses" in said
    assert "in 2 pauses" in analysis._repr_html_()
    assert re.search(r"Bubble rank 0 .* rank 1 .*work at a time", overview_of(serve(Loop(stages=2)))[1])


@pytest.mark.parametrize("kind", ["host", "collective"])
def test_one_stall_moves_no_tile(kind):
    def tiles(*stalls):
        use = usual_use(Inspector(gpuscope.analyze(load_run(serve(Loop(ranks=2, stalls=stalls))))), "decode")
        return [use.busy, use.exposed]

    assert tiles(Stall(kind, 500_000_000)) == pytest.approx(tiles(), rel=0.05)


def test_withheld_times_draw_in_every_view():
    said = overview_of(burst(serve(Loop()), range(12)))[1]
    assert "timestamps cannot be true" in said and "Median" not in said


def test_a_phase_that_only_another_worker_runs_draws():
    prefiller = queued([GEMM], steps=3, ns=900, mark=PREFILL, sketch=Sketch(0, 2))
    context = context_of(run_of(prefiller, queued([GEMM], steps=3, sketch=Sketch(1, 2))), phase="decode")
    pages = {name: words(draw(view, context)) for name, view in VIEWS.items()}
    assert "A decode step takes 101 us" in pages["overview"]


def test_each_phase_has_its_own_figures(library):
    assert "A prefill step takes 7.24 ms" in words(page(library, "phases", "overview"))
    assert "A decode step takes 838 us" in words(page(library, "phases", "overview", phase="decode"))


def test_each_piece_of_evidence_leads_to_its_own_ops(library):
    run = library.runs["eager"]
    fusion = [proposal.kind for proposal in proposals_of(run.analysis)].index("fusion")
    links = attributes(page(library, "eager", "whatif", True, on=str(fusion)), "href")
    ops = [timeline.scene(Context(run, dict(parse_qsl(url[1:])), library))["selected"]["op"] for url in links]
    places = proposals_of(run.analysis)[fusion].places
    assert len(ops) == len(places) > 1 and all(op in place for op, place in zip(ops, places, strict=True))


def test_nvml_and_routing_show_where_they_were_recorded(library):
    gauges = timeline.scene(context_of(library.runs["eager"], step="all"))["gauges"]
    assert [(each["unit"], max(each["values"])) for each in gauges if each["rank"] == 0] == [
        ("%", 40),
        ("W", 495),
    ]
    traces = [
        trace for chart in found(page(library, "eager", "moe"), Chart) for trace in chart.figure["data"]
    ]
    [cells] = [trace["z"] for trace in traces if trace["type"] == "heatmap"]
    assert cells[0][2:4] == pytest.approx([2 / 3, 6])


def test_a_view_with_no_data_says_how_to_record_it(library):
    assert "gpuscope.record_routing" in words(page(library, "graphed", "moe"))
    assert "whose shapes were recorded" in words(page(library, "graphed", "launches"))
    assert "prefill" in words(page(library, "graphed", "layouts", True))
    alone = context_of(run_of(queued([GEMM])))
    assert "gpuscope interference" in words(draw(VIEWS["sharing"], alone))
    assert "add a recording" in words(draw(VIEWS["compare"], alone))


def test_the_sweep_and_the_matrix_show_the_measured_slowdowns(library):
    matrix, sweep = (chart.figure["data"] for chart in found(page(library, "experiment", "sharing"), Chart))
    assert (sweep[0]["x"], sweep[0]["y"], sweep[1]["y"]) == ([25, 50, 75], [3, 1.7, 1.2], [1.1, 1.3, 2.5])
    assert matrix[0]["z"] == [[3, None], [None, 1.1]]


def test_compare_draws_a_step_of_the_phase_that_both_runs_have(library, monkeypatch):
    drawn, typical = [], Inspector.typical_step
    monkeypatch.setattr(
        Inspector, "typical_step", lambda own, phase: drawn.append(phase) or typical(own, phase)
    )
    page(library, "phases", "compare", after="eager", phase="prefill")
    assert drawn == ["decode", "decode"]


def test_layout_inputs_reach_the_planner(library):
    said = words(page(library, "phases", "layouts", True, gpus="1", ttft_ms="90", link_gbps="12.5"))
    assert "1 GPU; " in said and "TTFT 90.0 ms" in said and "--link-gbps 12.5" in said
    assert "out of range" in words(page(library, "phases", "layouts", True, gpus="-3"))


@pytest.mark.parametrize("value", ["", "-1", "nan", "1e400", "99999999", "1.5", MARKUP])
def test_a_stale_or_mistyped_url_still_draws(library, value):
    names = "op step layer from to columns unfold evidence line find on link phase kernel after arrangement"
    names += " host near"
    for view in ("timeline", "whatif", "compare", "sharing"):
        assert found(page(library, "eager", view, **dict.fromkeys(names.split(), value)), Control)


def test_names_stay_text_in_pages_and_figures(library, tmp_path):
    for view in VIEWS:
        assert "<img" not in as_html(page(library, "hostile", view, op="0", kernel=MARKUP, find=MARKUP))
    others = Library()
    others.add_paths([write_experiment(tmp_path / "experiment", (MARKUP, "decode"))], gpuscope.load)
    charts = found(page(others, "experiment", "sharing"), Chart)
    assert len(charts) == 2 and not any("<img" in str(chart.figure) for chart in charts)


def test_csv_cells_cannot_be_formulas_and_numbers_stay_numbers():
    frame = pd.DataFrame(
        {"name": [FORMULA, "\t@x", "a\nb", None], "ns": pd.array([-5, None, 2**60 + 1, 0], "Int64")}
    )
    rows = list(csv.reader(io.StringIO(as_csv(frame))))
    assert rows[1:] == [[f"'{FORMULA}", "-5"], ["'\\t@x", ""], ["a\\nb", str(2**60 + 1)], ["", "0"]]


def test_results_render_in_a_notebook_with_no_script(library):
    before, after = (library.runs[name].analysis for name in ("eager", "graphed"))
    shown = [
        before,
        gpuscope.whatif(before.recording, fuse=True),
        gpuscope.diff(before.recording, after.recording),
    ]
    for result, expected in zip(shown, ("host-bound", "Speedup", "as fast"), strict=True):
        html = result._repr_html_()
        assert expected in html and "synthetic" in html and "<script" not in html and "data-scene" not in html
    assert "no GPU work" in gpuscope.analyze(load(odd_traces()["host_only"]))._repr_html_()


# Machado, Oliveira and Fernandes (2009), at full severity, in linear RGB.
BLINDNESS = {
    "none": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}
MAIN_ROLES = ("attention", "expert_gemm", "dense_gemm", "communication", "router", "norm", "unpermute")


def lab(colour, blindness):
    linear = (np.array(list(bytes.fromhex(colour[1:]))) / 255) ** 2.2
    to_xyz = np.array([[0.434, 0.376, 0.190], [0.213, 0.715, 0.072], [0.018, 0.109, 0.873]])
    x, y, z = np.cbrt(to_xyz @ (blindness @ linear).clip(0, 1))
    return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])


@pytest.mark.parametrize("kind", BLINDNESS)
def test_causes_and_main_roles_stay_apart_for_colour_blind_readers(kind):
    close = [
        pair
        for names in (palette.MEANINGS, MAIN_ROLES)
        for pair in itertools.combinations(names, 2)
        if np.linalg.norm(np.subtract(*(lab(palette.colour(name), BLINDNESS[kind]) for name in pair))) < 12
    ]
    assert close == []


def test_everything_has_a_colour_of_its_own():
    assert len({palette.colour(shade) for shade in SHADES}) == len(SHADES) - 1  # copy is memory
