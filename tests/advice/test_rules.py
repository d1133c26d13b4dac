import pytest
from sketch import ADD, ALL_REDUCE, ATTENTION, GEMM, H100, MUL, NORM, US, Sketch, analyze, load, queued

import gpuscope


def advice(sketch):
    return {each.kind: each for each in analyze(sketch, window="steps").recommendations}


def eager_steps(sizes, captured=(), sync=False):
    """Ten kernels of 5 us a step, 50 us apart unless their size was captured."""
    s, now = Sketch(), 0
    for size in sizes:
        began, graph = now, s.call("cudaGraphLaunch", now + 1, now + 4) if size in captured else None
        for place in range(10):
            now += 6 if graph else 50
            s.kernel(GEMM, now + 4, now + 9, **({"by": graph} if graph else {"launch": now}))
            if sync and place == 4:
                s.span("cpu_op", "aten::item", now + 2, now + 12)
                s.call("cudaStreamSynchronize", now + 3, now + 11)
        s.mark(f"step[DECODE bs={size}]", began, now := now + 10)
    return s


def test_batch_sizes_outside_the_captured_ones_are_named():
    found = advice(eager_steps([8, 48, 16, 64, 8], captured=(8, 16)))["cuda_graph"]
    assert found.evidence[-1] == "Batch sizes 48, 64 ran eagerly; graphs served sizes 8, 16."
    assert found.fix == "Pass --cuda-graph-max-bs-decode 64."


def test_syncs_that_block_capture_are_named_and_still_cost():
    blocked = eager_steps([8] * 4, sync=True)
    assert (
        advice(blocked)["cuda_graph"].evidence[1]
        == "Capture is blocked by 1 sync per decode step: aten::item."
    )
    alone = gpuscope.whatif(load(blocked), cuda_graphs=True).predicted_step_ns
    together = gpuscope.whatif(load(blocked), cuda_graphs=True, remove_syncs=True).predicted_step_ns
    assert together == gpuscope.whatif(load(eager_steps([8] * 4)), cuda_graphs=True).predicted_step_ns < alone


def test_a_graph_has_nothing_to_capture():
    found = gpuscope.whatif(load(eager_steps([8] * 3, captured=(8,))), cuda_graphs=True)
    assert (found.speedup, found.caveats) == (1, ("The model's layers have no eager launches to capture.",))


def test_a_mined_chain_keeps_its_longest_kernel_and_a_third_of_two_more():
    s = queued([GEMM, MUL, ADD, MUL, MUL], steps=4, ns=35)
    assert advice(s)["fusion"].evidence == (
        "mul + add + mul + mul: 4 kernels in 140 us, 1 time per decode step.",
    )
    assert gpuscope.whatif(load(s), fuse=True).predicted_step_ns == (36 + 36 + 2 * 10) * US


def test_a_chain_that_does_not_repeat_is_left_alone():
    assert "fusion" not in advice(queued([GEMM, MUL, ADD, MUL]))


def test_gains_within_the_noise_are_dropped():
    def trace(lengths):
        s, now = Sketch(), 500
        for step, ns in enumerate(lengths):
            s.mark("step[DECODE bs=8]", 10 * step, 10 * step + 9)
            for place, (name, own) in enumerate(((GEMM, ns), (ADD, 100), (NORM, 100))):
                s.kernel(name, now, now := now + own, launch=10 * step + 2 * place + 1)
        return s

    assert list(advice(trace([1000] * 5))) == ["fusion"]
    noisy = analyze(trace([800, 1200, 1000, 700, 1300]), window="steps")
    assert (noisy.recommendations, list(noisy.within_noise)[:1]) == ((), ["Fuse add + norm"])


def stalling():
    s = Sketch()
    for step in range(4):
        now = 3000 * step
        s.mark("step[DECODE bs=8]", now, now + 2990)
        graph = s.call("cudaGraphLaunch", now + 1, now + 5)
        s.kernel(GEMM, now + 8, now + 1000, by=graph)
        for place in range(9):
            s.call("cudaStreamSynchronize", now + 1002 + 2 * place, now + 1003 + 2 * place)
        s.span("python_function", "server.py(9): detokenise", now + 1030, now + 2900)
    return s


@pytest.mark.parametrize(("core_wait", "doubted"), [(0.6, True), (0.01, False)])
def test_stalls_on_a_busy_machine_are_doubted(core_wait, doubted, tmp_path):
    stalling().write(tmp_path / "rank0.pt.trace.json")
    (tmp_path / "run.json").write_text(f'{{"format": 1, "core_wait": {core_wait}}}')
    (found,) = (each for each in gpuscope.analyze(tmp_path).recommendations if each.kind == "host_stall")
    assert ("short of cores" in " ".join(found.caveats)) == doubted


def test_a_long_host_stall_is_named():
    found = advice(stalling())["host_stall"]
    assert "server.py(9): detokenise" in found.evidence[1]
    # Recording the mark and the frame took four times 1.87 us of the stall, and the launch took 1.7 us more.
    assert found.baseline_step_ns == 3000 * US - 4 * 1_870 - 1_700
    # A tenth of the stall of 1,982 us stays, and the first sync now returns 2 us sooner, as the kernel ends.
    assert found.predicted_step_ns == found.baseline_step_ns - 2 * US - (1982 * US - 4 * 1_870) * 9 // 10


def test_a_gemm_far_from_its_roofline():
    s = queued([GEMM], steps=3, ns=1000)
    shapes = {"Input Dims": [[4096, 4096], [4096, 4096]], "Input type": ["c10::BFloat16"] * 2}
    for step in range(3):
        s.span("cpu_op", "aten::mm", 5 * step + 1.5, 5 * step + 3, **shapes)
    # 2 * 4096**3 FLOPs take 139 us at 989 TFLOP/s.
    assert "at 14% of the roofline" in advice(s)["tune_kernel"].evidence[0]
    assert advice(queued([GEMM], steps=3, ns=1000)) == {}


def test_a_grid_that_leaves_sms_empty():
    found = advice(queued([ATTENTION], steps=3, grid=[8, 1, 1]))["tune_kernel"]
    assert "8 blocks for 132 SMs" in found.evidence[0]
    assert found.low == 1


@pytest.mark.parametrize(
    ("resources", "held"),
    [
        ({"registers per thread": 255}, "12% occupancy by registers"),
        ({"registers per thread": 32, "shared memory": 100_000}, "25% occupancy by shared memory"),
    ],
)
def test_occupancy(resources, held):
    assert held in advice(queued([NORM], steps=3, grid=[9000, 1, 1], **resources))["tune_kernel"].evidence[0]
    assert advice(queued([NORM], steps=3, grid=[9000, 1, 1], **{"registers per thread": 32})) == {}


def test_noisy_steps_widen_a_range():
    s, now = Sketch(), 100
    for step, ns in enumerate([900, 1000, 1000, 1100]):
        s.mark("step[DECODE bs=8]", 4 * step, 4 * step + 3)
        s.kernel(GEMM, now, now := now + ns, 4 * step + 1)
    found = gpuscope.whatif(load(s), scale={"dense_gemm": 0.5})
    # The median deviation is 5%, and two standard errors of four steps make one standard deviation.
    error = 1 + 0.05 * 1.4826
    # The GPU never rests, so no sample of steps could gain more than its kernels do.
    assert (found.low, found.speedup, found.high) == pytest.approx((2 / error, 2, 2))


@pytest.mark.parametrize(
    ("name", "world", "peak"),
    [("H100", 8, 450), ("H100", 16, None), ("GB200", 16, 900), ("H100 NVL", 2, 300), ("H100 NVL", 4, 64)],
)
def test_a_slow_link_is_judged_by_what_joins_these_gpus(name, world, peak):
    sizes = {"In msg nelems": 2**20, "Out msg nelems": 2**20, "dtype": "BFloat16", "Group size": 2}
    group = {"Process Group Name": "0", "Process Group Ranks": "[0, 1]", "Collective name": "allreduce"}
    ranks = [
        queued([GEMM, ALL_REDUCE], steps=3, ns=1000, sketch=Sketch(rank, world), **sizes, **group)
        for rank in (0, 1)
    ]
    for sketch in ranks:
        sketch.header["deviceProperties"] = [H100 | {"name": f"NVIDIA {name}"}]
    found = {each.kind: each for each in gpuscope.analyze(load(*ranks)).recommendations}
    assert (f"of the link's {peak}," in found["link"].evidence[0]) if peak else "link" not in found


def test_the_norm_of_k_is_not_fed_by_that_of_q():
    # Of the chain's 3 x 35 us, 30 us each are work. One stays, one keeps a third, and K's norm keeps all.
    s = queued([GEMM, NORM, NORM, "rotary_embedding_kernel"], steps=4, ns=35)
    chained = queued([GEMM, MUL, NORM, "rotary_embedding_kernel"], steps=4, ns=35)
    apart, fed = (advice(each)["fusion"].predicted_step_ns for each in (s, chained))
    assert apart - fed == pytest.approx(20 * US, abs=2)
