import pytest
from distortions import burst, gpu_clock, overrun
from simulator import MI300X, Loop, serve
from sketch import ALL_REDUCE, DECODE, GEMM, NORM, US, Sketch, analyze, health, load_run, queued

import gpuscope

MS = 1_000_000
LOOPS = {
    "graph": Loop(),
    "eager": Loop(graphs=None, readback="cpu", gpu=0.2, steps=8, layers=3),
    "rocm": Loop(machine=MI300X, readback="pageable", marks="sglang"),
    "overlap": Loop(scheduling="overlap"),
    "async": Loop(scheduling="async"),
}
DOUBTS = {"clock_skew", "impossible_times"}


def doubts(result):
    return DOUBTS & set(result.health.code)


def assert_same_answer(found, truth):
    assert found.phases.step_ns[0] == pytest.approx(truth.phases.step_ns[0], rel=0.01)
    assert found.phases.bound[0] == truth.phases.bound[0]
    length = truth.critical_path.length_ns
    assert found.critical_path.cause_ns == pytest.approx(truth.critical_path.cause_ns, abs=0.03 * length)


@pytest.mark.parametrize(
    "loop",
    [
        *LOOPS.values(),
        Loop(offload_ns=5 * MS, readback="cpu"),
        Loop(graph_streams=4, chance_kernels=True),
        Loop(stages=2, in_flight=2, buffered=True),
    ],
    ids=repr,
)
def test_sound_stamps_raise_no_doubt(loop):
    run = serve(loop)
    assert not doubts(load_run(run)) | doubts(load_run(run, sync_records=True))


@pytest.mark.parametrize("name", ["graph", "eager", "rocm"])
@pytest.mark.parametrize("offset, ppm", [(500 * US, 2_000), (40 * MS, 0), (-300 * US, -900), (0, 9_000)])
def test_a_gpu_clock_that_is_off_is_corrected(name, offset, ppm):
    run = serve(LOOPS[name])
    recording = load_run(gpu_clock(run, offset, ppm))
    found = gpuscope.analyze(recording)
    assert doubts(found) == {"clock_skew"}
    assert_same_answer(found, gpuscope.analyze(load_run(run)))
    assert (recording.ops.launch_ns <= recording.ops.start_ns).all()


def test_correcting_the_clock_keeps_the_device_times():
    run = gpu_clock(serve(LOOPS["eager"]), 500 * US, 2_000)
    device = gpuscope.analyze(load_run(run), window="all").devices.iloc[0]
    assert (device.span_ns, device.busy_ns) == (run.span_ns, run.busy_ns())


@pytest.mark.parametrize(("offset", "drift"), [(700, 0), (0, 0.5), (400, -0.5)])
def test_a_late_clock_shows_without_any_sync(offset, drift):
    s = Sketch()
    for turn in range(800):
        start = 50 * turn + 7 + offset + drift * turn
        s.kernel(NORM, start, start + 5, launch=50 * turn)
    found = analyze(s)
    assert doubts(found) == {"clock_skew"}
    assert (found.critical_path.bound, found.critical_path.cause_ns["unexplained"]) == ("host", 0)


def test_a_deep_queue_is_no_late_clock():
    s = Sketch()
    for turn in range(80):
        s.kernel(GEMM, 50 * turn + 707, 50 * turn + 756, launch=50 * turn)
    assert not doubts(analyze(s))


def test_a_clock_that_jumps_leaves_no_step_time():
    run = serve(LOOPS["eager"])
    found = gpuscope.analyze(load_run(gpu_clock(run, 900 * US, since=run.span_ns // 2)))
    assert "impossible_times" in doubts(found) and found.phases.step_ns[0] is None


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("place, ns", [(0.3, 1_600 * MS), (0.5, 20 * MS), (0.97, 4_295 * MS)])
def test_an_op_that_runs_over_later_ones_is_cut(name, place, ns):
    run = serve(LOOPS[name])
    op = run.ops()[int(place * len(run.ops()))]
    found = gpuscope.analyze(load_run(overrun(run, op, ns), sync_records=True))
    assert doubts(found) == {"impossible_times"}
    assert_same_answer(found, gpuscope.analyze(load_run(run, sync_records=True)))


def test_the_last_op_cannot_outlast_its_sync():
    s = queued([GEMM], steps=6)
    s.kernel(GEMM, 700, 900_000, launch=40)
    s.call("cudaDeviceSynchronize", 50, 805)
    found = analyze(s)
    assert doubts(found) == {"impossible_times"}
    assert found.devices.busy_ns[0] == 700 * US


def test_a_kernel_cannot_outlast_a_recording_that_went_on():
    s = queued([GEMM], steps=6)
    s.kernel(GEMM, 300, 900_000, launch=40, stream=9)
    found = analyze(s)
    assert doubts(found) == {"impossible_times"}
    assert found.devices.span_ns[0] == (6 * 101 - 1) * US


def test_a_busy_gpus_late_clock_shows_in_its_first_launch_and_last_sync():
    s = queued([GEMM], steps=6, sketch=Sketch())
    for event in s.events:
        event["ts"] += 500 * (event["cat"] == "kernel")
    s.call("cudaDeviceSynchronize", 40, 646)
    assert "500 us ahead" in health(s)["clock_skew"]


def test_a_hung_collective_is_believed():
    s = queued([GEMM, ALL_REDUCE], steps=6)
    s.kernel(ALL_REDUCE, 1_300, 600_000_000, launch=60)
    s.kernel(NORM, 2_000, 2_010, launch=62, stream=9)
    s.call("cudaDeviceSynchronize", 70, 600_000_005)
    assert not DOUBTS & set(health(s))


def test_dependent_launch_and_a_graphs_branches_are_believed():
    s = Sketch()
    s.kernel(GEMM, 10, 5_000, launch=0)
    s.kernel(NORM, 15, 5_004, launch=2)
    graph = s.call("cudaGraphLaunch", 4, 8)
    s.kernel(ALL_REDUCE, 5_010, 400_000, by=graph)
    for start in range(5_020, 6_000, 100):
        s.kernel(GEMM, start, start + 90, by=graph)
    assert not doubts(analyze(s))


def test_streams_that_are_reported_as_one_are_believed():
    s = Sketch()
    for turn, ns in enumerate((900, 900, 150, 150, 150, 900, 9_000)):
        s.kernel(ALL_REDUCE, 10_000 * turn + 10, 10_000 * turn + 10 + ns, launch=10_000 * turn)
        s.kernel(GEMM, 10_000 * turn + 20, 10_000 * turn + 90, launch=10_000 * turn + 5)
    s.kernel(ALL_REDUCE, 80_010, 80_700, launch=80_000)
    s.kernel(GEMM, 80_020, 80_090, launch=80_005)
    assert not doubts(analyze(s))


@pytest.mark.parametrize("name", LOOPS)
def test_a_burst_leaves_no_step_time_verdict_or_advice(name):
    found = gpuscope.analyze(load_run(burst(serve(LOOPS[name]), range(2, 99))))
    data = found.to_dict()
    assert doubts(found) == {"impossible_times"}
    assert [(each["step_ns"], each["bound"]) for each in data["phases"]] == [(None, None)]
    assert {each["duration_ns"] for each in data["steps"]} == {None}
    assert not data["recommendations"] and "timestamps cannot be true" in repr(found)


def test_nothing_is_predicted_or_compared_from_a_burst(tmp_path):
    run = serve(Loop())
    good, bad = load_run(run), load_run(burst(run, range(1, 99)))
    for ask in (
        lambda: gpuscope.whatif(bad, fuse=True),
        lambda: gpuscope.diff(good, bad),
        lambda: gpuscope.plan(bad, input_tokens=512, output_tokens=64, concurrency=4),
    ):
        with pytest.raises(gpuscope.InputError, match="cannot have run"):
            ask()
    gpuscope.export(bad, tmp_path / "timeline.json")
    assert "timestamps cannot be true" in gpuscope.analyze(bad)._repr_html_()


@pytest.mark.parametrize(("shrunk", "step_us"), [(0.02, None), (1, 1_000)])
def test_a_backlog_that_no_sync_awaits_is_a_burst_only_if_it_runs_too_fast(shrunk, step_us):
    s = Sketch()
    for step in range(8):
        s.mark(DECODE, 1_000 * step, 1_000 * step + 10)
        graph = s.call("cudaGraphLaunch", 1_000 * step + 1, 1_000 * step + 5)
        for start in range(1_000 * step + 10, 1_000 * step + 1_000, 100):
            start, us = (9_000 + (start - 2_000) * shrunk, 90 * shrunk) if step > 1 else (start, 90)
            s.kernel(GEMM, start, start + us, by=graph)
    found = analyze(s, window="steps")
    assert found.to_dict()["phases"][0]["step_ns"] == (step_us and step_us * US)
    assert bool(doubts(found)) == (step_us is None)


def test_a_copy_cannot_outlast_a_recording_that_went_on():
    s = Sketch()
    for step, us in enumerate((2, 2, 2, 2_000_000)):
        start = 1_000 * step
        s.kernel(GEMM, start + 5, start + 500, launch=start)
        s.kernel("Memcpy DtoH", start + 501, start + 501 + us, start + 2, category="gpu_memcpy", bytes=64)
        s.call("cudaEventSynchronize", start + 4, start + 507)
    found = analyze(s)
    assert doubts(found) == {"impossible_times"}
    assert found.devices.busy_ns[0] == 4 * 497 * US


def test_one_stray_step_among_many_is_set_aside():
    run = serve(Loop(steps=20))
    found = gpuscope.analyze(load_run(burst(run, [7])))
    assert doubts(found) == {"impossible_times"}
    assert found.phases.step_ns[0] == pytest.approx(run.phase_ns(), rel=0.01)


def test_an_op_stamped_long_before_its_launch_moves_no_clock():
    s = queued([GEMM, NORM], steps=10)
    s.kernel(GEMM, -50_000, -49_900, launch=90)
    found = analyze(s)
    assert doubts(found) == {"impossible_times"}
    assert found.devices.span_ns[0] == (20 * 101 - 1) * US
