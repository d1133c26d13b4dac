"""What a set of changes would gain."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from gpuscope.advice.doubts import caveats
from gpuscope.analysis.frames import frame
from gpuscope.analysis.intervals import Intervals
from gpuscope.analysis.timeline import Phase
from gpuscope.plain import result_data
from gpuscope.replay.breakdown import UNPROFILED, unprofiled_columns
from gpuscope.replay.costs import Costs, Edit
from gpuscope.replay.edits.target.edit import Move
from gpuscope.replay.path import Path, critical_path
from gpuscope.replay.predict import Predictor, StepRange, Timing
from gpuscope.results.changes import Changes, Editor
from gpuscope.results.loading import Paths, recorded
from gpuscope.results.recording import Recording, predictor_for
from gpuscope.results.targets import Memory, memory_after
from gpuscope.units import percent, step_name

_HOST_BOUND_SAVING = 0.08  # of the 20% that a step of kernels alone would save
_STEPS = "baseline_step_ns predicted_step_ns baseline_unprofiled_ns"
_THROUGHPUT = (
    "baseline_tokens baseline_gpus tokens gpus "
    "baseline_tokens_per_gpu_s tokens_per_gpu_s tokens_per_gpu_s_low tokens_per_gpu_s_high"
)


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """What `gpuscope.whatif` returns. Step times are medians for `phase`, the one with the most time.

    The speedup, and the `unprofiled` columns of `phases`, are without the profiler. The other times are
    what a second recording would show. The speedup compares the same number of steps, so where their
    tokens or GPUs change, the gain is in `phases`, as `tokens_per_gpu_s`.
    """

    baseline_ns: int
    predicted_ns: int
    phase: str | None
    baseline_step_ns: int | None
    predicted_step_ns: int | None
    speedup: float
    low: float
    high: float
    phases: pd.DataFrame
    baseline_cause_ns: dict[str, int]
    predicted_cause_ns: dict[str, int]
    assumptions: tuple[str, ...]
    caveats: tuple[str, ...]
    health: pd.DataFrame
    synthetic: bool
    on_cpu: bool
    _path: Path
    _steps: Intervals
    memory: Memory | None = None  # with a `to_` argument

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return result_data(self)

    def _repr_html_(self) -> str:
        from gpuscope.dashboards.notebook import prediction_html

        return prediction_html(self)

    def __repr__(self) -> str:
        from gpuscope.render.prediction import report
        from gpuscope.render.terminal import as_text

        return as_text(report(self))


def replayed_in(prediction: Prediction) -> tuple[Path, Intervals]:
    """The critical path and the lead rank's steps after the changes."""
    return prediction._path, prediction._steps  # noqa: SLF001


def whatif(
    source: Paths | Recording,
    *,
    cuda_graphs: bool = False,
    fuse: bool = False,
    group_experts: bool = False,
    overlap: bool = False,
    balance: bool = False,
    remove_syncs: bool = False,
    link: float | None = None,
    scale: Mapping[str, float] | None = None,
    to_batch: int | None = None,
    to_context: int | None = None,
    to_precision: str | None = None,
    to_parallel: str | None = None,
    to_gpu: str | None = None,
    window: str = "steps",
) -> Prediction:
    """Replay the trace with all the given changes at once.

    `link` multiplies bandwidth. `scale` multiplies the time of a role, or of the kernels or host
    ranges that a regular expression finds. The `to_` arguments need the model's config: `to_batch` is
    the requests in a step of the whole worker, and `to_precision` is that of the weights.
    """
    recording = recorded(source)
    switches = {
        "cuda_graphs": cuda_graphs,
        "fuse": fuse,
        "group_experts": group_experts,
        "overlap": overlap,
        "balance": balance,
        "remove_syncs": remove_syncs,
    }
    chosen, factors = frozenset(name for name, on in switches.items() if on), tuple((scale or {}).items())
    changes = Changes(chosen, link, factors, to_batch, to_context, to_precision, to_parallel, to_gpu)
    return predict(Editor(recording, predictor_for(recording, window)), changes)


def predict(editor: Editor, changes: Changes) -> Prediction:
    recording, predictor = editor.recording, editor.predictor
    move, found = editor.move(changes), list(editor.edits(changes))
    edits = [edit for _, edit in found if isinstance(edit, Edit)]
    kinds = [kind for kind, edit in found if isinstance(edit, Edit)]
    gain = predictor.gain(edits, predictor.time(predictor.replay(edits)))
    schedule = predictor.replay(edits, profiler=0)
    recorded, replayed = predictor.recorded, predictor.time(schedule)
    unprofiled, graph = step_ranges(predictor, edits, move, gain.after, replayed), predictor.job.graph
    before, after = recorded.step_ns, replayed.step_ns
    records = [
        {
            "phase": str(phase),
            "steps": len(rows),
            "baseline_step_ns": before[phase],
            "predicted_step_ns": after[phase],
            "baseline_unprofiled_ns": gain.before.step_ns[phase],
            **unprofiled_columns(unprofiled[phase]),
            **throughput(move, phase, gain.before.step_ns[phase], unprofiled[phase]),
        }
        for phase, rows in predictor.window.phases.items()
    ]
    phase = next(iter(before), None)
    old, new = (critical_path(graph, each, predictor.window) for each in (graph.recorded, schedule))
    return Prediction(
        baseline_ns=recorded.window_ns,
        predicted_ns=replayed.window_ns,
        phase=None if phase is None else str(phase),
        baseline_step_ns=None if phase is None else before[phase],
        predicted_step_ns=None if phase is None else after[phase],
        speedup=gain.speedup,
        low=gain.low,
        high=gain.high,
        phases=frame(
            records,
            f"phase steps {_STEPS} {UNPROFILED} {_THROUGHPUT}",
        ),
        baseline_cause_ns=old.by_cause(old.end - old.start),
        predicted_cause_ns=new.by_cause(new.end - new.start),
        assumptions=tuple(edit.assumption for edit in edits),
        caveats=(
            *(_host_bound(predictor, edits, gain.after.step_ns) if move and edits else ()),
            *(why for _, why in found if isinstance(why, str)),
            *caveats(predictor.job, *kinds),
        ),
        health=recording.health,
        synthetic=recording.synthetic,
        on_cpu=recording.on_cpu,
        _path=new,
        _steps=predictor.window.step_times(schedule.begin, schedule.finish),
        memory=memory_after(move) if move else None,
    )


def step_ranges(
    predictor: Predictor, edits: Sequence[Edit], move: Move | None, likely: Timing, profiled: Timing
) -> dict[Phase, StepRange]:
    ranges = predictor.step_ranges(edits, likely, profiled)
    return predictor.with_baseline_doubt(edits, ranges) if move and edits else ranges


def _host_bound(predictor: Predictor, edits: Sequence[Edit], step_ns: Mapping[Phase, int]) -> Iterator[str]:
    """Found by trial: a step's own path runs through its kernels even where the host decides its start."""

    def quicken(costs: Costs) -> None:
        costs.run[:] *= 0.8

    quicker = predictor.time(predictor.replay([*edits, Edit(quicken, "")])).step_ns
    for phase, ns in step_ns.items():
        if (saved := 1 - quicker[phase] / max(ns, 1)) < _HOST_BOUND_SAVING:
            yield (
                f"After the change, a {step_name(phase)} is host-bound without the profiler: "
                f"a fifth off every kernel would shorten it by only {percent(max(saved, 0))}."
            )


def throughput(move: Move | None, phase: Phase, before_ns: int, after: StepRange) -> dict[str, float | None]:
    if not (move and (found := move.phases.get(phase))):
        return dict.fromkeys(_THROUGHPUT.split())
    # Each stage of a pipeline ends a step of its own in that time, and a token needs them all.
    was, now = ((each.batch.tokens, each.parallel.gpus) for each in (found.before, found.after))
    steps = (was, before_ns), (now, after.likely_ns), (now, after.high_ns), (now, after.low_ns)
    rates = (tokens / gpus * 1e9 / max(ns, 1) for (tokens, gpus), ns in steps)
    return dict(zip(_THROUGHPUT.split(), (*was, *now, *rates), strict=True))
