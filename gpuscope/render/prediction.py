"""A what-if as text."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType

from gpuscope.render.health import doubts, label
from gpuscope.render.terminal import heading, paragraph, table, text
from gpuscope.units import count, duration, size, speedup, step_name

if TYPE_CHECKING:
    from gpuscope.results.prediction import Prediction
    from gpuscope.results.targets import Memory


def report(prediction: "Prediction") -> Iterator[RenderableType]:
    phases = prediction.to_dict()["phases"]
    yield text(label(prediction.synthetic, prediction.on_cpu) + headline(prediction), "bold")
    for each in phases:
        old, new, low, high = (
            duration(each[f"{key}_ns"])
            for key in ("baseline_unprofiled", "unprofiled", "unprofiled_low", "unprofiled_high")
        )
        name = step_name(each["phase"])
        yield text(f"Without the profiler, a {name} goes from {old} to {new} ({low} to {high}).")
        if resized(each):
            yield paragraph(throughput(each), "")
    if prediction.memory:
        yield text(memory_fit(prediction.memory))
    yield heading("Under the profiler")
    rows = [
        (
            f"median {step_name(each['phase'])}",
            duration(each["baseline_step_ns"]),
            duration(each["predicted_step_ns"]),
        )
        for each in prediction.phases.to_dict("records")
    ]
    rows.append(("critical path", duration(prediction.baseline_ns), duration(prediction.predicted_ns)))
    for cause, before in prediction.baseline_cause_ns.items():
        if max(before, after := prediction.predicted_cause_ns[cause]) > 0.001 * prediction.baseline_ns:
            rows.append((f"  {cause}", duration(before), duration(after)))
    yield table("lrr", rows, ("", "recorded", "predicted"))
    if notes := (*prediction.assumptions, *prediction.caveats):
        yield heading("Assumptions")
        yield from (paragraph(note, "- ") for note in notes)
    yield from doubts(prediction.health, 1)


def headline(prediction: "Prediction") -> str:
    words = f"speedup: {speedup(prediction.speedup, prediction.low, prediction.high)}"
    if first := next(filter(resized, prediction.to_dict()["phases"]), None):
        words = f"tokens a second for each GPU, in a {step_name(first['phase'])}: {speedup(*gains(first))}"
    if prediction.memory and prediction.memory.fits is False:
        words += ", but it does not fit in memory"
    return f"Predicted {words}"


def gains(phase: dict[str, Any]) -> list[float]:
    """In tokens a second for each GPU: the likely one, the low and the high."""
    return [
        phase[f"tokens_per_gpu_s{end}"] / phase["baseline_tokens_per_gpu_s"] for end in ("", "_low", "_high")
    ]


def resized(phase: dict[str, Any]) -> bool:
    """A ratio of step times then says nothing of a gain."""
    return any(phase[key] != phase[f"baseline_{key}"] for key in ("tokens", "gpus"))


def throughput(phase: dict[str, Any], subject: str = "It") -> str:
    old, new = (
        f"{count(phase[f'{side}tokens'], 'token')} on {count(phase[f'{side}gpus'], 'GPU')}"
        for side in ("baseline_", "")
    )
    return (
        f"{subject} goes from {old} to {new}: from {phase['baseline_tokens_per_gpu_s']:,.0f} "
        f"to {phase['tokens_per_gpu_s']:,.0f} tokens a second for each GPU "
        f"({phase['tokens_per_gpu_s_low']:,.0f} to {phase['tokens_per_gpu_s_high']:,.0f})."
    )


def memory_fit(memory: "Memory") -> str:
    verdict = {
        True: "It fits in memory",
        False: "It does not fit in memory",
        None: "It may not fit in memory",
    }
    cache = "an unknown amount" if memory.cache_bytes is None else size(memory.cache_bytes)
    usable = (
        "its memory is unknown" if memory.usable_bytes is None else f"{size(memory.usable_bytes)} is usable"
    )
    return (
        f"{verdict[memory.fits]}: a GPU holds {size(memory.weight_bytes)} of weights "
        f"and {cache} of KV cache, and {usable}."
    )
