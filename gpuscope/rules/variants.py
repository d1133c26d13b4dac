"""Tells apart the kernels whose short names are the same, such as the instances of one template."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import chain, count
from os.path import commonprefix

DISTINCT_WIDTH = 60
_LONGEST_VARIANT = 36
_WORD = re.compile(r"[^\W_]+")
_LONGEST_WORD = 20
_SYLLABLE = re.compile(r"[A-Z][a-z]+\d*|[a-z]+|\d+|\w")
_LAMBDA_NUMBER = re.compile(r"#(\d+)")
_SAYS_NOTHING = frozenset({"void", "const", "kernel", "at", "native", "c10", "std", "operator", "lambda"})


def distinct_names(short: Mapping[str, str]) -> dict[str, str]:
    """From each full name's short one, a name of its own: `fill<float>` and `fill<long>`.

    The brackets hold the words at which the full names part. A name that is alone stays as it is.
    """
    families = defaultdict(list)
    for full in sorted(short):
        families[short[full]].append(full)
    names = {family[0]: name for name, family in families.items() if len(family) == 1}
    taken = set(names.values())
    for name, family in families.items():
        if len(family) == 1:
            continue
        room = min(max(DISTINCT_WIDTH - len(name) - 2, 8), _LONGEST_VARIANT)
        numbers = count(2)
        for full, words in _partings(family):
            variant = words = _fit(words, room)
            while f"{name}<{variant}>" in taken:
                number = f"#{next(numbers)}"
                variant = words[: room - len(number)] + number
            names[full] = f"{name}<{variant}>"
            taken.add(names[full])
    return names


def _partings(family: list[str]) -> Iterator[tuple[str, str]]:
    """Each name, with its word at every fork on the way to it in the tree of the family's words."""
    in_piece = cache(_words)  # the names of a family share nearly all of their arguments
    shared = max(commonprefix(family).rfind(", "), 0)  # noqa: RUF071 - no fork lies in these arguments

    def split(full: str) -> list[str]:
        """A lambda's number says less than the types after it, so it comes last."""
        pieces = _LAMBDA_NUMBER.sub("", full).split(", ")
        return [*chain.from_iterable(map(in_piece, pieces)), *_LAMBDA_NUMBER.findall(full)]

    words = {full: split(full[shared:]) for full in family}
    forks: list[tuple[list[str], tuple[str, ...]]] = [(family, ())]
    while forks:
        members, path = forks.pop()
        if len(members) == 1:
            yield members[0], ",".join(filter(None, path))
            continue
        first, last = min(words[full] for full in members), max(words[full] for full in members)
        if first == last:
            yield from ((full, ",".join(filter(None, path))) for full in members)
            continue
        place = next(at for at, word in enumerate(last) if first[at : at + 1] != [word])
        branches = defaultdict(list)
        for full in members:
            branches["".join(words[full][place : place + 1])].append(full)
        forks += [(branch, (*path, word)) for word, branch in branches.items()]


def _words(text: str) -> list[str]:
    words = []
    for word in _WORD.findall(text):
        words += _SYLLABLE.findall(word) if len(word) > _LONGEST_WORD else [word]
    return [word for word in words if word not in _SAYS_NOTHING]


def _fit(words: str, room: int) -> str:
    """The last fork parts a name from its nearest neighbour, so the end stays."""
    return words if len(words) <= room else f"{words[: room // 3]}..{words[room // 3 + 2 - room :]}"
