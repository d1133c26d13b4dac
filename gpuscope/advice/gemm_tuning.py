"""Tune a GEMM: it is slower than its like in the same step, or far from the roofline."""

from collections.abc import Iterator, Sequence

import numpy as np

from gpuscope.advice.diagnosis import Diagnosis, Proposal
from gpuscope.advice.gaps import tabled, to_offer, towards
from gpuscope.advice.parts import Change, as_edit, by_phase, evidence_of, fixed_ns, ops_of, places_of, reach
from gpuscope.analysis.arrays import marked
from gpuscope.analysis.efficiency.model import Limit, Part
from gpuscope.analysis.roofline import gemm_bounds
from gpuscope.replay import assumptions
from gpuscope.replay.edits.kernels import speed_up
from gpuscope.rules import Role, Trait
from gpuscope.units import percent, step_name

KIND = "tune_kernel"
# Shorter kernels are mostly fixed cost, which tuning does not touch.
SHORTEST_NS = 15_000
_FAR_FROM_ROOFLINE = 0.35
# Well-chosen kernels differ by up to this much from shape to shape.
_SLOWER = 1.25
# A larger GEMM fills the GPU better, so it shows what one can reach only up to this many times its work.
_LARGER = 2


def propose(diagnosis: Diagnosis) -> Iterator[Proposal]:
    known = by_phase(diagnosis, Role.DENSE_GEMM).values()
    changes = [each for parts in known for part in parts if (each := _gap(diagnosis, part, parts))]
    if changes:
        ops = ops_of(changes)
        edit = as_edit(
            changes, "A tuned kernel closes half of the gap, or takes the time in the kernel tables."
        )
        names = list(dict.fromkeys(part.name for change in changes for part in change.parts))
        title = f"Tune the {names[0]} GEMM" if len(names) == 1 else "Tune the slow GEMMs"
        yield Proposal(
            KIND,
            title,
            edit,
            evidence_of(changes),
            diagnosis.fix(KIND, ops),
            ops,
            places_of(changes),
            swaps=True,
        )
    yield from _by_recorded_shapes(diagnosis)


def _gap(diagnosis: Diagnosis, part: Part, others: Sequence[Part]) -> Change | None:
    if part.limit is Limit.LATENCY or part.time_ns < SHORTEST_NS * _calls(part):
        return None
    subject = f"the {part.name} GEMMs"
    if measured := tabled(diagnosis, [part]):
        return to_offer(measured[0], own, subject) if (own := measured[0].own) else None
    fixed = fixed_ns(diagnosis, part)
    peers = [each for each in others if each is not part and _comparable(each, part)]
    if peer := max(peers, key=lambda each: _reached(diagnosis, each), default=None):
        reachable = fixed + part.floor_ns / _reached(diagnosis, peer)
        if part.time_ns > _SLOWER * reachable:
            evidence = (
                f"In a {step_name(part.phase)} {subject}{_shape(part)} run at {_rate(part)}, and the "
                f"{peer.name} GEMMs at {_rate(peer)}. They are {diagnosis.on_path(part.ops)}."
            )
            return towards([part], part.time_ns - reachable, evidence)
    if _reached(diagnosis, part) >= _FAR_FROM_ROOFLINE:
        return None
    after = (
        fixed + part.floor_ns / share if share else part.time_ns for share in assumptions.ROOFLINE_REACHED
    )
    return Change([part], assumptions.Assumption(*after), f"{reach([part], subject + _shape(part))}.")


def _calls(part: Part) -> int:
    return max(sum(times for times, _ in part.works), 1)


def _reached(diagnosis: Diagnosis, part: Part) -> float:
    """The share of the peak, beyond the kernels' fixed cost."""
    return part.floor_ns / max(part.time_ns - fixed_ns(diagnosis, part), part.floor_ns)


def _comparable(peer: Part, part: Part) -> bool:
    return (
        peer.limit is part.limit
        and {work.inputs for _, work in peer.works} == {work.inputs for _, work in part.works}
        and peer.time_ns / _calls(peer) >= SHORTEST_NS
        and peer.floor_ns / _calls(peer) <= _LARGER * part.floor_ns / _calls(part)
    )


def _rate(part: Part) -> str:
    if part.limit is Limit.ARITHMETIC:
        return f"{part.flops / part.time_ns / 1e3:,.0f} TFLOP/s"
    return f"{part.bytes / part.time_ns:,.0f} GB/s"


def _shape(part: Part) -> str:
    if len(found := {work.gemm for _, work in part.works}) > 1 or not (gemm := found.pop()):
        return ""
    return f" (M={gemm.rows:.0f}, N={gemm.outputs:.0f}, K={gemm.inputs:.0f})"


def _by_recorded_shapes(diagnosis: Diagnosis) -> Iterator[Proposal]:
    """For the GEMMs whose work no config gives."""
    ops = diagnosis.timeline.ops
    known = by_phase(diagnosis, Role.DENSE_GEMM, Role.EXPERT_GEMM).values()
    elsewhere = np.concatenate([diagnosis.loops.ops, *(part.ops for parts in known for part in parts)])
    own = ops.finish - ops.begin
    gemms = ops.plays(Role.DENSE_GEMM, Role.EXPERT_GEMM) & ~ops.has(Trait.FP32)
    rows = np.flatnonzero(gemms & (own >= SHORTEST_NS) & ~marked(elsewhere, len(ops)))
    if not (len(rows) and (gpu := diagnosis.job.gpu_of(rows[0]))):
        return
    reached = gemm_bounds(diagnosis.timeline, rows, gpu).least_ns / own[rows]
    if (slow := reached < _FAR_FROM_ROOFLINE).any():
        rows, reached = rows[slow], reached[slow]
        evidence = [
            f"{diagnosis.kernels(rows)}: at {percent(np.average(reached, weights=own[rows]))} "
            f"of the roofline for the recorded shapes, and {diagnosis.on_path(rows)}."
        ]
        left = [reached / better if better else 1 for better in assumptions.ROOFLINE_REACHED]
        edit = speed_up(rows, left, "A better kernel reaches half of the roofline.")
        experts = 2 * ops.plays(Role.EXPERT_GEMM)[rows].sum() > len(rows)
        fix = (diagnosis.fix("tune_experts", rows) if experts else None) or diagnosis.fix(KIND, rows)
        yield Proposal(
            KIND, "Tune GEMMs that are far from the roofline", edit, evidence, fix, rows, swaps=True
        )
