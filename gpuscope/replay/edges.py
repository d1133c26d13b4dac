"""The dependency graph's edges.

Every op has two nodes, where it begins and where it finishes, and so has every call. An edge
says that its target comes at least `lag` after its source. In a recording each node has one
edge that it was really waiting for, with the recorded lag. Its other edges get a typical lag,
and come into play only when a change moves things.
"""

from dataclasses import dataclass
from enum import IntEnum, StrEnum

import numpy as np

from gpuscope.analysis.timeline import DeviceOps
from gpuscope.rules import Role, Trait
from gpuscope.trace import Int8, Int32, Int64, Ints, Table


class Cause(StrEnum):
    COMPUTE = "compute"
    COMMUNICATION = "communication"
    PEER_WAIT = "peer_wait"
    MEMORY = "memory"
    LAUNCH = "launch"
    HOST = "host"
    SM_WAIT = "sm_wait"
    UNEXPLAINED = "unexplained"

    @property
    def code(self) -> int:
        return CAUSES.index(self)


CAUSES = list(Cause)


class Link(IntEnum):
    RUN = 0  # an op's own duration
    STREAM = 1  # the op before it on its stream
    EVENT = 2  # an op on another stream, from a sync record
    INFERRED = 3  # the same, inferred
    ROOM = 4  # the end of another stream's kernel, for its SMs
    DRAIN = 5  # a point in another stream's kernel at which SMs came free
    LAUNCH = 6  # its launch call
    WAKE = 7  # a call returns because an op finished
    QUEUE = 8  # a launch returns because the queue has room again
    SPIN = 9  # the host polls for an op with no call
    CALL = 10  # a call's own duration
    HOST = 11  # the host's work between two calls
    PROGRAM = 12  # a thread's own order, where another thread's work lies between
    JOIN = 13  # a member has reached a collective
    TRANSFER = 14  # from the last member's arrival to a member's end
    BEFORE_WAIT = 15  # the host's work from a call until a wait that has no call
    RELEASE = 16  # that wait ends: a result has reached another thread, or a peer's host has arrived
    TOKENS = 17  # the same from another pipeline stage, which no change to the host can remove
    SILENCE = 18  # the wait itself, where nothing shows that the thread did no work in it
    LIKELY_WAIT = 19  # the same, where it may even have been work throughout


@dataclass(frozen=True, eq=False)
class Edges(Table):
    source: Int32  # MISSING where an op or call has no edge of this kind
    target: Int32
    lag: Int64
    link: Int8
    cause: Int8  # index into CAUSES
    op: Int32  # whose time this is: the op that runs, or the one being launched
    call: Int32
    profiler: Int64  # the part of the lag that is the profiler's; MISSING if none


@dataclass(frozen=True)
class Nodes:
    """Node numbers: op begins, op finishes, call starts, call ends, then any extra ones."""

    ops: int
    calls: int

    def finish(self, op: Ints) -> Ints:
        return np.where(op < 0, op, op + self.ops)

    def call_start(self, call: Ints) -> Ints:
        return np.where(call < 0, call, call + 2 * self.ops)

    def call_end(self, call: Ints) -> Ints:
        return np.where(call < 0, call, call + 2 * self.ops + self.calls)

    @property
    def regular_edges(self) -> int:
        return 3 * self.ops + 2 * self.calls

    @property
    def extra(self) -> int:
        return 2 * (self.ops + self.calls)


def running_causes(ops: DeviceOps) -> Ints:
    """The cause that each op's own time counts under."""
    return np.select(
        [ops.has(Trait.PEER_WAIT), ops.plays(Role.COMMUNICATION), ops.plays(Role.COPY)],
        [Cause.PEER_WAIT.code, Cause.COMMUNICATION.code, Cause.MEMORY.code],
        Cause.COMPUTE.code,
    )
