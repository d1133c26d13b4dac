"""Lower the weights' precision: 16 bits to FP8 and FP8 to FP4, or to INT4 on a GPU that lacks those."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from gpuscope.advice.diagnosis import Diagnosis, Proposal
from gpuscope.advice.parts import Change, by_phase, evidence_of, ops_of, places_of, reach, time_ns
from gpuscope.deployment.precision import FP4, FP8, INT4, Precision
from gpuscope.replay.edits.target.edit import Move
from gpuscope.replay.edits.target.rescaling import Rescaled
from gpuscope.replay.edits.target.setting import Target
from gpuscope.replay.edits.target.sources import ACCURACY, sources
from gpuscope.rules import Role

KIND = "lower_weights"
_SLOWER_PREFILL = "Long prefills do not gain, and from FP8 take about twice as long in these GEMMs."
_NEXT = {"bf16": FP8, "fp16": FP8, "fp8": FP4}
_BLOCK = 128  # weights along each side that share a scale


def propose(diagnosis: Diagnosis) -> Iterator[Proposal]:
    model, gpu = diagnosis.deployment.served, diagnosis.deployment.gpu.value
    known = [
        part for each in by_phase(diagnosis, Role.EXPERT_GEMM, Role.DENSE_GEMM).values() for part in each
    ]
    if not (model and gpu and known):
        return
    now = model.precisions.experts if model.shape.experts else model.precisions.mlp
    if not (lower := _NEXT.get(now.name)):
        return
    if not (gpu.fp8_tflops if lower is FP8 else gpu.fp4_tflops):
        lower = INT4
    move = Move(diagnosis.job, diagnosis.efficiency, Target(weights=lower))
    lowered = [each for each in move.changed if each.part in known]
    changes = [
        _with_evidence(diagnosis, list(found), now)
        for _, found in groupby(lowered, lambda each: each.part.phase)
    ]
    if sum(change.saved_ns for change in changes) <= 0:
        return
    sides = (work.gemm.inputs for each in lowered for _, work in each.part.works if work.gemm)
    if fix := diagnosis.fix(f"weights_{lower.name}", blocks=all(side % _BLOCK == 0 for side in sides)):
        caveats = (ACCURACY, _SLOWER_PREFILL) if lower is INT4 else (ACCURACY,)
        title, edit = f"Serve the weights in {lower.name.upper()}", move.edit(" ".join(sources(move)))
        yield Proposal(
            KIND,
            title,
            edit,
            evidence_of(changes),
            fix,
            ops_of(changes),
            places_of(changes),
            caveats=caveats,
            swaps=True,
            weights=lower.name,
        )


def _with_evidence(diagnosis: Diagnosis, lowered: list[Rescaled], now: Precision) -> Change:
    """One line for a phase, on the role that takes most time."""
    by_role = {
        subject: [each.part for each in lowered if each.part.role is role]
        for role, subject in ((Role.EXPERT_GEMM, "experts"), (Role.DENSE_GEMM, "dense GEMMs"))
    }
    subject, parts = max(by_role.items(), key=lambda each: time_ns(each[1]))
    share = diagnosis.on_path(np.concatenate([part.ops for part in parts]))
    evidence = f"{reach(parts, f'the {now.name.upper()} {subject}')}. They are {share}."
    return Change.of(lowered, evidence)
