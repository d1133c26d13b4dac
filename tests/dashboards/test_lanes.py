"""Tracks, and what is left of them on a screen."""

import numpy as np
import pytest
from dashboard_runs import context_of, run_of, words
from hypothesis import given
from hypothesis import strategies as st
from sketch import ALL_REDUCE, ATTENTION, EXPERTS, GEMM, NORM, US, Sketch, queued

from gpuscope.dashboards import distributions
from gpuscope.dashboards.timeline.lanes import SHADES, Slices, Track
from gpuscope.dashboards.timeline.visible import Highlight, Viewport, peaks, visible
from gpuscope.dashboards.views import selection, timeline
from gpuscope.replay.edges import Link


def track_of(*spans):
    start, end, shade = np.array(spans).T
    return Track(
        "device", "", Slices.of(len(spans), start=start, end=end, shade=shade, op=range(len(spans))), []
    )


def test_a_column_takes_the_shade_with_the_most_time_and_says_how_full_it_is():
    track = track_of((0, 4, 1), (4, 7, 2), (7, 10, 2), (10, 15, 3), (20, 40, 4))
    seen = visible(track, Viewport(0, 50, 5), most=1)
    assert seen.slices.start.tolist() == [20]
    assert seen.merged.shade[:2].tolist() == [2, 3]
    assert seen.merged.cover == pytest.approx([1, 0.5, 0, 0, 0], abs=1e-4)


def test_a_match_shows_however_short_it_is():
    track = track_of((0, 90, 1), (90, 90, 2), (100, 150, 1))
    highlight = Highlight(np.array([False, True, False]), np.zeros(0, bool))
    merged = visible(track, Viewport(0, 200, 2), 0, highlight).merged
    assert (merged.shade.tolist(), merged.lit.tolist()) == ([2, 1], [True, False])


@given(st.lists(st.integers(0, 300), min_size=4, max_size=80), st.integers(0, 900), st.integers(0, 5))
def test_merging_loses_no_time(lengths, start, most):
    edges = np.cumsum(lengths[: len(lengths) // 2 * 2]).reshape(-1, 2)
    viewport = Viewport(start, start + 2_000, 16)
    seen = visible(track_of(*((a, b, a % 3) for a, b in edges)), viewport, most)
    kept = (viewport.place(seen.slices.end) - viewport.place(seen.slices.start)).sum()
    merged = seen.merged.cover.sum() if seen.merged else 0
    assert len(seen.slices) <= most
    assert kept + merged == pytest.approx(np.diff(edges.clip(start, start + 2_000)).sum() / 125, abs=1e-3)


def test_readings_keep_their_peaks():
    times, values = peaks(np.arange(0, 100, 5), np.arange(20.0) % 7, Viewport(20, 60, 2))
    assert (times.tolist(), values.tolist()) == ([20, 40, 60], [6, 4, 6])


def test_a_scene_stays_small_however_much_is_in_view():
    context = context_of(run_of(queued([GEMM, NORM], steps=3_000, ns=5)), step="all", columns=500)
    tracks = timeline.scene(context)["tracks"]
    assert sum(len(track["start"]) for track in tracks) < 100
    assert tracks[0]["merged"] and tracks[-1]["merged"]


def test_the_streams_of_a_replayed_graph_are_packed_into_few_rows():
    sketch = Sketch()
    for stream in range(40):
        sketch.kernel(GEMM, 100 + 10 * stream, 109 + 10 * stream, stream, stream=stream)
    sketch.kernel(NORM, 105, 107, 50, stream=99)
    rows = [t for t in run_of(sketch).inspector.lanes.of_rank(0, True) if t.kind == "device"]
    assert [(t.title, len(t.slices)) for t in rows] == [("41 streams, row 1", 40), ("41 streams, row 2", 1)]


def two_streams():
    sketch = Sketch()
    sketch.kernel(GEMM, 10, 200, 0)
    sketch.kernel(NORM, 201, 300, 2)
    sketch.kernel(ALL_REDUCE, 302, 500, 4, stream=9)
    sketch.kernel(ATTENTION, 905, 950, 900)
    return sketch


def test_each_op_says_why_it_started_then():
    run = run_of(two_streams(), window="all")
    reasons = [run.inspector.reason(op) for op in range(4)]
    assert [(each.link, each.op, each.delay_ns / US) for each in reasons] == [
        (Link.LAUNCH, None, 10),
        (Link.STREAM, 0, 1),
        (Link.INFERRED, 1, 2),
        (Link.LAUNCH, None, 5),
    ]
    assert "That it waited for it is inferred" in words(selection.panel(context_of(run, op=2)))
    assert "idle for 400 us" in words(selection.panel(context_of(run, op=3)))


def test_the_path_is_drawn_on_the_tracks_that_it_runs_through():
    sketch = two_streams()
    del sketch.events[-2:]
    scene = timeline.scene(context_of(run_of(sketch, window="all")))
    trail, titles = scene["trail"], [track["title"] for track in scene["tracks"]]
    assert [titles[track] for track in trail["track"]] == ["stream 7", "stream 9"]
    assert (trail["start"], trail["end"]) == ([10 * US, 300 * US], [300 * US, 500 * US])
    shades = [SHADES[shade] for shade in scene["tracks"][0]["shade"]]
    assert shades == ["compute", "launch", "compute", "launch", "communication"]


def test_a_collective_names_its_last_rank():
    ranks = Sketch(0, 2), Sketch(1, 2)
    for sketch, start in zip(ranks, (10, 310), strict=True):
        sketch.kernel(ALL_REDUCE, start, 400, start - 5)
    assert "waited 300 us for rank 1" in words(selection.panel(context_of(run_of(*ranks), op=0)))


def test_search_finds_names_in_any_case_and_roles():
    inspector = run_of(two_streams()).inspector
    for text, ops in (("RMS_norm", [1]), ("communication", [2]), ("(", []), ("_kernel", [1, 3])):
        assert np.flatnonzero(inspector.search(text).ops).tolist() == ops


def test_search_finds_the_ops_under_a_parent_range():
    sketch = Sketch()
    sketch.mark("outer", 0, 50)
    sketch.mark("inner", 10, 30)
    for launch in (5, 20, 60):
        sketch.kernel(GEMM, launch + 100, launch + 110, launch)
    assert np.flatnonzero(run_of(sketch).inspector.search("outer").ops).tolist() == [0, 1]


def test_queue_depth_counts_what_is_launched_and_not_done():
    inspector = run_of(two_streams()).inspector
    start = inspector.lanes.origin
    depth = distributions.queue_depth(inspector, start + 25 * US, start + 925 * US, 5)
    assert depth["ops"].tolist() == [3, 2, 1, 0, 1]


def test_the_histogram_has_an_edge_where_kernels_stop_being_short():
    sketch = queued([GEMM], ns=10)
    sketch.kernel(NORM, 50, 59.999, 30)
    bins = distributions.kernel_durations(run_of(sketch).inspector, np.arange(2))
    assert bins[["to_ns", "count", "total_ns"]].to_numpy().tolist() == [
        [10_000, 1, 9_999],
        [15_849, 1, 10_000],
    ]


def test_a_layer_is_the_mean_over_steps():
    inspector = run_of(queued([NORM, GEMM, ATTENTION, EXPERTS, EXPERTS] * 2, steps=3)).inspector
    table = distributions.layer_roles(inspector, distributions.ops_in(inspector, "decode"))
    assert table[table["role"] == "expert_gemm"]["ns"].tolist() == [200 * US] * 2
