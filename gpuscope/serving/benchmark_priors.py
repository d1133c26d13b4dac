"""The step-time models among which benchmarks choose, and what is believed of them beforehand."""

from dataclasses import dataclass, replace

import numpy as np

from gpuscope.deployment.parallel import Parallel
from gpuscope.serving.benchmark_runs import Runs, Server
from gpuscope.serving.calibration import Equations
from gpuscope.serving.steptime import (
    CONTEXT,
    DECODE,
    FIXED,
    HOST,
    LANE,
    PAIR,
    PARTS,
    PREFILL,
    RAMPS,
    TOKEN,
    StepModel,
    doubling,
)
from gpuscope.trace import Floats

# Two prompt lengths cannot tell these from the cost of a prompt token, so they start as multiples of it.
# docs/reference/planner.md says where the multiples come from.
_PER_CONTEXT_TOKEN, _PER_PAIR = 2e-4, 1 / 16_000
_TOKENISING_MS = 0.002
# A request waits for the step under way, and with overlapped scheduling for the next one too.
_FRONT_STEPS, _FRONT_STEPS_DOUBT = 1.5, 5
# How far a phase's level may lie from a known shape's, and each of its components from that level.
_LEVEL, _APART = 0.5, 0.4
FRONT = 3
_Belief = tuple[Floats, float, float]


@dataclass(frozen=True, eq=False)
class Family:
    """Sums of `components`. The unknowns are their factors, any that only `beliefs` tie, and the front's."""

    blank: StepModel
    components: Floats  # by component, part and term
    launches_ms: Floats  # each one's share of `least_prefill_ms`
    start: Floats  # of the factors
    nudge: float  # by which a factor is moved to see its effect
    beliefs: Equations

    def model(self, unknowns: Floats) -> StepModel:
        factors = unknowns[: len(self.start)]
        coefficients = np.tensordot(factors, self.components, 1)
        coefficients[0, FIXED] = max(coefficients[0, FIXED], 1e-6)
        fixed, token, steps = unknowns[-FRONT:].tolist() if len(unknowns) > len(factors) else (0, 0, 0)
        least = float(factors @ self.launches_ms)
        return replace(
            self.blank, coefficients=coefficients, front=(fixed, token, steps), least_prefill_ms=least
        )


def any_shape(runs: Runs, parallel: Parallel) -> Family:
    """Each term by itself. Loose beliefs, scaled by the least loaded runs, settle what they leave open."""
    rows, clients = runs.rows, np.unique(np.ceil(runs.clients))
    # Past the last knot the time grows in a straight line, which the largest batch measured pins down.
    knots = np.union1d([1], clients[:-1]) if len(clients) <= 12 else doubling(clients[-1] / 2)
    terms = RAMPS + len(knots) - 1
    lightest = rows.iloc[int(runs.clients.argmin())]
    token_ms = (rows.ttft_ms / rows.input_tokens).min()
    unit = np.eye(terms + FRONT)
    # Where each rank attends to its own requests, a table cannot tell its prompt tokens from the worker's.
    beliefs = [
        (unit[CONTEXT] - _PER_CONTEXT_TOKEN * unit[TOKEN], 0, 0.5 * _PER_CONTEXT_TOKEN * token_ms),
        (unit[PAIR] - _PER_PAIR * unit[TOKEN], 0, 0.5 * _PER_PAIR * token_ms),
        (unit[LANE], 0, token_ms if parallel.dp > 1 else 1e-6 * token_ms),  # with one lane, the same as TOKEN
        (unit[TOKEN], token_ms / 2, token_ms),
        (unit[PREFILL], 0, lightest.ttft_ms / 2),
        # Tokenising and the HTTP server take tens of milliseconds, and a microsecond or two a token.
        (unit[-3], 0, lightest.ttft_ms / 2),
        (unit[-2], min(_TOKENISING_MS, token_ms / 4), _TOKENISING_MS / 2),
        (unit[-1], _FRONT_STEPS, _FRONT_STEPS_DOUBT),
    ]
    # With nothing else to go by, a step's time grows as about the cube root of its batch.
    edges = np.append(knots, max(clients[-1], 2))
    rises = np.diff(lightest.tpot_ms * (edges / clients[0]) ** (1 / 3))
    beliefs.append((unit[DECODE] * (edges[-1] - edges[-2]), rises[-1], rises[-1]))
    for ramp, (rise, width) in enumerate(zip(rises[:-1], np.diff(knots), strict=True)):
        beliefs.append((unit[RAMPS + ramp] + unit[DECODE] * width, rise, rise))
    components = np.zeros((terms, len(PARTS), terms))
    components[:, 0] = np.eye(terms)
    blank = StepModel(components[FIXED], knots, parallel)
    return Family(blank, components, np.zeros(terms), np.eye(terms)[FIXED], 1, _equations(beliefs))


def shaped_like(known: StepModel, runs: Runs, server: Server) -> Family:
    """The cost model's steps, or a trace's. What no run reaches keeps its shape, at its phase's level."""
    rows, terms = runs.rows, np.arange(known.coefficients.shape[1])
    level = float(np.median(rows.tpot_ms / runs.means(server, known)[1]))
    # Between two measured batches, the runs show only the sum of the ramps.
    stretch = np.searchsorted(np.unique(runs.clients), known.knots[1:])
    ramps = [(RAMPS + np.flatnonzero(stretch == each)).tolist() for each in np.unique(stretch)]
    decode, prefill = [[FIXED], [DECODE], [CONTEXT], *ramps], [[PREFILL], [TOKEN, LANE], [PAIR]]
    scaled = [known.coefficients * np.isin(terms, each) for each in (*decode, *prefill)]
    stall_ms, launch = rows.ttft_ms.min() / 4, np.zeros_like(known.coefficients)
    stall = launch.copy()
    stall[HOST, PREFILL] = stall_ms
    count = len(scaled) + 2
    unit = np.eye(count + 2 + FRONT)
    decode_level, prefill_level = unit[count : count + 2]
    apart = np.full(len(scaled), _APART)
    for place, own in enumerate(ramps, len(decode) - len(ramps)):
        # Where the known curve is nearly flat, the real one may still rise by a few percent of the step.
        if known.knots[own[0] - RAMPS] < runs.clients.max():
            step_ms = known.decode_ms(known.knots[own[0] - RAMPS], 0).sum()
            apart[place] = np.hypot(_APART, 0.05 * step_ms / max(known.total[own].sum(), 1e-3 * step_ms))
    fixed_ms, token_ms, steps = known.front if any(known.front) else (0, _TOKENISING_MS, _FRONT_STEPS)
    beliefs = [
        (decode_level, level, _LEVEL * level),
        (prefill_level - decode_level, 0, _LEVEL * level),
        *(
            (unit[place] - (decode_level if place < len(decode) else prefill_level), 0, doubt * level)
            for place, doubt in enumerate(apart)
        ),
        (unit[count - 2], 0, 1),
        (unit[count - 1], 1, _LEVEL),
        (unit[-3], fixed_ms, max(fixed_ms, rows.ttft_ms.min() / 2)),
        (unit[-2], token_ms, _TOKENISING_MS / 2),
        (unit[-1], steps, max(steps / 2, _FRONT_STEPS_DOUBT)),
    ]
    launches_ms = known.least_prefill_ms * np.eye(count)[-1]
    start = np.append(np.full(len(scaled), level), (0, 1))
    return Family(known, np.array([*scaled, stall, launch]), launches_ms, start, 0.05, _equations(beliefs))


def _equations(beliefs: list[_Belief]) -> Equations:
    return Equations(*map(np.array, zip(*beliefs, strict=True)))
