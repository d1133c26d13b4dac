"""Costs that are paid once set no step time, and get no advice."""

import pytest
from sketch import ATTENTION, DECODE, GEMM, NORM, PREFILL, US, Sketch, analyze

LAYER = [NORM, GEMM, ATTENTION, GEMM]


def run(marks, stalls):
    """Steps of six layers. `stalls(step, place, first)` is the host's time in a GEMM before it launches."""
    s, now, seen = Sketch(), 0, set()
    for step, mark in enumerate(marks):
        start = now
        for place, name in enumerate(LAYER * 6):
            shape = (512 if mark == PREFILL else 8, 1024 * (place % 4))
            wait = stalls(step, place, shape not in seen) if name == GEMM else 0
            seen.add(shape)
            if name == GEMM:
                s.span("cpu_op", "aten::mm", now + 1, now + wait + 6, **{"Input Dims": [list(shape)]})
            s.kernel(name, now + wait + 5, now + wait + 48, now + wait + 2)
            now += wait + 50
        s.mark(mark, start, now - 1)
    return analyze(s, window="steps")


def kinds(result):
    return [each.kind for each in result.recommendations]


def test_the_first_call_of_each_shape_is_no_stall():
    assert "host_stall" not in kinds(run([PREFILL], lambda step, place, first: 3_000 * first))


@pytest.mark.parametrize("stalled", [1, 9])
def test_a_stall_in_every_step_is_one(stalled):
    result = run([DECODE] * 5, lambda step, place, first: 3_000 * (place == stalled))
    assert "host_stall" in kinds(result)
    assert not result.steps.warm_up.any()


def test_the_first_step_of_each_phase_sets_no_time():
    result = run([PREFILL, PREFILL, DECODE, DECODE], lambda step, place, first: 3_000 * first)
    assert result.steps.warm_up.tolist() == [True, False, True, False]
    assert result.phases.step_ns.tolist() == pytest.approx([1_200 * US] * 2, rel=0.01)
    assert "Steps 0, 2 took 14.4 ms" in " ".join(result.health.message)
    assert "host_stall" not in kinds(result)


def test_a_slow_step_with_nothing_new_in_it_is_no_warm_up():
    assert not run(
        [DECODE] * 5, lambda step, place, first: 9_000 * (step == 2 and place == 5)
    ).steps.warm_up.any()
