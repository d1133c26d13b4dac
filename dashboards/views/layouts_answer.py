"""A serving plan as cards, in the terminal's own sentences."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from gpuscope.dashboards import palette
from gpuscope.dashboards.blocks import Chart, Content, Element, el
from gpuscope.dashboards.figures import axis, chart, hover, plain, rule
from gpuscope.dashboards.parts import card, columns, tags, tile, tiles
from gpuscope.dashboards.tables import download
from gpuscope.render.deployment import deployment_facts
from gpuscope.render.planning_words import PlanWords, Section, figure, milliseconds
from gpuscope.serving.planner.layouts import KINDS
from gpuscope.units import count, percent

_ATTAINMENT = 0.9
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "cross")
# Past saturation a latency grows without bound, and would flatten the part that matters.
_FARTHEST = 2.5
_LEFT_OUT = "left out of the verdict"


def answer(words: PlanWords, named: Callable[[str], str]) -> Iterator[Element | None]:
    """`named` puts gpuscope's flags as the page has them."""
    plan = words.plan
    yield _verdict(words, named)
    yield _sizing(words)
    if today := list(words.today()):
        yield card("Today's load", el("ul", (el("li", line) for line in today)))
    if points := words.under_load():
        yield _card(points, tools=download(plan.points, "points"))
    if ranking := words.ranking():
        yield _ranking(words, ranking)
    if len(plan.frontier):
        yield columns(
            card(
                "Throughput against time per token",
                _frontier(words, "tpot_p90_ms", "Time per output token", plan.tpot_limit_ms),
                note="The best layout of each kind, under rising load. Hollow points miss a limit.",
                tools=download(plan.frontier, "frontier"),
            ),
            card(
                "Throughput against time to first token",
                _frontier(words, "ttft_p90_ms", "Time to first token", plan.ttft_limit_ms),
                note="The same points. Up and to the left is better.",
            ),
        )
    if plan.flags:
        engines = words.commands().items()
        yield card(
            words.to_run, ((el("h4", name), el("code.block", "\n".join(run))) for name, run in engines)
        )
    yield _card(words.fit())
    if plan.notes:
        yield card("Assumptions", el("ul", (el("li", named(note)) for note in words.assumptions)))


def _verdict(words: PlanWords, named: Callable[[str], str]) -> Element:
    plan = words.plan
    deployed = ", ".join(deployment_facts(plan.deployment))
    given = [words.question, *[f"Deployment: {deployed}"] * bool(deployed), *words.cache()]
    return el(
        "section.card",
        el("h3", tags(plan.synthetic, plan.on_cpu), words.summary),
        (el("p", line) for line in words.answers()),
        el("div", (el("p.note", line) for line in given)),
        _to_settle(words.to_settle, named) if words.to_settle else None,
    )


def _to_settle(measure: str, named: Callable[[str], str]) -> Content:
    advice, _, run = measure.partition(": ")
    if " --" not in run:
        advice, run = measure, ""
    shown = el("code.block", run) if run else None
    return el("h4", "To settle it"), el("p", named(advice) + ":" * bool(run)), shown


def _sizing(words: PlanWords) -> Element | None:
    if not (sizing := words.plan.sizing):
        return None
    low, high = sizing.low_gpus, sizing.high_gpus
    doubt = f"{low} to {high}" if high else f"from {low}, but the limits may be out of reach"
    sorts = {"Colocated": sizing.colocated_gpus, "Disaggregated": sizing.disaggregated_gpus}
    return tiles(
        tile(
            f"For {sizing.rate:,.4g} requests a second",
            count(sizing.gpus, words.device),
            doubt * (low != high),
        ),
        (tile(sort, count(gpus, words.device), "at the fewest") for sort, gpus in sorts.items() if gpus),
    )


def _ranking(words: PlanWords, section: Section) -> Element:
    ranked = words.ranked
    # A verdict on a split whose pools are not settled names no layout.
    unsettled = words.plan.comparison and words.plan.comparison.prefill_workers_high
    chosen = words.plan.verdict in ("stay_colocated", "disaggregate", "share_gpus") and not unsettled
    rows: list[Sequence[Content]] = []
    for (name, *cells, _), row in zip(section.rows, ranked.to_dict("records"), strict=True):
        marks = (
            " *" * bool(row["extrapolated"]),
            el("span.tag.good", "recommended") if chosen and not rows else None,
            None if row["counted"] else el("span.tag", f"? {_LEFT_OUT}"),
        )
        tokens = figure(row["tokens_per_gpu_s"]) if row["goodput"] else "-"
        rows.append(
            ((name, marks), *cells, tokens, milliseconds(row["ttft_ms"]), milliseconds(row["tpot_ms"]))
        )
    header = (*section.header[:-1], words.on_device("tok/s/GPU"), "mean TTFT", "mean TPOT")
    section = replace(section, footnotes=["Tokens and latencies are at the goodput.", *section.footnotes])
    return _card(section, _table(header, rows), download(ranked, "layouts"))


def _card(section: Section, table: Element | None = None, tools: Content = None) -> Element:
    footnotes = (el("p.note", note) for note in section.footnotes)
    return card(
        section.title,
        table or _table(section.header, section.rows),
        el("div", footnotes) if section.footnotes else None,
        (el("p", note) for note in section.notes),
        tools=tools,
    )


def _table(header: Sequence[str], rows: Sequence[Sequence[Content]]) -> Element:
    def line(tag: str, cells: Sequence[Content]) -> Element:
        return el("tr", (el(tag + ".figure" * bool(place), cell) for place, cell in enumerate(cells)))

    body = el("tbody", (line("td", row) for row in rows))
    return el(".table.plan", el("table", el("thead", line("th", header)), body))


def _frontier(words: PlanWords, latency: str, title: str, limit: float) -> Chart:
    points, traces = words.plan.frontier, []
    goodputs = dict(zip(words.plan.layouts["name"], words.plan.layouts["goodput"], strict=True))
    for kind, mine in words.curves():
        place, left_out = list(KINDS).index(kind), kind in words.left_out
        name = words.on_device(mine["layout"].iloc[0]) + f" ({_LEFT_OUT})" * left_out
        fill, symbol = palette.SERIES[place % len(palette.SERIES)], _SYMBOLS[place % len(_SYMBOLS)]
        # The goodput is found between two trials, so its own may fall a hair short.
        at_goodput = np.isclose(mine["rate"], goodputs[mine["layout"].iloc[0]] * words.plan.gpus)
        inside = ((mine["attainment"] >= _ATTAINMENT) | at_goodput).tolist()
        traces.append(
            {
                "type": "scatter",
                "mode": "lines+markers",
                "name": plain(name),
                "x": mine[latency].tolist(),
                "y": mine["tokens_per_gpu_s"].tolist(),
                "opacity": 0.55 if left_out else 1,
                "line": {"color": fill, "width": 1.5, "dash": "dot" if left_out else "solid"},
                "marker": {"size": 8, "symbol": [symbol if each else f"{symbol}-open" for each in inside]},
                "hovertext": [
                    hover(
                        name,
                        f"{point['tokens_per_gpu_s']:,.0f} tokens/s each, {point['rate']:.3g} req/s",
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
    y = axis(f"Tokens a second, each {words.device}", rangemode="tozero")
    return chart(traces, x, y, 400, shapes=[rule("x", limit, " limit")], showlegend=True)
