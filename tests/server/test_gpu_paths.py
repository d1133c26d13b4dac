"""What can be shown of the GPU paths on a CPU, and then the paths themselves."""

import gzip
import json
import os
import pickle
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from server.compare import assert_close, assert_identical
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpuscope.reference_kernels.server import model, worker
from gpuscope.reference_kernels.server.job import plan_job
from gpuscope.reference_kernels.server.launch import launch
from gpuscope.reference_kernels.server.mail import Mail
from gpuscope.reference_kernels.server.metrics import tokens_by_request
from gpuscope.reference_kernels.server.model import Model
from gpuscope.reference_kernels.server.run import record
from gpuscope.reference_kernels.server.settings import Settings


def test_a_replica_built_without_the_launcher_has_the_servers_attention_settings():
    """As in the overhead benchmark."""
    torch.backends.cuda.enable_cudnn_sdp(True)
    inbox, outbox = os.pipe()
    worker.build(plan_job(Settings(model="tiny", ranks=1, device="cpu")), 0, Mail(inbox, [outbox]))
    os.close(inbox)
    os.close(outbox)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it repeats the captured operations on the same memory and runs no Python."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.calls.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays += 1
        for function, args, kwargs, captured in self.calls:
            for old, new in zip(tree_leaves(captured), tree_leaves(function(*args, **kwargs)), strict=True):
                if not isinstance(old, torch.Tensor):
                    assert old == new, f"{function} gave the host a value that changes between steps"
                elif old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.mark.parametrize("exchange", [False, True])
def test_decode_survives_capture_and_replay(exchange, tiny, serve_here, reference, monkeypatch):
    tapes, routed = [], []
    monkeypatch.setattr(model, "record_routing", lambda choices, *_, **__: routed.append(choices.tolist()))

    @contextmanager
    def capture(tape, pool, capture_error_mode):
        tapes.append(tape)
        with tape:
            yield

    def all_to_all(out, rows, *sizes, **options):
        out.copy_(rows)

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Tape)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    if exchange:
        monkeypatch.setattr(torch.distributed, "all_to_all_single", all_to_all)
        monkeypatch.setattr(
            worker, "Model", lambda *parts: Model(*parts[:-1], SimpleNamespace(size=lambda: 1))
        )
    job = plan_job(tiny(dtype="float32", experts="grouped"))

    run = serve_here(replace(job, settings=replace(job.settings, cuda_graphs=True)))

    assert_close(run, reference, "float32")
    assert len(tapes) == 3
    assert all(tape.replays for tape in tapes)
    if not exchange:
        # A graph's routing is read from the tensors that it filled. Its padding is routed too.
        graphed, routed[:] = routed.copy(), []
        serve_here(replace(job, settings=replace(job.settings, padded=True)))
        assert graphed == routed
        assert len({str(choices) for choices in routed}) > 10


INTERPRETED = """
import gc, os, pickle, sys
gc.disable()
from gpuscope.reference_kernels.ops import fused
from gpuscope.reference_kernels.server import experts, mail, worker
worker.choose_kernels = lambda _: experts.Kernels(fused, fused.grouped_gemm, fused.grouped_gemm_fp8)
pickle.dump(worker.work(pickle.load(sys.stdin.buffer), 0, mail.Mail(os.pipe()[0], [])), sys.stdout.buffer)
"""


def test_the_triton_kernels_fit_the_model_under_the_interpreter(tiny, serve_here):
    settings = tiny(layers=1, requests=1, input_tokens=3, output_tokens=2, experts="grouped")
    job = replace(plan_job(replace(settings, dtype="float32")), keep_logits=True)
    output = subprocess.check_output(
        [sys.executable, "-c", INTERPRETED],
        input=pickle.dumps(job),
        env=os.environ | {"TRITON_INTERPRET": "1"},
    )
    assert_close(tokens_by_request(job, [pickle.loads(output)]), serve_here(settings), "float32")


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} CUDA device(s)")


def serve_on_gpus(variants):
    jobs = [replace(plan_job(replace(settings, device="cuda")), keep_logits=True) for settings in variants]
    return [tokens_by_request(job, results) for job, results in zip(jobs, launch(jobs, print), strict=True)]


@pytest.mark.gpu
@needs_gpus(1)
def test_triton_kernels_and_graphs_agree_with_the_loop(tiny):
    grouped = tiny(dtype="bfloat16", experts="grouped")
    variants = [grouped, replace(grouped, fused=True), replace(grouped, fused=True, cuda_graphs=True)]
    if torch.cuda.get_device_capability() >= (8, 9):
        variants.append(replace(variants[-1], fp8=True))
    exact, *runs = serve_on_gpus([tiny(), *variants])
    for settings, run in zip(variants, runs, strict=True):
        assert_close(run, exact, "fp8" if settings.fp8 else "bfloat16")


@pytest.mark.gpu
@needs_gpus(2)
def test_nccl_changes_no_token(tiny):
    two = tiny(ranks=2)
    exact, graphed, *runs = serve_on_gpus(
        [
            replace(two, replicate_experts=True),
            replace(two, dtype="bfloat16", experts="grouped", fused=True, cuda_graphs=True, overlap=True),
            two,
            replace(two, overlap=True, padded=True),
            replace(two, schedule="disaggregated"),
        ]
    )
    assert_close(graphed, exact, "bfloat16")
    for run in runs:
        assert_identical(run, exact)


@pytest.mark.gpu
@needs_gpus(1)
def test_a_gpu_recording_has_graph_launches_and_their_kernels(tiny, tmp_path):
    record(tmp_path / "run", tiny(device="cuda", dtype="bfloat16", experts="grouped", cuda_graphs=True))
    events = json.loads(gzip.decompress((tmp_path / "run/rank0.pt.trace.json.gz").read_bytes()))[
        "traceEvents"
    ]
    launches = {
        event["args"]["correlation"] for event in events if event["name"].startswith("cudaGraphLaunch")
    }
    assert launches
    assert launches <= {event["args"]["correlation"] for event in events if event.get("cat") == "kernel"}
