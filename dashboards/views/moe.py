"""Inside a layer, and between ranks."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from gpuscope.dashboards import distributions as found
from gpuscope.dashboards import palette
from gpuscope.dashboards.blocks import Chart, Content, Element
from gpuscope.dashboards.figures import axis, chart, counting_axis, hover, time_unit
from gpuscope.dashboards.parts import absent, bars, card, columns, stack
from gpuscope.dashboards.tables import download, table
from gpuscope.dashboards.timeline import scenes
from gpuscope.dashboards.views import experts, means
from gpuscope.dashboards.views.context import Context
from gpuscope.units import duration, percent

_HIDDEN = "#f3cf95"


def page(context: Context) -> Element:
    return stack(
        context.heading(
            "MoE and communication",
            f"What a layer of {context.scope.name} is made of, and what it costs to cross ranks.",
        ),
        _layers(context),
        _communication(context),
        experts.cards(context),
    )


def _layers(context: Context) -> Iterator[Content]:
    inspector, phase = context.inspector, context.scope.phase
    step = inspector.typical_step(phase)
    layer = None if step is None else found.typical_layer(inspector, step)
    by_layer = found.layer_roles(inspector, found.ops_in(inspector, phase))
    if step is None or layer is None or not len(by_layer):
        how = "Record whole steps of a transformer, with each kernel of a graph as its own record."
        yield card("Anatomy of a layer", absent("No layers were found", how))
        return
    rank, (start, end) = int(inspector.timeline.steps.rank[step]), inspector.extent(step, layer)
    streams = [
        t.excerpt(t.title, start, end) for t in inspector.lanes.of_rank(rank, True) if t.kind == "device"
    ]
    streams = [track for track in streams if len(track.slices)]
    yield card(
        "Anatomy of a layer",
        scenes.aligned(streams, "The ops of one layer, by stream"),
        scenes.shades_in(streams),
        note=f"A layer of median length: layer {layer} of step {inspector.step_number(step)} on rank {rank}.",
        tools=context.button("See it in the timeline", "timeline", step=step, layer=layer),
    )
    by_role = by_layer.groupby("role")["ns"].sum().sort_values(ascending=False) / by_layer["layer"].nunique()
    wide = by_layer.pivot_table("ns", "layer", "role", fill_value=0)[by_role.index]
    links = [context.url("timeline", step=step, layer=each) for each in wide.index]
    yield columns(
        card(
            "Running time in a layer",
            bars(dict(zip(by_role.index, by_role, strict=True)), by_role.sum(), most=10),
            note="The mean over layers, steps and ranks, outliers too. Where streams overlap, both count.",
        ),
        card(
            "Layer by layer",
            _stacked(
                wide,
                "Layer",
                "Running time",
                {role: palette.colour(role) for role in wide.columns},
                links,
                False,
            ),
            note="By role, in the same colours.",
            tools=download(by_layer, "layers"),
        ),
    )


def _stacked(
    wide: pd.DataFrame,
    across: str,
    up: str,
    fills: dict[str, str],
    links: list[str] | None = None,
    key: bool = True,
) -> Chart:
    unit, size = time_unit(wide.sum(axis=1).max())
    traces = [
        {
            "type": "bar",
            "name": name,
            "x": wide.index.tolist(),
            "y": (wide[name] / size).tolist(),
            "marker": {"color": fill, "line": {"width": 0}},
            "hovertext": [
                hover(f"{across} {at}", f"{name}: {duration(ns)}") for at, ns in wide[name].items()
            ],
            **({"customdata": links} if links else {}),
        }
        for name, fill in fills.items()
    ]
    gap = max(1 - 0.14 * len(wide), 0.2)
    return chart(traces, counting_axis(across, len(wide)), axis(f"{up} ({unit})"), showlegend=key, bargap=gap)


def _communication(context: Context) -> Iterator[Content]:
    scope, collectives = context.scope, context.analysis.collectives
    if not len(scope.part.overlap) or collectives is None:
        how = "No communication kernel ran. Record a job with several ranks, and open its folder."
        yield card(
            "Communication", absent("Nothing crosses ranks", how, "gpuscope workload -o run --ranks 2")
        )
        return
    yield columns(_exposure(context), _waits(context))
    titles = {
        "library": "Library",
        "collective": "Collective",
        "count": "Count",
        "wait_ns": "Waiting",
        "transfer_ns": "Transfer",
    }
    kinds, late = collectives.kinds, collectives.late_ranks
    bus = [
        None
        if pd.isna(kind["bus_gbps"])
        else "\N{GREATER-THAN OR EQUAL TO} " * bool(kind["bus_is_lower_bound"]) + f"{kind['bus_gbps']:.3g}"
        for kind in kinds.to_dict("records")
    ]
    late_titles = {
        "rank": "Rank",
        "times_last": "Came last",
        "caused_ns": "Peers waited",
        "reason": "Why",
    }
    yield columns(
        card(
            "Collectives",
            table(
                kinds.assign(bus_gbps=np.array(bus, object)),
                titles | {"bus_gbps": "Bus GB/s", "verdict": "Verdict"},
            ),
            note="Totals over all ranks and steps, of every phase.",
            tools=download(kinds, "collectives"),
        ),
        card(
            "Late ranks",
            table(late, late_titles, 6),
            note="Totals over all steps, of every phase.",
            tools=download(late, "late-ranks"),
        )
        if len(late)
        else None,
    )


def _exposure(context: Context) -> Element:
    scope = context.scope
    overlap, devices = scope.part.overlap, scope.part.devices
    kinds = (
        overlap.groupby(["library", "collective"], dropna=False)[["exposed_ns", "hidden_ns"]].sum()
        / scope.rank_steps
    )
    kinds = kinds.sort_values("exposed_ns")
    unit, size = time_unit(kinds.sum(axis=1).max())
    names = [hover(" ".join(str(part) for part in kind if pd.notna(part))) for kind in kinds.index]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "y": names,
            "x": (kinds[column] / size).tolist(),
            "marker": {"color": fill},
            "hovertext": [hover(f"{name}: {duration(ns)}") for ns in kinds[column]],
        }
        for name, column, fill in (
            ("exposed", "exposed_ns", palette.colour("communication")),
            ("beside another kernel", "hidden_ns", _HIDDEN),
        )
    ]
    exposed, total = devices["own_exposed_ns"].sum(), devices["own_comm_ns"].sum()
    gap = 0.65 if len(kinds) < 3 else 0.35
    return card(
        "Hidden and exposed communication",
        chart(
            traces,
            axis(f"Time in {scope.name}, on one rank ({unit})"),
            axis("", showgrid=False, ticksuffix="  "),
            bargap=gap,
        ),
        means.against_overview(context, exposed / scope.rank_steps, "exposed"),
        note=f"{duration(exposed / scope.rank_steps)} of {duration(total / scope.rank_steps)} is exposed "
        f"({percent(exposed / max(total, 1))}): no other kernel runs beside it.",
        tools=download(kinds[::-1].round().reset_index(), "communication"),
    )


def _waits(context: Context) -> Element:
    collectives, title = context.analysis.collectives, "Wait against transfer, by rank"
    assert collectives
    wide = (
        pd.DataFrame({"transfer": collectives.transfer_ns, "waiting for peers": collectives.wait_ns})
        .dropna()
        .astype(int)
    )
    if not len(wide):
        how = "A rank's wait shows only beside its peers. Record every rank, and open their folder."
        return card(title, absent("No peers are in view", how))
    fills = dict(zip(wide.columns, map(palette.colour, ("communication", "peer_wait")), strict=True))
    note = "The rank that waits least is the one that the others wait for."
    note = (
        note
        if collectives.matched
        else "With no peers in view, only kernels that do nothing but wait count as waiting."
    )
    frame = wide.set_axis(["transfer_ns", "wait_ns"], axis=1).rename_axis("rank").reset_index()
    return card(
        title, _stacked(wide, "Rank", "Time in all phases", fills), note=note, tools=download(frame, "waits")
    )
