"""How far each role is from its floor."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd
from rich.console import RenderableType

from gpuscope.deployment.tables.files import data_folder
from gpuscope.errors import install_command
from gpuscope.render.terminal import heading, paragraph, table
from gpuscope.units import count, duration, durations, size, step_name

if TYPE_CHECKING:
    from gpuscope.results.analysis import Analysis

Row = Mapping[Hashable, Any]
Columns = dict[str, tuple[str, Callable[[Row], str]]]  # by title: the alignment, and the cell

_MOST_ROWS, _MOST_IN_A_PHASE = 6, 5
_NOTABLE = 0.05


def headroom(analysis: "Analysis") -> Iterator[RenderableType]:
    """The roles that take most of each phase's kernel time."""
    roles = analysis.efficiency
    if len(roles) and roles["floor_ns"].notna().any():
        floored = roles["floor_ns"].notna().groupby(roles["phase"]).transform("any")
        share = roles["time_ns"] / roles.groupby("phase")["time_ns"].transform("sum")
        most = min(_MOST_IN_A_PHASE, max(_MOST_ROWS // roles["phase"][floored].nunique(), 2))
        shown = roles[floored & (share >= _NOTABLE)].groupby("phase").head(most)
        yield heading("Headroom by role, in one step on one GPU")
        yield _table(shown, HEADROOM)
        yield from _best(shown)
    if analysis.efficiency_assumptions:
        yield paragraph(" ".join(analysis.efficiency_assumptions), style="dim")


def efficiency(analysis: "Analysis") -> Iterator[RenderableType]:
    """Every role, and every part."""
    if not len(analysis.efficiency):
        return
    yield heading("Headroom by role, in one step on one GPU")
    yield _table(analysis.efficiency, HEADROOM)
    yield from (paragraph(note, "- ", style="dim") for note in analysis.efficiency_assumptions)
    yield from (paragraph(words, "- ") for words in touched(analysis.experts_touched))
    backends = analysis.efficiency.dropna(subset=["best_ns"])
    if len(backends):
        yield heading("The best in the kernel tables")
        yield _table(backends, BEST)
    elif words := offer_tables(analysis):
        yield paragraph(words, "- ", style="dim")
    for phase, parts in analysis.parts.groupby("phase", sort=False):
        yield heading(f"Work by part, in a {step_name(str(phase))} on one GPU")
        yield _table(parts, PARTS)


def touched(experts: pd.DataFrame) -> Iterator[str]:
    for each in experts.to_dict("records"):
        if each["recorded"]:
            some = f"{each['likely']:.0f} of {count(each['experts'], 'expert')}"
            yield f"By the recorded routing, a {step_name(each['phase'])} touches {some}."


def offer_tables(analysis: "Analysis") -> str | None:
    if data_folder() or analysis.recording.on_cpu:
        return None
    return f"To see the best measured backend for each shape, run: {install_command('tables')}"


def lacks_config(analysis: "Analysis") -> bool:
    serving = len(analysis.phases) and (analysis.phases["phase"] != "unknown").any()
    return bool(serving and not analysis.deployment["model"] and not analysis.recording.on_cpu)


def offer_config(analysis: "Analysis") -> Iterator[RenderableType]:
    if lacks_config(analysis):
        yield paragraph("Add --config with the model's config.json for each role's headroom.", style="dim")


def _best(roles: pd.DataFrame) -> Iterator[RenderableType]:
    """The role that the best measured backend would shorten most, if that is beyond the tables' error."""
    beaten = [row for row in roles.dropna(subset=["best_ns"]).to_dict("records") if row["best_beyond_error"]]
    if row := max(beaten, key=lambda row: row["time_ns"] - row["best_ns"], default=None):
        phase = f"{row['phase']} " * (roles["phase"].nunique() > 1)
        yield paragraph(
            f"Best measured: {phase}{row['role']} in {duration(row['best_ns'])}, with {row['best_backend']}."
        )


def _table(frame: pd.DataFrame, columns: Columns) -> RenderableType:
    """A column with nothing in it is left out. A phase is named once, and only beside others."""
    records = frame.to_dict("records")
    cells = {title: [cell(row) for row in records] for title, (_, cell) in columns.items()}
    kept = [(columns[title][0], title, each) for title, each in cells.items() if any(each)]
    if frame["phase"].nunique() > 1:
        kept.insert(0, ("l", "", list(frame["phase"].mask(frame["phase"].duplicated(), ""))))
    align, titles, values = zip(*kept, strict=True)
    return table("".join(align), zip(*values, strict=True), titles)


def _of(key: str, show: Callable[[Any], str]) -> Callable[[Row], str]:
    return lambda row: "" if pd.isna(row[key]) else show(row[key])


def _floor(row: Row) -> str:
    if pd.isna(row["floor_ns"]):
        return ""
    low, high = row["floor_low_ns"], row["floor_high_ns"]
    return duration(row["floor_ns"]) if pd.isna(low) or pd.isna(high) else durations(low, high)


def _reached(row: Row) -> str:
    if pd.isna(row["floor_ns"]) or not row["time_ns"]:
        return ""
    ends = (row["floor_ns"] if pd.isna(row[key]) else row[key] for key in ("floor_low_ns", "floor_high_ns"))
    shares = dict.fromkeys(f"{100 * ns / row['time_ns']:.0f}" for ns in ends)
    return f"{'-'.join(shares)}%"


def _rate(row: Row) -> str:
    """The one that its limit is about."""
    if str(row["limit"]) == "arithmetic":
        return _of("tflops", "{:,.0f} TFLOP/s".format)(row)
    return _of("gbps", "{:,.0f} GB/s".format)(row)


def _faster(row: Row) -> str:
    if row["best_beyond_error"]:
        return "yes"
    return "within error" if row["best_ns"] < row["time_ns"] else "no"


def _part(row: Row) -> str:
    """Dense layers have a gate-up and a down GEMM too."""
    name = "expert " * (row["role"] == "expert_gemm" and "expert" not in row["part"]) + row["part"]
    return name if pd.isna(row["message_bytes"]) else f"{name} of {size(row['message_bytes'])}"


_ROLE: Columns = {"role": ("l", _of("role", str)), "time": ("r", _of("time_ns", duration))}
HEADROOM: Columns = _ROLE | {
    "floor": ("r", _floor),
    "reached": ("r", _reached),
    "limit": ("l", _of("limit", str)),
    "step at floor": ("r", _of("step_at_floor_ns", duration)),
}
BEST: Columns = _ROLE | {
    "best": ("r", _of("best_ns", duration)),
    "backend": ("w", _of("best_backend", str)),
    "faster": ("w", _faster),
}
PARTS: Columns = {
    "part": ("w", _part),
    "time": ("r", _of("time_ns", duration)),
    "GFLOP": ("r", _of("flops", lambda flops: f"{flops / 1e9:,.{0 if flops >= 1e11 else 2}f}")),
    "bytes": ("r", _of("bytes", size)),
    "rate": ("r", _rate),
    "floor": ("r", _floor),
    "limit": ("l", _of("limit", str)),
}
