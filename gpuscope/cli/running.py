"""Progress and interruption, for the commands that run other processes."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import typer

from gpuscope.cli.ending import ENDING


@contextmanager
def ended_by_interrupt(process: str, saved: Callable[[], str] = lambda: "nothing") -> Iterator[None]:
    """`process` is what the command calls one of its processes, such as "rank". `saved` says what is kept."""
    # `kill` should clean up as Ctrl-C does.
    heeded = [number for number in ENDING if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, signal.default_int_handler) for number in heeded}
    try:
        yield
    except KeyboardInterrupt:
        progress(f"Interrupted. Every {process} was ended, and {saved()} was saved.")
        raise typer.Exit(130) from None
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
