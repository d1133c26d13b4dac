"""The command line. Commands import their work lazily, so that help is quick."""

import gc
import io
import logging
import sys
from typing import Any, get_type_hints

import typer
from typer.core import TyperCommand

from gpuscope.cli.analyze import analyze
from gpuscope.cli.dashboard import dashboard
from gpuscope.cli.demo import demo
from gpuscope.cli.diff import diff
from gpuscope.cli.doctor import doctor
from gpuscope.cli.ending import failures_explained
from gpuscope.cli.export import export
from gpuscope.cli.interference import interference
from gpuscope.cli.kernels import kernels
from gpuscope.cli.plan import plan
from gpuscope.cli.record import record
from gpuscope.cli.report import report
from gpuscope.cli.samples import samples
from gpuscope.cli.whatif import whatif
from gpuscope.cli.workload import workload
from gpuscope.errors import refuse_empty, refuse_stdin_twice


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Looks at every path while it is still text."""
        typed, hints = self.make_parser(ctx).parse_args(list(args))[0], get_type_hints(self.callback)
        for each in self.params:
            if each.name and "Path" in str(hints[each.name]):
                flag = max(each.opts, key=len)
                refuse_empty(**{flag if flag.startswith("-") else flag.upper(): typed.get(each.name)})
        refuse_stdin_twice(*(typed.get(key) for key, hint in hints.items() if "Path" in str(hint)))
        return super().parse_args(ctx, args)


app = typer.Typer(
    help="Find where a GPU serving step's time goes, what to change, and what that will gain.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    *(analyze, whatif, diff, plan, dashboard, report, export),
    *(record, doctor, interference, samples, demo, workload, kernels),
):
    app.command(cls=_Command)(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"gpuscope {version('gpuscope')}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, help="Show the version and exit."
    ),
) -> None:
    pass


def main() -> None:
    # Importing pandas makes many objects and no garbage, so frequent collection only costs time.
    gc.set_threshold(500_000)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a kernel's name need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with failures_explained():
            logger = logging.getLogger("gpuscope")
            logger.addHandler(logging.StreamHandler())
            logger.setLevel(logging.INFO)
            app()
    finally:
        # Spares the collection at exit. Without it, Triton's bindings print 30 lines about leaked objects.
        if "triton" not in sys.modules:
            gc.freeze()
