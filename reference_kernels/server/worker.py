"""A rank's side of a job: join the process group, build the model, warm up, serve and record."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import cache
from pathlib import Path

import torch
from torch import distributed
from torch.distributed import ProcessGroup

from gpuscope.collectors.recording.core_wait import CoreWait
from gpuscope.collectors.recording.environment import environment
from gpuscope.collectors.recording.folder import trace_name
from gpuscope.collectors.recording.recorder import Recorder
from gpuscope.collectors.recording.sidecars import Sidecars
from gpuscope.errors import InputError
from gpuscope.reference_kernels.server.engine import Engine, Replica
from gpuscope.reference_kernels.server.experts import choose_kernels
from gpuscope.reference_kernels.server.graphs import FixedDecode
from gpuscope.reference_kernels.server.handover import Handover
from gpuscope.reference_kernels.server.job import Job, RankResult
from gpuscope.reference_kernels.server.kv_cache import KvCache
from gpuscope.reference_kernels.server.mail import Mail
from gpuscope.reference_kernels.server.model import Model
from gpuscope.reference_kernels.server.requests import Request
from gpuscope.reference_kernels.server.settings import Settings
from gpuscope.reference_kernels.server.weights import Weights


def join(job: Job, rank: int, store: Path) -> None:
    cuda = job.settings.device == "cuda"
    if cuda:
        torch.cuda.set_device(rank)
    if job.ranks > 1:
        # Plans are host tensors and go by gloo even beside GPUs. With no `device_id`, NCCL gives each
        # pair of ranks its own communicator for sends, so one slow receiver does not hold up another.
        distributed.init_process_group(
            "cpu:gloo,cuda:nccl" if cuda else "gloo",
            init_method=f"file://{store}",
            rank=rank,
            world_size=job.ranks,
            # A rank that is done may wait for one whose last request has yet to arrive.
            timeout=timedelta(minutes=30, seconds=job.requests[-1].arrival_ns / 1e9),
        )


class _Recording:
    """The trace and its side tables, over the same steps."""

    def __init__(self, settings: Settings, rank: int, folder: Path, stacks: bool) -> None:
        cuda = settings.device == "cuda"
        self._rank, self._folder = rank, folder
        self._steps = range(settings.skip_steps, settings.skip_steps + settings.steps)
        self._recorder = Recorder(settings.skip_steps, settings.steps, cuda, stacks=stacks)
        self._sidecars = Sidecars(rank, nvml=cuda)
        self.core_wait = CoreWait()

    def reach(self, step: int) -> None:
        if step in self._steps:
            self._sidecars.start()
        if step >= self._steps.stop:
            self.core_wait.stop()
        self._recorder.reach(step)
        if step == self._steps.start:
            self.core_wait = CoreWait()
        if step >= self._steps.stop:
            self._sidecars.stop()

    def save(self) -> None:
        self._sidecars.stop()
        self._recorder.save(self._folder / trace_name(self._rank))
        self._sidecars.save(self._folder)


def work_through(jobs: list[Job], rank: int, mail: Mail) -> Iterator[RankResult]:
    """A job that is listed again keeps its warm model, so that repeats can follow each other closely."""
    last_use = {id(job): place for place, job in enumerate(jobs)}
    warm: dict[int, Replica] = {}
    for place, job in enumerate(jobs):
        yield work(job, rank, mail, warm)
        if last_use[id(job)] == place:
            del warm[id(job)]


@torch.inference_mode()
def work(job: Job, rank: int, mail: Mail, warm: dict[int, Replica] | None = None) -> RankResult:
    settings, cuda, warm = job.settings, job.settings.device == "cuda", {} if warm is None else warm
    torch.set_num_threads(settings.threads)
    if cuda and settings.fp8 and torch.cuda.get_device_capability() < (8, 9):
        raise InputError("--fp8", f"{torch.cuda.get_device_name()} has no FP8 arithmetic", "Leave it out.")
    try:
        # Graphs are captured here, before any profiler: the other order has left traces with no kernels.
        replica = warm.get(id(job)) or build(job, rank, mail)
        recording = _Recording(settings, rank, job.trace_folder, job.stacks) if job.trace_folder else None
        reach = recording.reach if recording else _ignore
        reach(-1)
        if id(job) not in warm:
            Engine(_warm_up(job), replica, _start(job, mail)).serve(_ignore)
            replica.model.take_expert_tokens()
            warm[id(job)] = replica
        with _heap(settings):
            result = Engine(job, replica, _start(job, mail)).serve(reach)
    except torch.OutOfMemoryError as error:
        raise InputError(
            settings.model, "does not fit in GPU memory", "Lower --layers or --max-batch, or add ranks."
        ) from error
    if recording:
        recording.core_wait.stop()
        result.core_wait = recording.core_wait.share
        # Exporting takes a core for seconds, which would slow the ranks that are still serving.
        _latest_time(job)
        recording.save()
    result.expert_tokens = replica.model.take_expert_tokens()
    result.environment = environment(cuda)
    return result


@contextmanager
def _heap(settings: Settings) -> Iterator[None]:
    """A rank freezes its heap at start-up. `each-step` undoes that, as in a server that never froze it."""
    if settings.gc == "each-step":
        gc.unfreeze()
    elif settings.gc == "each-step-frozen":
        gc.freeze()
    yield
    if settings.gc == "each-step":
        gc.freeze()


def build(job: Job, rank: int, mail: Mail) -> Replica:
    settings, pool = job.settings, job.pool_of(rank)
    # Every rank must take part in making every group.
    groups = {each.duty: _group(each.ranks, job.ranks) for each in job.pools if each.expert_ranks > 1}
    group = groups.get(pool.duty)
    device = torch.device("cuda", rank) if settings.device == "cuda" else torch.device("cpu")
    weights = Weights(job.shape, settings, device, pool.owners.tolist(), group.rank() if group else 0)
    kv_cache = KvCache(job.shape, settings.max_batch, job.context, weights.dtype, device)
    kernels = choose_kernels(settings)
    if job.change_kernels:
        kernels = job.change_kernels(kernels, rank)
    holders = pool.owners + (pool.ranks.start if group else rank)
    model = Model(job.shape, weights, kv_cache, kernels, holders.tolist(), group)
    micro_batches = 2 if settings.overlap and group else 1
    fixed_decode = None
    if (settings.padded or settings.cuda_graphs) and pool.duty != "prefill":
        fixed_decode = FixedDecode(model, settings.max_batch, micro_batches)
        if settings.cuda_graphs:
            fixed_decode.capture()
    handover = Handover(job, rank, kv_cache, mail) if settings.disaggregated else None
    if handover:
        handover.connect()
    return Replica(rank, model, group, micro_batches, fixed_decode, handover, mail)


@cache
def _group(ranks: range, world: int) -> ProcessGroup | None:
    group = distributed.group.WORLD if len(ranks) == world else distributed.new_group(list(ranks))
    return group if isinstance(group, ProcessGroup) else None


def _warm_up(job: Job) -> Job:
    """Requests that touch the allocator and kernel variants that the real ones will."""
    if job.rehearse:
        requests = job.requests
    elif job.settings.device == "cuda":
        # Triton compiles a kernel anew for sizes it has not met, so a GPU rehearses more of the run.
        first = job.requests[: 2 * job.settings.max_batch * job.ranks]
        requests = [
            replace(r, arrival_ns=0, output_tokens=min(r.output_tokens, 2 + r.id % 16)) for r in first
        ]
    else:
        length = min(job.context, job.settings.prefill_tokens)
        requests = [
            Request(index, 0, max(1, length - 3), min(3, job.context - 1)) for index in range(job.ranks)
        ]
    return replace(job, requests=requests, keep_logits=False)


def _start(job: Job, mail: Mail) -> int:
    """A common zero on the monotonic clock, which processes on one machine share."""
    _latest_time(job)
    mail.reset()
    return _latest_time(job)


def _latest_time(job: Job) -> int:
    """A barrier that returns when the last rank reached it."""
    now = torch.tensor(time.monotonic_ns())
    if job.ranks > 1:
        distributed.all_reduce(now, distributed.ReduceOp.MAX)
    return int(now)


def _ignore(step: int) -> None:
    """Stands in for `_Recording.reach` when nothing is recorded."""
