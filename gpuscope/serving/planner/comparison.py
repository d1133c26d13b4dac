"""Sets the best layout against the best of the other sort, draw by draw, so that shared errors cancel."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpuscope.rules import Rules
from gpuscope.serving.planner.goodput import Trial, in_parallel
from gpuscope.serving.planner.layouts import TOGETHER, Layout, Setup
from gpuscope.serving.planner.pricing import Pricing
from gpuscope.serving.planner.search import Score, rate_in, retuned
from gpuscope.serving.steptime import PREFILL_TERMS

# A split or a chunk is easily tuned once it runs, so each draw takes the better of this many of each sort.
_CHOICES = 2
# The best fits miss held-out runs by 4% in each phase, so none would tell apart layouts that stay this near.
_TIE = 1.08
# A goodput is found only to about this.
_LEAST_LEAD = 1.02


@dataclass(frozen=True)
class Comparison:
    """Goodput of `best` over that of `rival`, with the range of their sorts. None where the rival's is 0."""

    best: str
    rival: str
    ratio: float | None
    low: float | None
    high: float | None
    measure: str | None = None  # what would settle it, if it is too close to call
    # The sizes of the prefill pool that the draws of a plan from metrics favour, where they differ.
    prefill_workers_low: int | None = None
    prefill_workers_high: int | None = None

    @property
    def decided(self) -> bool:
        # A split of unknown pools is seldom run at its best, so it needs more than a bare lead.
        return self.low is None or self.low > (_TIE if self.prefill_workers_high else _LEAST_LEAD)


def contenders(scores: Sequence[Score]) -> list[Score]:
    """Those that the verdict needs in every draw."""
    own, rivals = _sorts(scores)
    return [*own, *rivals] if rivals else own[:1]


def _sorts(scores: Sequence[Score]) -> tuple[list[Score], list[Score]]:
    together = scores[0].layout.kind in TOGETHER
    own = [each for each in scores if (each.layout.kind in TOGETHER) == together]
    return own[:_CHOICES], [each for each in scores if each not in own][:_CHOICES]


def compared(rules: Rules, pricing: Pricing, gpus: int, scores: Sequence[Score]) -> Comparison | None:
    """`scores` are those that may win, best first, with every draw of the contenders."""
    best, (own, rivals) = scores[0], _sorts(scores)
    if not (rivals and best.rate):
        return None
    ratio = _ratio(best.rate, rivals[0].rate)
    ours, theirs = (np.max([each.draws for each in sort], 0).tolist() for sort in (own, rivals))
    if min(ratio, *map(_ratio, ours, theirs)) > _LEAST_LEAD:
        theirs = _with_rival_retuned(pricing, gpus, rivals, ours, theirs)
    ratios = list(map(_ratio, ours, theirs))
    middle, low, high = (
        None if math.isinf(each) else each for each in (ratio, min(ratio, *ratios), max(ratio, *ratios))
    )
    found = Comparison(best.layout.name, rivals[0].layout.name, middle, low, high)
    if pricing.setup.calibration.source == "metrics" and best.layout.kind == "disaggregated":
        found = _with_pools(rules, pricing, gpus, best, found)
    if found.decided or found.measure:
        return found
    worst = int(np.argmin(ratios))
    one, other = (max(sort, key=lambda each: each.draws[worst]) for sort in (own, rivals))
    tied = min(ratios) > 1 / _TIE and max(ratio, *ratios) < _TIE
    return replace(found, measure=_measurement(rules, pricing, (one, other), worst, tied))


def _with_pools(rules: Rules, pricing: Pricing, gpus: int, best: Score, found: Comparison) -> Comparison:
    """A decode pool runs far larger batches than the watched server did, and its size turns on their cost."""
    setup, trial = pricing.setup, pricing.trial
    shape, sizes = replace(best.layout, workers=1, prefill_workers=1), {best.layout.prefill_workers}
    for index, draw in enumerate(setup.draws):
        own = Pricing(draw, trial.drawn(index), pricing.space)
        own.shortlist([shape], partial(_rough_cost, own, gpus))
        prefillers, _, rates = own.filled(shape, gpus, True)
        if rates.max() > _TIE * rates[prefillers == best.layout.prefill_workers].max(initial=0):
            sizes.add(int(prefillers[rates.argmax()]))
    if len(sizes) == 1:
        return found
    batch = max(round(trial.run(best.layout.fleet(setup), best.rate).batch), 2)
    run = _command(rules, pricing, "benchmark_clients", clients=batch, requests=10 * batch)
    measure = f"Benchmark one worker with 1 client and with {batch:,}, and plan with --benchmarks: {run}"
    return replace(found, measure=measure, prefill_workers_low=min(sizes), prefill_workers_high=max(sizes))


def _rough_cost(pricing: Pricing, gpus: int, shape: Layout) -> float:
    return -float(pricing.filled(shape, gpus, False)[2].max())


def _command(rules: Rules, pricing: Pricing, key: str, **values: float) -> str:
    load = pricing.trial.load
    lengths = {"input_tokens": round(load.input_tokens), "output_tokens": round(load.output_tokens)}
    facts = {
        "engine": "sglang" if pricing.setup.engine == "sglang" else "vllm"
    }  # its client suits any server
    fix = rules.own_fix(key, facts, **lengths | values)
    return fix.text if fix else ""


def _with_rival_retuned(
    pricing: Pricing, gpus: int, rivals: Sequence[Score], ours: list[float], theirs: list[float]
) -> list[float]:
    """The rivals were chosen for the best fit, and another layout may suit a draw far better.

    That matters in the closest draws, and where launches are quick: slow ones favour tiny chunks.
    """
    draws, kinds = pricing.setup.draws, TOGETHER if rivals[0].layout.kind in TOGETHER else ["disaggregated"]
    closest = sorted(range(len(ours)), key=lambda index: _ratio(ours[index], theirs[index]))
    quickest = sorted(closest, key=lambda index: draws[index].model.least_prefill_ms)
    indexes, tried = list({*closest[:2], *quickest[:2]}), [each.layout for each in rivals]
    rates = in_parallel(lambda index: retuned(pricing, gpus, index, kinds, tried), indexes)
    found = dict(zip(indexes, rates, strict=True))
    return [max(rate, found.get(index, 0)) for index, rate in enumerate(theirs)]


def _ratio(rate: float, other: float) -> float:
    return rate / other if other else math.inf if rate else 1


def _measurement(rules: Rules, pricing: Pricing, pair: tuple[Score, Score], worst: int, tied: bool) -> str:
    setup, trial = pricing.setup, pricing.trial
    load, measured, source = trial.load, setup.model.parallel, setup.calibration.source

    def clients(number: int, **lengths: int) -> str:
        return _command(rules, pricing, "benchmark_clients", clients=number, requests=10 * number, **lengths)

    def busy(score: Score) -> int:
        batch = trial.run(score.layout.fleet(setup), score.rate).batch if score.rate else 1
        return max(round(batch * score.layout.parallel.pp), 1)

    if tied and source != "roofline":
        rate = float(f"{pair[0].rate:.3g}")
        both = _command(rules, pricing, "benchmark_rate", rate=rate, requests=max(round(120 * rate), 200))
        return f"Either will do, and colocated is simpler to run. Only a run of both would tell: {both}"
    doubt = "layout" if source == "roofline" else _largest_doubt(setup, trial, pair, worst)
    if doubt == "cache":
        return "Give --config: it turns on the size of the KV cache that crosses the link."
    if doubt == "sharing":
        return "Run gpuscope interference for longer: it turns on how the phases slow each other."
    if doubt == "layout":
        if source == "roofline":
            score = next(each for each in pair if each.layout.kind in TOGETHER)
            worker = score.layout.parallel
        else:
            apart = set(pair[0].layout.parallels) ^ set(pair[1].layout.parallels)
            options = [(s, p) for s in pair for p in s.layout.parallels[::-1] if p != measured]
            score, worker = max(options, key=lambda each: each[1] in apart)
        return (
            f"Benchmark one {worker} worker, with 1 client and with {busy(score):,}, and plan from that with "
            f"--benchmarks FILE and --parallel {worker}: {clients(busy(score))}"
        )
    use = "Add this run to --benchmarks" if "benchmarks" in source else "Record the server during this run"
    if doubt == "prefill":
        return f"It turns on a prompt's cost. {use}: {clients(1)}"
    batch = max(map(busy, pair))
    # Long answers at the same mean context, so that little of the run's TPOT is other requests' prefill.
    output = round(max(load.output_tokens, load.context / 2))
    run = clients(batch, input_tokens=round(load.context - output / 2), output_tokens=output)
    return f"It turns on a decode step of {batch:,} requests. {use}: {run}"


def _largest_doubt(setup: Setup, trial: Trial, pair: tuple[Score, Score], worst: int) -> str:
    """The one whose removal helps the best layout most, in the draw that is worst for it."""
    names, draws = zip(*_without_each_doubt(setup, setup.draws[worst], pair), strict=True)
    ratios = in_parallel(
        lambda draw: _ratio(*(rate_in(draw, trial.drawn(worst), each, setup) for each in pair)), draws
    )
    return str(names[int(np.argmax(ratios))])


def _without_each_doubt(best: Setup, draw: Setup, pair: Sequence[Score]) -> Iterator[tuple[str, Setup]]:
    own, known = draw.model, best.model
    prefill, decode = own.coefficients.copy(), known.coefficients.copy()
    prefill[:, PREFILL_TERMS] = known.coefficients[:, PREFILL_TERMS]
    decode[:, PREFILL_TERMS] = own.coefficients[:, PREFILL_TERMS]
    host = replace(own, front=known.front, least_prefill_ms=known.least_prefill_ms)
    yield "prefill", replace(draw, model=replace(host, coefficients=prefill))
    yield "decode", replace(draw, model=replace(own, coefficients=decode, knots=known.knots))
    if any(parallel != known.parallel for each in pair for parallel in each.layout.parallels):
        yield "layout", replace(draw, model=replace(own, draw=0, elasticity=known.elasticity))
    if draw.kv_bytes != best.kv_bytes:
        yield "cache", replace(draw, kv_bytes=best.kv_bytes)
    if any(each.layout.kind == "shared" for each in pair):
        yield "sharing", replace(draw, slowdowns=best.slowdowns)
