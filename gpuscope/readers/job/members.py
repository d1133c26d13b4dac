"""Makes one job of what the files claim, and says what was left out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuscope.errors import InputError
from gpuscope.readers import foreign
from gpuscope.readers.files.listing import Listing
from gpuscope.readers.files.names import is_front_end, unpacked
from gpuscope.readers.files.source import ArchiveError, NoTraceError, OwnOutputError
from gpuscope.readers.formats import FORMATS
from gpuscope.readers.job import captures
from gpuscope.readers.job.claims import Claim
from gpuscope.readers.job.ranks import absent_ranks, assign_ranks
from gpuscope.readers.wording import count, some
from gpuscope.trace import Finding

_TRACE_NAME = re.compile(r"(\.trace|^(trace[-_.]?)?rank[-_]?\d+)\.json(\.(gz|bz2|xz|zst|zip|tar|tgz))*$")
_RUN_FILE = re.compile(r"(run|interference|metrics)\.json|(requests|rank\d+\.\w+)\.parquet")


@dataclass(frozen=True)
class Account:
    """What came of one group of files, without the events."""

    claims: list[Claim]
    errors: list[InputError]
    copies: dict[Path, Path]


@dataclass(frozen=True)
class Member:
    rank: int
    claim: Claim
    account: int
    place: int  # among that account's claims


@dataclass(frozen=True)
class JobFiles:
    members: list[Member]  # by rank
    findings: list[Finding]
    listing: Listing


def settle(listing: Listing, accounts: Sequence[Account]) -> JobFiles:
    places = {
        id(claim): (number, place)
        for number, account in enumerate(accounts)
        for place, claim in enumerate(account.claims)
    }
    claims = [claim for account in accounts for claim in account.claims]
    errors = [error for account in accounts for error in account.errors]
    skipped = _skipped(listing, errors, claims)
    claims, copies = _without_copies(claims)
    copies |= listing.copies | {copy: kept for account in accounts for copy, kept in account.copies.items()}
    if len(found := captures.separate(claims)) > 1:
        sets = [list(dict.fromkeys(file for claim in each for file in claim.files)) for each in found]
        sets = [files + [copy for copy in copies if _original(copy, copies) in files] for files in sets]
        unranked = any(claim.rank is None for claim in claims)
        others = [Path(error.source) for error in skipped]
        raise captures.refusal(listing.paths, sets, others, unranked, listing.graph_captures)

    findings = [
        Finding("skipped_file", f"Skipped {Path(e.source).name}: {e.cause}.", e.remedy) for e in skipped
    ]
    if copies:
        listed = some([f"{copy.name} (as in {kept.name})" for copy, kept in copies.items()])
        message = f"Left out {count(len(copies), 'file')} whose events are read from another: {listed}."
        findings.append(Finding("second_copy", message, "To read such a file, pass it alone."))
    if listing.unopened:
        message = f"Left out the traces in {some([f'{each.name}/' for each in listing.unopened])}."
        findings.append(Finding("unopened_folder", message, "Pass such a folder by its own name."))
    empty = [claim for claim in claims if claim.window is None and is_front_end(claim.source)]
    if 0 < len(empty) < len(claims):
        claims = [claim for claim in claims if claim not in empty]
        message = f"Left out the front end's empty trace: {some([claim.files[0].name for claim in empty])}."
        findings.append(Finding("host_only_process", message, "vLLM writes none with ignore_frontend set."))
    ranks, about_ranks = assign_ranks(claims)
    members = [Member(rank, claim, *places[id(claim)]) for rank, claim in zip(ranks, claims, strict=True)]
    members.sort(key=lambda member: member.rank)
    return JobFiles(members, [*findings, *about_ranks, *absent_ranks(claims)], listing)


def _without_copies(claims: list[Claim]) -> tuple[list[Claim], dict[Path, Path]]:
    """Of equal traces, the one is kept that knows its rank and has a file to itself."""
    kept: dict[object, list[Claim]] = {}
    copies: dict[Path, Path] = {}
    dropped = set()
    for claim in sorted(claims, key=lambda claim: (claim.rank is None, claim.source.endswith("]"))):
        # Empty traces are all alike, so there the name decides.
        alike = kept.setdefault(claim.content if claim.window else unpacked(Path(claim.source)), [])
        if original := next((each for each in alike if claim.shares_seat(each)), None):
            copies |= dict.fromkeys(claim.files, original.files[0])
            dropped.add(id(claim))
        else:
            alike.append(claim)
    return [claim for claim in claims if id(claim) not in dropped], copies


def _original(file: Path, copies: dict[Path, Path]) -> Path:
    return copies.get(copies[file], copies[file])


def _skipped(listing: Listing, errors: Sequence[InputError], claims: Sequence[Claim]) -> list[InputError]:
    """The errors of files that mattered. If no job is left, raises the most telling one."""
    named = {str(path) for path in listing.paths}
    telling = [error for error in errors if error.source in named or _meant_as_trace(error)]
    # The host's side of a job on another device must not pass for a CPU run.
    unread = [error for error in errors if isinstance(error, foreign.ForeignFormatError)]
    if unread and not any(claim.has_device_work for claim in claims):
        raise unread[0]
    if claims:
        return [
            e
            for e in telling
            if not (isinstance(e, OwnOutputError) or _RUN_FILE.fullmatch(Path(e.source).name))
        ]
    if telling:
        raise telling[0]
    first, remedy = (
        listing.paths[0],
        "Pass the folder that torch.profiler or nsys wrote to, or one trace file.",
    )
    if (first / "interference.json").is_file():
        remedy = "It holds a sharing experiment: pass it to gpuscope interference --from."
    elif archives := [Path(error.source).name for error in errors if isinstance(error, ArchiveError)]:
        remedy = f"Pass an archive by its own name: {some(archives)}."
    elif listing.unopened:
        remedy = f"Pass one of its subfolders: {some([each.name for each in listing.unopened])}."
    raise InputError(first, "no file in the folder is a trace", remedy)


def _meant_as_trace(error: InputError) -> bool:
    name = Path(error.source).name
    if isinstance(error, NoTraceError):
        return bool(_TRACE_NAME.search(name))
    return error.cause != "it is empty" or any(each.ending in name for each in FORMATS)
