"""The measured change between two recordings."""

import warnings
from dataclasses import dataclass
from typing import Any

import pandas as pd

from gpuscope.analysis.frames import frame
from gpuscope.analysis.gate import Gate, Outcome, PhaseChange, judge
from gpuscope.analysis.remedies import fitted
from gpuscope.analysis.timeline import Phase
from gpuscope.errors import InputError, refuse_stdin_twice
from gpuscope.plain import result_data
from gpuscope.replay.comparison.changes import change_frame, phase_change, phase_change_frame
from gpuscope.replay.comparison.findings import pair_findings
from gpuscope.replay.comparison.sides import drop_unmatched_gaps, sides_of
from gpuscope.results.loading import Paths, recorded
from gpuscope.results.recording import Recording, health_frame, job_of, predictor_for
from gpuscope.rules.variants import distinct_names


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What `gpuscope.diff` returns. All figures are for one step, and each phase has its own rows.

    `causes` is time on the critical path; `roles` and `kernels` are running time on one rank.
    `noise_ns` is how far chance moves a change, and null without three steps of one size.
    In `health`, the `side` of a finding about the pair is "both".
    """

    phases: pd.DataFrame
    causes: pd.DataFrame
    roles: pd.DataFrame
    kernels: pd.DataFrame
    environment: pd.DataFrame
    health: pd.DataFrame
    synthetic: bool
    on_cpu: bool
    _changes: tuple[PhaseChange, ...] = ()

    def slower_by(self, share: float) -> list[str]:
        """The phases for which `--fail-over` would not pass. It warns if that is since it cannot tell."""
        gate = gate_of(self, share)
        if gate.outcome is Outcome.UNKNOWN:
            warnings.warn(f"gpuscope.diff cannot tell, as {gate.reason}. {gate.remedy}", stacklevel=2)
        return gate.phases

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return result_data(self)

    def _repr_html_(self) -> str:
        from gpuscope.dashboards.notebook import comparison_html

        return comparison_html(self)

    def __repr__(self) -> str:
        from gpuscope.render.comparison import report
        from gpuscope.render.terminal import as_text

        return as_text(report(self))


def gate_of(comparison: Comparison, limit: float) -> Gate:
    return judge(comparison._changes, limit)  # noqa: SLF001


def diff(before: Paths | Recording, after: Paths | Recording, *, window: str = "steps") -> Comparison:
    """Compare two recordings of one workload, phase by phase."""
    refuse_stdin_twice(before, after)
    recordings = recorded(before), recorded(after)
    short = distinct_names(job_of(recordings[0]).timeline.families | job_of(recordings[1]).timeline.families)
    old, new = (
        sides_of(job_of(each).graph, predictor_for(each, window).window, short) for each in recordings
    )
    if len(old) == len(new) == 1 and Phase.UNKNOWN in (*old, *new):  # only one side has the engine's marks
        new = dict(zip(old, new.values(), strict=True))
    if not old.keys() & new.keys():
        cause = (
            f"no phase compares: it has {', '.join(new)} steps, and the other recording has {', '.join(old)}"
        )
        raise InputError(
            recordings[1].source, cause, "Compare recordings of the same phase, or use --window all."
        )

    gapless = list(drop_unmatched_gaps(old, new))
    judged = tuple(phase_change(phase, old.get(phase), new.get(phase)) for phase in old | new)
    shared = {each.phase: (old[each.phase], new[each.phase]) for each in judged if each.slowdown}
    stepped = [predictor_for(recording, "steps") for recording in recordings]
    findings = [*gapless, *pair_findings(stepped[0], stepped[1], judged)]
    processes = [each for side in stepped for each in side.job.timeline.processes.values()]

    first, second = (recording.environment for recording in recordings)
    differences = [{"key": k, "before": first.get(k), "after": second.get(k)} for k in sorted(first | second)]
    health = [
        health_frame([(None, fitted(each, processes)) for each in findings]).assign(side="both"),
        recordings[0].health.assign(side="before"),
        recordings[1].health.assign(side="after"),
    ]
    return Comparison(
        phases=phase_change_frame(judged, old, new),
        causes=change_frame({phase: (a.causes, b.causes) for phase, (a, b) in shared.items()}),
        roles=change_frame({phase: (a.roles, b.roles) for phase, (a, b) in shared.items()}),
        kernels=change_frame({phase: (a.kernels, b.kernels) for phase, (a, b) in shared.items()}),
        environment=frame(
            [each for each in differences if each["before"] != each["after"]], "key before after"
        ),
        health=pd.concat(health, ignore_index=True),
        synthetic=any(recording.synthetic for recording in recordings),
        on_cpu=any(recording.on_cpu for recording in recordings),
        _changes=judged,
    )
