"""Seeded serving loops of each kind that engines run, always under a profiler with a cost."""

import random

from .engine import Profiler
from .loop import Loop
from .machines import H100, MI300X

# Each kind fixes what it is about. `pick` is a seeded choice among its arguments.
KINDS = {
    "sync": lambda pick: {"scheduling": "sync", "readback": pick("event", "cpu", "pageable")},
    "overlap": lambda pick: {"scheduling": "overlap"},
    "async": lambda pick: {"scheduling": "async"},
    "slow_scheduler": lambda pick: {"schedule_ns": pick(9, 14, 30) * 10**6},
    "eager": lambda pick: {"graphs": None, "gpu": pick(0.05, 0.1, 2), "stacks": pick(False, True)},
    "unmarked": lambda pick: {"marks": None},
    "pauses": lambda pick: {
        "waves": 2,
        "steps": 7,
        "prompt": pick(1024, 4096),
        "pause_ns": pick(40, 900) * 10**6,
        "drain": pick(False, True),
    },
    "tensor_parallel": lambda pick: {
        "ranks": 2,
        "cpu_collective": pick("gloo", "unrecorded"),
        "skew": pick(1, 1.3),
    },
    "pipeline": lambda pick: {
        "scheduling": "sync",
        "stages": pick(2, 3),
        "buffered": pick(False, True),
    },
    "full_pipeline": lambda pick: {
        "scheduling": "sync",
        "stages": 2,
        "in_flight": pick(2, 3),
        "buffered": pick(False, True),
    },
    "dummy_batches": lambda pick: {
        "ranks": 2,
        "parallel": "dp",
        "cpu_collective": pick("gloo", "unrecorded"),
        "dummy": pick(range(3, 7), range(5, 99), range(99)),
    },
    "drafts": lambda pick: {
        "drafts": pick(2, 3),
        "marks": pick("sglang", "sglang", "vllm"),
        "draft_marks": pick("range", "DRAFT", "DECODE"),
    },
    "hopping_graphs": lambda pick: {"graphs": "full", "graph_streams": pick(3, 7, 16)},
    "side_streams": lambda pick: {
        "graphs": "full",
        "offload_ns": pick(400_000, 6_000_000),
        "chance_kernels": True,
    },
}


def random_loop(kind, machine, seed=0):
    noise = random.Random(f"{kind}/{machine}/{seed}")

    def pick(*options):
        return noise.choice(options)

    options = {
        "scheduling": pick("sync", "overlap", "async"),
        "graphs": pick("full", "full", "piecewise"),
        "marks": pick("vllm", "sglang"),
        "layers": pick(3, 4, 5),
        "steps": pick(8, 9, 10),
        "requests": pick(8, 32, 96),
        "gpu": pick(1, 1.5, 3),
        "host": pick(0.7, 1, 1.5),
        "clock_skew_ns": pick(0, 41_000),
        "profiler": Profiler(pick(250, 500), pick(800, 1_600), pick(500, 900), pick(700, 1_450, 2_800)),
    }
    return Loop(machine=machine, seed=seed, **options | KINDS[kind](pick))


def random_loops(*kinds, seeds=(0,)):
    """One loop of each kind, or of every kind, for each machine and seed, by name."""
    return {
        f"{kind}-{machine}-{seed}": random_loop(kind, machine, seed)
        for kind in kinds or KINDS
        for machine in (H100, MI300X)
        for seed in seeds
    }
