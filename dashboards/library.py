"""The runs that a dashboard may show. A browser names one by its name, and never by a path."""

import logging
import os
import re
import shlex
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from gpuscope.dashboards.timeline.inspection import Inspector
from gpuscope.errors import InputError
from gpuscope.interference.summary import Interference, read_interference
from gpuscope.readers.files.listing import expanded, find_files
from gpuscope.readers.files.unpacking import container, label
from gpuscope.readers.inputs.interference import FILE
from gpuscope.readers.job.captures import SeveralCapturesError
from gpuscope.results.analysis import Analysis, analyze
from gpuscope.results.loading import load
from gpuscope.results.planning_sources import paired
from gpuscope.results.recording import Recording
from gpuscope.samples import samples

Reader = Callable[[Sequence[Path]], Recording]

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Run:
    """A job's traces, a sharing experiment, or benchmark tables to plan from."""

    name: str
    paths: Sequence[Path] = ()
    sample: bool = False
    benchmarks: Sequence[Path] = ()
    options: Mapping[str, Any] = field(default_factory=dict)  # what was deployed, as `plan` takes it
    plan_options: dict[str, Any] = field(default_factory=dict)  # the command line's others, for `plan`
    eager: Path | None = None  # the command line's
    dropped_in: Path | None = None  # the folder of the copies, which the page does not show
    analysis: Analysis | None = None
    inspector: Inspector | None = None  # None if there is no device work
    interference: Interference | None = None
    ready: bool = False
    error: str | None = None
    files: tuple[int, int] | None = None  # while it is being read: how many are done, and of how many
    other_phase: "Run | None" = None  # where prefill and decode were recorded apart, and opened together
    original: "Run | None" = None  # where this is that run with a URL's corrections

    @classmethod
    def of(cls, analysis: Analysis) -> Self:
        run = cls(name_of([Path(each) for each in analysis.recording.source.split(", ")]))
        run.hold(analysis)
        return run

    @property
    def first_view(self) -> str:
        if self.analysis or not self.ready:
            return "overview"
        return "sharing" if self.interference else "layouts"

    def read(self, reader: Reader, window: str) -> Self:
        plain = [path for path in self.paths if not container(path)]  # the reader unpacks the others
        files = find_files(plain) if plain or not self.paths else []
        experiments = [file for file in files if file.name == FILE]
        self.interference = read_interference(experiments[0]) if experiments else None
        traces = not experiments or any(file.name not in (FILE, "run.json") for file in files)
        self.hold(analyze(reader(self.paths), window=window) if traces else None)
        return self

    def parts(self, error: SeveralCapturesError) -> list["Run"]:
        """A run for each of the separate recordings among its files."""
        runs = []
        for pick, files in error.captures.items():
            named = [Path(word) for word in shlex.split(pick)]
            hidden = self.dropped_in and named[0].is_dir()
            runs.append(replace(self, name=name_of(files if hidden else named).strip("*-_."), paths=files))
        return runs

    def hold(self, analysis: Analysis | None) -> None:
        self.inspector = Inspector(analysis) if analysis and analysis.total else None
        self.analysis, self.ready = analysis, True


@dataclass(eq=False)
class Library:
    runs: dict[str, Run] = field(default_factory=dict)
    window: str = "steps"
    rules: Sequence[Path] = ()
    cache: bool = True
    successors: dict[str, Run] = field(default_factory=dict)  # for the name of a run that was parted
    files: dict[str, Path] = field(default_factory=dict)  # what a field may name, such as a config
    folder: Path | None = None  # of the uploads, which no page shows
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @cached_property
    def blank(self) -> Run:
        """For a plan from a config and a GPU, or from benchmark results that a browser sends."""
        return Run("No trace", plan_options={"rules": self.rules}, ready=True)

    def find(self, name: str | None) -> Run | None:
        """With no name, the first on the command line. An upload never takes the start page's place."""
        if name is None:
            return next((run for run in self.runs.values() if not (run.sample or run.dropped_in)), None)
        return self.successors.get(name) or self.runs.get(
            name, self.blank if name == self.blank.name else None
        )

    def add(self, run: Run) -> str:
        """Runs go by name, so that links outlive the server."""
        with self._lock:
            name, copies = run.name, 1
            while run.name in self.runs or run.name in (*self.successors, self.blank.name):
                copies += 1
                run.name = f"{name} ({copies})"
            self.runs = {**self.runs, run.name: run}  # other threads may be going through the old one
        return run.name

    def remove(self, run: Run) -> None:
        """An upload's files go with the last run that has them."""
        with self._lock:
            self.runs = {name: each for name, each in self.runs.items() if each is not run}
            self.successors = {name: each for name, each in self.successors.items() if each is not run}
            if run.other_phase:
                run.other_phase.other_phase = None
            if run.dropped_in and all(each.dropped_in != run.dropped_in for each in self.runs.values()):
                shutil.rmtree(run.dropped_in, ignore_errors=True)

    def add_file(self, path: Path) -> str:
        """The name by which a field may ask for it."""
        with self._lock:
            name, copies = name_of([path]), 1
            while self.files.setdefault(name, path) != path:
                copies += 1
                name = f"{name_of([path])} ({copies})"
        return name

    def without_folder(self, words: str) -> str:
        """With each uploaded file called by its name alone."""
        if self.folder is None or str(self.folder) not in words:
            return words
        return re.sub(rf"{re.escape(str(self.folder))}/\w+(/\d+)?(/|\b)", "", words)

    def add_paths(self, paths: Sequence[Path], reader: Reader) -> None:
        """Reads them now, so that bad input is refused at once."""
        paths = list(dict.fromkeys(expanded(paths)))
        files = [path for path in paths if not _is_whole(path) and path.name != FILE]
        whole = []
        for group in (files if path in files else [path] for path in paths if path not in files[1:]):
            try:
                whole.append(run := Run(name_of(group), group).read(reader, self.window))
                self.add(run)
            except SeveralCapturesError as error:
                for part in (parts := Run(name_of(group), group).parts(error)):
                    self.add(part.read(reader, self.window))
                _pair(parts)
        # Two folders are more often a before and an after, each of which is planned from its own steps.
        if all(run.analysis and len(run.analysis.by_phase) == 1 for run in whole):
            _pair(whole)

    def add_samples(self) -> None:
        given = {path.resolve() for run in self.runs.values() for path in run.paths}
        for name, folder in samples().items():
            if folder.resolve() not in given:
                self.add(Run(name, [folder], sample=True))

    def open(self, run: Run) -> None:
        """Starts to read it, unless that has been done."""
        with self._lock:
            if not run.ready and run.files is None:
                run.files = (0, 0)
                threading.Thread(target=self._read, args=(run,), daemon=True).start()

    def reader(self, run: Run, **options: Any) -> Reader:
        """Reads as the command line does, and tells `run` how far it is."""

        def progress(done: int, total: int) -> None:
            run.files = (done, total)

        # A dropped file is deleted when the server ends, and no copy should outlive it.
        cache = self.cache and not run.dropped_in and options.get("eager") in (None, run.eager)
        return lambda paths: load(paths, rules=self.rules, cache=cache, progress=progress, **options)

    @contextmanager
    def explaining(self, run: Run) -> Iterator[None]:
        """For work in the background: whatever goes wrong becomes the run's error."""
        try:
            yield
        except InputError as error:
            run.error = self.without_folder(str(error))
        except Exception as error:  # noqa: BLE001  or the page would wait for ever
            _log.exception("Reading %r failed", run.name)
            run.error = f"{run.name}: {type(error).__name__} while reading. The terminal has the details."

    def _read(self, run: Run) -> None:
        with self.explaining(run):
            try:
                run.read(self.reader(run), self.window)
            except SeveralCapturesError as error:
                self._part(run, run.parts(error))

    def _part(self, whole: Run, parts: list[Run]) -> None:
        """The page that waits for the whole goes on to the first part, once there is another to compare."""
        for part in parts:
            self.add(part)
        for part in parts:
            self._read(part)
        _pair(parts)
        self.successors[whole.name] = parts[0]
        self.remove(whole)


def _is_whole(path: Path) -> bool:
    """A folder is a run of its own, and so is an archive."""
    return path.is_dir() or container(path) == path


def _pair(runs: Sequence[Run]) -> None:
    """A recording of prefill and one of decode are two runs, but one plan."""
    recordings = [run.analysis.recording for run in runs if run.analysis and run.inspector]
    if len(runs) == len(recordings) == 2 and paired(*recordings):
        runs[0].other_phase, runs[1].other_phase = runs[1], runs[0]


def name_of(paths: Sequence[Path]) -> str:
    name = Path(os.path.normpath(Path(label(paths[0])).absolute())).name or str(paths[0])
    name = name.encode(errors="replace").decode()  # a file's name need not be valid UTF-8
    return name if len(paths) == 1 else f"{name} and {len(paths) - 1} more"
