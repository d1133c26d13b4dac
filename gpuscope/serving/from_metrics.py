"""Sets a step-time model to what an engine's metrics show. They give its level, and little of its shape."""

import math
from dataclasses import replace

import numpy as np

from gpuscope.deployment.parallel import Parallel
from gpuscope.readers.inputs.metrics import DecodeSteps, ServerMetrics
from gpuscope.serving.calibration import DRAWS, Calibration, loosened, mirrored
from gpuscope.serving.load import Load
from gpuscope.serving.observed import DOUBTS, Observed, Scheduler, observe, sloped
from gpuscope.serving.steptime import (
    CONTEXT,
    DECODE,
    FIXED,
    HOST,
    PAIR,
    PARTS,
    PREFILL,
    PREFILL_TERMS,
    RAMPS,
    TOKEN,
    StepModel,
    terms,
)
from gpuscope.trace import Floats

# The share of a decode step that grows with its batch, and its doubt: unknown, and by a known shape.
# An unknown share may lie anywhere from 0 to 1, and such a spread deviates by 0.29.
_GROWING, _GROWING_DOUBT, _SHAPE_DOUBT = 0.45, 0.29, 0.12
# How much of that slope lasts past the measured batch, as the experts fill.
_LASTING, _LASTING_DOUBT = 0.85, 0.15
# The share of prefill's own time that a shorter step would still take.
_FIXED_SHARE, _FIXED_DOUBT = 0.1, 0.2
# A launch does not grow with the prompt, so that share is of no more than this many decode steps.
_LAUNCH_STEPS = 10
# In a step with about so few prompt tokens, half of that time is fixed.
_FEW_TOKENS = 16
_PER_PAIR = 1 / 16_000
_FORM_ERROR = 0.03
_NOISES = DOUBTS + 3


def fit_metrics(
    metrics: ServerMetrics, scheduler: Scheduler, parallel: Parallel, load: Load, shape: Calibration | None
) -> tuple[Calibration, list[Observed]]:
    """And what was observed: the best reading, then each draw's. `shape` is a trace's or the cost model's."""
    prompt = max(load.input_tokens * (1 - load.prefix_hit), 1)
    noises = np.vstack((np.zeros(_NOISES), mirrored(np.random.default_rng(0), _NOISES)))
    seen = [observe(metrics, scheduler, prompt, each[:DOUBTS]) for each in noises]
    shapes = (shape.model, *shape.draws) if shape else [None] * (1 + DRAWS)
    best, *others = (
        _levelled(known, own, sloped(metrics, seen[0]), scheduler, parallel, load, noise[DOUBTS:])
        for known, own, noise in zip(shapes, seen, noises, strict=True)
    )
    batch, tokens = seen[0].batch, seen[0].prompt_tokens / parallel.dp
    reach = 2 * metrics.decode.batch_deviation * parallel.dp if metrics.decode else 0
    calibration = Calibration(
        "metrics",
        best,
        loosened(others, _FORM_ERROR, np.random.default_rng(1)),
        metrics.requests or round(metrics.prefill_tokens or 0) // round(prompt),
        split=bool(shape and shape.split),
        smallest_batch=max(batch - reach, 1),
        largest_batch=batch + reach,
        prompts=(min(tokens, prompt), max(tokens, prompt)),
        longest_context=load.context,
    )
    return calibration, seen


def _levelled(
    known: StepModel | None,
    seen: Observed,
    decode: DecodeSteps | None,
    scheduler: Scheduler,
    parallel: Parallel,
    load: Load,
    noise: Floats,
) -> StepModel:
    shape = known or _usual_shape(seen.batch, load.context, parallel, noise[1])
    ms, batch = shape.coefficients.copy(), seen.batch
    decodes = np.ones(ms.shape[1], bool)
    decodes[PREFILL_TERMS] = False
    step_ms = seen.decode_ms / seen.accepted
    ms[:, decodes] *= step_ms / shape.decode_ms(batch, load.context).sum()
    below, above = (shape.decode_ms(batch * each, load.context).sum() for each in (0.75, 1.25))
    own = max(2 * (above - below) / shape.decode_ms(batch, load.context).sum(), 0.01)
    growing = _growing(own if known else _GROWING, _SHAPE_DOUBT if known else _GROWING_DOUBT, decode)
    _tilt(ms, shape, batch, load.context, max(growing[0] + growing[1] * noise[0], 0.02) / own, step_ms)

    lane = max(seen.prompt_tokens / parallel.dp, min(seen.prompt_tokens, load.input_tokens))
    rows = batch * scheduler.mixed
    pairs = seen.prompt_tokens * load.attended
    step = terms(shape.knots, rows, rows * load.context, seen.prompt_tokens, lane, pairs)
    whole_ms = seen.prefill_ms + step_ms * scheduler.mixed
    shared_ms = (ms @ step).sum() - (ms[:, PREFILL_TERMS] @ step[PREFILL_TERMS]).sum()
    left_ms = max(whole_ms - shared_ms, 0.1 * seen.prefill_ms)
    # No counter tells a launch or another fixed cost from the cost of the tokens.
    fixed = float(np.clip(_FIXED_SHARE * (known is None) + _FIXED_DOUBT * noise[2], 0, 0.6))
    fixed *= min(_LAUNCH_STEPS * seen.decode_ms / left_ms, 1)
    fixed += (1 - fixed) / (1 + seen.prompt_tokens / (_FEW_TOKENS * math.exp(noise[2])))
    if not (ms[:, PREFILL_TERMS] @ step[PREFILL_TERMS]).any():
        ms[0, TOKEN], ms[0, PAIR] = 1, _PER_PAIR
    ms[:, PREFILL_TERMS] *= (1 - fixed) * left_ms / (ms[:, PREFILL_TERMS] @ step[PREFILL_TERMS]).sum()
    ms[HOST, PREFILL] += fixed * left_ms
    least_ms = min(shape.least_prefill_ms, whole_ms * min(load.input_tokens / seen.prompt_tokens, 1))
    return replace(shape, coefficients=ms, least_prefill_ms=least_ms, front=(0, 0, 0))


def _usual_shape(batch: float, context: float, parallel: Parallel, noise: float) -> StepModel:
    """A line up to the measured batch, and a flatter one past it. Half of the slope is the cache's."""
    knots = np.array([1, max(math.ceil(1.25 * batch), 2)], float)
    slope, lasting = _GROWING / batch, min(_LASTING + _LASTING_DOUBT * noise, 1)
    ms = np.zeros((len(PARTS), RAMPS + 1))
    ms[0, DECODE], ms[0, CONTEXT] = slope * lasting / 2, slope * lasting / 2 / context
    ms[0, FIXED], ms[0, RAMPS] = 1 - _GROWING + slope * (1 - lasting), slope * (1 - lasting) * (knots[1] - 1)
    return StepModel(ms, knots, parallel)


def _growing(believed: float, doubt: float, decode: DecodeSteps | None) -> tuple[float, float]:
    """The step's slope against its batch, as a power, and its doubt."""
    if not decode or decode.per_request_ns is None:
        return believed, doubt
    # Steps scatter by about a third, and neighbours have the same batch, so they are few samples.
    error = math.hypot(0.04, decode.batch / decode.batch_deviation / math.sqrt(decode.steps))
    weight = doubt**2 / (doubt**2 + error**2)
    measured = decode.per_request_ns * decode.batch / decode.step_ns
    return believed + weight * (measured - believed), error * math.sqrt(weight)


def _tilt(ms: Floats, shape: StepModel, batch: float, context: float, factor: float, step_ms: float) -> None:
    """Scales what grows with the batch, and keeps the step's time at this batch."""
    grows = np.r_[DECODE, CONTEXT, RAMPS : ms.shape[1]]
    step = terms(shape.knots, batch, batch * context, 0, 0, 0)
    grown_ms = max((ms[:, grows] @ step[grows]).sum(), 1e-9 * step_ms)
    factor = min(factor, 0.98 * step_ms / grown_ms)
    ms[:, grows] *= factor
    ms[HOST, FIXED] += 1e-9 * step_ms
    ms[:, FIXED] *= (step_ms - factor * grown_ms) / ms[:, FIXED].sum()
