"""Time and memory of a whole analysis on each shape of input, as ratios within one run."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.processes import GPUSCOPE, ROOT, Cost, cost, in_turn, simulate

_JSON = """
import json, pathlib, sys
path = pathlib.Path(sys.argv[1])
for each in path.iterdir() if path.is_dir() else [path]:
    json.load(each.open())
"""
# With the compiler, and with only what loads its code.
_LIBRARIES = ("import numba, numpy, pandas", "import llvmlite.binding, numpy, pandas, typer")
_HTA = """
import os, sys
from hta.trace_analysis import TraceAnalysis
trace = TraceAnalysis(trace_files={0: sys.argv[1]}, trace_dir=os.path.dirname(sys.argv[1]))
trace.get_temporal_breakdown(visualize=False)
trace.get_comm_comp_overlap(visualize=False)
trace.get_gpu_kernel_breakdown(visualize=False)
"""
_SAMPLE = ROOT / "traces" / "synthetic-moe-decode"
_RANKS = 256
_UNITS = {"seconds": "s", "cpu_seconds": "s of CPU", "peak_mb": "MB"}


@dataclass(frozen=True)
class Ratio:
    """One measure of two commands, with a cost for each round."""

    title: str
    measure: str
    costs: Sequence[Cost]
    against: str
    bases: Sequence[Cost]
    target: float | None = None

    def __str__(self) -> str:
        own, base = ([getattr(each, self.measure) for each in side] for side in (self.costs, self.bases))
        ratios = [one / other for one, other in zip(own, base, strict=True)]
        met = f"{sum(ratio <= self.target for ratio in ratios)} of {len(ratios)}" if self.target else ""
        sides = [f"{median(side):,.{0 if self.measure == 'peak_mb' else 2}f}" for side in (own, base)]
        cells = (self.title, f"{sides[0]} {_UNITS[self.measure]}", f"{self.against}: {sides[1]}")
        return f"| {' | '.join(cells)} | {median(ratios):.2f} | {self.target or ''} | {met} |"


def analyze(trace: Path, *flags: str) -> Sequence[object]:
    return (*GPUSCOPE, "analyze", trace, "--window", "all", "--json", *flags)


def uncached(trace: Path) -> Sequence[object]:
    return analyze(trace, "--no-cache")


def megabytes(path: Path) -> float:
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path])) / 1e6


@dataclass(frozen=True)
class Bench:
    options: argparse.Namespace
    scratch: Path

    def made(self, kind: str, source: Path, size: float) -> Path:
        """In a process of its own: children inherit their parent's peak memory."""
        out = self.scratch / f"{kind}-{size}.{'sqlite' if kind == 'exported' else 'json'}"
        if not out.exists():
            cost((sys.executable, ROOT / "benchmarks" / "large_inputs.py", kind, source, size, out))
        return out

    def job(self, ranks: int) -> Path:
        out = self.scratch / f"ranks-{ranks}"
        return out if out.exists() else simulate(out, ranks=ranks, experts=2 * ranks, layers=6, steps=4)

    def run(self, *commands: Sequence[object]) -> list[list[Cost]]:
        return in_turn(commands, self.options.repeats)

    def beside_json(
        self, title: str, full: Path, tenth: Path, measure: str, target: float
    ) -> Iterator[Ratio]:
        base, whole, part = self.run((sys.executable, "-c", _JSON, full), uncached(full), uncached(tenth))
        title = f"{title}, {megabytes(full):,.0f} MB"
        for each in _UNITS:
            yield Ratio(title, each, whole, "json.load", base, target if each == measure else None)
        yield from growth(title, megabytes(full) / megabytes(tenth), whole, part)


def growth(title: str, times: float, whole: Sequence[Cost], part: Sequence[Cost]) -> Iterator[Ratio]:
    for measure in ("cpu_seconds", "peak_mb"):
        yield Ratio(title, measure, whole, f"1/{times:.1f} of the input", part, round(times, 1))


def training(bench: Bench) -> Iterator[Ratio]:
    full, tenth = (bench.made("repeated", bench.options.training, size) for size in (319, 32))
    return bench.beside_json("Training, repeated", full, tenth, "seconds", 0.3)


def decode(bench: Bench) -> Iterator[Ratio]:
    full, tenth = (bench.made("repeated", bench.options.decode, size) for size in (118, 12))
    return bench.beside_json("Decode, repeated", full, tenth, "cpu_seconds", 0.45)


def names(bench: Bench) -> Iterator[Ratio]:
    full, tenth = (bench.made("renamed", bench.options.training, size) for size in (112, 11))
    return bench.beside_json("A name for every kernel", full, tenth, "cpu_seconds", 0.6)


def ranks(bench: Bench) -> Iterator[Ratio]:
    full, tenth = bench.job(_RANKS), bench.job(32)
    return bench.beside_json(f"{_RANKS} synthetic ranks", full, tenth, "seconds", 1.5)


def nsight(bench: Bench) -> Iterator[Ratio]:
    full, tenth = (bench.made("exported", bench.options.nsight, size) for size in (108, 11))
    whole, part = bench.run(uncached(full), uncached(tenth))
    title = f"Nsight export, {megabytes(full):,.0f} MB"
    yield Ratio(title, "peak_mb", whole, "the file", [Cost(0, 0, megabytes(full))] * len(whole), 5)
    yield from growth(title, megabytes(full) / megabytes(tenth), whole, part)


def cached(bench: Bench) -> Iterator[Ratio]:
    trace = bench.made("repeated", bench.options.training, 319)
    os.utime(trace, (time.time() - 60,) * 2)  # a file that was just written is not cached
    cost(analyze(trace))
    first, second = bench.run(uncached(trace), analyze(trace))
    yield Ratio("Training, the same command again", "seconds", second, "uncached", first, 0.5)
    # No earlier answer is for these, and each changes as little as an option can.
    questions = [("--context", str(1000 + number)) for number in range(bench.options.repeats)]
    rounds = [(cost(analyze(trace, "--no-cache", *each)), cost(analyze(trace, *each))) for each in questions]
    first, second = map(list, zip(*rounds, strict=True))
    yield Ratio("Training, another question", "seconds", second, "uncached", first, 0.5)


def small(bench: Bench) -> Iterator[Ratio]:
    *bases, own = bench.run(*((sys.executable, "-c", each) for each in _LIBRARIES), uncached(_SAMPLE))
    for libraries, base in zip(_LIBRARIES, bases, strict=True):
        yield Ratio("The synthetic sample", "seconds", own, libraries, base, 1.2)


def hta(bench: Bench) -> Iterator[Ratio]:
    """HTA needs an older pandas, so it gets an environment of its own."""
    home = ROOT / ".venv-hta"
    python = home / "bin" / "python"
    if not (home / ".ready").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "-q", "holistictraceanalysis", "pandas<3"], check=True
        )
        (home / ".ready").touch()
    trace = bench.made("repeated", bench.options.training, 319)
    base, own = bench.run((python, "-c", _HTA, trace), uncached(trace))
    for measure in ("seconds", "peak_mb"):
        yield Ratio("Training, repeated", measure, own, "HTA", base)


def dask(bench: Bench) -> Iterator[Ratio]:
    from distributed import LocalCluster

    here, quiet = uncached(bench.job(_RANKS)), {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", scheduler_kwargs=quiet) as cluster:
        base, own = bench.run(here, (*here, "--scheduler", cluster.scheduler_address))
    yield Ratio(f"{_RANKS} synthetic ranks, two Dask workers", "seconds", own, "without Dask", base)


# Each row, and the option that gives its source. Dask is last, since its import raises every later peak.
ROWS: dict[str, tuple[Callable[[Bench], Iterator[Ratio]], str | None]] = {
    "training": (training, "training"),
    "decode": (decode, "decode"),
    "names": (names, "training"),
    "ranks": (ranks, None),
    "nsight": (nsight, "nsight"),
    "cached": (cached, "training"),
    "small": (small, None),
    "hta": (hta, "training"),
    "dask": (dask, None),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--training", type=Path, metavar="TRACE", help="a Kineto trace of a training step")
    parser.add_argument("--decode", type=Path, metavar="TRACE", help="a Kineto trace of decode steps")
    parser.add_argument("--nsight", type=Path, metavar="EXPORT", help="an Nsight Systems SQLite export")
    usual = [name for name in ROWS if name not in ("hta", "dask")]
    parser.add_argument(
        "--rows", nargs="+", choices=ROWS, default=usual, help="default: all but hta and dask"
    )
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    chosen = {name: row for name, row in ROWS.items() if name in options.rows}
    for name, (_, source) in chosen.items():
        if source and not ((path := getattr(options, source)) and path.is_file()):
            parser.error(
                f"the row {name} needs a file for --{source}. Give one, or choose others with --rows"
            )
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        # Each source takes its own compiled loops, and none is to be compiled during a measurement.
        for source in filter(None, (_SAMPLE, options.training, options.decode, options.nsight)):
            cost(analyze(source))
        print(f"{os.cpu_count()} cores; rounds: {options.repeats}, of which the medians are shown\n")
        print("| Input | analyze | Against | Ratio | Target | Rounds within it |\n|---|--:|--:|--:|--:|--:|")
        for measured, _ in chosen.values():
            for ratio in measured(Bench(options, Path(scratch))):
                print(ratio, flush=True)


if __name__ == "__main__":
    main()
