"""What a look-up gives, and how far it can be trusted."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

ANY_ENGINE = "nccl"  # in place of an engine, for the library that all of them can call


class Family(StrEnum):
    MOE = "moe"
    GEMM = "gemm"
    ATTENTION = "attention"
    COLLECTIVE = "collective"

    @property
    def errors(self) -> tuple[float, float]:
        """The range of table / trace - 1 with the same backend (docs/reference/kernel-tables.md)."""
        return _ERRORS[self]


_ERRORS = {
    Family.MOE: (-0.25, 0.28),
    Family.GEMM: (-0.26, 0.31),
    Family.ATTENTION: (-0.10, 0.23),
    Family.COLLECTIVE: (-0.13, 0.15),
}


@dataclass(frozen=True, eq=False)
class Timing:
    """One backend's time for one call on one GPU."""

    engine: str
    backend: str
    format: str  # the tables' name. They tell apart some that share a `Precision`, as fp8 and fp8_block
    version: str  # the engine's
    ns: Any  # a float, or where sizes were arrays an array, with NaN outside what was measured


def fastest(timings: Iterable[Timing]) -> Timing | None:
    """Of single times. A checkpoint has one format and which is not known, so the slowest format counts."""
    by_format = {each.format: each for each in sorted(timings, key=lambda each: -each.ns)}
    return max(by_format.values(), key=lambda each: each.ns, default=None)
