"""Blocks as HTML, for the report and for notebooks."""

from html import escape
from pathlib import Path

from plotly.io.json import to_json_plotly

from gpuscope.dashboards.blocks import Block, Chart, Control, Detail, Element, Grid, el
from gpuscope.dashboards.figures import CONFIG
from gpuscope.dashboards.tables import download, table

ASSETS = Path(__file__).parent / "assets"
_GRID_ROWS = 25


def asset(name: str) -> str:
    return (ASSETS / name).read_text(encoding="utf-8")


def as_html(block: Block) -> str:
    match block:
        case str():
            return escape(block)
        case Element(tag, attributes, style, children):
            inline = {"style": ";".join(f"{key}:{value}" for key, value in style.items())} if style else {}
            named = "".join(f' {key}="{escape(value)}"' for key, value in {**attributes, **inline}.items())
            return f"<{tag}{named}>{''.join(map(as_html, children))}</{tag}>"
        case Chart(figure):
            height = {"height": f"{figure['layout']['height']}px"}
            return as_html(
                el(".chart", style=height, data_figure=to_json_plotly(figure | {"config": CONFIG}))
            )
        case Grid(frame, titles, _, file):
            return as_html(el(".sheet", table(frame, titles, _GRID_ROWS), download(frame, file)))
        case Detail(content):
            return as_html(content)
        case Control():
            return ""
