"""Tells which traces were recorded together, and how to name each such set."""

import fnmatch
import glob
import itertools
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuscope.errors import InputError
from gpuscope.readers.files.names import capture_id, labels, written_at
from gpuscope.readers.job.claims import Claim, differ
from gpuscope.readers.wording import count, some

# Servers that are told one after the other to profile start this close; no program restarts so fast.
_TOGETHER_NS = 10**9
# Beyond this, neither a late start nor the error of a host's clock is likely.
FAR_NS = 60 * 10**9
# A request reaches the decode worker only when the prefill worker is done. No engine restarts so fast.
_HANDOVER_NS = 5 * 10**9
_DAY_NS, _UNIX_TIME_NS = 86_400 * 10**9, 10**18
_MOST_LISTED = 4


class SeveralCapturesError(InputError):
    """`captures` has the files of each, oldest first, under a path or a pattern that names them."""

    captures: dict[str, list[Path]]


@dataclass(frozen=True, eq=False)
class _File:
    """A file's processes, or one process's stages. They stay together."""

    claims: list[Claim]
    window: tuple[int, int] | None
    labels: dict[str, str]

    def gap(self, other: "_File") -> int:
        """Negative where they overlap."""
        if self.window is None or other.window is None:
            return 0
        return max(self.window[0], other.window[0]) - min(self.window[1], other.window[1])

    def unlike(self, other: "_File") -> set[str]:
        return {kind for kind, value in self.labels.items() if differ(value, other.labels.get(kind))}


def separate(claims: Sequence[Claim]) -> list[list[Claim]]:
    """One list for each capture, oldest first."""
    files = _files(claims)
    pairs = [] if _plainly_together(files) else list(itertools.combinations(files, 2))
    if not (apart := [(first, second) for first, second in pairs if _files_apart(first, second)]):
        return [list(claims)]
    rivals: dict[_File, set[_File]] = {file: set() for file in files}
    for first, second in apart:
        rivals[first].add(second)
        rivals[second].add(first)
    # The likeliest pairs are joined first, unless that would bring rivals together.
    capture = {file: {file} for file in files}
    for first, second in sorted(pairs, key=lambda pair: _distance(*pair)):
        mine, theirs = capture[first], capture[second]
        if mine is not theirs and not any(rivals[file] & theirs for file in mine):
            mine |= theirs
            capture |= dict.fromkeys(theirs, mine)
    found: dict[int, list[Claim]] = {}
    for file in files:
        found.setdefault(id(capture[file]), []).extend(file.claims)
    return sorted(found.values(), key=lambda each: min((c.window[0] for c in each if c.window), default=0))


def refusal(
    paths: Sequence[Path],
    captures: Sequence[list[Path]],
    others: Sequence[Path],
    unranked: bool,
    graph_captures: Sequence[Path] = (),
) -> InputError:
    """`others` are the remaining files, which a pattern may take in at no harm."""
    every = [file for files in captures for file in files]
    picks = {_pick(files, [each for each in every if each not in files]): files for files in captures}
    listed = [f"{pick} ({count(len(files), 'file')})" for pick, files in picks.items()]
    pairing = "".join(
        f" To pair the graphs' capture, add --eager {shlex.quote(str(file))}." for file in graph_captures[:1]
    )
    error = SeveralCapturesError(
        some([str(path) for path in paths]),
        f"that is {len(captures)} separate recordings, and not one job",
        f"Pass one of them: {some(listed, _MOST_LISTED)}. gpuscope diff compares two, and gpuscope dashboard "
        "opens them all."
        + " If they are ranks of one job, name them rank0, rank1 and so on." * unranked
        + pairing,
    )
    error.captures = {pick: [*files, *others] for pick, files in picks.items()}
    return error


def _files(claims: Sequence[Claim]) -> list[_File]:
    grouped: dict[tuple[Path, ...], list[Claim]] = {}
    for claim in claims:
        grouped.setdefault(claim.files, []).append(claim)
    paths = [files[0].absolute() for files in grouped]
    root = os.path.commonpath([path.parent for path in paths])
    files = []
    for path, own in zip(paths, grouped.values(), strict=True):
        times = [time for claim in own for time in claim.window or ()] or written_at(path.name)
        window = (min(times), max(times)) if times else None
        said = labels(str(path.relative_to(root)))
        if len(own[0].files) > 1:
            said.pop("phase", None)
        files.append(_File(own, window, said))
        ranked = [claim for claim in own if claim.rank is not None and claim.window]
        for first, second in itertools.combinations(ranked, 2):
            if first.rank == second.rank and _files_apart(
                *(_File([c], c.window, {}) for c in (first, second))
            ):
                cause = f"it joins two recordings of rank {first.rank}"
                raise InputError(own[0].files[0], cause, "Pass the files of one of them.")
    return files


def _plainly_together(files: Sequence[_File]) -> bool:
    """As in the usual job, which is spared a look at every pair of its ranks."""
    ranks = [claim.rank for file in files for claim in file.claims]
    windows = [file.window for file in files if file.window]
    widest_gap = max((w[0] for w in windows), default=0) - min((w[1] for w in windows), default=0)
    sides = {file.labels.get("side") for file in files} - {None}
    return len(set(ranks) - {None}) == len(ranks) and widest_gap <= FAR_NS and len(sides) < 2


def _files_apart(first: _File, second: _File) -> bool:
    gap, unlike = first.gap(second), first.unlike(second)
    return "side" in unlike or any(
        _apart(one, other, gap, unlike)
        for one in first.claims
        for other in second.claims
        if one.window and other.window
    )


def _apart(one: Claim, other: Claim, gap: int, unlike: set[str]) -> bool:
    """`unlike` are the kinds of label in which their paths differ."""
    if not one.shares_seat(other):
        # Two hosts' clocks may be far apart, so the gap alone proves nothing.
        dated = all(each.window and each.window[0] > _UNIX_TIME_NS for each in (one, other))
        return gap > FAR_NS and (
            (dated and gap > _DAY_NS)
            or (one.host is not None and one.host == other.host)
            or differ(one.world_size, other.world_size)
            or (differ(capture_id(one.source), capture_id(other.source)) and not differ(one.host, other.host))
        )
    if one.has_device_work != other.has_device_work:  # as a server's front end and its worker
        return gap > (FAR_NS if None in (one.rank, other.rank) else _TOGETHER_NS)
    if one.is_other_process(other):
        return gap > (_HANDOVER_NS if "phase" in unlike else _TOGETHER_NS)
    # Excerpts of one process's prefill and decode may overlap, but then their kernels take turns.
    if (
        "phase" in unlike
        and one.bulk
        and other.bulk
        and max(one.bulk[0], other.bulk[0]) > min(one.bulk[1], other.bulk[1])
    ):
        unlike = unlike - {"phase"}
    # One process is not profiled twice at once. But containers repeat process ids, so names count too.
    # Without host events, only a common origin shows that the overlap is an accident.
    same_origin = one.window and other.window and one.window[0] == other.window[0]
    return gap > 0 or (not unlike and bool((one.threads and other.threads) or same_origin))


def _distance(first: _File, second: _File) -> tuple[int, ...]:
    one, other = (file.claims[0] for file in (first, second))
    names = [re.sub(r"\d+", "", claim.files[0].name) for claim in (one, other)]
    starts = [file.window[0] for file in (first, second) if file.window]
    gap = first.gap(second)
    return (
        len(starts) < 2,
        gap > FAR_NS,
        gap > 0,
        one.files[0].parent != other.files[0].parent,
        capture_id(one.source) != capture_id(other.source),
        names[0] != names[1],
        max(starts, default=0) - min(starts, default=0),
    )


def _pick(files: list[Path], rivals: list[Path]) -> str:
    """Shell words for these files and none of the rivals: their folder, a pattern, or else each of them."""
    if len({file.is_absolute() for file in files}) == 1:
        folder = Path(os.path.commonpath([file.parent for file in files]))
        if not any(rival.absolute().is_relative_to(folder.absolute()) for rival in rivals):
            return shlex.quote(str(folder))
        stem = Path(glob.escape(str(folder)), *"*" * (len(files[0].relative_to(folder).parts) - 1))
        for shared in _shared_parts([file.name for file in files]) if len(files) > 1 else ():
            pattern = str(stem / f"*{glob.escape(shared)}*")
            if fnmatch.filter(map(str, (*files, *rivals)), pattern) == [str(file) for file in files]:
                return shlex.quote(pattern)
    return shlex.join(map(str, files))


def _shared_parts(names: list[str]) -> list[str]:
    """Text that all the names hold, from the start of a word or a number. Longest first."""
    found: list[str] = []
    for start in (word.start() for word in re.finditer(r"[^\W\d_]+|\d+", names[0])):
        parts = (names[0][start:end] for end in range(len(names[0]), start, -1))
        found += itertools.islice((part for part in parts if all(part in name for name in names)), 1)
    return sorted(found, key=len, reverse=True)
