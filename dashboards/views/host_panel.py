"""The panel for a Python frame, host op, annotation or API call: its occurrences and their cost."""

from collections.abc import Iterator

import numpy as np

from gpuscope.analysis.arrays import FOREVER, NEVER, marked, median, sum_by
from gpuscope.analysis.host import time_in
from gpuscope.analysis.intervals import Intervals
from gpuscope.analysis.timeline import PHASES, ROLES
from gpuscope.dashboards.blocks import Content, Element, el
from gpuscope.dashboards.palette import colour
from gpuscope.dashboards.parts import card, facts, swatch
from gpuscope.dashboards.timeline.occurrences import Occurrences, host_steps
from gpuscope.dashboards.timeline.scenes import short_label
from gpuscope.dashboards.views.context import Context, Scope
from gpuscope.dashboards.views.picks import Occurrence, to_occurrence, to_op
from gpuscope.replay.blame import PathSummary
from gpuscope.trace import MISSING, Ints
from gpuscope.units import count, duration, percent

_KERNELS = 3
_EVER = Intervals(np.array([NEVER]), np.array([FOREVER]))


def nearest_button() -> Element:
    return el(
        "button.button", "Nearest", data_nearest="", title="The match nearest to the middle of the view"
    )


def host_link(context: Context, name: int) -> Content:
    text = context.inspector.timeline.strings[name]
    return context.link(short_label(text), find=text, evidence=None, line=None, op=None, host=None, near=None)


def host_card(context: Context, of: Occurrences, chosen: Occurrence | None, searched: bool) -> Element:
    inspector, whole = context.inspector, of.whole
    name, scope = inspector.timeline.strings[of.name], _scope(context, chosen)
    on_path = time_in(whole, inspector.host_pieces(scope.phase))
    ns = whole.end - whole.start
    costliest = int(np.lexsort((ns, whole.rank == inspector.main_rank, on_path))[-1])
    rank = chosen.rank if chosen else int(whole.rank[costliest])
    mine = np.flatnonzero(whole.rank == rank)
    moves, where = {"Costliest": costliest}, f"{count(len(mine), 'occurrence')} on rank {rank}"
    if chosen:
        place = int(np.searchsorted(mine, chosen.row))
        moves = {"Previous": mine[place - 1], "Next": mine[(place + 1) % len(mine)], **moves}
        where = f"Occurrence {place + 1:,} of {len(mine):,} on rank {rank}"
    buttons = [
        context.button(words, None, **to_occurrence(context, Occurrence(of, int(row))))
        for words, row in moves.items()
    ]
    return card(
        short_label(name),
        el(
            ".actions",
            nearest_button() if searched else None,
            buttons if len(whole) > 1 or not chosen else None,
        ),
        _usage(context, of, chosen, rank, scope),
        _on_path(context, of, scope),
        _launches(context, of, rank),
        el("details", el("summary", "Full name"), el("code.block", name))
        if short_label(name) != name
        else None,
        note=where,
        tools=context.button("Clear", find=None, host=None, near=None)
        if searched
        else context.button("Find all", find=name, evidence=None, line=None),
    )


def _scope(context: Context, chosen: Occurrence | None) -> Scope:
    """The phase of the step that the occurrence works for."""
    if chosen is None:
        return context.scope
    rows, stretches = host_steps(context.inspector.timeline, chosen.rank)
    steps = rows[stretches.holding(np.array(chosen.times[:1]))] if len(rows) else rows
    phases = [PHASES[phase] for phase in context.inspector.window.phase[steps]]
    return next((each for each in context.scopes if each.phase in phases), context.scope)


def _usage(context: Context, of: Occurrences, chosen: Occurrence | None, rank: int, scope: Scope) -> Content:
    window, ops = context.inspector.window, context.inspector.timeline.ops
    columns: dict[str, list[int]] = {}
    note = "As recorded."
    if chosen:
        (start, end), launched = chosen.times, of.launcher == chosen.row
        ran = int((ops.finish - ops.begin)[launched].sum())
        columns["This one"] = [1, end - start, of.self_ns(chosen.row), int(launched.sum()), ran]
    rows, stretches = host_steps(window.timeline, rank)
    wanted = marked(window.period, len(window.phase))[rows]
    wanted &= np.array([phase == scope.phase for phase in PHASES])[window.phase[rows]]
    usage = of.usage(rank, stretches)
    if (present := wanted & (usage.total_ns + usage.count > 0)).any():
        columns["A step"] = [median(values[present]) for values in vars(usage).values()]
        some = f", of {wanted.sum()}, that have it" * bool(present.sum() < wanted.sum())
        note += f" A step is the median of {count(present.sum(), scope.name.removeprefix('a '))}{some}."
    columns["Trace"] = [int(values[0]) for values in vars(of.usage(rank, _EVER)).values()]
    if len(of.own):
        note += " Self time leaves out the " + (
            "frames that it calls, other than torch's own." if of.is_frame else "ops inside it."
        )
    launches = columns["Trace"][3] > 0
    lines = (
        ("Count", "{:,}".format, True),
        ("Total time", duration, True),
        ("Self time", duration, len(of.own) > 0),
        ("Ops launched", "{:,}".format, launches),
        ("Their time", duration, launches),
    )
    table = el(
        "table.tight",
        el("thead", el("tr", el("th"), (el("th.figure", title) for title in columns))),
        el(
            "tbody",
            (
                el(
                    "tr",
                    el("td.note", title),
                    (el("td.figure", worded(each[line])) for each in columns.values()),
                )
                for line, (title, worded, shown) in enumerate(lines)
                if shown
            ),
        ),
    )
    return table, el("p.note", note)


def _on_path(context: Context, of: Occurrences, scope: Scope) -> Iterator[Element]:
    """Means over steps, from the summaries that the Overview and the terminal show."""
    part, name = scope.part, context.inspector.timeline.strings[of.name]

    def share(ns: int, path: PathSummary, steps: int) -> str:
        return f"{duration(ns / steps)}, {percent(ns / max(path.length_ns, 1))}" if ns else "none"

    def own(path: PathSummary, steps: int) -> str | None:
        ns = sum(int(table["ns"][table["name"] == name].sum()) for table in (path.host_ops, path.host_frames))
        return share(ns, path, steps) if len(of.own) else None

    total = of.covering(context.inspector.host_pieces(scope.phase))
    yield el("h4", f"On the critical path of {scope.name}")
    yield facts(
        [
            ("Total, as recorded", share(total, part.critical_path, scope.steps)),
            ("Self, as recorded", own(part.critical_path, scope.steps)),
            (
                "Self, without the profiler",
                own(part.unprofiled_path, max(part.typical_steps, 1) if scope.phase else 1),
            ),
        ]
    )
    last = " The last is the Overview's estimate, for a path that may run elsewhere." * bool(len(of.own))
    yield el(
        "p.note",
        f"Means, on whichever rank it runs. A wait for the device counts for the op waited for.{last}",
    )


def _launches(context: Context, of: Occurrences, rank: int) -> Iterator[Element]:
    inspector, timeline = context.inspector, context.inspector.timeline
    ops = timeline.ops
    rows = np.flatnonzero((of.launcher != MISSING) & (ops.rank == rank))
    if not len(rows):
        yield el("p.note", "It launches nothing.")
        return
    ns = sum_by(ops.name[rows], (ops.finish - ops.begin)[rows], len(timeline.strings))

    def line(alike: Ints) -> Content:
        op = inspector.worst(alike) or int(alike[0])
        link = context.link(timeline.kernel(op).short, None, **to_op(op))
        return el(".name", swatch(colour(ROLES[ops.role[op]])), link), el(
            ".figure", duration(ns[ops.name[op]])
        )

    names = np.unique(ops.name[rows])
    leading = names[np.argsort(-ns[names], kind="stable")[:_KERNELS]]
    yield el(
        "h4",
        "What it launches most, in the trace" if len(names) > _KERNELS else "What it launches, in the trace",
    )
    yield el(".ranking", (line(rows[ops.name[rows] == name]) for name in leading))
