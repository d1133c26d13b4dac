"""Finds chains of kernels that repeat and that one kernel could replace."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from gpuscope.analysis.arrays import at, groups, named, run_starts
from gpuscope.analysis.dataflow import trace_chains
from gpuscope.analysis.host import time_in
from gpuscope.analysis.timeline import ROLES, SYNCS, CallKind, Timeline
from gpuscope.replay import assumptions
from gpuscope.replay.costs import Costs, Edit
from gpuscope.replay.edits.cpu import calls_of
from gpuscope.replay.edits.host import gaps_before_calls
from gpuscope.replay.job import TracedJob
from gpuscope.rules import COLLECTIVES, Role, Trait
from gpuscope.trace import MISSING, Floats, Ints, Mask, OpKind

_MOST_REPEATS = 4  # of a link marked with +
# Neighbours on a stream are a chain only if few launches on other streams lie between them.
_MOST_APART = 4
_FEWEST_OCCURRENCES = 3


@dataclass(frozen=True, eq=False)
class Chain:
    name: str | None  # of the known fusion; None if it was mined
    title: str
    ops: Ints  # a row for each occurrence
    siblings: tuple[int, ...] = ()  # columns of `ops` that do not feed each other, as Q's norm and K's
    confirmed: bool = False  # by the recorded shapes: each op's result fits a later op's input


def find_chains(job: TracedJob, leave_out: Mask | None = None) -> list[Chain]:
    timeline = job.timeline
    ops = timeline.ops
    rows = np.lexsort((ops.stream, ops.device, ops.rank))
    follows = _follows(timeline, rows)
    free = ops.kind[rows] == OpKind.KERNEL
    if leave_out is not None:
        free &= ~leave_out[rows]

    chains: list[Chain] = []
    links: dict[str, Mask] = {}
    # The known fusions are GPU kernels.
    for fusion in () if timeline.on_cpu else job.rules.fusions:
        for form in _forms(fusion.chain):
            for link in set(form) - links.keys():
                links[link] = _matches(timeline, link)[rows]
            found = _occurrences([links[link] & free for link in form], follows)
            cut, fits = trace_chains(timeline, rows[found])
            whole = ~cut.any(axis=1)
            if len(found := found[whole]) >= _FEWEST_OCCURRENCES:
                free[found] = False
                siblings = tuple(place for place, link in enumerate(form) if link == fusion.siblings)
                chains.append(
                    Chain(fusion.name, fusion.title, rows[found], siblings, bool(fits[whole].all()))
                )

    simple = free & ops.has(Trait.FUSIBLE)[rows]
    for found in list(_runs(ops.name[rows], simple, follows)):
        follows[found[trace_chains(timeline, rows[found])[0]]] = False
    for found in _runs(ops.name[rows], simple, follows):
        confirmed = bool(trace_chains(timeline, rows[found])[1].all())
        chains.append(Chain(None, _title(timeline, rows[found[0]]), rows[found], confirmed=confirmed))
    return chains


def _runs(names: Ints, simple: Mask, follows: Mask) -> Iterator[Ints]:
    """For each sequence of simple ops that repeats, a row of places for each occurrence."""
    continues = simple & follows & np.append(False, simple[:-1])
    starts = np.flatnonzero(simple & ~continues)
    lengths = np.flatnonzero(simple & ~np.append(continues[1:], False)) + 1 - starts
    for same_length in groups(lengths):
        if len(same_length) >= _FEWEST_OCCURRENCES and (length := lengths[same_length[0]]) > 1:
            found = starts[same_length, None] + np.arange(length)
            yield from (
                found[alike] for alike in groups(*names[found].T) if len(alike) >= _FEWEST_OCCURRENCES
            )


def fuse(job: TracedJob, chains: list[Chain], whole_model: bool = False) -> Edit:
    """With `whole_model`, on a CPU, one compiled function holds the chains and all that lies between them."""
    ops, on_cpu = job.timeline.ops, job.timeline.on_cpu
    # The longest kernel, or the collective, stays; the others become its prologue or epilogue.
    weight = np.where(ops.plays(Role.COMMUNICATION), np.iinfo(np.int64).max, ops.finish - ops.begin)
    ordered = [np.take_along_axis(chain.ops, np.argsort(weight[chain.ops], axis=1), 1) for chain in chains]
    followers = np.concatenate([chain.ops[:, 1:].ravel() for chain in chains])
    # The longest sibling stands for its own tensor. The others' must still be read and written.
    apart = np.zeros(len(ops), bool)
    for chain in chains:
        siblings = chain.ops[:, list(chain.siblings)]
        apart[np.take_along_axis(siblings, np.argsort(weight[siblings], axis=1), 1)[:, :-1]] = True

    # From the longest down, each absorbed op, and how many of those up to it are fed by the chain.
    absorbed = np.concatenate([members[:, -2::-1].ravel() for members in ordered])
    fed = np.concatenate([np.cumsum(~apart[members[:, -2::-1]], axis=1).ravel() for members in ordered])
    kept = apart[absorbed]
    python = _traced_python(job) if whole_model else np.empty(0)

    def apply(costs: Costs) -> None:
        left, inputs = costs.pick(assumptions.FUSED_WORK_LEFT), costs.pick(assumptions.FUSED_NEW_INPUTS)
        costs.absorb(absorbed, np.where(kept, 1.0, left * (fed <= inputs)))
        if whole_model:
            _compile_model(costs, followers, python)
        elif on_cpu:
            _compile(costs, np.concatenate([chain.ops[:, 0] for chain in chains]), followers)
        else:
            costs.unlaunch(followers)

    assumption = (
        "Each kernel of a chain feeds the next. Fused, the longest stays, the next two keep a third of "
        "their memory traffic, and all but one launch go away."
    )
    if apart.any():
        assumption += " Siblings, as Q's norm and K's, do not feed each other, and keep their own traffic."
    if whole_model:
        assumption += (
            " Compiling also removes the Python between the layers' ops; at the low end, it does not."
        )
    elif on_cpu:
        assumption += " Each chain pays for a call into torch.compile; at the high end, none does."
    return Edit(apply, assumption, stage=1)


def _compile(costs: Costs, leaders: Ints, followers: Ints) -> None:
    timeline = costs.job.timeline
    first, later = calls_of(timeline, leaders), calls_of(timeline, followers)
    if len(later):
        eager_call = np.median(costs.host[later]) + timeline.least_kernel_ns
        costs.host[later] = costs.gap[followers] = 0
        costs.host[first] += eager_call * costs.pick(assumptions.COMPILED_CALL_IN_EAGER_CALLS)


def _traced_python(job: TracedJob) -> Floats:
    """The share of the time before each call that compiling traces away. Custom ops keep their Python."""
    timeline, gaps = job.timeline, gaps_before_calls(job)
    opaque = timeline.operators.take(named(timeline.strings, timeline.operators.name, r"^(?!aten::)\w+::"))
    share: Floats = 1 - time_in(gaps, opaque) / np.maximum(gaps.end - gaps.start, 1)
    # The time before a pass's first call is the engine's.
    return share * (timeline.in_model & ~run_starts(timeline.in_model, timeline.calls.step))


def _compile_model(costs: Costs, followers: Ints, traced: Floats) -> None:
    timeline = costs.job.timeline
    if not len(later := calls_of(timeline, followers)):
        return
    eager_call = np.median(costs.host[later]) + timeline.least_kernel_ns
    generated_call = eager_call * costs.pick(assumptions.GENERATED_CALL_IN_EAGER_CALLS)
    removable = (costs.host * traced - generated_call).clip(0)
    costs.host -= removable * (1 - costs.pick(assumptions.COMPILED_MODEL_PYTHON_LEFT))
    costs.host[later] = costs.gap[followers] = 0
    entered = timeline.in_model & run_starts(timeline.in_model, timeline.calls.step)
    costs.host[entered] += eager_call * costs.pick(assumptions.COMPILED_CALL_IN_EAGER_CALLS)


def _follows(timeline: Timeline, rows: Ints) -> Mask:
    """Whether each op comes straight after the one before it in `rows`, with no sync between."""
    ops, before = timeline.ops, np.append(MISSING, rows[:-1])
    syncs = at(np.cumsum(timeline.calls.of_kind(*SYNCS, CallKind.BLOCKING_COPY)), ops.launch)
    near = np.abs(ops.order[rows] - at(ops.order, before)) <= _MOST_APART
    same = (ops.step[rows] == at(ops.step, before)) & (syncs[rows] == at(syncs, before))
    mask: Mask = (ops.previous[rows] == before) & (before != MISSING) & near & same
    return mask


def _forms(chain: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Every sequence of links that a chain allows, longest first."""

    def choices(link: str) -> Iterator[tuple[str, ...]]:
        counts = {"?": range(2), "+": range(1, _MOST_REPEATS + 1)}.get(link[-1], range(1, 2))
        return ((link.rstrip("?+"),) * count for count in counts)

    forms = {sum(parts, ()) for parts in product(*map(choices, chain))}
    return sorted((form for form in forms if len(form) > 1), key=lambda form: (-len(form), form))


def _matches(timeline: Timeline, link: str) -> Mask:
    ops = timeline.ops
    if link == "add":
        return ops.has(Trait.ADD)
    if link in COLLECTIVES:
        return timeline.moves(link)
    # A GEMM that took its role from its place, as the router's does, is still a GEMM.
    gemm = timeline.named_roles == ROLES.index(Role.DENSE_GEMM)
    mask: Mask = ops.plays(Role(link)) & (~gemm | (link in (Role.DENSE_GEMM, Role.EXPERT_GEMM)))
    return mask


def _occurrences(links: list[Mask], follows: Mask) -> Ints:
    room = max(len(follows) - len(links) + 1, 0)
    found = links[0][:room].copy()
    for place, link in enumerate(links[1:], 1):
        found &= link[place : place + room] & follows[place : place + room]
    starts = np.flatnonzero(found)
    starts = starts[np.diff(starts, prepend=-len(links)) >= len(links)]
    return starts[:, None] + np.arange(len(links))


def _title(timeline: Timeline, ops: Ints) -> str:
    # Chains that differ only in their kernels' variants are one chain.
    names = [timeline.kernels[name].short for name in timeline.ops.name[ops[:4]].tolist()]
    return " + ".join(names) if len(ops) <= 4 else f"{' + '.join(names[:3])} + {len(ops) - 3} more"
