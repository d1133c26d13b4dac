"""Compiles the few loops that cannot be vectorised, once per installation.

numba is imported only to compile. Importing it and loading its own cache would add a third to a small
trace's time, so the machine code is kept, and later runs call that.
"""

import functools
import logging
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any, TypeVar, cast

from gpuscope.jit import cache, native

F = TypeVar("F", bound=Callable[..., Any])

_lock = threading.Lock()
# The parts that numba has not been told of yet, and whether each is always inlined.
_parts: dict[Callable[..., Any], bool] = {}


def part(function: F) -> F:
    """A function that compiled loops call."""
    _parts[function] = False
    return function


def inlined(function: F) -> F:
    _parts[function] = True
    return function


def loop(function: F, *, uses: Sequence[ModuleType] = ()) -> F:
    """Runs compiled, without the GIL. It takes arrays and numbers, and returns an integer or nothing.

    It allocates nothing, but fills arrays that its caller makes. It is compiled again when its own file
    changes, or one of `uses`: the other modules whose code or constants it takes in.
    """
    ready: dict[Hashable, Callable[..., Any]] = {}
    # Now, since an upgrade may replace the files under a process that still holds their old code.
    sources = cache.digest_of((sys.modules[function.__module__], *uses))

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        kinds = tuple(map(native.kind, arguments))
        if kinds not in ready:
            with _lock:
                if kinds not in ready:
                    ready[kinds] = _prepared(function, arguments, cache.Entry(function, kinds, sources))
        return ready[kinds](*arguments)

    return cast(F, run)


def _prepared(function: Callable[..., Any], arguments: Sequence[Any], entry: cache.Entry) -> Any:
    if (code := entry.read()) is None:
        _announce()
        from gpuscope.jit import compiler

        while _parts:
            compiler.register(*_parts.popitem())
        if (code := compiler.machine_code(function, arguments)) is None:
            return compiler.through_numba(function)
        entry.write(code)
    return native.load(code, arguments, function.__name__)


@functools.cache
def _announce() -> None:
    logging.getLogger("gpuscope").info("Compiling gpuscope's inner loops. Each is compiled only once.")
