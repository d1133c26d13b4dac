"""The one exception that users are meant to see."""

import errno
import shlex
from os import PathLike

STDIN = "-"  # in the place of a path
FULL_DISK = (errno.ENOSPC, errno.EDQUOT)
REMEDIES: dict[int | None, str] = {
    errno.EACCES: "Check the permissions of it and of the folders above it.",
    errno.ENAMETOOLONG: "Use a shorter name.",
    errno.EMFILE: "Raise the limit with ulimit -n.",
    **dict.fromkeys(FULL_DISK, "Free some space, or use another disk."),
}
# As in pyproject.toml.
EXTRAS = {
    "dask": ["dask[distributed]>=2025.1"],
    "green-contexts": ["cuda-bindings>=12.9.8", "cuda-core>=1.0"],
    "nvml": ["nvidia-ml-py>=12.535"],
    "tables": ["aiconfigurator-core==0.12.0"],
    "torch": ["torch>=2.11"],
    "triton": ["torch>=2.11", "triton>=3.6"],
}


class InputError(Exception):
    """Input that cannot be used: what it was, why not, and what to do next."""

    def __init__(self, source: str | PathLike[str], cause: str, remedy: str) -> None:
        # All three go to the base class so that the error survives pickling between processes.
        super().__init__(str(source), cause, remedy)
        self.source, self.cause, self.remedy = str(source), cause, remedy

    def __str__(self) -> str:
        return f"{self.source}: {self.cause}. {self.remedy}"


def refuse_empty(**arguments: object) -> None:
    """An unset variable gives an empty path, which pathlib would take for the current folder."""
    for name, given in arguments.items():
        if any(
            isinstance(each, str) and not each
            for each in (given if isinstance(given, list | tuple) else [given])
        ):
            raise InputError(name, "the path is empty", "Check that the variable which holds it is set.")


def refuse_stdin_twice(*paths: object) -> None:
    flat = [each for given in paths for each in (given if isinstance(given, list | tuple) else [given])]
    if sum(isinstance(each, str | PathLike) and str(each) == STDIN for each in flat) > 1:
        raise InputError(STDIN, "standard input can be read only once", "Save the others to files.")


def install_command(*extras: str) -> str:
    """Names the packages: gpuscope is not on PyPI, and whoever installed it may have no clone."""
    return shlex.join(["pip", "install", *(package for extra in extras for package in EXTRAS[extra])])


def missing_extra(source: str, package: str, *extras: str) -> InputError:
    return InputError(source, f"{package} is not installed", f"Run: {install_command(*extras)}")
