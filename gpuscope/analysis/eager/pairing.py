"""Gives each replayed op the operator, shapes, types and frame of the launch that it stands for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpuscope.analysis.arrays import at, groups
from gpuscope.analysis.eager.passes import Pass, Texts, passes_in
from gpuscope.analysis.eager.sequences import Families, Replayed, align
from gpuscope.analysis.timeline import CallKind, Origins, Timeline
from gpuscope.rules import Rules
from gpuscope.trace import MISSING, Ints, Mask, OpKind, Trace

_LEAST_PAIRED = 0.5  # of a graph's ops; unrelated models share their elementwise kernels


class NothingPairedError(Exception):
    """Holds the cause and the next step."""


@dataclass(frozen=True, eq=False)
class Pairing:
    timeline: Timeline
    replayed: int  # ops, in all replays
    paired: int
    shaped: int
    other_batch: int  # ops whose shapes were recorded, but not certainly at their step's batch


@dataclass(frozen=True, eq=False)
class _Fit:
    """What one pass tells of one graph."""

    source: Pass
    origins: Origins
    paired: Mask
    same_kernels: bool
    same_grids: bool | None  # None if a side has none
    resized: Mask


def pair(
    timeline: Timeline, traces: Iterable[Trace], rules: Rules, captures_only: bool, own_batches: bool
) -> Pairing:
    """Without `own_batches`, ranks pad to the largest batch among them, so a step's mark tells no size."""
    ops = timeline.ops
    replayed = np.flatnonzero(timeline.launched_by(CallKind.GRAPH_LAUNCH) & (ops.kind != OpKind.GRAPH))
    if not len(replayed):
        if (ops.kind == OpKind.GRAPH).any():
            cause = "the recording has one record for each graph replay, and none for its kernels"
            raise NothingPairedError(cause, "Record with nsys --cuda-graph-trace=node.")
        raise NothingPairedError("the recording replays no graph", "Pass the trace with graphs as PATH.")
    texts = Texts(timeline.strings)
    passes = _distinct_passes(traces, rules, texts, captures_only)
    families = Families(texts.strings, np.concatenate([ops.name[replayed], *(p.name for p in passes)]), rules)
    columns = {key: column.copy() for key, column in timeline.origins.columns().items()}
    paired = 0
    for rows in _graphs(timeline, replayed):
        first = rows[0]
        step = ops.step[first[0]]
        in_step = first if step == MISSING else ops.step == step
        serial = len(np.unique(ops.stream[first])) == 1
        graph = Replayed(ops.name[first], ops.kind[first], ops.blocks[first], serial, ops.name[in_step])
        fits = [fit for one in passes if (fit := _fit(graph, one, families))]
        tokens = at(timeline.steps.tokens, ops.step[rows[:, 0]])
        if not own_batches:
            tokens[:] = MISSING
        elif (graph.blocks != MISSING).any():
            tokens[:] = tokens.max()  # the same grids are the same graph, whatever it was padded from
        for alike in groups(tokens) if fits else ():
            told = _choose(fits, int(tokens[alike[0]]))
            found = told.operator != MISSING
            paired += len(alike) * int(found.sum())
            for key, column in told.columns().items():
                # Where the eager trace has no stacks, the line that replays the graph is the best there is.
                if key != "frame" or (column != MISSING).any():
                    columns[key][rows[alike][:, found]] = column[found]
    if not paired:
        raise _mismatch(passes)
    origins = Origins(**columns)
    shaped, known = (int((each[replayed] != MISSING).sum()) for each in (origins.shapes, origins.operands))
    timeline = replace(timeline, strings=texts.strings, paired=origins)
    return Pairing(timeline, len(replayed), paired, shaped, known - shaped)


def _distinct_passes(traces: Iterable[Trace], rules: Rules, texts: Texts, captures_only: bool) -> list[Pass]:
    found: dict[bytes, Pass] = {}
    for trace in traces:
        passes = list(passes_in(trace, rules, texts))
        if not captures_only or any(each.captured for each in passes):
            found |= {each.content: each for each in passes}
    if not found:
        cause = "it has no launch of a kernel, whether eager or during a graph's capture"
        raise NothingPairedError(cause, "Record the same model with graphs off, or record their capture.")
    if not (passes := [each for each in found.values() if (each.origins.operator != MISSING).any()]):
        remedy = "Record the eager run with torch.profiler, with its CPU activity and record_shapes on."
        raise NothingPairedError("no operator is recorded around its launches", remedy)
    return passes


def _graphs(timeline: Timeline, replayed: Ints) -> Iterator[Ints]:
    """For each distinct graph, a row of ops for each replay."""
    ops = timeline.ops
    replays: dict[bytes, list[Ints]] = {}
    for group in groups(ops.launch[replayed]):
        rows = replayed[group]
        replays.setdefault(ops.name[rows].tobytes() + ops.blocks[rows].tobytes(), []).append(rows)
    return map(np.array, replays.values())


def _fit(graph: Replayed, one: Pass, families: Families) -> _Fit | None:
    size, runs = len(graph.name), align(graph, one, families)
    if sum(len(ops) for ops, _ in runs) < _LEAST_PAIRED * size:
        return None
    origins, paired = Origins.of(size), np.zeros(size, bool)
    name, blocks = np.full((2, size), MISSING)
    for ops, places in runs:
        paired[ops] = True
        name[ops], blocks[ops] = _agreed(one.name[places]), _agreed(one.blocks[places])
        for key, column in one.origins.columns().items():
            getattr(origins, key)[ops] = _agreed(column[places])
    renamed = paired & (graph.kind == OpKind.KERNEL) & (name != graph.name) & (not one.nameless)
    compared = paired & ~renamed & (blocks != MISSING) & (graph.blocks != MISSING)
    resized = compared & (blocks != graph.blocks)
    # A graph's attention is sized for the longest context, and so differs at the same batch too.
    telling = ~families.attention[graph.name]
    same_grids = not (resized & telling).any() if (compared & telling).any() else None
    return _Fit(one, origins, paired, not (renamed & telling).any(), same_grids, resized | renamed)


def _choose(fits: list[_Fit], tokens: int) -> Origins:
    """What the passes that fit best agree on. Shapes are told only by one at the graph's batch."""
    sizes = {fit.source.tokens for fit in fits if fit.source.captured and fit.source.tokens}
    padded = min((size for size in sizes if size >= tokens), default=None)
    # An engine pads to the next size that it captured, which is known only if the one below is here too.
    if padded is None or padded >= 2 * tokens or min(sizes) > tokens:
        padded = None

    def same_batch(fit: _Fit) -> bool:
        size = fit.source.tokens
        if not fit.same_kernels or fit.same_grids is False:
            return False
        if tokens == MISSING or size is None:
            return bool(fit.same_grids)
        return size in (tokens, padded) or (bool(fit.same_grids) and tokens < size < 2 * tokens)

    def merit(fit: _Fit) -> tuple[bool, int, bool, bool]:
        has_frames = bool((fit.origins.frame != MISSING).any())
        return same_batch(fit), int(fit.paired.sum()), fit.same_kernels, has_frames

    most = max(merits := [merit(fit) for fit in fits])
    best = [fit for fit, each in zip(fits, merits, strict=True) if each == most]
    told = {key: _agreed(np.array([getattr(fit.origins, key) for fit in best])) for key in Origins.schema()}
    if not most[0]:
        told["shapes"][:], told["operands"] = MISSING, best[0].origins.operands
    told["shapes"][np.any([fit.resized for fit in best], axis=0)] = MISSING
    return Origins.of(len(told["shapes"]), **told)


def _agreed(candidates: Ints) -> Ints:
    return np.where((candidates == candidates[0]).all(axis=0), candidates[0], MISSING)


def _mismatch(passes: list[Pass]) -> NothingPairedError:
    if all(each.nameless for each in passes):
        cause = (
            "its captured launches do not name their kernels, and no capture agrees launch for launch "
            "with a graph that ran on one stream"
        )
        return NothingPairedError(cause, "Pass an eager trace of the same model.")
    cause = (
        "no pass in it has half of a replayed graph's kernels in their order and as many layers, "
        "so it is of another model or was run with other kernels"
    )
    return NothingPairedError(cause, "Record the same model and settings, with only the graphs turned off.")
