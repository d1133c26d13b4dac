"""Changes to switch on and off, replayed together."""

from collections.abc import Iterator
from typing import Any

from gpuscope.dashboards.blocks import Content, Detail, Element, el
from gpuscope.dashboards.fields import TARGET
from gpuscope.dashboards.forms import form, in_fields
from gpuscope.dashboards.parts import absent, card, ribbons, stack, tags, tile, tiles
from gpuscope.dashboards.tables import download, table
from gpuscope.dashboards.timeline import scenes
from gpuscope.dashboards.views import batch_curve, choices, overview
from gpuscope.dashboards.views.context import Context
from gpuscope.errors import InputError
from gpuscope.render.prediction import gains, headline, memory_fit, resized, throughput
from gpuscope.results.changes import Changes
from gpuscope.results.prediction import Prediction, replayed_in
from gpuscope.units import count, duration, step_name

_PHASES = {
    "phase": "Phase",
    "steps": "Steps",
    "baseline_step_ns": "Recorded",
    "predicted_step_ns": "Predicted",
    "baseline_unprofiled_ns": "Without the profiler",
    "unprofiled_ns": "Predicted without it",
}


def page(context: Context) -> Element:
    heading = context.heading(
        "What if", "The trace is replayed with all the chosen changes, so no gain counts twice."
    )
    if not context.live:
        titles = "; ".join(each.title for each in choices.recommended(context).values())
        return stack(heading, el("p", el("strong", "Changes: "), titles or "none"), detail(context))
    aside = el("aside", stack(choices.switches(context), choices.sliders(context)))
    return stack(heading, el(".split.reversed", aside, stack(_target(context), Detail(detail(context)))))


def detail(context: Context) -> Element:
    try:
        changes = choices.changes(context)
        prediction = choices.bench(context).predict(changes)
    except InputError as error:
        return _refusal(context, error)
    summary, *causes = outcome(prediction, context.scope.phase)
    return stack(
        summary,
        (el("p", words) for words in choices.remarks(context, changes)),
        batch_curve.curve(context, changes, prediction),
        causes,
        _paths(context, prediction),
        _evidence(context),
        assumptions(prediction, context.live) if context.live or changes != Changes() else None,
        _command(context, changes) if context.live and changes != Changes() else None,
        overview.health(prediction.health, len(context.analysis.recording.ranks), in_fields)
        if context.live
        else None,
    )


def _target(context: Context) -> Element:
    title = "Another batch, context, precision, layout or GPU"
    try:
        hints = choices.as_recorded(context)
    except InputError as error:
        # A value that came with a link must stay in reach, to be cleared.
        given = [each for each in TARGET if context.query.get(each.name)]
        fields = form(given, context.query, "detail") if given else None
        return card(title, el("p.note", "Not for this run: ", _why(context, error)), fields)
    return card(title, form(TARGET, context.query, "detail", hints))


def _why(context: Context, error: InputError) -> Content:
    link = None if context.analysis.recording.on_cpu else context.link("Open the deployment", "deployment")
    return in_fields(f"{error.cause}. {error.remedy} "), link


def _refusal(context: Context, error: InputError) -> Element:
    if error.source == context.analysis.recording.source:
        return el(".absent", el("strong", "This run cannot be rescaled"), el("p", _why(context, error)))
    return absent(in_fields(f"{error.source}: {error.cause}"), in_fields(error.remedy))


def outcome(prediction: Prediction, phase: str | None) -> Iterator[Content]:
    phases, rows = prediction.phases, prediction.to_dict()["phases"]
    mine = next((each for each in rows if each["phase"] == phase), None)
    # Step times say nothing of a gain where tokens or GPUs change, so such a phase takes the tiles.
    grown = next((each for each in (mine, *rows) if each and resized(each)), None)
    memory = prediction.memory
    yield stack(
        el("h3", headline(prediction)) if grown or (memory and memory.fits is False) else None,
        _resized_tiles(grown) if grown else _tiles(prediction, mine),
        el(
            "div",
            (el("p", throughput(each, f"A {step_name(each['phase'])}")) for each in rows if resized(each)),
            el("p", memory_fit(memory)),
        )
        if memory
        else None,
    )
    yield card(
        "Critical path by cause",
        ribbons({"recorded": prediction.baseline_cause_ns, "predicted": prediction.predicted_cause_ns}),
        table(phases, _PHASES) if len(phases) > 1 else None,
        note="With the profiler's cost, as a second recording would show it."
        + " Over all steps." * bool(len(phases)),
        tools=(
            tags(prediction.synthetic, prediction.on_cpu),
            download(phases, "prediction") if len(phases) else None,
        ),
    )


def _tiles(prediction: Prediction, phase: dict[str, Any] | None) -> Element:
    name, before, after = "window, as recorded", prediction.baseline_ns, prediction.predicted_ns
    if phase:
        name = f"median {step_name(phase['phase'])}, without the profiler"
        before, after = phase["baseline_unprofiled_ns"], phase["unprofiled_ns"]
    change = f"{duration(abs(after - before))} {'less' if after < before else 'more'}"
    change = ("no change" if after == before else change) + (f" ({_range(phase)})" if phase else "")
    between = f"between {prediction.low:.2f}x and {prediction.high:.2f}x"
    between += "" if phase else ", without the profiler"
    return tiles(
        tile("Before", duration(before), name),
        tile("Predicted", duration(after), change),
        tile("Speedup, end to end", f"{prediction.speedup:.2f}x", between),
    )


def _resized_tiles(phase: dict[str, Any]) -> Element:
    gain, low, high = gains(phase)
    before = (
        f"{step_name(phase['phase'])} of {count(phase['baseline_tokens'], 'token')}, without the profiler"
    )
    after = f"for {count(phase['tokens'], 'token')} ({_range(phase)})"
    return tiles(
        tile("Before", duration(phase["baseline_unprofiled_ns"]), before),
        tile("Predicted", duration(phase["unprofiled_ns"]), after),
        tile("Tokens a second for each GPU", f"{gain:.2f}x", f"between {low:.2f}x and {high:.2f}x"),
    )


def _range(phase: dict[str, Any]) -> str:
    return f"{duration(phase['unprofiled_low_ns'])} to {duration(phase['unprofiled_high_ns'])}"


def _paths(context: Context, prediction: Prediction) -> Element:
    inspector, phase = context.inspector, context.scope.phase
    path, steps = replayed_in(prediction)
    # The path is the lead's, which need not run every phase.
    step = inspector.typical_step(phase if phase in inspector.window.phases else None) if phase else None
    if step is None:
        old, new = (
            (int(p.start.min(initial=2**62)), int(p.end.max(initial=0))) for p in (inspector.path, path)
        )
    else:
        place = inspector.window.steps.tolist().index(step)
        old, new = (
            inspector.extent(step),
            (int(steps.start[place]), int(steps.end[place])),
        )
    tracks = [
        *inspector.lanes.excerpts("Recorded", inspector.path, *old),
        *inspector.lanes.excerpts("Predicted", path, *new),
    ]
    what = "the whole trace" if step is None else f"step {inspector.step_number(step)}"
    return scenes.paths_card(f"The critical path of {what} under the profiler, before and after", tracks)


def _evidence(context: Context) -> Element | None:
    items = [
        (
            el("h4", proposal.title),
            el(
                "ul",
                (
                    el(
                        "li",
                        line,
                        " ",
                        context.link("Show", "timeline", evidence=place, line=number)
                        if context.live and len(proposal.ops)
                        else None,
                    )
                    for number, line in enumerate(proposal.evidence)
                ),
            ),
            el("p.fix", proposal.fix.text) if proposal.fix else None,
        )
        for place, proposal in choices.recommended(context).items()
    ]
    return card("Evidence, and how to make the change", items) if items else None


def _command(context: Context, changes: Changes) -> Element:
    if changes.proposals:
        titles = " or ".join(f"“{each.title}”" for each in changes.proposals)
        words = f"No option of gpuscope whatif does just {titles}. gpuscope analyze gives each one's gain."
        return card("On the command line", el("p.note", words))
    return card("On the command line", el("code.command", choices.command_line(context, changes)))


def assumptions(prediction: Prediction, live: bool = False) -> Element:
    if notes := (*prediction.assumptions, *prediction.caveats):
        return card("Assumptions", el("ul", (el("li", in_fields(each) if live else each) for each in notes)))
    return absent("Nothing is changed yet", "Switch a change on, move a slider, or fill in a field.")
