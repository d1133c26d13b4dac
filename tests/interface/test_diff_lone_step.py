import pytest
from sketch import DECODE, GEMM, US, Sketch, load

import gpuscope


def loop(steps, kernel_us):
    """Each kernel is followed by 300 us of scheduling."""
    s = Sketch()
    for step in range(steps):
        now = step * (kernel_us + 300)
        s.mark(DECODE, now, now + 5)
        s.kernel(GEMM, now + 3, now + 3 + kernel_us, now + 1)
    return load(s)


@pytest.mark.parametrize("steps", [(1, 8), (8, 1)])
@pytest.mark.parametrize(("kernel_us", "slower"), [(1_000, []), (1_200, ["decode"])])
def test_a_lone_step_is_compared_with_steps_that_lack_their_gap_too(steps, kernel_us, slower):
    found = gpuscope.diff(loop(steps[0], 1_000), loop(steps[1], kernel_us))
    assert (found.phases.before_ns[0], found.phases.after_ns[0]) == (1_000 * US, kernel_us * US)
    assert found.slower_by(0.05) == slower
    assert "gaps_left_out" in list(found.health.code)
