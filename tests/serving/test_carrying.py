"""What the benchmarks of one layout say of another."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

import gpuscope
from gpuscope.deployment.parallel import Parallel
from gpuscope.deployment.precision import Checkpoint, Precisions
from gpuscope.deployment.shape import Attention, Experts, Layer, ModelShape
from gpuscope.rules import Gpu
from gpuscope.serving.calibration import Calibration
from gpuscope.serving.carrying import carried_over
from gpuscope.serving.costs import DECODE_COSTS, SPREADS, scaled
from gpuscope.serving.expected import System, expected_steps
from gpuscope.serving.steptime import CONTEXT, FIXED, HOST, PREFILL, TOKEN

GPU = Gpu("round", bf16_tflops=1000, memory_tbps=4, link_gbps=400)
SHAPE = ModelShape(2048, 1000, (Layer(Attention(32, 4, 128, 128), Experts(128, 8, 768)),) * 48)
SYSTEM = System(Checkpoint(SHAPE, Precisions()), GPU, "sglang", 8192, 8704)
OWN, OTHER = (expected_steps(SYSTEM, Parallel(tp=tp)) for tp in (2, 4))
SEEN = Calibration(
    "benchmarks", OWN, (), smallest_batch=1, largest_batch=128, prompts=(1024, 8192), longest_context=8704
)


def moved(measured, seen=SEEN):
    return carried_over(measured, SYSTEM, OTHER.parallel, seen)


def slower(model, batch):
    return model.decode_ms(batch, 8704).sum() / OTHER.decode_ms(batch, 8704).sum()


@pytest.mark.parametrize("seen", [SEEN, replace(SEEN, smallest_batch=1, largest_batch=0.4)])
def test_benchmarks_that_agree_with_the_cost_model_change_nothing(seen):
    found = moved(OWN, seen)
    assert found.coefficients == pytest.approx(OTHER.coefficients)
    assert (*found.front, found.least_prefill_ms) == pytest.approx((*OTHER.front, OTHER.least_prefill_ms))


def test_the_measured_layout_keeps_its_steps_in_any_pool():
    measured = scaled(OWN, dict.fromkeys(DECODE_COSTS, 1.2))
    assert carried_over(measured, SYSTEM, OWN.parallel, SEEN) is measured


def test_a_fixed_cost_carries_over_as_a_time_and_not_as_a_share():
    coefficients = OWN.coefficients.copy()
    coefficients[HOST, FIXED] += 10  # as with no graphs
    found = moved(replace(OWN, coefficients=coefficients))
    added = [found.decode_ms(n, 8704).sum() - OTHER.decode_ms(n, 8704).sum() for n in (1, 128)]
    assert added == pytest.approx([10, 10], rel=0.3)


def test_a_smaller_cache_shortens_only_steps_that_read_much_of_it():
    found = moved(scaled(OWN, {"cache": 0.5}))
    assert found.total[CONTEXT] / OTHER.total[CONTEXT] == pytest.approx(
        0.5 ** SPREADS["cache"].repeated, abs=0.1
    )
    assert slower(found, 1) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("measured", "least", "most"), [(1.2, 1.05, 1.13), (0.8, 0.86, 0.95), (3, 2.6, 3)])
@pytest.mark.parametrize("batch", [1, 64])
def test_a_usual_difference_carries_over_in_part_and_a_large_one_nearly_whole(measured, least, most, batch):
    assert least < slower(moved(scaled(OWN, dict.fromkeys(DECODE_COSTS, measured))), batch) < most


def test_prompts_launches_and_the_front_end_each_keep_their_own_share():
    found = moved(scaled(OWN, {"prompts": 1.5, "launch": 0.7, "front": 20}))
    assert found.total[TOKEN] / OTHER.total[TOKEN] == pytest.approx(1.5 ** SPREADS["prompts"].repeated)
    assert found.least_prefill_ms / OTHER.least_prefill_ms == pytest.approx(0.7 ** SPREADS["launch"].repeated)
    own_variance = (1 - SPREADS["front"].repeated) * SPREADS["front"].deviation ** 2
    assert np.divide(found.front, OTHER.front) == pytest.approx(20 * math.exp(-own_variance / math.log(20)))


def test_a_cost_that_was_measured_as_nothing_stays_nothing():
    found = moved(scaled(OWN, {"launch": 0, "front": 0}))
    assert (*found.front, found.least_prefill_ms, found.total[PREFILL]) == (0, 0, 0, 0, 0)


def test_half_of_the_draws_carry_all_of_a_difference():
    measured = scaled(OWN, dict.fromkeys(DECODE_COSTS, 1.2))
    # Opposite draws have opposite errors, which cancel in their product.
    pairs = [math.prod(slower(moved(replace(measured, draw=n)), 8) for n in (draw, -draw)) for draw in (1, 2)]
    assert pairs == pytest.approx([1.2**2, slower(moved(measured), 8) ** 2])


def test_the_gain_of_a_server_that_speculated_stays_under_another_layout(config, tmp_path):
    load = {"input_tokens": 512, "output_tokens": 512, "concurrency": [1]}

    def point(workers, **more):
        known = {"config": config(), "gpu": "H100", "engine": "sglang"}
        return gpuscope.plan(workers=workers, **known, **load, **more).points.iloc[0]

    own, other = point("1xtp2"), point("1xtp4")
    run = {"random_input_len": 512, "random_output_len": 512, "max_concurrency": 1, "completed": 10}
    run |= {"total_input_tokens": 5120, "total_output_tokens": 5120, "mean_ttft_ms": own.ttft_ms}
    run |= {"mean_tpot_ms": 0.7 * own.tpot_ms, "server_info": {"speculative_algorithm": "EAGLE"}}
    (file := tmp_path / "run.jsonl").write_text(json.dumps(run))
    found = point("1xtp4", benchmarks=file, parallel="tp2")
    assert found.tpot_ms == pytest.approx(0.7 * other.tpot_ms, rel=0.01)
    # One layout's TTFT says little of another's.
    assert found.ttft_high_ms / found.ttft_low_ms > 3


def test_a_fit_that_misses_ttft_widens_every_layout_by_a_like_factor(config, tmp_path):
    # Cached prompts: far too quick for the steps that these TPOTs show.
    runs = ("1,8192,256,30,5", "8,8192,256,40,12", "32,8192,256,60,30")
    header = "concurrency,input_tokens,output_tokens,ttft_ms,tpot_ms"
    (file := tmp_path / "runs.csv").write_text("\n".join((header, *runs)))
    known = {"benchmarks": file, "config": config(), "gpu": "H100", "engine": "sglang", "parallel": "tp2"}
    for workers in ("1xtp2", "1xtp4"):
        plan = gpuscope.plan(workers=workers, concurrency=[1], **known)
        point, times_off = plan.points.iloc[0], 1 + plan.fit.ttft_error
        assert times_off > 5
        assert times_off**1.9 < point.ttft_high_ms / point.ttft_ms < times_off**2.5
