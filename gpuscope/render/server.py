"""What the engine's own metrics say."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType

from gpuscope.readers.inputs.metrics import DecodeSteps, Histogram, ServerMetrics
from gpuscope.render.terminal import heading, paragraph, table, text
from gpuscope.units import count, duration, percent

if TYPE_CHECKING:
    from gpuscope.results.analysis import Analysis

_AGREEMENT = {True: "which agrees", False: "which disagrees", None: "which is too unsure for a check"}


def engine_step(analysis: "Analysis") -> Iterator[RenderableType]:
    """One line, to stand under the verdict."""
    if words := by_the_engine(analysis):
        yield text(words)


def by_the_engine(analysis: "Analysis") -> str | None:
    if check := analysis.server_check:
        batch = count(check.requests, "request")
        sides = {"before": check.before_ns, "after": check.after_ns}
        times = " and ".join(f"{duration(ns)} {side}" for side, ns in sides.items() if ns)
        return f"By the engine's clock, decoding {batch} took {times} profiling, {_AGREEMENT[check.agrees]}."
    if analysis.server and (steps := analysis.server.decode or analysis.server.decode_after):
        why = "since start-up" if analysis.server.seconds is None else "without the profiler"
        return f"The engine timed {_step(steps)} {why}, which cannot be set against this trace."
    return None


def server_metrics(server: ServerMetrics | None) -> Iterator[RenderableType]:
    if server is None:
        return
    yield heading(metrics_title(server))
    if rows := metrics_rows(server):
        yield table("lw", rows)
    yield from (paragraph(note, "! ", style="yellow") for note in server.notes)


def metrics_title(server: ServerMetrics) -> str:
    span = "since start-up" if server.seconds is None else f"over {duration(server.seconds * 1e9)}"
    return f"The engine's own metrics, {span}" + f", from a {server.role} worker" * bool(server.role)


def metrics_rows(server: ServerMetrics) -> list[tuple[str, str]]:
    return [(name, ", ".join(facts)) for name, facts in _rows(server).items() if facts]


def _rows(server: ServerMetrics) -> dict[str, list[str]]:
    def told(value: float | None, words: Callable[[float], str]) -> list[str]:
        return [] if value is None else [words(value)]

    return {
        "load": [
            *told(server.requests, lambda n: f"{count(n, 'request')} finished"),
            *told(server.requests_per_s, lambda n: f"{_figure(n)} a second"),
            *told(server.peak_requests_per_s, lambda n: f"{_figure(n)} in the busiest minute"),
            *told(server.running, lambda n: f"{n:,.1f} running"),
            *told(server.waiting, lambda n: f"{n:,.1f} waiting"),
            *[f"on {server.replicas} replicas"] * ((server.replicas or 1) > 1),
        ],
        "input": [
            *_spread(server.input_tokens, _tokens),
            *told(server.cached_share, lambda share: f"{percent(share)} from the cache"),
        ],
        "output": _spread(server.output_tokens, _tokens),
        "KV cache": [
            *told(server.kv_capacity_tokens, _tokens),
            *told(server.peak_kv_usage, lambda share: f"seen {percent(share)} full"),
            *told(server.preemptions, lambda n: count(n, "preemption")),
        ],
        "decode": _decode(server.decode),
        "after profiling": _decode(server.decode_after),
        "prefill": [
            *told(server.prefill_token_ns, lambda ns: f"{duration(ns)} a computed token"),
            *told(
                server.prefill_ns.mean if server.prefill_ns else None, lambda ns: f"{duration(ns)} a request"
            ),
        ],
        "queue": _spread(server.queue_ns, duration),
        "TTFT": _spread(server.ttft_ns, duration),
        "TPOT": _spread(server.tpot_ns, duration) + ["prefill stalls included"] * bool(server.tpot_ns),
        "ITL": _spread(server.itl_ns, duration),
    }


def _figure(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _tokens(number: float) -> str:
    return count(number, "token")


def _spread(found: Histogram | None, words: Callable[[float], str]) -> list[str]:
    if found is None:
        return []
    return [f"mean {words(found.mean)}"] + (
        [f"99% within {words(found.p99_at_most)}"] if found.p99_at_most is not None else []
    )


def _step(steps: DecodeSteps) -> str:
    return f"{duration(steps.step_ns)} a step at {steps.batch:,.1f} requests"


def _decode(steps: DecodeSteps | None) -> list[str]:
    if steps is None:
        return []
    facts = [f"{_step(steps)} (means of {count(steps.steps, 'step')})"]
    if steps.per_request_ns is not None:
        facts.append(f"{duration(steps.per_request_ns)} for each further request")
    return facts + [f"{steps.tokens_per_request:.2f} tokens a request"] * (steps.tokens_per_request > 1.01)
