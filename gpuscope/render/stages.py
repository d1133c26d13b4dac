"""The forward pass and the time between passes, in a line or stage by stage."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pandas as pd
from rich.console import RenderableType

from gpuscope.render.terminal import heading, paragraph, table
from gpuscope.units import duration, percent, step_name

if TYPE_CHECKING:
    from gpuscope.results.analysis import Analysis

_SMALLEST_SHARE = 0.001


def between_passes(analysis: "Analysis") -> Iterator[RenderableType]:
    """For the phase with the most time, unless the trace ends before the host's part of it does."""
    if not len(stages := analysis.stages):
        return
    phase = stages["phase"].iloc[0]
    own = stages[stages["phase"] == phase]
    if own["share"][own["in_pass"].isna()].sum() > _SMALLEST_SHARE:
        return
    between, name = own["in_pass"].eq(False), step_name(phase)
    if analysis.recording.on_cpu:
        share = own["share"][between].sum()
        yield paragraph(
            f"As recorded, a {name} is {1 - share:.0%} forward pass and {share:.0%} between passes."
        )
        return
    step_ns = max(analysis.phases.set_index("phase")["unprofiled_ns"][phase], 1)
    inside, outside = (own["unprofiled_critical_ns"][rows].sum() / step_ns for rows in (~between, between))
    yield paragraph(f"The host in a {name}: {inside:.0%} in the forward pass, {outside:.0%} between passes.")


def stages(analysis: "Analysis", phase: str) -> Iterator[RenderableType]:
    if not len(found := analysis.stages) or (own := found[found["phase"] == phase])["in_pass"].isna().all():
        return
    columns: dict[str, str] = {}
    if not analysis.recording.on_cpu:
        columns |= {"hidden_ns": "hidden", "waiting_ns": "waiting"}
    columns |= {"critical_ns": "on path", "unprofiled_critical_ns": "unprofiled"}

    def row(name: str, rows: pd.DataFrame) -> list[str]:
        parts = [duration(rows[column].sum()) for column in columns]
        return [name, duration(rows["time_ns"].sum()), percent(rows["share"].sum()), *parts]

    lines = []
    sides = {"in the pass": own["in_pass"].eq(True), "between passes": own["in_pass"].eq(False)}
    for title, chosen in (sides | {"not recorded": own["in_pass"].isna()}).items():
        if len(side := own[chosen]):
            lines.append(row(title, side))
            large = side[
                side[["time_ns", "critical_ns"]].max(axis=1) >= _SMALLEST_SHARE * own["time_ns"].sum()
            ]
            if set(side["stage"]) - {"forward", "other", "unrecorded"}:
                lines += [row(f"  {name}", rows) for name, rows in large.groupby("stage", sort=False)]
    yield heading(f"The engine's stages during a {step_name(phase)}")
    yield table("l" + "r" * (2 + len(columns)), lines, ("", "recorded", "", *columns.values()))
    yield paragraph("The last two columns are the host's own time on the critical path.", style="dim")
