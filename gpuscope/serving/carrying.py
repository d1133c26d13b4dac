"""Moves a measured step-time model to another layout, by the cost model."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from gpuscope.deployment.parallel import Parallel
from gpuscope.serving.calibration import DRAWS, Calibration, mirrored
from gpuscope.serving.costs import DECODE_COSTS, RUN_DEVIATION, SPREADS, by_cost, scaled
from gpuscope.serving.expected import System, expected_steps
from gpuscope.serving.steptime import (
    CONTEXT,
    DECODE,
    FIXED,
    HOST,
    PREFILL,
    PREFILL_TERMS,
    RAMPS,
    TOKEN,
    StepModel,
    terms,
)
from gpuscope.trace import Floats

# A layout's own error, which no measurement of another layout shows.
_LAYOUT_ERROR = 0.1
# A fit may put a cost at nothing, which has no logarithm.
_LEAST_RATIO = 0.01
_TURNS = 6


def carried_over(
    model: StepModel, system: System, parallel: Parallel, totals: Calibration | None = None
) -> StepModel:
    """Under another layout, the model stands to the cost model as it does under its own.

    `totals` is its calibration if that does not show what made it differ, as with benchmarks. Then only what
    is likely to repeat carries over. In half of the draws all of it does, so a verdict must hold either way.
    """
    if parallel == model.parallel:
        return model
    errors = np.exp(_LAYOUT_ERROR * _noise(model.draw, *vars(parallel).values())).tolist()
    if totals and not model.draw % 2:
        return _in_part(model, system, parallel, totals, *errors)
    return _whole(model, system, parallel, *errors)


def _whole(
    model: StepModel, system: System, parallel: Parallel, decode_error: float, prefill_error: float
) -> StepModel:
    old, new = expected_steps(system, model.parallel), expected_steps(system, parallel)
    context, prompt, knots = system.context, system.prompt, new.knots
    batches = np.minimum(knots, 2 * model.knots[-1])
    ratios = np.array([model.decode_ms(n, context).sum() / old.decode_ms(n, context).sum() for n in batches])
    ratios *= decode_error
    ms = new.coefficients.copy()
    ms[:, [DECODE, CONTEXT]] *= ratios[-1]
    curve = np.array([new.decode_ms(n, context) for n in knots]).T * ratios
    curve -= np.outer(ms[:, DECODE] + ms[:, CONTEXT] * context, knots)
    ms[:, FIXED], ms[:, RAMPS:] = curve[:, 0], np.diff(curve)

    long = max(prompt, 4096)
    was, modelled = (each.prefill_ms(2 * long).sum() - each.prefill_ms(long).sum() for each in (model, old))
    ms[:, PREFILL_TERMS] *= prefill_error * was / modelled
    # What a prompt costs beyond its tokens is the host's, and stays.
    measured, tokens = (each.prefill_ms(prompt).sum() - each.decode_ms(0, 0).sum() for each in (model, old))
    ms[HOST, PREFILL] = max(measured - tokens * was / modelled, 0)
    return replace(model, coefficients=ms, knots=knots, parallel=parallel)


def _in_part(
    model: StepModel,
    system: System,
    parallel: Parallel,
    totals: Calibration,
    decode_error: float,
    prefill_error: float,
) -> StepModel:
    """Each cost keeps a share of its difference from the cost model, as seen under the measured load."""
    assert totals.prompts and totals.longest_context
    prompt, context = totals.prompts[1], totals.longest_context
    old = expected_steps(replace(system, prompt=prompt, context=context), model.parallel)
    names = ("level", *DECODE_COSTS)
    level, *logs = _repeated(_decode_differences(model, old, totals), *names).tolist()
    factors = {
        name: decode_error * math.exp(level + log) for name, log in zip(DECODE_COSTS, logs, strict=True)
    }

    def others_ms(each: StepModel) -> Floats:
        tokens = terms(each.knots, 0, 0, prompt, prompt, prompt**2 / 2)[TOKEN:RAMPS] @ each.total[TOKEN:RAMPS]
        front = np.dot(each.front, (1, prompt, model.decode_ms(1, context).sum()))
        return np.array((tokens, each.least_prefill_ms + each.total[PREFILL], front))

    ratios = np.maximum(others_ms(model) / others_ms(old), _LEAST_RATIO)
    prompts, launch, front = (
        math.exp(_repeated(log, name).item())
        for log, name in zip(np.log(ratios), ("prompts", "launch", "front"), strict=True)
    )
    new = scaled(expected_steps(system, parallel), factors | {"prompts": prefill_error * prompts})
    # The host's costs keep the form that was measured.
    new.coefficients[HOST, PREFILL] = model.total[PREFILL] * launch / ratios[1]
    host = scaled(model, {"launch": launch / ratios[1], "front": front / ratios[2]})
    return replace(host, coefficients=new.coefficients, knots=new.knots, parallel=parallel)


def _decode_differences(model: StepModel, old: StepModel, totals: Calibration) -> Floats:
    """The likeliest logarithms of the level and of each cost, for the decode steps that were measured."""
    assert totals.smallest_batch and totals.largest_batch and totals.prompts and totals.longest_context
    fewest, most, longest = totals.smallest_batch, totals.largest_batch, totals.longest_context
    contexts = [longest, *([totals.prompts[0]] if totals.prompts[0] < totals.prompts[1] / 2 else [])]
    doublings = np.geomspace(fewest, most, 1 + round(abs(math.log2(most / fewest))))
    batch, context = (each.ravel() for each in np.meshgrid(doublings, contexts))
    measured = terms(model.knots, batch, batch * context, 0, 0, 0) @ model.total
    costs_ms = terms(old.knots, batch, batch * context, 0, 0, 0) @ by_cost(old).T
    variances = np.array([SPREADS[name].deviation for name in ("level", *DECODE_COSTS)]) ** 2
    logs = np.zeros(len(variances))
    for _ in range(_TURNS):
        ms = costs_ms * np.exp(logs[0] + logs[1:])
        shares = np.column_stack((np.ones(len(ms)), ms / ms.sum(1, keepdims=True)))
        target = np.log(measured / ms.sum(1)) + shares @ logs
        prior = variances * _excess(logs, variances)
        covariance = (shares * prior) @ shares.T + RUN_DEVIATION**2 * np.eye(len(ms))
        logs = prior * (shares.T @ np.linalg.solve(covariance, target))
    return logs


def _repeated(logs: ArrayLike, *names: str) -> Floats:
    """A layout's own part is only as large as in the published runs, so more than that carries over."""
    deviations, shares = np.array([(SPREADS[name].deviation, SPREADS[name].repeated) for name in names]).T
    return np.asarray(np.multiply(logs, 1 - (1 - shares) / _excess(logs, deviations**2)))


def _excess(logs: ArrayLike, variances: Floats) -> float:
    """How many times more these differences vary than the published ones do."""
    return max(float(np.mean(np.square(logs) / variances)), 1)


def _noise(draw: int, *seed: int) -> Floats:
    """For each phase. Draws come in opposite pairs, and the best model has none."""
    noise = mirrored(np.random.default_rng(seed), 2)[: DRAWS // 2]
    return np.asarray(np.sign(draw) * noise[abs(draw) - 1])
