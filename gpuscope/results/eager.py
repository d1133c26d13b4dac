"""Pairs a job's graph replays with an eager trace, and says what came of it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from gpuscope.analysis.eager.pairing import NothingPairedError, Pairing, pair
from gpuscope.analysis.timeline import CallKind
from gpuscope.errors import InputError
from gpuscope.readers.files.source import NoTraceError
from gpuscope.readers.loading import read_file
from gpuscope.replay.job import TracedJob
from gpuscope.trace import Finding, Trace


def with_eager(job: TracedJob, source: Path, files: Sequence[Path], cache: bool) -> TracedJob:
    try:
        return _paired(job, source.name, _pair(job, files, cache, captures_only=False))
    except NothingPairedError as error:
        cause, remedy = error.args
        raise InputError(source, f"it cannot be paired: {cause}", remedy) from None


def with_captures(job: TracedJob, files: Sequence[Path], cache: bool) -> TracedJob:
    """Nobody asked for those that lie in the run's folder, so they never cost the recording."""
    name = files[0].name + f" and {len(files) - 1} more" * (len(files) > 1)
    cause, remedy = "the recording replays no graph", "To read a capture trace, pass it alone."
    try:
        if job.timeline.launched_by(CallKind.GRAPH_LAUNCH).any():
            return _paired(job, name, _pair(job, files, cache, captures_only=True))
    except NothingPairedError as error:
        cause, remedy = error.args
    except InputError as error:
        name, cause, remedy = Path(error.source).name, error.cause, error.remedy
    finding = Finding("unpaired_capture", f"Left out {name}: {cause}.", remedy)
    return replace(job, job_findings=(*job.job_findings, finding))


def _pair(job: TracedJob, files: Sequence[Path], cache: bool, captures_only: bool) -> Pairing:
    layout = job.deployment.parallel.value
    return pair(job.timeline, _read(files, cache), job.rules, captures_only, not layout or layout.dp == 1)


def _read(files: Sequence[Path], cache: bool) -> Iterator[Trace]:
    """One at a time, as an engine may write a hundred."""
    for file in files:
        try:
            yield from read_file(file, cache=cache)
        except NoTraceError:
            if len(files) == 1:
                raise


def _paired(job: TracedJob, name: str, pairing: Pairing) -> TracedJob:
    message = f"Paired {pairing.paired:,} of {pairing.replayed:,} replayed ops with {name}"
    message += f"; {pairing.shaped:,} have shapes." if pairing.shaped else "; none has shapes."
    if pairing.other_batch:
        message += f" Those of {pairing.other_batch:,} are left out, as they may be another batch's."
        remedy = "For them, record it at the batch size of the graph."
    elif not pairing.shaped:
        remedy = "For them, record it with torch.profiler and record_shapes on."
    else:
        remedy = "Times are the replay's own."
    findings = (*job.job_findings, Finding("paired_with_eager", message, remedy))
    return replace(job, timeline=pairing.timeline, job_findings=findings)
