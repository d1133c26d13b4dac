"""What was deployed, where each fact came from, and a form to supply or correct it."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from gpuscope.dashboards.blocks import Content, Detail, Element, el
from gpuscope.dashboards.corrections import given_deployment
from gpuscope.dashboards.fields import CORRECTIONS, DEPLOYMENT
from gpuscope.dashboards.forms import form, in_fields
from gpuscope.dashboards.library import Run, name_of
from gpuscope.dashboards.parts import card, stack, waiting
from gpuscope.dashboards.tables import table
from gpuscope.dashboards.views.context import Context
from gpuscope.deployment.summary import described
from gpuscope.render.deployment import ENGINE_TITLES, parameter_count
from gpuscope.results.recording import job_of

_LABELS = {field.name: field.label for field in DEPLOYMENT} | {"model": "Model"}
_USES = {
    "model": "each part's work and floor; memory and KV transfers in Layouts",
    "gpu": "peaks, memory and link speed",
    "engine": "the flags that advice names",
    "parallel": "each GPU's share of the work and the weights",
    "precision": "the model's bytes",
    "kv_precision": "the cache's bytes",
    "context": "attention's work and floor",
}
_SOURCES = {
    "option": "given by you",
    "run.json": "the run's run.json",
    "config": "the model's config",
    "trace": "the trace",
    "guess": "a guess",
}


def page(context: Context) -> Element:
    assert context.run
    note = "What was recorded, which every view builds on."
    heading = el(".heading", el("div", el("h2", "Deployment"), el("p.note", note)))
    if not context.live:
        return stack(heading, detail(context))
    run = context.run.original or context.run
    facts = _facts(context, run)
    hints = {name: str(facts[name] or "unknown") for name in ("gpu", "parallel", "context")}
    hints["config"] = name_of([run.options["config"]]) if "config" in run.options else "Choose config.json"
    if run.eager:
        hints["eager"] = name_of([run.eager])
    note = (
        "What you enter applies to every view of this run. Write a GPU like H100, and a layout like tp8ep8."
    )
    if run.inspector:
        note += " An eager trace of the same model gives shapes and source lines inside graphs."
    fields = form(CORRECTIONS if run.inspector and run.paths else DEPLOYMENT, context.query, "detail", hints)
    return stack(heading, card("Supply or correct it", fields, note=note), Detail(detail(context)))


def detail(context: Context) -> Element:
    run = context.run
    assert run
    if run.original and run.error:
        refusal = el(".finding", el("p", in_fields(run.error)), role="alert")
        return stack(
            card("That cannot be used", refusal), _table(context, run.original, "Without your fields")
        )
    if not run.ready:
        return waiting("Analysing again", "With the deployment that you gave.", "detail")
    conflicts = [
        el(".finding", el("p", context.reword(each.message)), el("p.note", context.reword(each.remedy)))
        for each in (job_of(run.analysis.recording).conflicts if run.analysis else ())
    ]
    return stack(
        card("The trace disagrees", conflicts) if conflicts else None, _table(context, run, "In force")
    )


def _facts(context: Context, run: Run) -> Mapping[str, Any]:
    return run.analysis.deployment if run.analysis else described(given_deployment(run, context.library))


def _table(context: Context, run: Run, title: str) -> Element:
    facts = _facts(context, run)
    rows = pd.DataFrame(
        {"fact": _LABELS[key], "value": _value(facts, key), "source": facts["sources"][key], "use": use}
        for key, use in _USES.items()
    )

    def source(name: str) -> Content:
        words = _SOURCES.get(name, name) if context.live or name != "option" else "an option"
        return el("span.tag", words) if name == "guess" else words

    return card(
        title,
        table(rows, {"fact": "Fact", "value": "Value", "source": "From", "use": "Used for"}, source=source),
        note="Layouts adds what the benchmark results say." if run.benchmarks else None,
        tools=None if run.analysis else context.button("Plan layouts", "layouts"),
    )


def _value(facts: Mapping[str, Any], key: str) -> str:
    if (value := facts[key]) is None:
        return "unknown"
    match key:
        case "model":
            total, active = (parameter_count(value[each]) for each in ("parameters", "active_parameters"))
            size = value["weight_bytes"]
            weights = f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"
            return f"{total} parameters, {active} active, {weights} of weights"
        case "engine":
            return f"{ENGINE_TITLES[value]} {facts['engine_version'] or ''}".strip()
        case "context":
            return f"{value:,} tokens"
    return str(value)
