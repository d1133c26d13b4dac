"""The panel beside the timeline: whatever is selected, and for an op why it started when it did."""

from collections.abc import Iterator

import numpy as np

from gpuscope.analysis.arrays import sum_by
from gpuscope.analysis.host import time_in
from gpuscope.analysis.timeline import PHASES, ROLES
from gpuscope.dashboards.blocks import Content, Element, el
from gpuscope.dashboards.palette import colour
from gpuscope.dashboards.parts import card, facts, stack, swatch
from gpuscope.dashboards.views import picks
from gpuscope.dashboards.views.context import Context
from gpuscope.dashboards.views.host_panel import host_card, host_link
from gpuscope.dashboards.views.matches import matches
from gpuscope.replay.blame import PathSummary, host_pieces
from gpuscope.replay.edges import Cause, Link
from gpuscope.trace import MISSING
from gpuscope.units import count, duration, percent, step_name

# The words before and after the name of the op that was waited for.
_REASONS = {
    Link.STREAM: ("It was queued behind ", " on its stream, and began {delay} after that ended."),
    Link.EVENT: ("It waited for ", " on another stream, as a sync record shows, and began {delay} after it."),
    Link.INFERRED: (
        "It began {delay} after ",
        " ended on another stream. That it waited for it is inferred.",
    ),
    Link.ROOM: ("It waited for the SMs that ", " held, and began {delay} after that ended."),
    Link.DRAIN: ("It was ready, but waited {delay} for ", " to give up SMs."),
    Link.LAUNCH: ("It waited for the host, and began {delay} after its launch call did.", ""),
}
_LISTED = 8
_NAMED_SHARE, _MISLEADING = 0.25, 0.25


def panel(context: Context) -> Element:
    op, chosen, found = (
        picks.selected_op(context),
        picks.selected_occurrence(context),
        picks.searched_host(context),
    )
    own = None if op is None else _op(context, op)
    if chosen:
        own = host_card(context, chosen.of, chosen, bool(found and found.name == chosen.of.name))
    picked = el(".picked", own) if own else None
    if found is None:
        return stack(matches(context, op), picked or (_profiler_note(context), _suggestions(context)))
    return stack(
        picked, None if chosen and chosen.of.name == found.name else host_card(context, found, None, True)
    )


def _op_link(context: Context, op: int) -> Content:
    return context.link(context.inspector.timeline.kernel(op).short, None, **picks.to_op(op))


def _profiler_note(context: Context) -> Element | None:
    """Where the path that is drawn would mislead, beside the Overview's."""

    def on_host(path: PathSummary) -> float:
        return (path.cause_ns[Cause.HOST] + path.cause_ns[Cause.LAUNCH]) / max(path.length_ns, 1)

    shares = (
        (s.name, on_host(s.part.critical_path), on_host(s.part.unprofiled_path)) for s in context.scopes
    )
    lines = [
        f"In {name}, host and launch time are {percent(drawn)} of the path drawn here, and an estimated "
        f"{percent(without)} without the profiler."
        for name, drawn, without in shares
        if drawn - without > _MISLEADING
    ]
    return el("section.card", (el("p.finding", line) for line in lines)) if lines else None


def _suggestions(context: Context) -> Element:
    inspector = context.inspector
    ops, inside = inspector.timeline.ops, inspector.window.ops

    def leading(title: str, ns: np.typing.NDArray[np.int64]) -> Iterator[Element]:
        rows = np.argsort(-ns, kind="stable")[:2_000]
        rows = rows[np.sort(np.unique(ops.name[rows], return_index=True)[1])][:_LISTED]
        if lines := [
            (
                el(".name", swatch(colour(ROLES[ops.role[op]])), _op_link(context, op)),
                el(".figure", duration(ns[op])),
            )
            for op in rows[ns[rows] > 0].tolist()
        ]:
            yield el("h4", title)
            yield el(".ranking", lines)

    return card(
        "Click an op",
        leading("Longest on the critical path", inspector.critical_ns.astype(np.int64)),
        leading("After the longest waits for the host", (ops.starved_ns * inside).astype(np.int64)),
        note="See its launch, source line and slack, and why it started when it did. "
        "A slice on a host thread gives its occurrences and cost. Or begin with these, from the whole trace.",
    )


def _op(context: Context, op: int) -> Element:
    inspector = context.inspector
    timeline, ops = inspector.timeline, inspector.timeline.ops
    kernel, role, step = timeline.kernel(op), str(ROLES[ops.role[op]]), int(ops.step[op])
    where = [f"rank {ops.rank[op]}", f"{'lane' if timeline.on_cpu else 'stream'} {ops.stream[op]}"]
    if step != MISSING:
        where.append(f"{step_name(PHASES[timeline.steps.phase[step]])} {inspector.step_number(step)}")
    where += [f"layer {ops.layer[op]}"] * int(ops.layer[op] != MISSING)
    critical, slack = int(inspector.critical_ns[op]), int(inspector.slack_ns[op])
    grid = f"{count(ops.blocks[op], 'block')} of {count(ops.threads[op], 'thread')}"
    lead_up = _lead_up(context, op)
    timing = facts(
        [
            ("Role", (swatch(colour(role)), role)),
            ("Duration", duration(ops.duration[op])),
            ("Start", f"{(ops.start[op] - inspector.lanes.origin) / 1e6:,.3f} ms"),
            (
                "Critical path",
                f"on it for {duration(critical)}" if critical else "not on it" + " itself" * bool(lead_up),
            ),
            ("Slack", f"could end {duration(slack)} later at no cost" if slack > 0 else "none"),
            ("Grid", grid if min(ops.blocks[op], ops.threads[op]) > 0 else None),
            ("Bytes", f"{ops.bytes[op]:,}" if ops.bytes[op] != MISSING else None),
        ]
    )
    return card(
        kernel.short,
        timing,
        lead_up,
        el("h4", "Why it started then"),
        _why(context, op),
        el("h4", "Launch"),
        _launch(context, op),
        el("details", el("summary", "Full name"), el("code.block", timeline.strings[ops.name[op]])),
        note=", ".join(where),
    )


def _lead_up(context: Context, op: int) -> Element | None:
    """Where the path spends longer in getting to the op than in running it."""
    inspector, timeline = context.inspector, context.inspector.timeline
    path, critical = inspector.lead_up(op), inspector.critical_ns[op]
    ns = path.by_cause(path.end - path.start)
    if sum(ns.values()) <= critical:
        return None
    causes = ((Cause.HOST, "of host work"), (Cause.LAUNCH, "of launching"))
    spent = " and ".join(f"{duration(ns[cause])} {words}" for cause, words in causes if ns[cause])
    opening = "More of the path is" if critical else "What lies on the path is"
    inside: Content = None
    for lane in (timeline.operators, timeline.frames):
        by_name = sum_by(lane.name, time_in(lane, host_pieces(timeline, path)), len(timeline.strings))
        if by_name.max() >= _NAMED_SHARE * sum(ns.values()):
            inside = (
                f" {duration(by_name.max())} of that is in ",
                host_link(context, int(by_name.argmax())),
                ".",
            )
    rather = "than the op itself" if critical else "and not the op itself"
    return el("p.finding", f"{opening} the host's time before it, {rather}: {spent}, as recorded.", inside)


def _why(context: Context, op: int) -> Iterator[Element]:
    inspector = context.inspector
    reason, ops = inspector.reason(op), inspector.timeline.ops
    if reason.link not in _REASONS or reason.link is None:
        yield el("p", "Nothing in the trace comes before it: what it waited for was not recorded.")
    else:
        before, after = (part.format(delay=duration(reason.delay_ns or 0)) for part in _REASONS[reason.link])
        doubt = " Nothing in the trace explains so long a delay." * (reason.cause == "unexplained")
        yield el("p", before, None if reason.op is None else _op_link(context, reason.op), after, doubt)
    if (early := ops.begin[op] - ops.start[op]) > 0:
        yield el("p", f"By dependent launch it was on the GPU {duration(early)} before that.")
    if ops.starved_ns[op] > 0:
        yield el("p", f"The device had been idle for {duration(ops.starved_ns[op])} when it was launched.")
    if (last := inspector.last_peer(op)) is not None:
        waited = f"It then waited {duration(inspector.peer_wait_ns[op])} for "
        peer = context.link(f"rank {ops.rank[last]}", None, **picks.to_op(last))
        yield el(
            "p",
            "It was the last to reach this collective."
            if last == op
            else (waited, peer, ", the last to arrive."),
        )


def _launch(context: Context, op: int) -> Element:
    timeline = context.inspector.timeline
    ops, calls, call = timeline.ops, timeline.calls, int(timeline.ops.launch[op])
    if call == MISSING:
        return el("p.note", "The trace has no launch record for it.")
    origins = timeline.origins
    frame, shapes = timeline.text(origins.frame[op]), timeline.text(origins.shapes[op])
    shared = f", for {count(timeline.fan_out[call], 'op')}" * int(timeline.fan_out[call] > 1)
    on_gpu = not timeline.on_cpu
    return facts(
        [
            (
                "Call",
                f"{timeline.text(calls.name[call])}, {duration(calls.duration[call])}{shared}"
                if on_gpu
                else None,
            ),
            (
                "Made",
                f"{duration(max(ops.start[op] - calls.start[call], 0))} before it started"
                if on_gpu
                else None,
            ),
            ("Queue", f"{count(ops.depth[op], 'op')} ahead" if on_gpu and ops.depth[op] != MISSING else None),
            ("Thread", str(calls.thread[call])),
            ("Torch op", timeline.text(origins.operator[op])),
            ("Shapes", el("code", shapes) if shapes else None),
            (
                "Source",
                el("code", frame)
                if frame
                else el("span.note", "Only torch.profiler's Python stacks give it."),
            ),
        ]
    )
