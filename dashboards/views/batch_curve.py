"""The curve of step time against batch size."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from gpuscope.dashboards.blocks import Chart, Element, el
from gpuscope.dashboards.figures import Trace, axis, chart, hover, rule, time_unit
from gpuscope.dashboards.palette import colour
from gpuscope.dashboards.parts import card, tags, waiting
from gpuscope.dashboards.tables import download
from gpuscope.dashboards.views import choices
from gpuscope.dashboards.views.context import Context
from gpuscope.results.batch_curve import Point, Sweep
from gpuscope.results.changes import Changes
from gpuscope.results.prediction import Prediction
from gpuscope.units import count, duration, step_name

_TITLE = "Step time against batch size"
_KEPT = 32
# Someone who moves a slider often moves it again, and that answer should not share the processor.
_PAUSE_S = 0.4
_BAND = "rgba(128,138,157,0.2)"


def curve(context: Context, changes: Changes, prediction: Prediction) -> Element | None:
    """On a live page, a new curve comes with a second request, so that the first is answered at once."""
    bench, others, phase = choices.bench(context), replace(changes, to_batch=None), context.scope.phase
    if not choices.can_rescale(context):
        return None  # the form says what is missing
    key, pending = (others, phase), waiting(_TITLE, "Replaying the trace at each batch size.", "detail")
    ready = bench.curves.get(key)
    if context.live and not ready:
        bench.curves = {k: v for k, v in list(bench.curves.items())[-_KEPT:] if k != key} | {key: False}
        if ready is None:
            return pending
        time.sleep(_PAUSE_S)
    if (sweep := bench.sweep(others, phase)) is None:
        bench.curves = bench.curves | {key: True}
        return None
    if not context.live and phase and phase != sweep.phase:
        return None  # a report has it under its own phase
    points = []
    for batch in sweep.batches:
        points.append(bench.point(others, sweep.phase, batch))
        if context.live and not ready and next(reversed(bench.curves)) != key:
            return pending  # a newer choice goes first
    bench.curves = bench.curves | {key: True}
    row = next(each for each in prediction.to_dict()["phases"] if each["phase"] == sweep.phase)
    if chosen := _chosen(changes, prediction, row):
        points = sorted({each.batch: each for each in (*points, chosen)}.values(), key=lambda p: p.batch)
    note = f"A {step_name(sweep.phase)} without the profiler, with the other changes made. "
    note += "The further from the recorded batch, the more it rests on the cost model. "
    note += f"The batch does not act on a {step_name(phase)}. " if phase and phase != sweep.phase else ""
    return card(
        _TITLE,
        el(".pair", _charts(context, sweep, points, chosen, row["baseline_unprofiled_ns"])),
        note=note + _memory(sweep) + " Click a point to choose it." * context.live,
        tools=(
            tags(prediction.synthetic, prediction.on_cpu),
            download(pd.DataFrame(map(vars, points)), "batch-curve"),
        ),
    )


def _chosen(changes: Changes, prediction: Prediction, row: dict[str, Any]) -> Point | None:
    if not (changes.to_batch and prediction.memory):
        return None
    times = row["unprofiled_ns"], row["unprofiled_low_ns"], row["unprofiled_high_ns"]
    return Point(changes.to_batch, *times, row["tokens_per_gpu_s"], prediction.memory.fits)


def _memory(sweep: Sweep) -> str:
    if sweep.most is None:
        return "Where memory ends is unknown."
    return (
        f"Memory holds {count(sweep.most, 'request')} at this context."
        if sweep.most
        else "No batch fits in memory."
    )


def _charts(
    context: Context, sweep: Sweep, points: Sequence[Point], chosen: Point | None, recorded_ns: int
) -> list[Chart]:
    unit, size = time_unit(max(each.high_ns for each in points))
    batches = [each.batch for each in points]
    work = choices.bench(context).editor.work
    assert work.step_work
    recorded_rate = (
        work.batches[sweep.phase].tokens / work.step_work.parallel.gpus * 1e9 / max(recorded_ns, 1)
    )
    # A tick at the end of memory would crowd its neighbours.
    ticks = [each for each in batches if each.bit_count() == 1]
    x = axis("Requests in a step", type="log", tickvals=ticks[:: 1 + len(ticks) // 8], tickformat="d")
    ends = [rule("x", sweep.most, "memory ends")] if sweep.most in batches and sweep.most else []
    for each in ends:
        each["label"]["xanchor"] = "right"

    def drawn(title: str, values: dict[Point, tuple[float, float, float]], recorded: float) -> Chart:
        likely, low, high = ([values[each][place] for each in points] for place in range(3))
        band: Trace = {
            "x": batches + batches[::-1],
            "y": low + high[::-1],
            "fill": "toself",
            "fillcolor": _BAND,
        }
        line = {
            "name": "predicted",
            "x": batches,
            "y": likely,
            "mode": "lines+markers",
            "line": {"color": colour("compute")},
            "marker": {"size": 7, "symbol": ["circle-open" if p.fits is False else "circle" for p in points]},
            "hovertext": list(map(_hover, points)),
            **({"customdata": [context.url(to_batch=each) for each in batches]} if context.live else {}),
        }
        traces: list[Trace] = [
            band | {"name": "range", "mode": "none", "hoverinfo": "skip", "showlegend": False},
            line,
            _mark("recorded", sweep.recorded, recorded, "diamond-open", "host"),
        ]
        if chosen:
            traces.append(_mark("chosen", chosen.batch, values[chosen][0], "circle-open", "communication"))
        return chart(traces, x, axis(title, rangemode="tozero"), 260, shapes=ends)

    times = {p: (p.step_ns / size, p.low_ns / size, p.high_ns / size) for p in points}
    rates = {p: (p.tokens_per_gpu_s, _rate(p, p.high_ns), _rate(p, p.low_ns)) for p in points}
    return [
        drawn(f"Step time ({unit})", times, recorded_ns / size),
        drawn("Tokens a second for each GPU", rates, recorded_rate),
    ]


def _rate(point: Point, ns: int) -> float:
    return point.tokens_per_gpu_s * point.step_ns / max(ns, 1)


def _mark(name: str, x: float, y: float, symbol: str, shade: str) -> Trace:
    marker = {"size": 13, "symbol": symbol, "color": colour(shade), "line": {"width": 2}}
    return {
        "name": name,
        "x": [x],
        "y": [y],
        "mode": "markers",
        "marker": marker,
        "hoverinfo": "skip",
        "cliponaxis": False,
    }


def _hover(point: Point) -> str:
    return hover(
        count(point.batch, "request") + ", which do not fit in memory" * (point.fits is False),
        f"{duration(point.step_ns)} ({duration(point.low_ns)} to {duration(point.high_ns)})",
        f"{point.tokens_per_gpu_s:,.0f} tokens a second for each GPU",
    )
