"""Predictions against a simulation of the change itself."""

from dataclasses import replace

import pytest
from simulator import COSTLY, H100, MI300X, Loop


def test_halved_experts_gain_what_they_do_in_the_simulator(record, random_loop):
    run = record(random_loop)
    found = run.whatif(scale={"expert_gemm": 0.5})["speedup"]
    assert found == pytest.approx(run.true_speedup(scale={"expert_gemm": 0.5}), rel=0.04), random_loop


@pytest.mark.parametrize("machine", [H100, MI300X], ids=str)
@pytest.mark.parametrize("scheduling", ["sync", "overlap", "async"])
@pytest.mark.parametrize("factor", [0.2, 1.6])
def test_scaled_experts_gain_only_until_the_host_sets_the_pace(record, machine, scheduling, factor):
    run = record(Loop(machine, scheduling, layers=3, gpu=2, schedule_ns=1_200_000, profiler=COSTLY))
    found = run.whatif(scale={"expert_gemm": factor})["speedup"]
    assert found == pytest.approx(run.true_speedup(scale={"expert_gemm": factor}), rel=0.04)


def check_unprofiled(run):
    name = "verify" if run.served.of_phase("verify") else "decode"
    found, truth = run.phases.get(name) or run.main, run.unprofiled.phase_ns(name)
    assert found["unprofiled_ns"] == pytest.approx(truth, rel=0.1), run.served.loop
    # Medians over a few steps differ a little with the steps that they take.
    assert 0.99 * found["unprofiled_low_ns"] <= truth <= 1.01 * found["unprofiled_high_ns"], run.served.loop


def test_the_step_without_the_profiler(record, random_loop):
    check_unprofiled(record(random_loop))


@pytest.mark.parametrize("machine", [H100, MI300X], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"graphs": None},
        {"graphs": None, "stacks": True},
        {"graphs": "piecewise", "stacks": True},
        {"layers": 16, "profiler": replace(COSTLY, node_ns=2_800)},
    ],
    ids=["eager", "eager_stacks", "piecewise_stacks", "large_graph"],
)
def test_the_step_without_the_profiler_where_the_profiler_sets_the_pace(record, machine, options):
    run = record(Loop(machine, **{"gpu": 0.1, "layers": 4, "steps": 6, "profiler": COSTLY} | options))
    assert run.served.phase_ns() > 1.1 * run.unprofiled.phase_ns()
    check_unprofiled(run)
