"""Sets each part's time in the trace beside its work in the cost model."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from gpuscope.analysis.arrays import marked
from gpuscope.analysis.efficiency.experts import estimate_touched, touching
from gpuscope.analysis.efficiency.floors import Demand, demand
from gpuscope.analysis.efficiency.model import Efficiency, Limit, Part, Touched
from gpuscope.analysis.efficiency.naming import Key, Naming, Works, name_parts
from gpuscope.analysis.efficiency.notes import assumed, beaten_floor
from gpuscope.analysis.efficiency.places import Places, find_places
from gpuscope.analysis.efficiency.typical import TypicalSteps, lacks_layers, typical_steps
from gpuscope.analysis.routing import Routing, experts_touched
from gpuscope.analysis.timeline import Phase
from gpuscope.analysis.window import Window
from gpuscope.deployment.batch import Batch
from gpuscope.deployment.deployment import Deployment
from gpuscope.deployment.step import StepWork
from gpuscope.rules import Gpu, Role, Trait
from gpuscope.trace import Finding, Ints

# The model does all of their work once a step, in however many kernels. Other roles' may be fused away.
_PRODUCTS = (Role.DENSE_GEMM, Role.EXPERT_GEMM, Role.ATTENTION, Role.ROUTER)
# With its work unknown, a part is still known to be bound by latency if fixed costs are this much of it.
_MOSTLY_FIXED = 0.5


def measure_efficiency(
    window: Window, deployment: Deployment, run_ns: Ints, routing: Routing | None = None
) -> Efficiency:
    """`run_ns` is each op's own time, without its waits for peers."""
    if (model := deployment.served) is None or not len(window.steps):
        return Efficiency()
    layout, places = deployment.parallel.value, find_places(window.timeline)
    step = StepWork(model, layout) if layout else None
    parts: list[Part] = []
    batches, touched, namings, beaten, partial = {}, {}, {}, [], []
    for phase in window.by_phase:
        steps = typical_steps(window, phase, deployment.context.said)
        if step and step.parallel.pp == 1 and lacks_layers(window.timeline, steps, model.shape):
            partial.append(phase)
        found = _Phase(window, phase, steps, run_ns, deployment.gpu.value, None if phase in partial else step)
        naming = namings[phase] = found.name(places)
        if found.batch and (experts := found.touched(naming, routing)):
            touched[phase] = experts
        if found.batch:
            batches[phase] = found.batch
        for part in found.parts(naming, touched.get(phase)):
            # With dependent launch, a kernel loads its weights before it has the stream to itself.
            if part.floor_ns > max(part.time_ns, found.span_ns(part.ops)):
                beaten.append(part)
                parts.append(_without_floor(part))
            else:
                parts.append(_at_most_its_time(part))
    parts.sort(key=lambda part: (list(window.by_phase).index(part.phase), -part.time_ns))
    findings: tuple[Finding, ...] = (beaten_floor(beaten),) if beaten else ()
    measured = Efficiency(tuple(parts), step, batches, touched, findings=findings, namings=namings)
    return replace(
        measured, assumptions=tuple(assumed(measured, deployment, window.timeline.on_cpu, partial))
    )


def _without_floor(part: Part) -> Part:
    """An assumption is wrong, so nothing that follows from it is given."""
    return Part(part.phase, part.role, part.name, part.ops, part.kernels, part.time_ns)


def _at_most_its_time(part: Part) -> Part:
    low, likely, high = np.minimum(
        (part.floor_low_ns, part.floor_ns, part.floor_high_ns), part.time_ns
    ).tolist()
    return replace(part, floor_low_ns=low, floor_ns=likely, floor_high_ns=high)


@dataclass(frozen=True, eq=False)
class _Phase:
    window: Window
    phase: Phase
    steps: TypicalSteps
    run_ns: Ints
    gpu: Gpu | None
    step: StepWork | None

    @cached_property
    def batches(self) -> Counter[Batch]:
        """The worker's, were all its ranks like each one, with how many are."""
        known = list(filter(None, self.steps.batches))
        if not self.step or len(known) < len(self.steps.batches):
            return Counter()
        return Counter(batch.times(self.step.parallel.dp) for batch in known)

    @cached_property
    def batch(self) -> Batch | None:
        """The fullest rank's, scaled to the tokens of all."""
        if not (batches := self.batches):
            return None
        fullest = max(batches, key=lambda batch: batch.tokens)
        mean = sum(batch.tokens for batch in batches.elements()) / batches.total()
        return fullest.times(mean / fullest.tokens) if fullest.tokens else None

    @cached_property
    def share(self) -> float:
        """Of the model's layers, on a rank."""
        if not self.step or self.step.parallel.pp == 1:
            return 1
        layers = np.mean([self.window.timeline.steps.layers[rows[0]] for rows in self.steps.by_rank])
        return float(layers) / len(self.step.model.shape.layers) if layers > 0 else 1 / self.step.parallel.pp

    def name(self, places: Places) -> Naming:
        timeline = self.window.timeline
        rows = np.flatnonzero(marked(self.steps.whole, len(timeline.steps) + 1)[timeline.ops.step])
        return name_parts(timeline, places, rows, self.step if self.batch else None, self.batch or Batch())

    def mean(self, rows: Ints, values: Ints) -> float:
        return self.steps.mean(self.window.timeline.ops.step[rows], values)

    def span_ns(self, rows: Ints) -> float:
        return self.mean(rows, self.window.timeline.ops.duration[rows])

    def touched(self, naming: Naming, routing: Routing | None) -> Touched | None:
        found = {key: rows for key, rows in naming.ops.items() if key[0] is Role.EXPERT_GEMM}
        if not (found and self.step and self.batch and (layers := self.step.model.shape.experts)):
            return None
        if routing and (count := experts_touched(routing, self.window, np.concatenate(self.steps.by_rank))):
            return Touched(layers[0].count, count, count, count, recorded=True)
        works = naming.works(self.step, self.batch)
        moved = {key: demand(works[key], None).bytes for key in found if key in works}
        if not moved:
            return None
        # All the experts' kernels bound the count, and so does each of their GEMMs alone.
        time_ns = min(
            sum(self.mean(rows, self.run_ns[rows]) for rows in found.values()),
            *(self.span_ns(found[key]) * sum(moved.values()) / own for key, own in moved.items()),
        )
        return estimate_touched(self.step, naming, self.batch, time_ns / self.share, self.gpu)

    def parts(self, naming: Naming, touched: Touched | None) -> Iterator[Part]:
        timeline = self.window.timeline
        works_of = cache(lambda count, batch: naming.works(self._step(count), batch))
        counts = (touched.low, touched.likely, touched.high) if touched else (None,) * 3
        low, likely, high = (
            [(ranks, works_of(count, batch)) for batch, ranks in self.batches.items()] for count in counts
        )
        typical = works_of(counts[1], self.batch) if self.batch else {}
        main = ~timeline.ops.has(Trait.AUXILIARY)
        for key, rows in naming.ops.items():
            own = self.run_ns[rows]
            if not (kernels := self.mean(rows, np.ones_like(rows))):
                continue
            part = Part(self.phase, *key, rows, kernels, self.mean(rows, own))
            fixed_ns = self.mean(rows, np.minimum(own, timeline.least_kernel_ns))
            share = self._share_done(key, typical, self.mean(rows, main[rows].astype(np.int64)))
            least, usual, most = (self._demand(key, works, share) for works in (low, likely, high))
            works = tuple((round(times * share), work) for times, work in typical.get(key, ()))
            part = replace(part, flops=usual.flops, bytes=usual.bytes, works=works)
            yield part if timeline.on_cpu else _with_floor(part, (least, usual, most), fixed_ns)

    def _step(self, touched: float | None) -> StepWork:
        assert self.step
        return self.step if touched is None else touching(self.step, touched)

    def _share_done(self, key: Key, works: Works, kernels: float) -> float:
        if key[0] in _PRODUCTS:
            return min(kernels, 1) if key[1] == "head" else self.share
        return min(kernels / max(sum(times for times, _ in works.get(key, ())), 1), self.share)

    def _demand(self, key: Key, by_batch: list[tuple[int, Works]], share: float) -> Demand:
        ranks = sum(count for count, _ in by_batch)
        works = [(count * times, work) for count, found in by_batch for times, work in found.get(key, ())]
        return demand(works, self.gpu, share / max(ranks, 1))


def _with_floor(part: Part, demands: tuple[Demand, Demand, Demand], fixed_ns: float) -> Part:
    usual = demands[1]
    floors, limit = [each.floor_ns for each in demands], usual.limit
    # Small tensors may stay in the GPU's cache, and an exchange may send a token once for several experts.
    if part.role not in _PRODUCTS and usual.floor_ns > part.time_ns:
        part, floors = _without_floor(part), [math.nan] * 3
    if math.isnan(floors[1]):
        if part.role in _PRODUCTS or fixed_ns < _MOSTLY_FIXED * part.time_ns:
            return part
        floors = [0] * 3
    low, likely, high = (max(ns, fixed_ns) for ns in floors)
    return replace(
        part,
        floor_ns=likely,
        floor_low_ns=low,
        floor_high_ns=high,
        limit=Limit.LATENCY if fixed_ns > floors[1] else limit,
    )
