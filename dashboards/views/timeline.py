"""All ranks on one clock, with the critical path drawn across them."""

import numpy as np

from gpuscope.analysis.timeline import ROLES
from gpuscope.dashboards.blocks import Control, Detail, Element, el
from gpuscope.dashboards.parts import labelled, legend, stack
from gpuscope.dashboards.timeline import scenes
from gpuscope.dashboards.timeline.lanes import Track
from gpuscope.dashboards.timeline.visible import Viewport, places, trail
from gpuscope.dashboards.timeline.whereabouts import whereabouts
from gpuscope.dashboards.views import gauges, picks
from gpuscope.dashboards.views.context import Context
from gpuscope.dashboards.views.picks import Occurrence, highlight_of, selected_op
from gpuscope.dashboards.views.selection import panel
from gpuscope.replay.edges import CAUSES
from gpuscope.trace import MISSING

_COLUMNS, _MOST_COLUMNS = 1_000, 4_000
_MOST_TRACK_CHANGES = 1_500
_ALL_UNFOLDED = 2
# A selected op takes about this share of the width, but has at least this much time around it.
_OP_SHARE, _LEAST_AROUND_NS = 0.12, 60_000


def page(context: Context) -> Element:
    inspector = context.inspector
    roles = [str(ROLES[role]) for role in np.unique(inspector.timeline.ops.role)]
    causes = [str(CAUSES[cause]) for cause in np.unique(inspector.path.cause)]
    key = el(
        ".legends",
        labelled("Ops", legend(roles)),
        labelled("Path", legend(causes), el(".legend", el("span", el("span.trail"), "where it runs"))),
    )
    drawn = scenes.canvas(scene(context), "Timeline of ranks, threads and streams")
    hint = (
        "Times and the path are as recorded, with the profiler's cost. "
        "Drag to pan. Ctrl + scroll, or W and S, to zoom. Double-click to fit a slice."
    )
    sampled = context.analysis.telemetry or context.analysis.recording.on_cpu
    nvml = "" if sampled else " For NVML tracks, use gpuscope record."
    if len(inspector.timeline.processes) > _ALL_UNFOLDED:
        hint += " A folded rank shows API calls, compute and communication."
    if not context.live:
        step = _step(context)
        what = "The whole trace" if step is None else f"Step {inspector.step_number(step)}, of median length"
        return stack(context.heading("Timeline", f"{what}. {hint}"), el("section.card", drawn, key))
    chart = el(
        "section.card",
        _toolbar(context),
        drawn,
        key,
        el("p.note", f"{hint} Click a rank to fold or unfold it.{nvml}"),
    )
    return el(".split", chart, el("aside", Detail(panel(context))))


def scene(context: Context) -> scenes.Scene:
    inspector = context.inspector
    lanes, timeline, op = inspector.lanes, inspector.timeline, selected_op(context)
    chosen = picks.selected_occurrence(context)
    rank = chosen.rank if chosen else None if op is None else int(timeline.ops.rank[op])
    viewport, unfolded = _viewport(context, op, chosen), _unfolded(context, rank)
    tracks = [inspector.path_track]
    for each in timeline.processes:
        tracks += lanes.of_rank(each, each in unfolded)
    most = scenes.LIVE_SLICES if context.live else scenes.FIXED_SLICES
    data = scenes.scene(tracks, viewport, lanes.origin, most, highlight_of(context))
    of_op, of_call = places(timeline, tracks)
    data |= {
        "trail": scenes.trail_data(
            trail(inspector.path, of_op, of_call, viewport, _MOST_TRACK_CHANGES), lanes.origin
        ),
        "unfolded": sorted(unfolded),
        "gauges": gauges.tracks(context, viewport, unfolded),
    }
    if context.live:
        data |= {"bounds": [0, max(lanes.end - lanes.origin, 1)], "live": True}
        if rank is None:
            step = _step(context)
            rank = inspector.window.lead if step is None else int(timeline.steps.rank[step])
        data["whereabouts"] = whereabouts(inspector, viewport, rank, op)
    if chosen and (track := _track_of(chosen, tracks)) is not None:
        start, end = (time - lanes.origin for time in chosen.times)
        data["selected"] = {"track": track, "start": start, "end": end}
    if op is not None and of_op[op] != MISSING:
        ops, call = timeline.ops, timeline.ops.launch[op]
        start, end = (int(times[op]) - lanes.origin for times in (ops.begin, ops.finish))
        data["selected"] = {"op": op, "track": int(of_op[op]), "start": start, "end": end}
        if call != MISSING and of_call[call] != MISSING and not timeline.on_cpu:
            data["launch"] = {
                "track": int(of_call[call]),
                "time": int(timeline.calls.start[call]) - lanes.origin,
            }
    return data


def _track_of(chosen: Occurrence, tracks: list[Track]) -> int | None:
    """Of its thread's tracks, the one that names it, or else the first."""
    mine = [
        place
        for place, track in enumerate(tracks)
        if track.kind == "host" and track.rank == chosen.rank and track.thread in (None, chosen.thread)
    ]
    return max(
        mine, key=lambda place: bool((tracks[place].slices.label == chosen.of.name).any()), default=None
    )


def _step(context: Context) -> int | None:
    if context.query.get("step") == "all":
        return None
    inspector, op = context.inspector, selected_op(context)
    step = context.row("step", len(inspector.timeline.steps))
    if step is None and op is not None and inspector.timeline.ops.step[op] != MISSING:
        return int(inspector.timeline.ops.step[op])
    if step is None and context.scope.phase:
        return inspector.typical_step(context.scope.phase)
    return step


def _viewport(context: Context, op: int | None, chosen: Occurrence | None) -> Viewport:
    inspector = context.inspector
    origin, length = inspector.lanes.origin, inspector.lanes.end - inspector.lanes.origin
    columns = (
        int(context.number("columns", 10, _MOST_COLUMNS) or _COLUMNS)
        if context.live
        else scenes.FIXED_COLUMNS
    )
    start, end = (context.number(name, -length - 10**9, 2 * length + 10**9) for name in ("from", "to"))
    if start is not None and end is not None and int(end) > int(start):
        return Viewport(origin + int(start), origin + int(end), columns)
    if chosen:
        first, last = chosen.times
        margin = min(max((last - first) // 4, _LEAST_AROUND_NS), length // 2 + 1)
    elif op is not None:
        ops, proposal = inspector.timeline.ops, picks.proposal_of(context)
        opening = proposal and not context.query.keys() & {"op", "near"}
        rows = inspector.around(op, picks.listed_places(context, proposal) if proposal and opening else [])
        first, last = int(ops.begin[rows].min()), int(ops.finish[rows].max())
        own, idle = int((ops.finish[op] - ops.begin[op]) / _OP_SHARE / 2), int(ops.starved_ns[op]) * 3 // 2
        margin = min(max(own, idle, _LEAST_AROUND_NS, (last - first) // 10), length // 2 + 1)
    else:
        first, last = inspector.extent(_step(context), context.row("layer", 2**31))
        margin = (last - first) // 100 + 1
    return Viewport(first - margin, last + margin, columns)


def _unfolded(context: Context, selected: int | None) -> set[int]:
    ranks = context.inspector.timeline.processes
    if (asked := picks.unfolded_in_url(context)) is not None:
        return asked
    if len(ranks) <= _ALL_UNFOLDED:
        return set(ranks)
    return {context.inspector.main_rank if selected is None else selected}


def _toolbar(context: Context) -> Element:
    """assets/scene.js fills the boxes, and keeps them up with the view."""
    boxes = {"Step": "step"} | (
        {"Layer": "layer"} if (context.inspector.timeline.steps.layers > 0).any() else {}
    )
    controls = (
        labelled(label, el("select", data_box=name, aria_label=label)) for label, name in boxes.items()
    )
    search = Control(
        "text",
        "find",
        context.query.get("find", ""),
        "page",
        hint="kernel, op or role",
        clears=("evidence", "line", "near", "host"),
    )
    zoom = (
        el("button", words, data_zoom=factor, title=title, aria_label=title)
        for words, factor, title in (
            ("+", "0.4", "Zoom in"),
            ("\N{MINUS SIGN}", "2.5", "Zoom out"),
            ("All", "0", "Show all"),
        )
    )
    return el(".toolbar", controls, labelled("Find", search), el(".segments.zoom", zoom))
