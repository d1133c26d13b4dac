"""What the check runs, the most valuable first."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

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
    """A part for each kind of mode, so that a hang costs no other."""
    on_gpu = _words(f"--model qwen3-30b-a3b --layers 4 --timeout 60 {options}")
    return Part(f"sharing-{name}", seconds, _gpuscope("interference -o run --json"), on_gpu, on_cpu)


def _pair(name: str, seconds: int = 55) -> Part:
    arguments = _words(f"-m benchmarks.pairs {name} -o run")
    return Part(f"pair-{name}", seconds, arguments, on_cpu=_words("--device cpu --rounds 3"))


# The first pair on a machine also pays for compiling the Triton kernels and the analysis.
_COMPILING_SECONDS = 65
_KERNEL_TESTS = str(ROOT / "tests" / "kernels")
_EAGER, _GRAPHS = "../pair-graphs/run/before", "../pair-graphs/run/after"

PARTS = (
    # It goes first, so that the recordings carry its calibration. It also pays for the cold imports.
    Part("doctor", 45, _gpuscope("doctor --json")),
    _pair("graphs", 55 + _COMPILING_SECONDS),
    _pair("fusion"),
    _pair("grouped"),
    _pair("stacks"),
    # A faulting kernel spoils its process's CUDA context, so the kernels' tests run apart.
    Part("tests", 90, _tests(str(ROOT / "tests"), f"--ignore={_KERNEL_TESTS}")),
    Part("tests-kernels", 90, _tests(_KERNEL_TESTS)),
    Part("kernels", 80, _gpuscope("kernels -o kernels.json"), _words("--time"), _words("--tokens 32")),
    _pair("fp8", 65),
    _pair("batch", 75),
    _pair("transformers", 80),
    _sharing("green-contexts", 85, "--mode green_contexts"),
    _sharing("streams", 50, "--mode streams --mode priority", _words("--seconds 0.1 --repeats 1 --split 50")),
    _sharing("time-slicing", 30, "--mode time_slicing --no-probes"),
    _sharing("mps", 120, "--mode mps --no-probes"),
    _sharing("mig", 35, "--mode mig --no-probes"),
    # Both phases, and enough steps for NVML's energy counter. Two GPUs show the skew as uneven ranks.
    Part(
        "record-serving",
        45,
        _gpuscope("workload -o run --json --skew 1 --experts grouped"),
        on_gpu=_words("--model qwen3-30b-a3b --layers 6 --fused --cuda-graphs --steps 60"),
        on_cpu=_words("--model tiny --padded"),
    ),
    _pair("fusion-prefill"),
    _pair("fp8-prefill"),
    Part("overhead", 50, _words("-m benchmarks.overhead"), _words("--seconds 25"), _words("--seconds 3")),
    Part("routing", 15, _words("-m benchmarks.routing")),
    # These come last, as they can be redone anywhere from the archive.
    Part("analyze", 15, _gpuscope("analyze ../record-serving/run --json"), needs=("record-serving",)),
    Part("diff", 10, _gpuscope(f"diff {_EAGER} {_GRAPHS}"), needs=("pair-graphs",)),
    Part("report", 10, _gpuscope(f"report {_EAGER} -o report.html"), needs=("pair-graphs",)),
)


def on_new_machine(parts: Sequence[Part]) -> list[Part]:
    """The archive brings neither the calibration nor the compilers' caches, and a pair needs both."""
    first = next((part for part in parts if part.name.startswith("pair-")), None)
    if first is None:
        return list(parts)
    doctor, cold = PARTS[0], replace(first, seconds=first.seconds + _COMPILING_SECONDS)
    return [doctor, *(cold if part is first else part for part in parts if part is not doctor)]
