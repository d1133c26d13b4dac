"""What the rules look at, and what they hand back."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from gpuscope.analysis.arrays import at, groups, sum_by
from gpuscope.analysis.collectives import Collectives
from gpuscope.analysis.efficiency.best import Best, find_best
from gpuscope.analysis.efficiency.measure import measure_efficiency
from gpuscope.analysis.efficiency.model import Efficiency
from gpuscope.analysis.imbalance import LayerRuns, find_layer_runs
from gpuscope.analysis.routing import Routing, summarise_routing
from gpuscope.analysis.setup import kernel_facts, setup_facts
from gpuscope.analysis.stages import stage_lane
from gpuscope.analysis.timeline import PHASES, Lane, Phase, Timeline
from gpuscope.analysis.window import Window
from gpuscope.deployment.deployment import Deployment
from gpuscope.replay.costs import Edit
from gpuscope.replay.edges import Cause
from gpuscope.replay.edits.grouping import Loops, find_loops
from gpuscope.replay.job import TracedJob
from gpuscope.replay.pace import StepPaths
from gpuscope.replay.path import Path
from gpuscope.replay.predict import Predictor
from gpuscope.rules.choosing import Facts, Fix, Value
from gpuscope.serving.disaggregation import Estimate
from gpuscope.serving.stalls import Stalls, find_stalls, serves
from gpuscope.serving.steps import WorkerSteps, worker_steps
from gpuscope.trace import MISSING, Ints, Mask
from gpuscope.units import count, percent, step_name


@dataclass(frozen=True, eq=False)
class Proposal:
    kind: str
    title: str
    edit: Edit
    evidence: list[str]
    fix: Fix | None
    ops: Ints  # where in the trace to look
    places: tuple[Ints, ...] = ()  # the same for each line of evidence, where they differ
    more: Mapping[str, Ints] = field(default_factory=dict)  # by title, places that no line lists
    replaces: tuple[str, ...] = ()  # kinds of advice whose evidence this explains better
    rules_out: tuple[str, ...] = ()  # the same, even where this change itself gains nothing
    role: str | None = None  # that it acts on most; by default, that of `ops`
    caveats: tuple[str, ...] = ()
    swaps: bool = False  # it puts other kernels in place of `ops`, so two that share ops are alternatives
    brings: Mapping[str, Value] = field(default_factory=dict)  # facts that then hold
    removes: Mask | None = None  # the calls that it takes away, which then end no graph
    weights: str | None = None  # the format, where the change is that of `--to-precision`

    @property
    def all_ops(self) -> Ints:
        return np.concatenate([self.ops, *self.places, *self.more.values()])


@dataclass(frozen=True)
class EstimatedChange:
    """A change that no edit can express, so its rule works out the gain. It joins no plan."""

    kind: str
    title: str
    gain: Estimate
    evidence: tuple[str, ...]
    assumptions: tuple[str, ...]
    caveats: tuple[str, ...]
    fix: Fix | None
    role: str | None = None
    steps: tuple[str | None, int | None, int | None] = (
        None,
        None,
        None,
    )  # a phase, before and after


@dataclass(frozen=True, eq=False)
class Diagnosis:
    predictor: Predictor
    path: Path  # as recorded
    steady: StepPaths
    collectives: Collectives

    @property
    def job(self) -> TracedJob:
        return self.predictor.job

    @property
    def deployment(self) -> Deployment:
        return self.job.deployment

    @property
    def window(self) -> Window:
        return self.predictor.window

    @property
    def timeline(self) -> Timeline:
        return self.job.timeline

    @cached_property
    def typical(self) -> Path:
        """Of typical steps, without the profiler. Shares are of this one."""
        return self.steady.typical()

    @cached_property
    def loops(self) -> Loops:
        return find_loops(self.job)

    @cached_property
    def layer_runs(self) -> LayerRuns:
        return find_layer_runs(self.window, self.job.matching)

    @cached_property
    def worker_steps(self) -> WorkerSteps:
        return worker_steps(self.predictor)

    @cached_property
    def stalls(self) -> Stalls | None:
        return find_stalls(self.job, self.window, self.worker_steps) if serves(self.window) else None

    @cached_property
    def efficiency(self) -> Efficiency:
        run_ns = self.job.graph.edges.lag[: len(self.timeline.ops)]
        return measure_efficiency(self.window, self.job.deployment, run_ns, self.routing)

    @cached_property
    def best(self) -> tuple[Best, ...]:
        return find_best(self.efficiency, self.job.deployment, self.timeline, self.job.rules)

    @cached_property
    def routing(self) -> Routing | None:
        routes = self.job.side.routes
        return summarise_routing(routes, self.window, self.job.host_clocks) if routes else None

    @cached_property
    def facts(self) -> Facts:
        """What fixes are chosen by, such as "vendor" and "moe_backend". One that is unknown is absent."""
        return setup_facts(self.timeline, self.deployment, self.job.rules)

    @cached_property
    def stages(self) -> Lane:
        return stage_lane(self.timeline)

    def fix(self, key: str, ops: Ints | None = None, **values: Value) -> Fix | None:
        """The first that applies. What `ops` show, such as their backend, stands for the whole trace's."""
        shown = {} if ops is None else kernel_facts(self.timeline, self.job.rules, ops)
        return self.job.rules.fix(key, {**self.facts, **shown}, **values)

    def batch_of(self, ops: Ints) -> dict[str, Value]:
        """The phase that most of them ran in and its usual tokens, as values for `fix`."""
        steps = self.timeline.ops.step[ops]
        phase = self.phase_of(steps)
        tokens = self.timeline.steps.tokens[steps[at(self.window.phase, steps) == PHASES.index(phase)]]
        tokens = tokens[tokens > 0]
        return {"phase": str(phase)} | ({"tokens": int(np.median(tokens))} if len(tokens) else {})

    def share(self, *causes: Cause) -> float:
        """Of the critical path."""
        ns = self.typical.end - self.typical.start
        return int(ns[np.isin(self.typical.cause, [cause.code for cause in causes])].sum()) / self._length

    def share_running(self, ops: Ints) -> float:
        return int(self.running_ns[ops].sum()) / self._length

    def on_path(self, ops: Ints, *causes: Cause) -> str:
        """The share of the ops' own running, or else of `causes`, in each phase that has those ops.

        Over all phases, a few long prefills would make all of decode look small.
        """

        def share(phase: Phase | None) -> str:
            path = self.steady.typical(phase)
            ns, codes = path.end - path.start, [cause.code for cause in causes]
            mine = np.isin(path.cause, codes) if causes else np.isin(path.running, ops)
            return percent(ns[mine].sum() / max(ns.sum(), 1))

        window = self.window
        phases = [phase for phase in window.phases if window.in_phase(phase)[ops].any()]
        if window.whole or len(window.phases) < 2 or not phases:
            return f"{share(None)} of the critical path"
        rest = "".join(f" and {share(phase)} in a {step_name(phase)}" for phase in phases[1:])
        return f"{share(phases[0])} of the critical path in a {step_name(phases[0])}{rest}"

    @cached_property
    def running_ns(self) -> Ints:
        """For each op, its own time on the critical path."""
        return sum_by(self.typical.running, self.typical.end - self.typical.start, len(self.timeline.ops))

    def in_window(self, ops: Ints) -> Ints:
        return ops[self.window.ops[ops]]

    def phase_of(self, steps: Ints) -> Phase:
        """The phase in which most of these rows of `timeline.steps` lie."""
        phases = self.window.phase[steps[steps != MISSING]]
        return PHASES[np.argmax(np.bincount(phases))] if len(phases) else Phase.UNKNOWN

    def each_step(self, steps: Ints, noun: str, plural: str | None = None) -> str:
        """Counts events, given each one's step: "48 launches a decode step"."""
        phase = self.phase_of(steps)
        mine = steps[at(self.window.phase, steps) == PHASES.index(phase)]
        if not len(mine):
            return count(len(steps), noun, plural)
        counts = np.unique(mine, return_counts=True)[1]
        name = "step" if phase == Phase.UNKNOWN else f"{phase} step"
        alike = int((self.window.phase == PHASES.index(phase)).sum())
        usual = count(round(float(np.median(counts))), noun, plural)
        where = f"per {name}" if 2 * len(counts) > alike else f"in {len(counts)} of {alike} {name}s"
        return f"{usual} {where}"

    def sites(self, calls: Ints, weights: Ints | None = None, most: int = 2) -> str:
        """The commonest places from which these calls were made."""
        table, text, found = self.timeline.calls, self.timeline.text, Counter[str]()
        for group in groups(table.operator[calls], table.frame[calls], table.name[calls]):
            call = calls[group[0]]
            site = text(table.operator[call]) or text(table.name[call]) or ""
            frame = text(table.frame[call])
            found[f"{site} at {frame}" if frame else site] += (
                len(group) if weights is None else weights[group].sum()
            )
        return "; ".join(site for site, _ in found.most_common(most))

    def kernels(self, ops: Ints, most: int = 2) -> str:
        """The names of those that weigh most on the critical path."""
        kernel, names = pd.factorize(self.timeline.ops.name[ops])
        heaviest = np.argsort(-sum_by(kernel, self.running_ns[ops], len(names)), kind="stable")[:most]
        return ", ".join(self.timeline.short_names[names[heaviest]]) + ", ..." * (len(names) > most)

    @cached_property
    def _length(self) -> int:
        return max(int((self.typical.end - self.typical.start).sum()), 1)
