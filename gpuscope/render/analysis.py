"""The report: one screen with the verdict, the headroom and the first change, or else everything."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pandas as pd
from rich.console import RenderableType

from gpuscope.analysis.devices import working_devices
from gpuscope.render.advice import advice, first_change
from gpuscope.render.deployment import deployed, deployment_facts
from gpuscope.render.details import details
from gpuscope.render.efficiency import efficiency, headroom, offer_config
from gpuscope.render.gaps import about_bubbles, idle, pipeline
from gpuscope.render.health import MINOR, doubts, label
from gpuscope.render.overheads import communication, launches, peers
from gpuscope.render.path import causes, shares
from gpuscope.render.routing import routing
from gpuscope.render.server import engine_step, server_metrics
from gpuscope.render.serving import answer, serving
from gpuscope.render.sharing import sharing
from gpuscope.render.stages import between_passes, stages
from gpuscope.render.telemetry import telemetry
from gpuscope.render.terminal import heading, paragraph, table, text
from gpuscope.replay.breakdown import pace_of
from gpuscope.results.recording import is_traced, job_of
from gpuscope.units import count, duration, percent, step_name

if TYPE_CHECKING:
    from gpuscope.replay.breakdown import Breakdown
    from gpuscope.results.analysis import Analysis

_PROFILER_MATTERS = 0.1
_CLOSE = 0.8
_CAUSES = {
    "compute": ("compute", "sm_wait"),
    "communication": ("communication", "peer_wait"),
    "host": ("host", "launch"),
    "launch": ("host", "launch"),
    "copy": ("memory",),
}
# "Compute-bound" would be read as a roofline verdict, and these kernels may well wait for memory.
_VERDICTS = {
    "compute": "The GPU's kernels set the pace{of}: they are {share} of the critical path",
    "communication": "{it} is communication-bound: transfers and waits are {share} of the critical path",
    "host": "{it} is host-bound: the host and its launches are {share} of the critical path",
    "launch": "{it} is launch-bound: launches and the host are {share} of the critical path",
    "copy": "{it} is copy-bound: memory copies are {share} of the critical path",
}
_NO_VERDICT = {
    "most_kernels_missing": "Most kernels are missing",
    "other_device": "This device's waits are not understood",
    "path_disagrees": "The path and the GPU disagree",
    "missing_stages": "The host may be waiting for a pipeline stage that is out of view",
}
_ON_CPU = {
    "compute": "The pace{of} is set by torch's ops: they are {share} of the critical path",
    "host": "{it} is host-bound: Python is {share} of the critical path",
}


def report(analysis: "Analysis", detailed: bool = False) -> Iterator[RenderableType]:
    recording = analysis.recording
    tag = label(recording.synthetic, recording.on_cpu)
    if analysis.total is None:
        yield text(tag + no_verdict(analysis), "bold")
        yield from deployed(analysis.deployment)
        yield from doubts(analysis.health, len(recording.ranks), detailed)
        yield from server_metrics(analysis.server)
        return
    for phase in analysis.by_phase or [None]:
        yield text(tag + verdict(analysis, phase), "bold")
    yield from engine_step(analysis)
    yield from _everything(analysis) if detailed else _screen(analysis)


def _screen(analysis: "Analysis") -> Iterator[RenderableType]:
    yield from (text(line, "dim") for line in _setting(analysis))
    yield from idle(analysis)
    yield heading("On the critical path, without the profiler")
    rows = [(phase, shares(part)) for phase, part in _paths(analysis).items()]
    if any(part.unprofiled_path.bound == "communication" for part in _paths(analysis).values()):
        rows += [row for row in peers(analysis) if row[0] == "late rank"]
    rows += [("bubbles", about_bubbles(analysis.pipeline))] if analysis.pipeline else []
    yield table("lw", rows) if len(rows) > 1 else paragraph(rows[0][1])
    yield from between_passes(analysis)
    yield from offer_config(analysis)
    yield from headroom(analysis)
    if analysis.sharing and len(analysis.sharing.processes):
        yield from sharing(analysis, False)
    yield from first_change(analysis)
    if (found := analysis.serving) and found.replicas:
        yield paragraph(answer(analysis, found), "Fuse or disaggregate? ")
    minor = analysis.health["code"].isin(_minor_findings(analysis))
    yield from doubts(analysis.health[~minor], len(analysis.recording.ranks))
    sections = {
        "routing": routing(analysis),
        "sharing": sharing(analysis, False),
        "telemetry": telemetry(analysis),
        "metrics": server_metrics(analysis.server),
    }
    more = ["every change"] * (len(analysis.recommendations) > 1) + ["stages"] * bool(len(analysis.stages))
    more += ["ops", "host time"] if analysis.recording.on_cpu else ["kernels", "launches"]
    more += ["ranks"] * any(peers(analysis))
    more += [name for name, section in sections.items() if list(section)]
    notes = analysis.health["code"][minor].nunique()
    more += [f"{count(notes, 'note')} on the recording"] * bool(notes)
    yield text(f"Add --details for {', '.join(more[:-1])} and {more[-1]}.", "dim")


def _minor_findings(analysis: "Analysis") -> set[str]:
    """Stacks put a verdict in doubt only where the host matters, and a close call already says so."""
    paths = _paths(analysis).values()
    on_host = [sum(part.critical_path.cause_ns[cause] for cause in _CAUSES["host"]) for part in paths]
    slowed = any(
        ns > _PROFILER_MATTERS * part.critical_path.length_ns for ns, part in zip(on_host, paths, strict=True)
    )
    said = "close_verdict" in set(analysis.health["code"])
    return MINOR | (set() if slowed and not said else {"stack_tracing"})


def _everything(analysis: "Analysis") -> Iterator[RenderableType]:
    if first := next(iter(analysis.recommendations), None):
        gain = f"{first.speedup:.2f}x"
        if first.lengthens_step:
            gain += " in tokens a second"
        elif len(_paths(analysis)) > 1 and first.phase and first.baseline_step_ns and first.predicted_step_ns:
            own = first.baseline_step_ns / first.predicted_step_ns
            gain += f" in all, and {own:.2f}x on a {step_name(first.phase)}"
        yield text(f"First change: {first.title}, for a predicted {gain}.", "bold green")
    yield text(subject(analysis), "dim")
    yield from deployed(analysis.deployment)
    yield from offer_config(analysis)
    yield from idle(analysis)
    yield from doubts(analysis.health, len(analysis.recording.ranks), every=True)
    by_step = analysis.window != "all"
    for phase, part in _paths(analysis).items():
        yield heading(f"Critical path of {f'a {step_name(phase)}' if by_step else 'the trace'}")
        yield causes(part, by_step)
        each = (
            max(part.rank_steps, 1)
            if by_step
            else int(part.devices.groupby("rank")["busy_ns"].agg(working_devices).sum())
        )
        if rows := [*launches(part, each), *communication(part, each)]:
            yield text("")
            yield table("lw", rows)
        yield from stages(analysis, phase)
    yield from efficiency(analysis)
    if rows := list(peers(analysis)):
        yield heading("Across ranks")
        yield table("lw", rows)
    yield from (*pipeline(analysis), *routing(analysis), *sharing(analysis, True))
    yield from server_metrics(analysis.server)
    yield from (*serving(analysis), *telemetry(analysis), *advice(analysis), *details(analysis))


def _paths(analysis: "Analysis") -> dict[str, "Breakdown"]:
    assert analysis.total
    return {"unknown": analysis.total} if analysis.window == "all" else analysis.by_phase


def _setting(analysis: "Analysis") -> list[str]:
    """The deployment and the steps."""
    devices = len(analysis.devices)
    gpu = analysis.deployment["gpu"]
    facts = deployment_facts(analysis.deployment | {"gpu": gpu and f"{devices} x " * (devices > 1) + gpu})
    facts += [] if gpu else [_devices(analysis)]
    steps = [
        count(phase["steps"], step_name(phase["phase"]))
        + (f" of {count(phase['tokens'], 'token')}" if pd.notna(phase["tokens"]) else "")
        for phase in analysis.phases.to_dict("records")
    ]
    return [", ".join(facts), "; ".join(steps)] if len(steps) > 1 else ["; ".join([", ".join(facts), *steps])]


def no_verdict(analysis: "Analysis") -> str:
    if not is_traced(analysis.recording):
        return "No trace, so no verdict on where a step's time goes."
    if "no_requests" in set(analysis.health["code"]):
        return "No verdict: the server had no requests."
    if job_of(analysis.recording).timed:
        return "No verdict: the trace holds no GPU work."
    return "No verdict: the GPU's timestamps cannot be true."


def verdict(analysis: "Analysis", phase: str | None) -> str:
    """For one phase's step, or else for the whole window."""
    return f"{step_time(analysis, phase)} {pace(analysis, phase)}"


def step_time(analysis: "Analysis", phase: str | None) -> str:
    part = analysis.total if phase is None else analysis.by_phase[phase]
    assert part
    path = part.unprofiled_path
    name, recorded, unprofiled, doubt = "The trace", part.critical_path.length_ns, path.length_ns, ""
    for row in analysis.phases.to_dict("records"):
        if row["phase"] == phase:
            name, recorded, unprofiled = f"A {step_name(row['phase'])}", row["step_ns"], row["unprofiled_ns"]
            doubt = f" ({duration(row['unprofiled_low_ns'])} to {duration(row['unprofiled_high_ns'])})"
    takes = f"{name} takes {duration(recorded)} as recorded"
    return f"{takes}, and about {duration(unprofiled)} without the profiler{doubt}."


def pace(analysis: "Analysis", phase: str | None, name: str = "") -> str:
    """With the `name` of what it is about, the sentence can stand alone."""
    part = analysis.total if phase is None else analysis.by_phase[phase]
    assert part
    path = part.unprofiled_path
    if path.bound is None:
        codes = set(analysis.health["code"]) - (
            {"path_disagrees"} if not pace_of(part).contradicted else set()
        )
        why = next(
            (why for code, why in _NO_VERDICT.items() if code in codes), "Most of the time is unexplained"
        )
        return f"{why}, so there is no verdict{f' on {name}' * bool(name)}."
    share = sum(path.cause_ns[cause] for cause in _CAUSES[path.bound]) / path.length_ns
    why = (_VERDICTS | _ON_CPU if analysis.recording.on_cpu else _VERDICTS)[path.bound].format(
        share=percent(share), it=name.capitalize() or "It", of=f" of {name}" * bool(name)
    )
    others = {cause: ns for cause, ns in path.cause_ns.items() if cause not in _CAUSES[path.bound]}
    if (second := max(others.values()) / path.length_ns) > _CLOSE * share:
        why += f", with {max(others, key=others.__getitem__)} close behind at {percent(second)}"
    return f"{why}." + " That is a close call." * bool(pace_of(part).otherwise)


def _devices(analysis: "Analysis") -> str:
    names = analysis.devices["name"].fillna("GPU").value_counts()
    return ", ".join(f"{number} x {name}" if number > 1 else str(name) for name, number in names.items())


def subject(analysis: "Analysis") -> str:
    parts = [_devices(analysis)]
    for phase in analysis.phases.to_dict("records"):
        facts = [count(phase[key], key[:-1]) for key in ("tokens", "layers") if pd.notna(phase[key])]
        facts += [f"noise {percent(phase['noise'])}"] if pd.notna(phase["noise"]) else []
        parts.append(
            count(phase["steps"], step_name(phase["phase"])) + f" ({', '.join(facts)})" * bool(facts)
        )
    return "; ".join(parts)
