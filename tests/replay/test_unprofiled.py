"""The step without the profiler, on timelines whose answers can be worked out by hand."""

from dataclasses import replace

import numpy as np
import pytest
from simulator import COSTLY, Loop, serve
from sketch import DECODE, GEMM, US, Sketch, load

import gpuscope
from gpuscope.analysis.intervals import Intervals
from gpuscope.collectors.telemetry.machine_costs import add_to_run
from gpuscope.replay.predict import Predictor
from gpuscope.replay.profiler import Events, Overhead, Prices
from gpuscope.results.recording import predictor_for
from gpuscope.serving.steps import worker_steps
from gpuscope.side_format import MachineCosts


def eager(op_us=0.0, frame_us=0.0, buffer_us=0):
    """Six steps of ten kernels. Each follows 20 us of Python, which holds a view and four frames."""
    s, now = Sketch(), 0
    s.header["synthetic"] = True
    for _ in range(6):
        began = now
        for place in range(10):
            s.span("cpu_op", "aten::slice", now + 1, now + 1 + op_us)
            s.span("cpu_op", "aten::as_strided", now + 1 + op_us / 2, now + 1 + op_us / 2)
            for depth in range(4 if frame_us else 0):
                start = now + 2 + 2 * op_us + depth * frame_us / 2
                s.span("python_function", f"model.py({depth}): f", start, start + (4 - depth) * frame_us)
            now += 20 + 2 * op_us + 4 * frame_us
            call = 6 + op_us + buffer_us * (place == 5)
            if buffer_us and place == 5:
                s.span("overhead", "Activity Buffer Request", now + 1, now + 1 + buffer_us, 0, -1)
            s.kernel(GEMM, now + call + 2, now + call + 5, by=s.call("cudaLaunchKernel", now, now + call))
            now += call
        s.mark(DECODE, began + 0.5, now)
        now += 3 * op_us
    return s


def phase(*sketches):
    (found,) = gpuscope.analyze(load(*sketches)).to_dict()["phases"]
    return found


@pytest.mark.parametrize(
    "costs", [{}, {"op_us": 1}, {"op_us": 3}, {"op_us": 2, "frame_us": 0.5}, {"op_us": 1, "buffer_us": 400}]
)
def test_the_prices_are_read_from_the_trace(costs):
    found = phase(eager(**costs))
    added = 33 * costs.get("op_us", 0) + 40 * costs.get("frame_us", 0) + costs.get("buffer_us", 0)
    assert found["step_ns"] == (260 + added) * US
    assert found["unprofiled_ns"] == pytest.approx(260 * US, abs=10)
    assert found["unprofiled_low_ns"] < found["unprofiled_ns"] < found["unprofiled_high_ns"]


def test_doctors_launch_cost_replaces_the_assumed_one(tmp_path):
    eager(op_us=1).write(tmp_path / "rank0.json")
    # An op with its launch costs 3.5 us more under the profiler, of which the op is 1 us.
    measured = MachineCosts("NVIDIA H100 80GB HBM3", 5_000, 8_500, 9_000, 0, 900)
    add_to_run(measured, tmp_path)
    assert gpuscope.analyze(tmp_path).phases.unprofiled_ns[0] == pytest.approx((260 - 15) * US, abs=10)


def test_a_gain_is_the_same_whatever_the_profiler_cost():
    clean, slowed = (gpuscope.whatif(load(eager(op_us)), cuda_graphs=True) for op_us in (0, 3))
    assert slowed.speedup == pytest.approx(clean.speedup, rel=0.01)
    assert slowed.phases.unprofiled_ns[0] == pytest.approx(clean.phases.unprofiled_ns[0], rel=0.01)
    assert (slowed.baseline_step_ns, slowed.phases.baseline_unprofiled_ns[0]) == (359 * US, 260 * US)


def test_a_gains_range_allows_for_a_quicker_and_a_slower_host():
    # The GPU then sets the pace. The step before is 359 us, less 0.65 to 1.35 times the profiler's 99 us.
    found = gpuscope.whatif(load(eager(op_us=3)), scale={"dense_gemm": 100})
    assert found.low / found.speedup == pytest.approx((359 - 1.35 * 99) / 260, rel=0.005)
    assert found.high / found.speedup == pytest.approx((359 - 0.65 * 99) / 260, rel=0.005)


def test_a_real_profilers_records_also_cost_cache_misses():
    s = eager(op_us=1)
    del s.header["synthetic"]
    # Twenty ops and a mark, which costs three, each take a tenth more than they show.
    assert phase(s)["unprofiled_ns"] == pytest.approx((260 - 2.3) * US, abs=10)


def test_the_profiler_never_takes_a_whole_gap():
    overhead = Overhead(
        Prices(0, 0, 0, 0),
        {1: [Events(100, np.arange(0, 1_000, 10))]},
        Intervals.union(*[np.zeros(0, int)] * 2),
    )
    assert overhead.between(np.array([1, 1]), np.array([0, 990]), np.array([500, 2_000])).tolist() == [
        450,
        50,
    ]


def test_a_predictor_can_take_the_trace_as_recorded():
    predictor = predictor_for(load(eager(op_us=3)), "steps")
    assert Predictor(predictor.job, predictor.window, profiler=0).baseline == predictor.recorded


def test_diff_warns_of_different_profiler_costs():
    def warnings(before, after):
        health = gpuscope.diff(load(before), load(after)).health
        return list(health.message[health.code == "different_profiler_costs"])

    (message,) = warnings(eager(1), eager(2, 0.5))
    assert "adds about 33.0 us to a decode step before, and 86.0 us after" in message
    assert not warnings(eager(2, 0.5), eager(2, 0.5))


def test_the_planner_starts_from_the_step_without_the_profiler(tmp_path):
    loop = Loop(
        graphs=None,
        gpu=0.05,
        prompt=512,
        waves=3,
        steps=6,
        profiler=replace(COSTLY, op_ns=4_000, call_ns=4_000),
    )
    profiled, plain = serve(loop), serve(loop.unprofiled())
    assert profiled.phase_ns() > 1.5 * plain.phase_ns()
    steps = worker_steps(predictor_for(gpuscope.load(profiled.write(tmp_path)), "steps"))
    assert sorted(steps.ns[steps.decodes])[9] == pytest.approx(plain.phase_ns(), rel=0.1)


def test_a_graph_that_is_fed_node_by_node_loses_the_gaps():
    s = Sketch()
    for step in range(4):
        now = 5_000 * step
        s.mark(DECODE, now, now + 4_001)
        graph = s.call("hipGraphLaunch", now + 1, now + 4_000)
        for node in range(20):
            s.kernel(GEMM, now + 10 + 200 * node, now + 110 + 200 * node, by=graph)
        s.call("hipStreamSynchronize", now + 4_002, now + 4_004)
    # Twenty nodes of 100 us with the usual gaps, and then 1 ms of Python.
    assert phase(s)["unprofiled_ns"] == pytest.approx((2_000 + 19 * 2.1 + 1_000) * US, rel=0.01)


def test_a_wait_for_a_peer_out_of_view_holds_that_peers_profiler(tmp_path):
    loop = Loop(graphs=None, gpu=0.05, ranks=2, steps=8, profiler=replace(COSTLY, op_ns=4_000, call_ns=4_000))
    served = serve(loop)
    found = gpuscope.analyze(served.write(tmp_path)[0]).phases
    assert found.unprofiled_ns[0] == pytest.approx(serve(loop.unprofiled()).phase_ns(), rel=0.05)


def test_most_kernels_missing_means_no_verdict():
    s = eager()
    for place in range(100):
        s.call("cudaLaunchKernel", 5_000 + 2 * place, 5_001 + 2 * place)
    analysis = gpuscope.analyze(load(s))
    assert (analysis.phases.bound[0], analysis.recommendations) == (None, ())
    assert "Most kernels are missing, so there is no verdict" in " ".join(repr(analysis).split())
