"""Batch sibling kernels: a per-expert loop of small grids becomes one grouped GEMM."""

from collections.abc import Iterator

import numpy as np

from gpuscope.advice.diagnosis import Diagnosis, Proposal
from gpuscope.analysis.arrays import median, run_starts
from gpuscope.analysis.timeline import SYNCS
from gpuscope.replay.edits.grouping import group_experts


def propose(diagnosis: Diagnosis) -> Iterator[Proposal]:
    timeline, loops = diagnosis.timeline, diagnosis.loops
    ops, gemms = timeline.ops, diagnosis.in_window(loops.gemms)
    if not len(gemms):
        return
    firsts = loops.ops[run_starts(loops.loop)]
    evidence = [
        f"{diagnosis.each_step(ops.step[gemms], 'expert GEMM')} ({diagnosis.kernels(gemms, 1)}), "
        f"in {diagnosis.each_step(ops.step[firsts], 'loop')}."
    ]
    blocks, sms = median(ops.blocks[gemms]), median(timeline.sms[gemms])
    if 0 < blocks < sms:
        evidence.append(f"A typical one has {blocks} blocks for {sms} SMs.")
    syncs = np.flatnonzero(loops.calls & timeline.calls.of_kind(*SYNCS))
    if len(syncs):
        evidence.append(
            f"The loops hold {diagnosis.each_step(timeline.calls.step[syncs], 'sync')}: "
            f"{diagnosis.sites(syncs)}."
        )
    edit = group_experts(diagnosis.job, loops)
    yield Proposal(
        "group_experts",
        "Run the experts as one grouped GEMM",
        edit,
        evidence,
        diagnosis.fix("group_experts"),
        gemms,
        removes=loops.calls,
    )
