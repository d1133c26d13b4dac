"""What the URL selects in the timeline: an op or a stretch of host time, and what to pick out."""

import re
from dataclasses import dataclass

import numpy as np

from gpuscope.advice.diagnosis import Proposal
from gpuscope.dashboards.timeline.occurrences import Occurrences
from gpuscope.dashboards.timeline.visible import Highlight
from gpuscope.dashboards.views.context import Context
from gpuscope.results.analysis import proposals_of
from gpuscope.trace import Ints

# A name's index, a time, a rank and any thread, as assets/scene.js joins them.
_HOST = re.compile(r"(\d{1,9})_(-?\d{1,18})_(\d{1,9})(?:_(-?\d{1,19}))?", re.ASCII)
_AFRESH = dict.fromkeys(("op", "host", "near", "from", "to", "step", "layer", "unfold"))


@dataclass(frozen=True)
class Occurrence:
    of: Occurrences
    row: int

    @property
    def rank(self) -> int:
        return int(self.of.whole.rank[self.row])

    @property
    def thread(self) -> int:
        return int(self.of.whole.thread[self.row])

    @property
    def times(self) -> tuple[int, int]:
        return int(self.of.whole.start[self.row]), int(self.of.whole.end[self.row])


def selected_op(context: Context) -> int | None:
    """Evidence opens at the costliest op of its first piece."""
    inspector = context.inspector
    if (op := context.row("op", len(inspector.timeline.ops))) is not None or selected_occurrence(context):
        return op
    if (near := _near(context)) is not None and (highlight := highlight_of(context)):
        ops, rows = inspector.timeline.ops, np.flatnonzero(highlight.ops)
        return _nearest(context, rows, ops.rank[rows], ops.begin[rows], ops.finish[rows], near)
    proposal = proposal_of(context)
    if proposal is None or "op" in context.query:
        return None
    return inspector.worst(listed_places(context, proposal)[0])


def selected_occurrence(context: Context) -> Occurrence | None:
    inspector = context.inspector
    if context.row("op", len(inspector.timeline.ops)) is not None:
        return None
    if parts := _HOST.fullmatch(context.query.get("host", "")):
        name, time, rank = map(int, parts.groups()[:3])
        of = inspector.occurrences(name)
        row = of.at_time(inspector.lanes.origin + time, rank, int(parts[4]) if parts[4] else None)
    elif (near := _near(context)) is not None and (found := searched_host(context)):
        of, whole = found, found.whole
        row = _nearest(context, np.arange(len(whole)), whole.rank, whole.start, whole.end, near)
    else:
        return None
    return None if row is None else Occurrence(of, row)


def searched(context: Context) -> str:
    return "" if proposal_of(context) else context.query.get("find", "").strip()


def searched_host(context: Context) -> Occurrences | None:
    """Where the search finds one name on the host, and no op by its own name."""
    if not (text := searched(context)):
        return None
    inspector = context.inspector
    strings = inspector.search(text).strings
    names = np.flatnonzero(strings & inspector.on_host)
    alone = len(names) == 1 and not strings[list(inspector.timeline.kernels)].any()
    return inspector.occurrences(int(names[0])) if alone else None


def highlight_of(context: Context) -> Highlight | None:
    if proposal := proposal_of(context):
        return context.inspector.picked(evidence(context, proposal))
    return context.inspector.search(text) if (text := searched(context)) else None


def proposal_of(context: Context) -> Proposal | None:
    place = context.row("evidence", len(proposals_of(context.analysis)))
    return None if place is None else proposals_of(context.analysis)[place]


def pieces_of(proposal: Proposal) -> list[tuple[str, Ints | None]]:
    """Each line of evidence, with any ops of its own, and then the places that no line lists."""
    own = dict(enumerate(proposal.places))
    return [*((words, own.get(line)) for line, words in enumerate(proposal.evidence)), *proposal.more.items()]


def line_of(context: Context, proposal: Proposal) -> int | None:
    pieces = pieces_of(proposal)
    line = context.row("line", len(pieces))
    return None if line is None or pieces[line][1] is None else line


def listed_places(context: Context, proposal: Proposal) -> list[Ints]:
    """The ops behind the chosen piece of evidence, or else behind each line, the weightiest first."""
    line = line_of(context, proposal)
    own = None if line is None else pieces_of(proposal)[line][1]
    return [own] if own is not None else list(proposal.places) or [proposal.ops]


def evidence(context: Context, proposal: Proposal) -> Ints:
    return proposal.all_ops if line_of(context, proposal) is None else listed_places(context, proposal)[0]


def to_op(op: int | None) -> dict[str, object]:
    """The changes to the URL that lead there."""
    return {**_AFRESH, "op": op}


def to_occurrence(context: Context, each: Occurrence) -> dict[str, object]:
    time = each.times[0] - context.inspector.lanes.origin
    return {**_AFRESH, "host": f"{each.of.name}_{time}_{each.rank}_{each.thread}"}


def unfolded_in_url(context: Context) -> set[int] | None:
    if "unfold" not in context.query:
        return None
    return {
        rank
        for rank in context.inspector.timeline.processes
        if str(rank) in context.query["unfold"].split(",")
    }


def _near(context: Context) -> int | None:
    near = context.number("near", -1e18, 1e18)
    return None if near is None else context.inspector.lanes.origin + int(near)


def _nearest(context: Context, rows: Ints, rank: Ints, start: Ints, end: Ints, time: int) -> int | None:
    """On an unfolded rank, if any has one."""
    folded = ~np.isin(rank, list(unfolded_in_url(context) or ()))
    distance = np.maximum(np.maximum(start - time, time - end), 0)
    return int(rows[np.lexsort((distance, folded))[0]]) if len(rows) else None
