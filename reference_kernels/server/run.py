"""The front door: run the server, with or without recording it."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from gpuscope.collectors.recording.folder import new_run, write_manifest
from gpuscope.errors import InputError
from gpuscope.reference_kernels.server.job import Job, RankResult, plan_job
from gpuscope.reference_kernels.server.launch import launch
from gpuscope.reference_kernels.server.metrics import request_table, summarise, tokens_by_request
from gpuscope.reference_kernels.server.settings import Settings

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Run:
    """The contents of `run.json` and of `requests.parquet`."""

    manifest: dict[str, Any]
    requests: pd.DataFrame


def _quiet(message: str) -> None:
    """Drops a progress message."""


def record(
    folder: str | Path, settings: Settings | None = None, progress: Progress = _quiet, *, stacks: bool = False
) -> Run:
    """Serves under the profiler, and leaves a run in `folder`. With no settings, the default workload."""
    folder, settings = Path(folder), settings or Settings()
    with new_run(folder) as staging:
        job = replace(plan_job(settings), trace_folder=staging, stacks=stacks)
        [results] = launch([job], progress)
        steps = max(len(results[rank].steps) for rank in job.pools[-1].ranks)
        if settings.skip_steps and steps <= settings.skip_steps:
            raise InputError(
                "--skip-steps", f"the run ended after {steps} steps", "Skip fewer, or add requests."
            )
        run = _describe(job, results, f"-o {shlex.quote(folder.absolute().name)} {settings.options()}")
        try:
            run.requests.to_parquet(staging / "requests.parquet", index=False)
            write_manifest(staging, run.manifest)
        except OSError as error:
            raise InputError(folder, f"cannot be written ({error})", "Check its free space.") from error
    return run


def measure(variants: Sequence[Settings], progress: Progress = _quiet) -> list[Run]:
    """Serves each variant in turn with no profiler, on one set of processes."""
    jobs = [plan_job(settings) for settings in variants]
    return [
        _describe(job, results, settings.options())
        for settings, job, results in zip(variants, jobs, launch(jobs, progress), strict=True)
    ]


def time_in_turns(before: Settings, after: Settings, pairs: int) -> list[tuple[float, float]]:
    """For each pair of runs, both sides' mean step in ns, with no profiler.

    The sides take turns at going first, so that a drift in the machine's speed favours neither.
    """
    jobs = [plan_job(settings) for settings in (before, after)]
    order = [(pair, side) for pair in range(pairs) for side in ((0, 1), (1, 0))[pair % 2]]
    results = launch([jobs[side] for _, side in order], _quiet)
    means = {
        (pair, side): fmean(ns for _, ns in ranks[0].steps)
        for (pair, side), ranks in zip(order, results, strict=True)
    }
    return [(means[pair, 0], means[pair, 1]) for pair in range(pairs)]


def _describe(job: Job, results: list[RankResult], options: str) -> Run:
    tokens = tokens_by_request(job, results)
    table = request_table(job, tokens)
    manifest = {
        "command": f"gpuscope workload {options}".strip(),
        "device": job.settings.device,
        "profiled": job.trace_folder is not None,
        "core_wait": max((each.core_wait for each in results if each.core_wait is not None), default=None),
        "start_unix_ns": results[0].start_unix_ns,
        "settings": job.settings.shareable(),
        "model": asdict(job.shape),
        "pools": [
            {"duty": pool.duty, "ranks": list(pool.ranks), "expert_parallel": pool.expert_ranks > 1}
            for pool in job.pools
        ],
        "environment": results[0].environment,
        "summary": summarise(job, results, tokens, table),
    }
    return Run(manifest, table)
