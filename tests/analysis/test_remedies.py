"""A remedy fits the profiler that wrote the trace, and the engine."""

import ast
import re
from pathlib import Path

import pytest
from readers.exports import RUNTIME, export, launch
from readers.samples import rocprof_results
from sketch import GEMM, analyze, queued

import gpuscope
from gpuscope.analysis.remedies import fitted
from gpuscope.analysis.timeline import Process
from gpuscope.trace import Finding

TORCHS_OWN = r"KINETO|ProfilerActivity|CPU (and CUDA )?activity|stacks?\b|shapes|step\(\)|warm-up step"


def remedies(result):
    return dict(zip(result.health.code, result.health.remedy, strict=True))


def test_an_nsight_trace_whose_kernels_end_early(tmp_path):
    file = export(tmp_path / "a.sqlite", **{RUNTIME: [launch(10, 20, 1), launch(30, 40, 2)]})
    found = remedies(gpuscope.analyze(file))
    assert "nsys" in found["launches_without_kernels"] and "nsys" in found["no_steps"]
    assert not re.search(TORCHS_OWN + "|{marks}", " ".join(found.values()))


@pytest.mark.parametrize(
    ("engine", "remedy"),
    [("sglang", "use gpuscope record --server"), ("vllm", "--profiler-config"), (None, "gpuscope.step")],
)
def test_an_nsight_trace_without_steps_is_told_how_its_engine_marks_them(engine, remedy):
    process = Process(0, "", None, {}, {"format": "nsight"}, False, (), engine)
    assert remedy in fitted(Finding("no_steps", "", ""), [process]).remedy


def test_a_rocprof_trace(tmp_path):
    (file := tmp_path / "results.json").write_bytes(rocprof_results())
    found = remedies(gpuscope.analyze(file))
    assert "ROCm" in found["kernels_without_launches"]
    assert not re.search(TORCHS_OWN + "|nsys", " ".join(found.values()))


@pytest.mark.parametrize(
    ("mark", "setting"),
    [
        ("step[DECODE bs=4]", '"with_stack": false in SGLang'),
        ("execute_context_0(0)_generation_4(4)", "torch_profiler_with_stack off in vLLM"),
        ("ProfilerStep#1", "with with_stack off"),
    ],
)
def test_stacks_are_turned_off_by_the_engines_own_setting(mark, setting):
    sketch = queued([GEMM], steps=2, mark=mark)
    sketch.span("python_function", "model.py(1): forward", 0, 1)
    assert setting in remedies(analyze(sketch))["stack_tracing"]


@pytest.mark.parametrize("form", ["nsight", "rocprofv3"])
def test_no_finding_of_the_analysis_keeps_a_setting_of_torchs(form):
    process, seen = Process(0, "", None, {}, {"format": form}, False, ()), set()
    for part in ("analysis", "replay"):
        for file in (Path(gpuscope.__file__).parent / part).rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_text("utf-8"))):
                match node:
                    case ast.Call(ast.Name("Finding"), [ast.Constant(code), _, ast.Constant(remedy)]):
                        if re.search(TORCHS_OWN, fitted(Finding(code, "", remedy), [process]).remedy):
                            seen.add(code)
    assert seen == {"stack_tracing"}  # only torch.profiler's traces have stacks
