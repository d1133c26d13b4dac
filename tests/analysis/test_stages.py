import pytest
from sketch import GEMM, US, Sketch, analyze

SGLANG, VLLM = "step[DECODE bs=4]", "execute_context_0(0)_generation_4(4)"


def times(result, column="time_ns"):
    return {row["stage"]: row[column] / US for row in result.stages.to_dict("records") if row[column]}


def cpu_loop(mark=SGLANG, before="scheduler.get_next_batch_to_run", around="scheduler.run_batch"):
    """Steps of 1000 us: 100 to schedule, a pass of 700 with two products of 200, and 150 more."""
    s = Sketch(gpu=False)
    for at in range(0, 6000, 1000):
        s.mark(before, at, at + 100)
        s.mark(around, at + 100, at + 950)
        s.mark(mark, at + 150, at + 850)
        for start in (at + 200, at + 600):
            s.span("cpu_op", "aten::linear", start, start + 200)
    return analyze(s, window="steps")


def test_stages_add_up_to_the_step_and_run_batch_keeps_only_what_lies_outside_the_pass():
    result = cpu_loop()
    assert times(result) == {"forward": 700, "run_batch": 150, "get_next_batch_to_run": 100, "other": 50}
    assert times(result, "critical_ns")["forward"] == 300
    assert result.to_dict()["stages"][0]["hidden_ns"] is None
    assert "70% forward pass and 30% between passes" in repr(result)


def test_a_range_around_the_pass_names_no_host_time():
    result = cpu_loop()
    assert result.critical_path.host_ops["name"].tolist() == ["scheduler.get_next_batch_to_run"]
    assert "scheduler.run_batch" not in set(result.path["name"])


@pytest.mark.parametrize(
    ("mark", "name", "stage"),
    [
        (VLLM, "gpu_model_runner: sample", "sample"),
        ("[Executor] _forward_step 7: 0 ctx reqs, 4 gen reqs", "_schedule", "schedule"),
    ],
)
def test_other_engines_have_their_own_stages(mark, name, stage):
    assert times(cpu_loop(mark, name, "serve")) == {"forward": 700, stage: 100, "other": 200}


def test_a_program_that_is_no_engine_has_no_stages():
    assert cpu_loop("ProfilerStep#1", "_schedule", "serve").to_dict()["stages"] == []


def gpu_loop(overlapped):
    """Kernels of 900 us, and a scheduler of 300 us that runs beside them or after them."""
    s, period = Sketch(), 901 if overlapped else 1300
    for step in range(8):
        at = step * period
        begin = at + (800 if overlapped else 20)
        s.mark(SGLANG, at, at + 50)
        s.kernel(GEMM, begin, begin + 900, launch=at + 10)
        if not overlapped:
            s.call("cudaDeviceSynchronize", at + 60, at + 925)
        start = at + (100 if overlapped else 950)
        s.mark("scheduler.process_batch_result", start, start + 300)
    s.mark("scheduler.idle", 9 * period, 9 * period + 1)
    return analyze(s, window="steps")


@pytest.mark.parametrize(("overlapped", "hidden", "critical"), [(True, 300, 0), (False, 0, 300)])
def test_a_scheduler_is_hidden_only_while_the_gpu_sets_the_pace(overlapped, hidden, critical):
    result = gpu_loop(overlapped)
    row = result.stages.set_index("stage").loc["process_batch_result"]
    # The last overlapped step has no scheduler beside it.
    assert row["hidden_ns"] / US == pytest.approx(hidden * 7 / 8, abs=hidden / 7.9)
    assert row["critical_ns"] / US == pytest.approx(critical)
    assert ("decode step: under 1% of it" in repr(result)) == overlapped
    parts = result.stages[["hidden_ns", "waiting_ns", "critical_ns"]].sum(axis=1)
    assert parts.tolist() == pytest.approx(result.stages["time_ns"].tolist(), abs=2)
    assert parts.sum() == pytest.approx(result.phases["step_ns"][0], abs=10)


@pytest.mark.parametrize(("second", "inside"), [(2500, True), (300, False)])
def test_a_stall_between_the_models_ops_is_not_said_to_leave_the_step(second, inside):
    s = Sketch(gpu=False)
    for at in range(0, 18000, 3000):
        s.mark(SGLANG, at, at + second + 300)
        for start in (at + 30 * place + first for first in (10, second) for place in range(9)):
            s.span("cpu_op", "aten::linear", start, start + 28)
    (found,) = (each for each in analyze(s, window="steps").recommendations if each.kind == "host_stall")
    assert ("off the step" not in found.title, found.low <= 1) == (inside, inside)
