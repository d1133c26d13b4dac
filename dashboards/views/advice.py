"""What to change, and whether to fuse or to disaggregate."""

import pandas as pd

from gpuscope.advice.advisor import Combination, Recommendation
from gpuscope.dashboards.blocks import Content, Element, el
from gpuscope.dashboards.parts import card
from gpuscope.dashboards.tables import download
from gpuscope.dashboards.views import choices
from gpuscope.dashboards.views.context import Context
from gpuscope.render.advice import change_title, late_changes, step_change, why_nothing
from gpuscope.render.serving import answer, grounds
from gpuscope.results.analysis import proposals_of


def changes(context: Context) -> Element:
    analysis = context.analysis
    places = {proposal.title: place for place, proposal in enumerate(proposals_of(analysis))}
    key = choices.keys(context)
    items = [
        _recommendation(context, each, places.get(each.title), number == 0)
        for number, each in enumerate(analysis.recommendations)
    ]
    shown = analysis.advice.to_dict("records")
    if plan := analysis.plan:
        together, titles = ",".join(key[places[title]] for title in plan.changes), " + ".join(plan.changes)
        notes = (el("p.note", words) for words in (titles, *late_changes(analysis, plan)))
        items.append(_change("Together", plan, el(".actions", _try(context, plan, together)), notes))
        shown.append({**vars(plan), "kind": "together", "title": titles})  # type: ignore[dict-item]
    if not items:
        words, instead = why_nothing(analysis)
        button = context.button(f"See {instead[0]}", "whatif") if instead else None
        items.append(el(".stack", el("p", words), el(".actions", button)))
    over = ", over all phases" * (len(context.scopes) > 1)
    frame = pd.DataFrame(shown, columns=analysis.advice.columns, dtype=object)
    return card(
        "What to change",
        items,
        note=f"Predicted by replaying the trace without the profiler{over}.",
        tools=download(frame, "recommendations") if shown else None,
    )


def fuse_or_split(context: Context) -> Element | None:
    if not (found := context.analysis.serving):
        return None
    because = " ".join(grounds(found))
    return card(
        "Fuse or disaggregate?",
        el("p", answer(context.analysis, found)),
        el("p.note", because) if because else None,
        tools=context.button("Compare layouts", "layouts"),
    )


def _try(context: Context, change: Recommendation | Combination, on: str) -> Element | None:
    return context.button("Try it", "whatif", on=on, phase=change.phase)


def _try_batch(context: Context, change: Recommendation) -> Element | None:
    if not (context.live and choices.can_rescale(context)):
        return None
    return context.button(
        "Try it", "whatif", on="", to_batch=choices.advised_batch(context), phase=change.phase
    )


def _recommendation(context: Context, each: Recommendation, place: int | None, in_full: bool) -> Element:
    if place is None:
        actions = [
            _try_batch(context, each) if each.lengthens_step else context.button("Compare layouts", "layouts")
        ]
    else:
        shown = context.button("Show the evidence", "timeline", evidence=place) if each.example else None
        actions = [_try(context, each, choices.keys(context)[place]), shown]
    notes = " ".join((*each.assumptions, *each.caveats))
    details = (
        el("ul", (el("li", line) for line in each.evidence), el("li.note", notes) if notes else None),
        el("p.fix", each.fix) if each.fix else None,
    )
    body = details if in_full else el("details", el("summary", "Evidence and fix"), details)
    return _change(change_title(each), each, el(".actions", actions), body)


def _change(title: str, change: Recommendation | Combination, *content: Content) -> Element:
    longer = isinstance(change, Recommendation) and change.lengthens_step
    step = step_change(change).replace("->", "\N{RIGHTWARDS ARROW}")
    about = "; ".join(filter(None, ["in tokens a second" * longer, step]))
    gain = el(
        ".gain",
        el("strong", f"{change.speedup:.2f}x"),
        el("span", f"{change.low:.2f}\N{EN DASH}{change.high:.2f}"),
    )
    return el(".change", gain, el("div", el("h4", title, el("span.note", about)), content))
