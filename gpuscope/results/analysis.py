"""The diagnosis of one recording."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd

from gpuscope.advice.advisor import Combination, Recommendation, advise
from gpuscope.advice.diagnosis import Diagnosis, Proposal
from gpuscope.analysis.collectives import Collectives, summarise_collectives
from gpuscope.analysis.efficiency.frames import part_frame, role_frame, touched_frame
from gpuscope.analysis.efficiency.model import Efficiency
from gpuscope.analysis.frames import frame, without_times
from gpuscope.analysis.health import check_window
from gpuscope.analysis.imbalance import imbalance_by_layer
from gpuscope.analysis.launches import Launches
from gpuscope.analysis.pipeline import Pipeline, find_pipeline
from gpuscope.analysis.routing import Routing
from gpuscope.analysis.server_check import ServerCheck, check_against, server_findings
from gpuscope.analysis.telemetry_summary import Telemetry, telemetry_in
from gpuscope.analysis.window import Idle
from gpuscope.deployment.summary import described
from gpuscope.readers.inputs.metrics import ServerMetrics
from gpuscope.replay.blame import PathSummary
from gpuscope.replay.breakdown import (
    Breakdown,
    batch_frame,
    break_down,
    break_down_phases,
    phase_frame,
    unexplained_findings,
    verdict_findings,
)
from gpuscope.replay.edges import Cause
from gpuscope.replay.headroom import steps_at_floors
from gpuscope.replay.outliers import outlier_findings, outlier_frame
from gpuscope.replay.pace import StepPaths
from gpuscope.replay.path import Path, critical_path
from gpuscope.replay.pieces import path_frame
from gpuscope.replay.predict import Predictor
from gpuscope.replay.sharing import Sharing, sharing_in
from gpuscope.replay.stages import stage_frame
from gpuscope.results.data import analysis_data
from gpuscope.results.loading import Paths, recorded
from gpuscope.results.recording import Recording, health_frame, job_of, metrics_of, predictor_for
from gpuscope.results.serving import Serving, serving_of
from gpuscope.trace import MISSING


def _empty() -> pd.DataFrame:
    return pd.DataFrame()


@dataclass(frozen=True, eq=False)
class Workings:
    """What an analysis was drawn from, for the reports and the dashboard."""

    predictor: Predictor
    path: Path  # as recorded
    proposals: tuple[Proposal, ...]
    efficiency: Efficiency


@dataclass(frozen=True, eq=False, repr=False)
class Analysis:
    """What `gpuscope.analyze` returns. With no device work, or none with usable times, it has no figures."""

    recording: Recording
    window: str
    _: KW_ONLY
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
    plan: Combination | None = None
    within_noise: dict[str, float] = field(default_factory=dict)
    outliers: pd.DataFrame = field(default_factory=_empty)
    efficiency: pd.DataFrame = field(default_factory=_empty)
    parts: pd.DataFrame = field(default_factory=_empty)
    experts_touched: pd.DataFrame = field(default_factory=_empty)
    efficiency_assumptions: tuple[str, ...] = ()
    stages: pd.DataFrame = field(default_factory=_empty)
    _workings: Workings | None = None

    @property
    def steps(self) -> pd.DataFrame:
        return self.recording.steps

    @property
    def deployment(self) -> dict[str, Any]:
        """As under that key in the JSON."""
        return described(job_of(self.recording).deployment)

    @cached_property
    def server(self) -> ServerMetrics | None:
        """What the engine's own metrics say."""
        return _server(self.recording)

    @cached_property
    def server_check(self) -> ServerCheck | None:
        return check_against(self.server, self.phases)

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
        return self._workings.predictor.window.idle if self._workings else None

    @cached_property
    def pipeline(self) -> Pipeline | None:
        job = job_of(self.recording)
        return find_pipeline(self._workings.predictor.window, job.matching) if self._workings else None

    @cached_property
    def advice(self) -> pd.DataFrame:
        """The recommendations as a frame."""
        columns = "kind title speedup low high phase baseline_step_ns predicted_step_ns fix role needs_code"
        return frame([vars(each) for each in self.recommendations], columns)

    @cached_property
    def path(self) -> pd.DataFrame:
        """The critical path, piece by piece. `op` and `step` are rows of the recording's frames."""
        timeline = job_of(self.recording).timeline
        if not self._workings:
            return path_frame(timeline, Path.of(), MISSING)
        return path_frame(timeline, self._workings.path, self._workings.predictor.window.lead)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return analysis_data(self)

    def _repr_html_(self) -> str:
        from gpuscope.dashboards.notebook import analysis_html

        return analysis_html(self)

    def __repr__(self) -> str:
        from gpuscope.render.analysis import report
        from gpuscope.render.terminal import as_text

        return as_text(report(self))


def workings_of(analysis: Analysis) -> Workings | None:
    """None where the analysis has no figures."""
    return analysis._workings  # noqa: SLF001


def proposals_of(analysis: Analysis) -> tuple[Proposal, ...]:
    workings = workings_of(analysis)
    return workings.proposals if workings else ()


def _server(recording: Recording) -> ServerMetrics | None:
    if not (metrics := metrics_of(recording)):
        return None
    from gpuscope.serving.overlap import untangled  # it brings the planner

    return untangled(metrics, job_of(recording).deployment)


def analyze(source: Paths | Recording, *, window: str = "steps") -> Analysis:
    """Find where the time goes and what to change. `window` is "steps", or "all" for first op to last."""
    recording = recorded(source)
    job = job_of(recording)
    if job.idle or not len(job.timeline.ops):
        return Analysis(recording, window, health=recording.health)
    predictor = predictor_for(recording, window, as_stamped=True)
    if not job.timed:
        phases = without_times(phase_frame(predictor.window, {}, {}))
        return Analysis(recording, window, health=recording.health, phases=phases)
    chosen, timeline = predictor.window, job.timeline
    path, steady = critical_path(job.graph, job.graph.recorded, chosen), StepPaths(predictor)
    collectives = summarise_collectives(timeline, job.matching, chosen.ops, job.gpu_of)
    diagnosis = Diagnosis(predictor, path, steady, collectives)
    efficiency, best = diagnosis.efficiency, diagnosis.best
    with ThreadPoolExecutor(1, "gpuscope-advise") as pool:
        advising = pool.submit(advise, diagnosis)
        total = break_down(chosen, path, steady.pace())
        by_phase, unprofiled = break_down_phases(steady, path, total)
        outliers = outlier_frame(
            job.graph, [] if chosen.whole else list(dict.fromkeys(chosen.by_phase.values()))
        )
        sharing = sharing_in(job, chosen, path, diagnosis.running_ns)
        clusters = job.matching.clusters if collectives.matched else None
        telemetry = telemetry_in(job.side, chosen, job.host_clocks, clusters)
        at_floors = steps_at_floors(predictor, efficiency)
        stages = stage_frame(steady, diagnosis.stages)
        advice = advising.result()
    phases = phase_frame(chosen, by_phase, unprofiled)
    doubts = [
        *check_window(chosen),
        *efficiency.findings,
        *outlier_findings(outliers),
        *verdict_findings(by_phase or {"unknown": total}),
        *(telemetry.findings if telemetry else ()),
        *unexplained_findings(diagnosis.share(Cause.UNEXPLAINED)),
        *server_findings(check_against(_server(recording), phases)),
    ]
    findings = [*job.findings(), *((None, job.fitted(finding)) for finding in doubts)]
    return Analysis(
        recording,
        "all" if chosen.whole else "steps",
        health=health_frame(findings),
        phases=phases,
        batches=batch_frame(chosen),
        total=total,
        by_phase=by_phase,
        collectives=diagnosis.collectives,
        imbalance=imbalance_by_layer(chosen, diagnosis.layer_runs),
        sharing=sharing,
        serving=serving_of(diagnosis.stalls, advice.recommendations) if diagnosis.stalls else None,
        telemetry=telemetry,
        routing=diagnosis.routing,
        recommendations=advice.recommendations,
        plan=advice.plan,
        within_noise=advice.within_noise,
        outliers=outliers,
        efficiency=role_frame(efficiency, at_floors, best),
        parts=part_frame(efficiency),
        experts_touched=touched_frame(efficiency),
        efficiency_assumptions=efficiency.assumptions,
        stages=stages,
        _workings=Workings(predictor, path, advice.proposals, efficiency),
    )
