"""The what-if's switches and sliders, and the URL's choice as the arguments of `gpuscope.whatif`."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache, partial
from weakref import WeakKeyDictionary

from gpuscope.advice.diagnosis import Proposal
from gpuscope.advice.larger_batch import proposed_requests
from gpuscope.analysis.timeline import Phase
from gpuscope.dashboards.blocks import Control, Element, el
from gpuscope.dashboards.fields import EAGER, TARGET
from gpuscope.dashboards.forms import command
from gpuscope.dashboards.palette import colour
from gpuscope.dashboards.parts import card, swatch
from gpuscope.dashboards.timeline.inspection import Inspector
from gpuscope.dashboards.views.context import Context
from gpuscope.errors import InputError
from gpuscope.results.analysis import proposals_of
from gpuscope.results.batch_curve import plan_sweep, point
from gpuscope.results.changes import SWITCH_OF, Changes, Editor
from gpuscope.results.prediction import predict
from gpuscope.rules import Role
from gpuscope.units import speedup

SWITCHES = {
    "cuda_graphs": "Capture all eager launches",
    "fuse": "Fuse every chain that repeats",
    "group_experts": "Group all per-expert loops",
    "overlap": "Overlap all exposed transfers",
    "balance": "Give all ranks the same load",
    "remove_syncs": "Never block the host",
}
_ROLE_SLIDERS = 4
_TIME_MARKS = {0: "0", 0.5: "0.5x", 1: "1x", 1.5: "1.5x", 2: "2x"}
_LINK_MARKS = {0.25: "0.25x", 1: "1x", 2: "2x", 3: "3x", 4: "4x"}


class Bench:
    """A run's latest answers."""

    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self.predict = lru_cache(maxsize=4)(partial(predict, editor))
        self.sweep = lru_cache(maxsize=64)(partial(plan_sweep, editor))
        self.point = lru_cache(maxsize=1024)(partial(point, editor))
        # The curves that a page has asked for, oldest first, and whether their points are at hand.
        self.curves: dict[tuple[Changes, str | None], bool] = {}


_benches: WeakKeyDictionary[Inspector, Bench] = WeakKeyDictionary()


def bench(context: Context) -> Bench:
    inspector = context.inspector
    if inspector not in _benches:
        _benches[inspector] = Bench(Editor(context.analysis.recording, inspector.predictor))
    return _benches[inspector]


def changes(context: Context) -> Changes:
    factors = {name: factor for name, factor in _factors(context).items() if factor != 1}
    link = factors.pop("link", None)
    asked = Changes(
        frozenset(SWITCHES.keys() & set(context.query.get("on", "").split(","))),
        link,
        tuple(factors.items()),
        **context.keywords(TARGET),
    )
    return bench(context).editor.including(asked, list(recommended(context).values()))


def keys(context: Context) -> list[str]:
    """What a URL calls each recommendation. Its place would not do, as a correction ranks them anew."""
    seen, found = Counter[str](), []
    for each in proposals_of(context.analysis):
        seen[each.kind] += 1
        found.append(f"{each.kind}.{seen[each.kind]}")
    return found


def recommended(context: Context) -> dict[int, Proposal]:
    """At first, the best change; in a file, which has no switches, the whole plan."""
    analysis = context.analysis
    proposals = dict(enumerate(proposals_of(analysis)))
    if "on" in context.query:
        on, same, key = set(context.query["on"].split(",")), _same_switches(context), keys(context)
        return {
            place: each for place, each in proposals.items() if on & {key[place], str(place), same.get(place)}
        }
    if analysis.plan and not context.live:
        return {place: each for place, each in proposals.items() if each.title in analysis.plan.changes}
    return {
        place: each
        for place, each in proposals.items()
        if place == 0 and each.title not in analysis.within_noise
    }


def remarks(context: Context, chosen: Changes) -> Iterator[str]:
    """What the figures hold, or leave out, that someone who has just made this choice may not expect."""
    editor = bench(context).editor
    for each in recommended(context).values():
        if each.weights and chosen.to_precision not in (None, each.weights):
            yield f"“{each.title}” is left out, since the new weights are {chosen.to_precision}."
        elif (switch := SWITCH_OF.get(each.kind)) in chosen.switches and not editor.is_option(each):
            yield f"“{each.title}” is left out, since “{SWITCHES[str(switch)]}” acts on the same ops."
        elif "on" not in context.query and context.live:
            yield f"This includes “{each.title}”, the best recommendation, which is switched on at first."
    for advice in context.analysis.recommendations:
        if advice.lengthens_step and chosen.to_batch and chosen == Changes(to_batch=advised_batch(context)):
            yield (
                f"The Overview's {speedup(advice.speedup, advice.low, advice.high)} is end to end: it also "
                "counts each request's prefill, and its range leaves out the doubt about the recorded step."
            )


def can_rescale(context: Context) -> bool:
    try:
        return bool(bench(context).editor.work.batches)
    except InputError:
        return False


def advised_batch(context: Context) -> int:
    return proposed_requests(bench(context).editor.work.batches[Phase.DECODE].decode.count)


def command_line(context: Context, chosen: Changes) -> str:
    assert context.run and context.library
    run = context.run
    words = [path.name if run.dropped_in else str(path) for path in run.paths] or [run.name]
    for name, value in {**run.options, "eager": run.eager, **context.keywords([EAGER])}.items():
        words += [_flag(name), str(value)] if value is not None else []
    words += ["--window", context.library.window] * (context.library.window != "steps")
    words += [word for path in context.library.rules for word in ("--rules", str(path))]
    words += [_flag(name) for name in SWITCHES if name in chosen.switches]
    words += [word for role, factor in chosen.scale for word in ("--scale", f"{role}={factor:g}")]
    words += [] if chosen.link is None else ["--link", f"{chosen.link:g}"]
    return command(
        "whatif", TARGET, {each.name: str(getattr(chosen, each.name) or "") for each in TARGET}, *words
    )


def as_recorded(context: Context) -> dict[str, str]:
    """What each of the target's fields stands for while it is empty."""
    work, deployment = bench(context).editor.work, context.inspector.job.deployment
    hints = dict.fromkeys((each.name for each in TARGET), "as recorded")
    if decodes := next((each.decode for each in work.batches.values() if each.decode.count), None):
        hints["to_batch"] = f"now {decodes.count:.0f}"
        hints["to_context"] = "now unknown" if math.isnan(decodes.context) else f"now {decodes.context:.0f}"
    hints["to_parallel"] = f"now {deployment.parallel.value}"
    return hints | ({"to_gpu": f"now {gpu.name}"} if (gpu := deployment.gpu.value) else {})


def switches(context: Context) -> Element:
    """One list: the recommendations, then each of the command's switches that none of them is."""
    analysis, same, key = context.analysis, _same_switches(context), keys(context)
    gains = {each.title: f"{each.speedup:.2f}x" for each in analysis.recommendations}
    gains |= {
        title: f"{gain:.2f}x" + ", within noise" * (gain >= 1)
        for title, gain in analysis.within_noise.items()
    }
    options = {}
    for place, each in enumerate(proposals_of(analysis)):
        whole = None if place in same else SWITCHES.get(SWITCH_OF.get(each.kind, ""))
        part = f"; not the same as “{whole}”" if whole else ""
        options[key[place]] = f"{each.title} ({gains[each.title]}{part})"
    others = {name: words for name, words in SWITCHES.items() if name not in same.values()}
    on = [key[place] for place in recommended(context)]
    on += others.keys() & set(context.query.get("on", "").split(","))
    note = "In brackets, what a recommendation gains alone."
    return card("Changes", Control("switch", "on", ",".join(on), "detail", options | others), note=note)


def _same_switches(context: Context) -> dict[int, str]:
    editor, proposals = bench(context).editor, enumerate(proposals_of(context.analysis))
    return {
        place: SWITCH_OF[each.kind]
        for place, each in proposals
        if each.kind in SWITCH_OF and editor.is_option(each)
    }


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def sliders(context: Context) -> Element:
    rows = [
        el(
            ".slider",
            el(
                ".label",
                swatch(colour("communication" if name == "link" else name)),
                "link bandwidth" if name == "link" else f"{name} time",
            ),
            Control("slider", name, factor, "detail", _LINK_MARKS if name == "link" else _TIME_MARKS),
        )
        for name, factor in _factors(context).items()
    ]
    return card("Faster or slower parts", rows, tools=context.link("Reset all", "whatif", on=""))


def _roles(context: Context) -> list[str]:
    """Those with the most time on the path, then those that could come onto it."""
    analysis = context.analysis
    on_path = analysis.total.unprofiled_path.role_ns if analysis.total else {}
    running = [role for ns in analysis.devices["role_ns"] for role in sorted(ns, key=lambda role: -ns[role])]
    return [role for role in dict.fromkeys([*on_path, *running]) if role != Role.COMMUNICATION][
        :_ROLE_SLIDERS
    ]


def _factors(context: Context) -> dict[str, float]:
    marks = dict.fromkeys(_roles(context), _TIME_MARKS) | (
        {"link": _LINK_MARKS} if len(context.analysis.overlap) else {}
    )
    found = {name: context.number(name, min(each), max(each)) for name, each in marks.items()}
    return {name: 1 if factor is None else factor for name, factor in found.items()}
