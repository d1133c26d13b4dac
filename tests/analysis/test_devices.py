import pandas as pd
from sketch import ALL_REDUCE, GEMM, NORM, US, Sketch, analyze

DISPATCH = "deep_ep::internode::dispatch"


def test_busy_is_a_union_and_roles_are_sums():
    s = Sketch()
    s.kernel(GEMM, 10, 60, launch=0)
    s.kernel(NORM, 55, 70, launch=2)  # dependent launch
    s.kernel(GEMM, 90, 100, launch=4)
    s.kernel("Memset (Device)", 100, 104, launch=6, category="gpu_memset")
    device = analyze(s).devices.iloc[0]
    assert (device.ops, device.kernels, device.span_ns, device.busy_ns) == (4, 3, 94 * US, 74 * US)
    assert device.role_ns == {"dense_gemm": 60 * US, "norm": 15 * US}


def test_a_kernel_launched_early_does_not_run_while_it_waits():
    s = Sketch()
    s.kernel(GEMM, 10, 60, launch=0)
    s.kernel(NORM, 12, 70, launch=2)
    assert analyze(s).launches.by_kernel[["role", "total_ns", "running_ns"]].values.tolist() == [
        ["dense_gemm", 50 * US, 50 * US],
        ["norm", 58 * US, 10 * US],
    ]


def test_communication_is_hidden_by_kernels_but_not_by_copies():
    s = Sketch()
    s.kernel(GEMM, 10, 60, launch=0)
    s.kernel(DISPATCH, 40, 100, launch=2, stream=20, grid=[20, 1, 1])
    s.kernel("Memcpy DtoD (Device -> Device)", 70, 80, launch=4, category="gpu_memcpy")
    s.kernel(ALL_REDUCE, 90, 120, launch=6, stream=21, grid=[8, 1, 1])
    result = analyze(s)
    assert result.devices[["comm_ns", "exposed_comm_ns"]].values.tolist() == [[80 * US, 60 * US]]
    assert result.overlap[["library", "collective", "hidden_ns", "exposed_ns", "sms"]].values.tolist() == [
        ["DeepEP", "dispatch", 20 * US, 40 * US, 20],
        ["NCCL", "all_reduce", 0, 30 * US, 8],
    ]


def test_launch_overhead_has_four_parts_and_queueing_is_none_of_them():
    s = Sketch()
    s.span("cpu_op", "aten::mm", 0, 3)
    s.kernel(GEMM, 5, 105, launch=1)
    s.kernel(NORM, 107, 110, launch=4)  # queued for 100 us, then a gap of 2
    s.span("cpu_op", "aten::mm", 140, 152)
    s.kernel(GEMM, 154, 200, launch=150)  # starved for 40, then 1 in the call and 3 of latency
    found = analyze(s).launches
    assert (found.call_ns, found.latency_ns, found.gap_ns, found.starved_ns) == (
        3 * US,
        3 * US,
        2 * US,
        40 * US,
    )
    assert (found.short_kernels, found.max_queue_depth) == (1, 1)
    assert sum(found.idle_ns.values()) == 46 * US
    assert found.by_op[["op", "count", "starved_ns"]].values.tolist() == [["aten::mm", 2, 40 * US]]
    assert found.by_kernel.set_index("role").gap_ns.to_dict() == {"dense_gemm": 0, "norm": 2 * US}


def test_idle_time_after_a_sync_is_told_from_a_slow_host():
    s = Sketch()
    s.kernel(GEMM, 5, 100, launch=0)
    s.call("cudaStreamSynchronize", 2, 102)
    s.kernel(GEMM, 134, 140, launch=130)
    s.kernel(GEMM, 194, 200, launch=190)
    idle = analyze(s).launches.idle_ns
    assert (idle["after_sync"], idle["host"]) == (30 * US, 50 * US)


def test_without_launch_records_the_launch_figures_are_null():
    s = Sketch()
    s.kernel(GEMM, 0, 10)
    s.kernel(NORM, 12, 20)
    found = analyze(s).launches
    assert (found.call_ns, found.latency_ns, found.starved_ns, found.gap_ns) == (None, None, None, 2 * US)
    assert pd.isna(found.by_kernel.call_ns).all()
    assert (found.idle_ns["host"], found.idle_ns["gap"], found.profiler_ns) == (None, 2 * US, None)
