"""How far prefill stalls decode in a trace of a serving engine."""

from dataclasses import dataclass, replace

import numpy as np

from gpuscope.analysis.arrays import run_starts
from gpuscope.analysis.timeline import PHASES, Phase
from gpuscope.analysis.window import Window
from gpuscope.replay.job import TracedJob
from gpuscope.serving.disaggregation import (
    Estimate,
    on_replicas,
    on_single_gpus,
    stalls_ns,
    under_assumed_load,
)
from gpuscope.serving.from_trace import steps_to_fit
from gpuscope.serving.steps import WorkerSteps
from gpuscope.serving.trace_and_model import fit_with_model, system_of
from gpuscope.units import count

_SERVING = {Phase.PREFILL, Phase.DECODE, Phase.MIXED}
# Fewer steps than this say little about the mix of the phases.
_LEAST_PREFILLS, _LEAST_DECODES = 3, 8


@dataclass(frozen=True)
class AssumedLoad:
    requests: int  # that decode at once on a worker
    input_tokens: int
    output_tokens: int


@dataclass(frozen=True, eq=False)
class Stalls:
    """Shares are of the steps' critical path. If the steps are too few, `missing` says what to record."""

    prefill_steps: int  # mixed ones too
    decode_steps: int
    expert_traffic_ns: int | None  # None where no rows travel to experts
    expert_traffic_share: float | None
    stall_ns: int | None = None
    stall_share: float | None = None
    longest_stall_ns: int | None = None
    missing: str | None = None
    replicas: Estimate | None = None  # workers of this size, some for each phase
    single_gpus: Estimate | None = None  # these GPUs apart, if one can hold the model
    assumed_load: AssumedLoad | None = None  # on which `replicas` rests, if the steps show none


def serves(window: Window) -> bool:
    return not window.whole and bool(_SERVING & window.phases.keys())


def find_stalls(job: TracedJob, window: Window, steps: WorkerSteps) -> Stalls:
    length, traffic = max(steps.ns.sum(), 1), int(steps.expert_traffic_ns.sum())
    found = Stalls(
        int(steps.prefills.sum()),
        int(steps.decodes.sum()),
        traffic or None,
        float(traffic / length) if traffic else None,
        missing=_missing(window, steps),
    )
    if found.prefill_steps and found.decode_steps:
        stalls = stalls_ns(steps)
        # Prefill steps back to back are one wait, but a mixed step hands out tokens.
        waits = np.add.reduceat(stalls, np.flatnonzero(run_starts(steps.batch == 0) | (steps.batch != 0)))
        total = int(stalls.sum())
        found = replace(
            found, stall_ns=total, stall_share=float(total / length), longest_stall_ns=int(waits.max())
        )
    if found.missing or not _interleaved(steps):
        found = _with_assumed_load(found, job, window, steps)
    if found.missing or found.assumed_load:
        return found
    single = on_single_gpus(steps) if steps.data_parallel else None
    return replace(found, replicas=on_replicas(steps), single_gpus=single)


def _interleaved(steps: WorkerSteps) -> bool:
    """Whether a prompt came while others decoded. A benchmark of one batch has all its prompts first."""
    return bool((steps.prefills & np.logical_or.accumulate(steps.decodes)).any())


def _with_assumed_load(found: Stalls, job: TracedJob, window: Window, steps: WorkerSteps) -> Stalls:
    system = system_of(job, steps) if job.timed and job.legible else None
    modelled = system and fit_with_model(WorkerSteps.joined(steps_to_fit(job, window, steps)), system)
    if not modelled:
        return found
    load = AssumedLoad(round(modelled.batch), round(modelled.prompt), round(modelled.output))
    return replace(found, replicas=under_assumed_load(modelled), assumed_load=load)


def _missing(window: Window, steps: WorkerSteps) -> str | None:
    prefills, decodes = int((steps.prefills & (steps.length > 1)).sum()), int(steps.decodes.sum())
    all_steps = window.timeline.steps
    if prefills >= _LEAST_PREFILLS and decodes >= _LEAST_DECODES:
        return None
    if not steps.prefills.any() and not decodes:
        return "No step mark gives a token count. Record with the engine's own profiler, in a recent release."
    if steps.prefills.any() and not prefills:
        return (
            "Each prefill step had one new token a request. Record prompts that are not in the prefix cache."
        )
    lacking = PHASES.index(Phase.DECODE if prefills else Phase.PREFILL)
    if not (prefills and decodes) and (all_steps.phase[all_steps.rank != window.lead] == lacking).any():
        return "Prefill and decode were recorded apart, so nothing shows one stalling the other."
    return (
        f"{count(prefills, 'prefill step')} and {count(decodes, 'decode step')} do not show how the phases "
        "mix. Record a few hundred steps while requests arrive."
    )
