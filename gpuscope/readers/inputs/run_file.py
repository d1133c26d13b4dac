"""The one reader of a run folder's run.json."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from gpuscope.deployment.deployment import Deployment, agreed
from gpuscope.deployment.facts import Source
from gpuscope.errors import InputError
from gpuscope.readers.inputs.run_settings import Workload, deployment_in, workload_in
from gpuscope.trace import Finding

FORMAT = 1
_LARGEST_BYTES = 16 * 2**20
_NOTABLE_WAIT = 0.1


@dataclass(frozen=True)
class Runs:
    """What the run.json files of one job's folders say."""

    notes: dict[str, str]  # the environment and settings, as text
    deployment: Deployment
    workload: Workload | None
    findings: list[Finding]


def read_runs(folders: Sequence[str | PathLike[str]]) -> Runs:
    """A run.json that cannot be used costs only its own contents."""
    notes: dict[str, str] = {}
    runs, parts, findings = [], [], []
    for file in (Path(folder, "run.json") for folder in folders):
        if file.is_file():
            try:
                run = _read(file)
                notes |= _flatten(run["environment"], "") | _flatten(run["settings"], "")
            except (OSError, ValueError, RecursionError) as error:
                message = f"{file} could not be read ({error}), so the run's settings are unknown."
                remedy = "Restore the file, or upgrade gpuscope if a newer one wrote it."
                findings.append(Finding("unreadable_run_file", message, remedy))
                continue
            runs.append(run)
            parts.append(deployment_in(run).over(_saved_model(file.parent, run, findings)))
            if type(core_wait := run.get("core_wait")) is float and _NOTABLE_WAIT <= core_wait <= 1:
                findings.append(_short_of_cores(core_wait))
    return Runs(notes, agreed(parts), workload_in(runs[0]) if runs else None, findings)


def _saved_model(folder: Path, run: dict[str, Any], findings: list[Finding]) -> Deployment:
    """The config.json that `record --server` saves."""
    if "engine" in run["environment"] and (file := folder / "config.json").exists():
        from gpuscope.readers.inputs.configs import read_config

        try:
            return Deployment.of_model(read_config(file), Source.CONFIG)
        except InputError as error:
            message = f"{file} could not be used ({error.cause}), so the model is unknown."
            findings.append(Finding("unreadable_run_file", message, "Restore the file, or give --config."))
    return Deployment()


def _short_of_cores(share: float) -> Finding:
    message = (
        f"The program waited for a free core for {share:.0%} of the recording. "
        "Those waits look like slow ops and host stalls, and so inflate the gain of removing them."
    )
    return Finding("short_of_cores", message, "Record again on idle cores, or give it more of them.")


def _read(file: Path) -> dict[str, Any]:
    if file.stat().st_size > _LARGEST_BYTES:
        raise ValueError("it is too large")
    run = json.loads(file.read_bytes())
    if not isinstance(run, dict) or run.get("format") != FORMAT or run["format"] is True:
        raise ValueError(f"its format is not {FORMAT}")
    parts = {key: run.get(key) or {} for key in ("environment", "settings")}
    if not all(isinstance(part, dict) for part in parts.values()):
        raise ValueError("its environment or settings are not an object")
    return run | parts


def _flatten(value: object, prefix: str) -> dict[str, str]:
    if isinstance(value, dict):
        return {k: v for key, each in value.items() for k, v in _flatten(each, f"{prefix}{key}.").items()}
    return {} if value is None else {prefix[:-1]: value if isinstance(value, str) else json.dumps(value)}
