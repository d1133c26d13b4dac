"""Which gaps belong to a step, and which are idle."""

import pytest
from simulator import Loop, serve
from sketch import ADD, DECODE, GEMM, PREFILL, SEND_RECV, US, Sketch, analyze, health, load, load_run

import gpuscope

EXTEND, EMPTY = "step[EXTEND bs=1 toks=512]", "execute_context_0(0)_generation_0(0)"
OWN = "gpuscope::step"


def steps_at(*steps, kernel=GEMM):
    """A step of 1 ms for each mark and start, in milliseconds."""
    s = Sketch()
    for mark, start in steps:
        s.mark(mark, 1000 * start, 1000 * start + 5)
        s.kernel(kernel, 1000 * start + 5, 1000 * start + 1005, launch=1000 * start + 1)
    return s


def times(sketch):
    """Each step's milliseconds, and those of the pause after it."""
    steps = load(sketch).steps
    return (steps.duration_ns / 1e6).tolist(), (steps.idle_ns / 1e6).tolist()


def test_requests_that_decode_on_were_in_flight_however_long_the_gap():
    assert times(steps_at((DECODE, 0), (DECODE, 1), (DECODE, 900))) == ([1, 899, 1], [0, 0, 0])


def test_a_pause_before_a_prompt_is_idle_and_is_reported():
    s = steps_at((DECODE, 0), (DECODE, 1), (PREFILL, 98), (DECODE, 99))
    assert times(s) == ([1, 1, 1, 1], [0, 96, 0, 0])
    result = analyze(s, window="steps")
    assert result.to_dict()["idle"] == {"pauses": 1, "ns": 96_000 * US, "span_ns": 100_000 * US}
    assert "Idle for 96.0 ms in 1 pause with no request in flight, 96%" in repr(result)


@pytest.mark.parametrize(("running", "idle"), [(9, 0), (1, 48)])
def test_a_prompt_interrupts_requests_that_decode_on_after_it(running, idle):
    s = steps_at(("step[DECODE bs=8]", 0), (EXTEND, 49), (f"step[DECODE bs={running}]", 50))
    assert times(s) == ([49 - idle, 1, 1], [idle, 0, 0])


def test_a_slow_schedulers_usual_gap_before_a_prompt_is_no_pause():
    assert times(steps_at((DECODE, 0), (DECODE, 6), (PREFILL, 13), (DECODE, 19)))[0] == [6, 7, 6, 1]


@pytest.mark.parametrize(
    ("category", "name"),
    [
        ("user_annotation", "scheduler.idle"),
        ("user_annotation", EMPTY),
        ("python_function", "vllm/v1/engine/core.py(1886): _process_input_queue"),
    ],
)
def test_a_worker_that_only_decodes_is_idle_when_its_engine_says_so(category, name):
    s = steps_at(*((DECODE, start) for start in (0, 1, 2, 200)))
    s.span(category, name, 4_000, 199_000)
    assert times(s)[1] == [0, 0, 197, 0]


def test_a_pipelines_empty_batches_are_no_sign_of_idleness():
    s = steps_at(*((DECODE, start) for start in (0, 10, 20)))
    for start in (2_000, 12_000):
        s.mark(EMPTY, start, start + 5)
    assert times(s) == ([10, 10, 1], [0, 0, 0])


@pytest.mark.parametrize("work", ["process_batch_result", "get_next_batch_to_run"])
def test_a_worker_that_only_prefills_is_idle_unless_its_scheduler_is_seen_at_work(work):
    s = steps_at((EXTEND, 0), (EXTEND, 20), (EXTEND, 40))
    s.mark(f"scheduler.{work}", 1_100, 19_900)
    assert times(s) == ([20, 1, 1], [0, 19, 0])


def test_a_stage_that_prefills_waits_for_the_others_as_long_each_time():
    assert times(steps_at(*((PREFILL, 8 * i) for i in range(4)), kernel=SEND_RECV))[0] == [8, 8, 8, 1]


def test_a_loop_keeps_its_usual_gaps_and_loses_only_a_rare_silence():
    assert times(steps_at(*((OWN, start) for start in (0, 9, 18, 27, 900)))) == (
        [9, 9, 9, 1, 1],
        [0, 0, 0, 872, 0],
    )


def test_work_between_marks_goes_to_the_step_on_its_side_of_a_pause():
    s = steps_at((DECODE, 0), (PREFILL, 50), (DECODE, 52))
    for start in (1_010, 25_000, 49_900, 51_010):
        s.kernel(ADD, start, start + 40, launch=start - 3)
    ops = load(s).ops
    assert ops.step.fillna(-1).tolist() == [0, 0, -1, 1, 1, 1, 2]


def test_a_last_step_without_its_gap_does_not_lower_the_median():
    result = analyze(steps_at((DECODE, 0), (DECODE, 6)), window="steps")
    assert result.phases[["steps", "step_ns"]].values.tolist() == [[2, 6_000 * US]]
    assert result.batches.step_ns.tolist() == [6_000 * US]


def test_one_long_step_of_three_does_not_set_the_median():
    result = analyze(steps_at((DECODE, 0), (DECODE, 900), (DECODE, 906)), window="steps")
    assert result.phases.step_ns.tolist() == [6_000 * US]


def test_a_replay_keeps_the_gaps_and_leaves_the_pauses_out():
    s = steps_at((DECODE, 0), (DECODE, 6), (DECODE, 12), (PREFILL, 500))
    found = gpuscope.whatif(load(s), scale={"dense_gemm": 0.5}).to_dict()
    # Nothing waits for the kernels, so only the two steps that end with their own get shorter.
    assert (found["baseline_ns"], found["predicted_ns"]) == (14_000 * US, 13_000 * US)


@pytest.mark.parametrize("marks", ["vllm", "sglang", None])
def test_steps_and_pauses_make_up_the_whole_run(marks):
    served = serve(Loop(marks=marks, layers=3, steps=4, waves=3, prompt=2048, pause_ns=80_000_000))
    result = gpuscope.analyze(load_run(served))
    assert (result.idle.pauses, result.idle.ns) == (2, pytest.approx(served.idle_ns(), rel=0.01))
    assert result.steps.duration_ns.sum() + result.idle.ns == result.idle.span_ns


def test_a_server_that_only_idled_says_so():
    s = Sketch()
    s.mark("scheduler.idle", 0, 1_000)
    assert "idle loop 1 time" in health(s)["no_requests"]
    assert "no_device_work" not in health(s)
