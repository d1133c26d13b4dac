"""What launching costs, and which kernels pay for it."""

import numpy as np

from gpuscope.analysis.launches import SHORT_KERNEL_NS, Launches
from gpuscope.dashboards import distributions as found
from gpuscope.dashboards import palette
from gpuscope.dashboards.blocks import Detail, Element, Grid, el
from gpuscope.dashboards.figures import axis, chart, hover, rule, time_unit
from gpuscope.dashboards.parts import absent, bars, card, columns, ribbon, stack, tile, tiles
from gpuscope.dashboards.tables import download, table
from gpuscope.dashboards.views import means, roofline
from gpuscope.dashboards.views.context import Context, Scope
from gpuscope.trace import Ints
from gpuscope.units import count, duration, percent

_OVERHEADS = {"call_ns": "Call", "latency_ns": "Latency", "gap_ns": "Gaps", "starved_ns": "Starved"}
_IDLE = {
    "host": ("host", "the host had launched nothing"),
    "after_sync": ("host", "the host was restarting after a sync"),
    "launch_call": ("launch", "a launch call was under way"),
    "latency": ("launch", "a launch was reaching the GPU"),
    "gap": ("launch", "between queued ops"),
    "unexplained": ("unexplained", "unexplained"),
}
_QUEUE_POINTS = 600


def page(context: Context) -> Element:
    scope = context.scope
    if (launches := scope.part.launches) is None:
        how = "Torch's CPU ops run in the thread that calls them. Record on a GPU to see launch overhead."
        return stack(
            context.heading("Launches", "This run had no GPU."),
            absent("Nothing was launched", how, "gpuscope record -o run -- python serve.py"),
            _cpu_ops(context),
        )
    rows = found.ops_in(context.inspector, scope.phase)
    kernels = Grid(
        launches.by_kernel,
        {"kernel": "Kernel", "role": "Role", "count": "Count", "running_ns": "Running", **_OVERHEADS},
        "kernel",
    )
    return stack(
        context.heading(
            "Launches", f"Overhead in {scope.name} on one rank. Time in a queue is not overhead."
        ),
        _four_parts(launches, scope.rank_steps),
        means.against_overview(context, scope.part.devices["busy_ns"].sum() / scope.rank_steps, "busy"),
        columns(_idle(launches, scope), _queue(context, launches)),
        roofline.cards(context),
        _lengths(context, launches, rows),
        card(
            "Kernels",
            kernels,
            Detail(detail(context)),
            note=f"Totals over {means.covered(scope)}. A kernel with several roles has a row for each. "
            "Running time starts when a kernel has its stream to itself."
            + " Click one for its full name."
            * context.live,
        ),
        _by_op(launches, scope),
    )


def detail(context: Context) -> Element:
    short, scope = context.query.get("kernel", ""), context.scope
    runs = found.kernel_runs(context.inspector, found.ops_in(context.inspector, scope.phase), short)
    if not len(runs):
        return el("div", el("p.note", f"{short} is not in {scope.name}.") if short else None)
    return el(
        "div",
        el(".variant", el("h4", short), el("code.block", runs["name"].iloc[0])),
        (
            el(
                ".variant",
                el(
                    "span.note",
                    f"As {each['role']}: {count(each['count'], 'run')}, median {duration(each['median_ns'])}",
                ),
                context.button(
                    f"Show the longest, {duration(each['longest_ns'])}", "timeline", op=each["op"]
                ),
            )
            for each in runs.to_dict("records")
        ),
        data_reveal="",
    )


def _four_parts(launches: Launches, each: int) -> Element:
    def part(label: str, ns: int | None, note: str, shade: str) -> Element:
        if ns is None:
            return tile(label, "unknown", "the trace has no launch records", shade)
        return tile(label, duration(ns / each), note, shade)

    graphs = f" ({count(launches.graph_calls / each, 'graph')})" * bool(launches.graph_calls)
    return tiles(
        part(
            "In launch calls",
            launches.call_ns,
            f"host time in {count(launches.calls / each, 'call')}{graphs}",
            "launch",
        ),
        part("Launch latency", launches.latency_ns, "from a launch onto an idle GPU to its start", "launch"),
        part("Gaps", launches.gap_ns, "between ops that were already queued", "launch"),
        part("GPU starved", launches.starved_ns, "idle, with nothing launched", "host"),
    )


def _idle(launches: Launches, scope: Scope) -> Element:
    ns = {name: value / scope.rank_steps for name, value in launches.idle_ns.items() if value is not None}
    total, busy = sum(ns.values()), scope.part.devices["busy_ns"].sum() / scope.rank_steps
    ranked = bars(
        ns, total, fill=lambda name: palette.colour(_IDLE[name][0]), label=lambda name: _IDLE[name][1]
    )
    shares = {"compute": busy} | {
        shade: sum(ns[n] for n in ns if _IDLE[n][0] == shade) for shade, _ in _IDLE.values()
    }
    note = f"Busy for {duration(busy)}, and idle for {duration(total)}."
    return card("Why the GPU was idle", ribbon(shares), ranked, note=note)


def _queue(context: Context, launches: Launches) -> Element:
    inspector, phase = context.inspector, context.scope.phase
    step = inspector.typical_step(phase) if phase else None
    depth = found.queue_depth(inspector, *inspector.extent(step), _QUEUE_POINTS)
    if not len(depth) or launches.median_queue_depth is None:
        return card(
            "Queue depth",
            absent("No launch records", "The trace lacks the host's launch calls. Record those too."),
        )
    unit, size = time_unit(depth["time_ns"].max())
    area = {
        "type": "scatter",
        "mode": "lines",
        "fill": "tozeroy",
        "x": (depth["time_ns"] / size).tolist(),
        "y": depth["ops"].tolist(),
        "line": {"color": palette.ACCENT, "width": 1.2, "shape": "hv"},
        "hovertemplate": f"%{{y}} ops at %{{x:.3f}} {unit}<extra></extra>",
    }
    span = "the trace" if step is None else f"step {inspector.step_number(step)}"
    y = axis("Ops in flight", range=[0, 1.05 * max(depth["ops"].max(), 4)])
    return card(
        "Queue depth",
        chart(
            [area], axis(f"Time in {span}, on rank {inspector.main_rank} ({unit})", showgrid=False), y, 170
        ),
        note=f"At zero, the GPU waits for the host. "
        f"The median launch finds {count(launches.median_queue_depth, 'op')} ahead.",
    )


def _lengths(context: Context, launches: Launches, rows: Ints) -> Element:
    bins = found.kernel_durations(context.inspector, rows)
    if not len(bins):
        how = "Graph replays were recorded whole. With Nsight Systems, pass --cuda-graph-trace=node."
        return card("Kernel durations", absent("No kernels are in view", how))
    kernels, running = bins["count"].sum(), max(bins["total_ns"].sum(), 1)
    middle = np.log10(bins["to_ns"]) - 0.1
    words = [
        hover(
            f"{duration(b['from_ns'])} to {duration(b['to_ns'])}",
            count(b["count"], "kernel"),
            duration(b["total_ns"]),
        )
        for b in bins.to_dict("records")
    ]
    traces = [
        {
            "type": "bar",
            "name": name,
            "x": middle,
            "y": 100 * share,
            "marker": {"color": fill},
            "hovertext": words,
        }
        for name, share, fill in (
            ("of kernels", bins["count"] / kernels, palette.MUTED),
            ("of their durations", bins["total_ns"] / running, palette.colour("compute")),
        )
    ]
    ticks = [digit * 10**power for power in range(2, 12) for digit in (1, 3)]
    ticktext = [duration(tick).replace(".00", "").replace(".0", "") for tick in ticks]
    x = axis("Kernel duration (log scale)", tickvals=np.log10(ticks), ticktext=ticktext, showgrid=False)
    short = rule("x", np.log10(SHORT_KERNEL_NS), "")
    return card(
        "Short kernels",
        chart(traces, x, axis("Share (%)"), barmode="group", shapes=[short]),
        note=f"{percent(launches.short_kernels / kernels)} of kernels take under "
        f"{duration(SHORT_KERNEL_NS)}, about the cost of a launch. "
        f"They are {percent(launches.short_kernel_ns / running)} of the summed durations.",
        tools=download(bins, "kernel-durations"),
    )


def _by_op(launches: Launches, scope: Scope) -> Element | None:
    if not len(launches.by_op):
        return None
    return card(
        "Overhead by the op that launched",
        table(launches.by_op, {"op": "Op", "count": "Launched", "running_ns": "Running", **_OVERHEADS}, 8),
        note=f"Totals over {means.covered(scope)}. The ops that the GPU starved for longest come first.",
        tools=download(launches.by_op, "launching-ops"),
    )


def _cpu_ops(context: Context) -> Element:
    ops = context.scope.part.critical_path.kernels.rename(columns={"ns": "critical_ns"})
    return card(
        "Ops on the critical path",
        Grid(ops, {"name": "Op", "role": "Role", "critical_ns": "On the path"}, "kernel", "ops"),
        Detail(detail(context)),
        note=f"Totals over {means.covered(context.scope)}.",
    )
