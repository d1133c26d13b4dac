"""From paths to a recording."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from gpuscope import readers
from gpuscope.errors import InputError, refuse_empty
from gpuscope.readers.notes import read_notes
from gpuscope.readers.side import read_side_tables
from gpuscope.rules import load_rules
from gpuscope.threads import cores

if TYPE_CHECKING:
    from gpuscope.results.recording import Recording

Paths = str | PathLike[str] | Sequence[str | PathLike[str]]


def load(
    paths: Paths,
    *,
    rules: Paths = (),
    cache: bool = True,
    scheduler: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> "Recording":
    """Read a trace, a folder of ranks, or several of either as one job.

    `rules` are TOML files that extend the built-in ones. `scheduler` is the address of a Dask
    cluster that can see the files. `progress` is told how many files are done, and of how many.
    """
    sources, rules = _listed(paths), _listed(rules)
    refuse_empty(paths=sources, rules=rules)
    ruleset = load_rules(rules)
    if not sources:
        raise InputError("gpuscope.load", "no path was given", "Pass a trace file or a folder of ranks.")
    side, damaged = read_side_tables(sources)
    if scheduler:
        from gpuscope.results.cluster import model_on_cluster

        ranks, findings = model_on_cluster(scheduler, sources, ruleset, side.calibration, cache, progress)
    else:
        with ThreadPoolExecutor(min(cores(), 8)) as pool:
            # Scanning releases the GIL, so pandas can be imported meanwhile.
            imported = pool.submit(import_module, "gpuscope.results.recording")
            run = readers.load(sources, cache=cache, progress=progress)
            imported.result()
            from gpuscope.analysis.cpu import could_be_cpu_run
            from gpuscope.replay.model import model_rank

            on_cpu = all(map(could_be_cpu_run, run.traces))
            ranks = list(
                pool.map(lambda trace: model_rank(trace, ruleset, on_cpu, side.calibration), run.traces)
            )
            findings = list(run.findings)
            del run

    from gpuscope.replay.model import model_job
    from gpuscope.results.recording import Recording

    notes, doubts = read_notes(sources)
    model = model_job(ranks, ruleset, [*findings, *doubts, *damaged], side)
    inputs = (
        *(Path(each.timeline.processes[rank].source) for each in ranks for rank in each.timeline.processes),
        *map(Path, rules),
    )
    return Recording(", ".join(map(str, sources)), model, notes, inputs)


def recorded(source: "Paths | Recording") -> "Recording":
    return load(source) if isinstance(source, str | PathLike | Sequence) else source


def _listed(paths: Paths) -> list[str | PathLike[str]]:
    return [paths] if isinstance(paths, str | PathLike) else list(paths)
