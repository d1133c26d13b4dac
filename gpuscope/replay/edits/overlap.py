"""Splits the batch in two, so that one half computes while the other communicates."""

from typing import Protocol

import numpy as np

from gpuscope.analysis.arrays import at, groups, marked, run_starts
from gpuscope.analysis.devices import by_device, held_sms, in_turn
from gpuscope.analysis.timeline import CallKind, Timeline
from gpuscope.deployment.precision import BF16
from gpuscope.deployment.roofline import ridge_rows
from gpuscope.replay import assumptions
from gpuscope.replay.costs import Costs, Edit
from gpuscope.replay.edits.scale import collective_ns
from gpuscope.replay.job import TracedJob
from gpuscope.rules import Role, Trait
from gpuscope.trace import MISSING, Floats, Ints, Mask, OpKind

_EXPOSED = 0.5


def exposed_transfers(timeline: Timeline) -> Mask:
    """Transfers inside layers with little compute beside them, on devices that do not overlap yet."""
    ops = timeline.ops
    moves = ops.plays(Role.COMMUNICATION)
    exposed = np.zeros(len(ops), bool)
    for rows in by_device(ops, ops.layer != MISSING) if moves.any() else ():
        mine = rows[moves[rows]]
        compute = in_turn(ops, rows[(ops.kind[rows] == OpKind.KERNEL) & ~moves[rows]])
        hidden = compute.overlap(ops.begin[mine], ops.finish[mine])
        own = (ops.finish - ops.begin)[mine]
        exposed[mine] = (hidden < _EXPOSED * own) & (hidden.sum() < _EXPOSED * own.sum())
    mask: Mask = exposed & ~ops.has(Trait.PEER_WAIT | Trait.BACKWARD)
    return mask


class _Sharing(Protocol):
    """How a kind of device runs half of a batch, and what a transfer beside it takes away."""

    resource: str
    sm_share: Floats  # the share of that resource, for each transfer

    def gemm_left(self, costs: Costs, gemm_rows: Floats) -> Floats:
        """What half of the batch leaves of each compute op, if it is a GEMM with this many rows."""

    def scale_work(self, costs: Costs, share: Floats) -> None: ...


class _OnGpu:
    resource = "SMs"

    def __init__(self, job: TracedJob, compute: Ints, transfers: Ints) -> None:
        timeline, ops = job.timeline, job.timeline.ops
        ridge, sms = np.full(len(ops), np.nan), np.full(len(ops), np.nan)
        for rows in groups(ops.rank, ops.device):
            device, gpu = timeline.device(rows[0]), job.gpu_of(rows[0])
            # Narrower formats halve the bytes and double the peak, which leaves the ridge where it is.
            ridge[rows] = (gpu and ridge_rows(gpu, BF16, BF16)) or np.nan
            sms[rows] = device.sms or (gpu and gpu.sms) or np.nan
        self._compute, self._ridge = compute, ridge[compute]
        taken = np.where(ops.blocks[transfers] > 0, held_sms(timeline, transfers), assumptions.TRANSFER_SMS)
        self.sm_share = np.nan_to_num(taken / sms[transfers], nan=assumptions.TRANSFER_SM_SHARE)
        self.sm_share[ops.kind[transfers] == OpKind.COPY] = 0  # A copy engine takes no SMs.

    def gemm_left(self, costs: Costs, gemm_rows: Floats) -> Floats:
        ridge = np.nan_to_num(self._ridge, nan=costs.pick(assumptions.RIDGE_ROWS))
        left: Floats = np.maximum(gemm_rows / 2, ridge) / np.maximum(gemm_rows, ridge)
        return left

    def scale_work(self, costs: Costs, share: Floats) -> None:
        costs.scale_work(self._compute, share)


class _OnCpu:
    resource = "cores"

    def __init__(self, job: TracedJob, compute: Ints, transfers: Ints) -> None:
        self._compute, self._quickest_ns = compute, job.timeline.least_kernel_ns
        self.sm_share = np.full(len(transfers), assumptions.CPU_TRANSFER_CORE_SHARE)

    def gemm_left(self, costs: Costs, gemm_rows: Floats) -> Floats:
        whole: Floats = np.maximum(gemm_rows, 1) + assumptions.CPU_WEIGHT_ROWS
        return 0.5 + assumptions.CPU_WEIGHT_ROWS / whole * costs.pick(assumptions.CPU_WEIGHTS_READ_AGAIN)

    def scale_work(self, costs: Costs, share: Floats) -> None:
        run = costs.run[self._compute]
        setup = np.minimum(run, self._quickest_ns * costs.pick(assumptions.CPU_SETUP_IN_QUICKEST_OPS))
        costs.run[self._compute] = setup + (run - setup) * share


def overlap(job: TracedJob, exposed: Mask) -> Edit:
    timeline = job.timeline
    ops = timeline.ops
    split = at(marked(ops.step[exposed], len(timeline.steps)), ops.step, False) & (ops.layer != MISSING)
    rows = ops.in_order[split[ops.in_order]]
    # A stage is the compute that leads up to a transfer.
    stage = np.cumsum(np.append(False, exposed[rows][:-1])[: len(rows)] | run_starts(ops.step[rows]))
    computes = ~ops.plays(Role.COMMUNICATION)[rows]
    compute, transfers = rows[computes], rows[exposed[rows]]
    device: _Sharing = (_OnCpu if timeline.on_cpu else _OnGpu)(job, compute, transfers)
    least, routed = collective_ns(job), _routed_share(job)
    eager = marked(
        ops.launch[split & timeline.launched_by(CallKind.LAUNCH, CallKind.INLINE)], len(timeline.calls)
    )

    def apply(costs: Costs) -> None:
        routed_share = routed or costs.pick(assumptions.ROUTED_SHARE)
        device.scale_work(costs, _half_share(costs, compute, routed_share, device))
        half = np.bincount(
            stage[computes], costs.run[compute] + costs.gap[compute], int(stage.max(initial=0)) + 2
        )
        fixed = np.minimum(costs.run[transfers], least)
        moving = fixed + (costs.run[transfers] - fixed) / 2
        # The first half's transfer runs beside the second's stage, and the second's beside the next stage.
        before = stage[exposed[rows]]
        hidden = np.minimum(moving, half[before]) + np.minimum(moving, half[before + 1])
        lost = np.minimum(device.sm_share * costs.pick(assumptions.LOSS_PER_SM_SHARE), 1)
        costs.run[transfers] = 2 * moving - hidden * (1 - lost)
        costs.run[compute] *= 2
        costs.gap[compute] *= 2
        costs.scale_host(eager, 2)

    assumption = (
        "Two micro-batches take turns. Each reads the weights again, launches double, and compute loses "
        f"the {device.resource} that communication holds."
    )
    return Edit(apply, assumption, stage=2)


def _routed_share(job: TracedJob) -> float | None:
    """The share of a step's tokens that an expert gets on average, where the routing was recorded."""
    tokens = job.timeline.steps.tokens.max(initial=0)
    most = [(table.tokens.sum(1) / table.experts).max(initial=0) for table in job.side.routes.values()]
    return float(max(most) / tokens) if most and tokens > 0 else None


def _half_share(costs: Costs, rows: Ints, routed_share: float, device: _Sharing) -> Floats:
    """The share of each op's work that half of the batch still needs."""
    timeline = costs.job.timeline
    ops = timeline.ops
    tokens = at(timeline.steps.tokens, ops.step[rows]).astype(np.float64)
    # Under tensor parallelism all ranks share one batch; otherwise experts get every rank's tokens.
    senders = timeline.world_size if timeline.moves("dispatch", "all_to_all", "send_recv").any() else 1
    per_matrix = np.where(ops.plays(Role.EXPERT_GEMM)[rows], tokens * senders * routed_share, tokens)
    share = np.where(tokens > 0, device.gemm_left(costs, per_matrix), assumptions.HALF_BATCH_GEMM_LEFT)
    return np.where(ops.plays(Role.DENSE_GEMM, Role.EXPERT_GEMM)[rows], share, 0.5)
