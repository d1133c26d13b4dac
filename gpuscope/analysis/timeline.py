"""A trace with what analysis has worked out about it: links, roles, steps and layers.

A timeline holds one rank or, once joined, all ranks on one clock, each rank's rows together.
"""

from dataclasses import dataclass, replace
from enum import IntEnum, StrEnum
from functools import cached_property

import numpy as np

from gpuscope.analysis.arrays import at, compacted, groups, marked, max_by, min_by
from gpuscope.rules import Kernel, Role, Trait
from gpuscope.rules.variants import distinct_names
from gpuscope.trace import (
    MISSING,
    Calls,
    Device,
    Finding,
    Int8,
    Int32,
    Int64,
    Ints,
    Mask,
    Messages,
    OpKind,
    Ops,
    Table,
)

Texts = np.typing.NDArray[np.object_]
ROLES = list(Role)


class Phase(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    MIXED = "mixed"
    DRAFT = "draft"
    VERIFY = "verify"
    IDLE = "idle"
    UNKNOWN = "unknown"


PHASES = list(Phase)


class CallKind(IntEnum):
    LAUNCH = 0
    GRAPH_LAUNCH = 1
    BLOCKING_COPY = 2
    STREAM_SYNC = 3
    EVENT_SYNC = 4
    DEVICE_SYNC = 5
    ALLOCATE = 6
    FREE = 7
    INLINE = 8  # a CPU op, which the calling thread runs itself


SYNCS = (CallKind.STREAM_SYNC, CallKind.EVENT_SYNC, CallKind.DEVICE_SYNC)


@dataclass(frozen=True, eq=False)
class DeviceOps(Ops):
    rank: Int32
    launch: Int64  # row of `Timeline.calls`
    previous: Int64  # the op before it on its stream
    order: Int64  # its place in the order of launching
    # An op with dependent launch starts early and then waits for the one before it. From
    # `begin` to `finish` is the part that it has its stream to itself.
    begin: Int64
    finish: Int64
    role: Int8  # index into ROLES
    traits: Int32
    step: Int32  # row of `Timeline.steps`
    layer: Int32
    # The device's idle time that ends as this op starts, in the order in which it passed.
    starved_ns: Int64
    in_call_ns: Int64
    latency_ns: Int64
    gap_ns: Int64
    unexplained_ns: Int64
    depth: Int32  # ops launched and not yet ended, at its launch

    @cached_property
    def duration(self) -> Ints:
        return self.end - self.start

    @cached_property
    def in_order(self) -> Ints:
        """Rows in the order of launching."""
        rows = np.empty(len(self), np.int64)
        rows[self.order] = np.arange(len(self))
        return rows

    def plays(self, *roles: Role) -> Mask:
        return marked(np.array([ROLES.index(role) for role in roles]), len(ROLES)).take(self.role)

    def has(self, trait: Trait) -> Mask:
        mask: Mask = self.traits & int(trait) != 0
        return mask

    @property
    def communicates(self) -> Mask:
        """By itself, or inside a kernel that also computes."""
        return self.plays(Role.COMMUNICATION) | self.has(Trait.EXCHANGES)


@dataclass(frozen=True, eq=False)
class HostCalls(Calls):
    """The API calls that launch work or may wait for it."""

    rank: Int32
    kind: Int8
    first_op: Int64
    step: Int32
    # The innermost framework op and Python frame around the call.
    operator: Int32
    shapes: Int32
    types: Int32
    frame: Int32
    sole: Int8  # the operator launched nothing else, so its inputs are this call's
    after_slice: Int8  # some tensor was sliced or expanded since the launch before

    @cached_property
    def duration(self) -> Ints:
        return self.end - self.start

    def of_kind(self, *kinds: CallKind) -> Mask:
        return marked(np.array(kinds), len(CallKind)).take(self.kind)


@dataclass(frozen=True, eq=False)
class Origins(Table):
    """Where in the program each op comes from. Text columns are as in `HostCalls`."""

    operator: Int32
    shapes: Int32
    types: Int32
    frame: Int32
    # The shapes at whatever batch they were recorded: good for comparing neighbours, and never shown.
    operands: Int32
    sole: Int8
    after_slice: Int8

    @classmethod
    def of_calls(cls, calls: HostCalls, rows: Ints) -> "Origins":
        # The operator around a graph's launch has the graph's inputs, and not those of an op in it.
        own = np.where(at(calls.of_kind(CallKind.GRAPH_LAUNCH), rows, False), MISSING, rows)
        shapes = at(calls.shapes, own)
        return cls(
            at(calls.operator, rows),
            shapes,
            at(calls.types, own),
            at(calls.frame, rows),
            shapes,
            at(calls.sole, own),
            at(calls.after_slice, own),
        )


@dataclass(frozen=True, eq=False)
class Steps(Table):
    start: Int64
    end: Int64
    rank: Int32
    phase: Int8  # index into PHASES
    tokens: Int64
    requests: Int64
    prefills: Int64  # of its requests, those still in their prompts
    prefill_tokens: Int64
    prefill_pairs: Int64  # their query-key pairs, under a causal mask
    decode_keys: Int64  # the lengths of its other requests, summed
    padded: Int64  # the requests that its graph was captured for
    layers: Int32
    mark: Int32  # the name of its mark; MISSING if it has none
    first_op: Int64
    last_op: Int64
    after_op: Int64  # the last op of the step before, on the main stream
    next_op: Int64  # the first op of the next step, unless a pause or nothing follows
    skipped_ns: Int64  # left out: a wait for device work that is not in the file
    idle_ns: Int64  # the pause that follows it, with no request in flight
    warm_up: Int8
    inferred: Int8  # no mark gives its phase

    def of_phase(self, *phases: Phase) -> Mask:
        return marked(np.array([PHASES.index(phase) for phase in phases]), len(PHASES))[self.phase]

    def awaiting(self, ops: DeviceOps) -> Ints:
        """For each op, the step that is not over before it is. Serving awaits no stream that only copies."""
        copies = ops.plays(Role.COPY)
        serves = ~self.of_phase(Phase.UNKNOWN) & marked(ops.step[~copies], len(self))
        behind = copies & at(serves, ops.step, False)
        behind[behind] = ~np.isin(ops.stream[behind], ops.stream[~copies])
        return np.where(behind, MISSING, ops.step)

    def representative(self, rows: Ints) -> Ints:
        """Of these steps, those that set a step time.

        One that no step follows lacks its gap, so it is left out where it would lower the median. Of
        three it is kept, or else a single outlier would set the median.
        """
        ns, followed = self.end[rows] - self.start[rows], self.next_op[rows] != MISSING
        if len(rows) == 3 or 2 * followed.sum() < len(rows):
            return rows
        kept: Mask = followed | (ns >= np.median(ns[followed]))
        return rows[kept]


@dataclass(frozen=True, eq=False)
class Lane(Table):
    """Named stretches of host time."""

    start: Int64
    end: Int64
    name: Int32
    thread: Int64
    rank: Int32


@dataclass(frozen=True)
class Process:
    """What is known of a rank besides its events."""

    rank: int
    source: str
    world_size: int | None
    devices: dict[int, Device]
    environment: dict[str, str]
    synthetic: bool
    findings: tuple[Finding, ...]
    engine: str = "pytorch"

    @property
    def on_cpu(self) -> bool:
        return self.environment.get("lanes") == "cpu"


@dataclass(frozen=True, eq=False)
class Timeline:
    processes: dict[int, Process]
    strings: list[str]
    kernels: dict[int, Kernel]  # by the index of an op's name
    ops: DeviceOps
    calls: HostCalls
    steps: Steps
    messages: Messages
    operators: Lane  # the innermost framework op or annotation at each moment
    frames: Lane  # the innermost Python frame outside torch itself
    ranges: Lane  # annotations, which may nest
    spans: Lane  # every framework op, annotation and Python frame, whole; a parent precedes its children
    paired: Origins | None = None  # `origins`, where an eager trace has told those inside graphs

    @cached_property
    def origins(self) -> Origins:
        """A row for each op."""
        return Origins.of_calls(self.calls, self.ops.launch) if self.paired is None else self.paired

    def text(self, index: int) -> str | None:
        return None if index == MISSING else self.strings[index]

    def kernel(self, op: int) -> Kernel:
        """With the short name that is its alone."""
        name = int(self.ops.name[op])
        return replace(self.kernels[name], short=self.short_names[name])

    def device(self, op: int) -> Device:
        return self.processes[int(self.ops.rank[op])].devices.get(int(self.ops.device[op]), Device())

    def moves(self, *collectives: str) -> Mask:
        """The communication kernels of the given kinds."""
        names = [name for name, kernel in self.kernels.items() if kernel.collective in collectives]
        return marked(np.array(names, np.int64), len(self.strings))[self.ops.name]

    def launched_by(self, *kinds: CallKind) -> Mask:
        return at(self.calls.of_kind(*kinds), self.ops.launch, False)

    @cached_property
    def named_roles(self) -> Ints:
        """For each op, the role that its name gives, whatever its place made of it."""
        roles = np.zeros(len(self.strings), np.int8)
        roles[list(self.kernels)] = [ROLES.index(kernel.role) for kernel in self.kernels.values()]
        return roles[self.ops.name]

    @cached_property
    def families(self) -> dict[str, str]:
        """For each kernel's full name, the short one that it shares with its variants."""
        return {self.strings[name]: kernel.short for name, kernel in self.kernels.items()}

    @cached_property
    def short_names(self) -> Texts:
        """Readable names, no two alike, to be indexed by `ops.name`."""
        names, distinct = np.empty(len(self.strings), object), distinct_names(self.families)
        for name in self.kernels:
            names[name] = distinct[self.strings[name]]
        return names

    @cached_property
    def _alphabetical(self) -> tuple[Ints, Ints]:
        """The kernels' names in the order of their short ones, and each string's place among those."""
        names = np.array(sorted(self.kernels, key=self.short_names.__getitem__), np.intp)
        place = np.full(len(self.strings), MISSING)
        place[names] = np.arange(len(names))
        return names, place

    def by_kernel(self, rows: Ints) -> tuple[Texts, Texts, Ints]:
        """The short name and role of each kind of op in `rows`, alphabetically, and each row's kind."""
        (names, place), roles = self._alphabetical, np.array(sorted(ROLES), object)
        role = np.argsort(np.argsort(ROLES))[self.ops.role[rows]]
        kinds, kind = compacted(place[self.ops.name[rows]] * len(ROLES) + role, len(names) * len(ROLES))
        return self.short_names[names[kinds // len(ROLES)]], roles[kinds % len(ROLES)], kind

    @cached_property
    def fan_out(self) -> Ints:
        """For each call, how many ops it launched."""
        return np.bincount(self.ops.launch + 1, minlength=len(self.calls) + 1)[1:]

    @property
    def world_size(self) -> int:
        return max(len(self.processes), *(process.world_size or 0 for process in self.processes.values()))

    @property
    def on_cpu(self) -> bool:
        """Whether the ops are torch's CPU ops and gloo's transfers, and no GPU's."""
        return any(process.on_cpu for process in self.processes.values())

    @cached_property
    def least_kernel_ns(self) -> int:
        """What a kernel takes on this GPU however little it does."""
        durations = self.ops.duration[self.ops.kind == OpKind.KERNEL]
        return int(np.clip(np.percentile(durations, 2) if len(durations) else 0, 1_000, 5_000))

    @cached_property
    def sms(self) -> Ints:
        """For each op, the SMs of its device."""
        sms = np.full(len(self.ops), MISSING)
        for rows in groups(self.ops.rank, self.ops.device):
            sms[rows] = self.device(rows[0]).sms or MISSING
        return sms

    @cached_property
    def in_model(self) -> Mask:
        """The calls from a serving step's first layer to its last; in other steps, kernel to kernel."""
        ops, size = self.ops, len(self.steps)
        serving = self.steps.phase != PHASES.index(Phase.UNKNOWN)
        layered = at(serving & (self.steps.layers > 0), ops.step, False)
        body = np.where(layered, ops.layer != MISSING, ~ops.plays(Role.COPY)) & (ops.launch != MISSING)
        first = min_by(ops.step[body], ops.launch[body], size)
        last = max_by(ops.step[body], ops.launch[body], size)
        rows, step = np.arange(len(self.calls)), self.calls.step
        mask: Mask = (rows >= at(first, step, 0)) & (rows <= at(last, step))
        return mask
