"""Two runs side by side."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import pandas as pd

from gpuscope.dashboards.blocks import Content, Control, Element, el
from gpuscope.dashboards.library import Run
from gpuscope.dashboards.parts import absent, card, columns, labelled, ribbons, stack, tags
from gpuscope.dashboards.tables import download, table
from gpuscope.dashboards.timeline import scenes
from gpuscope.dashboards.timeline.lanes import Track
from gpuscope.dashboards.views import overview, runs
from gpuscope.dashboards.views.context import Context
from gpuscope.errors import InputError
from gpuscope.render.comparison import caveats, subject, verdict
from gpuscope.results.comparison import Comparison, diff
from gpuscope.results.recording import Recording
from gpuscope.units import duration

_CHANGES = {"before_ns": "Before", "after_ns": "After", "change_ns": "Change", "noise_ns": "Noise"}


def page(context: Context) -> Element:
    assert context.library and context.run
    known, before = context.library.runs, context.run
    others = [run for run in known.values() if run.name != before.name and not run.sample and run.inspector]
    # A before and an after that were sent together go first.
    others.sort(key=lambda run: not (run.dropped_in and run.dropped_in == before.dropped_in))
    after = known.get(context.query.get("after", "")) or next(iter(others), None)
    names = {name: name for name in known}
    choice = el(
        ".toolbar",
        labelled("Before", Control("choice", "run", before.name, "page", names)),
        labelled(
            "After", Control("choice", "after", after.name if after else None, "page", names, "Choose a run")
        ),
    )
    if after is None:
        how = el(
            "p", "Choose one above, or ", context.link("add a recording", "runs"), " of the same workload."
        )
        return stack(choice, el(".absent", el("strong", "There is no second run"), how))
    if waiting := runs.unless_read(context, after):
        return stack(choice, waiting)
    if after.analysis is None:
        return stack(choice, absent(f"{after.name} holds no trace", "Choose another run."))
    # Corrections belong to one side. An eager trace, for one, would move time between its roles alone.
    recorded = (before.original or before).analysis
    assert recorded
    try:
        comparison = _compared(recorded.recording, after.analysis.recording, context.library.window)
    except InputError as error:
        return stack(choice, absent(f"{after.name}: {error.cause}", context.reword(error.remedy)))
    return stack(
        choice,
        summary(comparison, context.scope.phase, context.phase_switch(), partial(_paths, context, after)),
    )


@lru_cache(maxsize=4)
def _compared(before: Recording, after: Recording, window: str) -> Comparison:
    return diff(before, after, window=window)


def summary(
    comparison: Comparison,
    only: str | None = None,
    switch: Content = None,
    paths: Callable[[str], Content] | None = None,
) -> Iterator[Content]:
    """With `only`, the tables are for that phase alone."""
    phases = comparison.phases.to_dict("records")
    lines = (el("h1", verdict(phase).replace("->", "\N{RIGHTWARDS ARROW}")) for phase in phases)
    note = el("p.note", tags(comparison.synthetic, comparison.on_cpu), "Medians over the steps, as recorded.")
    yield el(".heading", el("div", lines, note), switch)
    # These qualify the headline, so they come before the tables.
    yield overview.health(caveats(comparison.health), 1)
    shared = [phase for phase in phases if pd.notna(phase["change_ns"])]
    for phase in [each for each in shared if each["phase"] == only] or shared:
        causes, roles, kernels = (
            frame[frame["phase"] == phase["phase"]]
            for frame in (comparison.causes, comparison.roles, comparison.kernels)
        )
        name = subject(phase).lower()
        yield columns(
            _changes(f"Critical path of {name}", causes, "cause"),
            _changes("Running time by role", roles, "role"),
        )
        yield paths(phase["phase"]) if paths else None
        yield card(
            f"Kernels that changed most in {name}",
            table(kernels, {"name": "Kernel", **_CHANGES}, change_ns=_signed),
            tools=download(kernels, "kernel-changes"),
        )
    environment = comparison.environment
    differences = table(environment, {"key": "Setting", "before": "Before", "after": "After"}, 30)
    if len(environment):
        yield card("Differences in environment", differences, tools=download(environment, "environment"))


def _changes(title: str, frame: pd.DataFrame, key: str) -> Element:
    ranked = frame.sort_values("before_ns", ascending=False)
    sides = {
        side: dict(zip(ranked["name"], ranked[f"{side}_ns"], strict=True)) for side in ("before", "after")
    }
    frame = frame[(frame["before_ns"] > 0) | (frame["after_ns"] > 0)].rename(columns={"name": key})
    return card(
        title,
        ribbons(sides),
        table(frame, {key: key.capitalize(), **_CHANGES}, 6, change_ns=_signed),
        tools=download(frame, f"{key}-changes"),
    )


def _signed(ns: int) -> str:
    return ("+" if ns > 0 else "\N{MINUS SIGN}" if ns else "") + duration(abs(ns))


def _paths(context: Context, after: Run, shown: str) -> Element | None:
    tracks: list[Track] = []
    for title, inspector in (("Before", context.inspector), ("After", after.inspector)):
        if inspector is None:
            return None
        phase = shown if shown in inspector.window.by_phase else None
        stretch = inspector.extent(None if inspector.window.whole else inspector.typical_step(phase))
        tracks += inspector.lanes.excerpts(title, inspector.path, *stretch)
    return scenes.paths_card("A step of median length from each", tracks)
