"""A change of batch, context, precision, layout or GPU, as an edit."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property

import numpy as np

from gpuscope.analysis.arrays import at, marked
from gpuscope.analysis.efficiency.model import Efficiency
from gpuscope.analysis.timeline import CallKind, Phase
from gpuscope.deployment.graphs import graph_size
from gpuscope.deployment.work import Work
from gpuscope.replay import assumptions
from gpuscope.replay.assumptions import Assumption
from gpuscope.replay.costs import Costs, Edit
from gpuscope.replay.edits.target.rescaling import Rescaled, Rescaling
from gpuscope.replay.edits.target.roofline import Load
from gpuscope.replay.edits.target.setting import Setting, Target
from gpuscope.replay.edits.target.tables import collectives_ns
from gpuscope.replay.job import TracedJob
from gpuscope.rules import Role
from gpuscope.trace import Ints


@dataclass(frozen=True, eq=False)
class Added:
    """Kernels that the trace lacks. The graph has no node for them, so they lengthen the ops beside them."""

    beside: Ints
    kernels: float  # for each of those ops
    ns: Assumption  # likewise
    step_ns: float
    by_table: bool = False


@dataclass(frozen=True, eq=False)
class Move:
    """The job's GPU and layout must be known. Phases with no token count stay as they are."""

    job: TracedJob
    efficiency: Efficiency
    target: Target

    @cached_property
    def phases(self) -> dict[Phase, Rescaling]:
        found = {}
        for phase in self.efficiency.batches:
            before = self.recorded(phase)
            found[phase] = Rescaling(
                self.job.timeline, self.efficiency, phase, before, self._moved(phase, before)
            )
        return found

    @cached_property
    def changed(self) -> list[Rescaled]:
        moved = (each for each in self.phases.values() if each.moves)
        return [part for each in moved for part in each.parts if part.changed]

    @cached_property
    def collectives(self) -> dict[Phase, Added]:
        """Those of kinds that the recorded layout does not need."""
        return {phase: added for phase, each in self.phases.items() if (added := _new_collectives(each))}

    def recorded(self, phase: Phase) -> Setting:
        step, gpu, batch = (
            self.efficiency.step_work,
            self.job.deployment.gpu.value,
            self.efficiency.batches[phase],
        )
        assert step and gpu
        steps, dp = self.job.timeline.steps, step.parallel.dp
        marks = steps.padded[steps.of_phase(phase) & (steps.requests == round(batch.decode.count / dp))]
        told = int(np.median(marks)) if len(marks) else 0
        size = told if told > 0 else self._graph_size(phase, batch.decode.count / dp)
        return Setting(step.model, step.parallel, gpu, batch, size * dp)

    def edit(self, assumption: str) -> Edit:
        def apply(costs: Costs) -> None:
            for each in self.changed:
                _rescale(costs, each)
            for added in self.collectives.values():
                _add(costs, added)
            for rescaling in self.phases.values():
                _serve_requests(costs, rescaling)

        return Edit(apply, assumption)

    def _moved(self, phase: Phase, before: Setting) -> Setting:
        target, batch = self.target, before.batch
        if batch.decode.count:
            count, context = target.batch or batch.decode.count, target.context or batch.decode.context
            batch = replace(batch, decode=replace(batch.decode, count=count, context=context))
        elif target.batch and not any(each.decode.count for each in self.efficiency.batches.values()):
            batch = replace(batch, prefill=replace(batch.prefill, count=target.batch))
        layout, padded = target.parallel or before.parallel, before.padded
        if (batch.decode.count, layout.dp) != (before.batch.decode.count, before.parallel.dp):
            padded = self._graph_size(phase, batch.decode.count / layout.dp) * layout.dp
        dealt = (batch.prefill.count, layout.dp) != (before.batch.prefill.count, before.parallel.dp)
        prompts = math.ceil(batch.prefill.count / layout.dp) * layout.dp if dealt and layout.dp > 1 else 0
        model = target.model(before.model)
        after = Setting(model, layout, target.gpu or before.gpu, batch, padded, prompts)
        # An unknown context is not equal to itself.
        same = np.array_equal(astuple(batch), astuple(before.batch), equal_nan=True)
        return before if same and after.deployed_as(before) else after

    def in_graphs(self, phase: Phase) -> bool:
        parts = self.efficiency.of(phase, Role.DENSE_GEMM, Role.EXPERT_GEMM)
        graphed = self.job.timeline.launched_by(CallKind.GRAPH_LAUNCH)
        return any(graphed[part.ops].mean() > 0.5 for part in parts)

    def _graph_size(self, phase: Phase, requests: float) -> int:
        if phase in (Phase.DECODE, Phase.VERIFY) and requests and self.in_graphs(phase):
            return graph_size(requests, self.job.deployment.engine_name)
        return math.ceil(requests)


def _new_collectives(found: Rescaling) -> Added | None:
    before, after = found.before, found.after
    hosts = found.efficiency.of(found.phase, Role.DENSE_GEMM) or found.efficiency.of(found.phase)
    if before.parallel == after.parallel or not hosts:
        return None
    had = {work.part for _, work in before.step.all(before.rows) if work.collective}
    scaled = {
        work.part
        for each in found.parts
        if each.sized and found.load(each.part, before).works
        for _, work in found.load(each.part, after).works
    }
    works: Sequence[tuple[float, Work]] = [
        (times / after.parallel.pp, work)
        for times, work in after.step.all(after.fullest if after.parallel.ep > 1 else after.rows)
        if work.collective and work.part not in had | scaled
    ]
    if not works:
        return None
    load, measured = Load(works, after.gpu), collectives_ns(works, after)
    ns = load.usual_ns if math.isnan(measured) else measured
    host = max(hosts, key=lambda part: (part.name == "output", part.kernels))
    ends = Assumption(*(ns * each / host.kernels for each in assumptions.NEW_COLLECTIVE_TIME))
    return Added(
        host.ops, load.calls / host.kernels, ends, ends.likely * host.kernels, not math.isnan(measured)
    )


def _rescale(costs: Costs, found: Rescaled) -> None:
    part = found.part
    costs.run[part.ops] *= costs.pick(found.factors)
    if not any(found.ns):
        costs.unlaunch(part.ops)
    if found.quantising:
        each = Assumption(*(found.quantising_ns * n / part.kernels for n in assumptions.QUANTISING_KERNELS))
        kernels = found.quantising / part.kernels * costs.pick(assumptions.QUANTISING_KERNELS)
        _add(costs, Added(part.ops, kernels, each, found.quantising_ns))


def _add(costs: Costs, added: Added) -> None:
    """Each kernel brings the usual gap, and outside a graph the usual launch."""
    timeline, ops = costs.job.timeline, added.beside
    gap_ns = np.clip(np.median(costs.gap[ops]), 0, timeline.least_kernel_ns)
    costs.run[ops] += costs.pick(added.ns) + added.kernels * gap_ns
    calls = timeline.ops.launch[ops[~timeline.launched_by(CallKind.GRAPH_LAUNCH)[ops]]]
    calls = calls[at(costs.host, calls, -1) >= 0]
    if len(calls):
        costs.host[calls] += added.kernels * np.median(costs.host[calls] + costs.call[calls])


def _serve_requests(costs: Costs, found: Rescaling) -> None:
    """The host's work for each request comes between two steps, and counts in the one that it follows."""
    was, now = (
        (each.batch.decode.count + each.batch.prefill.count) / each.parallel.dp
        for each in (found.before, found.after)
    )
    if was == now:
        return
    timeline, steps = costs.job.timeline, costs.job.timeline.steps
    rows = np.concatenate([part.ops for part in found.efficiency.of(found.phase)])
    firsts = steps.next_op[marked(timeline.ops.step[rows], len(steps))]
    calls = at(timeline.ops.launch, firsts)
    calls = calls[at(costs.host, calls, -1) >= 0]
    ns = sorted((each * (now - was) for each in assumptions.HOST_NS_BY_REQUEST), reverse=True)[costs.level]
    costs.host[calls] = np.maximum(costs.host[calls] + ns, costs.host[calls] * min(now / was, 1))
