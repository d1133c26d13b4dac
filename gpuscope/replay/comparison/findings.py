"""Findings about a pair of recordings, and not about either one."""

import math
from collections.abc import Iterator

from gpuscope.analysis.gate import PhaseChange
from gpuscope.replay.predict import Predictor
from gpuscope.trace import Finding
from gpuscope.units import duration, percent, step_name

_NOTABLE = 0.05
# Profiler costs that would move the ratio of two steps by less than this are not worth a warning.
_PROFILER_GAP = 0.03


def _profiler_costs(old: Predictor, new: Predictor) -> Iterator[Finding]:
    phases = list(old.baseline.step_ns), list(new.baseline.step_ns)
    alone = len(phases[0]) == len(phases[1]) == 1
    for pair in (
        zip(*phases, strict=True) if alone else ((each, each) for each in phases[0] if each in phases[1])
    ):
        bare = [side.baseline.step_ns[phase] for side, phase in zip((old, new), pair, strict=True)]
        recorded = [side.recorded.step_ns[phase] for side, phase in zip((old, new), pair, strict=True)]
        costs = [with_it - without for with_it, without in zip(recorded, bare, strict=True)]
        if (
            min(*bare, *recorded)
            and abs(math.log(recorded[0] / bare[0] * bare[1] / recorded[1])) > _PROFILER_GAP
        ):
            yield Finding(
                "different_profiler_costs",
                f"{_inflated(old, new, recorded[0] / bare[0] > recorded[1] / bare[1])}"
                f"The profiler adds about {duration(costs[0])} to a {step_name(pair[0])} before, and "
                f"{duration(costs[1])} after. Without it, the step would go from about {duration(bare[0])} "
                f"to {duration(bare[1])}. The figures here and the gate are as recorded.",
                "Record both with the same settings and without stacks, or time them with no profiler.",
            )


def _inflated(old: Predictor, new: Predictor, before: bool) -> str:
    """Stacks cost host time, so even where both sides have them, they slow the host-bound one more."""
    side, other = (old, new) if before else (new, old)
    if not side.job.doubts("stack_tracing"):
        return ""
    words = f"Python stacks inflate the {'first' if before else 'second'} recording"
    return words + (
        " more than the other, though both have them. " if other.job.doubts("stack_tracing") else ". "
    )


def pair_findings(old: Predictor, new: Predictor, changes: tuple[PhaseChange, ...]) -> Iterator[Finding]:
    if old.job.timeline.on_cpu != new.job.timeline.on_cpu:
        message = "Only one side holds GPU work. The other's steps are timed by its CPU ops."
        yield Finding("different_devices", message, "Record both with ProfilerActivity.CUDA.")
    yield from _profiler_costs(old, new)
    for change in changes:
        if (slowdown := change.slowdown) is None or slowdown.at_most:
            reason, remedy = change.obstacle
            counts = "only as far as bounds on its time decide" if slowdown else "for nothing"
            message = f"{reason.capitalize()}, so in a gate it counts {counts}."
            yield Finding("different_sizes" if slowdown else "uncompared_phase", message, remedy)
        elif slowdown.alike and slowdown.alike.left_out > _NOTABLE:
            message = (
                f"After the change, {change.subject} stalled once, which would add "
                f"{percent(slowdown.alike.left_out)} to the mean. One step sets no verdict."
            )
            yield Finding("lone_stall", message, "Record more steps to see whether it recurs.")
