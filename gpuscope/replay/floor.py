"""The least time that steps can take: their device work that must run in order. It uses no edge."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gpuscope.analysis.arrays import NEVER, at, codes, sum_by
from gpuscope.analysis.timeline import CallKind
from gpuscope.analysis.window import Window
from gpuscope.rules import Role
from gpuscope.trace import Floats, Ints


@dataclass(frozen=True, eq=False)
class Floor:
    window: Window
    ops: Ints  # the lead's kernels on its main stream or in graphs, which may hop streams
    step: Ints  # of each
    alone: Floats  # the share of each that no earlier one ran beside

    @classmethod
    def of(cls, window: Window) -> Self:
        timeline, ops = window.timeline, window.timeline.ops
        rows = np.flatnonzero((ops.rank == window.lead) & ~ops.plays(Role.COPY, Role.COMMUNICATION))
        own, stream = (ops.finish - ops.begin)[rows], codes(ops.device[rows], ops.stream[rows])
        main = stream == np.argmax(np.bincount(stream, own, 1))
        device = np.isin(ops.device[rows], ops.device[rows[main]][:1])
        rows = rows[main | (device & timeline.launched_by(CallKind.GRAPH_LAUNCH)[rows])]
        rows = rows[np.argsort(ops.begin[rows], kind="stable")]
        begin, finish = ops.begin[rows], ops.finish[rows]
        reached = at(np.maximum.accumulate(finish), np.arange(len(rows)) - 1, NEVER)
        alone = (finish - np.maximum(begin, reached)).clip(0) / np.maximum(finish - begin, 1)
        return cls(window, rows, ops.step[rows].astype(np.intp), alone)

    def step_ns(self, run: Ints) -> Ints:
        """For each of the lead's steps, given each op's running time."""
        window = self.window
        return sum_by(self.step, run.take(self.ops) * self.alone, len(window.timeline.steps))[window.steps]
