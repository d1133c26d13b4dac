"""Has numba compile a loop, and takes out machine code that runs without it.

Every private name of numba is used here. A release that lacks one, or that calls its functions
another way, costs only time.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from numba.extending import register_jitable

from gpuscope.jit import native

# Without reference counts, which would double the scanner's time, and without the ways in from Python and C.
_LEAN = {"_nrt": False, "no_cfunc_wrapper": True, "no_cpython_wrapper": True}
_SPELLINGS = {"i64": native.INTEGER, "double": native.FLOAT, "i8": native.FLAG}


def _lean() -> dict[str, bool]:
    known = getattr(numba.core.cpu, "CPUTargetOptions", None)
    return {name: value for name, value in _LEAN.items() if hasattr(known, name)}


def register(part: Callable[..., Any], inlined: bool) -> None:
    register_jitable(**_lean(), forceinline=inlined)(part)


def machine_code(function: Callable[..., Any], arguments: Sequence[Any]) -> bytes | None:
    """An object file that defines `native.SYMBOL`, or None if `native` could not call it."""
    if numba.config.DISABLE_JIT:
        return None
    signature = tuple(map(_type, arguments))
    compiled = numba.njit(**_lean())(function)
    compiled.compile(signature)
    if compiled.nopython_signatures[0].return_type not in (numba.int64, numba.none):
        raise TypeError(f"{function.__name__} returns neither an integer nor nothing")
    module = llvm.parse_assembly(compiled.inspect_llvm(signature))
    entry = next(iter(module.functions))
    taken = [
        native.POINTER if each.type.is_pointer else _SPELLINGS.get(str(each.type)) for each in entry.arguments
    ]
    outside = [each.name for each in (*module.functions, *module.global_variables) if each.is_declaration]
    stands_alone = all(name.startswith("llvm.") or hasattr(math, name) for name in outside)  # as in libm
    if function.__name__ not in entry.name or taken != native.parameters(arguments) or not stands_alone:
        return None
    entry.name = native.SYMBOL
    return bytes(native.target_machine().emit_object(module))


def through_numba(function: Callable[..., Any]) -> Any:
    return numba.njit(nogil=True)(function)


def _type(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return numba.typeof(value)
    return {"b": numba.boolean, "i": numba.int64, "f": numba.float64}[str(native.kind(value))]
