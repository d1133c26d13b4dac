"""Recording goes on when a release of torch lacks one of the private names that it uses."""

import importlib
import json
import re
import threading
from pathlib import Path

import pytest
import torch
from torch import distributed

import gpuscope
from gpuscope.collectors import marks, torch_names
from gpuscope.collectors.marks import ranges

MARKS = ["gpuscope::step phase=decode tokens=2", "gpuscope::router"]
AUTOGRAD, PROFILER = torch._C._autograd, torch.autograd.profiler
FLAG, CONFIG = (PROFILER, "_is_profiler_enabled"), (torch._C._profiler, "_ExperimentalConfig")
NAMES = [
    (AUTOGRAD, "_record_function_with_args_enter"),
    (AUTOGRAD, "_record_function_with_args_exit"),
    (AUTOGRAD, "_profiler_enabled"),
    FLAG,
    CONFIG,
]


@pytest.fixture
def without():
    def load():
        for module in (torch_names, ranges):
            importlib.reload(module)
        marks._load()

    def remove(*names):
        for owner, name in names:
            patch.delattr(owner, name, raising=False)
        load()
        return patch

    with pytest.MonkeyPatch.context() as patch:
        yield remove
    load()


def serve():
    for number in (1, 2, 3):
        with gpuscope.step("decode", tokens=number), gpuscope.span("router"):
            torch.ones(number)


@pytest.mark.parametrize("gone", [*([name] for name in NAMES), NAMES], ids=[*(n for _, n in NAMES), "all"])
def test_marks_work_idle_and_recorded(gone, without, tmp_path, names, caplog):
    without(*gone)
    serve()
    assert type(gpuscope.step()) is marks._Idle
    with gpuscope.profile(tmp_path, warmup=1, steps=1):
        serve()
    assert names(tmp_path, "gpuscope::")[-2:] == MARKS
    assert ("only this thread is recorded" in caplog.text) == (CONFIG in gone)
    assert type(gpuscope.span("router")) is marks._Idle


def test_marks_reach_a_plain_profiler_without_the_flag(without):
    without(FLAG)
    with torch.profiler.profile() as theirs:
        serve()
    assert set(MARKS) < {event.name for event in theirs.events()}


def test_an_option_that_is_gone_costs_only_itself():
    options, missing = torch_names.profiler_options(profile_all_threads=True, gone=True, unwanted=False)
    assert (list(options), missing) == (["experimental_config"], {"gone"})


def test_it_gives_way_through_the_public_method(monkeypatch, tmp_path, names, caplog):
    # Torch itself calls the private one, so it is hidden only from us.
    find = torch_names._find
    monkeypatch.setattr(torch_names, "_find", lambda path: None if "_prepare_trace" in path else find(path))
    with gpuscope.profile(tmp_path, warmup=0):
        torch.eye(1)
        with torch.profiler.profile():
            serve()
    assert names(tmp_path, "aten::eye") and not names(tmp_path, "aten::ones")
    assert "a profiler of its own" in caplog.text


def test_the_rank_is_known_without_the_profilers_method(monkeypatch):
    assert torch_names.distributed_info(object()) is None
    for name, value in {
        "is_initialized": True,
        "get_rank": 3,
        "get_world_size": 8,
        "get_backend": "x",
    }.items():
        monkeypatch.setattr(distributed, name, lambda value=value: value)
    assert (
        json.dumps(torch_names.distributed_info(object())) == '{"backend": "x", "rank": 3, "world_size": 8}'
    )


def test_gpus_in_use_are_told_by_their_memory(without):
    patch = without((torch._C, "_cuda_hasPrimaryContext"))
    patch.setattr(torch.cuda, "memory_reserved", [0, 2**21].__getitem__)
    assert [torch_names.has_context(device) for device in (0, 1)] == [False, True]


def test_the_start_of_cuda_is_polled_for(without):
    started, heard = threading.Event(), threading.Event()
    without((torch.cuda, "_lazy_call")).setattr(torch.cuda, "is_initialized", started.is_set)
    torch_names.when_cuda_starts(heard.set)
    assert not heard.wait(0.1)
    started.set()
    assert heard.wait(30)


def test_products_hold_the_stream(without):
    without((torch.cuda, "_sleep")).setattr(torch_names, "_HOLD_WIDTH", 2)
    with torch.profiler.profile() as profile:
        torch_names.hold_stream(torch.device("cpu"))
    assert [event.name for event in profile.events()].count("aten::mm") == torch_names._HOLD_PRODUCTS


def test_the_compilers_wrapper_is_found_if_it_is_there(without):
    frames = importlib.import_module("torch._dynamo.eval_frame")
    assert torch_names.compiled_wrappers() == {frames.OptimizedModule}
    without((frames, "OptimizedModule"))
    assert torch_names.compiled_wrappers() == set()


def test_private_names_stay_in_their_two_files():
    private = re.compile(
        r"(?<![\"\w])(torch|numba|cuda|profiler|_profile)(\.\w+)*(\.| import )_[a-zA-Z]|numba\.core"
    )
    root = Path(__file__).parents[2]
    files = [
        file
        for part in ("gpuscope", "collectors", "reference_kernels")
        for file in (root / part).rglob("*.py")
    ]
    assert {file.name for file in files if private.search(file.read_text())} == {
        "torch_names.py",
        "compiler.py",
    }
