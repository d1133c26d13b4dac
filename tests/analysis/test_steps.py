import pytest
from sketch import (
    ACTIVATION,
    ADD,
    ATTENTION,
    DECODE,
    EXPERTS,
    GEMM,
    MUL,
    NORM,
    PREFILL,
    US,
    Sketch,
    analyze,
    load,
    queued,
)

from gpuscope.analysis.marks import parse_mark

LAYER = [NORM, GEMM, ATTENTION, GEMM, NORM, GEMM, "topkGating", EXPERTS, ACTIVATION, EXPERTS]
SAMPLE = "TopKTopPSamplingFromProbKernel"


@pytest.mark.parametrize(
    ("name", "phase", "tokens", "requests"),
    [
        ("execute_context_2(700)_generation_30(30)", "mixed", 730, 32),
        ("execute_32_context_0(sq0sk0sqsq0sqsk0)_generation_32(sq32sk9sqsq32sqsk9)", "decode", 32, 32),
        ("execute_context_1(888_888)_generation_0(0)", "prefill", 888, 1),
        ("execute_new_0_cached_4", "decode", None, 4),
        ("step[EXTEND bs=15 toks=15360]", "prefill", 15360, 15),
        ("step[DECODE g_sk=900 bs=32 forward_id=7]", "decode", 32, 32),
        ("step[TARGET_VERIFY bs=4]", "verify", None, 4),
        ("step[DRAFT_LOOP raw_bs=3 bs=4 topk=8]", "draft", None, 3),
        ("step[DRAFT_EXTEND bs=4]", "draft", None, 4),
        ("step[SOMETHING_NEW bs=4]", "unknown", None, 4),
        ("[Executor] _forward_step 9: 1 ctx reqs, 100 ctx tokens, 5 gen reqs", "mixed", 105, 6),
        ("[Executor] _forward_step: 2 ctx reqs, 0 gen reqs", "prefill", None, 2),
        ("gpuscope::step phase=prefill tokens=96 requests=2", "prefill", 96, 2),
        ("step[DECODE bs=99999999999999999999]", "unknown", None, None),
        ("step[mixed bs=5 ext=100 dec=4]", "mixed", 104, 5),
        ("prefill[bs=2 tok=900 ctx=[400, 500]]", "prefill", 900, 2),
        ("decode[bs=117/128 tok=117 d=117]", "decode", 117, 117),
        ("decode[bs=5 tok=104 p=1 d=4]", "mixed", 104, 5),
        ("decode[bs=8 tok=32 d=8 spec=3 tbo=1]", "verify", 32, 8),
        ("eager_decode[bs=9 tok=9 ctx=[7, 8, 9]...+6]", "decode", 9, 9),
        ("dummy_decode[bs=1 tok=1 d=1]", "idle", None, None),
        ("propose_eagle[0/3 tok=4 bs=1/1 graph]", "draft", None, None),
        ("ProfilerStep#4", "unknown", None, None),
    ],
)
def test_marks(name, phase, tokens, requests):
    batch = parse_mark(name)
    assert (batch.phase, batch.tokens, batch.requests) == (phase, tokens, requests)


def test_ops_belong_to_the_step_that_launched_them():
    recording = load(queued([GEMM, NORM], steps=3))
    assert recording.ops.step.tolist() == [0, 0, 1, 1, 2, 2]
    assert recording.steps.duration_ns.tolist() == [202 * US, 202 * US, 201 * US]


def test_a_step_ends_with_its_own_ops_when_the_server_then_idles():
    s = Sketch()
    for start in (0, 50_000):
        s.mark(PREFILL, start, start + 5)
        s.kernel(GEMM, start + 5, start + 105, launch=start + 1)
    assert load(s).steps.duration_ns.tolist() == [100 * US] * 2
    assert analyze(s, window="steps").critical_path.length_ns == 200 * US


def test_nested_marks_are_one_step():
    s = queued([GEMM], mark="step[DECODE bs=8]")
    s.mark("step[DECODE bs=8]", -1, 9)
    s.mark("ProfilerStep#1", -2, 10)
    assert load(s).steps[["phase", "tokens"]].values.tolist() == [["decode", 8]]


def test_phases_are_never_averaged_together():
    s, now = Sketch(), 100
    for place, (mark, name, ns) in enumerate([(PREFILL, GEMM, 1000), (DECODE, ATTENTION, 10)] * 3):
        s.mark(mark, 5 * place, 5 * place + 4)
        s.kernel(name, now, now + ns, launch=5 * place + 1)
        now += ns
    result = analyze(s, window="steps")
    assert result.phases[["phase", "steps", "step_ns"]].values.tolist() == [
        ["prefill", 3, 1000 * US],
        ["decode", 3, 10 * US],
    ]
    assert result.by_phase["decode"].critical_path.role_ns == {"attention": 30 * US}
    assert result.by_phase["prefill"].devices.busy_ns[0] == 3000 * US


def test_steps_and_layers_are_found_without_marks():
    steps = load(queued(["indexSelectLargeIndex", *LAYER * 3, NORM, GEMM, SAMPLE], steps=4, mark=None)).steps
    assert steps.layers.tolist() == [3] * 4
    assert steps.duration_ns[0] == 34 * 101 * US


def test_a_head_that_uses_the_layers_own_kernels_still_ends_a_step():
    block = [MUL, GEMM, ADD, GEMM, ACTIVATION]
    steps = load(queued([*block * 6, MUL, GEMM], steps=3, mark=None)).steps
    assert steps.duration_ns[:2].tolist() == [32 * 101 * US] * 2
    assert steps.layers.tolist() == [6] * 3


def test_one_pass_through_a_model_is_one_step():
    assert load(queued(LAYER * 5, mark=None)).steps.layers.tolist() == [5]


def test_layers_are_found_inside_a_graph_replay():
    s = Sketch()
    s.mark(DECODE, 0, 20)
    graph = s.call("cudaGraphLaunch", 1, 10)
    for place, name in enumerate(LAYER * 4):
        s.kernel(name, 12 + 5 * place, 17 + 5 * place, by=graph)
    assert load(s).ops.layer.tolist() == [layer for layer in range(4) for _ in LAYER]


def test_an_optimisers_loop_is_not_layers():
    assert load(queued([GEMM, *[ADD, MUL] * 20], mark="ProfilerStep#1")).steps.layers.isna().all()


def test_position_settles_what_a_name_cannot():
    top_k, softmax = "at::native::sbtopk::gatherTopK", "softmax_warp_forward"
    names = [
        NORM,
        GEMM,
        GEMM,
        softmax,
        GEMM,
        GEMM,
        NORM,
        GEMM,
        top_k,
        GEMM,
        ACTIVATION,
        GEMM,
        NORM,
        GEMM,
        top_k,
    ]
    assert " ".join(load(queued(names)).ops.role) == (
        "norm dense_gemm attention attention attention dense_gemm norm router router "
        "expert_gemm activation expert_gemm norm dense_gemm sampling"
    )


def test_a_range_declares_the_role_of_what_it_launches():
    s = queued([GEMM, GEMM])
    s.mark("gpuscope::expert_gemm", 3.5, 5)
    assert load(s).ops.role.tolist() == ["dense_gemm", "expert_gemm"]
