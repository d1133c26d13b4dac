"""The recommendations."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType

from gpuscope.advice.advisor import Combination, Recommendation
from gpuscope.render.terminal import heading, paragraph
from gpuscope.results.analysis import proposals_of
from gpuscope.units import duration, speedup, step_name

if TYPE_CHECKING:
    from gpuscope.results.analysis import Analysis

_EVIDENCE, _NEXT = 2, 2
_FEW = "from a few slow steps"
# With these findings, finding no gain does not show that there is none.
_BLIND = {
    "unexplained_time": "too much of the time is unexplained",
    "most_kernels_missing": "most kernels are missing",
    "other_device": "this kind of device is not known",
    "path_disagrees": "the critical path cannot be trusted",
    "missing_stages": "the pipeline's last stage is out of view",
    "no_steps": "without steps, start-up cannot be told from steady work",
    "several_gpus": "waits between one process's GPUs cannot be seen",
    "whole_graph_records": "the kernels inside the graphs were not recorded",
}


def first_change(analysis: "Analysis") -> Iterator[RenderableType]:
    """With its fix, and a line each for the next."""
    if not analysis.recommendations:
        yield heading("What to change")
        yield from _nothing(analysis)
        return
    first, *others = analysis.recommendations
    yield heading(f"First change: {change_title(first)}")
    yield paragraph(f"Predicted {_gain(first, ' in all' * (len(analysis.by_phase) > 1))}", "- ", style="bold")
    yield from (paragraph(line, "- ") for line in first.evidence[:_EVIDENCE])
    if first.caveats:
        yield paragraph(" ".join(first.caveats), "- ", style="dim")
    if first.fix:
        yield paragraph(first.fix, "> ", style="green")
    for each in others[: 1 if len(analysis.by_phase) > 1 else _NEXT]:
        yield paragraph(f"{change_title(each)}: {speedup(each.speedup, each.low, each.high)}", "Next: ")


def advice(analysis: "Analysis") -> Iterator[RenderableType]:
    yield heading("What to change (predicted, without the profiler)")
    if not analysis.recommendations:
        yield from _nothing(analysis)
    for place, each in enumerate(analysis.recommendations, 1):
        yield paragraph(f"{change_title(each)}: {_gain(each)}", f"{place}. ", style="bold")
        yield from (paragraph(line, "- ", 5) for line in each.evidence)
        if notes := (*each.assumptions, *each.caveats):
            yield paragraph(" ".join(notes), "- ", 5, "dim")
        if at := each.example:
            where = "" if at.correlation is None else f", correlation {at.correlation}"
            yield paragraph(f"See {at.name} on rank {at.rank}{where}.", "- ", 5, "dim")
        if each.fix:
            yield paragraph(each.fix, "> ", 5, "green")
    if plan := analysis.plan:
        places = {each.title: str(place) for place, each in enumerate(analysis.recommendations, 1)}
        parts = [places.get(title, f'"{title}"') for title in plan.changes]
        yield paragraph(f"Together ({' + '.join(parts)}): {_gain(plan)}", style="bold")
        yield from (paragraph(words, "- ", 5, "dim") for words in late_changes(analysis, plan))


def late_changes(analysis: "Analysis", plan: Combination) -> Iterator[str]:
    """Those of the plan that are not recommended alone."""
    titles = set(plan.changes) - {each.title for each in analysis.recommendations}
    for late in (each for each in proposals_of(analysis) if each.title in titles):
        how = f"{late.edit.assumption} {late.fix.text if late.fix else ''}"
        yield f'"{late.title}" pays only after the others. {how}'


def change_title(change: Recommendation) -> str:
    return change.title + " (needs new code)" * change.needs_code


def _gain(change: Recommendation | Combination, scope: str = "") -> str:
    longer = isinstance(change, Recommendation) and change.lengthens_step
    words = speedup(change.speedup, change.low, change.high) + (" in tokens a second" if longer else scope)
    step = step_change(change)
    return words + ("," if step == _FEW else ";") + f" {step}" if step else words


def step_change(change: Recommendation | Combination) -> str:
    if change.phase is None or change.baseline_step_ns is None or change.predicted_step_ns is None:
        return ""
    longer = isinstance(change, Recommendation) and change.lengthens_step
    if not longer and change.predicted_step_ns > change.baseline_step_ns * 0.995:
        return _FEW
    before, after = duration(change.baseline_step_ns), duration(change.predicted_step_ns)
    return f"{step_name(change.phase)} {before} -> {after}"


def why_nothing(analysis: "Analysis") -> tuple[str, tuple[str, str, float] | None]:
    """Why there is no advice, and what to try instead: in words, a role, and the factor on its time."""
    path, codes = analysis.critical_path, set(analysis.health["code"])
    if blind := [why for code, why in _BLIND.items() if code in codes]:
        return f"No advice: {blind[0]}. See the notes on this recording.", None
    if path and path.bound == "copy":
        words = "No advice: copies take the time. Move less data, or copy it beside compute."
        return words, ("what that would bring", "copy", 0.5)
    words = "Nothing worth changing: no change that gpuscope can replay gains more than 2% and the noise."
    for title, gain in list(analysis.within_noise.items())[:1]:
        words += f" The best is {gain:.2f}x ({title})." * (gain >= 1.005)
    role = next(iter(path.role_ns), None) if path else None
    return words, ("what faster kernels would bring", role, 0.8) if role else None


def _nothing(analysis: "Analysis") -> Iterator[RenderableType]:
    words, instead = why_nothing(analysis)
    yield paragraph(words)
    if instead:
        yield paragraph("To see {}: gpuscope whatif --scale {}={}".format(*instead))
