"""Ways to lay out prefill and decode on a budget of GPUs, by throughput and latency."""

from functools import lru_cache
from typing import Any

import pandas as pd

from gpuscope.dashboards import palette
from gpuscope.dashboards.blocks import Chart, Control, Detail, Element, el
from gpuscope.dashboards.figures import axis, chart, hover, plain, rule
from gpuscope.dashboards.library import Run
from gpuscope.dashboards.parts import absent, card, columns, labelled, stack, tags, tile, tiles, waiting
from gpuscope.dashboards.tables import download, table
from gpuscope.dashboards.views.context import Context
from gpuscope.errors import InputError
from gpuscope.results.planning import plan
from gpuscope.results.planning_result import ServingPlan
from gpuscope.serving.planner.layouts import KINDS
from gpuscope.units import count, duration, percent

_INPUTS = {
    "ttft_ms": "First token within (ms)",
    "tpot_ms": "Each token within (ms)",
    "gpus": "GPUs",
    "link_gbps": "Link between workers (GB/s)",
    "input_tokens": "Prompt tokens",
    "output_tokens": "Output tokens",
}
_ATTAINMENT = 0.9
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "cross")
# Past saturation a latency grows without bound, and would flatten the part that matters.
_FARTHEST = 2.5


def page(context: Context) -> Element:
    note = "Simulated from the run's step times: should prefill and decode share workers, or not?"
    heading = el(".heading", el("div", el("h2", "Layouts"), el("p.note", note)))
    if not context.live:
        return stack(heading, _today(context), detail(context))
    fields = (
        labelled(title, Control("number", name, _inputs(context).get(name), "detail", hint="automatic"))
        for name, title in _INPUTS.items()
    )
    searching = waiting("Simulating layouts", "This takes a few seconds.", redraws="detail")
    return stack(
        heading, _today(context), el("section.card", el(".toolbar.narrow", fields)), Detail(searching)
    )


def detail(context: Context) -> Element:
    assert context.run
    try:
        found = _planned(context.run, **_inputs(context))
    except InputError as error:
        return absent(f"No plan for {error.source}: {error.cause}", error.remedy)
    used = (
        f"{count(found.gpus, 'GPU')}, a {found.link_gbps:g} GB/s link, {found.input_tokens:,} tokens in and "
        f"{found.output_tokens:,} out. Limits: {found.ttft_limit_ms:,g} ms to the first token, "
        f"{found.tpot_limit_ms:,g} ms for each after it."
    )
    flags = [(el("h4", engine), el("code.block", text)) for engine, text in found.flags.items()]
    return stack(
        el("section.card", el("h3", tags(found.synthetic, found.on_cpu), found.summary), el("p.note", used)),
        columns(
            card(
                "Throughput against time per token",
                _frontier(found.frontier, "tpot_p90_ms", "Time per output token", found.tpot_limit_ms),
                note="The best layout of each kind, under rising load. Hollow points miss a limit.",
                tools=download(found.frontier, "frontier"),
            ),
            card(
                "Throughput against time to first token",
                _frontier(found.frontier, "ttft_p90_ms", "Time to first token", found.ttft_limit_ms),
                note="The same points. Up and to the left is better.",
            ),
        ),
        _ranking(found),
        columns(
            card(
                "Assumptions",
                el("ul", (el("li", note) for note in found.notes)),
                note="The options named are those of gpuscope plan.",
            )
            if found.notes
            else None,
            card("Flags for the best layout", flags) if flags else None,
        ),
    )


def _today(context: Context) -> Element | None:
    """What sharing workers costs in the trace itself."""
    serving = context.run.analysis.serving if context.run and context.run.analysis else None
    if serving is None or serving.stall_share is None:
        return None
    traffic, longest = serving.expert_traffic_share, duration(serving.longest_stall_ns or 0)
    return tiles(
        tile("Recorded steps", f"{serving.prefill_steps:,} + {serving.decode_steps:,}", "prefill and decode"),
        tile("Prefill stalls decode", percent(serving.stall_share), f"of the time, up to {longest} at once"),
        tile("Expert-parallel traffic", percent(traffic), "of the critical path") if traffic else None,
    )


def _inputs(context: Context) -> dict[str, float]:
    """The planner says what is out of range."""
    values = {name: context.number(name, -1e15, 1e15) for name in _INPUTS}
    return {name: value if value % 1 else int(value) for name, value in values.items() if value is not None}


@lru_cache(maxsize=32)
def _planned(run: Run, **inputs: Any) -> ServingPlan:
    recording = run.analysis.recording if run.analysis else None
    return plan(recording, benchmarks=run.benchmarks, **run.options, **run.plan_options, **inputs)


def _frontier(points: pd.DataFrame, latency: str, title: str, limit: float) -> Chart:
    traces = []
    for (name, kind), mine in points.groupby(["layout", "kind"], sort=False):
        place = list(KINDS).index(str(kind))
        fill, symbol = palette.SERIES[place % len(palette.SERIES)], _SYMBOLS[place % len(_SYMBOLS)]
        inside = (mine["attainment"] >= _ATTAINMENT).tolist()
        traces.append(
            {
                "type": "scatter",
                "mode": "lines+markers",
                "name": plain(name),
                "x": mine[latency].tolist(),
                "y": mine["tokens_per_gpu_s"].tolist(),
                "line": {"color": fill, "width": 1.5},
                "marker": {"size": 8, "symbol": [symbol if each else f"{symbol}-open" for each in inside]},
                "hovertext": [
                    hover(
                        name,
                        f"{point['tokens_per_gpu_s']:,.0f} tokens/s a GPU, {point['rate']:.3g} req/s",
                        f"p90: first {point['ttft_p90_ms']:,.0f} ms, then {point['tpot_p90_ms']:,.1f} ms",
                        f"{percent(point['attainment'])} of requests meet both limits",
                    )
                    for point in mine.to_dict("records")
                ],
            }
        )
    reach = (
        max(min(points[latency].max(), _FARTHEST * limit), limit, 2 * points[latency].min())
        if len(points)
        else limit
    )
    x = axis(f"{title}, p90 (ms)", range=[0, 1.12 * reach], showgrid=False)
    y = axis("Tokens a second, each GPU", rangemode="tozero")
    return chart(traces, x, y, 360, shapes=[rule("x", limit, " limit")], showlegend=True)


def _ranking(found: ServingPlan) -> Element:
    layouts = found.layouts
    titles = {
        "name": "Layout",
        "gpus": "GPUs",
        "goodput": "Goodput",
        "low": "At least",
        "high": "At most",
        "speedup": "Against today",
        "ttft_ms": "First token (ms)",
        "tpot_ms": "Each token (ms)",
        "extrapolated": "Beyond what was measured",
    }
    link = (
        f" Disaggregation breaks even at {found.break_even_gbps:.3g} GB/s." if found.break_even_gbps else ""
    )
    return card(
        f"The best of {count(found.searched, 'layout')}",
        table(
            layouts, titles, 8, speedup="{:.2f}x".format, extrapolated=lambda far: ", ".join(far) or "nothing"
        ),
        note=f"Goodput is requests/s for each GPU, with {percent(_ATTAINMENT)} inside both limits.{link}",
        tools=download(layouts, "layouts"),
    )
