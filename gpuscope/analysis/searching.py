"""Searches many names for many patterns."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gpuscope.patterns import Pattern
from gpuscope.trace import Ints

# Below this, importing pyarrow costs more than it saves.
_MANY = 3000
_LOOKAROUND = re.compile(r"\(\?<?[=!][^()]*\)")


class Names:
    """Patterns see them in lower case. A built-in pattern must keep to RE2's syntax, but for lookaround."""

    def __init__(self, names: Sequence[str]) -> None:
        self.lower = [name.lower() for name in names]

    def found_by(self, pattern: Pattern, places: Ints) -> Ints:
        """Those of `places`, which ascend, whose names it finds."""
        sure = places[:0]
        if isinstance(pattern, re.Pattern) and len(self.lower) >= _MANY:
            sure, places = self._sieved(pattern.pattern, places)
        rest = [place for place in places.tolist() if pattern.search(self.lower[place])]
        return np.sort(np.concatenate((sure, np.array(rest, sure.dtype))))

    def _sieved(self, pattern: str, places: Ints) -> tuple[Ints, Ints]:
        """The sure and the doubtful. RE2 is far quicker, but has no lookaround, and only an ASCII `\\w`."""
        import pyarrow.compute as pc

        texts, loose = self._arrow, _LOOKAROUND.sub("", pattern)
        texts = texts if len(places) == len(texts) else texts.take(places)
        found = pc.match_substring_regex(texts, f"(?im){loose}").to_numpy(zero_copy_only=False)
        sure = found & self._ascii[places] & (loose == pattern)
        return places[sure], places[(found | ~self._ascii[places]) & ~sure]

    @cached_property
    def _arrow(self) -> Any:
        import pyarrow as pa

        return pa.array(self.lower, pa.large_string())

    @cached_property
    def _ascii(self) -> Any:
        return np.array([name.isascii() for name in self.lower])
