"""The diagnosis of one recording."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import pandas as pd

from gpuscope.advice.advisor import Plan, Recommendation, advise
from gpuscope.advice.case import Case, Proposal
from gpuscope.analysis.arrays import at
from gpuscope.analysis.collectives import Collectives, summarise_collectives
from gpuscope.analysis.frames import frame, nullable, texts, without_times
from gpuscope.analysis.health import check_window
from gpuscope.analysis.imbalance import imbalance_by_layer
from gpuscope.analysis.launches import Launches
from gpuscope.analysis.pipeline import Pipeline, find_pipeline
from gpuscope.analysis.timeline import Phase
from gpuscope.analysis.window import Idle
from gpuscope.replay.blame import PathSummary
from gpuscope.replay.edges import CAUSES, Cause, Link
from gpuscope.replay.pace import find_pace, step_paths, stretches_of, typical_steps
from gpuscope.replay.path import Path, critical_path
from gpuscope.replay.predict import Predictor, StepRange
from gpuscope.results.breakdown import Breakdown, batch_frame, break_down, phase_frame
from gpuscope.results.loading import Paths, recorded
from gpuscope.results.outliers import outlier_findings, outlier_frame
from gpuscope.results.recording import Recording, health_frame
from gpuscope.results.routing import Routing, routing_in
from gpuscope.results.serving import Serving, serving_in
from gpuscope.results.sharing import Sharing, sharing_in
from gpuscope.results.telemetry import Telemetry, telemetry_in
from gpuscope.trace import Finding
from gpuscope.units import percent, step_name

_MOST_UNEXPLAINED = 0.1


def _empty() -> pd.DataFrame:
    return pd.DataFrame()


@dataclass(frozen=True, eq=False, repr=False)
class Analysis:
    """What `gpuscope.analyze` returns. With no device work, or none with usable times, it has no figures."""

    recording: Recording
    window: str
    health: pd.DataFrame
    phases: pd.DataFrame = field(default_factory=_empty)
    batches: pd.DataFrame = field(default_factory=_empty)
    total: Breakdown | None = None
    by_phase: dict[str, Breakdown] = field(default_factory=dict)
    collectives: Collectives | None = None
    imbalance: pd.DataFrame = field(default_factory=_empty)
    sharing: Sharing | None = None
    serving: Serving | None = None
    telemetry: Telemetry | None = None
    routing: Routing | None = None
    recommendations: tuple[Recommendation, ...] = ()
    plan: Plan | None = None
    within_noise: dict[str, float] = field(default_factory=dict)
    outliers: pd.DataFrame = field(default_factory=_empty)
    _path: Path = field(default_factory=Path.of)
    _proposals: tuple[Proposal, ...] = ()
    _predictor: Predictor | None = None

    @property
    def steps(self) -> pd.DataFrame:
        return self.recording.steps

    @property
    def devices(self) -> pd.DataFrame:
        return self.total.devices if self.total else _empty()

    @property
    def overlap(self) -> pd.DataFrame:
        return self.total.overlap if self.total else _empty()

    @property
    def critical_path(self) -> PathSummary | None:
        return self.total.critical_path if self.total else None

    @property
    def launches(self) -> Launches | None:
        return self.total.launches if self.total else None

    @cached_property
    def idle(self) -> Idle | None:
        return self._predictor.window.idle if self._predictor else None

    @cached_property
    def pipeline(self) -> Pipeline | None:
        model = self.recording._model
        return find_pipeline(self._predictor.window, model.matching) if self._predictor else None

    @cached_property
    def advice(self) -> pd.DataFrame:
        """The recommendations as a frame."""
        columns = "kind title speedup low high phase baseline_step_ns predicted_step_ns fix"
        return frame([vars(each) for each in self.recommendations], columns)

    @cached_property
    def path(self) -> pd.DataFrame:
        """The critical path, piece by piece. `op` is a row of `recording.ops`."""
        path, timeline = self._path, self.recording._model.timeline
        return pd.DataFrame(
            {
                "start_ns": path.start,
                "duration_ns": path.end - path.start,
                "rank": nullable(path.rank),
                "cause": texts([str(cause) for cause in CAUSES], path.cause),
                "edge": texts([link.name.lower() for link in Link], path.link),
                "op": nullable(path.op),
                "name": texts([name or "" for name in timeline.short_names], at(timeline.ops.name, path.op)),
                "call": texts(timeline.strings, at(timeline.calls.name, path.call)),
            }
        )

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        from gpuscope.render.data import analysis_data

        return analysis_data(self)

    def _repr_html_(self) -> str:
        from gpuscope.dashboards.notebook import analysis_html

        return analysis_html(self)

    def __repr__(self) -> str:
        from gpuscope.render.analysis import report
        from gpuscope.render.terminal import as_text

        return as_text(report(self))


def analyze(source: Paths | Recording, *, window: str = "steps") -> Analysis:
    """Find where the time goes and what to change. `window` is "steps", or "all" for first op to last."""
    recording = recorded(source)
    model = recording._model
    if not len(model.timeline.ops):
        return Analysis(recording, window, recording.health)
    predictor = recording._predictor(window, as_stamped=True)
    if not model.timed:
        return Analysis(
            recording, window, recording.health, without_times(phase_frame(predictor.window, {}, {}))
        )
    chosen, timeline = predictor.window, model.timeline
    trace = partial(critical_path, model.graph, model.graph.recorded)
    path, steady = trace(chosen), step_paths(predictor)
    typical = steady.clipped(stretches_of(predictor, typical_steps(predictor)))
    collectives = summarise_collectives(timeline, model.matching, chosen.ops, model.rules)
    case = Case(model, chosen, path, typical, collectives)
    inputs = case, predictor, recording.environment
    with ThreadPoolExecutor(1, "gpuscope-advise") as pool:
        advising = pool.submit(advise, case, predictor)
        total = break_down(chosen, path, find_pace(predictor, steady))
        by_phase: dict[str, Breakdown] = {}
        unprofiled: dict[Phase, StepRange] = {}
        windows = list({id(own): own for own in (chosen, *chosen.by_phase.values())}.values())
        for own in windows:
            timer = predictor if own is chosen else replace(predictor, window=own)
            phases = [phase for phase, each in chosen.by_phase.items() if each is own]
            ranges = timer.step_ranges((), timer.baseline, timer.recorded)
            unprofiled |= {phase: ranges[phase] for phase in phases}
            if len(chosen.by_phase) == 1 and not chosen.whole:
                by_phase = {str(phases[0]): total}
            elif not chosen.whole:
                paths = (path, steady) if own is chosen else (trace(own), step_paths(timer))
                for phase in phases:
                    by_phase[str(phase)] = break_down(own, paths[0], find_pace(timer, paths[1], phase), phase)
        outliers = outlier_frame(model.graph, [] if chosen.whole else windows)
        sharing, serving, telemetry = sharing_in(*inputs), serving_in(*inputs), telemetry_in(*inputs)
        advice = advising.result()
    layout = [serving.recommendation] if serving and serving.recommendation else []
    doubts = [
        *check_window(chosen),
        *outlier_findings(outliers),
        *_contradictions(by_phase or {"unknown": total}),
        *(telemetry.findings if telemetry else ()),
    ]
    findings = [*model.findings(), *((None, finding) for finding in doubts)]
    if (share := case.share(Cause.UNEXPLAINED)) > _MOST_UNEXPLAINED:
        findings.append((None, _unexplained(share)))
    return Analysis(
        recording,
        "all" if chosen.whole else "steps",
        health_frame(findings),
        phase_frame(chosen, by_phase, unprofiled),
        batch_frame(chosen),
        total,
        by_phase,
        case.collectives,
        imbalance_by_layer(chosen, case.turn),
        sharing,
        serving,
        telemetry,
        routing_in(*inputs),
        tuple(sorted((*advice.recommendations, *layout), key=lambda each: -each.speedup)),
        advice.plan,
        advice.within_noise,
        outliers,
        path,
        advice.proposals,
        predictor,
    )


def _contradictions(parts: dict[str, Breakdown]) -> Iterator[Finding]:
    for phase, part in parts.items():
        if busy := part._pace.contradicted:
            yield Finding(
                "path_disagrees",
                f"The critical path of a {step_name(phase)} runs through the host, yet the GPU is busy for "
                f"{percent(busy)} of it. Either the host waits for something that left no record, or the two "
                "are evenly matched. So there is no verdict, and gains from faster kernels may be too low.",
                "Record every rank, with Python stacks, which show where a thread waits.",
            )


def _unexplained(share: float) -> Finding:
    return Finding(
        "unexplained_time",
        f"Nothing in the trace explains {percent(share)} of the critical path. Kernels may be missing, or "
        "another process may have held the GPU. Predictions leave that time as it is.",
        "Record whole steps, with CPU and CUDA activity, on a GPU that nothing else uses.",
    )
