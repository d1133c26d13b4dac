"""A what-if as text."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType

from gpuscope.render.health import doubts, label
from gpuscope.render.terminal import heading, paragraph, table, text
from gpuscope.units import duration, speedup, step_name

if TYPE_CHECKING:
    from gpuscope.results.prediction import Prediction


def report(prediction: "Prediction") -> Iterator[RenderableType]:
    gain = speedup(prediction.speedup, prediction.low, prediction.high)
    yield text(f"{label(prediction.synthetic, prediction.on_cpu)}Predicted speedup: {gain}", "bold")
    for each in prediction.phases.to_dict("records"):
        old, new, low, high = (
            duration(each[f"{key}_ns"])
            for key in ("baseline_unprofiled", "unprofiled", "unprofiled_low", "unprofiled_high")
        )
        name = step_name(each["phase"])
        yield text(f"Without the profiler, a {name} goes from {old} to {new} ({low} to {high}).")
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
