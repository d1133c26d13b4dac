"""Ways to lay out prefill and decode on a budget of GPUs: `gpuscope plan` as a page."""

import json

from gpuscope.dashboards.blocks import Detail, Element, el
from gpuscope.dashboards.forms import in_fields
from gpuscope.dashboards.parts import absent, card, stack, tile, tiles, waiting
from gpuscope.dashboards.views import layouts_question as question
from gpuscope.dashboards.views.context import Context
from gpuscope.dashboards.views.layouts_answer import answer
from gpuscope.errors import InputError
from gpuscope.render.planning_words import PlanWords
from gpuscope.units import duration, percent


def page(context: Context) -> Element:
    note = "Simulated from step times: should prefill and decode share workers, and on how many GPUs?"
    heading = el(".heading", el("div", el("h2", "Layouts"), el("p.note", note)))
    if not context.live:
        return stack(heading, detail(context))
    searching = waiting(
        "Simulating layouts",
        "This takes seconds, or longer with many sizes of worker to try.",
        redraws="detail",
    )
    return stack(heading, el(".split.reversed", question.inputs(context), Detail(searching)))


def detail(context: Context) -> Element:
    named = context.reword
    try:
        words = PlanWords(question.planned(context))
    except InputError as error:
        refusal = absent(named(f"No plan for {error.source}: {error.cause}"), named(error.remedy))
        return stack(el(".refusal", refusal), _recorded(context), _hinted({}))
    if words.unsized:
        return stack(_ask_for_size(), _hinted({}))
    if not context.live:
        return stack(answer(words, named), _recorded(context))
    run = card("The same in a terminal", el("code.block", question.command_line(context)))
    return stack(answer(words, named), _recorded(context), run, _hinted(question.used(words.plan)))


def _ask_for_size() -> Element:
    why = (
        "The results do not say, and every figure for each GPU turns on it. Fill in --measured-gpus, or give "
        "one worker's --parallel under “What was deployed”."
    )
    return el(".unsized", absent("How many GPUs did the benchmarked deployment have?", in_fields(why)))


def _hinted(used: dict[str, str]) -> Element:
    """The form is drawn before there is a plan, so assets/placeholders.js takes these to its empty fields."""
    return el("span", data_hints=json.dumps(used), hidden="hidden")


def _recorded(context: Context) -> Element | None:
    """What sharing workers costs in the trace itself, if its phases ever met."""
    serving = context.run.analysis.serving if context.run and context.run.analysis else None
    if serving is None or not serving.stall_share:
        return None
    traffic, longest = serving.expert_traffic_share, duration(serving.longest_stall_ns or 0)
    return tiles(
        tile("Recorded steps", f"{serving.prefill_steps:,} + {serving.decode_steps:,}", "prefill and decode"),
        tile("Prefill stalls decode", percent(serving.stall_share), f"of the time, up to {longest} at once"),
        tile("Expert-parallel traffic", percent(traffic), "of the critical path") if traffic else None,
    )
