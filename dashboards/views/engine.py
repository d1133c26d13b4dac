"""The serving engine: its stages in a step, and what its own metrics say."""

import pandas as pd

from gpuscope.dashboards.blocks import Element, el
from gpuscope.dashboards.parts import card, facts, tile, tiles
from gpuscope.dashboards.tables import download, table
from gpuscope.dashboards.views.context import Context
from gpuscope.render.server import metrics_rows, metrics_title
from gpuscope.render.stages import LAST_COLUMNS, pass_shares, stage_sums, stage_titles
from gpuscope.units import count, duration, percent


def stages(context: Context) -> Element | None:
    analysis, phase = context.analysis, context.scope.phase
    if phase is None or not len(sums := stage_sums(analysis, phase)):
        return None
    names = [
        el("span.within", stage) if stage else el("strong", side)
        for side, stage in zip(sums["side"], sums["stage"], strict=True)
    ]
    titles = {"row": "Stage", "time_ns": "Recorded", "share": "Share"}
    titles |= {column: title.capitalize() for column, title in stage_titles(analysis).items()}
    basis = "On the critical path, without the profiler. " * (not analysis.recording.on_cpu)
    return card(
        f"The engine's stages during {context.scope.name}",
        el("p", basis, words) if (words := pass_shares(analysis, phase)) else None,
        table(sums.assign(row=range(len(sums))), titles, len(sums), row=names.__getitem__, share=percent),
        note=LAST_COLUMNS,
        tools=download(sums, "engine-stages"),
    )


def metrics(context: Context) -> Element | None:
    if (server := context.analysis.server) is None:
        return None
    rows = metrics_rows(server)
    return card(
        metrics_title(server),
        facts(rows),
        (el("p.finding", note) for note in server.notes),
        tools=download(pd.DataFrame(rows, columns=["metric", "value"]), "engine-metrics") if rows else None,
    )


def figures(context: Context) -> Element | None:
    """Tiles, for a run that has no others."""
    if (server := context.analysis.server) is None:
        return None
    step = server.decode or server.decode_after
    latencies = (
        ("First token", server.ttft_ns, "mean"),
        ("Each further token", server.tpot_ns or server.itl_ns, "mean, prefill stalls included"),
        ("In the queue", server.queue_ns, "mean"),
    )
    return tiles(
        tile("Decode step", duration(step.step_ns), f"mean, at {count(step.batch, 'request')}")
        if step
        else None,
        (tile(label, duration(found.mean), note) for label, found, note in latencies if found),
    )
