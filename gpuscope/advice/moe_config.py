"""Tune the experts' kernel: it is far from its limit, or slower than the tables have its own backend."""

from collections.abc import Iterator

from gpuscope.advice.diagnosis import Diagnosis, Proposal
from gpuscope.advice.gaps import BY_FLOOR, BY_TABLES, tabled, to_offer, to_usual
from gpuscope.advice.parts import as_edit, by_phase, evidence_of, ops_of, places_of
from gpuscope.rules import Role

KIND = "moe_config"
_SUBJECT = "the experts' kernels"


def propose(diagnosis: Diagnosis) -> Iterator[Proposal]:
    changes, measured = [], True
    for parts in by_phase(diagnosis, Role.EXPERT_GEMM).values():
        offers = [to_offer(best, best.in_use, _SUBJECT) for best in tabled(diagnosis, parts) if best.in_use]
        if found := list(filter(None, offers)):
            changes += found
        # The tables' entry may be untuned too, so agreeing with it does not rule tuning out.
        elif change := to_usual(diagnosis, parts, _SUBJECT):
            changes, measured = [*changes, change], False
    if changes and (fix := diagnosis.fix("tune_experts", ops := ops_of(changes, Role.EXPERT_GEMM))):
        edit = as_edit(changes, BY_TABLES if measured else BY_FLOOR)
        yield Proposal(
            KIND,
            "Tune the MoE kernel's config",
            edit,
            evidence_of(changes),
            fix,
            ops,
            places_of(changes),
            swaps=True,
        )
