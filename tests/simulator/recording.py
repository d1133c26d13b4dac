"""What happened in a run, on one true clock, in nanoseconds."""

import itertools
import statistics
from dataclasses import dataclass, field

from . import kineto
from .program import Collective, Copy, Kernel


@dataclass(eq=False)
class Span:
    category: str
    name: str
    row: int  # a thread's index, or a stream
    id: int  # a device op has its launch call's
    within: tuple = field(repr=False)  # the host spans around it or its launch, outermost first
    start: int = 0
    end: int = 0
    args: dict = field(default_factory=dict)
    op: Kernel | Copy | Collective | None = None
    step: int = -1
    sequence: int = 0
    in_graph: bool = False
    reported_stream: int | None = None  # where the trace shows it, if not where it ran


@dataclass(frozen=True)
class Run:
    spans: list[list[Span]] = field(repr=False)  # by rank, in the order of the calls

    def ops(self, rank=0):
        return [span for span in self.spans[rank] if span.op]

    def steps(self, rank=0):
        """Each step's first op to the next step's first op. The last step has no successor, so no time."""
        starts = {}
        for op in self.ops(rank):
            if op.step >= 0:
                starts[op.step] = min(op.start, starts.get(op.step, op.start))
        return [starts[b] - starts[a] for a, b in itertools.pairwise(sorted(starts))]

    @property
    def step_ns(self):
        return round(statistics.median(ns for rank in range(len(self.spans)) for ns in self.steps(rank)))

    @property
    def span_ns(self):
        """First op's start to last op's end, over all ranks."""
        ops = [op for rank in range(len(self.spans)) for op in self.ops(rank)]
        return max(op.end for op in ops) - min(op.start for op in ops)

    def write(self, folder, **options):
        """Write one trace a rank and return their paths; `kineto.write` has the options."""
        return kineto.write(self.spans, folder, **options)
