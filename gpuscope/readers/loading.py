"""Reads a file, a process or a whole job."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from os import PathLike
from pathlib import Path

from gpuscope.errors import InputError
from gpuscope.readers.cache import answers, cached
from gpuscope.readers.files.listing import group_stages, list_files
from gpuscope.readers.files.names import unpacked
from gpuscope.readers.files.unpacking import unpacking
from gpuscope.readers.job.claims import Claim
from gpuscope.readers.job.members import Account, JobFiles, settle
from gpuscope.readers.job.stages import join
from gpuscope.readers.parsing import parse
from gpuscope.threads import cores
from gpuscope.trace import Trace
from gpuscope.trace.run import Run

_LARGE_BYTES = 1 << 20


@dataclass(frozen=True)
class Reading:
    """What came of one group of files."""

    traces: list[Trace]  # one for each of the account's claims
    account: Account


def read_file(path: str | PathLike[str], *, cache: bool = True) -> list[Trace]:
    """One trace for each process in the file."""
    try:
        return cached(Path(path), parse) if cache else parse(Path(path))
    except InputError as error:
        answers.note_unread([error])
        raise


def read_group(files: Sequence[Path], *, cache: bool = True) -> Reading:
    """Read one of `group_stages`' groups. A file that cannot be used does not cost the others."""
    traces, errors, copies = [], [], {}
    claims: list[Claim] = []
    for file in files:
        try:
            found = read_file(file, cache=cache)
        except InputError as error:
            errors.append(error.with_traceback(None))
            continue
        own = [Claim.of(trace, (file,)) for trace in found]
        twins = (each for each in claims if unpacked(each.files[0]) == unpacked(file))
        if original := next((each for each in twins if [each.content] == [c.content for c in own]), None):
            copies[file] = original.files[0]
        else:
            traces += found
            claims += own
    if len(claims) > 1 and all(_are_stages(*pair) for pair in combinations(claims, 2)):
        traces = [join(traces)]
        claims = [Claim.of(traces[0], tuple(claim.files[0] for claim in claims))]
    return Reading(traces, Account(claims, errors, copies))


def _are_stages(one: Claim, other: Claim) -> bool:
    """A prefill and a decode server that are given one id write such names too."""
    distinct = unpacked(one.files[0]) != unpacked(other.files[0])
    return distinct and one.rank == other.rank and not one.is_other_process(other)


def load(paths: Sequence[str | PathLike[str]], *, cache: bool = True) -> Run:
    """Read files and folders as one job."""
    with unpacking() as copies:
        job, traces = read_job(copies.of(paths), cache and not copies.containers)
        named = tuple(replace(trace, source=copies.named(trace.source)) for trace in traces)
        return Run(named, copies.findings(job.findings))


def read_job(paths: Sequence[str | PathLike[str]], cache: bool) -> tuple[JobFiles, list[Trace]]:
    """With a trace for each member."""
    listing = list_files(paths)
    readings = read_groups(group_stages(listing.files), cache)
    job = settle(listing, [reading.account for reading in readings])
    return job, [with_rank(readings[each.account].traces[each.place], each.rank) for each in job.members]


def read_groups(
    groups: Sequence[Sequence[Path]], cache: bool, done: Callable[[int], None] = lambda files: None
) -> list[Reading]:
    """`done` is told how many files are."""
    done(files := 0)
    large = any(is_large(file) for group in groups for file in group)
    pool = ThreadPoolExecutor(min(cores(), 8) if large else 1, "gpuscope-read")
    try:
        sizes = {pool.submit(read_group, each, cache=cache): len(each) for each in groups}
        for future in as_completed(sizes):
            done(files := files + sizes[future])
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return [future.result() for future in sizes]


def is_large(file: Path) -> bool:
    """Small files are read mostly under the GIL, where more threads only get in each other's way."""
    with suppress(OSError):  # reading it will explain
        return file.stat().st_size >= _LARGE_BYTES
    return False


def with_rank(trace: Trace, rank: int) -> Trace:
    """A moved trace's messages still count ranks its own way, so its claim is kept."""
    moved = {} if trace.rank in (None, rank) else {"claimed_rank": str(trace.rank)}
    return replace(trace, rank=rank, environment=trace.environment | moved)
