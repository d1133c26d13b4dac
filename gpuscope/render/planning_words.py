"""A serving plan's sentences and table cells, for the terminal and the dashboard alike."""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from gpuscope.readers.inputs.benchmark_choice import UNSIZED
from gpuscope.render.deployment import ENGINE_TITLES
from gpuscope.units import count, duration, percent

if TYPE_CHECKING:
    from gpuscope.results.planning_result import ServingPlan

Row = dict[Hashable, Any]
_LEFT_OUT = {
    "shared": "not measured on this kind of device",
    "attention-experts": "no engine has flags for it",
}
# A GPU as the unit of a budget, and not as a kind of device.
_UNIT = re.compile(r"(\d |\beach |\bone |/|\bFewest )GPU")


@dataclass(frozen=True)
class Section:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    footnotes: Sequence[str] = ()


def milliseconds(value: float | None) -> str:
    return "-" if value is None or pd.isna(value) else duration(value * 1e6)


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value else "0"


@dataclass(frozen=True)
class PlanWords:
    plan: "ServingPlan"

    @property
    def device(self) -> str:
        return "CPU rank" if self.plan.on_cpu else "GPU"

    def on_device(self, words: str) -> str:
        """The planner counts in GPUs, whatever ran the model."""
        return _UNIT.sub(rf"\1{self.device}", words)

    @property
    def ranked(self) -> pd.DataFrame:
        """The recommended layout first, and last those that the verdict leaves out."""
        return self.plan.layouts.sort_values("counted", ascending=False, kind="stable")

    @property
    def best(self) -> Row:
        return self.ranked.to_dict("records")[0]

    @property
    def left_out(self) -> list[str]:
        """Kinds of layout."""
        return list(dict.fromkeys(self.plan.layouts[~self.plan.layouts.counted].kind))

    @property
    def summary(self) -> str:
        return self.on_device(self.plan.summary)

    @property
    def unsized(self) -> str | None:
        """Every figure for each GPU is then too high by the true size of a worker."""
        return UNSIZED if UNSIZED in self.plan.notes else None

    @property
    def question(self) -> str:
        plan = self.plan
        return (
            f"{count(plan.gpus, self.device)}; {plan.input_tokens:,} tokens in, {plan.output_tokens:,} out; "
            f"90% of requests within TTFT {milliseconds(plan.ttft_limit_ms)} and TPOT "
            f"{milliseconds(plan.tpot_limit_ms)}"
        )

    @property
    def assumptions(self) -> list[str]:
        return [self.on_device(note) for note in self.plan.notes]

    def cache(self) -> Iterator[str]:
        if not pd.isna(tokens := self.best["kv_tokens"]):
            yield f"KV cache: {tokens:,.0f} tokens for each worker that decodes"

    def today(self) -> Iterator[str]:
        if not (now := self.plan.today):
            return
        gpus, device, ms = self.plan.gpus, self.device, milliseconds
        each = f"a step takes {ms(now.decode_ms)}" + f", and TPOT is {ms(now.tpot_ms)}" * bool(now.tpot_ms)
        yield (
            f"Prefill stalls decode for {now.stall_share:.0%} ({now.stall_low:.0%} to {now.stall_high:.0%}) "
            f"of its time: {each}."
        )
        where = self.on_device(f"{now.split}")
        where += f"; {count(gpus, device)} in place of {now.gpus}" * (gpus != now.gpus)
        if now.split_overloaded:
            yield f"A split ({where}) would not keep up with today's load for each {device}."
        elif now.split_tpot_ms:
            was = f" (now {ms(now.ttft_ms)})" * bool(now.ttft_ms)
            yield (
                f"At today's load for each {device}, a split ({where}) would give TPOT "
                f"{ms(now.split_tpot_ms)} ({ms(now.split_tpot_low_ms)} to {ms(now.split_tpot_high_ms)}) and "
                f"TTFT {ms(now.split_ttft_ms)}{was}."
            )
        yield (
            f"From {ENGINE_TITLES[now.engine]}'s metrics over {now.seconds:,.0f} s on "
            f"{count(now.gpus, device)}: {figure(now.rate)} requests a second, {figure(now.batch)} in a "
            f"step, and prefill for {now.prefill_share:.0%} of the time."
        )

    def answers(self) -> Iterator[str]:
        if sizing := self.plan.sizing:
            sorts = {"colocated": sizing.colocated_gpus, "disaggregated": sizing.disaggregated_gpus}
            if all(sorts.values()):
                yield f"Fewest {self.device}s: " + ", ".join(f"{gpus} {sort}" for sort, gpus in sorts.items())
        points = self.plan.points.to_dict("records")
        costs = [(row["cost_per_million_tokens"], f"at {_load(row)}") for row in points]
        costs.append((self.best["cost_per_million_tokens"], "at the goodput"))
        if known := [f"{figure(cost)} {load}" for cost, load in costs if not pd.isna(cost)]:
            yield f"A million output tokens cost {', '.join(known)}"

    @property
    def to_settle(self) -> str | None:
        """It may end in an engine's command."""
        return self.plan.comparison.measure if self.plan.comparison else None

    def under_load(self) -> Section | None:
        if not len(points := self.plan.points):
            return None
        most = points.preemptions.max()
        return Section(
            self.on_device(f"Under load: {points.layout.iloc[0]}"),
            ("load", "mean TTFT", "mean TPOT", self.on_device("tok/s/GPU"), "in limits"),
            [_point(row) for row in points.to_dict("records")],
            [f"The KV cache fills: up to {figure(100 * most)} preemptions in 100 requests."] * bool(most > 0),
            list(_beyond(points)),
        )

    def ranking(self) -> Section | None:
        plan = self.plan
        if not plan.layouts.goodput.notna().any():
            return None
        searched = count(plan.searched, "layout")
        compared = plan.verdict not in ("not_compared", "unreachable")
        why = " and ".join(f"{kind} ({_LEFT_OUT[kind]})" for kind in self.left_out)
        return Section(
            f"Goodput in requests a second for each {self.device} ({searched} searched)",
            ("layout", "goodput", "range", "gain", ""),
            [(self.on_device(row["name"]), *_goodput(row)) for row in self.ranked.to_dict("records")],
            [self._link()] if compared and (plan.layouts.kind == "disaggregated").any() else [],
            [*_beyond(plan.layouts), *[f"? left out of the verdict: {why}"] * bool(why)],
        )

    def _link(self) -> str:
        plan = self.plan
        given = f"{plan.link_gbps:g} GB/s"
        if plan.break_even_gbps is not None:
            even = figure(plan.break_even_gbps)
            return f"Disaggregation breaks even on a link of {even} GB/s; yours is taken as {given}."
        if plan.layouts[plan.layouts.kind.isin(("colocated", "chunked"))].goodput.any():
            return "By the middle estimates, disaggregation does not break even on any link."
        return f"The KV cache is taken to move at {given}."

    def curves(self) -> list[tuple[str, pd.DataFrame]]:
        """The frontier's points for each kind of layout, in the ranking's order."""
        kinds = [(str(kind), own) for kind, own in self.plan.frontier.groupby("kind", sort=False)]
        return sorted(kinds, key=lambda each: each[0] in self.left_out)

    @property
    def to_run(self) -> str:
        return self.on_device(f"To run {self.best['name']}")

    def commands(self) -> dict[str, list[str]]:
        """By the engine's title: the one in use, or else each."""
        flags, own = self.plan.flags, self.plan.deployment["engine"]
        return {ENGINE_TITLES[each]: flags[each].split("; ") for each in ([own] if own in flags else flags)}

    def fit(self) -> Section:
        fit = self.plan.fit
        source = {
            "trace": f"fitted to {count(fit.samples, 'step')}",
            "benchmarks": f"fitted to {count(fit.samples, 'benchmark run')}",
            "trace and benchmarks": f"fitted to a trace and {count(fit.samples, 'benchmark run')}",
            "metrics": f"from the engine's metrics of {count(fit.samples, 'request')}",
            "roofline": "by the cost model",
        }[fit.source]
        apart = fit.steps.worker.nunique() > 1
        where = "" if apart else f" on {count(fit.worker_gpus, self.device)}"
        steps = fit.steps.dropna(axis="columns")
        times = [name for name in steps.columns if name.endswith("_ms")]
        rows = [
            (
                f"{row['phase']} of {row['tokens']:,}" + f" on {row['worker']}" * apart,
                *(milliseconds(row[name]) for name in times),
            )
            for row in steps.to_dict("records")
        ]
        errors = {"a step": fit.step_error, "TPOT": fit.tpot_error, "TTFT": fit.ttft_error}
        known = " and ".join(f"{percent(error)} on {on}" for on, error in errors.items() if error is not None)
        return Section(
            f"Step times{where}, {source}",
            ("", *(name.removesuffix("_ms") for name in times)),
            rows,
            ["Attention includes its projections, the head and the small kernels."]
            * ("attention_ms" in times)
            + [f"On the data that it was fitted to, its median error is {known}."] * bool(known),
        )


def _load(row: Row) -> str:
    return f"{figure(row['rate'])}/s" if pd.isna(row["concurrency"]) else count(row["concurrency"], "client")


def _point(row: Row) -> tuple[str, ...]:
    def ranged(name: str) -> str:
        value, low, high = (row[f"{name}{end}_ms"] for end in ("", "_low", "_high"))
        if pd.isna(value):
            return "-"
        return f"{milliseconds(value)} ({low / value - 1:+.0%} {high / value - 1:+.0%})"

    ttft = "overloaded" if row["overloaded"] else ranged("ttft")
    tokens, met = figure(row["tokens_per_gpu_s"]), f"{row['attainment']:.0%}"
    return _load(row) + " *" * bool(row["extrapolated"]), ttft, ranged("tpot"), tokens, met


def _goodput(row: Row) -> tuple[str, ...]:
    gain = "now" if row["baseline"] else "" if pd.isna(row["speedup"]) else f"{row['speedup']:.2f}x"
    marks = "*" * bool(row["extrapolated"]) + "?" * (not row["counted"])
    return figure(row["goodput"]), f"{figure(row['low'])}-{figure(row['high'])}", gain, marks


def _beyond(rows: pd.DataFrame) -> Iterator[str]:
    if ways := dict.fromkeys(way for each in rows.extrapolated.dropna() for way in each):
        yield f"* extrapolated beyond what was measured: {', '.join(ways)}"
