"""The options and steps that commands share."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpuscope.cli.startup import keep_freed_memory, one_blas_thread, without_arrow
from gpuscope.preloading import expect

if TYPE_CHECKING:
    from gpuscope.results.recording import Recording


class WindowChoice(StrEnum):
    STEPS = "steps"
    ALL = "all"


# The readers explain an unreadable path better than the parser would.
Paths = Annotated[
    list[Path],
    typer.Argument(
        metavar="PATH...", help="Traces, folders of ranks, archives of them, or - for stdin.", readable=False
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Window = Annotated[WindowChoice, typer.Option(help="Analyse the steps, or all from first op to last.")]
NoCache = Annotated[bool, typer.Option("--no-cache", help="Neither read nor write the cache.")]
Rules = Annotated[
    list[Path] | None, typer.Option("--rules", metavar="FILE", help="Extend the rules. Repeatable.")
]
Eager = Annotated[
    Path | None,
    typer.Option(
        metavar="TRACE",
        help="An eager or graph-capture trace of the same model, for shapes and source lines inside graphs.",
        readable=False,
    ),
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Do the per-rank work on a Dask cluster.")
]


def read(
    paths: Sequence[Path],
    rules: Sequence[Path] | None,
    no_cache: bool,
    scheduler: str | None,
    **deployed: Any,
) -> "Recording":
    one_blas_thread()
    from gpuscope.results.loading import load

    keep_freed_memory()
    if not sys.stderr.isatty():
        return load(paths, rules=rules or (), cache=not no_cache, scheduler=scheduler, **deployed)

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = ("Reading", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)
        return load(
            paths,
            rules=rules or (),
            cache=not no_cache,
            scheduler=scheduler,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
            **deployed,
        )


@contextmanager
def only_needing(module: str, no_cache: bool, scheduler: str | None) -> Iterator[None]:
    """Around the reading, for a command that then calls `module`, prints and ends."""
    expect(module)
    # Where the cache or Dask may import pyarrow, pandas would find it in one place and not in another.
    with without_arrow() if no_cache and not scheduler else nullcontext():
        yield


def refuse_to_overwrite(
    output: Path, paths: Sequence[Path], rules: Sequence[Path] | None, eager: Path | None = None
) -> None:
    """Before the reading, which can take minutes."""
    one_blas_thread()
    from gpuscope.render.output import check_output

    check_output(output, [*paths, *(rules or ()), *([eager] if eager else ())])


def print_json(data: dict[str, Any]) -> None:
    from gpuscope.render.json_text import json_text

    print(json_text(data), flush=True)
