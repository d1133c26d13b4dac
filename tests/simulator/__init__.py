"""A simulator of CUDA streams, launches and syncs that writes PyTorch profiler traces.

Predictions are tested against it, so it must never import gpuscope or copy its replay.

A `Program` is any host code, and a `Job` is an MoE model whose kernels follow from its sizes. A `Loop` is
an engine's serving loop, with the waits, pauses and profiler costs of real ones:

    loop = Loop(machine=MI300X, scheduling="async", ranks=2, stacks=True, profiler=COSTLY)
    served = serve(loop)
    paths = served.write(folder)  # one trace a rank
    served.phase_ns("decode"), served.idle_ns(rank=0), served.busy_ns(rank=0)
    served.truth  # each step, with its phase, time and ops
    serve(loop.unprofiled()).phase_ns("decode")  # the step without the profiler
    serve(replace(loop, scale={"expert_gemm": 0.5})).phase_ns("decode")  # the step after a change
"""

from .engine import Profiler, Timing, run
from .faults import FAULTS, SAMPLE, TUNED
from .job import Job, Result, simulate
from .loop import Loop, Stall
from .machines import COSTLY, H100, MI300X
from .program import MAIN, Collective, Copy, Kernel, Program
from .recording import Run
from .server import serve

__all__ = [
    "COSTLY",
    "FAULTS",
    "H100",
    "MAIN",
    "MI300X",
    "SAMPLE",
    "TUNED",
    "Collective",
    "Copy",
    "Job",
    "Kernel",
    "Loop",
    "Profiler",
    "Program",
    "Result",
    "Run",
    "Stall",
    "Timing",
    "run",
    "serve",
    "simulate",
]
