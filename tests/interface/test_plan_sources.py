"""The planner takes a recording for each phase, but never a before and an after."""

import json

import pytest
from sketch import GEMM, PREFILL, Sketch, queued

import gpuscope

DECODE = "execute_context_0(0)_generation_1(1)"
OPTIONS = {"input_tokens": 512, "output_tokens": 4, "layout": "colocated", "gpus": 1}


def recorded(folder, *marks):
    """Ten minutes apart."""
    for take, mark in enumerate(marks):
        sketch, ns = Sketch(clock=take * 600_000_000), 9000 if mark == PREFILL else 1000
        queued([GEMM], steps=4, ns=ns, mark=mark, sketch=sketch).write(folder / f"take{take}.json")
    return folder


def test_prefill_and_decode_that_were_recorded_apart_fit_together(command, tmp_path):
    found = json.loads(
        command(
            "plan",
            recorded(tmp_path, PREFILL, DECODE),
            *(f"--{key.replace('_', '-')}={value}" for key, value in OPTIONS.items()),
            "--concurrency=1",
            "--json",
        ).out
    )
    (point,) = found["points"]
    assert (point["ttft_ms"], point["tpot_ms"]) == pytest.approx((9, 1), rel=0.15)
    assert any("recorded separately" in note for note in gpuscope.plan(tmp_path, **OPTIONS).notes)


def test_two_recordings_of_one_phase_are_refused(tmp_path):
    with pytest.raises(gpuscope.InputError, match="2 separate recordings"):
        gpuscope.plan(recorded(tmp_path, DECODE, DECODE), **OPTIONS)
