"""What an engine's own metrics say of its load, its cache and its steps, with no profiler running."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpuscope.readers.inputs.metrics_scrape import MOMENTS

_FEWEST_STEPS = 10
_FEW_REQUESTS = 20
_SAME_BATCH = 0.1
_NS_A_SECOND, _NS_A_US = 1e9, 1e3


@dataclass(frozen=True)
class Stretch:
    """What a server counted in one stretch of time. Its size does not grow with that time."""

    totals: dict[str, float] = field(default_factory=dict)
    levels: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Histogram:
    """The mean is exact. Buckets are wide, so a percentile is known only by its bucket's upper edge."""

    count: int
    mean: float
    p50_at_most: float | None
    p99_at_most: float | None
    _buckets: tuple[tuple[float, float], ...] = field(default=(), compare=False, repr=False)

    @property
    def buckets(self) -> tuple[tuple[float, float], ...]:
        """Each upper edge, rising, with the count at or below it."""
        return self._buckets


@dataclass(frozen=True)
class DecodeSteps:
    """Steps that only decoded, scheduler included. A batch is the requests of one replica."""

    steps: int
    batch: float  # the mean
    batch_deviation: float
    step_ns: float  # the mean
    per_request_ns: float | None  # the slope against the batch; None where the batch hardly varied
    tokens_per_request: float  # in a step: above 1 with speculative decoding
    # The mean's range, where prefill's time had to be taken out of it.
    step_low_ns: float | None = None
    step_high_ns: float | None = None

    def at(self, batch: float) -> float | None:
        """A step's time at this batch. None outside the batches that were seen."""
        away = batch - self.batch
        if self.per_request_ns is None:
            return self.step_ns if abs(away) <= _SAME_BATCH * self.batch else None
        return self.step_ns + self.per_request_ns * away if abs(away) <= 2 * self.batch_deviation else None


@dataclass(frozen=True)
class ServerMetrics:
    """Rates, counts and capacities are the whole server's. What the engine did not say is None."""

    engine: str
    role: str | None = None  # "prefill" or "decode", for a worker of a disaggregated deployment
    replicas: int | None = None  # data-parallel schedulers
    seconds: float | None = None  # None for totals since start-up
    requests: int | None = None  # that finished
    requests_per_s: float | None = None
    peak_requests_per_s: float | None = None  # in the busiest minute
    running: float | None = None  # the mean
    waiting: float | None = None
    input_tokens: Histogram | None = None
    output_tokens: Histogram | None = None
    cached_share: float | None = None  # of the input tokens
    kv_capacity_tokens: int | None = None
    peak_kv_usage: float | None = None
    max_running: int | None = None
    preemptions: int | None = None
    decode: DecodeSteps | None = None
    prefill_token_ns: float | None = None  # the time in prefill steps for each token that they computed
    prefill_tokens: int | None = None  # that those steps computed
    steps: int | None = None  # of both phases; vLLM only
    prefill_ns: Histogram | None = None  # a request's, in steps that it may share; vLLM only
    ttft_ns: Histogram | None = None
    tpot_ns: Histogram | None = None  # it holds prefill stalls, so it is no decode step
    itl_ns: Histogram | None = None
    queue_ns: Histogram | None = None
    decode_after: DecodeSteps | None = None  # once the profiler had stopped; all else is from before it
    notes: tuple[str, ...] = ()
    _after: "ServerMetrics | None" = field(default=None, compare=False, repr=False)

    @property
    def after(self) -> "ServerMetrics | None":
        """The whole stretch that `decode_after` is from. Its requests waited for the profiler."""
        return self._after


def summarise(engine: str, role: str | None, stretch: Stretch, after: Stretch | None = None) -> ServerMetrics:
    totals, levels = stretch.totals, stretch.levels
    # Totals cannot be told apart afterwards, so one profile spoils every time in them.
    timed = {} if totals.get("profile_calls") else totals
    seconds, requests = totals.get("seconds"), totals.get("input.count")
    computed = _ratio(totals.get("computed.sum"), totals.get("input.sum"))
    times = {
        name: _histogram(timed, name, _NS_A_SECOND) for name in ("prefill", "ttft", "tpot", "itl", "queue")
    }
    return ServerMetrics(
        engine,
        role,
        replicas=_whole(levels.get("replicas")),
        seconds=seconds,
        requests=_whole(requests),
        requests_per_s=_ratio(requests, seconds),
        peak_requests_per_s=levels.get("peak_requests_per_s"),
        running=_ratio(totals.get("running_s"), seconds),
        waiting=_ratio(totals.get("waiting_s"), seconds),
        input_tokens=_histogram(totals, "input", 1),
        output_tokens=_histogram(totals, "output", 1),
        cached_share=None if computed is None or computed > 1 else 1 - computed,
        kv_capacity_tokens=_whole(levels.get("kv_capacity")) or None,
        peak_kv_usage=levels.get("peak_kv_usage"),
        max_running=_whole(levels.get("max_running")) or None,
        preemptions=_whole(totals.get("preemptions")),
        decode=_decode(timed),
        prefill_token_ns=_whole(
            _ratio(timed.get("prefill.us", 0) * _NS_A_US or None, timed.get("prefill.tokens"))
        ),
        prefill_tokens=_whole(timed.get("prefill.tokens")),
        steps=_whole(timed.get("iterations")),
        prefill_ns=times["prefill"],
        ttft_ns=times["ttft"],
        tpot_ns=times["tpot"],
        itl_ns=times["itl"],
        queue_ns=times["queue"],
        decode_after=_decode(after.totals) if after else None,
        notes=tuple(_notes(engine, stretch)),
        _after=summarise(engine, role, after) if after else None,
    )


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)


def _ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None


def _histogram(totals: Mapping[str, float], name: str, unit: float) -> Histogram | None:
    count, total = totals.get(f"{name}.count"), totals.get(f"{name}.sum")
    if not count or total is None:
        return None
    buckets = {float(key.partition("<=")[2]): n for key, n in totals.items() if key.startswith(f"{name}<=")}

    def edge(share: float) -> float | None:
        wanted = share * (buckets.get(math.inf) or math.inf)
        found = min((bound for bound, n in buckets.items() if n >= wanted), default=math.inf)
        return round(found * unit) if found < math.inf else None

    mean, edges = total / count * unit, tuple((bound * unit, n) for bound, n in sorted(buckets.items()))
    return Histogram(round(count), round(mean) if unit > 1 else mean, edge(0.5), edge(0.99), edges)


def _decode(totals: Mapping[str, float]) -> DecodeSteps | None:
    steps, b, us, bb, b_us, tokens = (totals.get(name, 0) for name in MOMENTS)
    if steps < _FEWEST_STEPS or not b or not us:
        return None
    batch, step = b / steps, us / steps
    deviation = math.sqrt(max(bb / steps - batch**2, 0))
    slope = None
    # The sums give no error of the fit, so refuse a narrow range, or a line that no step can follow.
    if steps >= 3 * _FEWEST_STEPS and deviation >= max(0.5, _SAME_BATCH * batch):
        fitted = (b_us / steps - batch * step) / deviation**2
        slope = round(fitted * _NS_A_US) if 0 <= fitted * batch <= step else None
    return DecodeSteps(round(steps), batch, deviation, round(step * _NS_A_US), slope, tokens / b)


def _notes(engine: str, stretch: Stretch) -> list[str]:
    totals, levels = stretch.totals, stretch.levels
    requests, watched = totals.get("input.count", 0), "seconds" in totals
    worked = any(
        totals.get(name)
        for name in ("input.count", "running_s", "decode.steps", "prefill.tokens", "itl.count")
    )
    grown = levels.get("last_waiting", 0) - levels.get("first_waiting", 0)
    said = {
        "These are totals since start-up. They give no rate, and hold the warm-up and all that ran since.": (
            not watched and worked
        ),
        "The profiler ran since start-up, so the times are left out. Use record --metrics-only.": totals.get(
            "profile_calls"
        ),
        "The server was idle.": not worked and (not watched or totals["seconds"]),
        "Start SGLang with --enable-metrics for its load, lengths and latencies.": levels.get("only_loads"),
        f"Only {requests:.0f} finished, so the requests' rate, lengths and latencies are rough.": (
            watched and worked and requests < _FEW_REQUESTS and not levels.get("only_loads")
        ),
        f"The queue grew by {grown:.0f}, so requests arrived faster than the rate at which they finished.": (
            grown > max(5, 0.05 * requests)
        ),
        f"{totals.get('lost_s', 0):.0f} s are left out, in which the server restarted or did not answer.": (
            totals.get("lost_s")
        ),
        f"{totals.get('profiled_s', 0):.0f} s are left out, as somebody used the profiler. "
        "If it ran for over a minute, the times still hold some of its cost.": totals.get("profiled_s"),
        "vLLM counts no step times. They show only in stretches without a prefill, and there were too few.": (
            engine == "vllm" and watched and worked and totals.get("decode.steps", 0) < _FEWEST_STEPS
        ),
    }
    return [note for note, holds in said.items() if holds]
