"""Qualifies a prediction that rests on a doubtful part of the recording."""

from collections.abc import Iterator

from gpuscope.replay.job import TracedJob

ON_HOST = {"cuda_graph", "sync", "pageable_copy", "allocator", "host_stall", "data_loading", "group_experts"}
_PEERS = {"overlap", "all_reduce", "link", "rebalance_experts", "rebalance_sequences"}


def withheld(job: TracedJob, kind: str) -> bool:
    """Where nothing repeats, host time may be start-up, which no change to a step would save."""
    if kind in ("host_stall", "sync") and job.doubts("missing_stages"):
        return True
    return (kind in ON_HOST and not len(job.timeline.steps)) or not job.legible


def caveats(job: TracedJob, *kinds: str) -> Iterator[str]:
    if ON_HOST.intersection(kinds) and not job.timeline.on_cpu:
        yield "The gain rests on an estimate of the host's time without the profiler."
        if job.doubts("launches_without_kernels"):
            yield "Some kernels are missing, so the GPU may be busier than it looks."
    if "host_stall" in kinds and job.doubts("short_of_cores"):
        yield "The program was short of cores, so these stalls may be waits for one, and no work of its own."
    if _PEERS.intersection(kinds) and job.doubts("missing_ranks"):
        yield "Peers are out of view, so waiting for them may pass for transfer."
    elif job.doubts("unlinked_ranks"):
        yield "This is the gain of the slowest group of ranks."
    elif job.doubts("missing_ranks"):
        yield "The ranks that are out of view must gain as much."
