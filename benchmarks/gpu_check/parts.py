"""What the check runs, the most valuable first."""

import sys
from dataclasses import dataclass

from benchmarks.gpu_check import ROOT


@dataclass(frozen=True)
class Part:
    """It runs in a folder of its own name, beside those of the other parts."""

    name: str
    seconds: int  # an estimate, on a GPU
    arguments: tuple[str, ...]  # of `python`
    on_gpu: tuple[str, ...] = ()  # more arguments, with a GPU
    on_cpu: tuple[str, ...] | None = ()  # more arguments in a rehearsal, or None if it needs a GPU
    needs: tuple[str, ...] = ()  # the parts whose files it reads

    def command(self, device: str) -> list[str] | None:
        more = self.on_gpu if device == "cuda" else self.on_cpu
        return None if more is None else [sys.executable, *self.arguments, *more]


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


def _gpuscope(text: str) -> tuple[str, ...]:
    return _words(f"-m gpuscope {text}")


def _tests(*where: str) -> tuple[str, ...]:
    # A line for each test, so that a crash leaves the results before it.
    return (*_words("-m pytest -m gpu -vv -rfEs --tb=short -p no:cacheprovider"), *where)


def _sharing(name: str, seconds: int, options: str, on_cpu: tuple[str, ...] | None = None) -> Part:
    """The experiment saves only at its end, so each kind of mode is a part."""
    return Part(f"sharing-{name}", seconds, _gpuscope("interference -o run --json"), _words(options), on_cpu)


def _accuracy(change: str, on_cpu: tuple[str, ...] | None = None) -> Part:
    arguments = _words(f"-m benchmarks.accuracy --only {change}-small -o run")
    return Part(f"accuracy-{change}", 45, arguments, _words("--pairs 10"), on_cpu)


_KERNEL_TESTS = str(ROOT / "tests" / "kernels")
_EAGER, _GRAPHS = "../record-eager/run", "../record-graphs/run"

PARTS = (
    # It goes first, so that the recordings carry its calibration. It also pays for the cold imports.
    Part("doctor", 45, _gpuscope("doctor --json")),
    # Enough steps for NVML's energy counter, and few enough for the archive.
    # With two GPUs the skew shows as uneven ranks.
    Part("record-eager", 35, _gpuscope("workload -o run --json --skew 1"), _words("--steps 30")),
    Part(
        "record-graphs",
        45,
        _gpuscope("workload -o run --json --skew 1 --experts grouped"),
        on_gpu=_words("--fused --cuda-graphs"),
        on_cpu=("--padded",),
    ),
    # A faulting kernel spoils its process's CUDA context, so the kernels' tests run apart.
    Part("tests", 90, _tests(str(ROOT / "tests"), f"--ignore={_KERNEL_TESTS}")),
    Part("tests-kernels", 90, _tests(_KERNEL_TESTS)),
    Part(
        "kernels", 70, _gpuscope("kernels --json"), _words("--time --tokens 32,4096"), _words("--tokens 32")
    ),
    _accuracy("graphs"),
    _accuracy("fusion"),
    _accuracy("grouped", on_cpu=_words("--pairs 3")),
    _sharing("green-contexts", 65, "--mode green_contexts"),
    _sharing("streams", 50, "--mode streams --mode priority", _words("--seconds 0.1 --repeats 1 --split 50")),
    _sharing("time-slicing", 30, "--mode time_slicing --mode mig --no-probes"),
    _sharing("mps", 110, "--mode mps --no-probes"),
    Part("overhead", 50, _words("-m benchmarks.overhead"), _words("--seconds 25"), _words("--seconds 3")),
    Part("routing", 15, _words("-m benchmarks.routing")),
    # These come last, as they can be redone anywhere from the archive.
    Part("analyze-eager", 25, _gpuscope(f"analyze {_EAGER} --json"), needs=("record-eager",)),
    Part("analyze-graphs", 15, _gpuscope(f"analyze {_GRAPHS} --json"), needs=("record-graphs",)),
    Part("diff", 10, _gpuscope(f"diff {_EAGER} {_GRAPHS}"), needs=("record-eager", "record-graphs")),
    Part("report", 10, _gpuscope(f"report {_EAGER} -o report.html"), needs=("record-eager",)),
)
