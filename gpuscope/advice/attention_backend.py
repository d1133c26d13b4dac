"""Another attention backend: the tables have a quicker one, or attention is far from its limit."""

from collections.abc import Iterator

from gpuscope.advice.diagnosis import Diagnosis, Proposal
from gpuscope.advice.gaps import BY_FLOOR, BY_TABLES, switches
from gpuscope.advice.parts import as_edit, evidence_of, ops_of, places_of
from gpuscope.deployment.shape import Attention, LatentAttention
from gpuscope.rules import Role

KIND = "attention_backend"


def propose(diagnosis: Diagnosis) -> Iterator[Proposal]:
    model = diagnosis.deployment.served
    # Sparse, compressed and linear attention have kernels of their own, which this setting does not pick.
    if not model or any(
        type(mixer) not in (Attention, LatentAttention) or getattr(mixer, "indexer", None)
        for mixer in model.shape.mixers
    ):
        return
    for backend, changes in switches(diagnosis, Role.ATTENTION, KIND, "the attention kernels"):
        ops = ops_of(changes, Role.ATTENTION)
        fix = diagnosis.fix(f"{KIND}_measured", ops, backend=backend) if backend else diagnosis.fix(KIND, ops)
        if fix:
            yield Proposal(
                KIND,
                f"Run attention on {backend}" if backend else "Try another attention backend",
                as_edit(changes, BY_TABLES if backend else BY_FLOOR),
                [*evidence_of(changes), f"They are {diagnosis.kernels(ops)}."],
                fix,
                ops,
                places_of(changes),
                swaps=True,
            )
