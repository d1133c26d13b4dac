"""A serving plan as text."""

from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

import pandas as pd
from rich.console import RenderableType

from gpuscope.render.deployment import ENGINE_TITLES, deployed
from gpuscope.render.health import label
from gpuscope.render.terminal import heading, paragraph, table, text
from gpuscope.units import count, duration, percent

if TYPE_CHECKING:
    from gpuscope.results.planning_result import ServingPlan
    from gpuscope.serving.planner.tables import Fit
    from gpuscope.serving.planner.today import Today

Row = dict[Hashable, Any]
_FRONTIER_ROWS = 4


def report(plan: "ServingPlan") -> Iterator[RenderableType]:
    yield text(label(plan.synthetic, plan.on_cpu) + plan.summary, "bold")
    if plan.today:
        yield from map(text, _today(plan.today, plan.gpus, "CPU rank" if plan.on_cpu else "GPU"))
    yield text(
        f"{count(plan.gpus, 'GPU')}; {plan.input_tokens:,} tokens in, {plan.output_tokens:,} out; 90% of "
        f"requests within TTFT {_ms(plan.ttft_limit_ms)} and TPOT {_ms(plan.tpot_limit_ms)}",
        "dim",
    )
    yield from deployed(plan.deployment)
    if not pd.isna(tokens := plan.layouts[plan.layouts.counted].kv_tokens.iloc[0]):
        yield text(f"KV cache: {tokens:,.0f} tokens for each worker that decodes", "dim")
    yield from _answers(plan)
    if len(plan.points):
        yield heading(f"Under load: {plan.points.layout.iloc[0]}")
        rows = map(_point, plan.points.to_dict("records"))
        yield table("lrrrr", rows, ("load", "mean TTFT", "mean TPOT", "tok/s/GPU", "in limits"))
        yield from _beyond(plan.points)
        if (most := plan.points.preemptions.max()) > 0:
            yield paragraph(f"The KV cache fills: up to {_figure(100 * most)} preemptions in 100 requests.")
    if plan.layouts.goodput.notna().any():
        yield from _ranking(plan)
    if len(plan.frontier):
        yield heading("Frontier: output tokens/s for each GPU, at p90 TPOT")
        yield table("l" + "r" * _FRONTIER_ROWS, _frontier(plan.frontier))
    if plan.flags:
        yield heading(f"To run {plan.layouts[plan.layouts.counted].name.iloc[0]}")
        own = plan.deployment["engine"]
        for engine, commands in plan.flags.items():
            if own in plan.flags and engine != own:
                continue
            for place, command in enumerate(commands.split("; ")):
                yield paragraph(command, f"{'' if place else ENGINE_TITLES[engine]:14}")
    yield from _fit(plan.fit)
    if plan.notes:
        yield heading("Assumptions")
        yield from (paragraph(note, "- ") for note in plan.notes)


def _today(now: "Today", gpus: int, device: str) -> Iterator[str]:
    each = f"a step takes {_ms(now.decode_ms)}" + f", and TPOT is {_ms(now.tpot_ms)}" * bool(now.tpot_ms)
    yield (
        f"Prefill stalls decode for {now.stall_share:.0%} ({now.stall_low:.0%} to {now.stall_high:.0%}) of "
        f"its time: {each}."
    )
    where = f"{now.split}" + f"; {count(gpus, device)} in place of {now.gpus}" * (gpus != now.gpus)
    if now.split_overloaded:
        yield f"A split ({where}) would not keep up with today's load for each {device}."
    elif now.split_tpot_ms:
        was = f" (now {_ms(now.ttft_ms)})" * bool(now.ttft_ms)
        yield (
            f"At today's load for each {device}, a split ({where}) would give TPOT {_ms(now.split_tpot_ms)} "
            f"({_ms(now.split_tpot_low_ms)} to {_ms(now.split_tpot_high_ms)}) and TTFT "
            f"{_ms(now.split_ttft_ms)}{was}."
        )
    yield (
        f"From {ENGINE_TITLES[now.engine]}'s metrics over {now.seconds:,.0f} s on {count(now.gpus, device)}: "
        f"{_figure(now.rate)} requests a second, {_figure(now.batch)} in a step, and prefill for "
        f"{now.prefill_share:.0%} of the time."
    )


def _answers(plan: "ServingPlan") -> Iterator[RenderableType]:
    if sizing := plan.sizing:
        sorts = {"colocated": sizing.colocated_gpus, "disaggregated": sizing.disaggregated_gpus}
        if all(sorts.values()):
            yield text("Fewest GPUs: " + ", ".join(f"{gpus} {sort}" for sort, gpus in sorts.items()))
    costs = [(row["cost_per_million_tokens"], f"at {_load(row)}") for row in plan.points.to_dict("records")]
    costs.append((plan.layouts[plan.layouts.counted].cost_per_million_tokens.iloc[0], "at the goodput"))
    if known := [f"{_figure(cost)} {load}" for cost, load in costs if not pd.isna(cost)]:
        yield text(f"A million output tokens cost {', '.join(known)}")
    if plan.comparison and plan.comparison.measure:
        yield heading("To settle it")
        yield paragraph(plan.comparison.measure)


def _load(row: Row) -> str:
    return f"{_figure(row['rate'])}/s" if pd.isna(row["concurrency"]) else count(row["concurrency"], "client")


def _ranking(plan: "ServingPlan") -> Iterator[RenderableType]:
    yield heading(f"Goodput in requests a second for each GPU ({count(plan.searched, 'layout')} searched)")
    yield table(
        "wrrrl", map(_layout, plan.layouts.to_dict("records")), ("layout", "goodput", "range", "gain", "")
    )
    yield from _beyond(plan.layouts)
    if not plan.layouts.counted.all():
        yield paragraph("? left out of the verdict: not measured on this kind of device", style="dim")
    if (plan.layouts.kind == "disaggregated").any() and plan.verdict not in ("not_compared", "unreachable"):
        yield paragraph(_link(plan))


def _ms(value: float | None) -> str:
    return "-" if value is None or pd.isna(value) else duration(value * 1e6)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value else "0"


def _point(row: Row) -> tuple[str, ...]:
    def ranged(name: str) -> str:
        value, low, high = (row[f"{name}{end}_ms"] for end in ("", "_low", "_high"))
        return "-" if pd.isna(value) else f"{_ms(value)} ({low / value - 1:+.0%} {high / value - 1:+.0%})"

    ttft = "overloaded" if row["overloaded"] else ranged("ttft")
    tokens, met = _figure(row["tokens_per_gpu_s"]), f"{row['attainment']:.0%}"
    return _load(row) + " *" * bool(row["extrapolated"]), ttft, ranged("tpot"), tokens, met


def _layout(row: Row) -> tuple[str, ...]:
    gain = "now" if row["baseline"] else "" if pd.isna(row["speedup"]) else f"{row['speedup']:.2f}x"
    marks = "*" * bool(row["extrapolated"]) + "?" * (not row["counted"])
    return row["name"], _figure(row["goodput"]), f"{_figure(row['low'])}-{_figure(row['high'])}", gain, marks


def _beyond(rows: pd.DataFrame) -> Iterator[RenderableType]:
    if ways := dict.fromkeys(way for each in rows.extrapolated.dropna() for way in each):
        yield paragraph(f"* extrapolated beyond what was measured: {', '.join(ways)}", style="dim")


def _link(plan: "ServingPlan") -> str:
    given = f"{plan.link_gbps:g} GB/s"
    if plan.break_even_gbps is not None:
        even = _figure(plan.break_even_gbps)
        return f"Disaggregation breaks even on a link of {even} GB/s; yours is taken as {given}."
    if plan.layouts[plan.layouts.kind.isin(("colocated", "chunked"))].goodput.any():
        return "By the middle estimates, disaggregation does not break even on any link."
    return f"The KV cache is taken to move at {given}."


def _frontier(points: pd.DataFrame) -> Iterator[list[str]]:
    for kind, own in points.groupby("kind", sort=False):
        picked = own.iloc[[round(i * (len(own) - 1) / (_FRONTIER_ROWS - 1)) for i in range(_FRONTIER_ROWS)]]
        cells = zip(picked.tokens_per_gpu_s, picked.tpot_p90_ms, strict=True)
        yield [str(kind), *(f"{_figure(tokens)} {_ms(tpot):>7}" for tokens, tpot in cells)]


def _fit(fit: "Fit") -> Iterator[RenderableType]:
    source = {
        "trace": f"fitted to {count(fit.samples, 'step')}",
        "benchmarks": f"fitted to {count(fit.samples, 'benchmark run')}",
        "trace and benchmarks": f"fitted to a trace and {count(fit.samples, 'benchmark run')}",
        "metrics": f"from the engine's metrics of {count(fit.samples, 'request')}",
        "roofline": "by the cost model",
    }[fit.source]
    apart = fit.steps.worker.nunique() > 1
    where = "" if apart else f" on {count(fit.worker_gpus, 'GPU')}"
    yield heading(f"Step times{where}, {source}")
    steps = fit.steps.dropna(axis="columns")
    times = [name for name in steps.columns if name.endswith("_ms")]
    rows = [
        (
            f"{row['phase']} of {row['tokens']:,}" + f" on {row['worker']}" * apart,
            *(_ms(row[n]) for n in times),
        )
        for row in steps.to_dict("records")
    ]
    yield table("l" + "r" * len(times), rows, ("", *(name.removesuffix("_ms") for name in times)))
    errors = {"a step": fit.step_error, "TPOT": fit.tpot_error, "TTFT": fit.ttft_error}
    if known := [f"{percent(error)} on {name}" for name, error in errors.items() if error is not None]:
        yield paragraph(f"On the data that it was fitted to, its median error is {' and '.join(known)}.")
