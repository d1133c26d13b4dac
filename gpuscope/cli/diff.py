"""gpuscope diff"""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from gpuscope.cli.common import (
    AsJson,
    NoCache,
    Rules,
    Scheduler,
    Window,
    WindowChoice,
    only_needing,
    print_json,
    read,
)
from gpuscope.cli.ending import forbid_exit_from_c
from gpuscope.cli.second_look import remembered
from gpuscope.errors import InputError

_FAIL_OVER = "Exit with 1 if a phase's step is slower by more than this, as in 5%; with 2 if it cannot tell."
_EXIT_CODES = {"pass": 0, "fail": 1, "unknown": 2}


@remembered
def diff(
    before: Annotated[Path, typer.Argument(help="A trace, or a folder of ranks.", readable=False)],
    after: Annotated[Path, typer.Argument(help="The same workload after the change.", readable=False)],
    fail_over: Annotated[str | None, typer.Option(metavar="PERCENT", help=_FAIL_OVER)] = None,
    as_json: AsJson = False,
    window: Window = WindowChoice.STEPS,
    rules: Rules = None,
    no_cache: NoCache = False,
    scheduler: Scheduler = None,
) -> None:
    """Compare two recordings: by step, cause, role and kernel."""
    import gpuscope

    limit = None if fail_over is None else _share(fail_over)
    if limit is not None:
        forbid_exit_from_c()
    with only_needing("gpuscope.results.comparison", no_cache, scheduler):
        recordings = [read([path], rules, no_cache, scheduler) for path in (before, after)]
    comparison = gpuscope.diff(recordings[0], recordings[1], window=window.value)

    from gpuscope.plain import plain
    from gpuscope.render.comparison import outcome, report
    from gpuscope.render.terminal import printable, show
    from gpuscope.results.comparison import gate_of

    gate = None if limit is None else gate_of(comparison, limit)
    if as_json:
        print_json(comparison.to_dict() | ({"gate": plain(gate)} if gate else {}))
    else:
        show(report(comparison, gate))
    if gate and (code := _EXIT_CODES[gate.outcome]):
        print(f"gpuscope: {printable(outcome(gate))}", file=sys.stderr)
        raise typer.Exit(code)


def _share(option: str) -> float:
    # A bare 0.05 could mean 5% or 0.05%, and a gate must not guess.
    if not (found := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*", option)):
        raise InputError(f"--fail-over {option}", "it is not a percentage", "For instance: --fail-over 5%")
    return float(found[1]) / 100
