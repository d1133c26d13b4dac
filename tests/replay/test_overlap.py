"""The overlap edit's costs, worked out by hand for layers of attention, four GEMMs and an all-reduce."""

import numpy as np
import pytest
from sketch import ALL_REDUCE, ATTENTION, EXPERTS, GEMM, H100, US, Sketch, load, queued

import gpuscope
from gpuscope.replay.costs import Costs
from gpuscope.replay.edits.overlap import exposed_transfers, overlap
from gpuscope.results.recording import job_of
from gpuscope.rules import Role

LAYER = [ATTENTION, *[GEMM] * 4, ALL_REDUCE]


def layers(names=LAYER, tokens=512, device=H100, **args):
    sketch = queued(names * 5, steps=3, mark=f"execute_context_1({tokens})_generation_0(0)", **args)
    sketch.header["deviceProperties"] = [device]
    return sketch


def edited(sketch):
    job = job_of(load(sketch))
    costs = Costs(job)
    overlap(job, exposed_transfers(job.timeline)).apply(costs)
    return costs


def middle_us(sketch, role):
    """What an op of 100 us takes in a middle layer, for both halves together."""
    costs = edited(sketch)
    ops = costs.job.timeline.ops
    return np.median(costs.run[ops.plays(role) & (ops.layer == 2)]) / US


@pytest.mark.parametrize(
    ("device", "grid", "held"),
    [
        (H100, [33, 1, 1], 1 / 4),
        (H100, [500, 1, 1], 1),
        (H100, None, 20 / 132),
        (H100 | {"name": "AMD Instinct MI300X", "numSms": 304}, None, 20 / 304),
        ({"id": 0, "name": "NVIDIA H20"}, [39, 1, 1], 1 / 2),
        ({"id": 0, "name": "unheard of"}, [39, 1, 1], 0.15),
    ],
)
def test_hidden_communication_still_costs_the_sms_that_it_holds(device, grid, held):
    # Each half moves for 8 + 92 / 2 us, all of it beside compute.
    assert middle_us(layers(device=device, grid=grid), Role.COMMUNICATION) == pytest.approx(2 * 54 * held)


def test_a_gemm_halves_only_above_the_ridge_of_its_own_gpu():
    def gemm_us(name, tokens):
        return middle_us(layers(tokens=tokens, device=H100 | {"name": name}), Role.DENSE_GEMM)

    # The ridges are at 295 rows and at 37. Below its ridge, each half reads all the weights.
    assert gemm_us("NVIDIA H100", 256) == gemm_us("NVIDIA H20", 32) == 200
    halved = gemm_us("NVIDIA H100", 4096)
    assert gemm_us("NVIDIA H20", 256) == halved < 110
    assert halved < gemm_us("unheard of", 400) < gemm_us("NVIDIA H100", 400) < 200


def test_an_expert_gets_only_its_share_of_the_rows():
    # A sixteenth of 4,096 tokens is still below the ridge.
    assert middle_us(layers([*LAYER, EXPERTS], tokens=4096), Role.EXPERT_GEMM) == 200


def test_a_copy_engine_takes_no_sms():
    sketch = layers()
    for event in sketch.events:
        if event["name"] == ALL_REDUCE:
            event.update(cat="gpu_memcpy", name="Memcpy PtoP (Device -> Device)")
    assert middle_us(sketch, Role.COMMUNICATION) == 0


def test_a_half_with_no_compute_beside_it_stays_exposed():
    costs = edited(layers([*LAYER, ALL_REDUCE], grid=[33, 1, 1]))
    ops = costs.job.timeline.ops
    pairs = costs.run[ops.plays(Role.COMMUNICATION) & (ops.layer == 2)] / US
    assert pairs == pytest.approx([54 / 4 + 54] * 6)


def test_eager_launches_double():
    costs = edited(layers())
    ops = costs.job.timeline.ops
    assert set(costs.call[ops.launch[ops.layer == 2]]) == {2 * US}


def test_on_a_cpu_hidden_communication_costs_half_of_the_cores():
    sketch, now = Sketch(gpu=False), 0
    for _ in range(3):
        began = now
        for role in ["attention", *["dense_gemm"] * 4, "communication"] * 5:
            sketch.span("cpu_op", "aten::copy_" if role == "communication" else "aten::mm", now, now + 100)
            sketch.mark(f"gpuscope::{role}", now, now + 100)
            now += 101
        sketch.mark("execute_context_1(512)_generation_0(0)", began, now := now + 1)
    assert middle_us(sketch, Role.COMMUNICATION) == pytest.approx(2 * 54 / 2)


def test_a_kernel_that_is_launched_early_hides_no_transfer(corpus):
    job = job_of(gpuscope.load(corpus / "moe/sglang-qwen3-30b-a3b-tp4ep4-gb300"))
    ops = job.timeline.ops
    transfers = ops.plays(Role.COMMUNICATION) & (ops.layer >= 0)
    assert transfers.any() and exposed_transfers(job.timeline)[transfers].all()
