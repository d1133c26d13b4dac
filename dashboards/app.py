"""The Dash app: the URL comes in, and a view goes out."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import dash_ag_grid  # noqa: F401  Dash serves the scripts of the libraries imported before it starts.
import flask
from dash import ALL, ClientsideFunction, Dash, Input, Output, dcc, html, no_update

from gpuscope.dashboards import uploads
from gpuscope.dashboards.blocks import el
from gpuscope.dashboards.components import CONTROL_KEYS, as_component
from gpuscope.dashboards.corrections import corrected
from gpuscope.dashboards.guard import Guard
from gpuscope.dashboards.library import Library
from gpuscope.dashboards.markup import ASSETS
from gpuscope.dashboards.parts import absent, stack
from gpuscope.dashboards.views import VIEWS, draw, masthead, runs, timeline
from gpuscope.dashboards.views.context import SHARED, Context

_INDEX = """<!DOCTYPE html>
<html lang="en"><head>{%metas%}<title>{%title%}</title><link rel="icon" href="assets/icon.svg">{%css%}</head>
<body class="gpuscope">{%app_entry%}
<p class="unanswered" role="alert">
<strong>The server does not answer, so what is shown is out of date.</strong>
This page keeps trying. If the dashboard was restarted, open the address that it printed.</p>
<footer>{%config%}{%scripts%}{%renderer%}</footer></body></html>"""
# For a corrected run, before the page shows progress in its place.
_PATIENCE_S = 0.5
_POLICY = (
    "default-src 'self'; script-src 'self' {hashes}; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; font-src 'self' data:; frame-ancestors 'self'; base-uri 'none'"
)


def create_app(library: Library, folder: Path, guard: Guard, prefix: str = "/") -> WSGIApplication:
    """`folder` takes the files that are dropped on the page."""
    library.folder = folder
    server = flask.Flask(__name__, static_folder=None)
    server.before_request(lambda: guard.check(flask.request))
    app = Dash(
        __name__,
        server=server,  # type: ignore[arg-type]
        assets_folder=str(ASSETS),
        requests_pathname_prefix=prefix,
        routes_pathname_prefix="/",
        index_string=_INDEX,
        title="gpuscope",
        update_title="",
        serve_locally=True,
        suppress_callback_exceptions=True,
        add_log_handler=False,
        on_error=_failed,
        hooks={"callback_resolved": "gpuscope.answered"},
    )
    app.layout = html.Div([dcc.Store(id="query"), html.Div(id="root")])
    _wire(app, library)
    policy = _POLICY.format(hashes=" ".join(app.csp_hashes()))

    @server.get("/scene")
    def scene() -> flask.Response:
        context = _context(library, flask.request.query_string.decode(errors="replace"), patience_s=None)
        if context.run is None or context.run.inspector is None:
            flask.abort(404)
        return flask.jsonify(timeline.scene(context))

    @server.post("/upload")
    def upload() -> flask.Response:
        return uploads.receive(flask.request, library, folder)

    @server.post("/remove")
    def remove() -> flask.Response:
        return uploads.remove(flask.request, library)

    @server.after_request
    def restrict(response: flask.Response) -> flask.Response:
        response.headers.update(
            {
                "Content-Security-Policy": policy,
                "X-Content-Type-Options": "nosniff",
                "Referrer-Policy": "no-referrer",
            }
        )
        return response

    return _under(prefix, server)


def _wire(app: Dash, library: Library) -> None:
    def in_browser(name: str, *dependencies: Any, **options: Any) -> None:
        app.clientside_callback(ClientsideFunction("gpuscope", name), *dependencies, **options)  # type: ignore[no-untyped-call]

    in_browser("query", Output("query", "data"), Input("query", "id"))
    for name, keys, event in (
        ("control", CONTROL_KEYS, "value"),
        ("chart", ["chart"], "clickData"),
        ("grid", ["grid", "serial"], "cellClicked"),
    ):
        in_browser(name, Input(dict.fromkeys(keys, ALL), event), prevent_initial_call=True)

    @app.callback(Output("root", "children"), Input("query", "data"))
    def page(query: dict[str, str]) -> Any:
        context = _context(library, query["search"])
        name = context.query["view"]
        shown = context.run is not None and name in VIEWS
        tabs = [
            el(
                "a",
                view.title,
                href=context.url(None if key == name else key),
                aria_current=str(key == name).lower(),
            )
            for key, view in (VIEWS.items() if context.run else ())
        ]
        home = context.url("runs")
        chosen = (
            el("a.button.name.run", context.run.name, href=home, title="Open another run")
            if context.run
            else None
        )
        title = f"{VIEWS[name].title}: {context.run.name}" if shown and context.run else "gpuscope"
        main = el(
            "main",
            draw(VIEWS[name], context) if shown else runs.page(context),
            data_title=title,
            data_view=name,
            data_run=context.run.name if context.run else "",
            data_asked=dict(parse_qsl(query["search"].removeprefix("?"))).get("run", ""),
            data_shared=" ".join(SHARED),
        )
        return as_component(
            el("div", masthead(el("a.brand", "gpuscope", href=home), tabs, context, chosen), main),
            context.query,
        )

    @app.callback(Output("detail", "children"), Input("detail-query", "data"), prevent_initial_call=True)
    def detail(query: dict[str, str] | None) -> Any:
        if query is None:  # the browser has withdrawn its request
            return no_update
        context = _context(library, query["search"])
        view = VIEWS.get(context.query["view"])
        return as_component(draw(view, context, view.detail), context.query) if view and view.detail else None


def _failed(error: Exception) -> Any:
    """Dash would leave the last view in place, and say nothing."""
    logging.getLogger(__name__).error("A view could not be drawn", exc_info=error)
    notice = absent(
        "This view could not be drawn", "That is a fault in gpuscope. The terminal has the details."
    )
    return as_component(el("main", stack(notice, el("a", "Back to the runs", href="?view=runs"))))


def _context(library: Library, search: str, patience_s: float | None = _PATIENCE_S) -> Context:
    query = dict(parse_qsl(search.removeprefix("?"), keep_blank_values=True))
    run = library.find(query.get("run"))
    if run and "run" in query:
        query["run"] = run.name
    if query.get("view") not in (*VIEWS, "runs"):
        query["view"] = run.first_view if run else "runs"
    return Context(run and corrected(run, query, library, patience_s), query, library)


def _under(prefix: str, application: WSGIApplication) -> WSGIApplication:
    """Some proxies strip the prefix and some pass it on, so both are served."""

    def serve(environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        path = environ.get("PATH_INFO", "")
        if prefix != "/" and path == prefix.rstrip("/"):
            environ["PATH_INFO"] = ""  # Flask then redirects to the form with a slash
            environ["SCRIPT_NAME"] = path
        elif path.startswith(prefix):
            environ["PATH_INFO"] = path[len(prefix) - 1 :]
        return application(environ, start)

    return serve
