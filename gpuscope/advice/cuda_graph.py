"""Capture a graph: the device starves for launches."""

from collections.abc import Iterator, Sequence

import numpy as np

from gpuscope.advice.diagnosis import Diagnosis, Proposal
from gpuscope.analysis.arrays import at, marked, next_where
from gpuscope.analysis.timeline import CallKind, Phase
from gpuscope.replay.costs import Edit
from gpuscope.replay.edges import Cause
from gpuscope.replay.edits.graphs import capture_graphs, plan_capture
from gpuscope.replay.job import TracedJob
from gpuscope.trace import Ints, Mask
from gpuscope.units import numbers


def propose(diagnosis: Diagnosis) -> Iterator[Proposal]:
    calls, ops = diagnosis.timeline.calls, diagnosis.timeline.ops
    capture = plan_capture(diagnosis.job)
    launches = np.flatnonzero(capture.calls & diagnosis.window.calls & (diagnosis.timeline.fan_out > 0))
    if not len(launches):
        return
    rows = np.flatnonzero(at(capture.calls, ops.launch, False))
    evidence = [
        f"{diagnosis.each_step(calls.step[launches], 'launch', 'launches')}; host and launch time are "
        f"{diagnosis.on_path(rows, Cause.HOST, Cause.LAUNCH)}."
    ]
    places: tuple[Ints, ...] = ()
    if len(blockers := capture.blockers[diagnosis.window.calls[capture.blockers]]):
        evidence.append(
            f"Capture is blocked by {diagnosis.each_step(calls.step[blockers], 'sync')}: "
            f"{diagnosis.sites(blockers)}."
        )
        delayed = at(calls.first_op, next_where(diagnosis.timeline.fan_out > 0)[blockers])
        places = (rows, delayed[delayed >= 0])
    prefill = diagnosis.phase_of(calls.step[launches]) in (Phase.PREFILL, Phase.MIXED)
    steps = diagnosis.timeline.steps
    graphed = marked(calls.step[calls.of_kind(CallKind.GRAPH_LAUNCH)], len(steps))
    between = at(graphed, calls.step[launches], False)
    tokens = int(at(steps.tokens, calls.step[launches[~between]]).max(initial=0))
    fix = diagnosis.fix(
        "cuda_graph_prefill" if prefill else "cuda_graph",
        graphed=bool(between.mean() > 0.5),
        size=_captured_size(tokens) if tokens > 0 else "TOKENS",
    )
    eager, captured = _batch_sizes(diagnosis, calls.step[launches], graphed)
    if len(eager) and len(captured) and not prefill:
        evidence.append(
            f"Batch {numbers(eager, 'size')} ran eagerly; graphs served {numbers(captured, 'size')}."
        )
        if eager.max() > captured.max():
            fix = diagnosis.fix("cuda_graph_sizes", size=_captured_size(int(eager.max())))
    yield Proposal(
        "cuda_graph",
        "Capture CUDA graphs",
        capture_graphs(diagnosis.job, capture),
        evidence,
        fix,
        rows,
        places,
    )


def together(job: TracedJob, proposals: Sequence[Proposal]) -> list[Edit]:
    """Their edits. A sync that one of them removes no longer ends a graph."""
    removed = [each.removes for each in proposals if each.removes is not None]
    return [
        capture_graphs(job, plan_capture(job, np.logical_or.reduce(removed)))
        if removed and each.kind == "cuda_graph"
        else each.edit
        for each in in_order(proposals)
    ]


def in_order(proposals: Sequence[Proposal]) -> list[Proposal]:
    """Balance evens out the times that the other changes leave, whatever its rank in the advice."""
    return sorted(proposals, key=lambda each: each.kind.startswith("rebalance"))


def _captured_size(size: int) -> int:
    """Engines capture multiples of 8, and of 16 above 256. A limit between two leaves the larger out."""
    stride = 16 if size > 256 else 8
    return -(-size // stride) * stride


def _batch_sizes(diagnosis: Diagnosis, eager_steps: Ints, graphed: Mask) -> tuple[Ints, Ints]:
    """The sizes of the steps of that phase that ran without a graph, and with one."""
    steps = diagnosis.timeline.steps
    eager = marked(eager_steps, len(steps)) & ~graphed
    alike = np.isin(steps.phase, steps.phase[eager]) & (steps.requests > 0)
    return np.unique(steps.requests[alike & eager]), np.unique(steps.requests[alike & graphed])
