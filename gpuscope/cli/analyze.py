"""gpuscope analyze"""

from typing import Annotated, Any

import typer

from gpuscope.cli.common import (
    AsJson,
    Eager,
    NoCache,
    Paths,
    Rules,
    Scheduler,
    Window,
    WindowChoice,
    only_needing,
    print_json,
    read,
)
from gpuscope.cli.deployment import with_deployment
from gpuscope.cli.second_look import remembered


@with_deployment
@remembered
def analyze(
    paths: Paths,
    as_json: AsJson = False,
    details: Annotated[
        bool, typer.Option("--details", help="Add assumptions, and tables of kernels and layers.")
    ] = False,
    window: Window = WindowChoice.STEPS,
    eager: Eager = None,
    rules: Rules = None,
    no_cache: NoCache = False,
    scheduler: Scheduler = None,
    **deployed: Any,
) -> None:
    """Show where the time goes, and what to change first."""
    import gpuscope

    with only_needing("gpuscope.results.analysis", no_cache, scheduler):
        recording = read(paths, rules, no_cache, scheduler, eager=eager, **deployed)
    analysis = gpuscope.analyze(recording, window=window.value)
    if as_json:
        print_json(analysis.to_dict())
    else:
        from gpuscope.render.analysis import report
        from gpuscope.render.terminal import show

        show(report(analysis, details))
