"""A serving plan as text."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType

from gpuscope.render.deployment import deployed
from gpuscope.render.health import label
from gpuscope.render.planning_words import PlanWords, Section, figure, milliseconds
from gpuscope.render.terminal import heading, paragraph, table, text

if TYPE_CHECKING:
    from gpuscope.results.planning_result import ServingPlan

_FRONTIER_ROWS = 4


def report(plan: "ServingPlan") -> Iterator[RenderableType]:
    words = PlanWords(plan)
    yield text(label(plan.synthetic, plan.on_cpu) + words.summary, "bold")
    if words.unsized:
        yield text(words.unsized, "yellow")
    yield from map(text, words.today())
    yield text(words.question, "dim")
    yield from deployed(plan.deployment)
    yield from (text(line, "dim") for line in words.cache())
    yield from map(text, words.answers())
    if words.to_settle:
        yield heading("To settle it")
        yield paragraph(words.to_settle)
    if points := words.under_load():
        yield from _section(points, "lrrrr")
    if ranking := words.ranking():
        yield from _section(ranking, "wrrrl")
    if len(plan.frontier):
        yield heading(f"Frontier: output tokens/s for each {words.device}, at p90 TPOT")
        yield table("l" + "r" * _FRONTIER_ROWS, _frontier(words))
    if plan.flags:
        yield heading(words.to_run)
        for engine, commands in words.commands().items():
            yield from (
                paragraph(each, f"{'' if place else engine:14}") for place, each in enumerate(commands)
            )
    fit = words.fit()
    yield from _section(fit, "l" + "r" * (len(fit.header) - 1))
    if notes := [note for note in words.assumptions if note != words.unsized]:
        yield heading("Assumptions")
        yield from (paragraph(note, "- ") for note in notes)


def _section(section: Section, align: str) -> Iterator[RenderableType]:
    yield heading(section.title)
    yield table(align, section.rows, section.header)
    yield from (paragraph(note, style="dim") for note in section.footnotes)
    yield from map(paragraph, section.notes)


def _frontier(words: PlanWords) -> Iterator[list[str]]:
    for kind, own in words.curves():
        picked = own.iloc[[round(i * (len(own) - 1) / (_FRONTIER_ROWS - 1)) for i in range(_FRONTIER_ROWS)]]
        cells = zip(picked.tokens_per_gpu_s, picked.tpot_p90_ms, strict=True)
        name = kind + " ?" * (kind in words.left_out)
        yield [name, *(f"{figure(tokens)} {milliseconds(tpot):>7}" for tokens, tpot in cells)]
