"""Each role, and each GEMM of known shape, under the GPU's peaks."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from gpuscope.analysis.arrays import groups, median
from gpuscope.analysis.frames import frame
from gpuscope.analysis.roofline import gemm_works
from gpuscope.analysis.timeline import ROLES, Phase
from gpuscope.dashboards import palette
from gpuscope.dashboards.blocks import Chart, Content, Element, el
from gpuscope.dashboards.distributions import ops_in
from gpuscope.dashboards.figures import Trace, axis, chart, hover, plain
from gpuscope.dashboards.forms import in_fields
from gpuscope.dashboards.parts import absent, card, columns
from gpuscope.dashboards.tables import download, table
from gpuscope.dashboards.timeline.inspection import Inspector
from gpuscope.dashboards.views.context import Context
from gpuscope.deployment.precision import Precision
from gpuscope.deployment.roofline import bounds, peak_tflops
from gpuscope.results.analysis import workings_of
from gpuscope.rules import Gpu, Role
from gpuscope.units import count, duration, percent, size

Row = Mapping[Hashable, Any]
_PLACE = "precision peak_tflops flops_per_byte"
_ROLE_TITLES = {
    "role": "Role",
    "time_ns": "Time",
    "flops_per_byte": "FLOPs/B",
    "tflops": "TFLOP/s",
    "gbps": "GB/s",
    "limit": "Limit",
    "best_ns": "Best measured",
}
_GEMM_TITLES = {
    "kernel": "Kernel",
    "shapes": "Shapes",
    "count": "Count",
    "time_ns": "Median",
    "flops_per_byte": "FLOPs/B",
    "tflops": "TFLOP/s",
    "of_roof": "Of its roof",
}
_DOTS = (27, 19, 14, 10, 7)  # pixels across
_DASHES = ("solid", "dash", "dot", "dashdot")


def cards(context: Context) -> Content:
    gpu, phase = context.inspector.job.deployment.gpu.value, context.scope.phase
    if gpu is None or not gpu.memory_tbps:
        return _lacking(
            context, "The GPU's peaks are unknown", "Name the GPU, or give its peaks in a rules file."
        )
    roles, gemms = role_points(context.inspector, phase, gpu), gemm_points(context.inspector, phase, gpu)
    if context.analysis.deployment["model"] is None:
        needs = "Give the model's config, and each role is placed, in graph replays too."
    elif phase is None:
        needs = "Roles are placed by the work of a step, and this window has no steps."
    else:
        needs = " ".join(context.analysis.efficiency_assumptions)
        needs = in_fields(needs) if context.live else needs
    placed = roles.dropna(subset=_PLACE.split())
    if not len(placed) and not len(gemms):
        eager = "Without one, only eager GEMMs whose shapes were recorded can be."
        how = f"{needs} {eager}" if context.analysis.deployment["model"] is None else needs
        return _lacking(
            context, "No kernel's arithmetic is known", how or "No role here multiplies matrices."
        )
    by_shape = _gemms(gemms) if len(gemms) else None
    drawn = card(
        "Roofline",
        _chart(context, gpu, placed, gemms),
        el("p.note", needs, " ", context.link("See the deployment.", "deployment") if context.live else None)
        if needs
        else None,
        note=f"{gpu.name}, with {gpu.memory_tbps:g} TB/s of memory. Left of the bend, memory sets the roof."
        + " Larger dots take more time." * (len(placed) > 1),
    )
    return [columns(drawn, _roles(context, roles) if len(roles) else None), by_shape]


def role_points(inspector: Inspector, phase: str | None, gpu: Gpu) -> pd.DataFrame:
    """The phase's rows of `analysis.efficiency`. A role's precision is that of most of its FLOPs."""
    workings, records = workings_of(inspector.analysis), []
    assert workings
    for row in inspector.analysis.efficiency.to_dict("records"):
        if row["phase"] != phase:
            continue
        flops = defaultdict[Precision, float](float)
        for part in workings.efficiency.of(Phase(row["phase"]), Role(row["role"])):
            for times, work in part.works:
                flops[work.inputs] += times * work.flops
        known = flops and pd.notna(row["tflops"]) and pd.notna(row["gbps"])
        place = _place(gpu, row["flops"], row["bytes"], max(flops, key=flops.__getitem__)) if known else {}
        records.append(
            dict.fromkeys(_PLACE.split()) | {str(key): value for key, value in row.items()} | place
        )
    return frame(
        records, f"role time_ns flops bytes {_PLACE} tflops gbps floor_ns limit best_ns best_backend"
    )


def gemm_points(inspector: Inspector, phase: str | None, gpu: Gpu) -> pd.DataFrame:
    """The GEMMs whose shapes are known, by kernel and shape, with the most time first."""
    timeline, ops, records = inspector.timeline, inspector.timeline.ops, []
    rows = ops_in(inspector, phase)
    rows = rows[ops.duration[rows] > 0]
    devices = [rows[each] for each in groups(ops.rank[rows], ops.device[rows])]
    rows = np.concatenate([rows[:0], *(own for own in devices if inspector.job.gpu_of(own[0]) == gpu)])
    for places, work in gemm_works(timeline, rows):
        if not (least_ns := bounds(gpu, work.flops, work.bytes, work.inputs).least_ns) > 0 or not work.flops:
            continue
        for group in groups(ops.name[rows[places]], ops.role[rows[places]]):
            mine = rows[places[group]]
            op, time_ns = int(mine[0]), median(ops.duration[mine])
            records.append(
                {
                    "kernel": timeline.kernel(op).short,
                    "role": str(ROLES[ops.role[op]]),
                    "shapes": timeline.strings[timeline.origins.shapes[op]],
                    "count": len(mine),
                    "total_ns": int(ops.duration[mine].sum()),
                    "time_ns": time_ns,
                    **_place(gpu, work.flops, work.bytes, work.inputs),
                    "tflops": work.flops / time_ns / 1e3,
                    "of_roof": least_ns / time_ns,
                    "op": op,
                }
            )
    records.sort(key=lambda record: -record["total_ns"])
    return frame(records, f"kernel role shapes count total_ns time_ns {_PLACE} tflops of_roof op")


def _place(gpu: Gpu, flops: float, moved: float, inputs: Precision) -> dict[str, Any]:
    return {
        "precision": inputs.name,
        "peak_tflops": peak_tflops(gpu, inputs),
        "flops_per_byte": flops / moved,
    }


def _lacking(context: Context, what: str, how: str) -> Element:
    return card("Roofline", absent(what, how), tools=context.button("Deployment", "deployment"))


def _roles(context: Context, roles: pd.DataFrame) -> Element:
    titles = {column: title for column, title in _ROLE_TITLES.items() if roles[column].notna().any()}
    note = f"In {context.scope.name} on one GPU."
    if len(rest := roles[roles["flops_per_byte"].isna()]):
        share = percent(rest["time_ns"].sum() / max(roles["time_ns"].sum(), 1))
        note += f" Off the chart: {count(len(rest), 'role')} with no count of FLOPs, {share} of the time."
    return card(
        "Rates by role", table(roles, titles, len(roles)), note=note, tools=download(roles, "roofline")
    )


def _gemms(gemms: pd.DataFrame) -> Element:
    return card(
        "GEMMs by shape",
        table(gemms, _GEMM_TITLES, 6, of_roof=percent),
        note="The diamonds on the roofline. Those with the most time come first.",
        tools=download(gemms.drop(columns="op"), "gemms"),
    )


def _chart(context: Context, gpu: Gpu, roles: pd.DataFrame, gemms: pd.DataFrame) -> Chart:
    assert gpu.memory_tbps
    points = [*roles.to_dict("records"), *gemms.to_dict("records")]
    peaks = {point["precision"]: point["peak_tflops"] for point in points}
    left = min(*(point["flops_per_byte"] for point in points), min(peaks.values()) / gpu.memory_tbps) / 3
    right = max(*(point["flops_per_byte"] for point in points), max(peaks.values()) / gpu.memory_tbps) * 4
    traces: list[Trace] = [
        {
            "type": "scatter",
            "mode": "lines",
            "name": f"{name} roof, {peak:,.0f} TFLOP/s",
            "x": [left, peak / gpu.memory_tbps, right],
            "y": [left * gpu.memory_tbps, peak, peak],
            "line": {"color": palette.MUTED, "width": 1.5, "dash": _DASHES[place % len(_DASHES)]},
            "hoverinfo": "skip",
        }
        for place, (name, peak) in enumerate(peaks.items())
    ]
    # At a small batch the roles land on one spot, so each dot is smaller than those under it.
    ranked = roles.sort_values("time_ns", ascending=False)
    for place, (role, mine) in enumerate(ranked.groupby("role", sort=False)):
        across, links = _DOTS[min(place, len(_DOTS) - 1)], [context.url("timeline", find=role)]
        traces.append(_marks(str(role), mine, "circle", across, _about_role, links))
    if len(best := roles.dropna(subset=["best_ns"])):
        best = best.assign(tflops=best["flops"] / best["best_ns"] / 1e3)
        traces.insert(len(peaks), _marks("best measured", best, "line-ew-open", 36, _about_best))
    if len(gemms):
        links = [context.url("timeline", op=op) for op in gemms["op"]]
        sizes = (5 + 5 * np.sqrt(gemms["total_ns"] / gemms["total_ns"].max())).tolist()
        traces.append(_marks("GEMM by shape", gemms, "diamond", sizes, _about_gemm, links))
    x, y = (
        axis(title, type="log", dtick=1, exponentformat="none") for title in ("FLOPs per byte", "TFLOP/s")
    )
    return chart(traces, x, y, 400)


def _marks(
    name: str,
    points: pd.DataFrame,
    symbol: str,
    sizes: int | list[float],
    about: Callable[[Row], str],
    links: list[str] | None = None,
) -> Trace:
    fills = [palette.colour(role) for role in points["role"]]
    line = {"width": 2.5} if symbol.startswith("line") else {"width": 1, "color": "white"}
    return {
        "type": "scatter",
        "mode": "markers",
        "name": plain(name),
        "x": points["flops_per_byte"].tolist(),
        "y": points["tflops"].tolist(),
        "marker": {
            "color": fills,
            "size": sizes,
            "symbol": symbol,
            "line": line,
        },
        "hovertext": [about(point) for point in points.to_dict("records")],
        **({"customdata": links} if links else {}),
    }


def _about_role(role: Row) -> str:
    work = f"{role['flops'] / 1e9:,.2f} GFLOP in {role['precision']}, and {size(role['bytes'])}"
    floor: list[str] = (
        [f"floor {duration(role['floor_ns'])}, set by {role['limit']}"] if pd.notna(role["floor_ns"]) else []
    )
    return hover(f"{role['role']}: {duration(role['time_ns'])}", work, *floor)


def _about_best(role: Row) -> str:
    return hover(f"{role['role']}, best measured: {duration(role['best_ns'])}", role["best_backend"])


def _about_gemm(gemm: Row) -> str:
    return hover(
        gemm["kernel"], gemm["shapes"], f"{percent(gemm['of_roof'])} of its {gemm['precision']} roof"
    )
