"""Settings checked against this machine, and turned into all that the ranks need to know."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gpuscope.errors import InputError, missing_extra
from gpuscope.reference_kernels.server.mail import CAPACITY
from gpuscope.reference_kernels.server.placement import place
from gpuscope.reference_kernels.server.requests import Request, make_requests
from gpuscope.reference_kernels.server.settings import Settings, flag
from gpuscope.reference_kernels.server.shape import Shape, load_shape

if TYPE_CHECKING:
    from gpuscope.reference_kernels.server.experts import Kernels

_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2}
_PROCESS_BYTES = 250_000_000  # Python with torch loaded
_WEEK_NS = 7 * 86400 * 10**9


@dataclass(frozen=True)
class Pool:
    """Ranks that share out the requests. `duty` is `both`, `prefill` or `decode`."""

    duty: str
    ranks: range
    expert_ranks: int
    owners: NDArray[np.int64]

    def rank_of(self, request: int) -> int:
        return self.ranks[request % len(self.ranks)]

    def ranks_for(self, request: int) -> list[int]:
        """The request's rank, and those whose experts it needs."""
        return list(self.ranks) if self.expert_ranks > 1 else [self.rank_of(request)]


@dataclass(frozen=True)
class Job:
    settings: Settings
    shape: Shape
    pools: list[Pool]
    requests: list[Request]
    trace_folder: Path | None = None
    stacks: bool = False  # whether the trace holds Python frames
    rehearse: bool = False  # whether the warm-up is the whole job, so that no step is met for the first time
    keep_logits: bool = False
    # For experiments that no switch covers. Each rank calls it with its kernels and its number.
    change_kernels: "Callable[[Kernels, int], Kernels] | None" = None

    @property
    def ranks(self) -> int:
        return self.pools[-1].ranks.stop

    @property
    def context(self) -> int:
        return max(request.input_tokens + request.output_tokens for request in self.requests)

    def pool_of(self, rank: int) -> Pool:
        return next(pool for pool in self.pools if rank in pool.ranks)


@dataclass(frozen=True)
class Token:
    request: int
    index: int
    value: int
    time_ns: int
    logits: NDArray[np.float64] | None


@dataclass
class RankResult:
    """What one rank did. Times count from `start_unix_ns`, which all ranks share."""

    start_unix_ns: int = 0
    tokens: list[Token] = field(default_factory=list)
    steps: list[tuple[str, int]] = field(default_factory=list)  # phase, duration in ns
    kv_bytes_received: int = 0
    expert_tokens: list[list[int]] = field(default_factory=list)  # by layer, then expert
    environment: dict[str, Any] = field(default_factory=dict)
    core_wait: float | None = None


def plan_job(settings: Settings) -> Job:
    """Raises `InputError` for whatever is known not to work, before any rank starts."""
    shape = load_shape(settings.model)
    shape = replace(shape, layers=settings.layers or shape.layers)
    requests = make_requests(settings)
    if requests[-1].arrival_ns > _WEEK_NS:
        raise InputError(
            settings.arrivals or "--rate",
            "the last request would arrive over a week from now",
            "Lower --time-scale or --requests." if settings.arrivals else "Raise it.",
        )
    settings = _fit_to_machine(settings)
    job = Job(settings, shape, _pools(settings, shape), requests)
    _check_memory(job)
    return job


def _fit_to_machine(settings: Settings) -> Settings:
    _require("torch", "the reference server")
    gpus = 0 if settings.device == "cpu" else count_gpus()
    ranks = settings.ranks or (1 if gpus == 1 and not settings.disaggregated else 2)
    cuda = settings.device == "cuda" or gpus > 0
    if cuda and gpus < ranks:
        raise InputError(
            "--device cuda" if not gpus else "--ranks",
            f"each of {ranks} ranks needs a GPU, and PyTorch sees {gpus or 'none'}",
            "Use --device cpu, or fewer ranks." if gpus else "Use --device cpu.",
        )
    for name in ("fused", "cuda_graphs"):
        if getattr(settings, name) and not cuda:
            raise InputError(flag(name), "needs a GPU, and this run is on the CPU", "Leave it out.")
    if cuda and (settings.fused or settings.experts == "grouped"):
        _require("triton", "grouped and fused kernels")
        if settings.dtype == "float64":
            raise InputError("--dtype", "the Triton kernels have no float64", "Use float32 or bfloat16.")
    dtype = settings.dtype if settings.dtype != "auto" else "bfloat16" if cuda else "float32"
    return replace(settings, device="cuda" if cuda else "cpu", dtype=dtype, ranks=ranks)


def _require(package: str, user: str) -> None:
    if find_spec(package) is None:
        raise missing_extra(user, package, package)


def count_gpus() -> int:
    # Importing torch takes seconds, and a CPU build's version already gives the answer.
    if any(each.version.endswith("+cpu") for each in distributions(name="torch")):
        return 0
    import torch

    return torch.cuda.device_count()


def _pools(settings: Settings, shape: Shape) -> list[Pool]:
    count = settings.ranks or 1
    duties = {"both": range(count)}
    if settings.disaggregated:
        split = settings.prefill_ranks or max(1, count // 2)
        if split >= count:
            raise InputError(
                "--schedule disaggregated", "no rank is left to decode", f"Use --ranks {split + 1}."
            )
        if (count - split) * settings.max_batch > CAPACITY:
            raise InputError("--max-batch", f"the decode pool can have at most {CAPACITY} slots", "Lower it.")
        duties = {"prefill": range(split), "decode": range(split, count)}
    pools = []
    for duty, ranks in duties.items():
        sharing = 1 if settings.replicate_experts else len(ranks)
        # A pool with every expert on each rank has nothing to place.
        placement = settings.placement if sharing > 1 else "contiguous"
        pools.append(Pool(duty, ranks, sharing, place(shape, sharing, placement, settings.skew)))
    if all(pool.expert_ranks == 1 for pool in pools):
        for name in ("overlap", "placement"):
            if getattr(settings, name) != getattr(Settings, name):
                raise InputError(
                    flag(name),
                    "no ranks share experts",
                    "Use expert parallelism, with two or more ranks a pool.",
                )
    return pools


def _check_memory(job: Job) -> None:
    """A GPU that is too small fails cleanly by itself, but a host would swap or kill something."""
    if job.settings.device != "cpu":
        return
    shape = job.shape
    cache = 2 * shape.layers * (job.settings.max_batch + 1) * job.context * shape.kv_heads * shape.head_dim
    elements = sum(
        len(p.ranks) * (shape.parameters(shape.experts // p.expert_ranks) + cache) for p in job.pools
    )
    needed = elements * _BYTES[job.settings.dtype] + job.ranks * _PROCESS_BYTES
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > 0.8 * present:
        raise InputError(
            job.settings.model,
            f"its ranks need {needed / 1e9:,.0f} GB, and this machine has {present / 1e9:,.0f} GB",
            "Lower --layers, --max-batch or --ranks, or shorten the requests.",
        )
