"""Another MoE backend: the tables have a quicker one, or the experts are far from their limit."""

from collections.abc import Iterator

from gpuscope.advice.diagnosis import Diagnosis, Proposal
from gpuscope.advice.gaps import BY_FLOOR, BY_TABLES, switches
from gpuscope.advice.parts import as_edit, evidence_of, ops_of, places_of
from gpuscope.deployment.precision import MXFP4
from gpuscope.rules import Role

KIND = "moe_backend"


def propose(diagnosis: Diagnosis) -> Iterator[Proposal]:
    if not (model := diagnosis.deployment.served):
        return
    stored = model.precisions.experts
    given = {"format": "mxfp4" if stored == MXFP4 else "bf16" if stored.bytes == 2 else stored.name}
    for backend, changes in switches(diagnosis, Role.EXPERT_GEMM, KIND, "the experts' kernels"):
        ops = ops_of(changes, Role.EXPERT_GEMM)
        key, values = (f"{KIND}_measured", {**given, "backend": backend}) if backend else (KIND, given)
        if fix := diagnosis.fix(key, ops, **values):
            other = "Try another MoE backend" if fix.today else "Speed up the experts' kernels"
            yield Proposal(
                KIND,
                f"Run the experts on {backend}" if backend else other,
                as_edit(changes, BY_TABLES if backend else BY_FLOOR),
                [*evidence_of(changes), f"They run {diagnosis.kernels(ops)}."],
                fix,
                ops,
                places_of(changes),
                swaps=True,
            )
