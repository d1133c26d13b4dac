"""Puts a run without a GPU into the same model: torch's ops compute, and gloo's spans communicate."""

from dataclasses import replace

import numpy as np

from gpuscope.analysis.arrays import FOREVER, NEVER, at, groups, marked, named, row_of, sum_by
from gpuscope.trace import (
    MISSING,
    Calls,
    Device,
    Ints,
    Mask,
    OpKind,
    Ops,
    SpanKind,
    Spans,
    SyncKind,
    Syncs,
    Trace,
)

INLINE_CALL, _WAIT_CALL = "run on this thread", "gloo EventSynchronize"
# These only describe tensors. Their time is the framework's, and so the host's.
_NO_WORK = (
    r"^c10d::|_metadata$|^aten::(t|view(_as)?|_unsafe_view|select|slice|narrow|transpose|permute|"
    r"expand(_as)?|(un)?squeeze|(un)?flatten|"
    r"as_strided|detach_?|alias|unbind|split(_with_sizes)?|chunk|(new_)?empty(_like|_strided)?|"
    r"lift_fresh|resolve_(conj|neg)|result_type|promote_types|item|is_nonzero|numpy_T|mT|movedim)$"
)
# An op has a namespace, or is a kernel that torch.compile generated.
_OP = r"^\w+::\w|^(graph_\d+_)?cpp_fused"
# Ops that only call others or wait for them: autograd's nodes, and those that engines define in Python.
_WRAPPER = (
    r"^(autograd|torch|prim|profiler|gpuscope|_?c10d_functional\w*|vllm(_ir)?|sglang)::"
    r"|Backward\d*$|::wait(_|$)"
)
_COMPILED = r"^(aten|c10d|\w*_C(_\w+)?|sgl_kernel)::"
# A wait with no mark shows as a caller that is idle when the transfer ends, and then goes on.
_IDLE_NS, _RESUMES_NS = 50_000, 1_000_000


def could_be_cpu_run(trace: Trace) -> bool:
    """A trace that names a GPU or calls its API has lost its kernels, which is another matter."""
    return not (len(trace.ops) or len(trace.calls) or trace.devices)


def cpu_lanes(trace: Trace) -> Trace:
    spans, strings = trace.spans, trace.strings
    is_op = spans.kind == SpanKind.OP
    enqueues = spans.take(is_op & named(strings, spans.name, "^c10d::"))
    transfers = spans.take(named(strings, spans.name, "^gloo:"))
    outermost = _outermost(_native_ops(trace))
    work = outermost.take(~named(strings, outermost.name, _NO_WORK) & ~_converts_nothing(trace, outermost))
    # gloo's workers copy their results with torch ops, which are part of the transfer.
    work = work.take(np.isin(work.thread, enqueues.thread) | ~np.isin(work.thread, transfers.thread))
    if not len(work) + len(transfers):
        return trace

    issuer = _issuers(enqueues, transfers)
    marks = spans.take(named(strings, spans.name, "^gpuscope::wait$"))
    awaited, waits = _waits(marks, Spans.concat([work, enqueues]), enqueues, transfers, issuer)
    # A span is closed by a callback, which may run after the caller has been woken.
    ends = transfers.end.copy()
    ends[awaited] = np.minimum(ends[awaited], np.maximum(waits.end, transfers.start[awaited]))

    sizes = np.cumsum([len(work), len(enqueues), len(waits)])
    inline, issued, waiting = np.split(np.arange(sizes[-1]), sizes[:-1])
    calls = Calls.of(
        sizes[-1],
        **{
            key: np.concatenate([getattr(t, key) for t in (work, enqueues, waits)])
            for key in ("start", "end", "thread")
        },
        name=np.concatenate(
            (np.full(len(work), len(strings)), enqueues.name, np.full(len(waits), len(strings) + 1))
        ),
        correlation=np.arange(sizes[-1]),
    )
    # gloo runs a send on the caller's own thread, so lanes cannot be the threads' ids alone.
    lanes = np.unique(np.concatenate((2 * work.thread, 2 * transfers.thread + 1)), return_inverse=True)[1]
    ops = Ops.of(
        len(lanes),
        start=np.concatenate((work.start, transfers.start)),
        end=np.concatenate((work.end, ends)),
        name=np.concatenate((work.name, transfers.name)),
        kind=OpKind.KERNEL,
        device=0,
        stream=lanes,
        correlation=np.concatenate((inline, at(issued, issuer))),
    )
    syncs = Syncs.of(
        len(waits),
        correlation=waiting,
        kind=SyncKind.EVENT,
        event_stream=lanes[len(work) + awaited],
        event_correlation=at(issued, issuer[awaited]),
    )
    return replace(
        trace,
        strings=[*strings, INLINE_CALL, _WAIT_CALL],
        ops=ops.take(np.argsort(ops.start, kind="stable")),
        calls=calls.take(np.argsort(calls.start, kind="stable")),
        syncs=syncs,
        devices={0: Device("CPU")},
        environment=trace.environment | {"lanes": "cpu"},
    )


def _native_ops(trace: Trace) -> Spans:
    """Ops of any namespace, less the wrappers, which are passed over for the ops inside them.

    A trace does not say what an op is written in. So one of an unknown library is a wrapper if it runs
    Python, calls another library's op, or spends most of its time in torch's own.
    """
    spans, strings = trace.spans, trace.strings
    ops = spans.take((spans.kind == SpanKind.OP) & named(strings, spans.name, _OP))
    ops = ops.take(~named(strings, ops.name, _WRAPPER))
    torch, talks = named(strings, ops.name, "^aten::"), named(strings, ops.name, "^c10d::")
    if (torch | talks).all():
        return ops
    unknown = ~named(strings, ops.name, _COMPILED)
    callees = Spans.concat([ops.take(~torch), spans.take(spans.kind == SpanKind.PYTHON)])
    # The transfer has a lane of its own, so whatever issues it would count its wait a second time.
    wraps = ~torch & (_begun_inside(ops, ops.take(talks)) > 0)
    wraps |= unknown & marked(ops.name[_begun_inside(ops, callees) > 0], len(strings))[ops.name]
    work = _outermost(ops.take(torch))
    work = work.take(~named(strings, work.name, _NO_WORK))
    inside, whole = (
        sum_by(ops.name, ns, len(strings)) for ns in (_begun_inside(ops, work), ops.end - ops.start)
    )
    return ops.take(~wraps & ~(unknown & (2 * inside > whole)[ops.name]))


def _begun_inside(outer: Spans, inner: Spans) -> Ints:
    """For each outer span, the time of the inner ones that begin after it does and before it ends."""
    ns = np.zeros(len(outer), np.int64)
    for rows in groups(outer.thread):
        own = inner.take(inner.thread == outer.thread[rows[0]])
        own = own.take(np.argsort(own.start, kind="stable"))
        total = np.append(0, np.cumsum(own.end - own.start))
        first = np.searchsorted(own.start, outer.start[rows], "right")
        ns[rows] = total[np.maximum(np.searchsorted(own.start, outer.end[rows]), first)] - total[first]
    return ns


def _outermost(spans: Spans) -> Spans:
    keep = np.ones(len(spans), bool)
    for rows in groups(spans.thread):
        keep[rows[1:]] = spans.start[rows[1:]] >= np.maximum.accumulate(spans.end[rows])[:-1]
    return spans.take(keep)


def _converts_nothing(trace: Trace, spans: Spans) -> Mask:
    """A conversion that made no copy has returned its argument, or a view of it."""
    idle = named(trace.strings, spans.name, "^aten::(to|type_as|contiguous|reshape)$")
    copies = trace.spans.take(named(trace.strings, trace.spans.name, "^aten::(_to_copy|copy_|clone)$"))
    for rows in groups(spans.thread):
        starts = np.sort(copies.start[copies.thread == spans.thread[rows[0]]])
        idle[rows] &= np.searchsorted(starts, spans.start[rows]) == np.searchsorted(starts, spans.end[rows])
    return idle


def _issuers(enqueues: Spans, transfers: Spans) -> Ints:
    """The call that began each transfer. Nothing links the two but their order."""
    if len(enqueues) == len(transfers) and (enqueues.start <= transfers.start).all():
        return np.arange(len(transfers))
    last = np.searchsorted(enqueues.start, transfers.start, "right") - 1
    return np.where(row_of(last, last) == np.arange(len(last)), last, MISSING)


def _waits(marks: Spans, busy: Spans, enqueues: Spans, transfers: Spans, issuer: Ints) -> tuple[Ints, Spans]:
    """The transfers that their caller waited for, and those waits."""
    issued = at(enqueues.start, issuer, FOREVER)
    if len(marks) == len(transfers) and ((issued <= marks.start) & (transfers.start <= marks.end)).all():
        return np.arange(len(marks)), marks
    thread = at(enqueues.thread, issuer)
    start, end = np.full(len(transfers), NEVER), transfers.end.copy()
    for rows in groups(thread):
        mine = busy.take(busy.thread == thread[rows[0]])
        mine = mine.take(np.argsort(mine.start, kind="stable"))
        following = np.searchsorted(mine.start, transfers.end[rows] - _IDLE_NS)
        following = np.maximum(following, np.searchsorted(mine.start, issued[rows], "right"))
        idle_from, resumes = (
            at(mine.end, following - 1, FOREVER),
            at(mine.start, following, transfers.end[rows]),
        )
        end[rows] = np.minimum(end[rows], resumes)
        waited = (idle_from + _IDLE_NS < end[rows]) & (resumes - end[rows] < _RESUMES_NS)
        start[rows] = np.where(waited, idle_from, NEVER)
    rows = np.flatnonzero((start != NEVER) & (issuer != MISSING))
    return rows, Spans.of(len(rows), start=start[rows], end=end[rows], thread=thread[rows])
