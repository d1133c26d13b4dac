"""The folder of a recorded run. It appears whole or not at all, and never replaces an earlier run."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from gpuscope.errors import FULL_DISK, REMEDIES, InputError

FORMAT = 1
MANIFEST = "run.json"
TRACES = "rank*.json.gz"
_STAGING = ".recording"
_POLL_S = 0.05


def trace_name(rank: int) -> str:
    return f"rank{rank}.pt.trace.json.gz"


def write_manifest(folder: Path, fields: Mapping[str, object]) -> None:
    (folder / MANIFEST).write_text(json.dumps({"format": FORMAT, **fields}, indent=1) + "\n")


def publish(source: Path, folder: Path) -> None:
    """Of a file that every rank writes, the first stays.

    The others are linked before the trace moves, so wherever a kill leaves the trace, they lie beside it.
    """
    for file in sorted(source.iterdir(), key=lambda file: file.match(TRACES)):
        target = folder / file.name
        if file.is_file() and not file.name.startswith(".") and not target.exists():
            if not file.match(TRACES):
                with suppress(OSError):  # not every file system has links
                    target.hardlink_to(file)
            if not target.exists():
                file.rename(target)


@contextmanager
def new_run(folder: Path) -> Iterator[Path]:
    """Claims `folder` and yields a place to write. Its files move into `folder` if the block succeeds."""
    staging = folder / _STAGING
    try:
        existed = folder.exists()
        if existed and any(folder.iterdir()):
            raise _taken(folder)
        folder.mkdir(parents=True, exist_ok=True)
        # Only one of two runs started together can make this.
        staging.mkdir()
    except OSError as error:
        raise _unwritable(folder, error) from error
    try:
        yield staging.absolute()
        # The manifest goes last, so that whoever finds it finds the rest.
        for file in sorted(staging.iterdir(), key=lambda file: file.name == MANIFEST):
            file.rename(folder / file.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if not existed:
            with suppress(OSError):
                folder.rmdir()


class Share:
    """One rank's claim on a run's folder. Ranks agree through the folder alone, and none blocks another."""

    def __init__(self, folder: Path, job: str = "alone", rank: int = 0, ranks: int = 1) -> None:
        # The program may change its directory while it is recorded.
        self.folder, self._ranks = folder.absolute(), ranks
        self._claims = self.folder / _STAGING / job
        self.staging = self._claims / f"rank{rank}"
        try:
            self._made = not folder.exists()
            folder.mkdir(parents=True, exist_ok=True)
            names = {entry.name for entry in folder.iterdir()}
            # Only the ranks of this job may have been here, and they left claims.
            if names - {_STAGING} and not self._claims.is_dir():
                raise _taken(folder)
            if _STAGING in names and any(each != self._claims for each in self._claims.parent.iterdir()):
                raise FileExistsError
            self.staging.mkdir(parents=True)
        except FileExistsError as error:
            if not folder.is_dir():
                raise _unwritable(folder, error) from error
            cause = "belongs to a run that is being recorded or was cut short, and a run is never overwritten"
            raise InputError(folder, cause, "Name a new folder.") from None
        except OSError as error:
            raise _unwritable(folder, error) from error

    def publish(self, source: Path) -> None:
        publish(source, self.folder)

    def release(self) -> None:
        """The last rank to leave removes the claims, and the folder too if nothing was saved."""
        with suppress(OSError):
            self.staging.with_suffix(".done").touch()
            if self._count("*.done") >= self._ranks:
                shutil.rmtree(self._claims.parent, ignore_errors=True)
                self.remove_if_empty()

    def remove_if_empty(self) -> None:
        """Only a folder that this claim made."""
        if self._made:
            with suppress(OSError):
                self.folder.rmdir()

    def await_peers(self, arrival_s: float, finish_s: float) -> None:
        """Waits briefly for ranks that may never record, and longer for those that are recording."""
        began = time.monotonic()
        while self.staging.is_dir() and (done := self._count("*.done")) < self._ranks:
            recording = self._count("rank*[0-9]") > done
            if time.monotonic() - began > (finish_s if recording else arrival_s):
                return
            time.sleep(_POLL_S)

    def _count(self, pattern: str) -> int:
        try:
            return len(list(self._claims.glob(pattern)))
        except OSError:  # the last rank is removing them
            return self._ranks


def is_full(folder: Path) -> bool:
    """By a trial write, since a quota does not show in the free space."""
    try:
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(os.urandom(1 << 16))
    except OSError as error:
        return error.errno in FULL_DISK
    return False


def disk_is_full(folder: Path, loss: str) -> InputError:
    return InputError(folder, f"the disk is full, so {loss}", "Free some space, or use another disk.")


def _taken(folder: Path) -> InputError:
    return InputError(folder, "already holds files, and a run is never overwritten", "Name a new folder.")


def _unwritable(folder: Path, error: OSError) -> InputError:
    remedy = REMEDIES.get(error.errno, "Name a new folder that you can write to.")
    return InputError(folder, f"cannot be written ({error.strerror})", remedy)
