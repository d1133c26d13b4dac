"""The card for what is picked out in the timeline: a search's matches, or a recommendation's evidence."""

from collections.abc import Iterator

import numpy as np

from gpuscope.advice.diagnosis import Proposal
from gpuscope.analysis.arrays import sum_by
from gpuscope.dashboards.blocks import Content, Element, el
from gpuscope.dashboards.parts import card
from gpuscope.dashboards.views import picks
from gpuscope.dashboards.views.context import Context
from gpuscope.dashboards.views.host_panel import host_link, nearest_button
from gpuscope.trace import Ints, Mask
from gpuscope.units import count, duration, percent

_HOST_NAMES = 5


def matches(context: Context, op: int | None) -> Element | None:
    if (highlight := picks.highlight_of(context)) is None:
        return None
    inspector, proposal = context.inspector, picks.proposal_of(context)
    rows = inspector.in_time_order(np.flatnonzero(highlight.ops))
    share = inspector.critical_ns[rows].sum() / max((inspector.path.end - inspector.path.start).sum(), 1)
    words = f"{count(len(rows), 'op')} picked out" + (
        f", running for {percent(share)} of the critical path as recorded." if share else "."
    )
    on_host = [] if proposal else list(_host_names(context, highlight.strings))
    if not len(rows):
        words = "No op matches." if on_host else "Nothing in the trace matches."
    return card(
        proposal.title if proposal else f"Matches for {context.query['find']}",
        _pieces(context, proposal) if proposal else None,
        el("p.note", words),
        el(".actions", _moves(context, rows, op)),
        on_host,
        tools=context.button("Clear", find=None, evidence=None, line=None, near=None, op=op),
    )


def _pieces(context: Context, proposal: Proposal) -> Iterator[Element]:
    """One that has ops of its own leads to them."""
    pieces, shown = picks.pieces_of(proposal), picks.line_of(context, proposal)
    several = sum(rows is not None for _, rows in pieces) > 1

    def item(words: str, line: int | None) -> Element:
        url = context.url(None, **picks.to_op(None), line=line)
        return el("li", el("a", words, href=url, aria_current=str(line == shown).lower()))

    items = [
        item(words, line) if several and rows is not None else el("li", words)
        for line, (words, rows) in enumerate(pieces)
    ]
    listed = len(proposal.evidence)
    yield el("ul.pieces", item("All of the evidence", None), items[:listed]) if several else el("ul", items)
    if rest := items[listed:]:
        opened = {"open": "open"} if shown is not None and shown >= listed else {}
        yield el(
            "details", el("summary", f"The other {len(rest)}"), el("ul.pieces", rest), style=None, **opened
        )


def _moves(context: Context, rows: Ints, op: int | None) -> Content:
    """Previous and Next stay on the selected op's rank, since its peers run the same op at the same time."""
    if (worst := context.inspector.worst(rows)) is None:
        return None
    ops, moves = context.inspector.timeline.ops, {"Costliest": worst}
    if op is not None:
        rows = rows[own] if (own := ops.rank[rows] == ops.rank[op]).any() else rows
        place = np.argmax(rows == op) if op in rows else np.searchsorted(ops.begin[rows], ops.begin[op])
        moves = {"Previous": rows[place - 1], "Next": rows[(place + (op in rows)) % len(rows)], **moves}
    return nearest_button(), [
        context.button(name, None, **picks.to_op(int(row))) for name, row in moves.items()
    ]


def _host_names(context: Context, strings: Mask) -> Iterator[Element]:
    timeline = context.inspector.timeline
    names = np.flatnonzero(strings & context.inspector.on_host)
    names = names[~np.isin(names, list(timeline.kernels))]
    if not len(names):
        return
    spans, calls = (sum_by(t.name, t.end - t.start, len(strings)) for t in (timeline.spans, timeline.calls))
    ns = np.where(spans > 0, spans, calls)
    leading = names[np.argsort(-ns[names], kind="stable")[:_HOST_NAMES]].tolist()
    yield el("h4", f"{count(len(names), 'name')} on the host, by time on all ranks")
    lines = ((el(".name", host_link(context, name)), el(".figure", duration(ns[name]))) for name in leading)
    yield el(".ranking", lines)
