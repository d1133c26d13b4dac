"""A recording that holds an engine's metrics and no trace."""

from dataclasses import replace
from pathlib import Path

from gpuscope.deployment.deployment import Deployment
from gpuscope.readers.inputs.metrics import ServerMetrics
from gpuscope.readers.inputs.metrics_file import NAME
from gpuscope.readers.inputs.run_file import read_runs
from gpuscope.replay.job import build_job, build_rank
from gpuscope.results.recording import Recording
from gpuscope.rules import Rules
from gpuscope.trace import Trace


def without_traces(path: Path, metrics: ServerMetrics, given: Deployment, rules: Rules) -> Recording:
    """An empty trace stands in, so that every frame of the recording is there, with no rows."""
    file = path / NAME if path.is_dir() else path
    runs = read_runs([file.parent] if file.name == NAME else [])
    job = build_job([build_rank(Trace(str(path), [], rank=0), rules)], rules)
    job = replace(job, said=given.over(runs.deployment), job_findings=tuple(runs.findings))
    return Recording(str(path), job, runs.notes, (file.absolute(),), _metrics=metrics, _traced=False)
