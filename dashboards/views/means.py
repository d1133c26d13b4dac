"""Which steps a view's totals and means cover."""

from typing import Literal

from gpuscope.dashboards.blocks import Element, el
from gpuscope.dashboards.views.context import Context, Scope
from gpuscope.dashboards.views.headline import usual_use
from gpuscope.units import duration, step_name

_SAME = 0.005


def covered(scope: Scope) -> str:
    return f"all ranks and {step_name(scope.phase)}s" if scope.phase else "the whole window"


def against_overview(context: Context, mean_ns: float, meaning: Literal["busy", "exposed"]) -> Element | None:
    """Says why a mean is not the figure on the Overview's tile, where it is not."""
    phases, phase = context.analysis.phases, context.scope.phase
    if phase is None:
        return None
    step_ns = phases["step_ns"][phases["phase"] == phase].iloc[0]
    usual_ns = getattr(usual_use(context.inspector, phase), meaning) * step_ns
    if not abs(mean_ns - usual_ns) > _SAME * mean_ns:
        return None
    return el(
        "p.note",
        f"These are means over every step and rank, outliers too, as in analyze: {duration(mean_ns)} "
        f"{meaning}. The Overview's {duration(usual_ns)} is for the median step.",
    )
