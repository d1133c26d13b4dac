"""What the Layouts view asks of `plan`: its form, the call, and the same as a command line."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal

from gpuscope.dashboards.blocks import Control, Element, el
from gpuscope.dashboards.fields import DEPLOYMENT, FIELDS, PLAN
from gpuscope.dashboards.forms import command, form
from gpuscope.dashboards.library import Run
from gpuscope.dashboards.parts import labelled
from gpuscope.dashboards.views.context import Context
from gpuscope.errors import InputError
from gpuscope.results.planning import plan
from gpuscope.results.planning_result import ServingPlan
from gpuscope.results.planning_sources import paired
from gpuscope.results.recording import Recording

_COMMON = "ttft_ms tpot_ms input_tokens output_tokens gpus"
_LOAD = "rate fewest_gpus concurrency price"
_FOLDED = {
    "More about the requests": "length_spread prefix_hit draft_tokens accept_length arrivals seed",
    "Workers and the search": "workers prefill_workers layout worker_gpus chunk_tokens max_batch link_gbps",
    "What was measured": "measured_gpus kv_tokens benchmarks interference",
}
# Bare examples would pass for the values that were used.
_EXAMPLES = {"gpu": "like H100", "parallel": "like tp8ep8"}
# The URL's `steps_from` stands for the PATH arguments: the run, the run and another, or none.
_SOURCE, _NO_RUN, _WITH = "steps_from", "model", "with "


def inputs(context: Context) -> Element:
    assert context.run
    query, given = context.query, _EXAMPLES | _texts(context.run)
    # A trace says how many GPUs it had. Benchmarks and metrics may not.
    first = _COMMON + " measured_gpus" * (context.run.inspector is None)

    def fields(names: list[str], redraws: Literal["page", "detail"] = "detail") -> Element:
        return form((FIELDS[name] for name in names), query, redraws, given)

    def folded(title: str, names: list[str], redraws: Literal["page", "detail"] = "detail") -> Element:
        names = [name for name in names if name not in first.split()]
        opened: dict[str, Any] = {"open": "open"} if any(query.get(name) for name in names) else {}
        return el("details", el("summary", title), fields(names, redraws), **opened)

    source = Control("choice", _SOURCE, query.get(_SOURCE, ""), "detail", dict(_sources(context)))
    return el(
        "section.card.question",
        fields(first.split()),
        el("h4", "How many GPUs does a rate need?"),
        el(
            "p.note",
            "Give the rate and both limits, and turn on the switch. Off, you get that load's latency.",
        ),
        fields(_LOAD.split()),
        labelled("Step times from", source),
        (folded(title, names.split()) for title, names in _FOLDED.items()),
        folded("What was deployed", [each.name for each in DEPLOYMENT], "page"),
    )


def planned(context: Context) -> ServingPlan:
    return _planned(*(_recording(run) for run in _runs(context) if run.analysis), **_options(context))


def command_line(context: Context) -> str:
    """An uploaded file goes by its name."""
    paths = [str(path) for run in _runs(context) if run.analysis for path in run.paths]
    options, several = _options(context), ("benchmarks", "rules")
    files = [word for name in several for each in options.pop(name, ()) for word in (f"--{name}", str(each))]
    texts = {name: _text(value) for name, value in options.items()}
    return command("plan", (*DEPLOYMENT, *PLAN), texts, *paths, *files)


def used(found: ServingPlan) -> dict[str, str]:
    """What the plan took for each field, by its label."""
    values = {
        "ttft_ms": found.ttft_limit_ms,
        "tpot_ms": found.tpot_limit_ms,
        "gpus": None if found.sizing else found.gpus,  # there, the field is an upper limit
        "link_gbps": found.link_gbps,
        "input_tokens": found.input_tokens,
        "output_tokens": found.output_tokens,
        "measured_gpus": found.today and found.today.gpus,
        **{name: found.deployment[name] for name in ("gpu", "parallel", "context")},
    }
    return {FIELDS[name].label: _text(value) for name, value in values.items() if value}


@lru_cache(maxsize=32)
def _planned(*recordings: Recording, **options: Any) -> ServingPlan:
    source = paired(*recordings) if len(recordings) > 1 else next(iter(recordings), None)
    if recordings and source is None:
        cause = "the two runs are not prefill and decode of one deployment"
        raise InputError("“Step times from”", cause, "Choose one run.")
    return plan(source, **options)


def _options(context: Context) -> dict[str, Any]:
    """The page's fields, over the dashboard's own command line. Uploaded benchmarks join those given."""
    assert context.run
    runs, asked = _runs(context), context.keywords((*DEPLOYMENT, *PLAN))
    options = {name: value for run in runs for name, value in run.plan_options.items()}
    options.update(context.run.options)
    if not runs:
        options.pop("parallel", None)  # it is a measured worker's
        options["rules"] = context.run.plan_options.get("rules", ())
    files = dict.fromkeys([*(file for run in runs for file in run.benchmarks), *asked.get("benchmarks", ())])
    options |= asked | {"benchmarks": list(files)}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}


def _runs(context: Context) -> list[Run]:
    assert context.run
    chosen = context.query.get(_SOURCE, "")
    if chosen == _NO_RUN:
        return []
    if not chosen:
        return [context.run, *filter(None, [context.run.other_phase])]
    other = context.library.runs.get(chosen.removeprefix(_WITH)) if context.library else None
    if other is None or not (other.inspector or other.benchmarks):
        raise InputError(f"“Step times from” {chosen}", "no such run is open", "Choose again.")
    return [context.run, other]


def _recording(run: Run) -> Recording:
    assert run.analysis
    return run.analysis.recording


def _sources(context: Context) -> Iterator[tuple[str, str]]:
    run = context.run
    assert run and context.library
    twin = run.other_phase
    yield "", "the benchmarks" if run.benchmarks else "this run" + (f" and {twin.name}" if twin else "")
    for other in context.library.runs.values() if run.inspector else ():
        pairs = other is not twin and other.inspector and paired(_recording(run), _recording(other))
        if pairs or other.benchmarks:
            yield _WITH + other.name, f"this run and {other.name}"
    yield _NO_RUN, "the model config and GPU alone"


def _texts(run: Run) -> dict[str, str]:
    """The command line's options. A file goes by its name."""
    given = {"benchmarks": run.benchmarks, **run.plan_options, **run.options}
    return {name: _text(value, short=True) for name, value in given.items() if value}


def _text(value: Any, short: bool = False) -> str:
    if isinstance(value, list | tuple):
        return ",".join(_text(each, short) for each in value)
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return str(getattr(value, "name", value) if short else value)
