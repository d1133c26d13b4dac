"""Imports that can wait until a trace is being scanned, which releases the GIL.

One thread does them all: two that import one package's modules in different orders can deadlock.
"""

from collections.abc import Callable
from importlib import import_module
from typing import TypeVar

T = TypeVar("T")

# The scan cannot start without the first.
_expected = dict.fromkeys(["gpuscope.jit", "gpuscope.results.recording"])


def expect(*modules: str) -> None:
    """Names what a command will need once its traces are read."""
    _expected.update(dict.fromkeys(modules))


def preload(then: Callable[[], T]) -> T:
    for module in list(_expected):
        import_module(module)
    return then()
