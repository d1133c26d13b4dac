"""Blocks as Dash components."""

import json
from collections.abc import Mapping
from itertools import count
from typing import Any

from dash import dcc, html

from gpuscope.dashboards.blocks import Block, Chart, Control, Detail, Element, Grid
from gpuscope.dashboards.figures import CONFIG
from gpuscope.dashboards.grids import as_ag_grid
from gpuscope.dashboards.tables import download

_SLIDER_STEP = 0.01
# Dash needs ids that differ, also between a page and a detail that is drawn later.
_serial = count()
# A script starts on these when they appear. Without a new id, React would reuse the old element.
_WIDGETS = {"data-scene", "data-poll", "data-reveal", "data-title", "data-hints"}
# What assets/routing.js reads from a control's id.
CONTROL_KEYS = ("serial", "param", "redraws", "clears", "was")


def as_component(block: Block, query: Mapping[str, str] | None = None) -> Any:
    """Grids take their filters and their order from `query`."""
    match block:
        case str():
            return block
        case Element(tag, attributes, style, children):
            named = {"className" if key == "class" else key: value for key, value in attributes.items()}
            if _WIDGETS & named.keys():
                named["id"] = f"widget-{next(_serial)}"
            inside = [as_component(child, query) for child in children] or None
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
            grid = as_ag_grid(block, query or {}, next(_serial))
            csv = as_component(download(block.frame, block.file))
            named = {"className": "sheet", "data-grid": json.dumps(grid.id)}
            return html.Div([grid, csv], **named)  # type: ignore[arg-type]
        case Detail(content):
            return html.Div(
                [dcc.Store(id="detail-query"), html.Div(as_component(content, query), id="detail")]
            )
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
            slider = dcc.Slider(min(marks), max(marks), _SLIDER_STEP, marks=marks, value=value, id=key)
            values: Any = {"data-marks": json.dumps({label: at for at, label in marks.items()})}
            return html.Div(slider, **values)
        case "number" | "text":
            return dcc.Input(value, type=control.kind, id=key, debounce=True, placeholder=control.hint)
