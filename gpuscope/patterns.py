"""Regular expressions that a user wrote. One that backtracks without end is refused, and does not hang."""

import re
import time
from collections.abc import Callable

from gpuscope.errors import InputError

_MOST_S = 2.0
# Each search earns this much, so that a sound pattern can search any number of names of any length.
_EARNED_S, _EARNED_PER_CHARACTER_S = 1e-3, 2e-5
# To `re`, a brace that opens no repeat is itself, as in `{default arg#1}`. To `regex` it may allow typos.
_PLAIN_BRACE = re.compile(r"(\\N\{|\\.)|\{(?![0-9]+\}|[0-9]*,[0-9]*\})", re.DOTALL)


class UserPattern:
    """Stands in for `compiled`. `source` is where the user gave it."""

    def __init__(self, compiled: re.Pattern[str], source: str) -> None:
        import regex  # unlike `re`, it can give up

        self.pattern, self.flags, self.source = compiled.pattern, compiled.flags, source
        flags = sum(getattr(regex, flag.name or "") for flag in re.RegexFlag(compiled.flags))
        text = _PLAIN_BRACE.sub(lambda found: found[1] or r"\{", compiled.pattern)
        try:
            self._compiled, self._left_s = regex.compile(text, flags), _MOST_S
        except regex.error as error:
            raise re.error(error.msg) from None

    def search(self, text: str) -> re.Match[str] | None:
        return self._within_time(self._compiled.search, text)

    def match(self, text: str) -> re.Match[str] | None:
        return self._within_time(self._compiled.match, text)

    def _within_time(self, find: Callable[..., re.Match[str] | None], text: str) -> re.Match[str] | None:
        allowed_s = self._left_s + _EARNED_S + _EARNED_PER_CHARACTER_S * len(text)
        start = time.thread_time()
        try:
            found = find(text, timeout=allowed_s)
        except TimeoutError:
            self._left_s = _MOST_S
            raise InputError(
                self.source,
                f"the pattern takes too long to search '{text[:60]}{'...' * (len(text) > 60)}'",
                r"Simplify its repeats, above all one inside another: write \w+gemm for (\w+_?)+gemm.",
            ) from None
        self._left_s = min(max(allowed_s - (time.thread_time() - start), 0), _MOST_S)
        return found


Pattern = re.Pattern[str] | UserPattern
