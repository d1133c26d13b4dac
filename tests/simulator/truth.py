"""What a serving loop did, from its events alone. Times are nanoseconds."""

import statistics
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

from .loop import Loop
from .program import MAIN
from .recording import Run


@dataclass(frozen=True)
class Step:
    rank: int
    batch: int  # drafts share their verify's
    phase: str  # prefill, decode, draft, verify, or idle for a dummy batch
    requests: int
    tokens: int
    start: int
    ns: int  # until the next step's first op; to its own last op's end if no request is left
    closed: bool  # whether a next step ended it
    idle_ns: int  # the pause after it
    ops: tuple = field(repr=False)  # on the main stream, so each needs the one before

    @property
    def busy_ns(self):
        return sum(op.end - op.start for op in self.ops)


@dataclass(frozen=True)
class Served(Run):
    loop: Loop
    begun: list = field(repr=False)

    @cached_property
    def truth(self):
        """Every step of every rank."""
        return [step for rank in range(len(self.spans)) for step in self._steps_of(rank)]

    def of_phase(self, phase, rank=None):
        return [step for step in self.truth if step.phase == phase and rank in (None, step.rank)]

    def phase_ns(self, phase="decode", rank=None):
        """The phase's median step."""
        steps = self.of_phase(phase, rank)
        return round(statistics.median([step.ns for step in steps if step.closed] or [steps[0].ns]))

    def idle_ns(self, rank=0):
        return sum(step.idle_ns for step in self.truth if step.rank == rank)

    def busy_ns(self, rank=0):
        """While any op ran, on any stream."""
        busy = reached = 0
        for op in sorted(self.ops(rank), key=lambda op: op.start):
            busy += max(0, op.end - max(op.start, reached))
            reached = max(reached, op.end)
        return busy

    def write(self, folder, **options):
        ranks = range(len(self.spans))
        defaults = {
            "writer": self.loop.machine.writer,
            "clock_offsets": [rank * self.loop.clock_skew_ns for rank in ranks],
            "names": [self._file_name(rank) for rank in ranks],
        }
        return super().write(folder, **defaults | options)

    def _file_name(self, rank):
        loop, (stage, index) = self.loop, divmod(rank, self.loop.ranks)
        dp, tp = (index, 0) if loop.parallel == "dp" else (0, index)
        if len(self.spans) == 1 or loop.marks is None:
            return f"rank{rank}"
        if loop.marks == "vllm":
            return f"dp{dp}_pp{stage}_tp{tp}_dcp0_ep{index}_rank{rank}.1.pt.trace"
        parts = f"-DP-{dp}" * (loop.parallel == "dp") + f"-PP-{stage}" * (loop.stages > 1)
        return f"1-TP-{index}{parts}.trace"

    def _steps_of(self, rank):
        main = (op for op in self.ops(rank) if op.row == MAIN)
        groups = [tuple(ops) for _, ops in groupby(main, lambda op: op.step)]
        for (index, batch), ops, after in zip(self.begun[rank], groups, [*groups[1:], None], strict=True):
            closed = after is not None and not batch.last
            end = after[0].start if closed else ops[-1].end
            idle = after[0].start - end if after else 0
            start = ops[0].start
            yield Step(rank, index, *batch[:3], start, end - start, closed, idle, ops)
