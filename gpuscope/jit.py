"""Compiles the few loops that cannot be vectorised, once per installation.

Every private name of numba is used here, and one that a release lacks costs only time.
"""

import logging
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import numba
from numba.core import event

F = TypeVar("F", bound=Callable[..., Any])


def _internal(module: str, name: str) -> Any:
    try:
        return getattr(import_module(f"numba.core.{module}"), name, None)
    except ImportError:
        return None


_FunctionCache = _internal("caching", "FunctionCache")
_options = _internal("cpu", "CPUTargetOptions")
_runtime = _internal("runtime", "rtsys")


class _Announcer(event.Listener):  # type: ignore[misc]
    announced = False

    def on_start(self, started: Any) -> None:
        module = started.data["dispatcher"].py_func.__module__ or ""
        if not self.announced and module.startswith("gpuscope."):
            self.announced = True
            logging.getLogger("gpuscope").info(
                "Compiling gpuscope's inner loops. Each is compiled only once."
            )

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Announcer())


class _Cache(_FunctionCache or object):  # type: ignore[misc]
    """numba's disk cache, made quick to open and harmless when it is damaged or full."""

    def __init__(self, function: Callable[..., Any], uses: Sequence[ModuleType], allocates: bool) -> None:
        super().__init__(function)
        self._allocates = allocates
        sources = b"".join(Path(str(module.__file__)).read_bytes() for module in uses)
        self._build = zlib.crc32(sources), bool(numba.config.BOUNDSCHECK)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return super()._index_key(signature, codegen), self._build

    def load_overload(self, signature: Any, context: Any) -> Any:
        # numba would first import its whole compiler, which takes half a second and 40 MB.
        # Finished code needs at most the memory allocator.
        with suppress(Exception):
            if self._allocates:
                _runtime.initialize(context)
            return self._load_overload(signature, context)
        with suppress(Exception):  # numba's own way, should its internals have moved
            return super().load_overload(signature, context)
        with suppress(OSError):  # a damaged pickle can raise anything, and would stop the next save too
            self.flush()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):  # a full disk, or a damaged index that could not be replaced
            super().save_overload(signature, compiled)


def lean(allocates: bool) -> dict[str, bool]:
    """The options that leave out code which we never run."""
    wanted = {"no_cfunc_wrapper": True, "_nrt": allocates}
    return {name: value for name, value in wanted.items() if hasattr(_options, name)}


def jit(function: F, *, uses: Sequence[ModuleType] = (), allocates: bool = True) -> F:
    """Compile on first use, without the GIL. A read-only install caches in the user's folder.

    numba recompiles only when the function's own file changes, so `uses` names the other modules
    whose code or constants it takes in. A function that never `allocates` skips reference counting.
    """
    compiled = numba.njit(nogil=True, **lean(allocates))(function)
    with suppress(RuntimeError, OSError, TypeError):  # as with no writable folder: compile in each process
        if hasattr(_FunctionCache, "_index_key") and hasattr(compiled, "_cache"):
            compiled._cache = _Cache(function, uses, allocates)
        elif not uses:  # numba's public cache would keep stale code
            compiled = numba.njit(nogil=True, cache=True, **lean(allocates))(function)
    return cast(F, compiled)


def in_place(function: F) -> F:
    """For a loop that fills arrays which its caller makes.

    One that makes its own takes seconds longer to compile, and imports numba's NumPy at each start.
    """
    return jit(function, allocates=False)
