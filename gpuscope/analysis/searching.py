"""Searches many names for one pattern."""

import re
from collections.abc import Iterator, Sequence

from gpuscope.patterns import Pattern

# Below this, importing pyarrow costs more than it saves.
_MANY = 3000
_LOOKAROUND = re.compile(r"\(\?<?[=!][^()]*\)")


def search_all(pattern: Pattern, names: Sequence[str]) -> Iterator[tuple[int, re.Match[str]]]:
    """The place of each name that it finds, and the match. A built-in pattern must keep to RE2's syntax."""
    built_in = isinstance(pattern, re.Pattern)
    for place in _sieve(pattern.pattern, names) if built_in and len(names) >= _MANY else range(len(names)):
        if match := pattern.search(names[place]):
            yield place, match


def _sieve(pattern: str, names: Sequence[str]) -> list[int]:
    """Those that it may find. RE2 is many times as quick, but has no lookaround, and only ASCII in `\\w`."""
    import pyarrow as pa
    import pyarrow.compute as pc

    texts, loose = pa.array(names, pa.large_string()), _LOOKAROUND.sub("", pattern)
    found = pc.match_substring_regex(texts, f"(?im){loose}")
    places: list[int] = pc.indices_nonzero(pc.or_(found, pc.invert(pc.string_is_ascii(texts)))).to_pylist()
    return places
