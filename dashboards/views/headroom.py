"""Each role's time against its floor and the best measured."""

import pandas as pd

from gpuscope.dashboards.blocks import Content, Element, el
from gpuscope.dashboards.forms import in_fields
from gpuscope.dashboards.palette import colour
from gpuscope.dashboards.parts import card, swatch
from gpuscope.dashboards.tables import download
from gpuscope.dashboards.views.context import Context
from gpuscope.render.efficiency import (
    BEST,
    HEADROOM,
    PARTS,
    Columns,
    Row,
    lacks_config,
    offer_tables,
    touched,
)

_ABOUT = (
    "In one step on the mean GPU, less waits for peers. "
    "The floor is the time at the GPU's peaks, which no kernel reaches. "
    "The step at floor is without the profiler, if that role alone ran at its floor."
)
_NONE = "\N{EN DASH}"
_SMALL = 0.01


def roles(context: Context) -> Element | None:
    analysis, title = context.analysis, f"Headroom by role in {context.scope.name}"
    own, missing = _own(context, analysis.efficiency), _missing(context)
    if not len(own):
        return card(title, missing) if missing else None
    small = own["time_ns"] < _SMALL * own["time_ns"].sum()
    small &= small.sum() > 2
    columns, longest = (
        HEADROOM | {"best measured": BEST["best"]},
        own[["time_ns", "best_ns"]].astype(float).max().max(),
    )
    measured, parts = own.dropna(subset=["best_ns"]), _own(context, analysis.parts)
    notes = [*analysis.efficiency_assumptions, *touched(_own(context, analysis.experts_touched))]
    notes = list(map(in_fields, notes)) if context.live else notes
    notes += filter(None, [offer_tables(analysis)])
    return card(
        title,
        missing,
        _table(own[~small], columns, longest),
        _key(own),
        _folded(f"{small.sum()} roles under {_SMALL:.0%} each", own[small], columns),
        _folded("The best in the kernel tables", measured, BEST),
        _folded("Work by part", parts, PARTS, el(".actions", download(parts, "parts"))),
        el("p.note", " ".join(notes)) if notes else None,
        note=_ABOUT if own["floor_ns"].notna().any() else "In one step on one GPU.",
        tools=download(own, "headroom"),
    )


def _own(context: Context, frame: pd.DataFrame) -> pd.DataFrame:
    """The whole window has no phase of its own, so it shows them all."""
    return frame[frame["phase"] == context.scope.phase] if context.scope.phase and len(frame) else frame


def _missing(context: Context) -> Element | None:
    analysis = context.analysis
    needs = ["the model's config.json"] * lacks_config(analysis)
    if (needs or len(analysis.efficiency)) and not (analysis.deployment["gpu"] or analysis.recording.on_cpu):
        needs.append("the GPU's name")
    if not needs:
        return None
    link = context.link("Give it in the Deployment view.", "deployment") if context.live else None
    return el("p.finding", f"Floors need {' and '.join(needs)}. ", link)


def _folded(title: str, frame: pd.DataFrame, columns: Columns, *more: Content) -> Element | None:
    return el("details", el("summary", title), _table(frame, columns), more) if len(frame) else None


def _table(frame: pd.DataFrame, columns: Columns, longest: float | None = None) -> Element:
    """The terminal's cells. With the `longest` time, a bar follows the first."""
    records = frame.to_dict("records")
    if frame["phase"].nunique() > 1:
        columns = columns | {"phase": ("l", lambda row: row["phase"])}
    kept = {
        title: (".figure" * (align == "r"), cell)
        for title, (align, cell) in columns.items()
        if any(map(cell, records))
    }
    (first, (_, name)), *rest = kept.items()
    head = el(
        "tr",
        el("th", first.capitalize()),
        el("th") if longest else None,
        (el(f"th{side}", title[0].upper() + title[1:]) for title, (side, _) in rest),
    )
    rows = (
        el(
            "tr",
            el("td", swatch(colour(row["role"])), name(row)),
            el("td", _bar(row, longest)) if longest else None,
            (el(f"td{side}", cell(row) or _NONE) for _, (side, cell) in rest),
        )
        for row in records
    )
    return el(".table.headroom", el("table", el("thead", head), el("tbody", rows)))


def _bar(row: Row, longest: float) -> Element:
    def place(ns: float) -> str:
        return f"{100 * min(ns / longest, 1):.2f}%"

    low: float = row["floor_ns"] if pd.isna(row["floor_low_ns"]) else row["floor_low_ns"]
    layers = {"taken": row["time_ns"]}
    if pd.notna(row["floor_ns"]):
        layers |= {"doubt": row["floor_high_ns"], "floor": low}
    return el(
        ".reach",
        (
            el(f"span.{name}", style={"width": place(ns), "background": colour(row["role"])})
            for name, ns in layers.items()
            if pd.notna(ns)
        ),
        el("span.best", style={"left": place(row["best_ns"])}) if pd.notna(row["best_ns"]) else None,
    )


def _key(own: pd.DataFrame) -> Element | None:
    if own["floor_ns"].isna().all():
        return None
    marks = (
        ("floor", "floor", True),
        ("doubt", "its range", (own["floor_high_ns"] > own["floor_low_ns"]).any()),
        ("taken", "time taken", True),
        ("best", "best measured", own["best_ns"].notna().any()),
    )
    shown = (
        el("span", el(f"span.swatch.{name}", style={"background": "var(--text)"}), words)
        for name, words, drawn in marks
        if drawn
    )
    return el(".legend", shown, el("span", f"{_NONE} not known"))
