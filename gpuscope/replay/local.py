"""Runs the per-rank work on this machine.

Threads share out large traces. Small ones are read and built mostly under the GIL, so many of those are
shared with helper processes, which run this module. Traces stay there; only their models come back.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from gpuscope import readers
from gpuscope.preloading import preload
from gpuscope.readers.cache import answers
from gpuscope.readers.files.listing import Listing
from gpuscope.readers.job.members import Account, JobFiles
from gpuscope.threads import WORTH_A_THREAD, cores, thread_map

if TYPE_CHECKING:
    from gpuscope.readers.inputs.run_folder import Beside
    from gpuscope.replay.job import TracedRank
    from gpuscope.rules import Rules
    from gpuscope.side_format import MachineCosts

# A helper takes about as long to start as this many small traces take to build.
_TRACES_A_PROCESS = 32
_MOST_PROCESSES = 8

Seat = tuple[int, int, int]  # a trace's group within a share, its place in that group, and its rank


class _Share:
    """The groups of files that one process reads, and then builds the ranks of."""

    def read(
        self, groups: list[list[Path]], cache: bool, done: Callable[[int], None] = lambda files: None
    ) -> list[Account]:
        self._readings = readers.read_groups(groups, cache, done)
        return [reading.account for reading in self._readings]

    def without_gpu(self, seats: list[Seat]) -> bool:
        from gpuscope.analysis.cpu import could_be_cpu_run

        self._traces = [
            readers.with_rank(self._readings[at].traces[place], rank) for at, place, rank in seats
        ]
        del self._readings
        return all(map(could_be_cpu_run, self._traces))

    def build(self, rules: "Rules", on_cpu: bool, measured: "MachineCosts | None") -> list["TracedRank"]:
        from gpuscope.replay.job import build_rank

        traces, self._traces = self._traces, []
        rows = max((len(trace.ops) + len(trace.calls) + len(trace.spans) for trace in traces), default=0)
        most = 8 if rows >= WORTH_A_THREAD else 1
        return thread_map(lambda trace: build_rank(trace, rules, on_cpu, measured), traces, most)


def build_here(
    paths: Sequence[str | PathLike[str]],
    rules: Callable[[], "Rules"],
    cache: bool,
    progress: Callable[[int, int], None] | None,
) -> tuple[JobFiles, "Beside", list["TracedRank"]]:
    """`rules` is called while the files are read."""
    listing = readers.list_files(paths)
    processes = min(cores(), _MOST_PROCESSES, len(listing.files) // _TRACES_A_PROCESS)
    if processes > 1 and not any(map(readers.is_large, listing.files)):
        # Whatever stopped a helper either does not stop this process, or is explained by it.
        with suppress(EOFError, OSError), ExitStack() as stack:
            helpers = [stack.enter_context(_helper()) for _ in range(processes - 1)]
            return _build(listing, helpers, rules, cache, progress)
    return _build(listing, [], rules, cache, progress)


def _build(
    listing: Listing,
    helpers: Sequence[Any],
    rules: Callable[[], "Rules"],
    cache: bool,
    progress: Callable[[int, int], None] | None,
) -> tuple[JobFiles, "Beside", list["TracedRank"]]:
    own, groups = _Share(), readers.group_stages(listing.files)
    shares: list[list[list[Path]]] = [[] for _ in range(len(helpers) + 1)]
    places = []  # of each group: its share, and its place in that
    for number, group in enumerate(groups):
        share = max(number - _TRACES_A_PROCESS, 0) % len(shares)  # this process has a head start
        places.append((share, len(shares[share])))
        shares[share].append(list(group))

    def ask(method: str, arguments: Sequence[tuple[Any, ...]], *own_too: Any) -> list[Any]:
        """Each share's answer to its own arguments."""
        for helper, theirs in zip(helpers, arguments[1:], strict=True):
            helper.send((method, theirs))
        return [getattr(own, method)(*arguments[0], *own_too), *(helper.recv() for helper in helpers)]

    def done(files: int) -> None:
        if progress:  # the helpers are taken to keep pace
            progress(files * len(listing.files) // own_files, len(listing.files))

    own_files = sum(map(len, shares[0]))
    with ThreadPoolExecutor(1) as pool:
        prepared = pool.submit(preload, then=rules)
        read = ask("read", [(share, cache) for share in shares], done)
        accounts = [read[share][place] for share, place in places]
        # A helper noted its errors only in its own process.
        answers.note_unread(error for each in accounts for error in each.errors)
        job_files = readers.settle(listing, accounts)
        ruleset = prepared.result()
    from gpuscope.readers.inputs.run_folder import read_beside

    beside = read_beside(job_files)
    seats: list[list[Seat]] = [[] for _ in shares]
    for member in job_files.members:
        share, place = places[member.account]
        seats[share].append((place, member.place, member.rank))
    on_cpu = all(ask("without_gpu", [(each,) for each in seats]))
    built = list(map(iter, ask("build", [(ruleset, on_cpu, beside.side.machine_costs)] * len(shares))))
    return job_files, beside, [next(built[places[member.account][0]]) for member in job_files.members]


@contextmanager
def _helper() -> Iterator[Any]:
    from gpuscope.workers import spawn

    # A relative entry, such as a notebook's "", would now mean whatever folder the user has moved to.
    path = [each for each in sys.path if isinstance(each, str) and Path(each).is_absolute()]
    # A helper is killed, so it cannot remove its own temporary files.
    with TemporaryDirectory(prefix="gpuscope-", ignore_cleanup_errors=True) as scratch:
        variables = {"PYTHONPATH": os.pathsep.join(path), "TMPDIR": scratch, "OPENBLAS_NUM_THREADS": "1"}
        process, connection = spawn(__name__, os.environ | variables, subprocess.DEVNULL)
        with process, connection:
            try:
                yield connection
            finally:
                process.kill()


def _help() -> None:
    import gc

    from gpuscope.workers import parent_connection

    gc.set_threshold(500_000)
    import_module("gpuscope.replay.job")  # now, since the parent would wait for it later
    share, parent = _Share(), parent_connection()
    while True:
        method, arguments = parent.recv()
        parent.send(getattr(share, method)(*arguments))


if __name__ == "__main__":
    _help()
