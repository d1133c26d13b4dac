"""Loads a loop's machine code, and calls it as numba's own code would."""

import ctypes
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np

SYMBOL = "gpuscope_loop"
POINTER, INTEGER, FLOAT, FLAG = ctypes.c_void_p, ctypes.c_int64, ctypes.c_double, ctypes.c_int8
_SCALARS = {"b": FLAG, "i": INTEGER, "f": FLOAT}
_RETURNED, _RETURNED_NONE = 0, -2


def kind(value: Any) -> Hashable:
    """All that the code for an argument depends on."""
    if not isinstance(value, np.ndarray):
        return np.dtype(type(value)).kind
    flags = value.flags
    return value.dtype, value.ndim, flags.c_contiguous, flags.f_contiguous, flags.aligned, flags.writeable


def parameters(arguments: Sequence[Any]) -> list[Any]:
    """Places for the result and an exception, and then each argument, with an array's fields spread out."""
    found: list[Any] = [POINTER, POINTER]
    for each in arguments:
        if isinstance(each, np.ndarray):
            found += [POINTER, POINTER, INTEGER, INTEGER, POINTER, *[INTEGER] * (2 * each.ndim)]
        else:
            found.append(_SCALARS[str(kind(each))])
    return found


@functools.cache
def processor() -> tuple[str, str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def target_machine() -> Any:
    triple, cpu, features = processor()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=3, jit=True)


def load(code: bytes, like: Sequence[Any], name: str) -> Callable[..., int]:
    """For arguments of the same kinds as those in `like`."""
    machine = target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    function = ctypes.CFUNCTYPE(ctypes.c_int32, *parameters(like))(engine.get_function_address(SYMBOL))
    engine.detach()  # it holds the code, so it is never freed

    def call(*arguments: Any) -> int:
        result, exception = INTEGER(), POINTER()
        values: list[Any] = [ctypes.addressof(result), ctypes.addressof(exception)]
        for each in arguments:
            if isinstance(each, np.ndarray):
                values += (None, None, each.size, each.itemsize, each.ctypes.data, *each.shape, *each.strides)
            else:
                values.append(each.item() if isinstance(each, np.generic) else each)
        if function(*values) not in (_RETURNED, _RETURNED_NONE):
            raise RuntimeError(f"the compiled loop {name} raised an exception")
        return result.value

    return call
