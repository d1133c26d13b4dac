"""What `gpuscope.plan` returns."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from gpuscope.plain import result_data
from gpuscope.serving.planner.comparison import Comparison
from gpuscope.serving.planner.sizing import Sizing
from gpuscope.serving.planner.tables import Fit
from gpuscope.serving.planner.today import Today


@dataclass(frozen=True, eq=False, repr=False)
class ServingPlan:
    """Goodput is requests a second for each GPU, with 90% of them inside both limits.

    Latencies are means, unless named p90. `rate` is requests a second over the whole layout.
    """

    verdict: str  # stay_colocated, disaggregate, share_gpus, too_close, unreachable or not_compared
    summary: str
    synthetic: bool
    on_cpu: bool
    gpus: int
    ttft_limit_ms: float
    tpot_limit_ms: float
    link_gbps: float
    input_tokens: int
    output_tokens: int
    layouts: pd.DataFrame  # best first: LAYOUT_COLUMNS
    searched: int
    frontier: pd.DataFrame  # the best layout of each kind under rising load: POINT_COLUMNS
    points: pd.DataFrame  # the best layout at the loads asked for: POINT_COLUMNS and RANGE_COLUMNS
    break_even_gbps: float | None
    flags: dict[str, str]  # for the best layout, by engine
    fit: Fit
    notes: tuple[str, ...]
    deployment: dict[str, Any]
    comparison: Comparison | None = None  # what the verdict rests on
    sizing: Sizing | None = None  # with fewest_gpus
    today: Today | None = None  # the server as its own metrics show it

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return result_data(self)

    def __repr__(self) -> str:
        from gpuscope.render.planning import report
        from gpuscope.render.terminal import as_text

        return as_text(report(self))
