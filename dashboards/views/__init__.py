"""The views. Each is a function from a context to blocks, for the app and the report alike."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar, cast

from gpuscope.dashboards.blocks import Block, Detail, Element, el
from gpuscope.dashboards.forms import in_fields
from gpuscope.dashboards.parts import absent, tags
from gpuscope.dashboards.parts import stack as stack
from gpuscope.dashboards.views import (
    compare,
    deployment,
    launches,
    layouts,
    moe,
    overview,
    runs,
    selection,
    sharing,
    timeline,
    whatif,
)
from gpuscope.dashboards.views.context import Context
from gpuscope.errors import InputError
from gpuscope.render.analysis import no_verdict as no_verdict

Draw = Callable[[Context], Element]
Shown = TypeVar("Shown", bound=Block)


@dataclass(frozen=True)
class View:
    title: str
    page: Draw
    detail: Draw | None = None
    needs_trace: bool = True


VIEWS = {
    "overview": View("Overview", overview.page),
    "timeline": View("Timeline", timeline.page, selection.panel),
    "launches": View("Launches", launches.page, launches.detail),
    "moe": View("MoE and communication", moe.page),
    "whatif": View("What if", whatif.page, whatif.detail),
    "sharing": View("Sharing", sharing.page, needs_trace=False),
    "layouts": View("Layouts", layouts.page, layouts.detail, needs_trace=False),
    "deployment": View("Deployment", deployment.page, deployment.detail, needs_trace=False),
    "compare": View("Compare", compare.page),
}


def draw(view: View, context: Context, part: Draw | None = None) -> Element:
    """The view, or else why it cannot be shown."""
    run = context.run
    if run is None:
        return runs.page(context)
    # The form must stay while a correction is worked on, or has been refused.
    correcting = run.original and view is VIEWS["deployment"]
    if not correcting and (waiting := runs.unless_read(context, run)):
        return waiting
    if view.needs_trace and run.inspector is None:
        return _no_work(context)
    try:
        drawn = (part or view.page)(context)
    except InputError as error:
        drawn = absent(in_fields(f"{error.source}: {error.cause}"), in_fields(error.remedy))
    return _reworded(drawn, context.library.without_folder) if context.library else drawn


def _reworded(block: Shown, reword: Callable[[str], str]) -> Shown:
    match block:
        case str():
            return cast(Shown, reword(block))
        case Element():
            inside = tuple(_reworded(child, reword) for child in block.children)
            return cast(Shown, replace(block, children=inside))
        case Detail():
            return cast(Shown, replace(block, content=_reworded(block.content, reword)))
    return block


def masthead(brand: Element, tabs: list[Element], context: Context, *tools: Element | None) -> Element:
    recording = context.run.analysis.recording if context.run and context.run.analysis else None
    return el(
        "header.masthead",
        brand,
        el("nav.tabs", tabs, aria_label="Views"),
        el(
            ".tools",
            tags(recording.synthetic, recording.on_cpu) if recording else None,
            tools,
            el(
                "button.quiet", "\N{CIRCLE WITH LEFT HALF BLACK}", data_toggle_theme="", title="Light or dark"
            ),
        ),
    )


def _no_work(context: Context) -> Element:
    analysis = context.run.analysis if context.run else None
    if analysis is None:
        return absent("There is no trace here", "Record one.", "gpuscope record -o run -- python serve.py")
    return overview.no_work(context)
