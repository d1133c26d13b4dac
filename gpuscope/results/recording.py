"""A job's traces, read and modelled."""

import difflib
import re
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from gpuscope.analysis.arrays import at, named
from gpuscope.analysis.batches import step_batches
from gpuscope.analysis.frames import frame, nullable, texts, without_times
from gpuscope.analysis.host import launched_under
from gpuscope.analysis.timeline import PHASES, ROLES
from gpuscope.analysis.window import choose_window
from gpuscope.deployment.batch import Requests
from gpuscope.errors import InputError
from gpuscope.patterns import UserPattern
from gpuscope.readers.inputs.metrics import ServerMetrics
from gpuscope.readers.inputs.run_settings import Workload
from gpuscope.replay.job import TracedJob
from gpuscope.replay.predict import Predictor
from gpuscope.trace import MISSING, Finding, Ints, OpKind
from gpuscope.units import count


@dataclass(frozen=True, eq=False, repr=False)
class Recording:
    """What `gpuscope.load` returns. Times are nanoseconds, with all ranks on the first one's clock."""

    source: str
    _job: TracedJob
    _notes: dict[str, str] = field(default_factory=dict)  # from the run folder's run.json
    _inputs: tuple[Path, ...] = ()  # the traces, rule files and config, which no output may replace
    _workload: Workload | None = None  # the reference server's
    _prefills: "Recording | None" = None  # for the planner: the same server's, recorded apart
    _metrics: ServerMetrics | None = None  # the engine's own
    _traced: bool = True  # False where there are only those

    def __repr__(self) -> str:
        return f"<Recording of {self.source!r}: {len(self.ranks)} ranks, {len(self._job.timeline.ops):,} ops>"

    @property
    def ranks(self) -> list[int]:
        return list(self._job.timeline.processes) if self._traced else []

    @property
    def synthetic(self) -> bool:
        return any(process.synthetic for process in self._job.timeline.processes.values())

    @property
    def on_cpu(self) -> bool:
        timeline = self._job.timeline
        # With metrics alone, only the server's settings tell.
        return timeline.on_cpu or (not len(timeline.ops) and self.environment.get("device") == "cpu")

    @cached_property
    def environment(self) -> dict[str, str]:
        """Versions, settings and hardware, as far as they were recorded."""
        timeline = self._job.timeline
        values: dict[str, set[str]] = {}
        for process in timeline.processes.values():
            names = [("gpu", device.name) for device in process.devices.values() if device.name]
            for key, value in (*process.environment.items(), *names):
                values.setdefault(key, set()).add(value)
        found = {key: ", ".join(sorted(each)) for key, each in values.items()}
        return ({"ranks": str(timeline.world_size)} | found if self._traced else {}) | self._notes

    @cached_property
    def health(self) -> pd.DataFrame:
        found = self._job.findings() if self._traced else ((None, each) for each in self._job.job_findings)
        return health_frame(list(found))

    @cached_property
    def steps(self) -> pd.DataFrame:
        steps = self._job.timeline.steps
        batches = step_batches(self._job.timeline, np.arange(len(steps)))
        prompts = [each.prefill if each else None for each in batches]
        table = pd.DataFrame(
            {
                "rank": steps.rank,
                "phase": np.array([str(phase) for phase in PHASES], object)[steps.phase],
                "tokens": nullable(steps.tokens),
                "requests": nullable(steps.requests),
                "layers": nullable(steps.layers),
                "start_ns": steps.start,
                "duration_ns": steps.end - steps.start,
                "skipped_ns": steps.skipped_ns,
                "warm_up": steps.warm_up.astype(bool),
                "idle_ns": steps.idle_ns,
                "prefill_tokens": nullable(steps.prefill_tokens),
                "prefill_context": _contexts(prompts, steps.prefill_pairs),
                "decode_context": _contexts(
                    [each.decode if each else None for each in batches], steps.decode_keys
                ),
            }
        )
        return table if self._job.timed else without_times(table)

    @cached_property
    def ops(self) -> pd.DataFrame:
        """`step` is a row of `steps`. `slack_ns` is the delay that would not move the last op."""
        timeline, graph = self._job.timeline, self._job.graph
        ops, calls, strings = timeline.ops, timeline.calls, timeline.strings
        kinds = ["cpu" if self.on_cpu else kind.name.lower() for kind in OpKind]
        return pd.DataFrame(
            {
                "rank": ops.rank,
                "device": nullable(ops.device),
                "stream": nullable(ops.stream),
                "kind": texts(kinds, ops.kind),
                "name": texts([name or "" for name in timeline.short_names], ops.name),
                "full_name": texts(strings, ops.name),
                "role": texts([str(role) for role in ROLES], ops.role),
                "step": nullable(ops.step),
                "layer": nullable(ops.layer),
                "start_ns": ops.start,
                "duration_ns": ops.duration,
                "slack_ns": graph.slack(graph.recorded) if len(ops) else ops.start,
                "blocks": nullable(ops.blocks),
                "correlation": nullable(ops.correlation),
                "launch_ns": nullable(at(calls.start, ops.launch, MISSING)),
                "operator": texts(strings, timeline.origins.operator),
                "frame": texts(strings, timeline.origins.frame),
                "shapes": texts(strings, timeline.origins.shapes),
                "types": texts(strings, timeline.origins.types),
            }
        )

    @cached_property
    def ranges(self) -> pd.DataFrame:
        """The host's annotations, framework operators and Python frames, at every depth."""
        spans = self._job.timeline.spans
        return pd.DataFrame(
            {
                "rank": spans.rank,
                "thread": spans.thread,
                "name": texts(self._job.timeline.strings, spans.name),
                "start_ns": spans.start,
                "duration_ns": spans.end - spans.start,
            }
        )

    def ops_under(self, name: str | re.Pattern[str], *, any_thread: bool | None = None) -> pd.DataFrame:
        """The rows of `ops` launched inside the ranges of this name, at any depth.

        `range` is the row of `ranges`: the outermost, where they nest. A compiled pattern is searched for.
        `any_thread` adds what the rank's other threads launched meanwhile, as autograd's does.
        """
        timeline = self._job.timeline
        pattern = rf"\A{re.escape(name)}\Z" if isinstance(name, str) else UserPattern(name, "ops_under")
        chosen = named(timeline.strings, timeline.spans.name, pattern)
        if not chosen.any():
            raise self._no_range(name if isinstance(name, str) else name.pattern)
        own, every = (launched_under(timeline, chosen, each) for each in (False, True))
        around = np.where(own == MISSING, every, own) if any_thread else own
        if any_thread is None and (others := int(((own == MISSING) & (every != MISSING)).sum())):
            warnings.warn(
                f"Other threads launched {count(others, 'op')} during these ranges. Pass any_thread=True to "
                "count them, as for a backward pass, or any_thread=False to leave them out.",
                stacklevel=2,
            )
        return self.ops.assign(range=around).take(np.flatnonzero(around != MISSING))

    def _no_range(self, name: str) -> InputError:
        names = list(self.ranges["name"].cat.categories)
        like = [each for each in names if name.casefold() in each.casefold()][:3]
        like = like or difflib.get_close_matches(name, names)
        remedy = f"Try {' or '.join(map(repr, like))}." if like else "Recording.ranges lists them."
        return InputError(self.source, f"no range is named {name!r}", remedy)


def _contexts(requests: list[Requests | None], told: Ints) -> pd.arrays.FloatingArray:
    """Null where `told` is missing, as the cost model then takes the least possible."""
    lengths = np.array([each.context if each and each.count else np.nan for each in requests], np.float64)
    return pd.arrays.FloatingArray(lengths, np.isnan(lengths) | (told == MISSING))


# What the package needs of a recording. They are functions, as a public attribute would be a promise.


def job_of(recording: Recording) -> TracedJob:
    return recording._job  # noqa: SLF001


def files_of(recording: Recording) -> tuple[Path, ...]:
    return recording._inputs  # noqa: SLF001


def workload_of(recording: Recording) -> Workload | None:
    return recording._workload  # noqa: SLF001


def prefills_of(recording: Recording) -> Recording | None:
    return recording._prefills  # noqa: SLF001


def metrics_of(recording: Recording) -> ServerMetrics | None:
    return recording._metrics  # noqa: SLF001


def is_traced(recording: Recording) -> bool:
    return recording._traced  # noqa: SLF001


def predictor_for(recording: Recording, window: str, as_stamped: bool = False) -> Predictor:
    if window not in ("steps", "all"):
        raise InputError(f"window {window!r}", "there is no such window", "Use steps or all.")
    job = job_of(recording)
    if not is_traced(recording):
        remedy = "Record with the profiler, by leaving out --metrics-only."
        raise InputError(recording.source, "it holds an engine's metrics, and no trace", remedy)
    if job.idle:
        raise InputError(
            recording.source, "the server had no requests", "Record it under load, or with --load."
        )
    if not len(job.timeline.ops):
        remedy = "Run gpuscope analyze on it to see how to record better."
        raise InputError(recording.source, "the trace holds no GPU work", remedy)
    if not (job.timed or as_stamped):
        cause = "its kernels are stamped at times when they cannot have run, so it has no step time"
        raise InputError(recording.source, cause, "Record again. gpuscope analyze says what is wrong.")
    return Predictor(job, choose_window(job.timeline, job.matching, window == "all"))


def health_frame(findings: list[tuple[int | None, Finding]]) -> pd.DataFrame:
    """A row for each finding, with the ranks that have it; none if it is about the whole job."""
    ranks: dict[Finding, list[int]] = {}
    for rank, finding in findings:
        ranks.setdefault(finding, []).extend([] if rank is None else [rank])
    return frame(
        [vars(finding) | {"ranks": each} for finding, each in ranks.items()], "code message remedy ranks"
    )
