"""From paths to a recording."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuscope.errors import InputError, refuse_empty, refuse_stdin_twice
from gpuscope.readers.files.listing import config_file, list_files
from gpuscope.readers.files.unpacking import label, unpacking
from gpuscope.readers.inputs.metrics_file import metrics_alone
from gpuscope.replay.local import build_here

if TYPE_CHECKING:
    from gpuscope.deployment.deployment import Deployment
    from gpuscope.results.recording import Recording
    from gpuscope.rules import Rules

Paths = str | PathLike[str] | Sequence[str | PathLike[str]]


def load(
    paths: Paths,
    *,
    config: str | PathLike[str] | None = None,
    gpu: str | None = None,
    engine: str | None = None,
    parallel: str | None = None,
    precision: str | None = None,
    kv_precision: str | None = None,
    context: int | None = None,
    eager: str | PathLike[str] | None = None,
    rules: Paths = (),
    cache: bool = True,
    scheduler: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> "Recording":
    """Read a trace, a folder of ranks, or several of either as one job. Separate recordings are refused.

    A zip or tar archive stands for the folder that it holds, and "-" for standard input.
    The arguments from `config` to `context` say what was deployed, as the options of those names do.
    `eager` is an eager or graph-capture trace of the same model, or a folder of them. It gives the ops
    inside graphs their operators, shapes and frames.
    `rules` are TOML files that extend the built-in ones. `scheduler` is the address of a Dask
    cluster that can see the files. `progress` is told how many files are done, and of how many.
    """
    sources, rules = _listed(paths), _listed(rules)
    refuse_empty(paths=sources, rules=rules, eager=[eager])
    refuse_stdin_twice(sources, eager)
    if not sources:
        raise InputError("gpuscope.load", "no path was given", "Pass a trace file or a folder of ranks.")
    options = (config, gpu, engine, parallel, precision, kv_precision, context)
    settings = functools.cache(lambda: _settings(rules, options))
    if rules or any(each is not None for each in options):
        settings()  # a mistake shows before the reading; with none possible, they are loaded during it
    with unpacking() as copies:
        own, paired = copies.of(sources), None if eager is None else copies.of_one(eager)
        if not copies.containers:
            return _read(sources, eager, config, rules, settings, cache, scheduler, progress)
        if scheduler and copies.holds(*own):
            cause = "a cluster's workers cannot see its temporary copy"
            raise InputError(
                label(copies.containers[0]), cause, "Unpack it where they can, or omit --scheduler."
            )
        # No later look could find a temporary copy's entry in the cache.
        read = _read(own, paired, config, rules, settings, False, scheduler, progress)
        from gpuscope.results.recording import files_of, job_of

        job = replace(job_of(read), job_findings=copies.findings(job_of(read).job_findings))
        inputs = (*files_of(read), *(each.absolute() for each in copies.containers))
        kept = tuple(each for each in inputs if not copies.holds(each))
        return replace(read, source=", ".join(map(label, sources)), _job=job, _inputs=kept)


def _settings(rules: Sequence[str | PathLike[str]], options: tuple[Any, ...]) -> tuple["Rules", "Deployment"]:
    from gpuscope.readers.inputs.options import Options, read_options
    from gpuscope.rules import load_rules

    ruleset = load_rules(rules)
    return ruleset, read_options(Options(*options), ruleset)


def _read(
    sources: Sequence[str | PathLike[str]],
    eager: str | PathLike[str] | None,
    config: str | PathLike[str] | None,
    rules: Sequence[str | PathLike[str]],
    settings: Callable[[], tuple["Rules", "Deployment"]],
    cache: bool,
    scheduler: str | None,
    progress: Callable[[int, int], None] | None,
) -> "Recording":
    if len(sources) == 1 and (metrics := metrics_alone(Path(sources[0]))):
        from gpuscope.results.metrics_only import without_traces

        ruleset, given = settings()
        return without_traces(Path(sources[0]), metrics, given, ruleset)
    eager_files = []
    if eager is not None:
        listing = list_files([eager])
        eager_files = listing.files + listing.graph_captures
    if scheduler:
        from gpuscope.replay.cluster import build_on_cluster

        job_files, beside, ranks = build_on_cluster(scheduler, sources, settings()[0], cache, progress)
    else:
        job_files, beside, ranks = build_here(sources, lambda: settings()[0], cache, progress)
    ruleset, given = settings()

    from gpuscope.replay.job import build_job
    from gpuscope.results.recording import Recording

    handed_over = (ranks.pop(0) for _ in range(len(ranks)))
    job = build_job(handed_over, ruleset, [*job_files.findings, *beside.findings], beside.side)
    job = replace(job, said=given.over(beside.runs.deployment))
    inputs = (*(file for member in job_files.members for file in member.claim.files), *map(Path, rules))
    captures = job_files.listing.graph_captures
    inputs += (*eager_files, *captures)
    if eager is not None or captures:
        from gpuscope.results.eager import with_captures, with_eager

        job = (
            with_eager(job, Path(eager), eager_files, cache) if eager else with_captures(job, captures, cache)
        )
    if config is not None:
        inputs += (config_file(config),)
        job.check_config(inputs[-1])
    return Recording(
        ", ".join(map(str, sources)),
        job,
        beside.runs.notes,
        tuple(file.absolute() for file in inputs),
        beside.runs.workload,
        _metrics=beside.metrics,
    )


def recorded(source: "Paths | Recording") -> "Recording":
    return load(source) if isinstance(source, str | PathLike | Sequence) else source


def _listed(paths: Paths) -> list[str | PathLike[str]]:
    return [paths] if isinstance(paths, str | PathLike) else list(paths)
