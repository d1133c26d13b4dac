"""The options of `plan`, and the refusal of those that are out of range or do not go together."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np

from gpuscope.deployment.parallel import MOST_GPUS
from gpuscope.errors import InputError, refuse_empty
from gpuscope.readers.inputs.benchmarks import MOST_CLIENTS, MOST_TOKENS
from gpuscope.readers.inputs.options import Options
from gpuscope.results.loading import Paths
from gpuscope.results.planning_requests import MOST_DRAFT_TOKENS, speculation_of
from gpuscope.serving.planner.evidence import File
from gpuscope.serving.planner.layouts import KINDS, Layout
from gpuscope.serving.planner.pinned import check_pinned, pinned_layout
from gpuscope.serving.simulator import Speculation

if TYPE_CHECKING:
    from gpuscope.results.recording import Recording


@dataclass(frozen=True, eq=False)
class Question:
    """The arguments of `plan`."""

    source: "Paths | Recording | None"
    benchmarks: Paths
    config: File | None
    gpu: str | None
    engine: str | None
    parallel: str | None
    precision: str | None
    kv_precision: str | None
    context: int | None
    measured_gpus: int | None
    kv_tokens: int | None
    interference: File | None
    input_tokens: int | None
    output_tokens: int | None
    length_spread: float | None
    arrivals: File | None
    prefix_hit: float | None
    accept_length: float | None
    draft_tokens: int | None
    concurrency: Sequence[int]
    rate: Sequence[float]
    ttft_ms: float | None
    tpot_ms: float | None
    gpus: int | None
    workers: str | None
    prefill_workers: str | None
    fewest_gpus: bool
    price: float | None
    link_gbps: float | None
    layout: str | None
    worker_gpus: Sequence[int]
    chunk_tokens: Sequence[int]
    max_batch: int | None
    seed: int
    rules: Paths

    @cached_property
    def files(self) -> list[File]:
        return [self.benchmarks] if isinstance(self.benchmarks, str | PathLike) else list(self.benchmarks)

    @cached_property
    def pinned(self) -> Layout | None:
        return pinned_layout(self.workers, self.prefill_workers)

    @cached_property
    def speculation(self) -> Speculation:
        return speculation_of(self.accept_length, self.draft_tokens)

    @property
    def options(self) -> Options:
        named = self.gpu, self.engine, self.parallel, self.precision, self.kv_precision
        return Options(self.config, *named, self.context)

    @property
    def has_load(self) -> bool:
        return bool(len(self.concurrency) or len(self.rate))

    @property
    def has_limits(self) -> bool:
        return bool(self.ttft_ms and self.tpot_ms)

    @property
    def has_requests(self) -> bool:
        """Whether it asks about other requests than those that were measured."""
        return bool(self.arrivals or self.input_tokens or self.output_tokens or self.prefix_hit is not None)

    def check(self) -> None:
        self._within(1, MOST_GPUS, True, "gpus measured_gpus worker_gpus")
        self._within(1, MOST_CLIENTS, True, "concurrency max_batch")
        self._within(1, MOST_TOKENS, True, "input_tokens output_tokens chunk_tokens")
        self._within(1e-3, 1e9, False, "rate ttft_ms tpot_ms link_gbps")
        self._within(1e-6, 1e9, False, "price")
        self._within(1, 2**50, True, "kv_tokens")
        self._within(0, 2**50, True, "seed")
        self._within(0, 1, False, "length_spread prefix_hit")
        self._within(1, MOST_DRAFT_TOKENS, True, "draft_tokens")
        self._within(1, MOST_DRAFT_TOKENS + 1, False, "accept_length")
        speculation_of(self.accept_length, self.draft_tokens)
        refuse_empty(
            benchmarks=self.files, interference=self.interference, arrivals=self.arrivals, rules=self.rules
        )
        if self.layout not in (None, *KINDS):
            raise InputError(f"--layout {self.layout}", "there is no such layout", f"Use {', '.join(KINDS)}.")
        if self.arrivals and (self.input_tokens or self.output_tokens):
            raise InputError("--arrivals", "a log has its own lengths", "Leave out the token counts.")
        if self.parallel is not None and self.source is None and not self.files:
            cause = "is the layout of a recorded or benchmarked worker"
            raise InputError("--parallel", cause, "Use --workers.")
        if self.pinned:
            check_pinned(self.pinned, self.gpus, self.layout, self.worker_gpus, self.chunk_tokens)

    def rate_to_serve(self, rates: Sequence[float]) -> float:
        if self.pinned:
            cause = "--workers already says how many there are"
            raise InputError("--fewest-gpus", cause, "Leave one of them out.")
        if len(rates) != 1 or not self.has_limits:
            remedy = "Give one --rate, or --arrivals, with --ttft-ms and --tpot-ms."
            raise InputError("--fewest-gpus", "it needs a rate and both latency limits", remedy)
        return float(rates[0])

    def _within(self, least: float, most: float, whole: bool, names: str) -> None:
        for name in names.split():
            given = getattr(self, name)
            for value in () if given is None else np.atleast_1d(given).tolist():
                if type(value) not in (int, float) or not least <= value <= most or (whole and value % 1):
                    remedy = f"Give a {'whole ' * whole}number from {least:g} to {most:,.0f}."
                    raise InputError(f"--{name.replace('_', '-')}", f"{value!r} is out of range", remedy)
