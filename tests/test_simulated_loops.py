"""The serving loops do what they claim, so that the laws are tested against the truth."""

import json
from dataclasses import asdict, replace

import pytest
from simulator import H100, MI300X, Kernel, Loop, Profiler, Program, Stall, Timing, run, serve

SMALL = Loop(layers=2, steps=8, gpu=3)


def host_spans(served, name, rank=0):
    return [span for span in served.spans[rank] if span.name == name]


def test_the_machines_share_no_constant():
    ours, theirs = asdict(H100.timing), asdict(MI300X.timing)
    assert [name for name in ours if ours[name] == theirs[name]] == []


def test_half_of_an_events_cost_falls_inside_its_span():
    program = Program()
    host = program.thread()
    with host.frame("outer"), host.op("inner"):
        host.launch(Kernel("a", 100))
    host.query("cudaGetDevice", 0)
    profiler = Profiler(frame_ns=400, op_ns=40, call_ns=4)
    frame, op, call, _, after = run(program, Timing(launch_call=1_000, jitter=0), profiler=profiler).spans[0]
    assert [span.end - span.start for span in (call, op, frame)] == [1_002, 1_024, 1_244]
    assert after.start == 1_444 + 1


def test_a_profiled_graph_starts_when_its_stretched_launch_is_nearly_over():
    plain, profiled = serve(SMALL), serve(replace(SMALL, profiler=Profiler(node_ns=20_000)))
    call = host_spans(profiled, "cudaGraphLaunch")[3]
    nodes = [op for op in profiled.ops() if op.id == call.id]
    assert profiled.phase_ns() - plain.phase_ns() == pytest.approx(0.98 * 20_000 * len(nodes), rel=0.01)
    assert 0.95 < (nodes[0].start - call.start) / (call.end - call.start) < 1


@pytest.mark.parametrize("scheduling", ["overlap", "async"])
def test_a_host_that_runs_ahead_hides_its_scheduler_and_stays_one_step_ahead(scheduling):
    loop = replace(SMALL, scheduling=scheduling)
    served, slower = serve(loop), serve(replace(loop, schedule_ns=900_000))
    assert slower.phase_ns() == pytest.approx(served.phase_ns(), rel=0.001)
    launches, steps = host_spans(served, "cudaGraphLaunch"), served.truth
    for index in range(2, len(steps)):
        assert steps[index - 2].ops[-1].end < launches[index].start < steps[index - 1].ops[-1].end


def test_a_synchronous_host_adds_its_scheduler_to_each_step():
    added = serve(replace(SMALL, schedule_ns=1_150_000)).phase_ns() - serve(SMALL).phase_ns()
    assert added == pytest.approx(1_000_000, rel=0.02)


def test_steps_and_pauses_fill_the_run():
    served = serve(replace(SMALL, scheduling="async", waves=3, prompt=512, pause_ns=10**8, drain=True))
    assert [step.phase for step in served.truth] == (["prefill"] + ["decode"] * 8) * 3
    assert served.idle_ns() == pytest.approx(2 * 10**8, rel=0.03)
    assert sum(step.ns + step.idle_ns for step in served.truth) == pytest.approx(served.span_ns, abs=20_000)


@pytest.mark.parametrize("buffered", [False, True])
def test_a_batch_enters_the_pipeline_once_its_last_tokens_have_left(buffered):
    loop = replace(SMALL, stages=3, buffered=buffered)
    served = serve(loop)
    for left, entered in zip(served.of_phase("decode", 2), served.of_phase("decode", 0)[1:], strict=False):
        assert left.ops[-1].end < entered.start
    assert serve(replace(loop, in_flight=4)).phase_ns() < 0.45 * served.phase_ns()


@pytest.mark.parametrize(("buffered", "waits"), [(False, True), (True, False)])
def test_only_an_unbuffered_send_waits_for_a_late_stage(buffered, waits):
    stalls = (Stall("host", 10**8),)
    served = serve(replace(SMALL, stages=2, buffered=buffered, stalls=stalls))
    send = served.of_phase("decode", 0)[5].ops[-1]
    assert (send.end - send.start > 10**7) == waits


def test_dummy_batches_have_no_mark():
    served = serve(replace(SMALL, ranks=2, parallel="dp", dummy=range(2, 5)))
    marks = [sum(span.name.startswith("execute_") for span in spans) for spans in served.spans]
    assert marks == [8, 5]
    assert [step.batch for step in served.of_phase("idle", 1)] == [2, 3, 4]


def test_chance_kernels_fall_in_gaps_and_delay_nothing():
    served = serve(replace(SMALL, machine=MI300X, chance_kernels=True))
    side = [op for op in served.ops() if op.step < 0]
    assert len(side) == 8
    assert served.busy_ns() == sum(op.end - op.start for op in served.ops())


def test_a_rocm_trace_has_rocms_names(tmp_path):
    (path,) = serve(replace(SMALL, machine=MI300X, readback="cpu")).write(tmp_path)
    events = json.loads(path.read_text())["traceEvents"]
    calls = {event["name"] for event in events if event["cat"] == "cuda_runtime"}
    assert {"hipGraphLaunch", "hipMemcpyWithStream"} <= calls
    assert all(name.startswith("hip") for name in calls)
    assert "Memcpy DtoH (Device -> Host)" in {event["name"] for event in events}
