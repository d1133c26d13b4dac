"""Each part's time in another setting, from its own recorded time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from gpuscope.analysis.efficiency.companions import Companions
from gpuscope.analysis.efficiency.lookups import FAMILIES
from gpuscope.analysis.efficiency.model import Efficiency, Part
from gpuscope.analysis.efficiency.naming import Works
from gpuscope.analysis.timeline import Phase, Timeline
from gpuscope.deployment.kernel_times import USUAL
from gpuscope.deployment.work import Work
from gpuscope.replay import assumptions
from gpuscope.replay.assumptions import Assumption
from gpuscope.replay.edits.target.roofline import Load, reformatted, resized
from gpuscope.replay.edits.target.routing import skews
from gpuscope.replay.edits.target.setting import Setting
from gpuscope.replay.edits.target.tables import table_ns
from gpuscope.rules import Role

# These read weights or a cache, so the tokens alone do not give their size.
_PRODUCTS = (Role.DENSE_GEMM, Role.EXPERT_GEMM, Role.ATTENTION, Role.UNKNOWN)


@dataclass(frozen=True, eq=False)
class Rescaled:
    part: Part
    ns: Assumption  # for one step on one rank
    by_table: bool = False
    sized: bool = True  # the cost model knows its work
    gone: bool = False  # the new setting has no such work
    quantising: float = 0  # kernels that it gains, to quantise its inputs
    quantising_ns: float = 0

    @property
    def factors(self) -> Assumption:
        return Assumption(*(ns / self.part.time_ns if self.part.time_ns else 1 for ns in self.ns))

    @property
    def changed(self) -> bool:
        return any(ns != self.part.time_ns for ns in self.ns) or self.quantising > 0


@dataclass(frozen=True, eq=False)
class Rescaling:
    """Of one phase."""

    timeline: Timeline
    efficiency: Efficiency
    phase: Phase
    before: Setting
    after: Setting

    @property
    def moves(self) -> bool:
        return self.before is not self.after

    @property
    def changes_vendor(self) -> bool:
        return self.before.gpu.vendor != self.after.gpu.vendor

    @cached_property
    def parts(self) -> list[Rescaled]:
        found = {part: self._by_roofline(part) for part in self.efficiency.of(self.phase)}
        experts = self.efficiency.of(self.phase, Role.EXPERT_GEMM)
        alone = ([part] for part in found if part.role in FAMILIES and part.role is not Role.EXPERT_GEMM)
        for together in (experts, *alone):
            if any(found[part].changed and not found[part].gone and found[part].sized for part in together):
                found |= {each.part: each for each in self._by_table(together, found)}
        return [self._with_range(each) if each.changed else each for each in found.values()]

    @cached_property
    def skews(self) -> Assumption:
        if not (layers := self.before.model.shape.experts):
            return assumptions.UNSEEN_SKEW
        recorded = self.efficiency.batches[self.phase]
        return skews(self.efficiency.touched.get(self.phase), layers[0], recorded.tokens)

    def load(self, part: Part, setting: Setting, skew: float | None = None, paced: bool = True) -> Load:
        """Empty where the cost model lacks the part's work, and NaN where it lacks a size."""
        key = part.role, part.name
        whole = sum(times for times, _ in self._works(self.before).get(key, ()))
        # A pipeline stage runs some of the layers, and some passes are fused into their neighbours.
        share = sum(times for times, _ in part.works) / whole if part.works and whole else 1
        works = self._works(setting, skew, paced).get(key, ())
        if (
            part.role is Role.ATTENTION
            and setting.model.precisions.cache != self.before.model.precisions.cache
        ):
            # Many backends widen the cache before they multiply, so the arithmetic stays.
            works = [(times, replace(w, inputs=setting.model.precisions.activations)) for times, w in works]
        return Load([(times * share, work) for times, work in works], setting.gpu)

    def _works(self, setting: Setting, skew: float | None = None, paced: bool = True) -> Works:
        skew = skew or self.skews.likely
        # By identity, as an unknown context is not equal to itself and a model is slow to hash.
        key = id(setting.model), setting.parallel, setting.batch, setting.padded, setting.prompts, skew, paced
        if key not in self._known:
            self._known[key] = replace(setting, skew=skew).works(self.efficiency.namings[self.phase], paced)
        return self._known[key]

    @cached_property
    def _known(self) -> dict[object, Works]:
        return {}

    @property
    def _paced(self) -> bool:
        """Whether the replay holds the recorded waits for the busiest GPU, also after the change."""
        return len(self.timeline.processes) > 1 or self.before.parallel == self.after.parallel

    def _by_roofline(self, part: Part) -> Rescaled:
        before, after = self.load(part, self.before), self.load(part, self.after)
        if part.role is Role.COMMUNICATION and not after.works:
            gone = before.works or (self.after.parallel.gpus == 1 < self.before.parallel.gpus)
            left = self._fused_norms_ns(part) if gone else part.time_ns
            return Rescaled(part, Assumption(left, left, left), gone=bool(gone))
        if part.role is Role.QUANTISE and self._quantises(self.before) and not self._quantises(self.after):
            return Rescaled(part, Assumption(0, 0, 0), gone=True)
        if not before.busy_ns > 0 or math.isnan(after.busy_ns):
            return self._by_tokens(part)
        routings = self.skews if part.role is Role.EXPERT_GEMM else (self.skews.likely,) * 3
        ends = {skew: self._moved(part, self.after, skew) for skew in routings}
        formats, routed = ends[self.skews.likely], [each.likely for each in ends.values()]
        ns = Assumption(
            formats.likely + math.hypot(formats.low - formats.likely, max(routed) - formats.likely),
            formats.likely,
            formats.likely - math.hypot(formats.high - formats.likely, min(routed) - formats.likely),
        )
        added = max(_quantised_calls(after) - _quantised_calls(before), 0)
        each_ns = self.timeline.least_kernel_ns
        return Rescaled(part, ns, quantising=added, quantising_ns=added * each_ns)

    def _moved(self, part: Part, to: Setting, skew: float) -> Assumption:
        """First to the new sizes and GPU in the recorded formats, and then to the new formats."""
        least_ns = self.timeline.least_kernel_ns
        before = self.load(part, self.before, skew, self._paced)
        between, after = (self.load(part, each, skew) for each in (replace(to, model=self.before.model), to))
        ns = resized(part.time_ns, part.kernels, least_ns, before, between)
        scaled = reformatted(ns, part.kernels * least_ns, between, after)
        if not self.changes_vendor:
            return scaled
        # Other libraries run there, so the recorded kernels' tuning only sets one end of the range.
        usual_ns = between.usual_ns + (part.kernels - between.calls) * USUAL.kernel_us * 1e3
        usual = reformatted(usual_ns, part.kernels * least_ns, between, after)
        slow = usual.likely * (assumptions.AMD_OVER_USUAL if to.gpu.vendor == "amd" else 1)
        return Assumption(max(usual.low, scaled.likely, slow), usual.likely, min(usual.high, scaled.likely))

    def _by_tokens(self, part: Part) -> Rescaled:
        """With no work in the cost model, it is taken for a pass over the hidden states."""
        shape, width = self.before.model.shape, self.before.model.precisions.activations.bytes
        was, now = (each.fullest.tokens / each.parallel.dp for each in (self.before, self.after))
        before, after = (
            Load([(part.kernels, Work(part.role, part.name, 0, 2 * tokens * shape.hidden * width))], gpu)
            for tokens, gpu in ((was, self.before.gpu), (now, self.after.gpu))
        )
        ns = resized(part.time_ns, part.kernels, self.timeline.least_kernel_ns, before, after)
        beyond = max(part.time_ns - part.kernels * assumptions.MOST_LATENCY_NS, 0)
        if part.role not in _PRODUCTS or not beyond:
            return Rescaled(part, Assumption(ns, ns, ns))
        # What is too long for latency follows the GPU's bandwidth, and may follow the tokens and the shards.
        rate = (self.before.gpu.memory_tbps or 1) / (self.after.gpu.memory_tbps or 1)
        share = now / was * self.before.parallel.tp / self.after.parallel.tp
        shares = (share if part.role is Role.ATTENTION else math.sqrt(share), share, 1)
        likely, *ends = (part.time_ns + beyond * (rate * each - 1) for each in shares)
        return Rescaled(part, Assumption(max(ends), likely, min(ends)), sized=False)

    def _by_table(self, parts: list[Part], found: dict[Part, Rescaled]) -> Iterator[Rescaled]:
        if self.changes_vendor:
            return
        start, start_ns = self.before, sum(part.time_ns for part in parts)
        if parts[0].role is Role.EXPERT_GEMM:
            # The tables have a routing of their own, so a change of batch goes by the experts touched.
            start = replace(self.before, batch=self.after.batch, padded=self.after.padded)
            if start.deployed_as(self.after):
                return
            start_ns = sum(self._moved(part, start, self.skews.likely).likely for part in parts)
        was, now = (
            table_ns(parts[0], Load([w for p in parts for w in self.load(p, each).works], each.gpu), each)
            for each in (start, self.after)
        )
        if math.isnan(now / was):
            return
        # An entry also times the kernels around the product, which have new times of their own.
        beside = list(self._companions.of(parts))
        factors = {(part.role, part.name): each.factors.likely for part, each in found.items()}
        total = (start_ns + sum(part.time_ns for part in beside)) * now / was
        total -= sum(part.time_ns * factors[part.role, part.name] for part in beside)
        total -= sum(found[part].quantising_ns for part in parts)
        by_roofline = sum(found[part].ns.likely for part in parts)
        ratio = total / by_roofline
        if not 1 / assumptions.MOST_TABLE_OVER_ROOFLINE <= ratio <= assumptions.MOST_TABLE_OVER_ROOFLINE:
            return
        for each in (found[part] for part in parts):
            low, likely, high = (ns * ratio for ns in each.ns)
            ns = Assumption(max(low, each.ns.likely), likely, min(high, each.ns.likely))
            yield replace(each, ns=ns, by_table=True)

    def _with_range(self, found: Rescaled) -> Rescaled:
        """It widens with the change, and with a change of kernel. No end is under the part's floor."""
        part, (low, likely, high) = found.part, found.ns
        if found.gone:
            return found
        before, after = self.load(part, self.before), self.load(part, self.after)
        swapped = self.before.gpu != self.after.gpu or _is_gemv(before) != _is_gemv(after)
        doubt = math.hypot(
            assumptions.DOUBT_OF_CHANGE * min(abs(likely - part.time_ns), likely),
            assumptions.DOUBT_OF_OTHER_KERNEL * likely * swapped,
        )
        # A format's own range already allows for its kernel, unless it moves about as many bytes.
        least = assumptions.DOUBT_OF_OTHER_KERNEL * likely * (_formats(before) != _formats(after))
        above, below = (max(math.hypot(end - likely, doubt), least) for end in (low, high))
        ends = likely + above, likely, likely - below
        usual, fewest = (self._floor_ns(part, skew) for skew in (self.skews.likely, self.skews.high))
        floors = usual, usual, min(usual, fewest)
        return replace(found, ns=Assumption(*map(max, ends, floors)))

    def _floor_ns(self, part: Part, skew: float) -> float:
        """A part recorded under its floor, as with data in the GPU's cache, may stay as far under."""
        was, now = (self.load(part, each, skew, paced=False).floor_ns for each in (self.before, self.after))
        floor_ns = now * min(part.time_ns / was, 1) if was > 0 and now > 0 else 0
        return max(floor_ns, min(part.kernels * self.timeline.least_kernel_ns, part.time_ns) / 2)

    def _fused_norms_ns(self, part: Part) -> float:
        """An all-reduce that also normalises leaves a norm when it goes."""
        norms = sum(each.kernels for each in self.efficiency.of(self.phase, Role.NORM) if each.name == "norm")
        if part.name != "all_reduce" or 2 * norms >= part.kernels:
            return 0
        model, tokens = self.after.model, self.after.rows.tokens / self.after.parallel.dp
        work = Work(
            Role.NORM, "norm", 0, 2 * tokens * model.shape.hidden * model.precisions.activations.bytes
        )
        return Load([(part.kernels, work)], self.after.gpu).usual_ns

    def _quantises(self, setting: Setting) -> bool:
        return any(work.gemm and work.inputs.quantised for _, work in setting.step.all(setting.rows))

    @cached_property
    def _companions(self) -> Companions:
        return Companions(self.efficiency, self.timeline)


def _quantised_calls(load: Load) -> float:
    return sum(times for times, work in load.works if work.gemm and work.inputs.quantised)


def _formats(load: Load) -> set[str]:
    return {work.gemm.weights.name for _, work in load.works if work.gemm}


def _is_gemv(load: Load) -> bool:
    """With one row, libraries run another kernel, whose time says less of a GEMM's."""
    return any(w.gemm and w.role is not Role.EXPERT_GEMM and w.gemm.rows <= 1 for _, w in load.works)
