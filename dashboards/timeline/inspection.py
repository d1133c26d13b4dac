"""Finds places in an analysed recording, and says why an op started when it did."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from gpuscope.analysis.arrays import at, marked, sum_by
from gpuscope.analysis.collectives import peer_waits
from gpuscope.analysis.host import launched_under
from gpuscope.analysis.intervals import Intervals
from gpuscope.analysis.timeline import Lane, Phase
from gpuscope.analysis.window import Window
from gpuscope.dashboards.timeline.lanes import Lanes
from gpuscope.dashboards.timeline.occurrences import Occurrences
from gpuscope.dashboards.timeline.visible import Highlight
from gpuscope.replay.blame import host_pieces
from gpuscope.replay.edges import CAUSES, Cause, Link
from gpuscope.replay.path import Path, critical_path
from gpuscope.results.analysis import Analysis, workings_of
from gpuscope.rules import Role
from gpuscope.trace import MISSING, Ints, Mask


@dataclass(frozen=True)
class Reason:
    """The last thing that an op waited for. With no `link`, the trace shows none."""

    link: Link | None
    cause: str
    delay_ns: int | None = None
    op: int | None = None  # the op that it waited for, if it was one


class Inspector:
    """An analysis that found device work, with the indexes that browsing it needs."""

    def __init__(self, analysis: Analysis) -> None:
        if (workings := workings_of(analysis)) is None:
            raise ValueError("the recording holds no device work")
        self.analysis, self.predictor = analysis, workings.predictor
        self.job, self.path = self.predictor.job, workings.path
        self.timeline = self.job.timeline
        self.lanes = Lanes(self.timeline)
        self.path_track = self.lanes.causes(self.path)
        # Each zoom asks for these again.
        self.search, self.host_pieces = lru_cache(8)(self._search), lru_cache(8)(self._host_pieces)
        self.occurrences = lru_cache(8)(lambda name: Occurrences(self.timeline, name))

    @property
    def window(self) -> Window:
        return self.predictor.window

    @cached_property
    def slack_ns(self) -> Ints:
        return self.job.graph.slack(self.job.graph.recorded)

    @cached_property
    def critical_ns(self) -> Ints:
        """For each op, its own time on the critical path."""
        ns = (self.path.end - self.path.start) * (self.path.cause != Cause.SM_WAIT.code)
        return sum_by(self.path.running, ns, len(self.timeline.ops))

    @cached_property
    def _blamed_ns(self) -> Ints:
        """For each op, the critical path's time in running it, launching it and getting to its launch."""
        pieces = self.path_track.slices
        return sum_by(pieces.op, pieces.end - pieces.start, len(self.timeline.ops))

    def lead_up(self, op: int) -> Path:
        """The critical path's time on the host, in getting to the op's launch and in launching it."""
        on_host = np.isin(self.path.cause, (Cause.HOST.code, Cause.LAUNCH.code))
        return self.path.take(on_host & (self.path_track.slices.op == op))

    def _host_pieces(self, phase: str | None) -> Lane:
        """The recorded path's time on host threads, in the steps of a phase or in the whole window."""
        if phase is None:
            return host_pieces(self.timeline, self.path)
        window, graph = self.window.by_phase[Phase(phase)], self.job.graph
        path = self.path if window is self.window else critical_path(graph, graph.recorded, window)
        steps = self.timeline.steps.take(window.steps[window.phases[Phase(phase)]])
        return host_pieces(self.timeline, path.clipped(Intervals.union(steps.start, steps.end)))

    @cached_property
    def on_host(self) -> Mask:
        """The strings that name a frame, an op of the framework, an annotation or an API call."""
        size = len(self.timeline.strings)
        return marked(self.timeline.spans.name, size) | marked(self.timeline.calls.name, size)

    @cached_property
    def peer_wait_ns(self) -> Ints:
        return peer_waits(self.timeline, self.job.matching)

    @cached_property
    def main_rank(self) -> int:
        """The rank that holds most of the critical path."""
        on_path = self.analysis.critical_path.rank_ns if self.analysis.critical_path else {}
        return max(on_path, key=on_path.__getitem__, default=self.window.lead)

    def step_number(self, step: int) -> int:
        """A row of `steps`, counted within its rank."""
        ranks = self.timeline.steps.rank
        return int(np.count_nonzero(ranks[:step] == ranks[step]))

    def typical_step(self, phase: str | None = None) -> int | None:
        """The row of the step with the median time, by default in the phase with the most time."""
        windows, steps = self.window.by_phase, self.timeline.steps
        if not windows:
            return None
        chosen = Phase(phase) if phase else next(iter(windows))
        rows = windows[chosen].steps[windows[chosen].representative[chosen]]
        return int(rows[np.argsort((steps.end - steps.start)[rows], kind="stable")[len(rows) // 2]])

    def extent(self, step: int | None, layer: int | None = None) -> tuple[int, int]:
        """Of a layer, of its step if there is no such layer, or else of all ops."""
        ops, steps = self.timeline.ops, self.timeline.steps
        if step is None:
            return int(ops.begin.min()), int(ops.finish.max())
        if layer is not None and (rows := (ops.step == step) & (ops.layer == layer)).any():
            return int(ops.begin[rows].min()), int(ops.finish[rows].max())
        return int(steps.start[step]), int(steps.end[step])

    def reason(self, op: int) -> Reason:
        graph = self.job.graph
        edge = int(graph.recorded.decided_by[op])
        if edge == MISSING:
            return Reason(None, "unexplained")
        link, source = Link(graph.edges.link[edge]), int(graph.edges.source[edge])
        other = source % graph.nodes.ops if 0 <= source < 2 * graph.nodes.ops else None
        if link == Link.DRAIN:  # its source is a point inside the kernel that held the SMs
            other = int(graph.edges.op[edge])
        return Reason(link, str(CAUSES[graph.edges.cause[edge]]), int(graph.edges.lag[edge]), other)

    def last_peer(self, op: int) -> int | None:
        """The member of this op's collective that started last."""
        collective = self.job.matching.collective
        members = np.flatnonzero(collective == collective[op])
        return (
            None if collective[op] == MISSING else int(members[np.argmax(self.timeline.ops.begin[members])])
        )

    def _search(self, text: str) -> Highlight:
        """The ops of a role, or whatever has the text in its name, in any case, and what it launches.

        The whole name of something on the host finds that alone: aten::add is not aten::addmm.
        """
        timeline, wanted = self.timeline, text.casefold()
        names = [row for row, name in enumerate(timeline.strings) if wanted in name.casefold()]
        names += [name for name in timeline.kernels if wanted in timeline.short_names[name].casefold()]
        exact = [name for name in names if self.on_host[name] and timeline.strings[name].strip() == text]
        strings = marked(np.array(exact or names, np.int64), len(timeline.strings))
        if wanted in list(Role):
            return Highlight(timeline.ops.plays(Role(wanted)), strings & False)
        launched = at(strings, timeline.origins.operator, False)
        launched |= launched_under(timeline, strings[timeline.spans.name]) != MISSING
        launched |= at(strings[timeline.calls.name], timeline.ops.launch, False)
        return Highlight(strings[timeline.ops.name] | launched, strings)

    def picked(self, rows: Ints) -> Highlight:
        return Highlight(marked(rows, len(self.timeline.ops)), np.zeros(0, bool))

    def around(self, op: int, places: list[Ints]) -> Ints:
        """The op, and of each place the one nearest to it, if its rank and step have one."""
        ops, found = self.timeline.ops, [op]
        for rows in places:
            if len(rows := rows[(ops.step[rows] == ops.step[op]) & (ops.rank[rows] == ops.rank[op])]):
                found.append(rows[np.argmin(np.abs(ops.begin[rows] - ops.begin[op]))])
        return np.array(found)

    def in_time_order(self, rows: Ints) -> Ints:
        return rows[np.argsort(self.timeline.ops.begin[rows], kind="stable")]

    def worst(self, rows: Ints) -> int | None:
        """Of these ops, the one that costs the critical path most."""
        rows = rows[self.window.ops[rows]] if self.window.ops[rows].any() else rows
        costs = self.timeline.ops.starved_ns[rows], self._blamed_ns[rows]
        return int(rows[np.lexsort(costs)[-1]]) if len(rows) else None
