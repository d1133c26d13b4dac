"""Device formats with no reader are refused by name."""

import json

import pytest
from readers.samples import codes, event, kernel
from sketch import ADD, MUL, queued

import gpuscope
from gpuscope.errors import InputError
from gpuscope.readers import load

HOST = event("cpu_op", "aten::mm", 0, 9)


def row(kind, name):
    return {"name": f"{kind}_name", "ph": "M", "pid": 2, "args": {"name": name}}


def bare(name):
    return {"ph": "X", "name": name, "pid": 2, "tid": 1, "ts": 5e9, "dur": 1}


def write(path, events, **header):
    path.write_text(json.dumps(header | {"traceEvents": events}))
    return path


@pytest.mark.parametrize(
    ("events", "name"),
    [
        ([bare("AscendCL@aclrtSynchronizeDevice")], "Ascend"),
        ([row("process", "Ascend Hardware"), bare("MatMulV2")], "Ascend"),
        ([{}, row("thread", "Hip 41"), bare("Cijk_Ailk")], "RPD"),
        ([row("process", "/device:TPU:0"), bare("fusion.1")], "TPU"),
        ([row("process", "/device:GPU:0"), bare("fusion.1")], "XLA"),
        ([event("mtia_ccp_events", "job", 1, 1)], "MTIA"),
        ([event("hpu_op", "gemm", 1, 1)], "Gaudi"),
        ([event("xpu_runtime", "urEnqueueKernelLaunch", 1, 1)], "XPU"),
        ([bare("hipLaunchKernel")], "another tool converted"),
    ],
)
def test_it_is_refused_even_beside_a_front_end(tmp_path, events, name):
    write(tmp_path / "device.json", [HOST, *events])
    write(tmp_path / "async_llm.json", [HOST])
    with pytest.raises(InputError, match=f"{name}.*does not read"):
        load([tmp_path])


def test_the_backend_gives_a_host_only_trace_away(tmp_path):
    with pytest.raises(InputError, match="Ascend or Gaudi"):
        load([write(tmp_path / "a.json", [HOST], distributedInfo={"backend": "hccl"})])


@pytest.mark.parametrize(
    ("file", "name"), [("h_1_ascend_pt/FRAMEWORK/torch.op_range", "Ascend"), ("h.xplane.pb", "XLA")]
)
def test_a_binary_profile_is_known_by_its_path(tmp_path, file, name):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_bytes(b"\x0a\x07binary")
    with pytest.raises(InputError, match=name):
        load([tmp_path])


def test_another_devices_kernels_are_read_with_a_warning(tmp_path):
    events = [event("xpu_runtime", "urEnqueueKernelLaunch", 1, 1, correlation=1), kernel("gemm", 3, 4)]
    (trace,) = load([write(tmp_path / "a.json", events)]).traces
    assert (len(trace.ops), codes(trace)) == (1, ["other_device"])


def test_another_device_gets_times_but_no_verdict_or_advice(tmp_path):
    sketch = queued([ADD, MUL] * 8, steps=5, ns=4)
    known = gpuscope.analyze(sketch.write(tmp_path / "cuda.json"))
    sketch.span("xpu_runtime", "urEventWait", 0, 1)
    found = gpuscope.analyze(sketch.write(tmp_path / "xpu.json"))
    assert known.critical_path.bound and known.recommendations
    assert (found.phases["step_ns"][0], found.critical_path.bound, found.recommendations) == (
        80_000,
        None,
        (),
    )


def test_a_range_named_like_a_category_is_no_device(tmp_path):
    (trace,) = load([write(tmp_path / "a.json", [HOST, event("user_annotation", "hpu_op", 1, 1)])]).traces
    assert (len(trace.spans), codes(trace)) == (2, [])
