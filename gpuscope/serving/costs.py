"""The costs that make up a step and a request, and how far each one's error repeats under another layout."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from gpuscope.serving.steptime import COMMUNICATION, CONTEXT, FIXED, PREFILL_TERMS, StepModel
from gpuscope.trace import Floats

DECODE_COSTS = ("kernels", "batch", "collectives", "cache")


@dataclass(frozen=True)
class Spread:
    """Of deployments around the cost model."""

    deviation: float  # of the logarithm
    repeated: float  # the share of its variance that one model, GPU and engine keep under any layout


# `python -m benchmarks.layout_spreads` fits these.
SPREADS = {
    "level": Spread(0.09, 0.23),  # all of a step alike
    "kernels": Spread(0.25, 0.65),  # what a step of one request costs: launches, the host and dense weights
    "batch": Spread(0.13, 0.36),  # what more requests add, which is mostly more experts
    "collectives": Spread(0.18, 0.48),
    "cache": Spread(0.3, 0.51),
    "prompts": Spread(0.82, 0.86),
    "launch": Spread(0.58, 0.52),
    "front": Spread(0.64, 0.44),
}
# What these leave unexplained of one run's TPOT.
RUN_DEVIATION = 0.07


def _cost_of_each(model: StepModel) -> NDArray[np.object_]:
    """The name of the cost that each of the coefficients belongs to."""
    names = np.full(model.coefficients.shape, "batch", object)
    names[:, FIXED], names[:, CONTEXT] = "kernels", "cache"
    names[COMMUNICATION] = "collectives"
    names[:, PREFILL_TERMS] = "prompts"
    return names


def by_cost(model: StepModel) -> Floats:
    """The coefficients of a decode step, by each of `DECODE_COSTS` and then by term."""
    names = _cost_of_each(model)
    return np.array([(model.coefficients * (names == name)).sum(0) for name in DECODE_COSTS])


def scaled(model: StepModel, factors: Mapping[str, float]) -> StepModel:
    """`factors` has one for some of the costs."""
    names, ms = _cost_of_each(model), model.coefficients.copy()
    for name, factor in factors.items():
        ms[names == name] *= factor
    fixed_ms, token_ms, steps = (each * factors.get("front", 1) for each in model.front)
    least_ms = model.least_prefill_ms * factors.get("launch", 1)
    return replace(model, coefficients=ms, front=(fixed_ms, token_ms, steps), least_prefill_ms=least_ms)
