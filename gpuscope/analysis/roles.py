"""Gives each op its role: by name, then by its place in the layer where the name cannot tell."""

from dataclasses import replace

import numpy as np

from gpuscope.analysis.arrays import at, groups, last_where, marked, named, next_where
from gpuscope.analysis.intervals import Intervals
from gpuscope.analysis.timeline import ROLES, DeviceOps, HostCalls, Lane
from gpuscope.rules import Kernel, Role, Rules, Trait
from gpuscope.trace import MISSING, Ints, Mask, OpKind

_GEMMS = (Role.DENSE_GEMM, Role.EXPERT_GEMM)
_ATTENTION_BLOCK = (Role.NORM, Role.ROPE, Role.ATTENTION)
PEER_COPY = Kernel(Role.COMMUNICATION, "Memcpy PtoP", Trait.ONE_SIDED, "peer_copy", "copy engine")


def declared_roles(strings: list[str], ranges: Lane, calls: HostCalls) -> Ints:
    """For each call, the role that a range `gpuscope::<role>` around it declares."""
    role_of = {f"gpuscope::{role}": code for code, role in enumerate(ROLES)}
    marks = ranges.take(named(strings, ranges.name, f"^({'|'.join(role_of)})$"))
    declared = np.full(len(calls), MISSING)
    for rows in groups(marks.thread, marks.name):
        mine = calls.thread == marks.thread[rows[0]]
        inside = Intervals.union(marks.start[rows], marks.end[rows]).holding(calls.start) != MISSING
        declared[mine & inside] = role_of[strings[marks.name[rows[0]]]]
    return declared


def assign_roles(
    ops: DeviceOps, calls: HostCalls, strings: list[str], rules: Rules, declared: Ints
) -> tuple[DeviceOps, dict[int, Kernel]]:
    kernels = {}
    role, traits = np.zeros(len(strings), np.int8), np.zeros(len(strings), np.int32)
    names, examples = np.unique(ops.name, return_index=True)
    for name, op_kind in zip(names.tolist(), ops.kind[examples].tolist(), strict=True):
        if op_kind == OpKind.KERNEL:
            kernel = rules.kernel(strings[name])
        elif strings[name].startswith(PEER_COPY.short):
            kernel = replace(PEER_COPY, short=strings[name])
        else:
            kind = Role.GRAPH if op_kind == OpKind.GRAPH else Role.COPY
            kernel = Kernel(kind, strings[name], Trait(0), None, None)
        kernels[name] = kernel
    role[names] = [ROLES.index(kernel.role) for kernel in kernels.values()]
    traits[names] = [int(kernel.traits) for kernel in kernels.values()]
    ops = replace(ops, role=role[ops.name], traits=traits[ops.name])
    to_peer = _unnamed_peer_copies(ops, calls, strings)
    ops.role[to_peer], ops.traits[to_peer] = ROLES.index(PEER_COPY.role), PEER_COPY.traits

    rows = ops.in_order
    line = _Line(ops.role[rows], ops.has(Trait.AUXILIARY)[rows], ops.has(Trait.BACKWARD)[rows])
    sorts = np.where(ops.plays(Role.TOPK), ops.name, MISSING)
    line.find_routers(named(strings, sorts, r"(?i)top_?k")[rows], ops.stream[rows])
    line.find_plain_attention()
    line.find_sampling(named(strings, ops.name, "^aten::embedding$")[rows])
    line.find_experts()
    line.attach_helpers()
    said = np.where(ops.plays(Role.COMMUNICATION, Role.COPY), MISSING, at(declared, ops.launch))
    return replace(ops, role=np.where(said == MISSING, line.role[ops.order], said).astype(np.int8)), kernels


def _unnamed_peer_copies(ops: DeviceOps, calls: HostCalls, strings: list[str]) -> Ints:
    """Copies that only their call shows to be between GPUs.

    HIP records them as DtoD. Without peer access, CUDA stages one through the host as DtoH and HtoD;
    its DtoD stays on one GPU, whatever the call.
    """
    rows = np.flatnonzero(ops.kind == OpKind.COPY)
    call = at(calls.name, ops.launch[rows])
    staged = named(strings, ops.name[rows], "^Memcpy (DtoH|HtoD)")
    return rows[
        named(strings, call, r"^hipMemcpy(3D)?Peer") | (staged & named(strings, call, "Memcpy(3D)?Peer"))
    ]


def _last_on_stream(chosen: Mask, stream: Ints) -> Ints:
    order, found = np.argsort(stream, kind="stable"), np.empty(len(stream), np.int64)
    found[order] = at(order, last_where(chosen[order]))
    return np.where(at(stream, found) == stream, found, MISSING)


class _Line:
    """Roles in the order of launching."""

    def __init__(self, role: Ints, auxiliary: Mask, backward: Mask) -> None:
        self.role, self.auxiliary, self.backward = role, auxiliary, backward

    def of(self, *roles: Role) -> Mask:
        wanted = marked(np.array([ROLES.index(role) for role in roles]), len(ROLES))
        return wanted[self.role] & ~self.auxiliary

    def give(self, role: Role, rows: Mask | Ints) -> None:
        self.role[rows] = ROLES.index(role)

    def find_routers(self, picks_top: Mask, stream: Ints) -> None:
        """A top-k between two GEMMs of one block routes tokens, and the GEMM before it scores them."""
        gemm, block = self.of(*_GEMMS), self.of(*_ATTENTION_BLOCK)
        # A shared expert may run beside the router, on another stream.
        before, opened = _last_on_stream(gemm, stream), last_where(block)
        before = np.where(before > opened, before, last_where(gemm))
        scored = before > opened
        used = next_where(gemm | self.of(Role.PERMUTE)) < next_where(block)
        routers = scored & (self.of(Role.ROUTER) | (self.of(Role.TOPK) & picks_top & used))
        gates = marked(before[routers], len(gemm))
        self.give(Role.ROUTER, self.of(Role.TOPK, Role.SOFTMAX) & scored & at(gates, before, False))
        # A GEMM straight after an activation ends a shared expert that ran before the routing.
        after_activation = _last_on_stream(self.of(Role.ACTIVATION), stream) > np.maximum(before, opened)
        self.give(Role.ROUTER, gates & self.of(Role.DENSE_GEMM) & ~after_activation)

    def find_plain_attention(self) -> None:
        """GEMM, softmax, GEMM is attention written out."""
        landmark = self.of(*_GEMMS, *_ATTENTION_BLOCK, Role.SOFTMAX, Role.TOPK, Role.ACTIVATION, Role.ROUTER)
        gemm, before, after = self.of(Role.DENSE_GEMM), last_where(landmark), next_where(landmark)
        softmax = self.of(Role.SOFTMAX) & ~self.backward & at(gemm, before, False) & at(gemm, after, False)
        self.give(Role.ATTENTION, np.concatenate((before[softmax], np.flatnonzero(softmax), after[softmax])))

    def find_sampling(self, embeds: Mask) -> None:
        """In a model with attention, a top-k or softmax whose result no GEMM uses picks the token."""
        if self.of(Role.ATTENTION).any() and not self.backward.any():
            gemm, block = self.of(*_GEMMS), self.of(*_ATTENTION_BLOCK)
            # On a CPU a norm may be written out, and then the embedding shows where the next pass begins.
            last = (last_where(gemm) > last_where(block)) & (next_where(block | embeds) <= next_where(gemm))
            self.give(Role.SAMPLING, self.of(Role.TOPK, Role.SOFTMAX) & last)

    def find_experts(self) -> None:
        """With no grouped GEMM, the experts are the GEMMs around an activation after the router."""
        if self.of(Role.EXPERT_GEMM).any():
            return
        router, activation = self.of(Role.ROUTER), self.of(Role.ACTIVATION)
        other = self.of(*_ATTENTION_BLOCK, Role.UNPERMUTE)
        landmark = router | activation | other | self.of(Role.REDUCTION)
        beside = at(activation, last_where(landmark), False) | at(activation, next_where(landmark), False)
        self.give(
            Role.EXPERT_GEMM, self.of(Role.DENSE_GEMM) & (last_where(router) > last_where(other)) & beside
        )

    def attach_helpers(self) -> None:
        """A split-K reduction takes the role of the GEMM that it finishes."""
        helpers = np.flatnonzero(self.auxiliary[1:] & (self.role[1:] == ROLES.index(Role.DENSE_GEMM))) + 1
        helpers = helpers[self.of(Role.ROUTER, Role.EXPERT_GEMM)[helpers - 1]]
        self.role[helpers] = self.role[helpers - 1]
