"""The planner's tables: the ranking, points under load, and the fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from gpuscope.analysis.frames import frame
from gpuscope.serving.planner.goodput import Trial, in_parallel
from gpuscope.serving.planner.layouts import TOTALS_ONLY, Layout, Setup
from gpuscope.serving.planner.search import Score
from gpuscope.serving.simulator import UNLIMITED, Outcome, simulate
from gpuscope.serving.steptime import PARTS

_FRONTIER_LOADS = (0.05, 0.2, 0.4, 0.6, 0.75, 0.85, 0.95)
# How far past what was measured still counts as inside it.
_SLACK = 1.25
# Four in five published runs lie this near to the cost model, in TTFT and in TPOT. Another layout's
# benchmarks do little better.
_OTHER_DEPLOYMENT_ERRORS = (0.6, 0.2)
# With no cost model a step grows in a straight line past the largest batch measured. If it grew as the
# square root of the batch instead, it would part from that line by about this much in each doubling.
_DOUBLING_ERROR = 0.2
# Four in five normal errors are within this many times their median.
_FOUR_IN_FIVE = 1.9

LAYOUT_COLUMNS = (
    "name kind gpus goodput low high speedup tokens_per_gpu_s ttft_ms tpot_ms batch extrapolated "
    "baseline counted workers prefill_workers kv_tokens cost_per_million_tokens"
)
POINT_COLUMNS = (
    "layout kind concurrency rate tokens_per_gpu_s ttft_ms tpot_ms ttft_p90_ms tpot_p90_ms "
    "attainment overloaded batch preemptions extrapolated cost_per_million_tokens"
)
RANGE_COLUMNS = "ttft_low_ms ttft_high_ms tpot_low_ms tpot_high_ms"
STEP_COLUMNS = "phase tokens worker total_ms attention_ms experts_ms communication_ms host_ms"


@dataclass(frozen=True, eq=False)
class Fit:
    """The step-time model. Errors are medians, as shares, over what it was fitted to."""

    source: str  # "trace", "benchmarks", "trace and benchmarks", "metrics" or "roofline"
    samples: int
    worker_gpus: int
    step_error: float | None
    ttft_error: float | None
    tpot_error: float | None
    steps: pd.DataFrame  # a decode and a prefill step of this load: STEP_COLUMNS


@dataclass(frozen=True, eq=False)
class Tables:
    setup: Setup
    trial: Trial
    gpus: int  # the budget: a GPU that a layout leaves idle is still paid for
    price: float | None = None  # of a GPU for an hour
    _capacities: dict[Layout, float] = field(default_factory=dict)

    def ranking(
        self, scores: Sequence[Score], baseline: Layout | None, counted: Sequence[Score]
    ) -> pd.DataFrame:
        base = next((score.rate for score in scores if score.layout == baseline), 0)

        def row(score: Score) -> dict[str, Any]:
            layout = score.layout
            point = (
                self.point(layout, rate=score.rate) if score.rate else dict.fromkeys(POINT_COLUMNS.split())
            )
            return (
                point
                | self._described(layout)
                | {
                    "goodput": score.rate / self.gpus,
                    "low": score.low / self.gpus,
                    "high": score.high / self.gpus,
                    "speedup": score.rate / base if base else None,
                    "baseline": layout == baseline,
                    "counted": score in counted,
                }
            )

        return frame(in_parallel(row, scores), LAYOUT_COLUMNS)

    def unranked(self, layout: Layout) -> pd.DataFrame:
        """For a layout whose goodput was not asked for."""
        row = dict.fromkeys(LAYOUT_COLUMNS.split()) | self._described(layout)
        return frame([row | {"baseline": False, "counted": True}], LAYOUT_COLUMNS)

    def _described(self, layout: Layout) -> dict[str, Any]:
        tokens = layout.split.room(self.setup) if layout.split else self.setup.capacity(layout.parallel)
        return {
            "name": layout.name,
            "kind": layout.kind,
            "gpus": layout.gpus,
            "workers": None if layout.split else f"{layout.workers}x{layout.parallel}",
            "prefill_workers": layout.prefill and f"{layout.prefill_workers}x{layout.prefill}",
            "kv_tokens": None if tokens == UNLIMITED else tokens,
        }

    def frontier(self, scores: Sequence[Score]) -> pd.DataFrame:
        loads = []
        for score in {score.layout.kind: score for score in reversed(scores)}.values():
            capacity = self._capacity(score.layout)
            rates = {share * capacity for share in _FRONTIER_LOADS} | {score.rate} - {0}
            loads += [(score, rate) for rate in rates]
        loads.sort(key=lambda each: (scores.index(each[0]), each[1]))
        return frame(in_parallel(lambda each: self.point(each[0].layout, rate=each[1]), loads), POINT_COLUMNS)

    def points(self, layout: Layout, concurrency: Sequence[int], rates: Sequence[float]) -> pd.DataFrame:
        def row(asked: tuple[int, float]) -> dict[str, Any]:
            point = self.point(layout, *asked)
            outcomes = [self._outcome(draw, layout, *asked) for draw in self.setup.draws]
            ttfts = [point["ttft_ms"], *(float(each.ttft_ms.mean()) for each in outcomes)]
            tpots: list[Any] = [point["tpot_ms"], *(each.mean_tpot_ms for each in outcomes)]
            errors = self._unseen_errors(layout, point["batch"])
            ends = [end for pair in map(_range, (ttfts, tpots), errors) for end in pair]
            return point | dict(zip(RANGE_COLUMNS.split(), ends, strict=True))

        asked = [*((clients, 0.0) for clients in concurrency), *((0, rate) for rate in rates)]
        return frame(in_parallel(row, asked), f"{POINT_COLUMNS} {RANGE_COLUMNS}")

    def _unseen_errors(self, layout: Layout, batch: float) -> list[float]:
        """What the draws of a fit to benchmarks leave out of TTFT and of TPOT, as logarithms."""
        setup, known = self.setup, self.setup.calibration
        if known.source not in TOTALS_ONLY:
            return [0, 0]
        # They hold the fit's miss in TPOT. That in TTFT is larger, and mostly in its queues.
        errors = [_FOUR_IN_FIVE * math.log1p(known.ttft_error or 0), 0.0]
        if layout.parallels != (setup.model.parallel,):
            # They keep the benchmarked settings, which another deployment seldom does.
            errors = list(map(max, errors, _OTHER_DEPLOYMENT_ERRORS))
        beyond = 1 if setup.system else max(batch / (known.largest_batch or math.inf), 1)
        return [math.hypot(error, _DOUBLING_ERROR * math.log2(beyond)) for error in errors]

    def point(self, layout: Layout, clients: int = 0, rate: float = 0) -> dict[str, Any]:
        outcome = self._outcome(self.setup, layout, clients, rate)
        capacity = self._capacity(layout)
        served = min(1000 * clients / (outcome.latency_ms.mean() + outcome.front_ms) or rate, capacity)
        # Under a light load some of a pipeline's micro-batches are empty, so Little's law counts.
        decoding = served * (outcome.output_tokens - 1) * (outcome.mean_tpot_ms or 0) / 1000 / layout.workers
        batch = float(np.clip(decoding, outcome.batch, outcome.batch * layout.parallel.pp))
        tokens = float(served * outcome.output_tokens / self.gpus)
        return {
            "layout": layout.name,
            "kind": layout.kind,
            "concurrency": clients or None,
            "rate": float(rate or served),
            "tokens_per_gpu_s": tokens,
            "cost_per_million_tokens": self.price and 1e6 * self.price / (3600 * tokens),
            "ttft_ms": float(outcome.ttft_ms.mean()),
            "tpot_ms": outcome.mean_tpot_ms,
            "ttft_p90_ms": float(np.quantile(outcome.ttft_ms, 0.9)),
            "tpot_p90_ms": float(np.quantile(outcome.tpots, 0.9)) if len(outcome.tpots) else None,
            "attainment": float((self.trial.limits.strain(outcome) <= 1).mean()),
            "overloaded": bool(rate > capacity),
            "batch": batch,
            "preemptions": outcome.preemptions,
            "extrapolated": self._extrapolated(layout, outcome.batch),
        }

    def fit(self, layout: Layout, batch: float) -> Fit:
        """Of the measured worker, or with nothing measured, of this layout's."""
        known, model, load = self.setup.calibration, self.setup.model, self.trial.load
        prefiller, prompt = model, round(load.input_tokens * self.setup.computed_share)
        if known.source == "roofline" and not layout.split:
            prefiller, model = (self.setup.sized(layout.parallels[end]) for end in (0, -1))
            batch /= layout.parallel.pp
        batch = max(round(min(batch, known.largest_batch or batch)), 1)
        rows = [
            {"phase": phase, "tokens": tokens, "worker": str(own.parallel), "total_ms": float(parts.sum())}
            | {
                f"{name}_ms": float(ms) if known.split else None
                for name, ms in zip(PARTS, parts, strict=True)
            }
            for phase, own, tokens, parts in (
                ("decode", model, batch, model.decode_ms(batch, load.context)),
                ("prefill", prefiller, prompt, prefiller.prefill_ms(prompt)),
            )
        ]
        errors = known.step_error, known.ttft_error, known.tpot_error
        return Fit(known.source, known.samples, model.gpus, *errors, frame(rows, STEP_COLUMNS))

    def _capacity(self, layout: Layout) -> float:
        if layout not in self._capacities:
            self._capacities[layout] = self.trial.capacity(layout.fleet(self.setup))
        return self._capacities[layout]

    def _outcome(self, setup: Setup, layout: Layout, clients: int, rate: float) -> Outcome:
        fleet = layout.fleet(setup)
        return simulate(fleet, self.trial.load.closed(clients)) if clients else self.trial.run(fleet, rate)

    def _extrapolated(self, layout: Layout, batch: float) -> list[str]:
        """In which ways this lies outside what was measured."""
        known, load = self.setup.calibration, self.trial.load
        if known.largest_batch is None:
            return ["everything"]
        prompt = min(layout.chunk or math.inf, load.input_tokens * self.setup.computed_share)
        fewest, most = known.prompts or (np.inf, 0)
        outside = {
            "batch": batch > _SLACK * known.largest_batch or 0 < batch < (known.smallest_batch or 0) / 2,
            "prompt": not fewest / _SLACK <= prompt <= most * _SLACK,
            "context": load.context > _SLACK * (known.longest_context or np.inf),
            "speculation": self.setup.speculation.draft_tokens > 0,
            "worker size": bool(layout.split or set(layout.parallels) - {self.setup.model.parallel}),
        }
        return [name for name, beyond in outside.items() if beyond]


def _range(found: list[Any], error: float) -> tuple[float | None, float | None]:
    """That of these values, widened around the first."""
    if None in found:
        return None, None
    if not (error and min(found) > 0):
        return min(found), max(found)
    below, above = np.hypot(np.log([min(found) / found[0], max(found) / found[0]]), error)
    return float(found[0] * np.exp(-below)), float(found[0] * np.exp(above))
