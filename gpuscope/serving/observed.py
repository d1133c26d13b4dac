"""One worker's decode step and prefill cost, as an engine's own counters show them.

Neither engine times the two apart cleanly, so each figure is worked out under a draw of what is in doubt.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from gpuscope.readers.inputs.metrics import DecodeSteps, ServerMetrics
from gpuscope.trace import Floats

DOUBTS = 4
# With this many requests running on average, a worker is hardly ever idle.
_ALWAYS_BUSY = 8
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


class _Reading(NamedTuple):
    batch: float
    step_ms: float
    felt: float  # times longer is the step that a request sees, as more requests see a fuller one
    prefill_steps: float
    spent_ms: float  # on those
    errors: tuple[float, float]  # of the two times
    accepted: float


def sloped(metrics: ServerMetrics, seen: Observed) -> DecodeSteps | None:
    """The counted steps, if their slope against the batch is known and is decode's own."""
    decode = metrics.decode
    if not decode or decode.per_request_ns is None:
        return None
    return decode if metrics.engine == "vllm" or _is_clean(decode, seen.decode_ms) else None


def _is_clean(decode: DecodeSteps, step_ms: float) -> bool:
    """Prefill time among them steepens the slope, since the batch is largest just after a prefill."""
    return abs(decode.step_ns / 1e6 / step_ms - 1) < _INFERRED


def computed_tokens(metrics: ServerMetrics) -> float:
    if metrics.prefill_tokens or not metrics.input_tokens:
        return metrics.prefill_tokens or 0
    return metrics.input_tokens.count * metrics.input_tokens.mean * (1 - (metrics.cached_share or 0))


def observe(metrics: ServerMetrics, scheduler: Scheduler, prompt: float, doubts: Floats) -> Observed:
    """`prompt` is a request's mean uncached tokens. `doubts` are standard normal, or zero for the best."""
    assert metrics.seconds
    tokens = computed_tokens(metrics) / scheduler.workers
    reading = _sglang if metrics.engine == "sglang" else _vllm
    read = reading(metrics, scheduler, tokens, prompt, doubts)
    batch, step_ms, felt, steps, spent_ms, errors, accepted = read
    # Few requests say little of the usual mix, and few steps of the usual step.
    decodes = metrics.decode.steps if metrics.decode else tokens / prompt
    step_ms *= math.exp(math.hypot(errors[0], 0.3 / math.sqrt(max(decodes, 1))) * doubts[0])
    spent_ms *= math.exp(math.hypot(errors[1], 0.5 / math.sqrt(max(steps, 1))) * doubts[1])
    share = min(spent_ms / (1000 * metrics.seconds), _LARGEST_SHARE)
    gap_ms = _gap_ms(metrics, accepted)
    # Random arrivals stall decode for prefill's share of the time, and clients in step for less.
    stall = min(max(1 - felt * step_ms / gap_ms, 0), 1.25 * share, _LARGEST_SHARE) if gap_ms else share
    return Observed(*map(float, (batch, step_ms, tokens / steps, spent_ms / steps, share, stall, accepted)))


def _gap_ms(metrics: ServerMetrics, accepted: float) -> float | None:
    """Between a request's steps. SGLang divides that among the tokens that a step made."""
    # SGLang sees no gap in the first 50 tokens of an answer that is not streamed, but times the whole.
    if not (gaps := metrics.itl_ns or metrics.tpot_ns):
        return None
    return gaps.mean / 1e6 * (accepted if metrics.engine == "sglang" else 1)


def _unstalled_ms(gap_ms: float, share: float, prefill_ms: float, gaps: float) -> float:
    """Under random arrivals. An answer of so many `gaps` also waits for those that came in its prefill."""
    behind_ms = min(share / (1 - share) * prefill_ms / gaps, gap_ms / 3)
    return (gap_ms - behind_ms) * (1 - share)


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
    most_ms = (clock_ms - spent_ms) / counted
    step_ms = min(decode.step_ns / 1e6, most_ms)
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
    # The steps that go uncounted are more often the full ones.
    errors = errors[0] + _INFERRED * runs / (runs + counted), errors[1]
    decoding = runs * late + steps * scheduler.mixed
    gap_ms = _gap_ms(metrics, accepted)
    clean_ms = min(step_ms, gap_ms * (1 - spent_ms / clock_ms)) if gap_ms and runs > requests / 4 else step_ms
    spent_ms = max(spent_ms - decoding * clean_ms, spent_ms / 4)
    if lanes > 1:
        # While one rank prefills, the others wait or decode in step with it.
        together = clock_ms * (1 - (1 - spent_ms / clock_ms) ** lanes)
        steps, spent_ms, errors = steps * together / spent_ms, together, (_INFERRED, 2 * _INFERRED)
    # Under random arrivals a small batch sometimes empties, and then the clock's bound is loose.
    idles = decode.batch < _ALWAYS_BUSY and decode.batch_deviation**2 > max(decode.batch - 1, 0.02) / 2
    if gap_ms and (late or lanes > 1):
        if decode.batch >= _ALWAYS_BUSY and spent_ms / steps < step_ms:  # a short prefill lowers the mean
            step_ms = min(most_ms, max(step_ms, gap_ms * (1 - spent_ms / clock_ms)))
        step_ms = min(step_ms, gap_ms)
        if idles or lanes > 1:
            share, made = spent_ms / clock_ms, max(decode.steps * decode.batch / replicas / requests, 1)
            step_ms = min(step_ms, _unstalled_ms(gap_ms, share, spent_ms / steps, made))
            errors = max(errors[0], 2 * _INFERRED * share), errors[1]
    slope_ns = decode.per_request_ns if _is_clean(decode, step_ms) else None
    # With no slope, the power of the batch with which a step grows may be anything up to 1.
    power = min(max(doubts[3] / 2, 0), 1) if slope_ns is None else slope_ns * decode.batch / decode.step_ns
    crowding = power * (decode.batch_deviation / decode.batch) ** 2
    if gap_ms and slope_ns is None:  # but a batch varies under random arrivals, which prefill does stall
        crowding = min(crowding, max(gap_ms * (1 - spent_ms / clock_ms) / step_ms - 1, 0))
    return _Reading(decode.batch * lanes, step_ms, 1 + crowding, steps, spent_ms, errors, accepted)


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
    chunks, room = math.ceil(prompt / scheduler.budget), 1 + lanes * scheduler.budget / prompt
    ahead = 0.75 + 0.25 * min(max(doubts[3], -3), 1) if scheduler.ahead is None else float(scheduler.ahead)
    busy = min(steps * gap_ms / clock_ms, 1)
    low, high = 0.0, min(own_ms, _LARGEST_SHARE / rate)
    for _ in range(40):  # for the cost of a prompt at which a request's own time comes out
        cost_ms = (low + high) / 2
        share = rate * cost_ms
        step_ms = _unstalled_ms(gap_ms, share, cost_ms, max(gaps.count / outputs.count, 1))
        # Prompts that arrive during one step share the next.
        met_ms = busy * gap_ms + cost_ms * share / (1 - share**2)  # the step that an arrival meets
        together = min(1 + rate * met_ms * math.exp(_BUNCHING_DOUBT * doubts[2]), room)
        waited_ms = ahead * min(met_ms, step_ms + (room - 1) * cost_ms)
        if chunks * step_ms + together * cost_ms + waited_ms > own_ms:
            high = cost_ms
        else:
            low = cost_ms
    spent_ms, errors = requests * max(cost_ms, 0.02 * own_ms), (2 * _INFERRED * share + _COUNTED, _INFERRED)
    clean_ns = metrics.decode.at(batch) if metrics.decode else None
    in_step = steps * gap_ms < 0.9 * clock_ms
    if batch >= _ALWAYS_BUSY / 2 and (metrics.running or 0) >= batch * lanes and (clean_ns or in_step):
        # It never idled, so prefill took what decode steps leave of the clock.
        step_ms = min(clean_ns / 1e6, gap_ms) if clean_ns else gap_ms
        if (left_ms := clock_ms - steps * step_ms) > 0.1 * clock_ms:
            spent_ms, together = left_ms, min(max(together, own_ms * requests / left_ms / 2), room)
    prefills = max(min(requests * chunks / max(together / 2 + 0.5, 1), steps), 1)
    mean_ms = min(step_ms, max(clock_ms - spent_ms, 0.05 * clock_ms) / steps)
    return _Reading(batch * lanes, mean_ms, step_ms / mean_ms, prefills, spent_ms, errors, accepted)
