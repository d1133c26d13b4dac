"""What a trace shows of its deployment, and where it contradicts what was said of it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePath

import numpy as np

from gpuscope.analysis.arrays import groups
from gpuscope.analysis.batches import mean_context
from gpuscope.analysis.expert_shares import experts_differ
from gpuscope.analysis.lockstep import hand_overs
from gpuscope.analysis.matching import Matching
from gpuscope.analysis.model_check import against_model
from gpuscope.analysis.precisions import precisions_in_trace
from gpuscope.analysis.timeline import Phase, Timeline
from gpuscope.deployment.deployment import Deployment, differ
from gpuscope.deployment.engine import SERVING_ENGINES, Engine
from gpuscope.deployment.facts import Fact, Source, stated
from gpuscope.deployment.parallel import Parallel
from gpuscope.readers.files.names import expert_rank, least_sizes, place
from gpuscope.rules import Gpu, Role, Rules
from gpuscope.trace import MISSING, Finding, Mask
from gpuscope.units import count

CONFLICT = "deployment_conflict"
_EXPERT_TRAFFIC = ("all_to_all", "dispatch", "combine", "send_recv")


@dataclass(frozen=True)
class Worker:
    """The GPUs that run a rank's steps with it, by its collectives."""

    gpus: int
    data_parallel: bool  # each has a batch of its own
    ranks: list[int]  # those in view
    talks: bool  # it has a collective in every step
    trades: bool  # it sends rows to their experts' owners


def deployment_in_trace(timeline: Timeline, matching: Matching, rules: Rules) -> Deployment:
    gpus = _gpus(timeline, rules)
    return replace(
        precisions_in_trace(timeline),
        context=stated(mean_context(timeline), Source.TRACE),
        parallel=_layout(timeline, matching),
        gpu=stated(gpus[0] if len(gpus) == 1 else None, Source.TRACE),
        engine=stated(_engine(timeline), Source.TRACE),
    )


def check_deployment(said: Deployment, timeline: Timeline, matching: Matching, rules: Rules) -> list[Finding]:
    """Only what the trace shows for certain counts against it."""
    found = [
        Finding(
            CONFLICT,
            f"{flag if fact.source is Source.OPTION else fact.source} says {claim}, but {shown}. "
            f"The results take it to be {claim}.",
            f"Correct {flag}, or leave it out." if fact.source is Source.OPTION else f"Give {flag}.",
        )
        for flag, fact, claim, shown in _conflicts(said, timeline, matching, rules)
    ]
    model = said.model.value if said.model.source in (Source.RUN, Source.CONFIG) else None
    if model and (cause := against_model(model.shape, said.parallel.said, timeline)):
        found.append(Finding(CONFLICT, f"The run's model is not the trace's: {cause}.", "Give --config."))
    return found


def expert_traffic(timeline: Timeline) -> Mask:
    # NCCL's all-to-all is sends and receives, and so are a pipeline's and a KV cache's hand-overs.
    moves = timeline.moves(*_EXPERT_TRAFFIC)
    return moves & ~hand_overs(timeline) if moves.any() else moves


def worker_of(timeline: Timeline, matching: Matching, rank: int, steps: int) -> Worker:
    """`steps` is how many of the rank's steps are whole."""
    ops, lockstep = timeline.ops, matching.lockstep
    peers = [each for each in lockstep if lockstep[each] == lockstep[rank]]
    mine = (ops.rank == rank) & (ops.step != MISSING)
    if np.count_nonzero(mine & ops.plays(Role.COMMUNICATION)) < steps:
        return Worker(_named_tp(timeline) or 1, False, peers, talks=False, trades=False)
    reductions, trades = (
        int(np.count_nonzero(mine & each))
        for each in (timeline.moves("all_reduce"), expert_traffic(timeline))
    )
    gpus = timeline.world_size if len(timeline.processes) < timeline.world_size else len(peers)
    traded = gpus > 1 and trades >= 2 * steps
    # Ranks that trade rows with their experts' owners, and sum nothing layer by layer, have batches apart.
    return Worker(gpus, traded and trades >= 2 * reductions, peers, talks=True, trades=traded)


def _layout(timeline: Timeline, matching: Matching) -> Fact[Parallel]:
    """A guess where ranks are out of view, or nothing shows how the experts are divided."""
    steps = timeline.steps
    # A training job's all-reduces are of gradients, and say nothing of tensor parallelism.
    serving = steps.rank[~steps.of_phase(Phase.UNKNOWN)] if _engine(timeline) is None else steps.rank
    if not len(serving):
        return Fact()
    rank = int(serving[0])
    worker = worker_of(timeline, matching, rank, max(int((steps.rank == rank).sum()) - 2, 1))
    sources = [process.source for process in timeline.processes.values()]
    least_dp, pp, least_tp = map(max, zip(*map(least_sizes, sources), strict=True))
    whole = len(timeline.processes) == timeline.world_size
    places = [where for each in worker.ranks if (where := place(timeline.processes[each].source))]
    if not worker.talks:
        # Collectives may be inside a graph that is one record, or missing with other kernels.
        if timeline.world_size > 1:
            return stated(Parallel(tp=worker.gpus) if worker.gpus > 1 else None, Source.GUESS)
        recorded = timeline.processes[rank].world_size == 1
        return stated(Parallel() if pp == least_tp == 1 else None, Source.TRACE if recorded else Source.GUESS)
    # A broadcast from the last stage may join the stages in lockstep.
    gpus, left = divmod(worker.gpus, (len({where.pp for where in places}) or 1) if whole else pp)
    unnamed_stages = not places and (timeline.moves("send_recv") & hand_overs(timeline)).any()
    named_dp = len({where.dp for where in places}) if whole and places else None
    dp = named_dp or (gpus if worker.data_parallel else 1)
    # Its peers are unknown, or the names show an axis whose size they do not give.
    if left or unnamed_stages or gpus * pp == 1 or gpus % dp or (not whole and least_dp > dp):
        return Fact()
    named_ep = _named_ep(sources)
    ep = named_ep if named_ep and whole and not gpus % named_ep else gpus if worker.trades or named_ep else 1
    by_sglang = any("TP-" in PurePath(source).name for source in sources)
    certain = whole and (gpus == 1 or by_sglang or worker.trades)
    if ep == 1 and whole and not certain and experts_differ(timeline, worker.ranks):
        ep = gpus
    return Fact(Parallel(gpus // dp, dp, ep, pp), Source.TRACE if certain else Source.GUESS)


def _named_ep(sources: list[str]) -> int | None:
    return max((index + 1 for source in sources if (index := expert_rank(source)) is not None), default=None)


def _named_tp(timeline: Timeline) -> int | None:
    """Where every rank is in view, and the files' names differ in the tensor-parallel rank alone."""
    places = [where for each in timeline.processes.values() if (where := place(each.source))]
    if {(where.dp, where.pp) for where in places} != {(0, 0)}:
        return None
    return len(places) if len({where.tp for where in places}) == timeline.world_size else None


def _engine(timeline: Timeline) -> Engine | None:
    named = (each.engine for each in timeline.processes.values())
    return next((Engine(name) for name in named if name in SERVING_ENGINES), None)


def _gpus(timeline: Timeline, rules: Rules) -> list[Gpu | None]:
    """Of the devices that are named or recognised. A machine's idle GPUs are listed too, and left out."""
    if timeline.on_cpu:
        return []
    devices = [device for process in timeline.processes.values() for device in process.devices.values()]
    if len({(device.name, device.sms) for device in devices}) > 1:
        devices = [timeline.device(rows[0]) for rows in groups(timeline.ops.rank, timeline.ops.device)]
    kinds = {(each.name, each.compute_capability, each.sms, each.memory_bytes): each for each in devices}
    found = ((each, rules.gpu_of(each)) for each in sorted(kinds.values(), key=lambda each: each.name or ""))
    return list(dict.fromkeys(gpu for device, gpu in found if gpu or device.name))


def _conflicts(
    said: Deployment, timeline: Timeline, matching: Matching, rules: Rules
) -> Iterator[tuple[str, Fact[object], str, str]]:
    if (gpu := said.gpu.value) and said.gpu.source is Source.OPTION:
        if others := [each.name for each in _gpus(timeline, rules) if each and each.name != gpu.name]:
            yield "--gpu", said.gpu, gpu.name, f"the trace was recorded on {', '.join(others)}"
        elif timeline.on_cpu:
            yield "--gpu", said.gpu, gpu.name, "the trace was recorded on a CPU"
    engine = _engine(timeline)
    if engine and said.engine.source is Source.OPTION and engine.name != said.engine_name:
        yield "--engine", said.engine, said.engine_name, f"the trace has the marks or frames of {engine.name}"
    if (layout := said.parallel.said) and (shown := _against(layout, timeline, matching)):
        yield "--parallel", said.parallel, str(layout), shown
    if said.weights.said or said.cache.said:
        traced = precisions_in_trace(timeline)
        for flag, fact, seen in (
            ("--precision", said.weights, traced.weights.value),
            ("--kv-precision", said.cache, traced.cache.value),
        ):
            if fact.said and seen and differ(fact.said, seen):
                yield flag, fact, fact.said.name, f"the kernels' names show {seen.name}"


def _against(layout: Parallel, timeline: Timeline, matching: Matching) -> str | None:
    if (together := max(Counter(matching.lockstep.values()).values())) > layout.gpus:
        return f"{together} ranks run each step together"
    if _job_size_is_recorded(timeline) and timeline.world_size < layout.stage_gpus:
        return f"the job has {count(timeline.world_size, 'rank')}"
    # Replicas and stages may each count their own ranks, but a tensor-parallel group is always in one job.
    sizes = [each.world_size or 0 for each in timeline.processes.values()]
    if min(sizes) > 1 and max(sizes) < layout.tp:
        return f"the job has {count(max(sizes), 'rank')}"
    seen = _layout(timeline, matching)
    if seen.value is None or layout.pp > 1:  # a stage can look like a whole worker
        return None
    if seen.source is Source.TRACE and (seen.value.gpus, seen.value.dp) != (layout.gpus, layout.dp):
        return f"the trace shows {seen.value}"
    return "its steps span several GPUs" if layout.gpus == 1 < seen.value.gpus else None


def _job_size_is_recorded(timeline: Timeline) -> bool:
    """File names give only a least size. One rank of a larger job may record a size of 1."""
    processes = timeline.processes.values()
    return all((each.world_size or 0) > 1 and not place(each.source) for each in processes)
