"""What `plan` takes from recordings."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from gpuscope.analysis.timeline import Phase
from gpuscope.deployment.deployment import Deployment
from gpuscope.readers.job.captures import SeveralCapturesError
from gpuscope.results.recording import Recording, job_of, predictor_for, prefills_of, workload_of
from gpuscope.serving.planner.evidence import Evidence, from_trace

_FITTED: WeakKeyDictionary[Recording, Evidence] = WeakKeyDictionary()


def read_phases(read: Callable[[Any], Recording], source: Any) -> Recording:
    """One recording, or one of prefill and one of decode. Those are no job, but their steps fit together."""
    try:
        return read(source)
    except SeveralCapturesError as error:
        if len(error.captures) > 2:
            raise
        if both := paired(*map(read, error.captures.values())):
            return both
        raise


def paired(first: Recording, second: Recording) -> Recording | None:
    """None unless one is of decode and the other of prefill, on the same ranks and GPU."""
    if any(first.environment.get(key) != second.environment.get(key) for key in ("ranks", "gpu")):
        return None
    for decodes, prefills in ((first, second), (second, first)):
        if _main_phase(decodes) is Phase.DECODE and _main_phase(prefills) in (Phase.PREFILL, Phase.MIXED):
            return replace(decodes, _prefills=prefills)
    return None


def _main_phase(recording: Recording) -> Phase | None:
    return next(iter(predictor_for(recording, "steps").window.phases), None)


def with_options(recording: Recording, given: Deployment) -> Recording:
    """As if it had been loaded with them."""
    if given == Deployment():
        return recording
    job, prefills = job_of(recording), prefills_of(recording)
    job = replace(job, said=given.over(job.said))
    return replace(recording, _job=job, _prefills=prefills and with_options(prefills, given))


def evidence_in(recording: Recording) -> Evidence:
    if recording not in _FITTED:
        own, other = predictor_for(recording, "steps"), prefills_of(recording)
        prefills = predictor_for(other, "steps") if other else None
        _FITTED[recording] = from_trace(recording.source, own, prefills, workload_of(recording))
    return _FITTED[recording]
