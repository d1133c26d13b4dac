"""Who slows whom: within the trace, and in the sharing experiment."""

from collections.abc import Iterator

import pandas as pd

from gpuscope.dashboards import palette
from gpuscope.dashboards.blocks import Chart, Content, Control, Element, el
from gpuscope.dashboards.figures import Trace, axis, chart, heat, hover, plain, rule
from gpuscope.dashboards.library import Run
from gpuscope.dashboards.parts import absent, card, columns, labelled, stack, tags, tile, tiles
from gpuscope.dashboards.tables import download, table
from gpuscope.dashboards.views.context import Context
from gpuscope.interference.advice import arrangement
from gpuscope.interference.summary import Interference
from gpuscope.render import sharing as sentences
from gpuscope.replay.sharing import Sharing
from gpuscope.units import duration, percent

_MOST_VICTIMS, _MOST_AGGRESSORS = 12, 7
_TIMES = "{:.2f}x".format


def page(context: Context) -> Element:
    assert context.run
    others = [run for run in context.library.runs.values() if not run.sample] if context.library else []
    measured = next((run for run in (context.run, *others) if run.interference), None)
    return stack(
        el(
            ".heading",
            el(
                "div",
                el("h2", "Sharing"),
                el("p.note", "What work that shares a GPU costs its neighbours."),
            ),
        ),
        _experiment(context, measured) if measured else None,
        _in_trace(context) if context.run.inspector else None,
        None if measured or not context.live else _no_experiment(),
    )


def _no_experiment() -> Element:
    how = (
        "The experiment runs two tenants alone and together, in each mode and at each split. Open its folder."
    )
    command = "gpuscope interference -o sharing && gpuscope dashboard sharing"
    return card("How best to split a GPU", absent("No sharing experiment is open", how, command))


def _matrix(rows: pd.DataFrame) -> Chart:
    """Rows have victim, aggressor, slowdown, low, high and samples, and no pair twice."""
    victims, aggressors = (
        rows["victim"].unique()[:_MOST_VICTIMS],
        rows["aggressor"].unique()[:_MOST_AGGRESSORS],
    )
    records = rows.to_dict("records")
    words = [
        hover(
            f"{row['victim']} beside {row['aggressor']}: {row['slowdown']:.2f}x",
            f"95% interval {row['low']:.2f} to {row['high']:.2f}" if pd.notna(row["low"]) else "no interval",
            f"{row['samples']:,} samples",
        )
        for row in records
    ]
    cells, texts = (
        rows.assign(value=values)
        .pivot(index="victim", columns="aggressor", values="value")
        .loc[victims, aggressors]
        for values in (rows["slowdown"].astype(float), words)
    )
    drawn = heat(cells, "slowdown (x)", 1, max(cells.max(axis=None), 1.5))
    drawn |= {"hovertext": texts.fillna("").to_numpy().tolist(), "texttemplate": "%{z:.2f}"}
    x, y = (axis(title, type="category", showgrid=False) for title in ("Beside", "Slowed"))
    return chart([drawn], x, y | {"autorange": "reversed"}, max(80 + 30 * len(victims), 250))


def _costs(found: Sharing, length_ns: int) -> Element:
    lost = waited = None
    for _, words in sentences.cost(found, length_ns):
        whole = found.lost_ns and not sentences.thin_evidence(found)
        unsure = "unknown" if sentences.thin_evidence(found) else "none shown"
        lost = tile("Lost beside neighbours", duration(found.lost_ns or 0) if whole else unsure, words)
    if found.sm_wait_ns is not None and (on_path := found.path_sm_wait_ns) is not None:
        words = f"{duration(on_path)} of it on the critical path ({percent(on_path / max(length_ns, 1))})"
        words = words if on_path else "none of it on the critical path"
        waited = tile("Waiting for free SMs", duration(found.sm_wait_ns), words, "sm_wait")
    compared = f"{duration(found.compared_ns) if found.compared_ns else 'none'} of it could be compared"
    beside = tile("Beside a neighbour", duration(found.beside_ns), compared) if len(found.matrix) else None
    return tiles(beside, lost, waited)


def _caveats(found: Sharing) -> Iterator[Element]:
    lines = [
        *map(sentences.about_processes, found.processes.to_dict("records")),
        sentences.thin_evidence(found),
        *(f"No figure for {words}." for _, words in sentences.withheld(found.matrix)),
    ]
    return (el("p.finding", line) for line in lines if line)


def _in_trace(context: Context) -> Iterator[Content]:
    found, path = context.analysis.sharing, context.analysis.critical_path
    if found is None or path is None:
        how = "Record work on several streams, or the processes that share a GPU as one job."
        yield card("Within this trace", absent("No op had a neighbour", how))
        return
    yield _costs(found, path.length_ns)
    yield el("p.note", f"Totals over all ranks and steps, which take {duration(path.length_ns)} as recorded.")
    yield from _caveats(found)
    matrix = found.matrix
    matrix = matrix.assign(
        aggressor=matrix["aggressor"].where(
            matrix["scope"] != "processes", matrix["aggressor"].astype(str) + ", other process"
        )
    )
    measured = matrix[matrix["slowdown"].notna()]
    longest = matrix.sort_values("beside_ns", ascending=False)
    longest["matched_ns"] = longest["matched_ns"].astype("Int64").where(longest["slowdown"].notna())
    how = "That needs the same kernel both alone and beside a neighbour, several times. Record more steps."
    titles = {
        "victim": "Slowed",
        "aggressor": "Beside",
        "beside_ns": "Together",
        "matched_ns": "Compared",
        "slowdown": "Slowdown",
        "verdict": "Verdict",
    }
    yield columns(
        card(
            "Interference within this trace",
            _matrix(measured) if len(measured) else absent("No slowdown could be measured", how),
            note="An op's time beside a neighbour, over its time alone. Blank: not measurable."
            + " It rests on little: see above." * bool(sentences.thin_evidence(found)),
        ),
        card(
            "Longest together",
            table(
                longest,
                titles,
                8,
                slowdown=_TIMES,
                verdict=lambda v: v.replace("_", " "),
            ),
            note="Totals over all ranks and steps, of every phase.",
            tools=download(longest, "interference"),
        )
        if len(matrix)
        else None,
    )
    waits = {
        "victim": "Waited",
        "aggressor": "Behind",
        "count": "Times",
        "wait_ns": "In all",
        "longest_ns": "Longest",
        "path_ns": "On the path",
    }
    pairs = {
        "rank": "Rank",
        "other_rank": "With",
        "mode": "Mode",
        "overlap_ns": "Overlap",
        "switched_out_ns": "Switched out",
    }
    yield columns(
        card(title, table(frame, names, 6), tools=download(frame, file))
        for title, frame, names, file in (
            ("Waits for free SMs", found.sm_waits, waits, "sm-waits"),
            ("Ranks on one GPU", found.processes, pairs, "shared-gpus"),
        )
        if len(frame)
    )


def _experiment(context: Context, run: Run) -> Iterator[Content]:
    result = run.interference
    assert result
    advice = []
    for choice in result.advice:
        who = f"{choice.first} and {choice.second}"
        title = (
            f"Run {who} with {arrangement(choice.mode, choice.split)}"
            if choice.mode
            else f"Do not let {who} share"
        )
        gain = (
            el(".gain", el("strong", f"{choice.throughput:.2f}x"), "throughput")
            if choice.mode
            else el("span.tag", "keep apart")
        )
        commands = el("code.block", "\n".join(choice.commands)) if choice.commands else None
        advice.append(el(".change", gain, el("div", el("h4", title), el("p", choice.reason), commands)))
    cores = " These figures say nothing about a GPU." * result.on_cpu
    notes = el("ul", (el("li.note", note) for note in result.notes)) if result.notes else None
    yield card(
        "How best to share",
        advice,
        notes,
        note=f"Measured in {run.name}, on {result.hardware}.{cores}",
        tools=tags(False, result.on_cpu),
    )
    if not len(result.pairs):
        return
    pairs = result.pairs.assign(how=_arrangements(result.pairs))[~result.pairs["probe"].astype(bool)]
    yield columns(_measured_matrix(context, result), _sweep(context, result))
    titles = {
        "first": "First",
        "second": "Second",
        "how": "Arrangement",
        "first_p99_slowdown": "First's p99",
        "second_p99_slowdown": "Second's p99",
    }
    titles |= {"throughput": "Throughput", "fairness": "Fairness", "resource": "They compete for"}
    times = dict.fromkeys(("first_p99_slowdown", "second_p99_slowdown", "throughput"), _TIMES)
    yield card(
        "Every arrangement",
        table(pairs, titles, 30, **times),
        note="Against each tenant alone. A throughput of 1 is no better than taking turns.",
        tools=download(pairs, "arrangements"),
    )


def _arrangements(rows: pd.DataFrame) -> list[str]:
    return [
        arrangement(mode, None if pd.isna(split) else split)
        for mode, split in zip(rows["mode"], rows["split"], strict=True)
    ]


def _choice(context: Context, name: str, options: list[str]) -> tuple[int, Content]:
    place = context.row(name, len(options)) or 0
    control = Control(
        "choice", name, str(place), "page", {str(at): words for at, words in enumerate(options)}
    )
    return place, el(".toolbar", labelled(name.capitalize(), control)) if context.live and len(
        options
    ) > 1 else None


def _measured_matrix(context: Context, result: Interference) -> Element:
    rows = result.slowdowns[result.slowdowns["victim"].isin(result.limit)]  # stressors are only neighbours
    rows = rows.assign(how=_arrangements(rows))
    options = rows["how"].value_counts(sort=True).index.tolist()
    place, control = _choice(context, "arrangement", options)
    shown = rows[rows["how"] == options[place]].drop_duplicates(["victim", "aggressor"])
    return card(
        "Interference matrix",
        control,
        _matrix(shown),
        note=f"A step's median time beside a neighbour over its time alone, with {options[place]}.",
        tools=download(shown, "slowdowns"),
    )


def _sweep(context: Context, result: Interference) -> Element:
    pairs = result.pairs
    pairs = pairs[~pairs["probe"].astype(bool) & pairs["split"].notna() & (pairs["mode"] != "priority")]
    sweeps = [mine.sort_values("split") for _, mine in pairs.groupby(["first", "second", "mode"], sort=False)]
    if not sweeps:
        how = "No mode that divides the device was measured. Green contexts and MPS can."
        return card(
            "Split sweep", absent("No split was tried", how, "gpuscope interference --split 25,50,75")
        )
    heads = [mine.iloc[0] for mine in sweeps]
    place, control = _choice(context, "sweep", [f"{h['mode']}: {h['first']}, {h['second']}" for h in heads])
    mine, head = sweeps[place], heads[place]

    def line(name: str, column: str, fill: str, dash: str = "solid") -> Trace:
        return {
            "type": "scatter",
            "mode": "lines+markers",
            "name": plain(name),
            "x": (100 * mine["split"].astype(float)).tolist(),
            "y": mine[column].tolist(),
            "line": {"color": fill, "dash": dash},
            "hovertext": [hover(f"{name}: {value:.2f}x") for value in mine[column]],
        }

    traces = [
        line(f"{head[seat]} p99", f"{seat}_p99_slowdown", fill)
        for seat, fill in zip(
            ("first", "second"), (palette.colour("prefill_step"), palette.colour("decode_step")), strict=True
        )
    ]
    traces.append(line("throughput", "throughput", palette.MUTED, "dash"))
    limits = {limit for seat in ("first", "second") if (limit := result.limit.get(head[seat]))}
    x = axis(f"Share for {head['first']} (%)", range=[0, 100], showgrid=False)
    return card(
        "Split sweep",
        control,
        chart(
            traces,
            x,
            axis("Against running alone (x)", rangemode="tozero"),
            300,
            shapes=[rule("y", at, "limit") for at in limits],
        ),
        note=f"With {head['mode']}. Look for the most throughput where both lines are under their limit.",
        tools=download(mine, "sweep"),
    )
