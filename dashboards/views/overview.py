"""The answer: the verdict, where a step's time goes, and what to change."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import pandas as pd

from gpuscope.dashboards import palette
from gpuscope.dashboards.blocks import Chart, Content, Element, el
from gpuscope.dashboards.figures import axis, chart, counting_axis, hover, time_unit
from gpuscope.dashboards.parts import absent, card, columns, facts, stack, tags
from gpuscope.dashboards.tables import download
from gpuscope.dashboards.views import advice, causes, engine, gaps, gauges, headline, headroom
from gpuscope.dashboards.views.context import Context
from gpuscope.render.analysis import no_verdict, pace, step_time, subject
from gpuscope.render.deployment import deployment_facts
from gpuscope.render.server import by_the_engine
from gpuscope.units import count, duration, numbers, step_name

_FEW_CHANGES = 4


def page(context: Context) -> Element:
    return stack(summary(context), _step_times_card(context), gauges.summary(context), _environment(context))


def summary(context: Context) -> Iterator[Content]:
    """It needs no script. A file holds every phase, and what they share once."""
    analysis = context.analysis
    doubts = health(
        analysis.health[analysis.health["code"] != "outlier_steps"],
        len(analysis.recording.ranks),
        context.reword,
    )
    left: list[Content] = [*causes.cards(context)]
    right: list[Content] = [gaps.pipeline(context), advice.changes(context)]
    shorter = right if len(analysis.recommendations) <= _FEW_CHANGES or causes.lists_host(context) else left
    shorter += [advice.fuse_or_split(context), doubts]
    answer = _verdict(context), headline.figures(context, first=True), columns(stack(left), stack(right))
    shared = gaps.late_ranks(context), gaps.outliers(context), engine.metrics(context)
    if context.live or len(context.scopes) == 1:
        yield from (answer, headroom.roles(context), columns(engine.stages(context), shared))
        return
    for scope in context.scopes:
        own = replace(context, query={**context.query, "phase": str(scope.phase)})
        top = answer if scope.phase == context.scope.phase else _later_phase(own)
        yield el(".stack.phase", top, headroom.roles(own), engine.stages(own), id=f"overview-{scope.phase}")
    yield from (el("h2", "Over the whole run"), columns(shared))


def no_work(context: Context) -> Element:
    """For a run with no device work: an idle server's, or an engine's metrics alone."""
    analysis, recording = context.analysis, context.analysis.recording
    about = el("p.note", tags(recording.synthetic, recording.on_cpu), _deployed(context))
    return stack(
        el(".heading", el("div", el("h1", no_verdict(analysis)), about)),
        engine.figures(context),
        columns(engine.metrics(context), health(analysis.health, len(recording.ranks), context.reword)),
        _environment(context),
    )


def _later_phase(context: Context) -> Content:
    analysis, scope = context.analysis, context.scope
    heading = context.heading(pace(analysis, scope.phase, scope.name), step_time(analysis, scope.phase))
    return heading, headline.figures(context), columns(causes.cards(context))


def _verdict(context: Context) -> Element:
    """A file opens with every phase's."""
    analysis, recording = context.analysis, context.analysis.recording
    lines = (
        (el("h1", pace(analysis, scope.phase, scope.name)), el("p", step_time(analysis, scope.phase)))
        for scope in ([context.scope] if context.live else context.scopes)
    )
    clock = el("p", words) if (words := by_the_engine(analysis)) else None
    about = el("p.note", tags(recording.synthetic, recording.on_cpu), subject(analysis), _deployed(context))
    return el(".heading", el("div", lines, clock, about), context.phase_switch())


def _deployed(context: Context) -> Content:
    found = context.analysis.deployment
    words = deployment_facts(found | {"gpu": None} if context.analysis.total else found)
    return (
        (". " * bool(context.analysis.total), context.link(", ".join(words), "deployment")) if words else None
    )


def health(findings: pd.DataFrame, ranks: int, reword: Callable[[str], str] = str) -> Element | None:
    """One entry for each kind of finding, with the others of its kind folded away."""

    def worded(finding: "pd.Series[str]") -> str:
        some = finding["ranks"] and len(finding["ranks"]) < ranks
        return f"On {numbers(map(int, finding['ranks']), 'rank')}: " * bool(some) + reword(finding["message"])

    items = []
    for _, alike in findings.groupby("code", sort=False):
        first, *rest = (worded(row) for _, row in alike.iterrows())
        more = el("details", el("summary", f"{len(rest)} more like it"), (el("p", each) for each in rest))
        remedy = alike["remedy"].iloc[0]
        items.append(
            el(".finding", el("p", first), el("p.note", remedy and reword(remedy)), more if rest else None)
        )
    return card("About this recording", items) if items else None


def _step_times_card(context: Context) -> Element:
    steps = context.analysis.steps
    if steps.groupby("rank").size().max() > 1:
        note = (
            f"As recorded, on rank {context.inspector.window.lead}."
            + " Click a step to open it." * context.live
        )
        steps = steps[steps["rank"] == context.inspector.window.lead]
        steps = steps.assign(number=range(len(steps)))
        shown = _step_times(context, steps)
        return card("Step times over the run", shown, note=note, tools=download(steps, "steps"))
    what = "There is one step" if len(steps) else "No steps were found"
    how = "Record five steps or more, to see how their times vary and which gains are more than noise."
    return card("Step times over the run", absent(what, how))


def _step_times(context: Context, steps: pd.DataFrame) -> Chart:
    unit, size = time_unit(steps["duration_ns"].max())
    traces = [
        {
            "type": "bar",
            "name": step_name(str(phase)),
            "x": mine["number"].tolist(),
            "y": (mine["duration_ns"] / size).tolist(),
            "marker": {
                "color": palette.colour(f"{phase}_step"),
                "opacity": (1 - 0.6 * mine["warm_up"]).tolist(),
            },
            "customdata": [context.url("timeline", step=row) for row in mine.index],
            "hovertext": [
                hover(
                    f"{step_name(str(phase))} {step['number']}: {duration(step['duration_ns'])}",
                    *([count(step["tokens"], "token")] if pd.notna(step["tokens"]) else []),
                    *(["warm-up, left out"] if step["warm_up"] else []),
                    *([f"then idle for {duration(step['idle_ns'])}"] if step["idle_ns"] else []),
                )
                for step in mine.to_dict("records")
            ],
        }
        for phase, mine in steps.groupby("phase")
    ]
    gap = 0.25 if len(steps) < 150 else 0
    return chart(traces, counting_axis("Step", len(steps)), axis(f"Duration ({unit})"), 230, bargap=gap)


def _environment(context: Context) -> Element | None:
    if not context.analysis.recording.environment:
        return None
    found = facts(
        (key.replace("_", " "), value) for key, value in context.analysis.recording.environment.items()
    )
    return el(
        "section.card.wide",
        el("details", el("summary", "Environment: versions, settings and hardware"), found),
    )
