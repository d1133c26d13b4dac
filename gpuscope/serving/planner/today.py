"""The watched server as it is, and what a split would do with its load."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gpuscope.readers.inputs.benchmarks import MOST_CLIENTS
from gpuscope.serving.planner.answers import Answer
from gpuscope.serving.planner.layouts import TOGETHER, Layout
from gpuscope.serving.planner.tables import Tables
from gpuscope.serving.planner.watched import Watched
from gpuscope.units import percent

# A split takes whole workers from decode, which a stall as small as this cannot repay.
_NEGLIGIBLE = 0.1
_POOR_FIT = 0.25


@dataclass(frozen=True)
class Today:
    """Latencies are means. A split's are simulated at the same load for each GPU, on the plan's GPUs."""

    engine: str
    seconds: float
    requests: int | None
    gpus: int
    rate: float
    batch: float
    decode_ms: float  # a step with no prompt in it, for each token that it gives a request
    ttft_ms: float | None
    tpot_ms: float | None
    prefill_share: float  # of the time watched
    stall_share: float  # of the time between a request's tokens
    stall_low: float
    stall_high: float
    simulated_tpot_ms: float | None = None  # of the server as it is: a check of the fit
    split: str | None = None  # the best disaggregated layout
    split_overloaded: bool | None = None
    split_ttft_ms: float | None = None
    split_tpot_ms: float | None = None
    split_tpot_low_ms: float | None = None
    split_tpot_high_ms: float | None = None


def measured(watched: Watched, gpus: int) -> Today:
    metrics, seen = watched.metrics, watched.seen[0]
    assert metrics.seconds
    gaps = metrics.itl_ns if metrics.engine == "sglang" or seen.accepted == 1 else None
    ttft, tpot = (each.mean / 1e6 if each else None for each in (metrics.ttft_ns, gaps or metrics.tpot_ns))
    stalls = [each.stall_share for each in watched.seen]
    return Today(
        metrics.engine,
        metrics.seconds,
        metrics.requests,
        gpus,
        watched.rate,
        seen.batch,
        seen.decode_ms / seen.accepted,
        ttft,
        tpot,
        seen.prefill_share,
        seen.stall_share,
        min(stalls),
        max(stalls),
    )


def with_simulations(watched: Watched, today: Today, own: Layout, tables: Tables, answer: Answer) -> Today:
    """The counters do not say how requests arrived, so the server is simulated in both ways."""
    metrics, at_random = watched.metrics, tables.point(own, rate=today.rate)
    tpots = [None if at_random["overloaded"] else at_random["tpot_ms"]]
    if clients := round((metrics.running or 0) + (metrics.waiting or 0)):
        tpots.append(tables.point(own, min(clients, MOST_CLIENTS))["tpot_ms"])
    nearest = min(filter(None, tpots), key=lambda ms: abs(ms - (today.tpot_ms or ms)), default=None)
    today = replace(today, simulated_tpot_ms=nearest)
    split = next((each.layout for each in answer.scores if each.layout.kind == "disaggregated"), None)
    if split is None:
        return today
    row = tables.points(split, [], [today.rate * answer.gpus / today.gpus]).iloc[0]
    if row.overloaded or row.tpot_ms is None:
        return replace(today, split=split.name, split_overloaded=bool(row.overloaded))
    figures = {
        f"split_{name}_ms": float(row[f"{name}_ms"]) for name in ("ttft", "tpot", "tpot_low", "tpot_high")
    }
    return replace(today, split=split.name, split_overloaded=False, **figures)  # type: ignore[arg-type]


def as_it_is(watched: Watched, today: Today, answer: Answer) -> Answer:
    """Goodput is at the highest load that a layout bears, which this server may be far from."""
    most = max(each.prefill_share for each in watched.seen)
    together = [each for each in answer.scores if each.layout.kind in TOGETHER and each.rate]
    if most < _NEGLIGIBLE and together and answer.verdict != "stay_colocated":
        summary = (
            f"Stay colocated: prefill takes only {percent(today.prefill_share)} of this server's time, "
            "which is all that a split could give back."
        )
        notes = [f"For a server loaded up to the limits: {answer.summary}", *answer.notes]
        kept = [each for each in answer.scores if each.layout.kind in TOGETHER]
        return replace(
            answer,
            verdict="stay_colocated",
            summary=summary,
            winner=together[0].layout,
            notes=notes,
            scores=kept,
            comparison=None,
        )
    if answer.verdict == "disaggregate" and _in_step(today):
        doubt = "That is for random arrivals: today's prompts seldom stall a request."
        return replace(answer, summary=f"{answer.summary} {doubt}")
    return answer


def _in_step(today: Today) -> bool:
    return today.prefill_share > max(_NEGLIGIBLE, 2 * today.stall_high)


def misfit(today: Today) -> float | None:
    return (
        abs(today.simulated_tpot_ms / today.tpot_ms - 1)
        if today.simulated_tpot_ms and today.tpot_ms
        else None
    )


def doubts(today: Today) -> Iterator[str]:
    if (error := misfit(today)) and error > _POOR_FIT:
        yield (
            f"Simulated, this server's TPOT is {today.simulated_tpot_ms:,.1f} ms, and {today.tpot_ms:,.1f} "
            "was measured. Its load may have changed while it was watched, so trust the plan less."
        )
    if _in_step(today):
        yield "Its prompts seldom met a decoding request, as with clients in step. The plan's random ones do."
