"""The ways to lay prefill and decode out on GPUs, and what each gives the simulator."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from gpuscope.deployment.links import NETWORK_GBPS
from gpuscope.deployment.memory import kv_capacity, usable_bytes
from gpuscope.deployment.parallel import Parallel
from gpuscope.deployment.precision import Checkpoint
from gpuscope.rules import Gpu
from gpuscope.serving.calibration import DRAWS, Calibration, mirrored
from gpuscope.serving.carrying import carried_over
from gpuscope.serving.events import CHUNKED, DECODE_ONLY, PREFILL_ONLY, WHOLE
from gpuscope.serving.expected import System
from gpuscope.serving.load import Load
from gpuscope.serving.memory import expert_bytes, kv_shards
from gpuscope.serving.planner.floors import above_floor
from gpuscope.serving.simulator import PREFILL_TOKENS, UNLIMITED, Fleet, Pool, Speculation
from gpuscope.serving.steptime import (
    ATTENTION,
    EXPERTS,
    FIXED,
    HOST,
    PARTS,
    RAMPS,
    StepModel,
    doubling,
    layout_of,
    terms,
)
from gpuscope.trace import Floats

KINDS = ("colocated", "chunked", "disaggregated", "shared", "attention-experts")
TOGETHER = KINDS[:2]
MAX_BATCH = 256
TOTALS_ONLY = ("benchmarks", "metrics")  # the sources that measure no part of a step
USUAL_LOAD = Load(1024, 256)
# DeepSeek-V3's. Other MoE models lie within about three times that, either way.
USUAL_KV_BYTES, _KV_DOUBT = 70_272, 3.0


@dataclass(frozen=True)
class Slowdowns:
    """Of prefill and decode, side by side on one GPU. `doubt` is a factor either way."""

    # Unmeasured, each lies between what disjoint SMs give (1.3) and taking turns (2).
    prefill: float = 1.65
    decode: float = 1.65
    doubt: float = 1.2
    measured: str | None = None  # under which mode
    trusted: bool = False  # measured, and on the kind of device that is planned for


@dataclass(frozen=True, eq=False)
class Setup:
    """All that is known of the model and the machines. `model` is the calibration's best, or a draw."""

    calibration: Calibration
    model: StepModel
    checkpoint: Checkpoint | None = None
    gpu: Gpu | None = None
    link_gbps: float = NETWORK_GBPS
    kv_bytes: float = USUAL_KV_BYTES
    kv_tokens: int | None = None  # of the measured worker, where the user gave it
    max_batch: int = MAX_BATCH  # for each lane
    prefill_tokens: int = PREFILL_TOKENS
    slowdowns: Slowdowns = Slowdowns()
    engine: str | None = None
    load: Load = field(default_factory=lambda: USUAL_LOAD)
    speculation: Speculation = field(default_factory=Speculation)
    speculated: bool = False  # so the measured step times hold its gain

    @cached_property
    def draws(self) -> list[Self]:
        found, slow = [], self.slowdowns
        noise = mirrored(np.random.default_rng(1), 2).clip(-1, 1)[:DRAWS]
        for model, (kv, sharing) in zip(self.calibration.draws, noise, strict=True):
            factor = slow.doubt**sharing
            slower = replace(slow, prefill=max(slow.prefill * factor, 1), decode=max(slow.decode * factor, 1))
            kv_bytes = self.kv_bytes * (1 if self.checkpoint else _KV_DOUBT**kv)
            floored = above_floor(model, self.model, self.system, self.load.context)
            found.append(replace(self, model=floored, kv_bytes=kv_bytes, slowdowns=slower))
        return found

    @cached_property
    def system(self) -> System | None:
        """What the cost model needs, if it is all known."""
        if not (self.checkpoint and self.gpu and self.gpu.bf16_tflops and self.gpu.memory_tbps):
            return None
        return System(self.checkpoint, self.gpu, self.engine, self.load.input_tokens, self.load.context)

    @cached_property
    def _sized(self) -> dict[Parallel, StepModel]:
        return {self.model.parallel: self.model}

    def sized(self, parallel: Parallel) -> StepModel:
        """The step times of a worker with this layout."""
        if parallel not in self._sized:
            shards = kv_shards(self.checkpoint.shape) if self.checkpoint else 8
            # A server that speculates differs from the cost model for a known reason, which stays.
            in_part = self.calibration.source in TOTALS_ONLY and not self.speculated
            self._sized[parallel] = (
                carried_over(self.model, self.system, parallel, self.calibration if in_part else None)
                if self.system
                else self.model.resized(parallel.gpus, shards)
            )
        return self._sized[parallel]

    def can_size(self, parallel: Parallel) -> bool:
        """With no cost model, only measured parts can be scaled, and not collectives that never ran."""
        if self.system or parallel == self.model.parallel:
            return True
        alike = parallel == self.like_measured(parallel.gpus)
        return alike and self.calibration.split and self.model.gpus > 1

    def like_measured(self, gpus: int) -> Parallel:
        own = self.model.parallel
        return own if gpus == own.gpus else layout_of(gpus, self.model.data_parallel)

    @property
    def computed_share(self) -> float:
        """Of a prompt, as its cost was measured. Only an engine's metrics are taken with the cache's hits."""
        hit = self.load.prefix_hit if self.calibration.source == "metrics" else 0
        return max(1 - hit, 1 / self.load.input_tokens)

    @property
    def memory_bytes(self) -> float | None:
        return usable_bytes(self.gpu) if self.checkpoint else None

    @cached_property
    def weight_bytes(self) -> tuple[float, float]:
        """The routed experts', which a worker holds once, and the rest's."""
        assert self.checkpoint is not None
        experts = expert_bytes(self.checkpoint)
        return experts, self.checkpoint.weight_bytes - experts

    def room(self, parallel: Parallel) -> int:
        """The tokens that a worker's KV cache holds. Negative where the weights do not fit."""
        measured, load = parallel == self.model.parallel, self.load
        if self.kv_tokens and measured:
            return self.kv_tokens
        length = load.input_tokens + load.output_tokens
        room = kv_capacity(self.checkpoint, parallel, self.gpu, length) if self.checkpoint else None
        if room is None:
            return self.kv_tokens * parallel.gpus // self.model.gpus if self.kv_tokens else UNLIMITED
        if room <= 0 and measured and self.calibration.source != "roofline":
            return UNLIMITED  # it did run, so the config overstates the weights
        return room

    def fits(self, parallel: Parallel) -> bool:
        """A request's cache cannot be spread over lanes."""
        return self.room(parallel) >= self.load.longest * parallel.dp

    def capacity(self, parallel: Parallel) -> int:
        """What is simulated. A layout that seems not to fit is here because the user says that it runs."""
        given = self.kv_tokens and parallel == self.model.parallel
        return self.room(parallel) if given or self.fits(parallel) else UNLIMITED

    def pool(self, duty: int, workers: int, parallel: Parallel, budget: int = 0) -> Pool:
        """A pipeline keeps a micro-batch in flight for each stage, and each is simulated as a worker."""
        model, stages = self.sized(parallel), parallel.pp
        most, tokens = math.ceil(self.max_batch / stages) * model.lanes, self.capacity(parallel) // stages
        return Pool(
            duty,
            workers * stages,
            model,
            most,
            tokens,
            budget or self.prefill_tokens,
            engine=self.engine,
            speculation=self.speculation,
        )


@dataclass(frozen=True)
class Split:
    """A decode worker whose attention and experts have GPUs of their own, and trade micro-batches."""

    attention_gpus: int
    expert_gpus: int
    micro_batches: int
    context: float  # the mean, in tokens

    def times_ms(self, setup: Setup, batch: Floats) -> tuple[Floats, Floats, Floats]:
        """Attention, experts and one transfer, over all layers, for micro-batches of `batch` requests."""
        whole, model = setup.sized(Parallel()), setup.checkpoint
        assert model is not None
        own = np.maximum(batch / self.attention_gpus, 1)
        attention = terms(whole.knots, own, own * self.context, 0, 0, 0) @ whole.coefficients[
            [ATTENTION, HOST]
        ].sum(0)
        experts = terms(whole.knots, batch, 0, 0, 0, 0) @ whole.coefficients[EXPERTS] / self.expert_gpus
        # A token goes to each of its experts, in every layer that routes, through the side with fewer links.
        elements = sum(each.top_k * (each.latent or model.shape.hidden) for each in model.shape.experts)
        token_bytes = elements * model.precisions.activations.bytes
        links = min(self.attention_gpus, self.expert_gpus)
        return attention, experts, batch * token_bytes / (links * setup.link_gbps * 1e6)

    def pool(self, setup: Setup, workers: int) -> Pool:
        """The slowest stage sets the pace, once there are enough requests to keep it busy."""
        micro = self.micro_batches
        most = setup.max_batch * self.attention_gpus * micro
        knots = doubling(2 * most)
        stages = np.array(self.times_ms(setup, np.maximum(knots / micro, 1)))
        step_ms = np.maximum(np.minimum(knots, micro) * stages.max(0), stages.sum(0) + stages[2])
        coefficients = np.zeros((len(PARTS), RAMPS + len(knots) - 1))
        coefficients[0, FIXED], coefficients[0, RAMPS:] = step_ms[0], np.diff(step_ms)
        model = StepModel(coefficients, knots, Parallel(tp=self.attention_gpus + self.expert_gpus))
        # It has no times for a prompt, so it reserves whole answers and never computes one again.
        return Pool(DECODE_ONLY, workers, model, most, self.room(setup), engine="trtllm")

    def room(self, setup: Setup) -> int:
        if not (memory := setup.memory_bytes):
            return UNLIMITED
        experts, rest = setup.weight_bytes
        if experts > self.expert_gpus * memory:
            return -1
        return int(self.attention_gpus * (memory - rest) / setup.kv_bytes)


@dataclass(frozen=True)
class Layout:
    """`workers` decode, and prefill too unless there are workers for that."""

    kind: str
    workers: int
    parallel: Parallel
    chunk: int = 0
    prefill_workers: int = 0
    prefill: Parallel | None = None
    split: Split | None = None  # then `parallel` only counts the GPUs

    @property
    def parallels(self) -> tuple[Parallel, ...]:
        return (self.prefill, self.parallel) if self.prefill else (self.parallel,)

    @property
    def gpus(self) -> int:
        return self.workers * self.parallel.gpus + self.prefill_workers * self.parallels[0].gpus

    @property
    def name(self) -> str:
        own = f"{self.workers} x {self.parallel if self.parallel.gpus > 1 else '1 GPU'}"
        if not self.prefill:
            return f"chunks of {self.chunk}, {own}" if self.chunk else f"{self.kind}, {own}"
        if self.split:
            sides = f"{self.split.attention_gpus} attention + {self.split.expert_gpus} experts"
            own = f"{self.workers} x ({sides})"
        return (
            f"prefill {self.prefill_workers} x {self.prefill if self.prefill.gpus > 1 else 1}, decode {own}"
        )

    def fleet(self, setup: Setup) -> Fleet:
        if self.kind in TOGETHER:
            return Fleet(
                (setup.pool(CHUNKED if self.chunk else WHOLE, self.workers, self.parallel, self.chunk),)
            )
        if self.kind == "shared":
            prefill, decode = (
                setup.pool(duty, self.workers, self.parallel) for duty in (PREFILL_ONLY, DECODE_ONLY)
            )
            slow = setup.slowdowns
            return Fleet(
                (replace(prefill, slowdown=slow.prefill), replace(decode, slowdown=slow.decode)), shared=True
            )
        assert self.prefill is not None
        prefill = setup.pool(PREFILL_ONLY, self.prefill_workers, self.prefill)
        decode = (
            self.split.pool(setup, self.workers)
            if self.split
            else setup.pool(DECODE_ONLY, self.workers, self.parallel)
        )
        send_ms, receive_ms = self._transfer_ms(setup)
        return Fleet((prefill, decode), send_ms, receive_ms=receive_ms)

    def link_ms(self, setup: Setup) -> float:
        """As that of its fleet."""
        send_ms, receive_ms = self._transfer_ms(setup)
        return max(send_ms / (self.prefill_workers * self.parallels[0].pp), receive_ms)

    def _transfer_ms(self, setup: Setup) -> tuple[float, float]:
        token_ms = setup.kv_bytes / (setup.link_gbps * 1e6)
        inlets = self.split.attention_gpus if self.split else self.parallel.gpus
        return token_ms / min(self.parallels[0].stage_gpus, inlets), token_ms / (self.workers * inlets)
