"""What-ifs on runs without a GPU, on timelines whose answers can be worked out by hand."""

import pytest
from sketch import US, Sketch, load

import gpuscope


class Thread:
    """Writes torch's ops one after another. Recording an op costs `profiler` us, half on each side of it."""

    def __init__(self, profiler=0, rank=0, world=1):
        self.sketch, self.now, self.half = Sketch(rank, world, gpu=False), 0, profiler / 2

    def op(self, name, us, after=0, inner=None):
        start = self.now + after + self.half
        self.now = start + us / 2
        if inner:
            self.op(inner, 0.002)
        self.now += us / 2
        self.sketch.span("cpu_op", f"aten::{name}", start, self.now)
        self.now += self.half

    def role(self, role, name, us, after=0):
        start = self.now + after
        self.op(name, us, after)
        self.sketch.mark(f"gpuscope::{role}", start, self.now)


def predict(*threads, **changes):
    return gpuscope.whatif(load(*(thread.sketch for thread in threads)), window="all", **changes)


def chains(profiler):
    """Ten times: a product of 1,000 us, then 30 ops of 5 us with 5 us of Python and a view before each."""
    thread = Thread(profiler)
    thread.sketch.header["synthetic"] = True  # it has no caches to miss
    for _ in range(10):
        thread.op("mm", 1000, after=5)
        for _ in range(30):
            thread.op("slice", 0.004, after=4.994, inner="as_strided")
            thread.op("mul", 5)
    return thread


def test_a_conversion_that_copies_nothing_is_no_work():
    thread = Thread()
    thread.op("to", 1)
    thread.op("to", 30, after=1, inner="_to_copy")
    thread.op("promote_types", 1, after=1)
    thread.op("reshape", 2, after=1, inner="view")
    thread.op("reshape", 40, after=1, inner="clone")
    assert (load(thread.sketch).ops.duration_ns // US).tolist() == [30, 40]


def test_a_fused_chain_pays_for_its_compiled_call():
    found = predict(chains(0), fuse=True)
    # Each chain loses 29 eager calls of 10 us, and gains a call that costs 20.
    assert found.baseline_ns == pytest.approx(13_045 * US, abs=US)
    assert found.baseline_ns - found.predicted_ns == pytest.approx(900 * US, abs=2 * US)
    assert found.high == pytest.approx(13_045 / (13_045 - 2_900), rel=1e-3)
    assert found.low < 1


def test_the_profilers_own_time_is_no_gain():
    clean, profiled = (predict(chains(profiler), fuse=True) for profiler in (0, 3))
    assert profiled.baseline_ns > 1.2 * clean.baseline_ns
    assert profiled.speedup == pytest.approx(clean.speedup, rel=2e-3)
    # Two recordings would differ by more.
    assert profiled.baseline_ns / profiled.predicted_ns > 1.01 * clean.speedup


def test_grouping_keeps_each_product_and_a_third_of_the_python():
    thread = Thread()
    for _ in range(12):
        thread.role("expert_gemm", "mm", 100, after=30)
    thread.sketch.mark("gpuscope::step phase=decode", 0, thread.now + 1)
    found = predict(thread, group_experts=True)
    assert (found.baseline_ns, found.predicted_ns) == ((1200 + 11 * 30) * US, (1200 + 11 * 10) * US)
    assert found.low == 1


def exchanges(transfers):
    threads = [Thread(rank=rank, world=2) for rank in (0, 1)]
    for thread in threads:
        for us in transfers:
            thread.op("mm", 100, after=10)
            now, sketch = thread.now, thread.sketch
            sketch.span("cpu_op", "c10d::alltoall_base_", now + 1, now + 5)
            sketch.mark("gloo:all_to_all", now + 10, now + 10 + us, thread=2)
            sketch.mark("gpuscope::wait", now + 6, now + 15 + us)
            thread.now += 15 + us
        thread.op("mm", 100, after=10)
    return threads


def test_a_faster_link_leaves_the_fixed_cost_that_the_trace_shows():
    found = predict(*exchanges([300, 300, 300, 1300]), link=2)
    assert found.baseline_ns - found.predicted_ns == 500 * US
    assert "fixed cost of 300 us" in found.assumptions[0]
