"""The panels beside the timeline, and where its boxes say that the view is."""

import numpy as np
import pytest
from dashboard_runs import context_of, run_of, words
from sketch import ATTENTION, DECODE, EXPERTS, GEMM, NORM, US, Sketch, queued

from gpuscope.dashboards.views import picks, selection, timeline
from gpuscope.results.analysis import proposals_of
from gpuscope.units import duration

OUTER, INNER = "serve.py(1): step", "serve.py(9): prepare"


@pytest.fixture(scope="module")
def slow_host():
    """Each step of 1 ms calls `prepare` twice for 300 us. The second launches a GEMM of 20 us."""
    sketch = Sketch()
    for now in range(0, 5000, 1000):
        sketch.mark(DECODE, now, now + 990)
        sketch.span("python_function", OUTER, now + 1, now + 981)
        for start in (100, 500):
            sketch.span("python_function", INNER, now + start, now + start + 300)
        sketch.span("cpu_op", "aten::add", now + 110, now + 120)
        sketch.span("cpu_op", "aten::addmm", now + 690, now + 720)
        sketch.kernel(NORM, now + 20, now + 30, now + 10)
        sketch.kernel(GEMM, now + 710, now + 730, now + 700)
        sketch.kernel(ATTENTION, now + 985, now + 995, now + 979)
    return run_of(sketch)


def said(run, **query):
    return words(selection.panel(context_of(run, **query)))


def test_a_frame_has_its_count_and_times_for_a_step_and_for_the_trace(slow_host):
    inner = said(slow_host, find=INNER)
    assert "Count 2 10 Total time 600 us 3.00 ms Self time 600 us 3.00 ms" in inner
    assert "Ops launched 1 5 Their time 20.0 us 100 us" in inner and "Total, as recorded 600 us" in inner
    outer = said(slow_host, find=OUTER)
    assert "Count 1 5 Total time 980 us 4.90 ms Self time 380 us 1.90 ms Ops launched 3 15" in outer


def test_a_frame_has_the_figure_that_the_overview_has(slow_host):
    part = slow_host.analysis.by_phase["decode"]
    ns = part.unprofiled_path.host_frames.set_index("name")["ns"][INNER] / part.typical_steps
    assert f"Self, without the profiler {duration(ns)}" in said(slow_host, find=INNER)


def test_a_whole_name_finds_itself_and_a_part_lists_the_names(slow_host):
    assert "Total time 10.0 us 50.0 us" in said(slow_host, find="aten::add")
    assert "It launches nothing" in said(slow_host, find="aten::add")
    assert "aten::addmm 150 us aten::add 50.0 us" in said(slow_host, find="aten::ad")


def test_the_nearest_occurrence_is_selected_with_its_own_times(slow_host):
    query = {"find": INNER, "near": 2_850 * US}
    assert "Occurrence 6 of 10" in said(slow_host, **query) and "Total time 300 us" in said(
        slow_host, **query
    )
    selected = timeline.scene(context_of(slow_host, **query))["selected"]
    assert (selected["start"], selected["end"]) == (2_490 * US, 2_790 * US)  # zero is the first launch


def test_a_function_that_calls_itself_counts_its_time_once():
    sketch = Sketch()
    sketch.span("python_function", INNER, 0, 100)
    sketch.span("python_function", INNER, 10, 60)
    sketch.kernel(GEMM, 30, 40, 20)
    assert "Total time 100 us Self time 100 us Ops launched 1" in said(run_of(sketch), find=INNER)


def test_an_op_says_when_the_host_time_before_it_is_on_the_path(slow_host):
    panel = said(slow_host, op=4)
    assert "not on it itself" in panel and "host's time before it, and not the op itself: 689 us" in panel
    assert f"501 us of that is in {INNER}" in panel  # with the launch call
    assert "host's time" not in said(run_of(queued([GEMM] * 3, steps=3)), op=4)


def test_evidence_shows_every_chain_and_each_by_itself(library):
    run = library.runs["eager"]
    place, fusion = next((i, p) for i, p in enumerate(proposals_of(run.analysis)) if p.kind == "fusion")
    chains = [*fusion.places, *fusion.more.values()]
    assert f"Fuse {len(chains)} kernel chains" == fusion.title

    def lit(**query):
        return np.flatnonzero(picks.highlight_of(context_of(run, evidence=place, **query)).ops).tolist()

    assert lit() == np.unique(np.concatenate(chains)).tolist()
    assert [lit(line=line) for line in range(len(chains))] == [sorted(chain) for chain in chains]


@pytest.mark.parametrize(
    ("query", "step", "layer"),
    [
        ({"step": 1}, "1", "all"),
        ({"step": 2, "layer": 1}, "2", "1"),
        ({"step": "all"}, "all", "all"),
        ({"op": 14}, "1", "1"),
        ({"step": 0, "from": 1_800 * US, "to": 1_900 * US}, "2", "0"),
        ({"op": 0, "from": 1_800 * US, "to": 1_900 * US}, "2", "0"),
        ({"from": 500 * US, "to": 3_000 * US}, "several", "all"),
    ],
)
def test_the_boxes_name_what_is_in_view(query, step, layer):
    run = run_of(queued([NORM, GEMM, ATTENTION, EXPERTS] * 2, steps=5))
    found = timeline.scene(context_of(run, **query))["whereabouts"]
    assert (found["step"], found["layer"]) == (step, layer)
