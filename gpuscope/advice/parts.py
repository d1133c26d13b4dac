"""What the rules on a step's dominant parts share: new times for parts, and those as an edit."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gpuscope.advice.diagnosis import Diagnosis
from gpuscope.analysis.efficiency.floors import demand
from gpuscope.analysis.efficiency.model import Limit, Part
from gpuscope.analysis.timeline import Phase
from gpuscope.deployment.work import Work
from gpuscope.replay.assumptions import Assumption
from gpuscope.replay.costs import Costs, Edit
from gpuscope.replay.edits.target.rescaling import Rescaled
from gpuscope.rules import Role
from gpuscope.trace import Ints
from gpuscope.units import duration, percent, step_name

_WORTH_A_LINE = 0.1
_PEAKS: dict[Limit | None, str] = {Limit.MEMORY: "peak bandwidth", Limit.ARITHMETIC: "peak arithmetic"}


@dataclass(frozen=True, eq=False)
class Change:
    """What some parts of one phase would take together, for one step on one rank."""

    parts: Sequence[Part]
    after_ns: Assumption
    evidence: str = ""

    @classmethod
    def saving(cls, parts: Sequence[Part], saved_ns: Iterable[float], evidence: str = "") -> Self:
        return cls(parts, Assumption(*(time_ns(parts) - ns for ns in saved_ns)), evidence)

    @classmethod
    def of(cls, rescaled: Sequence[Rescaled], evidence: str) -> Self:
        ends = zip(*([ns + each.quantising_ns for ns in each.ns] for each in rescaled), strict=True)
        return cls([each.part for each in rescaled], Assumption(*map(sum, ends)), evidence)

    @property
    def saved_ns(self) -> float:
        return time_ns(self.parts) - self.after_ns.likely


def as_edit(changes: Sequence[Change], assumption: str) -> Edit:
    def apply(costs: Costs) -> None:
        for change in changes:
            costs.retime(change.parts, costs.pick(change.after_ns))

    return Edit(apply, assumption)


def ops_of(changes: Sequence[Change], *roles: Role) -> Ints:
    parts = (part for change in changes for part in change.parts)
    return np.concatenate([part.ops for part in parts if not roles or part.role in roles])


def evidence_of(changes: Sequence[Change]) -> list[str]:
    return [each.evidence for each in _listed(changes)]


def places_of(changes: Sequence[Change], *roles: Role) -> tuple[Ints, ...]:
    """The ops behind each line of `evidence_of`."""
    return tuple(ops_of([each], *roles) for each in _listed(changes))


def _listed(changes: Sequence[Change], most: int = 2) -> list[Change]:
    """Those that save most over all their steps."""
    saved = {each: each.saved_ns * len(each.parts[0].ops) / each.parts[0].kernels for each in changes}
    first, *rest = sorted(changes, key=lambda each: -saved[each])[:most]
    return [first, *(each for each in rest if saved[each] > _WORTH_A_LINE * saved[first])]


def by_phase(diagnosis: Diagnosis, *roles: Role) -> dict[Phase, list[Part]]:
    """The parts whose work and floor are known. With no config, or no GPU's peaks, there are none."""
    found: dict[Phase, list[Part]] = {}
    for part in diagnosis.efficiency.parts:
        if part.role in roles and part.floor_ns > 0 and roofline_ns(diagnosis, part.works) > 0:
            found.setdefault(part.phase, []).append(part)
    return found


def time_ns(parts: Iterable[Part]) -> float:
    return sum(part.time_ns for part in parts)


def fixed_ns(diagnosis: Diagnosis, part: Part) -> float:
    """What its kernels would take with no work to do."""
    return min(part.kernels * diagnosis.timeline.least_kernel_ns, part.time_ns)


def roofline_ns(diagnosis: Diagnosis, works: Sequence[tuple[int, Work]]) -> float:
    return demand(works, diagnosis.deployment.gpu.value).floor_ns


def bounds_ns(diagnosis: Diagnosis, part: Part) -> tuple[float, float]:
    """The least time for its bytes alone, and for its arithmetic alone."""
    return (
        roofline_ns(diagnosis, [(times, replace(work, flops=0)) for times, work in part.works]),
        roofline_ns(diagnosis, [(times, replace(work, bytes=0)) for times, work in part.works]),
    )


def reach(parts: Sequence[Part], subject: str) -> str:
    """As in "In a decode step the experts take 7.4 ms, at 22% to 30% of peak bandwidth"."""
    ns, limit = time_ns(parts), max(parts, key=lambda part: part.time_ns).limit
    low, high = (
        percent(math.fsum(floors) / ns)
        for floors in zip(*((part.floor_low_ns, part.floor_high_ns) for part in parts), strict=True)
    )
    peak = _PEAKS.get(limit, "the limit")
    share = low if low == high else f"{low} to {high}"
    return f"In a {step_name(parts[0].phase)} {subject} take {duration(ns)}, at {share} of {peak}"
