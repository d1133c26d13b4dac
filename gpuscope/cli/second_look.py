"""Repeats a command's answer for as long as nothing that it came from has changed."""

import functools
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, TextIO, TypeVar, cast

from gpuscope.cli.startup import one_blas_thread

Command = TypeVar("Command", bound=Callable[..., None])

# By these rich chooses its colours and width.
_TERMINAL = ("TERM", "COLORTERM", "NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "UNICODE_VERSION")


class _Copying:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.written: list[str] = []

    def write(self, words: str) -> int:
        self.written.append(words)
        return self._stream.write(words)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def remembered(command: Command) -> Command:
    """For a command that does nothing but print. One that fails is not remembered."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        if options["no_cache"] or options["scheduler"]:
            return command(**options)
        one_blas_thread()
        from gpuscope.readers.cache import answers
        from gpuscope.readers.files.listing import config_file

        # A model's weights are never read, and may lie on a slow disk.
        read = options | {"config": (config := options.get("config")) and config_file(config)}
        values = [each for value in read.values() for each in (value if isinstance(value, list) else [value])]
        paths = [each for each in values if isinstance(each, Path)]
        question = repr((command.__name__, sorted(options.items()), _screen()))
        key = answers.answer_key(question, paths)
        if key and (answer := answers.recall(key)) is not None:
            return print(answer, end="", flush=True)
        answers.incomplete.clear()
        with redirect_stdout(cast(TextIO, output := _Copying(sys.stdout))):
            command(**options)
        if key and not answers.incomplete.is_set() and key == answers.answer_key(question, paths):
            answers.remember(key, "".join(output.written))
        return None

    return cast(Command, run)


def _screen() -> object:
    width = sys.stdout.isatty() and shutil.get_terminal_size().columns
    return width, sys.stdout.encoding, [os.environ.get(name) for name in _TERMINAL]
