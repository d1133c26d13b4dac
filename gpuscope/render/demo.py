"""The demo's screen: what was found and predicted, and then what the fix really gained."""

import re
from collections.abc import Iterator, Sequence
from statistics import median
from typing import TYPE_CHECKING

from rich.console import RenderableType

from gpuscope.advice.advisor import Recommendation
from gpuscope.render.advice import change_title
from gpuscope.render.analysis import verdict
from gpuscope.render.health import label
from gpuscope.render.terminal import heading, paragraph, table, text
from gpuscope.units import count, duration, speedup

if TYPE_CHECKING:
    from gpuscope.results.analysis import Analysis

_PLANTED = "host_stall"
_EVIDENCE = 2
_FRAME_FOLDER = re.compile(r"\S*/(?=\w+\.py\()")


def finding(analysis: "Analysis") -> Iterator[RenderableType]:
    """From the first recording alone."""
    yield text(_label(analysis) + verdict(analysis, next(iter(analysis.by_phase), None)), "bold")
    if not analysis.recommendations:
        yield heading("No change was advised.")
        return
    first = analysis.recommendations[0]
    yield heading(f"First change: {change_title(first)}, for a predicted {first.speedup:.2f}x")
    yield from (paragraph(_FRAME_FOLDER.sub("", line), "- ") for line in first.evidence[:_EVIDENCE])
    yield from (paragraph(f"Assumed: {each}", "- ", style="dim") for each in first.assumptions[:1])
    if "short_of_cores" in set(analysis.health["code"]):
        yield paragraph("The machine was busy, and waits for a core look like stalls.", "! ", style="yellow")
    if first.fix:
        yield paragraph(first.fix, "> ", style="green")


def outcome(analysis: "Analysis", pairs: Sequence[tuple[float, float]]) -> Iterator[RenderableType]:
    """`pairs` are the step's ns before and after the fix, in runs made side by side."""
    advised = next((each for each in analysis.recommendations if each.kind == _PLANTED), None)
    yield heading("The planted fault: gc.collect() in every step. The fix: gc.freeze().")
    if advised is None:
        yield paragraph("gpuscope missed it, so there is no prediction.", style="yellow")
    elif advised is not analysis.recommendations[0]:
        yield paragraph(f'gpuscope did not put it first. It is "{advised.title}".', style="yellow")
    ratios = [before / after for before, after in pairs]
    gain, steps = median(ratios), [median(side) for side in zip(*pairs, strict=True)]
    rows = [_predicted(advised)] if advised else []
    rows.append(("Measured", *map(duration, steps), speedup(gain, min(ratios), max(ratios))))
    yield table("lrrr", rows, (f"{_label(analysis)}No profiler", "Step before", "Step after", "Speedup"))
    words = f"Measured in {count(len(pairs), 'pair')} of runs."
    yield paragraph(f"{words} {_judged(advised, gain)}" if advised else words)


def _predicted(change: Recommendation) -> tuple[str, ...]:
    steps = (
        "-" if ns is None else duration(ns) for ns in (change.baseline_step_ns, change.predicted_step_ns)
    )
    return "Predicted", *steps, speedup(change.speedup, change.low, change.high)


def _judged(change: Recommendation, measured: float) -> str:
    error = change.speedup / measured - 1
    off = f"{abs(error):.0%} {'high' if error > 0 else 'low'}"
    if change.low <= measured <= change.high:
        return f"The prediction was {off}, and its range held."
    return f"The prediction missed: it was {off}, and its range did not hold. A busy machine can cause that."


def _label(analysis: "Analysis") -> str:
    return label(analysis.recording.synthetic, analysis.recording.on_cpu)
