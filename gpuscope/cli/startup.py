"""Settings for a process that is all ours, and that only reads and analyses."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import currentframe
from traceback import walk_stack


def one_blas_thread() -> None:
    """No large matrices are multiplied, and OpenBLAS's idle threads spin when NumPy is imported."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def keep_freed_memory() -> None:
    """glibc would hand each large array back to the kernel, and keep a heap for each thread."""
    import ctypes

    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8
        for option, value in ((trim_threshold, 128 << 20), (mmap_threshold, 32 << 20), (arena_max, 1)):
            mallopt(option, value)


class _NoArrow:
    """To pandas, pyarrow seems not to be installed."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pyarrow":
            modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(currentframe()))
            importer = next((each for each in modules if "importlib" not in each and each != __name__), "")
            if importer.partition(".")[0] == "pandas":
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)


@contextmanager
def without_arrow() -> Iterator[None]:
    """pandas imports pyarrow, at 40 MB, wherever it could use it."""
    sys.meta_path.insert(0, refusal := _NoArrow())
    try:
        yield
    finally:
        sys.meta_path.remove(refusal)
