"""What a view is drawn from: a run, and the URL's parameters. The server keeps nothing about a tab."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode

from gpuscope.analysis.devices import working_devices
from gpuscope.dashboards.blocks import Content, Element, el
from gpuscope.dashboards.fields import CORRECTIONS, Field
from gpuscope.dashboards.forms import in_fields, keywords
from gpuscope.dashboards.library import Library, Run
from gpuscope.dashboards.timeline.inspection import Inspector
from gpuscope.replay.breakdown import Breakdown
from gpuscope.results.analysis import Analysis
from gpuscope.units import step_name

# These belong to the run, and go with it from view to view. Any other parameter belongs to one view.
SHARED = ("phase", *(each.name for each in CORRECTIONS))


@dataclass(frozen=True)
class Scope:
    """The steps that figures are means over: those of one phase, or the whole window as one."""

    phase: str | None
    name: str
    part: Breakdown
    steps: int
    rank_steps: int


@dataclass(frozen=True)
class Context:
    """With no `library` the page is a file, and has neither links nor controls."""

    run: Run | None
    query: Mapping[str, str] = field(default_factory=dict)
    library: Library | None = None

    @property
    def live(self) -> bool:
        return self.library is not None

    @property
    def analysis(self) -> Analysis:
        assert self.run and self.run.analysis
        return self.run.analysis

    @property
    def inspector(self) -> Inspector:
        assert self.run and self.run.inspector
        return self.run.inspector

    @property
    def scopes(self) -> list[Scope]:
        analysis = self.analysis
        if analysis.total and not analysis.by_phase:
            gpus = int(analysis.devices.groupby("rank")["busy_ns"].agg(working_devices).sum())
            return [Scope(None, "the trace", analysis.total, 1, gpus)]
        return [
            Scope(phase, f"a {step_name(phase)}", part, max(part.steps, 1), max(part.rank_steps, 1))
            for phase, part in analysis.by_phase.items()
        ]

    @property
    def scope(self) -> Scope:
        return next((each for each in self.scopes if each.phase == self.query.get("phase")), self.scopes[0])

    def number(self, name: str, low: float, high: float) -> float | None:
        """A URL may be stale or mistyped, so a value that is out of range counts as none."""
        try:
            value = float(self.query.get(name, ""))
        except ValueError:
            return None
        return value if math.isfinite(value) and low <= value <= high else None

    def keywords(self, fields: Iterable[Field]) -> dict[str, Any]:
        return keywords(fields, self.query, self.library.files if self.library else {})

    def reword(self, words: str) -> str:
        """A page has fields where the terminal has flags. A file has neither, and keeps the flags."""
        return in_fields(words) if self.live else words

    def row(self, name: str, size: int) -> int | None:
        value = self.number(name, 0, size - 1)
        return None if value is None else int(value)

    def url(self, view: str | None = None, **changes: object) -> str:
        """With no `view`, this one keeps all that is not changed. A view that is named starts afresh.

        Controls change the address after a link is written, so `sets` tells assets/routing.js which
        parameters the link means. It takes the rest from the address.
        """
        run = self.run and self.run.name
        kept: dict[str, object]
        if changes.get("run", run) != run:
            kept = {"view": view or self.query.get("view")}
        elif view is None:
            kept = {**self.query, "sets": ",".join(changes)}
        else:
            kept = {"view": view, **{name: self.query.get(name) for name in SHARED}}
            if shared := [name for name in changes if name in SHARED]:
                kept["sets"] = ",".join(["view", *shared])
        values = {"run": run, **kept, **changes}
        return "?" + urlencode({key: value for key, value in values.items() if value is not None})

    def link(self, words: Content, view: str | None = None, **changes: object) -> Content:
        """In a file, only the words."""
        return el("a", words, href=self.url(view, **changes)) if self.live else words

    def button(self, words: str, view: str | None = None, **changes: object) -> Element | None:
        return el("a.button", words, href=self.url(view, **changes)) if self.live else None

    def phase_switch(self) -> Element | None:
        """A report holds a view once for each phase, and these are jumps between them."""
        if not (self.live or "view" in self.query) or len(self.scopes) < 2:
            return None
        links = (
            el(
                "a",
                each.phase,
                href=self.url(phase=each.phase) if self.live else f"#{self.query['view']}-{each.phase}",
                aria_current=str(each == self.scope).lower(),
            )
            for each in self.scopes
        )
        return el("nav.segments", links, aria_label="Phase")

    def heading(self, title: str, note: str) -> Element:
        return el(".heading", el("div", el("h2", title), el("p.note", note)), self.phase_switch())
