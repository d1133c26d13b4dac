"""Waits that leave no record, and neighbours that only look like causes. Each has a known answer."""

from dataclasses import replace
from functools import partial

import pytest
from simulator import COSTLY, H100, MI300X, Copy, Kernel, Loop, Profiler, Program, run, serve

import gpuscope

HALF = {"expert_gemm": 0.5}
short = partial(Loop, layers=3, steps=9, gpu=2, profiler=COSTLY)
on_both_machines = pytest.mark.parametrize("machine", [H100, MI300X], ids=str)


def share(analysis, *causes):
    path = analysis["critical_path"]
    return sum(path["cause_ns"].get(cause, 0) for cause in causes) / path["length_ns"]


def check_halved_experts(found):
    assert found.whatif(scale=HALF)["speedup"] == pytest.approx(found.true_speedup(scale=HALF), rel=0.03)


@on_both_machines
def test_async_output_thread(record, machine):
    loop = short(machine, "async", schedule_ns=400_000)
    found = record(loop)
    assert found.main["bound"] == "compute"
    assert share(found.analysis, "host") < 0.05
    check_halved_experts(found)


@on_both_machines
def test_chance_neighbour_from_another_thread(record, machine):
    loop = short(machine, chance_kernels=True, gpu=4)
    found = record(loop)
    assert found.main["bound"] == "compute"
    assert share(found.analysis, "compute") > 0.8
    check_halved_experts(found)


@on_both_machines
@pytest.mark.parametrize("neighbour", [Kernel("fill_kernel", 4_000, 1), Copy(4_000)], ids=["kernel", "copy"])
def test_chance_neighbour_from_a_busy_main_thread(tmp_path, machine, neighbour):
    timing, program = replace(machine.timing, jitter=0), Program()
    host = program.thread()
    for _ in range(8):
        with host.step("step[DECODE bs=32]"):
            with host.graph():
                for index in range(12):
                    host.launch(Kernel("fused_moe_kernel", 250_000, delay_ns=12_000 * (index == 9)))
            # It starts 5 us into the graph's gap, and ends before the gap does.
            host.work(9 * (250_000 + timing.graph_gap) + 5_000 - timing.launch_call)
            host.launch(neighbour, stream=20)
        host.sync_stream()
    result = run(program, timing)
    before, after, side = (result.ops()[index] for index in (8, 9, 12))
    assert before.end < side.start < side.end < after.start
    analysis = gpuscope.analyze(result.write(tmp_path, writer=machine.writer)).to_dict()
    assert analysis["phases"][0]["bound"] == "compute"
    assert share(analysis, "compute") == pytest.approx(12 * 250_000 / result.step_ns, abs=0.01)


@pytest.mark.parametrize("readback", ["pageable", "cpu"], ids=["hipMemcpyAsync", "hipMemcpyWithStream"])
def test_hip_block(record, readback):
    loop = short(MI300X, readback=readback, graphs=None, gpu=6)
    found = record(loop)
    assert found.main["bound"] == "compute"
    assert share(found.analysis, "launch") < 0.03
    check_halved_experts(found)


@on_both_machines
def test_stream_hopping_graph(record, machine):
    found = record(Loop(machine, graph_streams=12, gpu=12, profiler=COSTLY))
    most = found.served.phase_ns() / found.served.truth[3].busy_ns
    assert most < 1.03
    assert found.whatif(remove_syncs=True)["high"] <= 1.01 * most
    assert all(
        each["high"] <= 1.01 * most for each in found.analysis["recommendations"] if each["kind"] == "sync"
    )
    check_halved_experts(found)


@on_both_machines
def test_slow_graph_launch(record, machine):
    quick_host = {"schedule_ns": 20_000, "prepare_ns": 10_000, "output_ns": 10_000, "python_ns": 2_000}
    found = record(Loop(machine, layers=16, gpu=0.2, steps=6, profiler=Profiler(node_ns=2_800), **quick_host))
    truth = found.unprofiled.phase_ns()
    assert found.served.phase_ns() > 1.2 * truth
    # All that is left to gain without the profiler is what a host that never waits would gain.
    most = found.true_speedup(scheduling="overlap")
    assert found.whatif(remove_syncs=True)["speedup"] <= 1.03 * most
    assert found.main["unprofiled_ns"] == pytest.approx(truth, rel=0.05)


@on_both_machines
@pytest.mark.parametrize("copy_ns", [1_500_000, 9_000_000])
def test_kv_offload(record, machine, copy_ns):
    loop = short(machine, offload_ns=copy_ns)
    found = record(loop)
    assert found.main["step_ns"] == pytest.approx(found.served.phase_ns(), rel=0.02)
    assert found.main["bound"] == "compute"
    assert share(found.analysis, "memory") < 0.02
    check_halved_experts(found)


@pytest.mark.parametrize("cpu_collective", ["gloo", "unrecorded"])
@pytest.mark.parametrize("scheduling", ["sync", "overlap"])
def test_hosts_that_meet_in_a_cpu_collective(record, cpu_collective, scheduling):
    # One rank has no tokens to read, so its host spends the step waiting for its peer's.
    options = {"ranks": 2, "parallel": "dp", "dummy": range(99), "cpu_collective": cpu_collective}
    loop = short(scheduling=scheduling, gpu=4, **options)
    found = record(loop)
    assert found.phases["decode"]["bound"] == "compute"
    check_halved_experts(found)


@pytest.mark.parametrize(
    "options",
    [
        {"scheduling": "async", "cpu_collective": "gloo"},
        {"parallel": "dp", "dummy": range(5, 99), "host": 1.5, "layers": 5, "steps": 10, "gpu": 1},
    ],
    ids=["after_the_output_thread", "once_a_rank_has_drained"],
)
def test_a_cpu_collective_beside_other_waits(record, options):
    check_halved_experts(record(short(ranks=2, **options)))


@pytest.mark.parametrize("buffered", [False, True], ids=["blocking", "buffered"])
def test_the_first_stage_waits_for_the_last_ones_tokens(tmp_path, buffered):
    loop = short(stages=2, buffered=buffered, gpu=4)
    served = serve(loop)
    for op in served.ops(rank=1):  # so that a pattern finds the last stage's alone
        op.name = op.name.replace("fused_moe_kernel", "fused_moe_kernel_gptq_awq")
    recording = gpuscope.load(served.write(tmp_path))
    (phase,) = gpuscope.analyze(recording).to_dict()["phases"]
    assert phase["step_ns"] == pytest.approx(served.phase_ns(), rel=0.02)
    assert phase["bound"] == "compute"
    # With one batch in flight, the step loses just what one stage does.
    saved = sum(op.end - op.start for op in served.of_phase("decode", 1)[3].ops if "gptq" in op.name) / 2
    plain = serve(loop.unprofiled()).phase_ns()
    gain = gpuscope.whatif(recording, scale={"kernel:gptq_awq": 0.5})
    assert gain.speedup == pytest.approx(plain / (plain - saved), rel=0.03)
