"""What is doubtful about a recording. These findings come before any verdict."""

from collections.abc import Iterator, Mapping

import numpy as np

from gpuscope.analysis.arrays import at, codes, median, named, row_of
from gpuscope.analysis.devices import working_devices
from gpuscope.analysis.idle import awaits_missing_work, freak_launches
from gpuscope.analysis.intervals import Intervals
from gpuscope.analysis.pauses import IDLE_LOOP
from gpuscope.analysis.timeline import CallKind, DeviceOps, HostCalls, Phase, Steps, Timeline
from gpuscope.analysis.window import Window
from gpuscope.rules import Role
from gpuscope.trace import MISSING, Finding, Ints, OpKind, SpanKind, Trace
from gpuscope.units import count, duration, numbers, percent

_LAUNCH_CALLS = r"Launch(Cooperative)?Kernel|GraphLaunch"
_MOST_UNKNOWN = 0.03
_SLOW_GRAPH_LAUNCH_NS = 100_000


def check_rank(trace: Trace, ops: DeviceOps, calls: HostCalls, steps: Steps) -> Iterator[Finding]:
    launches = np.flatnonzero(named(trace.strings, trace.calls.name, _LAUNCH_CALLS))
    lost = launches[row_of(ops.correlation, trace.calls.correlation[launches]) == MISSING]
    if not len(steps) and (iterations := int(named(trace.strings, trace.spans.name, IDLE_LOOP).sum())):
        yield Finding(
            "no_requests",
            f"The server had no requests: it ran its idle loop {count(iterations, 'time')}, and no step.",
            "Start the load first, and record while it runs.",
        )
        if not (len(ops) or len(lost)):
            return
    if not len(ops):
        seen = f", though it has {count(len(lost), 'launch', 'launches')}" if len(lost) else ""
        yield Finding(
            "no_device_work",
            f"The trace holds no GPU work{seen}, so there is nothing to time.",
            "Record with ProfilerActivity.CUDA in the process that owns the GPU, while it "
            "serves requests. Only one profiler at a time sees the GPU, and counter mode records no kernels.",
        )
        return
    if len(lost):
        captured = bool(named(trace.strings, trace.calls.name, "BeginCapture").any())
        yield _lost_kernels(trace.calls.start[lost], len(launches), calls, captured)
    if len(lost) > len(ops):
        yield Finding(
            "most_kernels_missing",
            "More kernels are missing than are there, so there is no verdict and no advice.",
            "Record a few steps of the running job.",
        )
    if orphans := int((ops.launch == MISSING).sum()):
        yield Finding(
            "kernels_without_launches",
            f"{orphans:,} of {count(len(ops), 'op')} have no launch record. They count as busy time, "
            "but the host's part in their timing is unknown.",
            "Synchronise before the profiler starts, record CPU activity, and profile all threads.",
        )
    if (waiting := awaits_missing_work(ops, calls)).any():
        wait = int((ops.start - at(calls.end, ops.launch))[waiting].max())
        yield Finding(
            "cut_from_longer_trace",
            f"The first work waited {duration(wait)} for earlier GPU work that is not in the file, which "
            "was cut from a longer trace or begun mid-step. Step times leave that wait out.",
            "Keep several whole steps in the file.",
        )
    if early := int((ops.start < at(calls.start, ops.launch, ops.start)).sum()):
        skew = int((at(calls.start, ops.launch, ops.start) - ops.start).max())
        yield Finding(
            "clock_skew",
            f"The GPU's clock is behind the host's: {count(early, 'op')} began up to {duration(skew)} "
            "before being launched. Their latency counts as zero.",
            "Record a shorter window if launch latency matters; the clocks drift apart over time.",
        )
    if _has_stacks(trace):
        yield Finding(
            "stack_tracing",
            "Python stacks were recorded, which slows the host. The verdict and the gains rest on an "
            "estimate of what that cost.",
            "Record again with with_stack off (gpuscope record: without --stacks).",
        )
    if (freaks := freak_launches(ops, calls) & ((calls.step != MISSING) | (len(steps) == 0))).any():
        yield Finding(
            "slow_launch_calls",
            f"{count(int(freaks.sum()), 'launch', 'launches')} took "
            f"{duration(int(calls.duration[freaks].sum()))}, far longer than the rest, as when a kernel "
            "is first loaded or the profiler gets a buffer.",
            "Warm up before recording, and go by the median step.",
        )
    if (gpus := working_devices(np.bincount(codes(ops.device), ops.duration))) > 1:
        yield Finding(
            "several_gpus",
            f"One process drives {gpus} GPUs. Collectives between them are not matched, so waiting for "
            "one another looks like transfer, and uneven load goes unseen.",
            "For advice across GPUs, run one process on each.",
        )
    yield from _check_graphs(ops, calls)
    yield from _check_steps(steps)
    kernel_ns = int(ops.duration[ops.kind == OpKind.KERNEL].sum())
    if (unknown := int(ops.duration[ops.plays(Role.UNKNOWN)].sum())) > _MOST_UNKNOWN * kernel_ns:
        yield Finding(
            "unknown_kernels",
            f"No rule names the ops that take {percent(unknown / kernel_ns)} of the running time. "
            "Communication among them would count as compute.",
            "List them with --details, and give them roles in a file for --rules.",
        )


def check_job(timeline: Timeline, clusters: Mapping[int, int]) -> Iterator[Finding]:
    processes = timeline.processes
    if any(process.synthetic for process in processes.values()):
        yield Finding(
            "synthetic",
            "This trace is synthetic: a simulator wrote it, and no figure here was measured on a GPU.",
            "Record your own job for real figures.",
        )
    if timeline.on_cpu:
        yield Finding(
            "cpu_only",
            "The trace holds no GPU work, so torch's CPU ops stand as compute and gloo's as communication. "
            "There are no kernels or launch figures.",
            "For a GPU run, record with ProfilerActivity.CUDA in the process that owns the GPU.",
        )
    steps = timeline.steps
    if len(idle := np.unique(steps.rank[dummies := steps.of_phase(Phase.IDLE)])):
        theirs = int(np.isin(steps.rank, idle).sum())
        yield Finding(
            "dummy_batches",
            f"In {int(dummies.sum()):,} of {count(theirs, 'step')}, {numbers(idle.tolist(), 'rank')} had no "
            "request and ran a dummy batch, to serve its experts to the peers. That time counts as busy.",
            "Spread the requests over the data-parallel ranks, or record under more load.",
        )
    world = timeline.world_size
    if world > len(processes):
        yield Finding(
            "missing_ranks",
            f"The job has {world:,} ranks, and only {numbers(processes, 'rank')} can be seen. Waiting for "
            "the others looks like communication.",
            "Pass the folder that holds every rank's trace.",
        )
    working = np.unique(timeline.ops.rank).tolist()
    if (apart := len({clusters[rank] for rank in working})) > 1:
        yield Finding(
            "unlinked_ranks",
            f"No collective could be matched between {apart} groups of ranks. Their clocks are taken as "
            "recorded, and the critical path follows the slowest group.",
            "If these ranks work together, record them over the same steps.",
        )


def check_window(window: Window) -> Iterator[Finding]:
    if window.unshared:
        yield Finding(
            "unshared_steps",
            f"The ranks were recorded over different steps. {count(window.unshared, 'step')} that some peer "
            "lacks are left out.",
            "Start and stop the profiler at the same step on every rank.",
        )
    if apart := [phase for phase, each in window.by_phase.items() if each is not window and not window.whole]:
        yield Finding(
            "separate_phases",
            f"Only other workers than rank {window.lead}'s run {' and '.join(apart)} steps. Advice and "
            "what-ifs leave those steps out.",
            "Analyse those workers' traces by themselves.",
        )


def _has_stacks(trace: Trace) -> bool:
    flagged = trace.environment.get("with_stack", "0").lower() in ("1", "true")
    return flagged or bool((trace.spans.kind == SpanKind.PYTHON).any())


def _lost_kernels(times: Ints, launches: int, calls: HostCalls, captured: bool) -> Finding:
    linked = calls.start[calls.first_op != MISSING]
    if captured:
        why = "A graph was being captured, which launches kernels without running them."
        remedy = "Record after graph capture."
    elif len(linked) and times.min() > linked.max():
        # https://github.com/pytorch/kineto/pull/1362
        why = "The GPU's records end early, as they do when the profiler's buffer fills."
        remedy = "Record fewer steps, or raise ACTIVITIES_MAX_GPU_BUFFER_SIZE_MB in the KINETO_CONFIG file."
    elif len(linked) and times.max() < linked.min():
        # https://github.com/pytorch/pytorch/issues/192021
        why = "The first kernels of the recording were dropped."
        remedy = "Give the profiler a warm-up step."
    else:
        why = "They were captured into a graph, or their records were lost."
        remedy = "Record after graph capture, and keep the window short."
    return Finding(
        "launches_without_kernels",
        f"{len(times):,} of {count(launches, 'launch', 'launches')} have no kernel. {why} "
        "The GPU may have been busy where it looks idle.",
        remedy,
    )


def _check_graphs(ops: DeviceOps, calls: HostCalls) -> Iterator[Finding]:
    if whole := int((ops.kind == OpKind.GRAPH).sum()):
        yield Finding(
            "whole_graph_records",
            f"The kernels of {count(whole, 'graph replay')} were not recorded. The replays count as busy "
            "time, with no roles.",
            "Record with nsys profile --cuda-graph-trace=node.",
        )
    graphed = at(calls.of_kind(CallKind.GRAPH_LAUNCH), ops.launch, False)
    stalled = int(ops.in_call_ns[graphed].sum())
    launch = median(calls.duration[calls.of_kind(CallKind.GRAPH_LAUNCH)])
    if launch > _SLOW_GRAPH_LAUNCH_NS and stalled > 0.01 * Intervals.union(ops.start, ops.end).length:
        yield Finding(
            "slow_graph_launch",
            f"The GPU idled for {duration(stalled)} inside graph launch calls. The profiler makes these "
            "calls far slower, so the step without it has little of that time.",
            "Compare the step time with the engine's own figure, measured without a profiler.",
        )


def _check_steps(steps: Steps) -> Iterator[Finding]:
    if (inferred := (steps.inferred > 0) & ~steps.of_phase(Phase.IDLE, Phase.UNKNOWN)).any():
        yield Finding(
            "inferred_phases",
            f"No mark gives the phase of {count(int(inferred.sum()), 'step')}, so it is inferred from the "
            "kernels. Tokens are unknown, a prefill may hold decodes too, and a short one may pass for a "
            "decode.",
            "Record with the engine's own profiler, or mark steps with gpuscope.step(phase=...).",
        )
    elif len(steps) > 1 and (steps.mark == MISSING).all():
        yield Finding(
            "unmarked_steps",
            "There are no step marks, so a step is one period of the repeating kernels. That may be a layer.",
            "Check the count of steps. To mark them, use gpuscope.step or the profiler's step().",
        )
    if not len(steps):
        yield Finding(
            "no_steps",
            "There are no step marks and nothing repeats, so the whole trace is analysed, start-up included. "
            "Advice on host time is withheld.",
            "Record several steps, and mark them with gpuscope.step or the profiler's step().",
        )
    elif len(steps) == 1:
        yield Finding(
            "single_step",
            "There is one step, so noise is unknown. In a running job, host work at its start may hide "
            "behind the step before.",
            "Record five steps or more.",
        )
    elif steps.warm_up.any():
        cold = np.flatnonzero(steps.warm_up)
        took = duration(int((steps.end - steps.start)[cold].sum()))
        which = "The first step" if cold.tolist() == [0] else numbers(cold.tolist(), "Step")
        are, them = ("is", "it") if len(cold) == 1 else ("are", "them")
        yield Finding(
            "warm_up_step",
            f"{which} took {took}, far more than later ones, and {are} left out as warm-up.",
            f"Use --window all to include {them}.",
        )
