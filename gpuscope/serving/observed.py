"""One worker's decode step and prefill cost, as an engine's own counters show them.

Neither engine times the two apart cleanly, so each figure is worked out under a draw of what is in doubt.
"""

import math
from dataclasses import dataclass

from gpuscope.readers.inputs.metrics import ServerMetrics
from gpuscope.trace import Floats

DOUBTS = 4
# With this many requests running on average, a worker is hardly ever idle.
_ALWAYS_BUSY = 3.5
_LARGEST_SHARE = 0.95
# How far a time may lie from the counters, however much they counted: as a logarithm.
_COUNTED, _INFERRED = 0.02, 0.1
_BUNCHING_DOUBT = 0.3


@dataclass(frozen=True)
class Scheduler:
    workers: int
    lanes: int  # a worker's data-parallel ranks, which step together
    budget: int  # a lane's prompt tokens in a step
    mixed: bool  # whether decodes share a step with prompts
    ahead: bool | None  # whether a step is scheduled while the last one runs; None if unknown


@dataclass(frozen=True)
class Observed:
    batch: float  # of a worker
    decode_ms: float
    prompt_tokens: float  # that a step with prompts computes
    prefill_ms: float  # of such a step, or what they add to it if it decodes too
    prefill_share: float  # of the time watched
    stall_share: float  # of the time between a request's tokens
    accepted: float = 1  # tokens for each request in a step


def computed_tokens(metrics: ServerMetrics) -> float:
    if metrics.prefill_tokens or not metrics.input_tokens:
        return metrics.prefill_tokens or 0
    return metrics.input_tokens.count * metrics.input_tokens.mean * (1 - (metrics.cached_share or 0))


def observe(metrics: ServerMetrics, scheduler: Scheduler, prompt: float, doubts: Floats) -> Observed:
    """`prompt` is a request's mean uncached tokens. `doubts` are standard normal, or zero for the best."""
    assert metrics.seconds
    tokens = computed_tokens(metrics) / scheduler.workers
    reading = _sglang if metrics.engine == "sglang" else _vllm
    batch, step_ms, steps, spent_ms, errors, accepted = reading(metrics, scheduler, tokens, prompt, doubts)
    # Few requests say little of the usual mix, and few steps of the usual step.
    decodes = metrics.decode.steps if metrics.decode else tokens / prompt
    step_ms *= math.exp(math.hypot(errors[0], 0.3 / math.sqrt(max(decodes, 1))) * doubts[0])
    spent_ms *= math.exp(math.hypot(errors[1], 0.5 / math.sqrt(max(steps, 1))) * doubts[1])
    share = min(spent_ms / (1000 * metrics.seconds), _LARGEST_SHARE)
    gap_ms = _gap_ms(metrics, accepted)
    # Random arrivals stall decode for prefill's share of the time, and clients in step for less.
    stall = min(max(1 - step_ms / gap_ms, 0), 1.25 * share, _LARGEST_SHARE) if gap_ms else share
    return Observed(batch, step_ms, tokens / steps, spent_ms / steps, share, stall, accepted)


def _gap_ms(metrics: ServerMetrics, accepted: float) -> float | None:
    """Between a request's steps. SGLang divides that among the tokens that a step made."""
    if not metrics.itl_ns:
        return None
    return metrics.itl_ns.mean / 1e6 * (accepted if metrics.engine == "sglang" else 1)


# The batch, a decode step, the steps with prompts and their cost, the two times' errors, and `accepted`.
_Reading = tuple[float, float, float, float, tuple[float, float], float]


def _sglang(
    metrics: ServerMetrics, scheduler: Scheduler, tokens: float, prompt: float, doubts: Floats
) -> _Reading:
    """Its overlap scheduler reads each result a step late.

    So a run of prefill steps is timed with one decode step in it, and on a GPU the decode step after next
    is timed with the prefill's last. What prefill leaves of the clock bounds a decode step from above.
    """
    decode, lanes = metrics.decode, scheduler.lanes
    assert decode and metrics.seconds and metrics.prefill_token_ns
    replicas, clock_ms = scheduler.workers * lanes, 1000 * metrics.seconds
    requests, counted = tokens / lanes / prompt, decode.steps / replicas
    spent_ms = min(tokens / lanes * metrics.prefill_token_ns / 1e6, _LARGEST_SHARE * clock_ms)
    accepted = decode.tokens_per_request if decode.tokens_per_request > 1.05 else 1
    step_ms = min(decode.step_ns / 1e6, (clock_ms - spent_ms) / counted)
    runs, late = requests * (1 - spent_ms / clock_ms), scheduler.ahead is not False
    if (gaps := metrics.itl_ns) and accepted == 1:
        # The decode step that follows a run of prefill is not counted, though its tokens are.
        uncounted = (gaps.count / replicas + late * requests) / decode.batch - counted
        runs = uncounted if requests / (2 * decode.batch + 1) <= uncounted <= requests else runs
    runs = max(min(runs * math.exp(_BUNCHING_DOUBT / 2 * doubts[2]), requests), 1)
    # A run has from one step to one for each prompt.
    steps, errors = (
        max(math.sqrt(runs * max(requests, 1)), tokens / lanes / scheduler.budget),
        (_COUNTED, _COUNTED),
    )
    decoding = runs * late + steps * scheduler.mixed
    spent_ms = max(spent_ms - decoding * step_ms, spent_ms / 4)
    gap_ms, idles = _gap_ms(metrics, accepted), decode.batch < _ALWAYS_BUSY
    if lanes > 1:
        # While one rank prefills, the others wait or decode in step with it.
        together = clock_ms * (1 - (1 - spent_ms / clock_ms) ** lanes)
        steps, spent_ms, errors = steps * together / spent_ms, together, (_INFERRED, 2 * _INFERRED)
    if gap_ms and (lanes > 1 or (late and idles)):
        others = 1 if lanes > 1 else 1 - 1 / decode.batch
        step_ms = min(step_ms, gap_ms * (1 - others * spent_ms / clock_ms))
        errors = max(errors[0], _INFERRED / 2), errors[1]
    return decode.batch * lanes, step_ms, steps, spent_ms, errors, accepted


def _vllm(
    metrics: ServerMetrics, scheduler: Scheduler, tokens: float, prompt: float, doubts: Floats
) -> _Reading:
    """It times no step. A request's prefill time holds the decodes and other prompts in its steps."""
    gaps, outputs, lanes = metrics.itl_ns, metrics.output_tokens, scheduler.lanes
    assert gaps and outputs and metrics.seconds and metrics.prefill_ns and metrics.steps
    clock_ms, gap_ms, own_ms = 1000 * metrics.seconds, gaps.mean / 1e6, metrics.prefill_ns.mean / 1e6
    requests, steps = tokens / prompt, metrics.steps / scheduler.workers / lanes
    batch, rate = max(gaps.count / metrics.steps, 1), requests / clock_ms
    accepted = outputs.count * (outputs.mean - 1) / gaps.count
    accepted = accepted if accepted > 1.2 and outputs.count > 20 * batch else 1
    chunks, room = math.ceil(prompt / scheduler.budget), max(lanes * scheduler.budget / prompt, 1)
    ahead = 0.75 + 0.25 * min(max(doubts[3], -3), 1) if scheduler.ahead is None else float(scheduler.ahead)
    busy = min(steps * gap_ms / clock_ms, 1)
    low, high = 0.0, min(own_ms, _LARGEST_SHARE / rate)
    for _ in range(40):  # for the cost of a prompt at which a request's own time comes out
        cost_ms = (low + high) / 2
        share = rate * cost_ms
        step_ms = gap_ms * (1 - share)
        # Prompts that arrive during one step share the next.
        others = (rate * step_ms + share) / (1 - share) * math.exp(_BUNCHING_DOUBT * doubts[2])
        together = min(1 + others, room)
        waited_ms = ahead * busy * (step_ms + share * together * cost_ms / chunks)
        if chunks * step_ms + together * cost_ms + waited_ms > own_ms:
            high = cost_ms
        else:
            low = cost_ms
    spent_ms, errors = requests * max(cost_ms, 0.02 * own_ms), (_INFERRED * share + _COUNTED, _INFERRED)
    clean_ns = metrics.decode.at(batch) if metrics.decode else None
    in_step = steps * gap_ms < 0.9 * clock_ms
    if batch >= _ALWAYS_BUSY and (metrics.running or 0) >= 0.8 * batch * lanes and (clean_ns or in_step):
        # It never idled, so prefill took what decode steps leave of the clock.
        step_ms = min(clean_ns / 1e6, gap_ms) if clean_ns else gap_ms
        if (left_ms := clock_ms - steps * step_ms) > 0.1 * clock_ms:
            spent_ms, together = left_ms, min(max(together, own_ms * requests / left_ms / 2), room)
    prefills = max(min(requests * chunks / max(together / 2 + 0.5, 1), steps), 1)
    return batch * lanes, step_ms, prefills, spent_ms, errors, accepted
