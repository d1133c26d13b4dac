"""gpuscope dashboard"""

import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from gpuscope.cli.common import Eager, NoCache, Rules, Scheduler, Window, WindowChoice, read
from gpuscope.cli.deployment import with_deployment
from gpuscope.cli.ending import end_children
from gpuscope.cli.plan import KvTokens, MeasuredGpus

_PATHS = "Each folder is a run, and files are the ranks of one. Separate recordings become separate runs."


@with_deployment
def dashboard(
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="[PATH]...", help=_PATHS, readable=False)
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help="By default 8050, or a free one.")
    ] = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen. Beyond loopback, a token is required.")
    ] = "127.0.0.1",
    prefix: Annotated[
        str, typer.Option(metavar="URL_PATH", help="Serve under this path, for a proxy.")
    ] = "/",
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Also answer to this host name, with a token. Repeatable."),
    ] = None,
    benchmarks: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Plan layouts from these results. Repeatable.")
    ] = None,
    measured_gpus: MeasuredGpus = None,
    kv_tokens: KvTokens = None,
    window: Window = WindowChoice.STEPS,
    eager: Eager = None,
    rules: Rules = None,
    no_cache: NoCache = False,
    scheduler: Scheduler = None,
    **deployed: Any,
) -> None:
    """See the critical path and try fixes in a browser."""
    from gpuscope.dashboards.library import Library, Run, name_of
    from gpuscope.dashboards.server import checked_prefix, guard_for, listen
    from gpuscope.readers.files.listing import find_files
    from gpuscope.readers.inputs.options import Options, read_options
    from gpuscope.rules import load_rules

    prefix, guard = checked_prefix(prefix), guard_for(host, allow_host or ())
    library = Library(window=window.value, rules=rules or (), cache=not no_cache)
    # A mistyped option or path is refused now, and not on the page.
    read_options(Options(**deployed), load_rules(rules or ()))
    if eager and not paths:
        raise typer.BadParameter("it needs a PATH with graph replays to pair with", param_hint="--eager")
    if benchmarks:
        find_files(benchmarks)
    library.add_paths(
        paths or (), lambda each: read(each, rules, no_cache, scheduler, eager=eager, **deployed)
    )
    if untraced := benchmarks or (not paths and deployed["config"] and [deployed["config"]]):
        library.add(Run(name_of(untraced), benchmarks=benchmarks or (), ready=True))
    for run in library.runs.values():
        run.options, run.plan_options, run.eager = _given(deployed), _given({"rules": rules}), eager
        if run.benchmarks or not benchmarks:
            run.plan_options |= _given({"measured_gpus": measured_gpus, "kv_tokens": kv_tokens})
    for file in filter(None, (deployed["config"], *(benchmarks or ()))):
        library.add_file(file)
    library.add_samples()
    # So that dropped files are deleted on `kill` as well.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), listen(library, host, port, prefix, guard) as listening:
        print(listening.url, flush=True)
        print("Open that address in a browser. Ctrl+C stops the dashboard.", file=sys.stderr)
        try:
            listening.server.serve_forever()
        finally:
            end_children()  # such as an `nsys` that is opening a report


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
