"""How one worker's GPUs share a model."""

import re
from dataclasses import dataclass
from typing import Self

MOST_GPUS = 1024
_AXIS = re.compile(r"(tp|dp|ep|pp)([0-9]{1,7})")
_SEPARATORS = re.compile(r"(?<=p)\s*=?\s*(?=[0-9])|(?<=[0-9])[\s,_+/-]+(?=[tdep]p)")


@dataclass(frozen=True)
class Parallel:
    """`tp` and `dp` divide attention. `ep` spreads the experts, which are tensor-parallel over the rest."""

    tp: int = 1
    dp: int = 1
    ep: int = 1
    pp: int = 1

    def __post_init__(self) -> None:
        if any(type(size) is not int or size < 1 for size in vars(self).values()):
            raise ValueError("each size must be a whole number, 1 or more")
        if self.stage_gpus % self.ep:
            raise ValueError(f"ep{self.ep} does not divide tp x dp, which is {self.stage_gpus}")

    @classmethod
    def parse(cls, text: str) -> Self:
        """As in `tp4`, `tp8ep8` or `dp32ep32pp2`. `TP=8, EP=8` will do. Raises ValueError."""
        sizes = _AXIS.findall(text := _SEPARATORS.sub("", text.strip().lower()))
        if not sizes or _AXIS.sub("", text) or len(dict(sizes)) < len(sizes):
            raise ValueError("it is not a layout")
        layout = cls(**{axis: int(size) for axis, size in sizes})
        if layout.gpus > MOST_GPUS:
            raise ValueError(f"a worker has at most {MOST_GPUS:,} GPUs")
        return layout

    def __str__(self) -> str:
        return "".join(f"{axis}{size}" for axis, size in vars(self).items() if size > 1) or "tp1"

    @property
    def stage_gpus(self) -> int:
        return self.tp * self.dp

    @property
    def gpus(self) -> int:
        return self.stage_gpus * self.pp
