"""A run as a URL says that it was deployed. The library's own run never changes, so tabs are independent."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from gpuscope.dashboards.fields import CORRECTIONS
from gpuscope.dashboards.forms import keywords
from gpuscope.dashboards.library import Library, Run
from gpuscope.deployment.deployment import Deployment
from gpuscope.errors import InputError
from gpuscope.readers.files.listing import config_file
from gpuscope.readers.inputs.options import Options, read_options
from gpuscope.results.analysis import analyze
from gpuscope.results.planning_sources import with_options
from gpuscope.results.recording import job_of
from gpuscope.rules import load_rules

# Each holds an analysis, and shares its traces with the original.
_KEPT = 6
_PAIRINGS = ("paired_with_eager", "unpaired_capture")


def corrected(run: Run, query: Mapping[str, str], library: Library, patience_s: float | None = None) -> Run:
    """After `patience_s` it may not be ready yet. A value that cannot be used is its `error`."""
    if not run.ready:
        return run
    try:
        given = keywords(CORRECTIONS, query, library.files)
    except InputError as error:
        return replace(_unread(run), error=str(error))
    if given.items() <= run.options.items():
        return run
    changed, work = _started(run, library, **given)
    work.join(patience_s)
    return changed


def given_deployment(run: Run, library: Library | None) -> Deployment:
    """What the run's options say, without its trace."""
    return read_options(Options(**run.options), load_rules(library.rules if library else ()))


def _unread(run: Run) -> Run:
    return replace(run, original=run, analysis=None, inspector=None, ready=False, files=(0, 0))


@lru_cache(maxsize=_KEPT)
def _started(
    run: Run, library: Library, eager: Path | None = None, **given: object
) -> tuple[Run, threading.Thread]:
    changed = replace(_unread(run), options={**run.options, **given})

    def correct() -> None:
        with library.explaining(changed):
            said = given_deployment(changed, library)
            if run.analysis is None:
                return changed.hold(None)
            # How an eager trace is paired depends on the layout, so only then are the files read again.
            if eager or ("parallel" in given and run.analysis.health["code"].isin(_PAIRINGS).any()):
                recording = library.reader(changed, eager=eager or run.eager, **changed.options)(run.paths)
            else:
                recording = with_options(run.analysis.recording, said)
                if config := changed.options.get("config"):
                    job_of(recording).check_config(config_file(config))
            return changed.hold(analyze(recording, window=library.window))

    (work := threading.Thread(target=correct, daemon=True)).start()
    return changed, work
