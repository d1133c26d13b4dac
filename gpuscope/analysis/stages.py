"""Which stage of the engine's loop a rank's main thread is in, at each moment."""

import re

import numpy as np

from gpuscope.analysis.arrays import at, by_key, marked, max_by, min_by, named, sum_by
from gpuscope.analysis.host import innermost, time_in
from gpuscope.analysis.intervals import Intervals
from gpuscope.analysis.marks import ANY_MARK, PHASELESS_MARK
from gpuscope.analysis.timeline import Lane, Timeline
from gpuscope.rules import Role
from gpuscope.rules.stages import STAGES
from gpuscope.trace import MISSING, Ints

# Each stage, and whether it is part of the forward pass. A trace may end before its last step does.
IN_PASS: dict[str, bool | None] = (
    {"forward": True} | {stage.name: stage.in_pass for stage in STAGES} | {"other": False, "unrecorded": None}
)
NAMES = list(IN_PASS)
_FORWARD, _OTHER, _UNRECORDED = map(NAMES.index, ("forward", "other", "unrecorded"))


def stage_lane(timeline: Timeline) -> Lane:
    """For each rank of an engine, stretches with no gap between them. `name` is an index into NAMES."""
    calls, lanes = timeline.calls, []
    engines = {process.engine for process in timeline.processes.values()} - {"pytorch", "gpuscope"}
    if not engines:
        return Lane.of()
    stage = _stage_of_names(timeline, engines)[timeline.spans.name]
    runs = timeline.ops.plays(Role.ATTENTION, Role.DENSE_GEMM, Role.EXPERT_GEMM, Role.GRAPH)
    model = np.flatnonzero(marked(timeline.ops.launch[runs], len(calls)) & (calls.step != MISSING))
    spans_of, calls_of = by_key(timeline.spans.rank), by_key(calls.rank)
    for rank, rows in by_key(calls.rank[model]).items():
        own = model[rows]
        threads, counts = np.unique(calls.thread[own], return_counts=True)
        thread = int(threads[np.argmax(counts)])
        mine = spans_of.get(rank, rows[:0])
        mine = mine[timeline.spans.thread[mine] == thread]
        lanes.append(_thread_lane(timeline, stage, own[calls.thread[own] == thread], mine, calls_of[rank]))
    return Lane.concat(lanes)


def time_by_stage(lane: Lane, pieces: Lane) -> Ints:
    """How much of the pieces falls in each stage. What no stage covers, as on another thread, is `other`."""
    ns = sum_by(lane.name, time_in(lane, pieces), len(NAMES))
    ns[_OTHER] += max(int((pieces.end - pieces.start).sum() - ns.sum()), 0)
    return ns


def _stage_of_names(timeline: Timeline, engines: set[str]) -> Ints:
    strings = timeline.strings
    found = np.full(len(strings) + 1, MISSING, np.int8)
    used = np.flatnonzero(marked(timeline.spans.name, len(strings)))
    found[used[named(strings, used, f"^(?!{PHASELESS_MARK})(?:{ANY_MARK})")]] = _FORWARD
    for stage in STAGES:
        if stage.engine in engines:
            search = re.compile(stage.match).search
            found[[name for name in used.tolist() if search(strings[name])]] = NAMES.index(stage.name)
    return found


def _thread_lane(timeline: Timeline, stage: Ints, model: Ints, mine: Ints, called: Ints) -> Lane:
    """`model` are the thread's calls that launch the model's products and attention.

    `mine` are the thread's spans, and `called` its rank's calls.
    """
    spans, calls, steps = timeline.spans, timeline.calls, timeline.steps
    rank, thread = calls.rank[model[0]], calls.thread[model[0]]
    rows = mine[stage[mine] != MISSING]
    start, end, name = spans.start[rows], spans.end[rows], stage[rows]

    # A pass that nothing marks, as a dummy batch, runs from its first such launch to its last.
    passes = Intervals.union(start[name == _FORWARD], end[name == _FORWARD])
    inside = marked(calls.step[model[passes.holding(calls.start[model]) != MISSING]], len(steps))
    loose = model[~at(inside, calls.step[model], False)]
    step = calls.step[loose]
    first = min_by(step, calls.start[loose], len(steps))[np.unique(step)]
    last = max_by(step, calls.end[loose], len(steps))[np.unique(step)]

    opens = spans.start[mine].min(initial=calls.start[called].min())
    closes = spans.end[mine].max(initial=calls.end[called].max())
    start = np.concatenate(([min(steps.start.min(), opens) - 1, opens], start, first))
    end = np.concatenate(([max(steps.end.max(), closes) + 1, closes], end, last))
    name = np.concatenate(([_UNRECORDED, _OTHER], name, np.full(len(first), _FORWARD)))
    order = np.lexsort((-end, start))
    start, end, owner = innermost(start[order], end[order])
    return Lane.of(len(start), start=start, end=end, name=name[order][owner], thread=thread, rank=rank)
