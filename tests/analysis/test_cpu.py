import pytest
from sketch import GEMM, US, Sketch, analyze, causes, load, queued

import gpuscope


def cpu_job(marked):
    """Rank 1 multiplies for 900 us and rank 0 for 300. Then they exchange for 100, and each adds for 50."""
    sketches = Sketch(0, 2, gpu=False), Sketch(1, 2, gpu=False)
    for s, ns in zip(sketches, (300, 900), strict=True):
        s.span("cpu_op", "aten::linear", 0, ns)
        s.span("cpu_op", "aten::mm", 1, ns - 1)
        s.span("cpu_op", "aten::view", ns + 1, ns + 4)
        s.span("cpu_op", "c10d::alltoall_base_", ns + 10, ns + 15)
        s.mark("gloo:all_to_all", ns + 20, 1020, thread=2)
        s.span("cpu_op", "aten::copy_", 1000, 1010, thread=2)
        if marked:
            s.mark("gpuscope::wait", ns + 16, 1025)
        s.span("cpu_op", "aten::add", 1030, 1080)
    return sketches


@pytest.mark.parametrize("marked", [True, False])
def test_the_path_runs_through_cpu_ops_and_gloo(marked):
    assert causes(*cpu_job(marked)) == {"compute": 950, "communication": 100, "host": 30}
    assert analyze(*cpu_job(marked)).collectives.wait_ns == {0: 600 * US, 1: 0}


@pytest.mark.parametrize("marked", [True, False])
def test_a_wait_shrinks_with_the_peer_that_caused_it(marked):
    found = gpuscope.whatif(load(*cpu_job(marked)), scale={"linear": 0.5}, window="all")
    assert found.predicted_ns == 630 * US


def test_a_cpu_run_has_no_kernels_or_launch_figures_and_says_so():
    result = analyze(*cpu_job(True))
    data = result.to_dict()
    assert (data["on_cpu"], data["launches"], data["devices"][0]["kernels"]) == (True, None, None)
    assert "cpu_only" in result.health.code.tolist()
    assert repr(result).startswith("[CPU]")


def test_a_gpu_servers_front_end_is_no_cpu_run():
    result = analyze(queued([GEMM]), cpu_job(True)[1])
    assert not result.recording.on_cpu
    assert result.devices["rank"].tolist() == [0]


def test_a_late_gloo_thread_is_no_sign_of_missing_work():
    s = Sketch(gpu=False)
    s.span("cpu_op", "aten::mm", 0, 100)
    s.span("cpu_op", "c10d::alltoall_base_", 110, 115)
    s.mark("gloo:all_to_all", 3000, 3100, thread=2)
    assert "cut_from_longer_trace" not in analyze(s).health.code.tolist()


@pytest.mark.parametrize(
    ("outer", "inner", "ns", "compute"),
    [
        ("zentorch::linear", "aten::empty", 90, 100),
        ("_moe_C::topk_softmax", "aten::copy_", 90, 100),
        ("graph_0_cpp_fused_add_0", "aten::empty", 5, 100),
        ("mine::kernel", "aten::copy_", 10, 100),
        ("mine::block", "aten::mm", 80, 80),
        ("mine::block", "theirs::kernel", 10, 10),
        ("vllm::unified_kv_cache_update", "aten::copy_", 10, 10),
        ("_c10d_functional::wait_tensor", "aten::view", 10, 0),
    ],
)
def test_a_native_op_of_any_namespace_computes_and_a_wrapper_does_not(outer, inner, ns, compute):
    s = Sketch(gpu=False)
    s.span("cpu_op", "aten::add", 0, 10)
    s.span("cpu_op", outer, 20, 120)
    s.span("cpu_op", inner, 25, 25 + ns)
    s.span("cpu_op", "aten::add", 130, 140)
    assert causes(s) == {"compute": 20 + compute, "host": 120 - compute}


def test_the_embedding_shows_that_an_argmax_samples_where_norms_are_written_out():
    s = Sketch(gpu=False)
    names = ["embedding", "rsqrt", "linear", "scaled_dot_product_attention", "linear", "matmul", "argmax"]
    for place, name in enumerate(names * 3):
        s.span("cpu_op", f"aten::{name}", 20 * place, 20 * place + 10)
    ops = load(s).ops
    assert ops["role"][ops["name"] == "argmax"].tolist() == ["sampling"] * 3


def test_a_slow_call_into_gloo_is_no_kernel_being_loaded():
    s = Sketch(0, 2, gpu=False)
    for step in range(8):
        at, ns = step * 100_000, 50_000 if step == 5 else 10
        s.mark("step[DECODE bs=1]", at, at + 90_000)
        s.span("cpu_op", "aten::mm", at + 1, at + 100)
        s.span("cpu_op", "c10d::allreduce_", at + 110, at + 110 + ns)
        s.mark("gloo:all_reduce", at + 115, at + 200 + ns, thread=2)
    assert "first loaded" not in " ".join(analyze(s, window="steps").health["message"])


def test_compiling_vllm_removes_the_python_between_ops_but_not_a_custom_ops_own():
    def saved_us(wrapped):
        s = Sketch(gpu=False)
        for at in range(0, 8 * 4400, 4400):
            s.mark("execute_context_0(0)_generation_4(4)", at, at + 4390)
            for start in range(at + 10, at + 4000, 1100):
                for place, name in enumerate(("pow", "add", "mul", "linear")):
                    s.span("cpu_op", f"aten::{name}", start + 20 * place, start + 20 * place + 15)
                if wrapped:
                    s.span("cpu_op", "vllm::unified_attention", start + 76, start + 500)
                s.span("cpu_op", "_C::cpu_attention_with_kv_cache", start + 475, start + 495)
                s.span("cpu_op", "_C::cpu_fused_moe", start + 800, start + 1090)
        found = analyze(s, window="steps").recommendations
        (change,) = (each for each in found if each.title == "Compile the model")
        return (change.baseline_step_ns - change.predicted_step_ns) / US

    # Four layers, each with 400 us of Python before its attention.
    assert saved_us(False) - saved_us(True) == pytest.approx(4 * 400, rel=0.05)
