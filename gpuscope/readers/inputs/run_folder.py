"""Finds the run folder of each trace, however it was reached, and reads what lies beside the traces."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TypeVar

from gpuscope.readers.files.listing import DEEPEST, named_like_trace
from gpuscope.readers.inputs.metrics import ServerMetrics
from gpuscope.readers.inputs.metrics_file import metrics_beside
from gpuscope.readers.inputs.run_file import Runs, read_runs
from gpuscope.readers.inputs.side_tables import TABLE_NAME, read_side_tables
from gpuscope.readers.job.captures import FAR_NS
from gpuscope.readers.job.members import JobFiles, Member
from gpuscope.trace import Finding
from gpuscope.trace.side import Routes, Samples, SideTables, Tenants

T = TypeVar("T", Samples, Tenants, Routes)

# As gpuscope names a run's traces, and as a server does.
_RECORDED = re.compile(r"rank(\d+)\.pt\.trace\.json")
_SERVED = re.compile(r".*\.trace\.json")


@dataclass(frozen=True)
class Beside:
    side: SideTables
    runs: Runs
    findings: list[Finding]
    metrics: ServerMetrics | None = None


def read_beside(job: JobFiles) -> Beside:
    given, listed = {path.resolve() for path in job.listing.paths}, cache(_files)
    # Each rank of a folder would search the same files again.
    home_of = cache(
        lambda folder: _home(folder, [listed(each) for each in (folder, *folder.parents[:DEEPEST])], given)
    )
    homes: dict[Path, list[Member]] = {}
    for member in job.members:
        file = member.claim.files[0]
        # A link may lead to a run's trace, or be a run's trace that is stored elsewhere.
        for place in (file.resolve(), file.parent.resolve() / file.name):
            home = home_of(place.parent)
            if home and not (home == place.parent and _is_stranger(place, listed(home))):
                homes.setdefault(home, []).append(member)
                break
    runs = read_runs(list(homes))
    side, findings = SideTables(), list(runs.findings)
    for home, members in homes.items():
        own, damaged = read_side_tables([home])
        findings += damaged
        owners = {_recorded_rank(member): member for member in reversed(members)}
        routes = {rank: _renumbered(table, owners) for rank, table in own.routes.items()}
        side = SideTables(
            side.samples | _attached(own.samples, owners, "nvml", findings),
            side.tenants | _attached(own.tenants, owners, "processes", findings),
            side.routes | _attached(routes, owners, "routing", findings),
            side.machine_costs or own.machine_costs,
        )
    metrics, unread = metrics_beside(list(homes))
    return Beside(side, runs, findings + unread, metrics)


def _files(folder: Path) -> list[Path]:
    with suppress(OSError):
        return [each for each in folder.iterdir() if not each.name.startswith(".")]
    return []


def _home(start: Path, above: Sequence[list[Path]], given: set[Path]) -> Path | None:
    """`above` has the files of the trace's folder, `start`, and of each above it, nearest first."""
    for folder, files in zip((start, *start.parents), above, strict=False):
        own = folder == start
        # A folder with traces of its own speaks only for those.
        if not own and any(named_like_trace(file) and file.is_file() for file in files):
            return None
        has_notes = folder / "run.json" in files and (own or folder in given or read_runs([folder]).notes)
        if has_notes or any(TABLE_NAME.fullmatch(file.name) for file in files):
            return folder
    return None


def _is_stranger(trace: Path, files: list[Path]) -> bool:
    """Whether it was put among traces that a recorder named."""
    for pattern in (_RECORDED, _SERVED):
        if any(pattern.match(file.name) for file in files):
            return not pattern.match(trace.name)
    return False


def _recorded_rank(member: Member) -> int:
    if named := _RECORDED.match(member.claim.files[0].name):
        return int(named[1])
    return member.rank if member.claim.rank is None else member.claim.rank


def _renumbered(table: Routes, owners: dict[int, Member]) -> Routes:
    ranks = {recorded: member.rank for recorded, member in owners.items()}
    return replace(
        table, placement={at: [ranks.get(r, r) for r in each] for at, each in table.placement.items()}
    )


def _attached(
    tables: dict[int, T], owners: dict[int, Member], kind: str, findings: list[Finding]
) -> dict[int, T]:
    """By the job's ranks, which need not be the folder's."""
    found = {}
    for rank in sorted(tables.keys() & owners.keys()):
        table, window = tables[rank], owners[rank].claim.window
        if window and max(window[0] - int(table.time[-1]), int(table.time[0]) - window[1]) > FAR_NS:
            message = (
                f"Left out rank{rank}.{kind}.parquet, which was recorded at another time than the trace."
            )
            findings.append(Finding("unrelated_side_table", message, "Keep each run in a folder of its own."))
        else:
            found[owners[rank].rank] = table
    return found
