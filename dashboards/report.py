"""The dashboard's views as one HTML file that needs no server and no network."""

import base64
import hashlib
from dataclasses import replace
from html import escape
from os import PathLike

from plotly.offline import get_plotlyjs

from gpuscope.dashboards.blocks import Block, Detail, Element, el
from gpuscope.dashboards.library import Run
from gpuscope.dashboards.markup import as_html, asset
from gpuscope.dashboards.views import VIEWS, draw, masthead
from gpuscope.dashboards.views.choices import can_rescale
from gpuscope.dashboards.views.context import Context
from gpuscope.render.output import check_output, drafted
from gpuscope.results.analysis import Analysis, proposals_of
from gpuscope.results.recording import files_of

_SCRIPTS = ("page.js", "painter.js", "scene.js")
_BY_PHASE = ("timeline", "launches", "moe", "whatif")  # the Overview lays out its own phases


def write_report(analysis: Analysis, path: str | PathLike[str]) -> None:
    write_run(Run.of(analysis), path)


def write_run(run: Run, path: str | PathLike[str]) -> None:
    read = files_of(run.analysis.recording) if run.analysis else ()
    with drafted(check_output(path, [*run.paths, *read])) as draft:
        draft.write_bytes(_page(run).encode(errors="replace"))


def _page(run: Run) -> str:
    context = Context(run)
    names = _sections(run)
    tabs = [el("a", VIEWS[name].title, href=f"#{name}") for name in names]
    head = masthead(el("span.brand", "gpuscope"), tabs, context, el("span.note.name.run", run.name))
    main = el("main", (el("section", _view(run, name), id=name) for name in names))
    scripts = [get_plotlyjs(), *map(asset, _SCRIPTS)]
    hashes = " ".join(
        f"'sha256-{base64.b64encode(hashlib.sha256(s.encode()).digest()).decode()}'" for s in scripts
    )
    policy = f"default-src 'none'; script-src {hashes}; style-src 'unsafe-inline'; img-src data: blob:"
    icon = base64.b64encode(asset("icon.svg").encode()).decode()
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"<title>{escape(run.name)}: gpuscope report</title>"
        f'<link rel="icon" href="data:image/svg+xml;base64,{icon}"><style>{asset("style.css")}</style>'
        f'</head><body class="gpuscope report">{as_html(head)}{as_html(main)}'
        f"{''.join(f'<script>{script}</script>' for script in scripts)}</body></html>\n"
    )


def _view(run: Run, name: str) -> list[Block]:
    context = Context(run, {"view": name})
    if name not in _BY_PHASE or len(context.scopes) < 2:
        return [draw(VIEWS[name], context)]
    seen: set[str] = set()
    pages: list[Block] = []
    for phase in (str(scope.phase) for scope in context.scopes):
        page = draw(VIEWS[name], Context(run, {"view": name, "phase": phase}))
        pages.append(el(".phase", _unseen(page, seen), id=f"{name}-{phase}"))
    return pages


def _unseen(block: Block, seen: set[str]) -> Block | None:
    """Without the cards that an earlier phase has, word for word. It adds the others to `seen`."""
    if isinstance(block, Detail):
        return _unseen(block.content, seen)
    if not isinstance(block, Element) or not block.children:
        return block
    if "card" in block.attributes.get("class", "").split():
        if (html := as_html(block)) in seen:
            return None
        seen.add(html)
        return block
    kept = tuple(each for child in block.children if (each := _unseen(child, seen)) is not None)
    return replace(block, children=kept) if kept else None


def _sections(run: Run) -> list[str]:
    """Views with nothing to show are left out: a ticket's reader cannot record more."""
    analysis = run.analysis
    if analysis is None or run.inspector is None:
        return ["overview", "deployment"] * bool(analysis) + ["sharing"] * bool(run.interference)
    shown = {
        "overview": True,
        "deployment": True,
        "timeline": True,
        "launches": analysis.launches is not None,
        "moe": True,
        "whatif": any(each.title not in analysis.within_noise for each in proposals_of(analysis))
        or can_rescale(Context(run)),
        "sharing": bool(analysis.sharing or run.interference),
        "layouts": bool(analysis.serving and not analysis.serving.missing),
    }
    return [name for name, has_data in shown.items() if has_data]
