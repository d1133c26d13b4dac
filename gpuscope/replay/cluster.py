"""Runs the per-rank work on a Dask cluster. Traces stay there; only their models come back."""

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any

from gpuscope import readers
from gpuscope.analysis.cpu import could_be_cpu_run
from gpuscope.errors import InputError, missing_extra
from gpuscope.readers import Reading
from gpuscope.readers.files.listing import Listing, expanded
from gpuscope.readers.inputs.run_folder import Beside, read_beside
from gpuscope.readers.job.members import Account, JobFiles
from gpuscope.replay.job import TracedRank, build_rank
from gpuscope.rules import Rules
from gpuscope.side_format import MachineCosts

_CONNECT_S = _WORKERS_S = 10


class _Sealed:
    """Keeps Dask from searching the rules for tasks."""

    def __init__(self, rules: Rules, measured: MachineCosts | None) -> None:
        self.rules, self.measured = rules, measured


def build_on_cluster(
    address: str,
    paths: Sequence[str | PathLike[str]],
    rules: Rules,
    cache: bool,
    progress: Callable[[int, int], None] | None,
) -> tuple[JobFiles, Beside, list[TracedRank]]:
    source = f"--scheduler {address}"
    try:
        import distributed
    except ImportError:
        raise missing_extra(source, "Dask", "dask") from None
    # Workers have working folders of their own.
    listing = readers.list_files([path.absolute() for path in expanded(paths)])
    try:
        client = distributed.Client(address, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        remedy = "Start one with `dask scheduler`, and pass the address that it prints."
        raise InputError(source, f"no scheduler answers there ({error})", remedy) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_WORKERS_S)
            return _run(client, listing, rules, cache, progress or (lambda done, total: None))
        except TimeoutError:
            raise InputError(source, "the cluster has no workers", f"Run: dask worker {address}") from None
        except distributed.KilledWorker:
            remedy = "Give the workers more memory, or fewer threads each."
            raise InputError(source, "several workers died on the same trace", remedy) from None


def _run(
    client: Any, listing: Listing, rules: Rules, cache: bool, progress: Callable[[int, int], None]
) -> tuple[JobFiles, Beside, list[TracedRank]]:
    from distributed import as_completed

    groups = readers.group_stages(listing.files)
    readings = client.map(readers.read_group, groups, cache=cache, pure=False)
    # A trace's rank depends on what the others claim, so the claims come back first.
    pending, total, done = client.map(_account, readings), sum(map(len, groups)), 0
    sizes = dict(zip(pending, map(len, groups), strict=True))
    progress(done, total)
    for future in as_completed(pending, loop=client.loop):
        progress(done := done + sizes[future], total)
    job_files = readers.settle(listing, client.gather(pending))
    beside = read_beside(job_files)
    seats = [(readings[member.account], member.place, member.rank) for member in job_files.members]
    on_cpu = all(client.gather([client.submit(_without_gpu, reading, place) for reading, place, _ in seats]))
    shared = client.submit(_same, _Sealed(rules, beside.side.machine_costs), pure=False)
    models = [client.submit(_job, *seat, shared, on_cpu, pure=False) for seat in seats]
    return job_files, beside, client.gather(models)


def _same(sealed: _Sealed) -> _Sealed:
    return sealed


def _account(reading: Reading) -> Account:
    return reading.account


def _without_gpu(reading: Reading, index: int) -> bool:
    return could_be_cpu_run(reading.traces[index])


def _job(reading: Reading, index: int, rank: int, sealed: _Sealed, on_cpu: bool) -> TracedRank:
    return build_rank(readers.with_rank(reading.traces[index], rank), sealed.rules, on_cpu, sealed.measured)
