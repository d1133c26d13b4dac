"""The step that would result if a role ran at its floor."""

import math
from collections.abc import Sequence

from gpuscope.analysis.efficiency.model import Efficiency, Part
from gpuscope.analysis.timeline import Phase
from gpuscope.replay.costs import Costs, Edit
from gpuscope.replay.predict import Predictor
from gpuscope.rules import Role
from gpuscope.threads import thread_map


def steps_at_floors(predictor: Predictor, found: Efficiency) -> dict[tuple[Phase, Role], int]:
    """Without the profiler. The replay shows when the host or another stream would then set the pace."""
    known = [part for part in found.parts if not math.isnan(part.floor_ns)]
    roles = list(dict.fromkeys(part.role for part in known))

    def replayed(role: Role) -> dict[Phase, int]:
        return predictor.time(predictor.replay([_at_floor([p for p in known if p.role is role])])).step_ns

    by_role = zip(roles, thread_map(replayed, roles), strict=True)
    return {(phase, role): ns for role, steps in by_role for phase, ns in steps.items()}


def _at_floor(parts: Sequence[Part]) -> Edit:
    def apply(costs: Costs) -> None:
        for part in parts:
            costs.retime([part], part.floor_ns)

    return Edit(apply, "These kernels run at their floors.")
