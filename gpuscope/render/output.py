"""The files that `-o` names."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

from gpuscope.errors import REMEDIES, InputError, refuse_empty


def check_output(output: str | PathLike[str], inputs: Iterable[str | PathLike[str]]) -> Path:
    """Refuses a file that is an input, or could be one. An earlier export or report may be replaced."""
    from gpuscope.readers.files.contents import holds_input, is_own_output

    refuse_empty(output=output)
    path = Path(output)
    with _explained(path):
        if not path.is_file() or is_own_output(path):
            return path
        if any(os.path.exists(each) and path.samefile(each) for each in inputs):  # noqa: PTH110  it never raises
            cause = "it is one of the traces being read, or another input"
        elif kind := holds_input(path):
            cause = f"it holds {kind}, which is never overwritten"
        else:
            return path
    raise InputError(path, cause, "Choose another name for -o.")


@contextmanager
def drafted(output: Path) -> Iterator[Path]:
    """Yields a place to write, so that a failure halfway leaves an earlier output as it was."""
    with _explained(output):
        # A rename would put a plain file in the place of a link or a device.
        through = output.is_symlink() or (
            output.exists() and not (output.is_file() and output.stat().st_nlink == 1)
        )
        with tempfile.TemporaryDirectory(dir=None if through else output.parent) as folder:
            yield (draft := Path(folder, output.name or "draft"))
            if through:
                with suppress(BrokenPipeError), draft.open("rb") as source, output.open("wb") as target:
                    shutil.copyfileobj(source, target)
            else:
                draft.replace(output)


@contextmanager
def _explained(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = REMEDIES.get(error.errno, "Choose a file in a folder that exists and can be written.")
        raise InputError(output, f"it cannot be written ({error.strerror})", remedy) from None
