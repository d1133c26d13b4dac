"""No gain beats physics. The floors come from the simulated ops alone."""

import statistics
from collections import defaultdict

import pytest
from simulator import Collective, Kernel

HOST_ONLY = {"cuda_graph", "sync", "host_stall", "data_loading"}
BALANCING = {"rebalance_experts", "rebalance_sequences", "slow_gpu"}
HIDING = {"overlap", "link"}
ALL_AT_ONCE = {
    "cuda_graphs": True,
    "remove_syncs": True,
    "fuse": True,
    "group_experts": True,
    "overlap": True,
    "balance": True,
    "link": 4,
}
KIND = {"cuda_graphs": "cuda_graph", "remove_syncs": "sync", "balance": "rebalance_experts"}
SLACK = 0.97  # for jitter, and for a median over other steps


def kept_ns(op, kinds, machine):
    """The part of an op's time that no change of these kinds can take off its stream."""
    if isinstance(op.op, Collective):
        return 0 if kinds & HIDING or op.op.pair else op.op.ns
    if not isinstance(op.op, Kernel):
        return 0
    large = op.name in [machine.kernels[key] for key in ("dense_gemm", "expert_gemm", "decode", "prefill")]
    return op.end - op.start if large or kinds <= HOST_ONLY | BALANCING | HIDING else 0


def floor_ns(served, phase, kinds):
    loop, batches = served.loop, defaultdict(dict)
    # A phase under another name is held to the shortest that it could be.
    steps = served.of_phase(phase) or served.of_phase("draft") or served.of_phase("decode")
    for step in steps:
        batches[step.batch][step.rank] = sum(kept_ns(op, kinds, loop.machine) for op in step.ops)
    floors = []
    for index, work in batches.items():
        stages = defaultdict(list)
        for rank, ns in work.items():
            stages[rank // loop.ranks].append(ns)
        if index in loop.dummy and kinds & BALANCING:
            stages[0] += [sum(kept_ns(op, kinds, loop.machine) for op in served.of_phase("idle")[0].ops)]
        # Ranks that meet in each layer go at the slowest's pace, unless work moves between them.
        paces = [(min if kinds & BALANCING else max)(ranks) for ranks in stages.values()]
        # A batch's next token needs its last, which has been through every stage.
        floors.append(sum(paces) if loop.in_flight == 1 else max(paces))
    # Step times are medians, but a speedup is end to end, and so counts the few light steps too.
    return SLACK * min(statistics.median(floors), statistics.mean(floors))


def faults(run, gain, kinds):
    floors = {name: floor_ns(run.served, name, kinds) for name in run.phases}
    steps = [(each["phase"], each["predicted_step_ns"]) for each in gain.get("phases", [gain])]
    found = [f"{name} {ns} ns, under {floors[name]:.0f}" for name, ns in steps if ns < floors[name]]
    # The high end may take the step without the profiler to be at the top of its range.
    for end, baseline in (("speedup", "unprofiled_ns"), ("high", "unprofiled_high_ns")):
        # No mix of phases gains more than the one that can gain most.
        most = max(each[baseline] / floors[name] for name, each in run.phases.items())
        if gain[end] > most:
            found.append(f"{end} {gain[end]:.3f}x, over {most:.3f}")
    return found


def test_no_advice_beats_physics(record, random_loop):
    run = record(random_loop)
    advice, plan = run.analysis["recommendations"], run.analysis["plan"]
    found = {each["title"]: faults(run, each, {each["kind"]}) for each in advice}
    if plan:
        kinds = {each["title"]: each["kind"] for each in advice}
        # A change that gains nothing alone has no kind here, so it may be any.
        planned = [
            {kinds[title]} if title in kinds else {"any", *BALANCING, *HIDING} for title in plan["changes"]
        ]
        found["plan"] = faults(run, plan, set().union(*planned))
    assert not any(found.values()), (found, random_loop)


def test_no_whatif_beats_physics(record, random_loop):
    run = record(random_loop)
    asked = [{name: value} for name, value in ALL_AT_ONCE.items()]
    asked += [{"cuda_graphs": True, "remove_syncs": True}, ALL_AT_ONCE]
    found = {
        " ".join(changes): faults(run, run.whatif(**changes), {KIND.get(name, name) for name in changes})
        for changes in asked
    }
    assert not any(found.values()), ({name: why for name, why in found.items() if why}, random_loop)


@pytest.mark.kinds("overlap", "async", "hopping_graphs", "pipeline")
def test_a_faster_role_leaves_the_others_in_order(record, random_loop):
    run = record(random_loop)
    experts, loop = random_loop.machine.kernels["expert_gemm"], random_loop
    others = [
        statistics.median(
            sum(kept_ns(op, HOST_ONLY, loop.machine) for op in step.ops if op.name != experts)
            for step in run.served.of_phase("decode", rank)
        )
        for rank in range(loop.stages)
    ]
    gain = run.whatif(scale={"expert_gemm": 0.01}, remove_syncs=True, cuda_graphs=True)
    assert gain["predicted_step_ns"] >= SLACK * (sum(others) if loop.in_flight == 1 else max(others)), loop
