"""Every switch of the server. Each is the `gpuscope workload` option of the same name."""

import shlex
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from gpuscope.errors import InputError

CHOICES = {
    "device": ("auto", "cpu", "cuda"),
    "dtype": ("auto", "float64", "float32", "bfloat16"),
    "experts": ("loop", "grouped"),
    "gc": ("auto", "each-step", "each-step-frozen"),
    "schedule": ("prefill-first", "chunked", "disaggregated"),
}
_MAY_BE_ZERO = ("seed", "skew", "skip_steps")
_LARGEST = 10_000_000
_MAY_BE_PATHS = ("model", "placement", "arrivals")


@dataclass(frozen=True)
class Settings:
    model: str = "small"
    layers: int | None = None
    device: str = "auto"
    dtype: str = "auto"
    ranks: int | None = None
    threads: int = 1
    seed: int = 0

    experts: str = "loop"
    fused: bool = False
    fp8: bool = False
    cuda_graphs: bool = False
    padded: bool = False

    replicate_experts: bool = False
    overlap: bool = False
    skew: float = 0.0
    placement: str = "contiguous"

    schedule: str = "prefill-first"
    max_batch: int = 8
    prefill_tokens: int = 512
    chunk_tokens: int = 64
    prefill_ranks: int | None = None

    requests: int = 32
    input_tokens: int = 96
    output_tokens: int = 14
    rate: float | None = None
    arrivals: str | None = None
    length_scale: float = 1.0
    time_scale: float = 1.0

    steps: int = 14
    skip_steps: int = 0

    gc: str = "auto"

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if name in CHOICES and value not in CHOICES[name]:
                raise InputError(flag(name), f"{value!r} is unknown", f"Use {', '.join(CHOICES[name])}.")
            if type(value) in (int, float):
                _check_range(name, value)
        for name in ("fp8", "cuda_graphs"):
            if getattr(self, name) and self.experts != "grouped":
                raise InputError(
                    flag(name), "does not work with the per-expert loop", "Add --experts grouped."
                )
        if self.prefill_ranks and not self.disaggregated:
            raise InputError("--prefill-ranks", "needs separate pools", "Add --schedule disaggregated.")
        if self.arrivals and self.rate:
            raise InputError("--rate", "a request log has its own times", "Use --time-scale with a log.")
        for name in ("length_scale", "time_scale"):
            if getattr(self, name) != 1 and not self.arrivals:
                raise InputError(flag(name), "scales a request log", "Add --arrivals FILE.")

    @property
    def disaggregated(self) -> bool:
        return self.schedule == "disaggregated"

    def shareable(self) -> dict[str, Any]:
        """The settings with files cut down to their names, since paths tell of the user."""
        values = asdict(self)
        return values | {name: Path(values[name]).absolute().name for name in _MAY_BE_PATHS if values[name]}

    def options(self) -> str:
        """The options that ask for these settings."""
        words, values = [], self.shareable()
        for field in fields(self):
            value = values[field.name]
            if value != field.default:
                name = flag(field.name)
                words += [name] if isinstance(value, bool) else [name, str(value)]
        return shlex.join(words)


def _check_range(name: str, value: float) -> None:
    least = "of zero or more" if name in _MAY_BE_ZERO else "above zero"
    if not (value > 0 or (value == 0 and name in _MAY_BE_ZERO)):
        raise InputError(flag(name), f"{value} is out of range", f"Give a number {least}.")
    if value > _LARGEST and name != "seed":
        raise InputError(flag(name), f"{value} is out of range", f"Give at most {_LARGEST:,}.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
