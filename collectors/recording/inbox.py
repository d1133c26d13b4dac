"""Where the processes under `gpuscope record` save, and how their files get from there into the run.

Each saves into a folder of its own, as only the whole picture shows which are the workers. `record` moves
the files while it lives, and after that the processes do. Each holds a lock, which ends however it dies.
"""

import fcntl
import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

from gpuscope.collectors.recording.engine_settings import add_config
from gpuscope.collectors.recording.folder import MANIFEST, TRACES, publish, trace_name
from gpuscope.collectors.side_tables import finish_tables
from gpuscope.errors import FULL_DISK, InputError

NOTE = ".saved.json"  # a process writes it last
_HOST, _GUEST, _TURN = ".host", ".guest-", ".turn"
# News: an engine has started; the process of this id is its worker; that process must save now.
ENGINE, WORKER, HURRY = "engine", "worker-", "hurry-"
NO_ROOM = "no-room"  # for a process's trace
_POLL_S = 0.05
_log = logging.getLogger("gpuscope")


class Inbox:
    def __init__(self, staging: Path, host: bool = False) -> None:
        """`staging` is a `Share`'s. The host is `record` itself."""
        self._staging, self._folder, self._host = staging, staging.parents[2], host
        self._presence: IO[bytes] | None = None
        self.traces = 0

    def enter(self) -> None:
        if not self._presence:
            # The others may have left, and removed it.
            self._staging.mkdir(parents=True, exist_ok=True)
            self._presence = _lock(self._staging / (_HOST if self._host else f"{_GUEST}{os.getpid()}"))

    def put(self, save: Callable[[Path], Mapping[str, object]]) -> None:
        self.enter()
        self._staging.mkdir(parents=True, exist_ok=True)  # another may have left just as this one entered
        try:
            folder = Path(tempfile.mkdtemp(prefix=f"process-{os.getpid()}-", dir=self._staging))
            (folder / ".note").write_text(json.dumps(save(folder)))
        except (OSError, InputError) as error:
            # The failed export is gone by the time that `record` looks, and the disk has room again.
            if getattr(error.__cause__ or error, "errno", None) in FULL_DISK:
                self.tell(NO_ROOM)
            raise
        (folder / ".note").rename(folder / NOTE)

    def has_guests(self) -> bool:
        """Whether a process is still recording or saving."""
        return any(map(_is_locked, self._staging.glob(f"{_GUEST}*")))

    def tell(self, news: str) -> None:
        """To the other processes, which ask with `heard`."""
        with suppress(OSError):  # `record` was killed, and the others have left
            (self._staging / f".{news}").touch()

    def heard(self, news: str) -> bool:
        return (self._staging / f".{news}").exists()

    def hurry(self, pid: int, patience_s: float) -> None:
        """If process `pid` is an engine's worker, has it and its peers save now, and waits for them."""
        workers = {file.name.removeprefix(f".{WORKER}") for file in self._staging.glob(f".{WORKER}*")}
        # One that was asked before has had its time. Testing its own lock would cost this process that lock.
        asked = {each for each in workers - {str(os.getpid())} if not self.heard(HURRY + each)}
        if str(pid) not in asked:
            return
        for each in asked:
            self.tell(HURRY + each)
        deadline, locks = time.monotonic() + patience_s, [self._staging / (_GUEST + each) for each in asked]
        while any(map(_is_locked, locks)) and time.monotonic() < deadline:
            time.sleep(_POLL_S)

    def collect(self, final: bool) -> None:
        notes = {note: json.loads(note.read_text()) for note in self._staging.glob(f"*/{NOTE}")}
        # Without steps, the process that did the most is the likeliest worker.
        for note in sorted(notes, key=lambda note: (not notes[note]["stepped"], -_size(note.parent))):
            saved = notes[note]
            # Beside an engine, a process without steps is its client.
            stepless = (saved["full"] or final) and not self.heard(ENGINE)
            if saved["has_work"] and (saved["stepped"] or stepless):
                self._keep(note.parent, saved["rank"])

    def leave(self) -> None:
        """The last to leave removes the inbox, unless a trace could not be moved out of it."""
        presence, self._presence = self._presence, None
        if not presence:
            return
        try:
            with presence, _lock(self._staging / _TURN):
                presence.close()
                if _is_locked(self._staging / _HOST):
                    return
                last = not self.has_guests()
                self.collect(final=last or self._host)
                if last:
                    # Its process was killed, or the disk was full, between the trace and the note.
                    for trace in list(self._staging.glob(f"*/{TRACES}")):
                        if not (trace.parent / NOTE).exists():
                            self._keep(trace.parent, int(trace.name.partition(".")[0].removeprefix("rank")))
                    shutil.rmtree(self._staging.parent, ignore_errors=True)
                    with suppress(OSError):
                        self._staging.parents[1].rmdir()
        except OSError as error:
            _log.warning("gpuscope: a trace could not be moved into the run (%s).", error)

    def _keep(self, source: Path, rank: int) -> None:
        second = (self._folder / trace_name(rank)).exists() and (source / trace_name(rank)).exists()
        wanted = second or not (self._folder / MANIFEST).exists()
        # Each is tried, as the note that `add_config` removes holds the model's path.
        for finish in (finish_tables, partial(add_config, wanted=wanted)):
            try:
                finish(source)
            except (ImportError, OSError, ValueError) as error:
                _log.warning("gpuscope: rank %d lacks side tables or the model's config (%s).", rank, error)
        if second:
            source.rename(aside := self._folder / source.name)
            (aside / NOTE).unlink(missing_ok=True)
            _log.warning("gpuscope: another process was also rank %d. Its run is in %s.", rank, aside)
        else:
            publish(source, self._folder)
            # Only now, so that a move that is cut short is finished by the next to collect.
            (source / NOTE).unlink(missing_ok=True)
            self.traces += 1
            _log.info("gpuscope: saved rank %d.", rank)


def _lock(path: Path) -> IO[bytes]:
    """Until the file is closed. Unlike `flock`, this lock does not pass to a forked child."""
    file = path.open("ab")
    with suppress(OSError):  # on a file system without locks, each process moves what it finds
        fcntl.lockf(file, fcntl.LOCK_EX)
    return file


def _is_locked(path: Path) -> bool:
    """By another process."""
    with suppress(OSError), path.open("rb") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return True
    return False


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())
