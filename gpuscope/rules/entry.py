"""Reads checked values from one table of a rule file, and says where a mistake is."""

import difflib
import functools
import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from gpuscope.errors import InputError
from gpuscope.patterns import Pattern, UserPattern


def suggest(word: str, known: Iterable[str]) -> str:
    options = list(known)
    close = difflib.get_close_matches(word.lower(), options, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Use one of: {', '.join(options)}."


@functools.cache
def _is_built_in(source: str) -> bool:
    return Path(source).is_relative_to(Path(__file__).parent)


@dataclass(frozen=True)
class Entry:
    source: str
    kind: str
    number: int
    values: dict[str, object]

    def fail(self, cause: str, remedy: str) -> NoReturn:
        hints = (self.values.get(key) for key in ("name", "key", "match", "words", "full_name"))
        hint = next((f" ({hint[:40]})" for hint in hints if isinstance(hint, str) and hint), "")
        raise InputError(self.source, f"[[{self.kind}]] number {self.number}{hint} {cause}", remedy)

    def allow(self, *keys: str) -> None:
        for key in self.values:
            self.check("key", key, keys)

    def check(self, what: str, word: str, known: Collection[str]) -> str:
        if word not in known:
            self.fail(f"has the unknown {what} '{word}'", suggest(word, known))
        return word

    def require_any(self, *keys: str) -> None:
        if not any(key in self.values for key in keys):
            self.fail(f"has no {' or '.join(keys)}", "Add it." if len(keys) == 1 else "Add one of them.")

    def text(self, key: str) -> str | None:
        value = self.values.get(key)
        if value is None or (isinstance(value, str) and value.strip()):
            return value
        self.fail(f"has {key} = {value!r}", f"Give {key} some text, in quotes.")

    def required_text(self, key: str) -> str:
        self.require_any(key)
        return self.text(key) or ""

    def choice(self, key: str, known: Collection[str]) -> str | None:
        word = self.text(key)
        return word and self.check(key, word, known)

    def words(self, key: str) -> list[str]:
        value = self.values.get(key, [])
        if isinstance(value, list) and all(isinstance(word, str) for word in value):
            return value
        self.fail(f"has {key} = {value!r}", f'Write a list of words: {key} = ["...", "..."].')

    def positive(self, key: str) -> float | None:
        value = self.values.get(key)
        if value is None:
            return None
        if isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf:
            return value
        self.fail(f"has {key} = {value!r}", "Give a number above zero, without quotes, or leave it out.")

    def whole(self, key: str) -> int | None:
        value = self.positive(key)
        if value is not None and value != int(value):
            self.fail(f"has {key} = {value}", "Give a whole number.")
        return None if value is None else int(value)

    def guarded(self, pattern: re.Pattern[str]) -> Pattern:
        if _is_built_in(self.source):
            return pattern
        return UserPattern(pattern, f"{self.source}, [[{self.kind}]] number {self.number}")

    def pattern(self, key: str, from_word_start: bool = False) -> Pattern | None:
        """A pattern for lower-case text. One that spans lines is verbose."""
        text = self.text(key)
        if text is None:
            return None
        if "\b" in text:
            self.fail(f"has a backspace in {key}", "Put it in single quotes, so that \\b reaches the regex.")
        # IGNORECASE makes a search several times slower, and only capitals need it.
        flags = re.NOFLAG if text == text.lower() else re.IGNORECASE
        verbose = "\n" in text
        if from_word_start:
            # In a verbose pattern the line break ends a final comment.
            text = f"\\b(?=\\w)(?:{text}\n)" if verbose else f"\\b(?=\\w)(?:{text})"
        try:
            return self.guarded(re.compile(text, flags | (re.VERBOSE if verbose else re.NOFLAG)))
        except (re.error, OverflowError) as error:
            self.fail(
                f"has a {key} that is not a regular expression: {error}",
                "Put a backslash before any ( ) [ ] * + ? that is meant literally.",
            )
