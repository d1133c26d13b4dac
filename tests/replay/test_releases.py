"""A silent thread may be waiting or working, and a what-if depends on which."""

import random

import pytest
from sketch import DECODE, EXPERTS, GEMM, NORM, US, Sketch, causes, load

import gpuscope

DOWNLOAD = {"name": "Memcpy DtoH (Device -> Pinned)", "category": "gpu_memcpy"}
LOCK = "<built-in method acquire of _thread.lock object at 0x7f>"


def handed_to_a_reader(period, frame=None):
    """Another thread waits for each step. `period(kernel_us)` says when the main one launches the next."""
    s, now, noise = Sketch(), 0, random.Random(0)
    s.header["synthetic"] = True
    for _ in range(12):
        kernel = noise.randrange(2_000, 4_000)
        s.mark(DECODE, now, now + 10)
        s.kernel(EXPERTS, now + 5, now + 5 + kernel, now + 1)
        s.kernel(start=now + 6 + kernel, end=now + 8 + kernel, launch=now + 4, **DOWNLOAD)
        s.call("cudaEventSynchronize", now + 30, now + 10 + kernel, thread=2)
        if frame:
            s.span("python_function", frame, now + 20, now + 40 + kernel)
        now += period(kernel)
    return s


def saved_us(sketch):
    found = gpuscope.whatif(load(sketch), scale={"expert_gemm": 0.5})
    return (found.baseline_step_ns - found.predicted_step_ns) / US


@pytest.mark.parametrize("after_us", [100, 5_000], ids=["quick", "slow_scheduler"])
@pytest.mark.parametrize("frame", [None, LOCK], ids=["silent", "stacks"])
def test_a_thread_that_follows_the_result_waited_for_it(after_us, frame):
    sketch = handed_to_a_reader(lambda kernel: kernel + after_us, frame)
    step = gpuscope.analyze(load(sketch)).phases.step_ns[0] / US
    assert saved_us(sketch) == pytest.approx((step - after_us) / 2, abs=1)


def test_a_thread_that_keeps_its_own_time_was_working():
    assert saved_us(handed_to_a_reader(lambda _: 4_300)) == 0


def overlapped(host_us, frames):
    """Each step is launched, and then the step before is awaited. The host is the slower of the two."""
    s = Sketch()
    s.header["synthetic"] = True
    for step in range(8):
        now = step * host_us
        s.mark("step[DECODE bs=8]", now, now + 10)
        s.kernel(GEMM, now + 5, now + 505, now + 1)
        s.kernel(start=now + 506, end=now + 508, launch=now + 4, **DOWNLOAD)
        s.call("cudaEventSynchronize", now + 600, now + 602)
    if frames:
        s.span("python_function", "scheduler.py(1487): event_loop_overlap", -10, 8 * host_us)
    return s


def test_overlap_scheduling_waits_for_the_step_before_though_both_are_done():
    def slowed(frames):
        return gpuscope.whatif(load(overlapped(1_000, frames)), scale={"dense_gemm": 1.8}).predicted_step_ns

    assert slowed(frames=True) == 1_000 * US
    # With no sign of overlap, the sync is taken to wait for its own step, and 399 us of Python follow.
    assert slowed(frames=False) == pytest.approx((5 + 900 + 3 + 2 + 398) * US, abs=US)


def test_a_busy_gpu_gets_no_host_verdict():
    """The host launches each step just as the GPU ends the last, so the path never leaves it."""
    s = Sketch()
    s.header["synthetic"] = True
    for step in range(8):
        s.mark(DECODE, 1000 * step, 1000 * step + 10)
        s.kernel(GEMM, 1000 * step + 4, 1000 * step + 974, 1000 * step + 1)
    analysis = gpuscope.analyze(load(s))
    assert analysis.critical_path.cause_ns["host"] > 0.8 * analysis.critical_path.length_ns
    assert (analysis.phases.bound[0], analysis.critical_path.bound) == (None, None)
    assert "busy for 97%" in analysis.health.set_index("code").message["path_disagrees"]
    assert "there is no verdict" in " ".join(repr(analysis).split())


@pytest.mark.parametrize(
    ("stall", "cause", "name"),
    [("host", "host", "gc.py(1): collect"), ("kernel", "compute", "fused_moe_kernel")],
)
def test_an_outlier_is_reported_apart_with_its_cause(stall, cause, name):
    s, now = Sketch(), 0
    s.header["synthetic"] = True
    for step in range(9):
        kernel, host = (90_000 * (step == 4 and stall == each) for each in ("kernel", "host"))
        s.mark(DECODE, now, now + 10)
        s.kernel(EXPERTS, now + 4, now + 804 + kernel, now + 1)
        s.call("cudaStreamSynchronize", now + 11, now + 806 + kernel)
        if host:
            s.span("python_function", "gc.py(1): collect", now + 900, now + 900 + host)
        now += 1_000 + kernel + host
    analysis = gpuscope.analyze(load(s))
    (found,) = analysis.to_dict()["outliers"]
    expected = {"step": 4, "rank": 0, "phase": "decode", "duration_ns": 91_000 * US, "usual_ns": 1_000 * US}
    assert found == expected | {"cause": cause, "name": name}
    assert analysis.phases.bound[0] == "compute"
    # Nor does it set a gain: a typical step goes from 1,000 to 600 us.
    assert gpuscope.whatif(load(s), scale={"expert_gemm": 0.5}).speedup == pytest.approx(1 / 0.6, rel=1e-3)


def steady_loop(host_us, sync_lag=1, steps=12):
    """A small kernel, `host_us` of Python, and experts of 3 ms. It awaits the step `sync_lag` before."""
    s, now, free, done = Sketch(), 0, 0, []
    s.header["synthetic"] = True

    def launch(name, us, **args):
        nonlocal now, free
        start = max(now + 3, free + 1)
        s.kernel(name, start, free := start + us, now + 1, **args)
        now += 3

    for step in range(steps):
        began = now
        launch(NORM, 2)
        now += host_us
        launch(EXPERTS, 3_000)
        launch(us=2, **DOWNLOAD)
        s.mark(DECODE, began, now)
        done.append(free)
        if step >= sync_lag:
            s.call("cudaEventSynchronize", now + 1, now := max(now + 3, done[step - sync_lag] + 2))
    return s


def test_a_slow_host_in_an_overlapping_loop_sets_the_pace():
    # Each step's last kernel holds up the next one's first, but that holds up nothing.
    analysis = gpuscope.analyze(load(steady_loop(5_000)))
    assert analysis.phases.bound[0] == "host"
    assert list(analysis.outliers.step) == [0]  # it fills the queue. The last, which drains it, is none.


@pytest.mark.parametrize("sync_lag", [1, 2, 99], ids=["overlap", "deeper", "no_sync"])
def test_a_download_that_ends_during_the_hosts_work_does_not_end_that_work(sync_lag):
    before = load(steady_loop(2_600, sync_lag))
    assert gpuscope.whatif(before, scale={"expert_gemm": 0.5}).predicted_step_ns >= 2_600 * US


@pytest.mark.parametrize("neighbour", [{"grid": [64, 1, 1]}, {"grid": None}, {"category": "gpu_memset"}])
def test_nothing_from_outside_delays_a_running_graph_across_a_small_gap(neighbour):
    s = Sketch()
    graph = s.call("cudaGraphLaunch", 0, 5)
    s.kernel(EXPERTS, 7, 1_000, by=graph)
    s.kernel(EXPERTS, 1_012, 2_000, by=graph)
    s.kernel(NORM, 1_002, 1_011, launch=995, stream=20, **neighbour)
    assert causes(s) == {"compute": 1_981, "launch": 12}


@pytest.mark.parametrize(
    "copy",
    [
        {"name": "__amd_rocclr_copyBuffer"},
        {"name": "Memcpy HtoD (Host -> Device)", "category": "gpu_memcpy", "stream": 2},
        None,
    ],
    ids=["as_a_kernel", "on_another_stream", "unrecorded"],
)
def test_a_copy_call_that_outlasts_the_device_waited_for_it(copy):
    s = Sketch()
    s.kernel(EXPERTS, 3, 1_003, launch=0)
    call = s.call("hipMemcpyAsync", 5, 1_010)
    if copy:
        s.kernel(start=1_004, end=1_008, by=call, **copy)
    s.kernel(GEMM, 1_023, 1_100, launch=1_020)
    found = gpuscope.whatif(load(s), scale={"expert_gemm": 0.5}, window="all")
    assert found.baseline_ns - found.predicted_ns == 500 * US
