"""What a page is made of. The app turns these into Dash components, and the report into HTML.

A string is always text and never markup, so names from a trace need no care here.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import pandas as pd


@dataclass(frozen=True)
class Element:
    tag: str
    attributes: Mapping[str, str]
    style: Mapping[str, str]
    children: tuple["Block", ...]


@dataclass(frozen=True)
class Chart:
    """A Plotly figure. A point whose `customdata` is a query string leads there."""

    figure: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Grid:
    """A table to sort and filter. A click on a row puts its first cell in the URL, as `pick`.

    It has its own CSV button, for `file`.csv: every column of the rows shown, in their order.
    """

    frame: pd.DataFrame
    titles: Mapping[str, str]
    pick: str
    file: str = "kernels"


@dataclass(frozen=True)
class Control:
    """An input whose value lives in the URL, as `name`. A change redraws the `Detail`, or else the page."""

    kind: Literal["choice", "switch", "slider", "number", "text"]
    name: str
    value: str | float | None
    redraws: Literal["page", "detail"]
    options: Mapping[Any, str] = field(default_factory=dict)  # a slider's are its marks
    hint: str = ""
    clears: Sequence[str] = ()


@dataclass(frozen=True)
class Detail:
    """The part of a page that follows its controls or its selection."""

    content: "Block"


Block = Element | Chart | Grid | Control | Detail | str
Content = Block | None | Iterable["Content"]


def el(
    selector: str, *content: Content, style: Mapping[str, str] | None = None, **attributes: str
) -> Element:
    """`el("p.note", "Words")`. An underscore in an attribute's name stands for a hyphen."""
    tag, *classes = selector.split(".")
    named = {name.replace("_", "-"): value for name, value in attributes.items()}
    if classes:
        named["class"] = " ".join(classes)
    return Element(tag or "div", named, style or {}, tuple(_flat(content)))


def _flat(content: Content) -> Iterator[Block]:
    if isinstance(content, Block):
        yield content
    elif content is not None:
        for each in content:
            yield from _flat(each)
