"""The critical path of a step: by cause, and by the roles, ops and frames on it."""

import re
from collections.abc import Iterator

import pandas as pd

from gpuscope.dashboards import palette
from gpuscope.dashboards.blocks import Content, Element, el
from gpuscope.dashboards.parts import bars, card, ribbons
from gpuscope.dashboards.tables import download
from gpuscope.dashboards.views.context import Context
from gpuscope.render.terminal import shorten

_NOTABLE_HOST, _NOTABLE_OPS = 0.05, 0.01
_ROLES = "Ops by role"
_ON_CPU = {"compute": "torch's ops running", "host": "Python between ops"}


def cards(context: Context) -> Iterator[Element]:
    scope = context.scope
    path, steps = scope.part.unprofiled_path, max(scope.part.typical_steps, 1) if scope.phase else 1
    causes = {cause: ns / steps for cause, ns in sorted(path.cause_ns.items(), key=lambda item: -item[1])}
    recorded = {cause: scope.part.critical_path.cause_ns[cause] / scope.steps for cause in causes}
    meanings = palette.MEANINGS | (_ON_CPU if context.analysis.recording.on_cpu else {})
    step = context.inspector.typical_step(scope.phase) if scope.phase else None
    shown = {"cause": list(causes), "mean_ns": list(causes.values()), "recorded_ns": list(recorded.values())}
    yield card(
        f"Critical path of {scope.name}",
        ribbons({"As recorded": recorded, "Without the profiler": causes}),
        el("h4", "Without the profiler"),
        bars(causes, path.length_ns / steps, label=lambda cause: (cause, el("span.note", meanings[cause]))),
        note="Means, where the tiles have medians." if scope.steps > 1 else "Each nanosecond has one cause.",
        tools=(
            context.button("See it in the timeline", "timeline", step=step),
            download(pd.DataFrame(shown), "causes"),
        ),
    )
    yield from _on_path(context, steps)


def lists_host(context: Context) -> bool:
    path = context.scope.part.unprofiled_path
    named = len(path.host_frames) or len(path.host_ops)
    return bool(named) and path.cause_ns["host"] + path.cause_ns["launch"] > _NOTABLE_HOST * path.length_ns


def _on_path(context: Context, steps: int) -> Iterator[Element]:
    path = context.scope.part.unprofiled_path
    on_host, in_ops, total = path.cause_ns["host"], sum(path.role_ns.values()), path.length_ns / steps
    lists = {_ROLES: dict(path.role_ns)} if in_ops > _NOTABLE_OPS * path.length_ns else {}
    if lists_host(context):
        frames = {"Python frames": path.host_frames, "Host ops": path.host_ops}
        host = {title: dict(zip(f["name"], f["ns"], strict=True)) for title, f in frames.items() if len(f)}
        lists = host | lists if on_host > in_ops else lists | host

    def found(name: str) -> Content:
        return context.link(shorten(re.sub(r"^\S*/", "", name), 60), "timeline", find=name)

    parts: list[Content] = []
    rows = []
    for title, spent in lists.items():
        ns = {name: value / steps for name, value in sorted(spent.items(), key=lambda item: -item[1])}
        fill, most = (palette.colour, 10) if title == _ROLES else (lambda _: palette.colour("host"), 5)
        parts += [el("h4", title), bars(ns, total, fill=fill, label=found, most=most)]
        rows += [(title, name, value, value / total) for name, value in ns.items() if value > 0]
    if parts:
        shown = pd.DataFrame(rows, columns=["list", "name", "mean_ns", "share"])
        note = "Without the profiler." + " Click a name for its occurrences and cost." * context.live
        yield card("What is on that path", parts, note=note, tools=download(shown, "on-the-path"))
