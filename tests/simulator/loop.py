"""The options of a serving loop, and the batches that follow from them. Times are nanoseconds."""

from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple

from .engine import Profiler
from .machines import H100, Machine

CHOICES = {
    "scheduling": ("sync", "overlap", "async"),
    "readback": ("event", "cpu", "pageable"),
    "graphs": (None, "piecewise", "full"),
    "marks": (None, "vllm", "sglang"),
    "parallel": ("tp", "dp"),
    "cpu_collective": (None, "gloo", "unrecorded"),
    "draft_marks": ("range", "DRAFT", "DECODE"),
}


class Stall(NamedTuple):
    """One event that takes `ns` longer, on the last rank. Its peers wait for it in their next collective."""

    kind: str  # host, malloc, copy or collective
    ns: int
    batch: int = 5


class Batch(NamedTuple):
    phase: str
    requests: int
    tokens: int
    last: bool = False  # no request is left after it


@dataclass(frozen=True, repr=False)
class Loop:
    machine: Machine = H100
    # sync: the host reads a step's tokens before it schedules the next.
    # overlap (SGLang): it reads them once the next step is queued.
    # async (vLLM): another thread reads them, and then lets the host schedule the step after the next.
    scheduling: str = "sync"
    readback: str = "event"  # how `sync` waits. cpu: in `.cpu()`; pageable: in an "async" copy that blocks
    graphs: str | None = "full"  # piecewise leaves attention out. A prefill is never a full graph.
    marks: str | None = "vllm"

    layers: int = 6  # on each stage
    requests: int = 32
    steps: int = 12  # of decode, in each wave of requests
    waves: int = 1
    prompt: int = 0  # the tokens of the prefill step that opens each wave
    pause_ns: int = 0  # between two waves, with no request
    drain: bool = False  # requests end one after another in a wave's last third

    ranks: int = 1  # on each stage
    parallel: str = "tp"
    cpu_collective: str | None = None  # the hosts meet before each batch; data-parallel ones always do
    skew: float = 1  # the last rank's experts take this much longer
    dummy: range = range(0)  # the batches for which the last data-parallel rank has no request

    stages: int = 1
    in_flight: int = 1  # batches in the pipeline
    buffered: bool = False

    drafts: int = 0  # passes of the draft model before each verify
    draft_marks: str = "range"  # SGLang's. vLLM's one mark does not tell drafts apart.

    graph_streams: int = 1  # a graph's nodes run in order, but are reported on this many streams
    offload_ns: int = 0  # a copy on a side stream after each batch, which nothing waits for
    chance_kernels: bool = False  # another thread's tiny kernel runs in a 12 us gap late in each batch
    stalls: tuple[Stall, ...] = ()

    schedule_ns: int = 150_000
    prepare_ns: int = 120_000
    output_ns: int = 60_000
    python_ns: int = 9_000  # between two torch ops
    host: float = 1  # a factor on all the host's own work, API calls apart
    gpu: float = 1  # a factor on every kernel's work
    scale: dict = field(default_factory=dict, hash=False)  # factors on kernels' durations, by role

    stacks: bool = False
    profiler: Profiler = field(default_factory=Profiler)
    clock_skew_ns: int = 0  # from each rank to the next
    seed: int = 0

    def __post_init__(self):
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} is one of {choices}")
        if self.stages > 1 and self.scheduling != "sync":
            raise ValueError("a pipeline overlaps its batches by in_flight, not by scheduling")
        if self.pause_ns and not self.prompt:
            raise ValueError("the requests that end a pause need a prompt")
        if self.dummy and (self.parallel != "dp" or self.ranks < 2 or self.stages > 1):
            raise ValueError("dummy batches need data-parallel ranks on one stage")

    def __repr__(self):
        plain = Loop()
        names = [each.name for each in fields(self) if getattr(self, each.name) != getattr(plain, each.name)]
        return f"Loop({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def unprofiled(self):
        return replace(self, profiler=Profiler(), stacks=False)

    def batches(self):
        wave = [Batch("prefill", self.requests, self.prompt)] if self.prompt else []
        for left in range(self.steps, 0, -1):
            share = min(1, left / (self.steps // 3 + 1)) if self.drain else 1
            requests = max(1, round(self.requests * share))
            wave.append(Batch("decode", requests, requests * (1 + self.drafts)))
        return [*wave[:-1], wave[-1]._replace(last=bool(self.pause_ns))] * self.waves
