"""Step time against batch size. Each point is what `whatif --to-batch` gives."""

from bisect import bisect_left
from dataclasses import dataclass, replace

from gpuscope.analysis.timeline import Phase
from gpuscope.replay.costs import Edit
from gpuscope.replay.edits.target.edit import Move
from gpuscope.results.changes import Changes, Editor
from gpuscope.results.prediction import step_ranges, throughput
from gpuscope.results.targets import MOST_BATCH, memory_after

# The curve ends here, or a little beyond the recorded batch, unless memory ends first.
_USUAL_END, _BEYOND_RECORDED = 1024, 4


@dataclass(frozen=True)
class Point:
    """Without the profiler."""

    batch: int
    step_ns: int
    low_ns: int
    high_ns: int
    tokens_per_gpu_s: float
    fits: bool | None


@dataclass(frozen=True)
class Sweep:
    phase: Phase
    recorded: float  # requests in a step
    batches: tuple[int, ...]
    most: int | None  # the largest batch that fits, which may be 0; None if that cannot be told


def plan_sweep(editor: Editor, changes: Changes, phase: str | None) -> Sweep | None:
    """For `phase`, or else for one that the batch acts on: beside decodes, prefill steps stay."""
    batches, timed = editor.work.batches, editor.predictor.window.phases
    counts = {each: batch.decode.count for each, batch in batches.items() if batch.decode.count}
    decodes = bool(counts)
    counts = counts or {each: batch.prefill.count for each, batch in batches.items()}
    if not (known := [each for each in timed if counts.get(each)]):
        return None
    chosen = Phase(phase) if phase in known else known[0]
    recorded, most = counts[chosen], _most(editor, changes)
    end = min(max(_USUAL_END * decodes, _BEYOND_RECORDED * recorded), MOST_BATCH)
    sizes = {2**power for power in range(int(end).bit_length())} | {max(round(recorded), 1)}
    if most and most < end:
        sizes = {each for each in sizes if each <= max(2 * most, round(recorded))} | {most}
    return Sweep(chosen, recorded, tuple(sorted(sizes)), most)


def point(editor: Editor, changes: Changes, phase: Phase, batch: int) -> Point:
    predictor, move = editor.predictor, _move(editor, changes, batch)
    edits = [edit for _, edit in editor.edits(replace(changes, to_batch=batch)) if isinstance(edit, Edit)]
    likely, profiled = (predictor.time(predictor.replay(edits, profiler=each)) for each in (1, 0))
    step = step_ranges(predictor, edits, move, likely, profiled)[phase]
    rate = throughput(move, phase, predictor.baseline.step_ns[phase], step)["tokens_per_gpu_s"]
    assert rate is not None
    return Point(batch, step.likely_ns, step.low_ns, step.high_ns, rate, memory_after(move).fits)


def _move(editor: Editor, changes: Changes, batch: int) -> Move:
    move = editor.move(replace(changes, to_batch=batch))
    assert move
    return move


def _most(editor: Editor, changes: Changes) -> int | None:
    def fits(batch: int) -> bool | None:
        return memory_after(_move(editor, changes, batch)).fits

    if fits(1) is None:
        return None
    return bisect_left(range(1, MOST_BATCH + 1), True, key=lambda batch: not fits(batch))
