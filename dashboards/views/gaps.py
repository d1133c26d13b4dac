"""Time that the verdict leaves out or cannot show: slow steps, pauses, late ranks and bubbles."""

from gpuscope.dashboards.blocks import Content, Element, el
from gpuscope.dashboards.parts import card, facts, tile
from gpuscope.dashboards.tables import download, table
from gpuscope.dashboards.views.context import Context
from gpuscope.render.gaps import about_bubbles
from gpuscope.render.overheads import peers
from gpuscope.render.terminal import shorten
from gpuscope.units import count, duration, numbers, percent, step_name


def idle(context: Context) -> Element | None:
    if not ((found := context.analysis.idle) and found.pauses):
        return None
    return tile(
        "Idle, with no request",
        percent(found.ns / found.span_ns),
        f"{duration(found.ns)} of {duration(found.span_ns)}, in {count(found.pauses, 'pause')}, "
        "left out of the steps",
    )


def outliers(context: Context) -> Element | None:
    if not len(found := context.analysis.outliers):
        return None
    phases = dict(zip(found["step"], found["phase"], strict=True))

    def opens(step: int) -> Content:
        name = f"{step_name(phases[step])} {context.inspector.step_number(step)}"
        return el("span.name", context.link(name, "timeline", step=step))

    titles = {"step": "Step", "duration_ns": "Took", "usual_ns": "Usual", "cause": "Cause", "name": "In"}
    return card(
        "Outliers",
        table(found, titles, 5, step=opens, name=lambda name: shorten(name, 60)),
        note="Steps far slower than their like, as recorded. They set no verdict.",
        tools=download(found.assign(number=found["step"].map(context.inspector.step_number)), "outliers"),
    )


def late_ranks(context: Context) -> Element | None:
    if not (said := list(peers(context.analysis))) or (found := context.analysis.collectives) is None:
        return None
    late = found.late_ranks
    listed = context.live and len(late)  # a report has this table with the collectives
    titles = {"rank": "Rank", "times_last": "Came last", "caused_ns": "Peers waited", "reason": "Why"}
    ranked = table(
        late,
        titles,
        4,
        rank=lambda rank: context.link(f"rank {rank}", "timeline", unfold=rank),
        times_last=lambda times: count(times, "time"),
    )
    return card(
        "Across ranks",
        (el("p.finding", words[0].upper() + words[1:] + ".") for name, words in said if name == "late rank"),
        ranked if listed else None,
        facts(each for each in said if each[0] != "late rank"),
        note="As recorded, over all steps.",
        tools=download(late, "late-ranks") if listed else None,
    )


def pipeline(context: Context) -> Element | None:
    if not (found := context.analysis.pipeline):
        return None
    titles = {"ranks": "Stage", "step_ns": "Step", "busy_ns": "Busy", "bubble_share": "Bubble"}
    return card(
        f"Pipeline stages in a {step_name(found.phase)}",
        table(found.stages, titles, ranks=lambda ranks: numbers(ranks, "rank"), bubble_share=percent),
        el("p", about_bubbles(found)),
        note="As recorded.",
        tools=download(found.stages, "stages"),
    )
