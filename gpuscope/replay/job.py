"""A job's timeline together with its dependency graph."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike

from gpuscope.analysis.alignment import shift_clocks
from gpuscope.analysis.build import build_timeline, join
from gpuscope.analysis.clock import Clock
from gpuscope.analysis.collectives import check_fused_kernels
from gpuscope.analysis.cpu import cpu_lanes
from gpuscope.analysis.deployment import check_deployment, deployment_in_trace
from gpuscope.analysis.health import check_job
from gpuscope.analysis.matching import Matching, match_collectives
from gpuscope.analysis.model_check import against_model
from gpuscope.analysis.pipeline import check_stages
from gpuscope.analysis.remedies import fitted
from gpuscope.analysis.served import NO_REQUESTS, check_served
from gpuscope.analysis.stamps import Stamps, mend_stamps
from gpuscope.analysis.timeline import Timeline
from gpuscope.deployment.deployment import Deployment
from gpuscope.errors import InputError
from gpuscope.replay.dependencies import Dependencies, find_dependencies
from gpuscope.replay.graph import Graph, assemble
from gpuscope.rules import Gpu, Rules
from gpuscope.side_format import MachineCosts
from gpuscope.trace import Finding, Trace
from gpuscope.trace.side import SideTables


@dataclass(frozen=True, eq=False)
class TracedRank:
    """All that the cross-rank step needs of one rank."""

    timeline: Timeline
    dependencies: Dependencies
    stamps: Stamps


@dataclass(frozen=True, eq=False)
class TracedJob:
    timeline: Timeline
    matching: Matching
    graph: Graph
    rules: Rules
    job_findings: tuple[Finding, ...]
    side: SideTables
    stamps: dict[int, Stamps]
    said: Deployment = field(default_factory=Deployment)  # by options, run.json and a config

    @cached_property
    def deployment(self) -> Deployment:
        return self.said.as_traced(deployment_in_trace(self.timeline, self.matching, self.rules))

    @cached_property
    def conflicts(self) -> list[Finding]:
        """Where the trace contradicts what was said of it."""
        return check_deployment(self.said, self.timeline, self.matching, self.rules)

    @cached_property
    def served(self) -> list[Finding]:
        return list(check_served(self.said, self.timeline))

    @property
    def idle(self) -> bool:
        return any(finding.code == NO_REQUESTS for finding in self.served)

    def check_config(self, config: str | PathLike[str]) -> None:
        """Refuses the model that this file gave, if the trace cannot be of it."""
        model, layout = self.said.model.value, self.deployment.parallel.known
        if model and (cause := against_model(model.shape, layout, self.timeline)):
            remedy = "Give the config of the model that was recorded, and its layout with --parallel."
            raise InputError(config, cause, remedy)

    def gpu_of(self, op: int) -> Gpu | None:
        """The deployment's. A job on several kinds of GPU has none, and then it is the op's own."""
        return self.deployment.gpu.value or self.rules.gpu_of(self.timeline.device(op))

    @property
    def timed(self) -> bool:
        """Whether the device's times can be believed."""
        return all(each.usable for each in self.stamps.values())

    @property
    def host_clocks(self) -> dict[int, Clock]:
        """From each rank's host times, as side tables have them, to the timeline's."""
        return {rank: each.host_clock.then(self.matching.clocks[rank]) for rank, each in self.stamps.items()}

    def findings(self) -> Iterator[tuple[int | None, Finding]]:
        """Each with its rank, if it is about one."""
        return ((rank, self.fitted(each, rank)) for rank, each in self._found())

    def _found(self) -> list[tuple[int | None, Finding]]:
        found: list[tuple[int | None, Finding]] = [(None, each) for each in (*self.conflicts, *self.served)]
        found += [(None, finding) for finding in self.job_findings]
        # With no requests, the ranks' own findings would only blame the recording for the lack of work.
        if not self.idle:
            found += [(rank, each) for rank, own in self.timeline.processes.items() for each in own.findings]
        return found

    def fitted(self, finding: Finding, rank: int | None = None) -> Finding:
        """With a remedy for the profiler that was used."""
        processes = self.timeline.processes
        return fitted(finding, processes.values() if rank is None else [processes[rank]])

    @property
    def legible(self) -> bool:
        """Whether enough of the device's work and waits is known for a verdict and advice."""
        return not (self.doubts("most_kernels_missing") or self.doubts("other_device"))

    def doubts(self, code: str) -> bool:
        return any(finding.code == code for _, finding in self._found())


def build_rank(
    trace: Trace, rules: Rules, on_cpu: bool = False, measured: MachineCosts | None = None
) -> TracedRank:
    """`on_cpu` is for the whole job to decide: a GPU server's front end has no kernels either."""
    trace, stamps = (cpu_lanes(trace), Stamps()) if on_cpu else mend_stamps(trace, rules)
    timeline = build_timeline(trace, rules)
    return TracedRank(timeline, find_dependencies(trace, timeline, measured), stamps)


def build_job(
    ranks: Iterable[TracedRank],
    rules: Rules,
    findings: Sequence[Finding] = (),
    side: SideTables | None = None,
) -> TracedJob:
    """Given an iterator that lets go of the ranks, their own timelines are freed before the graph is made."""
    timelines, dependencies, stamps = map(
        list, zip(*((r.timeline, r.dependencies, r.stamps) for r in ranks), strict=True)
    )
    timeline = join(timelines)
    matching = match_collectives(timeline)
    timeline = shift_clocks(timeline, matching)
    graph = assemble(dependencies, timeline, matching)
    found = (*findings, *check_job(timeline, matching.clusters), *check_fused_kernels(timeline, matching))
    found += tuple(check_stages(timeline))
    by_rank = dict(zip(timeline.processes, stamps, strict=True))
    return TracedJob(timeline, matching, graph, rules, found, side or SideTables(), by_rank)
