"""A grid as a Dash component. Its filters and its order live in the URL, and its CSV follows them."""

import json
import math
from collections.abc import Mapping
from typing import Any

import dash_ag_grid
import pandas as pd

from gpuscope.dashboards.blocks import Grid
from gpuscope.dashboards.palette import colour
from gpuscope.dashboards.tables import is_figure

_ROW_PX, _HEAD_PX, _ROWS = 30, 76, 13
_TEXT_TESTS = ("contains", "notContains", "equals", "notEqual", "startsWith", "endsWith")
_NUMBER_TESTS = ("greaterThan", "greaterThanOrEqual", "lessThan", "lessThanOrEqual", "equals", "notEqual")


def as_ag_grid(grid: Grid, query: Mapping[str, str], serial: int) -> Any:
    frame = grid.frame[list(grid.titles)]
    state = {
        "filter": {"filterModel": filters(frame, query.get(f"{grid.pick}_filter", ""))},
        "sort": {"sortModel": order(frame, query.get(f"{grid.pick}_sort", ""))},
        "partialColumnState": True,
    }
    definitions = []
    for place, (column, title) in enumerate(grid.titles.items()):
        definition: dict[str, Any] = {"field": column, "headerName": title, "flex": 1, "minWidth": 104}
        if column.endswith("_ns"):  # a filter's bound is typed in the unit that the heading names
            frame = frame.assign(**{column: frame[column].astype("Float64") / 1e3})
            definition |= {
                "headerName": f"{title} (us)",
                "valueFormatter": {"function": "tenths(params.value)"},
            }
        figure = is_figure(frame, column)
        definition |= {
            "filter": "agNumberColumnFilter" if figure else "agTextColumnFilter",
            "filterParams": {
                "filterOptions": _NUMBER_TESTS if figure else _TEXT_TESTS,
                "maxNumConditions": 1,
            },
        }
        if figure:
            definition |= {"type": "rightAligned", "sortingOrder": ["desc", "asc", None]}
        if column == "role":
            marks = [
                {"condition": f"params.value == '{role}'", "style": {"--mark": colour(role)}}
                for role in frame[column].unique()
            ]
            definition |= {"cellStyle": {"styleConditions": marks}, "cellClass": "marked", "minWidth": 150}
        definitions.append(definition | ({"flex": 3.5, "minWidth": 220} if place == 0 else {}))
    frame = frame.assign(key=[f"{place} {name}" for place, name in enumerate(frame.iloc[:, 0])])
    return dash_ag_grid.AgGrid(
        id={"grid": grid.pick, "serial": serial},
        getRowId="params.data.key",
        rowData=frame.astype(object).where(frame.notna(), None).to_dict("records"),
        columnDefs=definitions,
        defaultColDef={"floatingFilter": True, "suppressHeaderFilterButton": True},
        dashGridOptions={
            "rowHeight": _ROW_PX,
            "headerHeight": 34,
            "animateRows": False,
            "initialState": state,
            "context": {"pick": grid.pick},
        },
        eventListeners={event: ["remember(params)"] for event in ("filterChanged", "sortChanged")},
        style={"height": _HEAD_PX + _ROW_PX * min(len(frame), _ROWS)},
        className="grid",
    )


def filters(frame: pd.DataFrame, text: str) -> dict[str, Any]:
    """From `{"kernel": ["contains", "gemm"]}`. A URL may be stale, so what does not fit is left out."""
    try:
        asked = json.loads(text, parse_int=float)
    except (ValueError, RecursionError):
        return {}
    model: dict[str, Any] = {}
    for column in frame.columns if isinstance(asked, dict) else ():
        match is_figure(frame, column), asked.get(column):
            case True, [test, float(bound)] if test in _NUMBER_TESTS and math.isfinite(bound):
                model[column] = {"filterType": "number", "type": test, "filter": bound}
            case False, [test, str(words)] if test in _TEXT_TESTS:
                model[column] = {"filterType": "text", "type": test, "filter": words}
    return model


def order(frame: pd.DataFrame, text: str) -> list[dict[str, str]]:
    """From `role,-count`, in which a minus puts the largest first."""
    asked = {word.removeprefix("-"): "desc" if word.startswith("-") else "asc" for word in text.split(",")}
    return [{"colId": column, "sort": way} for column, way in asked.items() if column in frame.columns]
