import math
from dataclasses import replace

import numpy as np
import pytest

from gpuscope.deployment.batch import Batch
from gpuscope.deployment.kernel_times import Rates, usual_ns
from gpuscope.deployment.parallel import Parallel
from gpuscope.deployment.precision import BF16, FP4, FP8, INT4, Checkpoint, Precisions
from gpuscope.deployment.roofline import bounds
from gpuscope.deployment.shape import Attention, Experts, Layer, Mlp, ModelShape
from gpuscope.deployment.step import StepWork
from gpuscope.deployment.touched import touched_at_fewest
from gpuscope.deployment.work import Gemm, collective_work, gemm_work
from gpuscope.rules import Gpu, Role
from gpuscope.serving.carrying import carried_over
from gpuscope.serving.constants import Constants, EngineCosts
from gpuscope.serving.expected import System, expected_steps, uncalibrated
from gpuscope.serving.steptime import ATTENTION, COMMUNICATION, CONTEXT, EXPERTS, HOST, PAIR, PREFILL, TOKEN

# At half of these peaks, a ms does 1e11 FLOPs, reads 5e8 bytes, and sends 5e7 or between machines 5e6.
GPU = Gpu("round", bf16_tflops=200, fp8_tflops=400, memory_tbps=1, link_gbps=100, network_gbps=10)
HALF = Rates(0, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 1, 0.5, 2, 10, 0.5)
PLAIN = Constants(HALF, skew=1, imbalance=0, front_token_us=0, vllm=EngineCosts(0, 0, 0, 0.5, 0, 0))
FULL = Layer(Attention(32, 4, 128, 128), Experts(128, 8, 768))
WINDOWED = replace(FULL, mixer=replace(FULL.mixer, window=128))
MODEL = Checkpoint(ModelShape(2048, 1000, (FULL, WINDOWED) * 5), Precisions())
SYSTEM = System(MODEL, GPU, "vllm", 8192, 8192, PLAIN)
FITTED = System(MODEL, GPU, "sglang", 4096, 4096)
EXPERT = 3 * 2048 * 768
LAYOUTS = ["tp1", "tp4", "tp4ep4", "dp4", "dp8ep8", "tp2dp8ep16", "tp2pp2"]


def steps(layout="tp1", system=SYSTEM):
    return expected_steps(system, Parallel.parse(layout))


def test_a_kernel_takes_its_fixed_cost_and_the_slower_resource():
    def us(rows, weights=BF16, inputs=BF16):
        work = gemm_work(Role.DENSE_GEMM, "qkv", Gemm(rows, 10_000, 10_000, weights), inputs, BF16)
        return usual_ns(work, GPU, replace(HALF, kernel_us=3)) / 1e3

    assert us(1) == pytest.approx(403, rel=1e-3)
    assert us(1, FP8, FP8) == pytest.approx(203, rel=1e-3)
    assert us(100_000) == pytest.approx(200_000, rel=1e-2)
    assert us(100_000, FP8, FP8) == pytest.approx(100_000, rel=1e-2)
    assert us(100_000, INT4) == pytest.approx(400_000, rel=1e-2)


@pytest.mark.parametrize(
    ("kind", "gpus", "us"),
    [
        ("all_reduce", 4, 4 + 1.5e6 / 5e4),
        ("all_reduce", 16, 8 + 10 + 1.875e6 / 5e4 + 1.875e6 / 8 / 5e3),
        ("dispatch", 8, 10 + 0.875e6 / 5e4),
        ("dispatch", 32, 10 + 0.75e6 / 5e3),
    ],
)
def test_collectives_slow_down_between_machines(kind, gpus, us):
    assert usual_ns(collective_work(kind, gpus, 1e6), GPU, HALF) == pytest.approx(1e3 * us)


@pytest.mark.parametrize("gpus", [1, 2, 8])
def test_the_experts_weights_and_arithmetic_divide_among_the_gpus(gpus):
    model = steps(f"tp{gpus}ep{gpus}")
    assert model.decode_ms(1, 0)[EXPERTS] == pytest.approx(10 * 8 * 2 * EXPERT / gpus / 5e8, rel=0.02)
    assert model.decode_ms(16, 0)[EXPERTS] == pytest.approx(10 * 66 * 2 * EXPERT / gpus / 5e8, rel=0.02)
    arithmetic = 10 * 2 * 8 * EXPERT / gpus / 1e11
    assert arithmetic < model.coefficients[EXPERTS, TOKEN] < 1.5 * arithmetic  # with the passes around them


@pytest.mark.parametrize(("layout", "kv_heads"), [("tp1", 4), ("tp4", 1), ("tp8", 1), ("dp8", 0.5)])
def test_only_full_layers_grow_with_the_context(layout, kv_heads):
    expected = 5 * 2 * kv_heads * 128 * 2 / 5e8
    assert steps(layout).coefficients[ATTENTION, CONTEXT] == pytest.approx(expected, rel=0.01)


def test_one_prompt_keeps_only_one_data_parallel_rank_attending():
    alone, spread, divided = (steps(each) for each in ("tp1", "dp4ep4", "tp4ep4"))
    assert spread.prefill_ms(8192)[ATTENTION] == pytest.approx(alone.prefill_ms(8192)[ATTENTION], rel=0.02)
    assert spread.coefficients[ATTENTION, PAIR] == pytest.approx(4 * divided.coefficients[ATTENTION, PAIR])


def test_a_layer_has_two_all_reduces_and_one_gpu_none():
    assert steps("tp4").coefficients[COMMUNICATION, TOKEN] == pytest.approx(20 * 1.5 * 4096 / 5e7)
    assert not steps().coefficients[COMMUNICATION].any()


def test_a_batch_is_padded_to_the_next_graph():
    model = steps("tp4")
    assert model.decode_ms(9, 0)[COMMUNICATION] == pytest.approx(
        model.decode_ms(16, 0)[COMMUNICATION], rel=0.01
    )
    assert model.decode_ms(9, 0)[EXPERTS] < 0.8 * model.decode_ms(16, 0)[EXPERTS]


def test_ranks_wait_for_the_one_whose_experts_were_reached_most():
    uneven = replace(SYSTEM, constants=replace(PLAIN, imbalance=1))
    ratio = steps("tp4ep4", uneven).decode_ms(1, 0)[EXPERTS] / steps("tp4ep4").decode_ms(1, 0)[EXPERTS]
    assert ratio == pytest.approx(1 + math.sqrt(2 * math.log(4) * (15 / 16) / 2), rel=0.01)
    assert steps("tp4", uneven).total.tolist() == steps("tp4").total.tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("batch", [1, 7, 64, 1000])
def test_no_step_beats_its_floor(layout, batch):
    works = StepWork(MODEL, Parallel.parse(layout), touched_at_fewest).all(Batch.of_decodes(batch, 4096))
    floor_ns = sum(n * bounds(GPU, w.flops, w.bytes, w.inputs).least_ns for n, w in works if not w.collective)
    assert steps(layout, FITTED).decode_ms(batch, 4096).sum() > floor_ns / 1e6


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_measured_model_keeps_its_ratio_and_its_host_under_another_layout(layout):
    own = steps("tp2", FITTED)
    coefficients = 1.3 * own.coefficients
    coefficients[HOST, PREFILL] = 40
    measured = replace(own, coefficients=coefficients, front=(9, 0, 1))
    moved, expected = carried_over(measured, FITTED, Parallel.parse(layout)), steps(layout, FITTED)
    assert moved.decode_ms(48, 4096).sum() == pytest.approx(1.3 * expected.decode_ms(48, 4096).sum())
    assert moved.prefill_ms(4096).sum() == pytest.approx(1.3 * expected.prefill_ms(4096).sum() + 40)
    assert (moved.front, moved.parallel) == ((9, 0, 1), Parallel.parse(layout))


def test_only_a_step_too_large_for_a_graph_waits_for_its_launches():
    # Ten layers at 0.5 ms. Each rank replays its own 512 tokens.
    assert steps().least_ms([64, 64, 65, 900], [1, 448, 448, 0]).tolist() == [0, 0, 5, 0]
    assert steps("dp8ep8").least_ms([512, 520], 448).tolist() == [0, 5]
    assert steps(system=replace(FITTED, engine="trtllm")).least_ms(0, 1) == 14


def test_unmeasured_launches_are_in_great_doubt():
    known = uncalibrated(FITTED, Parallel())
    shares = [each.least_prefill_ms / known.model.least_prefill_ms for each in known.draws]
    assert min(shares) < 0.2 and max(shares) > 1


def test_two_layouts_share_most_of_their_error_but_not_all():
    draws = uncalibrated(FITTED, Parallel(tp=2)).draws
    own, other = (
        np.log([carried_over(each, FITTED, Parallel(tp=tp)).decode_ms(8, 4096).sum() for each in draws])
        for tp in (2, 4)
    )
    assert 0 < (own - other).std() < own.std()


def test_four_bits_reach_attention_only_in_a_dense_model():
    dense = replace(MODEL, shape=replace(MODEL.shape, layers=(replace(FULL, feed_forward=Mlp(768)),)))
    assert (MODEL.in_precision(FP4).attention, MODEL.in_precision(FP4).experts) == (BF16, FP4)
    assert dense.in_precision(FP4).attention == FP4 and MODEL.in_precision(FP8).attention == FP8
