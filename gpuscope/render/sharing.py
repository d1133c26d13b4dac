"""Who slows whom in a trace, and solo against shared recordings."""

from collections.abc import Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd
from rich.console import RenderableType

from gpuscope.render.health import label
from gpuscope.render.terminal import heading, paragraph, table, text
from gpuscope.units import count, duration, percent, speedup, step_name

if TYPE_CHECKING:
    from gpuscope.interference.recordings import SoloAndShared
    from gpuscope.replay.sharing import Sharing
    from gpuscope.results.analysis import Analysis

Row = Mapping[Hashable, Any]
_NOTABLE = 0.005
_ENOUGH_COMPARED = 0.5
_MOST_ROWS, _MOST_DETAILED_ROWS = 4, 15
_WITHHELD = {
    "never_alone": "never seen alone",
    "solo_times_disagree": "solo times disagree",
    "too_few_samples": "too few samples",
}
_TURNS = {
    "concurrent": "run together for {overlap}",
    "time_sliced": "take turns, and only seem to overlap: their kernels spend {out} switched out",
    "unknown": "overlap for {overlap}, but may be taking turns, so no slowdown is given",
}


def sharing(analysis: "Analysis", detailed: bool) -> Iterator[RenderableType]:
    found, path = analysis.sharing, analysis.critical_path
    if found is None or path is None:
        return
    least = 0 if detailed else _NOTABLE * path.length_ns
    matrix = found.matrix[found.matrix["beside_ns"] >= least]
    # CPU ops are too unsteady for a withheld figure to be news.
    if analysis.recording.on_cpu and not detailed:
        matrix = matrix[matrix["verdict"] == "slower"]
    measured = found.matrix[found.matrix["slowdown"].notna()] if len(matrix) else matrix
    waits = found.sm_waits if (found.path_sm_wait_ns or 0) >= least else found.sm_waits[:0]
    if not (len(matrix) or len(waits) or len(found.processes)):
        return
    yield heading(f"Sharing the {'cores' if analysis.recording.on_cpu else 'GPU'} (totals over the window)")
    yield from (paragraph(about_processes(pair)) for pair in found.processes.to_dict("records"))
    if len(matrix) and (doubt := thin_evidence(found)):
        yield paragraph(doubt, "! ")
    if len(measured):
        yield _matrix(measured.head(_MOST_DETAILED_ROWS if detailed else _MOST_ROWS))
    rows = [*cost(found, path.length_ns), *withheld(found.matrix)] if len(matrix) else []
    rows += _waits(waits, path.length_ns, detailed)
    yield table("lw", rows) if rows else text("")
    if detailed and len(kernels := found.kernels[found.kernels["slowdown"].notna()]):
        yield heading("Slowdown by kernel")
        yield _matrix(kernels.head(_MOST_DETAILED_ROWS))


def solo_and_shared(result: "SoloAndShared") -> Iterator[RenderableType]:
    tag = label(result.synthetic, result.on_cpu)
    for step in result.steps.to_dict("records"):
        name = step_name(step["phase"])
        yield text(
            f"{tag}A {name} takes {duration(step['shared_ns'])} shared and {duration(step['solo_ns'])} "
            f"alone: {_figure(step)}.",
            "bold",
        )
    if not len(result.steps):
        yield text(f"{tag}The recordings have no steps of one phase and size in common.", "bold")
    for title, rows in (("role", result.roles), ("kernel", result.kernels)):
        yield heading(f"By {title}")
        cells = [
            (
                row["victim"],
                _figure(row),
                f"{row['samples']:,}/{row['solo_samples']:,}",
                _duration(row["lost_ns"]),
            )
            for row in rows.head(_MOST_DETAILED_ROWS).to_dict("records")
        ]
        yield table("wwrr", cells, (title, "slowdown (95%)", "shared/solo", "lost"))


def _matrix(rows: pd.DataFrame) -> RenderableType:
    cells = [
        (
            row["victim"],
            _neighbour(row),
            _figure(row),
            f"{row['samples']:,}/{row['solo_samples']:,}",
        )
        for row in rows.to_dict("records")
    ]
    return table("wwwr", cells, ("victim", "beside", "slowdown (95%)", "beside/alone"))


def _neighbour(row: Row) -> str:
    facts: list[str] = [count(row["aggressor_sms"], "SM")] if pd.notna(row["aggressor_sms"]) else []
    facts += ["other process"] * (row["scope"] == "processes")
    return f"{row['aggressor']}" + f" ({', '.join(facts)})" * bool(facts)


def _figure(row: Row) -> str:
    if pd.isna(row["slowdown"]):
        return _WITHHELD[row["verdict"]]
    return (
        f"{row['slowdown']:.2f}x"
        if pd.isna(row["low"])
        else speedup(row["slowdown"], row["low"], row["high"])
    )


def _duration(ns: Any) -> str:
    return "-" if pd.isna(ns) else duration(ns)


def about_processes(pair: Row) -> str:
    words = _TURNS[pair["mode"]].format(
        overlap=duration(pair["overlap_ns"]), out=_duration(pair["switched_out_ns"])
    )
    how = "are on one GPU" if pair["evidence"] == "uuid" else "are on one GPU, to judge by their timing"
    return f"Ranks {pair['rank']} and {pair['other_rank']} {how}. They {words}."


def thin_evidence(found: "Sharing") -> str | None:
    """The caveat for slowdowns that rest on a small part of the time beside a neighbour."""
    if not 0 < found.compared_ns < _ENOUGH_COMPARED * found.beside_ns:
        return None
    return (
        f"Only {duration(found.compared_ns)} of the {duration(found.beside_ns)} beside a neighbour could be "
        "compared with the same work alone. The slowdowns may not hold for the rest, so the total loss is "
        "unknown."
    )


def cost(found: "Sharing", length_ns: int) -> Iterator[tuple[str, str]]:
    if found.lost_ns and found.path_lost_ns is not None:
        share = percent(found.path_lost_ns / max(length_ns, 1))
        on_path = f"{duration(found.path_lost_ns)} of it on the critical path ({share})"
        yield "lost", f"about {duration(found.lost_ns)} where a slowdown is shown, {on_path}"
    elif found.compared_ns:
        yield (
            "lost",
            "no slowdown stands out from the noise" + " in what was compared" * bool(thin_evidence(found)),
        )


def withheld(matrix: pd.DataFrame) -> Iterator[tuple[str, str]]:
    measured, beside = matrix[matrix["slowdown"].notna()], matrix["beside_ns"].sum()
    rows = matrix[~matrix["victim"].isin(measured["victim"])].sort_values("beside_ns", ascending=False)
    reasons = [
        f"{', '.join(alike['victim'][:3])} ({_WITHHELD[str(verdict)]})"
        for verdict, alike in rows.drop_duplicates("victim").groupby("verdict", sort=False)
    ]
    if reasons and rows["beside_ns"].sum() >= 0.1 * beside:
        yield "no figure", "; ".join(reasons)


def _waits(waits: pd.DataFrame, length_ns: int, detailed: bool) -> Iterator[tuple[str, str]]:
    if not len(waits):
        return
    ranked = waits.sort_values("path_ns", ascending=False, kind="stable").head(5 if detailed else 1)
    worst = "; ".join(
        f"{row['victim']} behind {row['aggressor']} {count(row['count'], 'time')}, "
        f"up to {duration(row['longest_ns'])}"
        for row in ranked.to_dict("records")
    )
    on_path = int(waits["path_ns"].sum())
    total = f"{duration(waits['wait_ns'].sum())}, {duration(on_path)} of it on the critical path"
    yield "SM waits", f"{total} ({percent(on_path / max(length_ns, 1))}): {worst}"
