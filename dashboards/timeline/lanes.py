"""A recording laid out as the rows of a timeline."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Self

import numpy as np

from gpuscope.analysis.arrays import NEVER, at, codes, groups, max_by, min_by, next_where
from gpuscope.analysis.timeline import PHASES, ROLES, CallKind, Lane, Timeline
from gpuscope.replay.edges import CAUSES, Cause
from gpuscope.replay.path import Path
from gpuscope.rules import Role
from gpuscope.trace import MISSING, Int8, Int32, Int64, Ints, Table
from gpuscope.units import duration, step_name

# What a slice can be coloured by. A role and a cause of one name are one thing.
SHADES = list(
    dict.fromkeys(map(str, (*ROLES, *CAUSES, "layer", "annotation", "operator", "python", "blocking_call")))
) + [f"{phase}_step" for phase in PHASES]
_OF_CAUSE = np.array([SHADES.index(cause) for cause in CAUSES])
# A replayed graph can show a hundred stream ids for what were two streams.
_MOST_STREAMS = 8
_MOST_DEPTH = 4


@dataclass(frozen=True, eq=False)
class Slices(Table):
    start: Int64
    end: Int64
    shade: Int8  # index into SHADES
    label: Int32
    op: Int64  # the op that a click selects


@dataclass(frozen=True, eq=False)
class Track:
    """Slices in order of time, none overlapping. `calls` are those whose time shows on this track."""

    kind: str  # path, mark, host or device
    title: str
    slices: Slices
    labels: Sequence[str]
    rank: int | None = None
    calls: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    thread: int | None = None
    minor: bool = False  # of a thread that makes no calls, which gets little room

    def excerpt(self, title: str, start: int, end: int) -> Self:
        """That stretch, moved to begin at zero."""
        part = self.slices.take((self.slices.end > start) & (self.slices.start < end))
        moved = replace(part, start=part.start.clip(start) - start, end=part.end.clip(max=end) - start)
        return replace(self, title=title, slices=moved, rank=None)


class Lanes:
    """Builds a rank's tracks when they are first asked for."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self._built: dict[tuple[int, bool], list[Track]] = {}
        self.layers, self.step_titles = cache(self._layers), cache(self._step_titles)

    @cached_property
    def origin(self) -> int:
        """Time zero: the first op or call."""
        return min(int(t.start.min()) for t in (self.timeline.ops, self.timeline.calls) if len(t))

    @cached_property
    def end(self) -> int:
        return max(int(t.end.max()) for t in (self.timeline.ops, self.timeline.calls) if len(t))

    def of_rank(self, rank: int, unfolded: bool) -> list[Track]:
        if (rank, unfolded) not in self._built:
            tracks = self._unfolded(rank) if unfolded else self._folded(rank)
            self._built[rank, unfolded] = [replace(t, rank=rank) for t in tracks if len(t.slices)]
        return self._built[rank, unfolded]

    def causes(self, path: Path) -> Track:
        names = at(self.timeline.ops.name, path.running)
        own = (names != MISSING) & (path.cause != Cause.SM_WAIT.code)
        op = np.where(path.op != MISSING, path.op, at(self.timeline.calls.first_op, path.call))
        # The host's time around a call that launches nothing leads up to the path's next op.
        op = np.where((op == MISSING) & (path.call != MISSING), at(op, next_where(op != MISSING)), op)
        slices = Slices.of(
            len(path),
            start=path.start,
            end=path.end,
            shade=_OF_CAUSE[path.cause],
            label=np.where(own, names, len(self._names) + path.cause.astype(np.int32)),
            op=op,
        )
        return Track("path", "Critical path", slices, [*self._names, *map(str, CAUSES)])

    def excerpts(self, title: str, path: Path, start: int, end: int) -> list[Track]:
        """A stretch of the path by cause, and the ops that run on it by role."""
        path = path.take((path.end > start) & (path.start < end))
        running = path.take((path.running != MISSING) & (path.cause != Cause.SM_WAIT.code))
        ops = Track(
            "device", "", replace(self._ops(running.op), start=running.start, end=running.end), self._names
        )
        return [self.causes(path).excerpt(title, start, end), ops.excerpt("its ops", start, end)]

    @cached_property
    def _names(self) -> list[str]:
        return [name or "" for name in self.timeline.short_names]

    def _folded(self, rank: int) -> Iterator[Track]:
        calls, rows = _of(self.timeline.calls.rank, rank), _of(self.timeline.ops.rank, rank)
        moves = self.timeline.ops.role[rows] == ROLES.index(Role.COMMUNICATION)
        yield Track("host", "host", _trimmed(self._calls(calls)), self.timeline.strings, calls=calls)
        yield Track("device", "compute", _trimmed(self._ops(rows[~moves])), self._names)
        yield Track("device", "communication", _trimmed(self._ops(rows[moves])), self._names)

    def _unfolded(self, rank: int) -> Iterator[Track]:
        rows = _of(self.timeline.ops.rank, rank)
        yield self._steps(rank)
        yield self.layers(rank)
        yield from self._threads(rank)
        ops, on_cpu = self.timeline.ops, self.timeline.on_cpu
        devices = list(groups(ops.device[rows]))
        for group in devices:
            mine = rows[group]
            prefix = f"GPU {ops.device[mine[0]]} " * (len(devices) > 1)
            streams = sorted((mine[each] for each in groups(ops.stream[mine])), key=lambda r: -len(r))
            if len(streams) <= _MOST_STREAMS:
                for each in streams:
                    title = f"{prefix}{'CPU lane' if on_cpu else 'stream'} {ops.stream[each[0]]}"
                    yield Track("device", title, _trimmed(self._ops(each)), self._names)
                continue
            for level, slices in enumerate(_stacked(self._ops(mine), _MOST_STREAMS)):
                title = f"{prefix}{len(streams)} streams, row {level + 1}"
                yield Track("device", title, _trimmed(slices), self._names)

    def _steps(self, rank: int) -> Track:
        steps = self.timeline.steps.take(self.timeline.steps.rank == rank)
        shade = steps.phase + SHADES.index(f"{PHASES[0]}_step")
        slices = Slices.of(len(steps), start=steps.start, end=steps.end, shade=shade, label=range(len(steps)))
        labels = [f"{step_name(PHASES[phase])} {number}" for number, phase in enumerate(steps.phase)]
        return Track("mark", "steps", _trimmed(slices), labels)

    def _step_titles(self, rank: int) -> list[tuple[str, str]]:
        """Each row of `steps`, with its words."""
        steps = self.timeline.steps
        ns = steps.end - steps.start
        return [
            (str(row), f"{step_name(PHASES[steps.phase[row]])} {number}: {duration(ns[row])}")
            for number, row in enumerate(_of(steps.rank, rank))
        ]

    def _layers(self, rank: int) -> Track:
        ops, rows = self.timeline.ops, _of(self.timeline.ops.rank, rank)
        rows = rows[ops.layer[rows] != MISSING]
        code = codes(ops.step[rows], ops.layer[rows])
        size = int(code.max(initial=MISSING)) + 1
        slices = Slices.of(
            size,
            start=min_by(code, ops.begin[rows], size),
            end=max_by(code, ops.finish[rows], size),
            shade=SHADES.index("layer"),
            label=max_by(code, ops.layer[rows], size),
        )
        labels = [f"layer {layer}" for layer in range(ops.layer[rows].max(initial=0) + 1)]
        return Track("mark", "layers", _trimmed(slices), labels)

    def _threads(self, rank: int) -> Iterator[Track]:
        timeline, strings = self.timeline, self.timeline.strings
        calls = _of(timeline.calls.rank, rank)
        ranges, frames, operators = (
            lane.take(_of(lane.rank, rank)) for lane in (timeline.ranges, timeline.frames, timeline.operators)
        )
        by_thread = {
            int(timeline.calls.thread[calls[g[0]]]): calls[g] for g in groups(timeline.calls.thread[calls])
        }
        threads = sorted(by_thread, key=lambda thread: -len(by_thread[thread]))
        working = operators.thread[(operators.end > self.origin) & (operators.start < self.end)]
        for thread in dict.fromkeys([*threads, *np.unique(working).tolist()]):
            mine = by_thread.get(thread, calls[:0])
            parts = [("ranges", each) for each in _stacked(_spans(ranges, thread, "annotation"), _MOST_DEPTH)]
            parts += [
                ("Python", _spans(frames, thread, "python")),
                ("ops", _spans(operators, thread, "operator")),
            ]
            if not timeline.on_cpu:  # there, each call is the op itself
                parts.append(("API calls", self._calls(mine)))
            parts = [(title, slices) for title, slices in parts if len(slices)]
            for place, (title, slices) in enumerate(parts):
                named = f"thread {thread} {title}" if place == 0 else title
                shown = mine if place == len(parts) - 1 else calls[:0]
                yield Track(
                    "host",
                    named,
                    _trimmed(slices),
                    strings,
                    rank,
                    shown,
                    thread,
                    minor=bool(threads) and not len(mine),
                )

    def _ops(self, rows: Ints) -> Slices:
        ops = self.timeline.ops
        return Slices(ops.begin[rows], ops.finish[rows], ops.role[rows], ops.name[rows], rows)

    def _calls(self, rows: Ints) -> Slices:
        calls = self.timeline.calls.take(rows)
        shade = np.select(
            [calls.of_kind(CallKind.LAUNCH, CallKind.GRAPH_LAUNCH), calls.of_kind(CallKind.INLINE)],
            [SHADES.index(Cause.LAUNCH), SHADES.index("operator")],
            SHADES.index("blocking_call"),
        )
        return Slices(calls.start, calls.end, shade.astype(np.int8), calls.name, calls.first_op)


def _of(ranks: Ints, rank: int) -> Ints:
    return np.flatnonzero(ranks == rank)


def _spans(lane: Lane, thread: int, shade: str) -> Slices:
    mine = lane.take(lane.thread == thread)
    return Slices.of(len(mine), start=mine.start, end=mine.end, shade=SHADES.index(shade), label=mine.name)


def _reach(slices: Slices) -> Ints:
    """For each slice, the latest end of those before it."""
    return np.append(NEVER, np.maximum.accumulate(slices.end))[:-1]


def _trimmed(slices: Slices) -> Slices:
    """Where slices overlap, the earlier one keeps the time."""
    slices = slices.take(np.argsort(slices.start, kind="stable"))
    reach = _reach(slices)
    return replace(slices, start=np.maximum(slices.start, reach)).take(slices.end >= reach)


def _stacked(slices: Slices, most: int) -> Iterator[Slices]:
    """Rows that do not overlap within themselves, the outermost first. The last takes what is left."""
    slices = slices.take(np.argsort(slices.start, kind="stable"))
    for level in range(most):
        if len(slices):
            free = (slices.start >= _reach(slices)) | (level == most - 1)
            yield slices.take(free)
            slices = slices.take(~free)
