"""The stretch of a recording that is analysed."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpuscope.analysis.arrays import NEVER, at, groups, marked, max_by, spread
from gpuscope.analysis.intervals import Intervals
from gpuscope.analysis.lockstep import job_phases, meeting_times
from gpuscope.analysis.matching import Matching
from gpuscope.analysis.timeline import PHASES, Phase, Steps, Timeline
from gpuscope.trace import MISSING, Ints, Mask


@dataclass(frozen=True)
class Idle:
    """The lead's pauses with no request in flight. With its steps they make up `span_ns`."""

    pauses: int
    ns: int
    span_ns: int  # from the start of its first step to the end of its last


@dataclass(frozen=True, eq=False)
class Window:
    """Ranks in one job keep pace with each other, so the steps of one, the lead, time them all."""

    timeline: Timeline
    whole: bool  # first op to last, and not only the steps
    lead: int
    steps: Ints  # the lead's rows of `timeline.steps`
    period: Ints  # for each op, the step of its own rank during which it starts
    ops: Mask
    phase: Ints  # for each row of `timeline.steps`, its phase with its peers' counted
    unshared: int = 0  # steps left out since some peer was not recording

    def step_times(self, begin: Ints, finish: Ints) -> Intervals:
        """The lead's steps, given each op's times as recorded or as replayed."""
        steps, ops = self.timeline.steps, self.timeline.ops
        # In a replay, a first op on a side stream may run far ahead. Its step still follows the one before.
        early = np.minimum(steps.start - at(ops.finish, steps.after_op, 0), 0)
        starts = np.maximum(begin[steps.first_op], at(finish, steps.after_op, NEVER) + early)
        own_end = max_by(self._awaiting, finish, len(steps))[self.steps]
        end = np.where(steps.next_op[self.steps] == MISSING, own_end, at(starts, self.steps + 1))
        return Intervals(starts[self.steps], np.maximum(end, starts[self.steps]))

    @cached_property
    def _awaiting(self) -> Ints:
        return self.timeline.steps.awaiting(self.timeline.ops).astype(np.intp)

    def stretches(self, begin: Ints, finish: Ints) -> Intervals:
        if self.whole:
            return Intervals(begin.min(keepdims=True), finish.max(keepdims=True))
        steps = self.step_times(begin, finish)
        return Intervals.union(steps.start, steps.end)

    @cached_property
    def calls(self) -> Mask:
        """The calls that launch the window's ops, and those between them."""
        ops, calls = self.timeline.ops, self.timeline.calls
        launches = calls.first_op != MISSING
        last = np.maximum.accumulate(np.where(launches, np.arange(len(calls)), MISSING))
        mask: Mask = at(marked(ops.launch[self.ops], len(calls)), last, False) | self.whole
        return mask

    @cached_property
    def phases(self) -> dict[Phase, Ints]:
        """Positions in `steps` by phase, the phase with the most time first."""
        steps, phase = self.timeline.steps.take(self.steps), self.phase[self.steps]
        found = sorted(groups(phase), key=lambda rows: -(steps.end - steps.start)[rows].sum())
        return {PHASES[phase[rows[0]]]: rows for rows in found}

    @cached_property
    def representative(self) -> dict[Phase, Ints]:
        """Of `phases`, the steps that set a step time."""
        steps = self.timeline.steps.take(self.steps)
        return {phase: steps.representative(rows) for phase, rows in self.phases.items()}

    @property
    def step_ns(self) -> Ints:
        """The lead's steps, as recorded."""
        return (self.timeline.steps.end - self.timeline.steps.start)[self.steps]

    @property
    def idle(self) -> Idle | None:
        steps = self.timeline.steps.take(self.timeline.steps.rank == self.lead)
        if not len(steps):
            return None
        span = int(steps.end.max() - steps.start.min())
        return Idle(int(np.count_nonzero(steps.idle_ns)), int(steps.idle_ns.sum()), span)

    @cached_property
    def by_phase(self) -> dict[Phase, "Window"]:
        """The window that times each phase. One that only other workers run gets a lead among those."""
        found, steps = dict.fromkeys(self.phases, self), self.timeline.steps
        kept = np.flatnonzero(marked(self.period, len(steps)))
        for rows in groups(self.phase[kept]):
            if (phase := PHASES[self.phase[kept[rows[0]]]]) not in found:
                by_rank = _by_rank(steps, kept[rows])
                lead = _slowest(steps, by_rank)
                found[phase] = replace(self, lead=lead, steps=by_rank[lead])
        return found

    def in_phase(self, phase: Phase) -> Mask:
        """The ops, on any rank, that start during its steps."""
        mask: Mask = at(self.phase, self.period) == PHASES.index(phase)
        return mask

    def noise(self, phase: Phase) -> float | None:
        """How much steps that do the same work differ, as a share of their time."""
        return self._noises[phase]

    @cached_property
    def _noises(self) -> dict[Phase, float | None]:
        return {phase: self._noise(rows) for phase, rows in self.phases.items()}

    def _noise(self, positions: Ints) -> float | None:
        steps = self.timeline.steps.take(self.steps[positions])
        times = np.maximum(steps.end - steps.start, 1)
        shares = [times[rows] / np.median(times[rows]) for rows in groups(steps.tokens) if len(rows) > 2]
        return spread(np.concatenate(shares)) if shares else None


def choose_window(timeline: Timeline, matching: Matching, whole: bool) -> Window:
    ops, steps, phase = timeline.ops, timeline.steps, job_phases(timeline, matching.collective)
    wanted = np.flatnonzero(whole | (steps.warm_up == 0))
    shared = wanted if whole else _shared_steps(timeline, wanted, matching)
    by_rank = _by_rank(steps, shared)
    period, in_window = np.full(len(ops), MISSING), np.ones(len(ops), bool)
    for rows in groups(ops.rank):
        if (own := by_rank.get(int(ops.rank[rows[0]]))) is not None:
            own = own[np.argsort(steps.start[own], kind="stable")]
            # The extra nanosecond keeps a zero-length op at the very end.
            period[rows] = at(own, Intervals(steps.start[own], steps.end[own] + 1).holding(ops.begin[rows]))
            in_window[rows] = whole | (period[rows] != MISSING)
    if not by_rank:
        return Window(timeline, True, int(ops.rank[np.argmax(ops.finish)]), wanted, period, in_window, phase)

    # Of ranks that no collective links, the slowest matters. Of linked ones, the last to begin
    # recording has its peers in view from its first step on.
    cluster = matching.clusters[_slowest(steps, by_rank)]
    linked = [rank for rank in by_rank if matching.clusters[rank] == cluster]
    most = max(len(by_rank[rank]) for rank in linked)
    dummies = steps.of_phase(Phase.IDLE)  # which have no tokens to tell
    lead = max(
        (rank for rank in linked if 2 * len(by_rank[rank]) > most),
        key=lambda rank: (-dummies[by_rank[rank]].sum(), steps.start[by_rank[rank][0]]),
    )
    return Window(timeline, whole, lead, by_rank[lead], period, in_window, phase, len(wanted) - len(shared))


def _by_rank(steps: Steps, rows: Ints) -> dict[int, Ints]:
    return {int(steps.rank[rows[own[0]]]): rows[own] for own in groups(steps.rank[rows])}


def _slowest(steps: Steps, by_rank: dict[int, Ints]) -> int:
    return max(by_rank, key=lambda rank: np.median((steps.end - steps.start)[by_rank[rank]]))


def _shared_steps(timeline: Timeline, wanted: Ints, matching: Matching) -> Ints:
    """Those that all peers recorded. In the others, waiting for a peer would pass for transfer."""
    steps, met = timeline.steps, meeting_times(timeline, matching.collective)[wanted]
    mine = steps.take(wanted)
    recorded, keep = _by_rank(steps, np.arange(len(steps))), np.ones(len(wanted), bool)
    for peers in {matching.lockstep[rank] for rank in recorded}:
        ranks = [rank for rank in recorded if matching.lockstep[rank] == peers]
        first = max(steps.start[recorded[rank]].min() for rank in ranks)
        last = min(steps.end[recorded[rank]].max() for rank in ranks)
        # Peers start and end a step at different times, so a tenth in common makes it the same one.
        margin = (mine.end - mine.start) // 10
        inside = (mine.end - margin >= first) & (mine.start + margin <= last)
        inside |= (met >= first) & (met <= last)
        own = np.isin(mine.rank, ranks)
        if set(mine.rank[own & inside]) == set(ranks):
            keep[own] = inside[own]
    return wanted[keep]
