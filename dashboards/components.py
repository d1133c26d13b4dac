"""Blocks as Dash components."""

from itertools import count
from typing import Any

import dash_ag_grid
from dash import dcc, html

from gpuscope.dashboards.blocks import Block, Chart, Control, Detail, Element, Grid
from gpuscope.dashboards.figures import CONFIG
from gpuscope.dashboards.palette import colour
from gpuscope.dashboards.tables import is_figure

_GRID_ROW_PX, _GRID_HEAD_PX, _GRID_ROWS = 30, 76, 13
# Dash needs ids that differ, also between a page and a detail that is drawn later.
_serial = count()
# A script starts on these when they appear. Without a new id, React would reuse the old element.
_WIDGETS = {"data-scene", "data-poll", "data-reveal", "data-title", "data-hints"}
# What assets/routing.js reads from a control's id.
CONTROL_KEYS = ("serial", "param", "redraws", "clears", "was")


def as_component(block: Block) -> Any:
    match block:
        case str():
            return block
        case Element(tag, attributes, style, children):
            named = {"className" if key == "class" else key: value for key, value in attributes.items()}
            if _WIDGETS & named.keys():
                named["id"] = f"widget-{next(_serial)}"
            inside = [as_component(child) for child in children] or None
            return getattr(html, tag.capitalize())(
                inside, **named, **({"style": dict(style)} if style else {})
            )
        case Chart(figure):
            height = {"height": figure["layout"]["height"]}
            config: Any = CONFIG
            return dcc.Graph(
                id={"chart": next(_serial)}, figure=figure, config=config, style=height, className="chart"
            )
        case Grid():
            return _grid(block)
        case Detail(content):
            return html.Div([dcc.Store(id="detail-query"), html.Div(as_component(content), id="detail")])
        case Control():
            return _control(block)


def _control(control: Control) -> Any:
    value: Any = control.value
    shown = "" if value is None else value if isinstance(value, str) else f"{value:g}"
    parts = (next(_serial), control.name, control.redraws, " ".join(control.clears), shown)
    key = dict(zip(CONTROL_KEYS, parts, strict=True))
    options: Any = [{"value": option, "label": label} for option, label in control.options.items()]
    match control.kind:
        case "choice":
            return dcc.Dropdown(
                options, value, id=key, clearable=False, searchable=len(options) > 8, placeholder=control.hint
            )
        case "switch":
            return dcc.Checklist(options, shown.split(",") if shown else [], id=key, className="switches")
        case "slider":
            marks = dict(control.options)
            return dcc.Slider(min(marks), max(marks), 0.05, marks=marks, value=value, id=key)
        case "number" | "text":
            return dcc.Input(value, type=control.kind, id=key, debounce=True, placeholder=control.hint)


def _grid(grid: Grid) -> Any:
    frame = grid.frame[list(grid.titles)]
    definitions = []
    for place, (column, title) in enumerate(grid.titles.items()):
        definition: dict[str, Any] = {"field": column, "headerName": title, "flex": 1, "minWidth": 104}
        if column.endswith("_ns"):  # a filter's bound is typed in the unit that the heading names
            frame = frame.assign(**{column: frame[column].astype("Float64") / 1e3})
            definition |= {
                "headerName": f"{title} (us)",
                "valueFormatter": {"function": "tenths(params.value)"},
            }
        if is_figure(frame, column):
            definition |= {"type": "rightAligned", "filter": "agNumberColumnFilter"}
            definition |= {
                "filterParams": {"defaultOption": "greaterThan"},
                "sortingOrder": ["desc", "asc", None],
            }
        if column == "role":
            marks = [
                {"condition": f"params.value == '{role}'", "style": {"--mark": colour(role)}}
                for role in frame[column].unique()
            ]
            definition |= {"cellStyle": {"styleConditions": marks}, "cellClass": "marked", "minWidth": 150}
        definitions.append(definition | ({"flex": 3.5, "minWidth": 220} if place == 0 else {}))
    frame = frame.assign(key=[f"{place} {name}" for place, name in enumerate(frame.iloc[:, 0])])
    return dash_ag_grid.AgGrid(
        id={"grid": grid.pick},
        getRowId="params.data.key",
        rowData=frame.astype(object).where(frame.notna(), None).to_dict("records"),
        columnDefs=definitions,
        defaultColDef={"filter": True, "floatingFilter": True, "suppressHeaderFilterButton": True},
        dashGridOptions={"rowHeight": _GRID_ROW_PX, "headerHeight": 34, "animateRows": False},
        style={"height": _GRID_HEAD_PX + _GRID_ROW_PX * min(len(frame), _GRID_ROWS)},
        className="grid",
    )
