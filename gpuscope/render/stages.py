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
LAST_COLUMNS = "The last two columns are the host's own time on the critical path, on any rank."


def between_passes(analysis: "Analysis") -> Iterator[RenderableType]:
    """For the phase with the most time."""
    if len(analysis.stages) and (words := pass_shares(analysis, analysis.stages["phase"].iloc[0])):
        yield paragraph(words)


def pass_shares(analysis: "Analysis", phase: str) -> str | None:
    """None if the trace ends before the host's part of the phase does."""
    own = analysis.stages[analysis.stages["phase"] == phase]
    if own["share"][own["in_pass"].isna()].sum() > _SMALLEST_SHARE:
        return None
    between, name = own["in_pass"].eq(False), step_name(phase)
    if analysis.recording.on_cpu:
        share = own["share"][between].sum()
        return f"As recorded, a {name} is {1 - share:.0%} forward pass and {share:.0%} between passes."
    step_ns = max(analysis.phases.set_index("phase")["unprofiled_ns"][phase], 1)
    inside, outside = (own["unprofiled_critical_ns"][rows].sum() / step_ns for rows in (~between, between))
    if inside + outside < 0.01:
        return f"The host in a {name}: under 1% of it, in the pass and between passes."
    return f"The host in a {name}: {inside:.0%} in the forward pass, {outside:.0%} between passes."


def stage_titles(analysis: "Analysis") -> dict[str, str]:
    beside_gpu = {} if analysis.recording.on_cpu else {"hidden_ns": "hidden", "waiting_ns": "waiting"}
    return beside_gpu | {"critical_ns": "on path", "unprofiled_critical_ns": "unprofiled"}


def stage_sums(analysis: "Analysis", phase: str | None) -> pd.DataFrame:
    """A row for each side of the pass, with no `stage`, and then one for each of its larger stages."""
    if not len(found := analysis.stages) or (own := found[found["phase"] == phase])["in_pass"].isna().all():
        return pd.DataFrame()

    def row(side: str, stage: object, rows: pd.DataFrame) -> dict[str, object]:
        summed = ("time_ns", "share", *stage_titles(analysis))
        return {"side": side, "stage": stage} | {column: rows[column].sum() for column in summed}

    records = []
    sides = {"in the pass": own["in_pass"].eq(True), "between passes": own["in_pass"].eq(False)}
    for title, chosen in (sides | {"not recorded": own["in_pass"].isna()}).items():
        if len(side := own[chosen]):
            records.append(row(title, "", side))
            large = side[
                side[["time_ns", "critical_ns"]].max(axis=1) >= _SMALLEST_SHARE * own["time_ns"].sum()
            ]
            if set(side["stage"]) - {"forward", "other", "unrecorded"}:
                records += [row(title, name, rows) for name, rows in large.groupby("stage", sort=False)]
    return pd.DataFrame(records)


def stages(analysis: "Analysis", phase: str) -> Iterator[RenderableType]:
    if not len(sums := stage_sums(analysis, phase)):
        return
    columns = stage_titles(analysis)
    lines = [
        [
            f"  {row['stage']}" if row["stage"] else row["side"],
            duration(row["time_ns"]),
            percent(row["share"]),
            *(duration(row[column]) for column in columns),
        ]
        for row in sums.to_dict("records")
    ]
    yield heading(f"The engine's stages during a {step_name(phase)}")
    yield table("l" + "r" * (2 + len(columns)), lines, ("", "recorded", "", *columns.values()))
    yield paragraph(LAST_COLUMNS, style="dim")
