"""One rank's serving loop: take in requests, agree on a step with the pool, run it, emit tokens."""

import gc
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from gpuscope.collectors.marks.ranges import mark, step_mark
from gpuscope.reference_kernels.server.batch import make_batch
from gpuscope.reference_kernels.server.exchange import wait
from gpuscope.reference_kernels.server.graphs import FixedDecode
from gpuscope.reference_kernels.server.handover import Handover
from gpuscope.reference_kernels.server.job import Job, RankResult, Token
from gpuscope.reference_kernels.server.mail import Mail
from gpuscope.reference_kernels.server.model import Model
from gpuscope.reference_kernels.server.scheduler import Chunk, Scheduler, Sequence, halve, phase_of

_NEVER = 2**62


@dataclass(frozen=True)
class StepPlan:
    """This rank's next chunks, and the state of the ranks that share its experts."""

    chunks: list[Chunk]
    most_chunks: int
    prefilling: bool
    unfinished: bool
    step: int
    wake_ns: int


@dataclass(frozen=True)
class Replica:
    """The parts of a rank that outlast one list of requests."""

    rank: int
    model: Model
    group: ProcessGroup | None
    micro_batches: int
    fixed_decode: FixedDecode | None
    handover: Handover | None
    mail: Mail


def _free_memory() -> None:
    """A common cure for a leak, which scans every object that is not frozen."""
    gc.collect()


class Engine:
    def __init__(self, job: Job, replica: Replica, start_ns: int) -> None:
        self._job, self._replica, self._start_ns = job, replica, start_ns
        self._pool = job.pool_of(replica.rank)
        self._scheduler = Scheduler(job.settings, job.shape.vocabulary)
        mine = [request for request in job.requests if self._pool.rank_of(request.id) == replica.rank]
        self._unfinished = len(mine)
        # A prefill rank hears of its requests from the decode pool.
        self._future = deque(mine if self._pool.duty != "prefill" else ())
        self._step = 0
        self._result = RankResult(start_unix_ns=time.time_ns() - self._now())

    def serve(self, reach: Callable[[int], None]) -> RankResult:
        """Runs until every request is done. `reach` hears each step's number before that step."""
        reach(0)
        plan = self._plan()
        while plan.unfinished:
            if not plan.most_chunks:
                self._replica.mail.wait(
                    None if plan.wake_ns == _NEVER else max(0, plan.wake_ns - self._now()) / 1e9
                )
                plan = self._plan()
                continue
            reach(plan.step)
            phase, began = phase_of(plan.chunks), self._now()
            with step_mark(phase, sum(map(len, plan.chunks)), len(plan.chunks)):
                if self._job.settings.gc != "auto":
                    _free_memory()
                logits = self._forward(plan)
                self._replica.model.report_routing()
                self._emit(plan.chunks, logits)
                self._step += self._pool.duty != "prefill"
                plan = self._plan()
            self._result.steps.append((phase, self._now() - began))
        return self._result

    def _now(self) -> int:
        return time.monotonic_ns() - self._start_ns

    def _plan(self) -> StepPlan:
        self._take_in()
        chunks, group = self._scheduler.schedule(), self._replica.group
        prefilling = not all(chunk.sequence.decoding for chunk in chunks)
        arrival = self._future[0].arrival_ns if self._future else _NEVER
        seen = self._replica.mail.seen
        # Negating a value turns the pool's maximum into its minimum.
        state = [len(chunks), prefilling, self._unfinished, self._step, -arrival, seen, -seen]
        if group:
            shared = torch.tensor(state)
            wait(distributed.all_reduce(shared, distributed.ReduceOp.MAX, group, async_op=True))
            state = shared.tolist()
        most, any_prefill, unfinished, step, soonest, most_seen, least_seen = state
        # A peer that has yet to read a note is about to wake, and would wait for this rank in vain.
        wake_ns = -soonest if most_seen == -least_seen else 0
        return StepPlan(chunks, most, bool(any_prefill), bool(unfinished), step, wake_ns)

    def _take_in(self) -> None:
        scheduler, handover = self._scheduler, self._replica.handover
        now = self._now()
        while self._future and self._future[0].arrival_ns <= now:
            scheduler.waiting.append(self._future.popleft())
        if handover and self._pool.duty == "decode":
            arrived = handover.receive()
            scheduler.running += arrived
            for sequence in arrived:
                self._result.kv_bytes_received += self._replica.model.cache.token_bytes * sequence.cached
            self._retire([sequence for sequence in arrived if sequence.request.output_tokens == 1])
            handover.reserve(scheduler.admit(), self._step)
            return
        if handover:
            for request, decode_step in self._replica.mail.collect():
                # Going by the decode pool's count makes both pools record the same stretch of the run.
                self._step = max(self._step, decode_step)
                if self._pool.rank_of(request) == self._replica.rank:
                    scheduler.waiting.append(self._job.requests[request])
        scheduler.running += scheduler.admit()

    def _forward(self, plan: StepPlan) -> Tensor:
        replica, model = self._replica, self._replica.model
        if replica.fixed_decode and not plan.prefilling:
            return replica.fixed_decode(plan.chunks, plan.most_chunks)
        parts = halve(plan.chunks) if replica.micro_batches == 2 else [plan.chunks]
        return model([make_batch(part, model.cache.spare_slot, model.weights.device) for part in parts])

    def _emit(self, chunks: list[Chunk], logits: Tensor) -> None:
        with mark("sampling"):
            values = logits.argmax(-1).tolist()
        now = self._now()
        sampled = [chunk.sequence for chunk in chunks if chunk.samples]
        for chunk in chunks:
            chunk.sequence.cached = chunk.end
        for row, (sequence, value) in enumerate(zip(sampled, values, strict=True)):
            kept = logits[row].to("cpu", torch.float64).numpy() if self._job.keep_logits else None
            self._result.tokens.append(Token(sequence.request.id, sequence.generated, value, now, kept))
            sequence.tokens.append(value)
        if self._replica.handover and self._pool.duty == "prefill":
            self._replica.handover.send(sampled)
            self._retire(sampled)
        else:
            self._retire([s for s in sampled if s.generated == s.request.output_tokens])

    def _retire(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._scheduler.release(sequence)
        self._unfinished -= len(sequences)
