"""The verdict agrees with the GPU, and no single event sets it."""

import statistics
from dataclasses import replace

import pytest
from simulator import COSTLY, H100, MI300X, Kernel, Loop, Stall

import gpuscope


def kernel_share(served, phase):
    """The share of a step that kernels take: on the busiest GPU, or on the way through the stages."""
    loop, work, periods = served.loop, [], []
    for rank in range(len(served.spans)):
        steps = [step for step in served.of_phase(phase, rank) if step.closed]
        kernels = [sum(op.end - op.start for op in step.ops if isinstance(op.op, Kernel)) for step in steps]
        work.append(statistics.median(kernels or [0]))
        periods += [step.ns for step in steps]
    stages = [max(work[first : first + loop.ranks]) for first in range(0, len(work), loop.ranks)]
    return max(*stages, sum(stages) / loop.in_flight) / statistics.mean(periods)


def possible(share):
    """These loops spend little in transfers, so what kernels leave is the host's. None gives no verdict."""
    return {None, *(["compute"] if share > 0.4 else []), *(["host", "launch"] if share < 0.6 else [])}


def test_each_phase_has_the_verdict_of_its_gpu_without_the_profiler(record, random_loop):
    run = record(random_loop)
    for name in {step.phase for step in run.served.truth} - {"idle"}:
        found = run.phases[name] if random_loop.marks else run.main
        share = kernel_share(run.unprofiled, name)
        assert found["bound"] in possible(share), (name, share, random_loop)


def test_the_whole_run_has_a_verdict_that_one_of_its_phases_could_have(record, random_loop):
    run = record(random_loop)
    names = {step.phase for step in run.served.truth} - {"idle"}
    shares = [kernel_share(served, name) for name in names for served in (run.served, run.unprofiled)]
    assert run.analysis["critical_path"]["bound"] in set().union(*map(possible, shares)), (
        shares,
        random_loop,
    )


@pytest.mark.kinds("sync", "async")
@pytest.mark.parametrize("kind", ["host", "copy"])
def test_one_huge_stall_changes_no_verdict(record, random_loop, kind):
    loop = replace(random_loop, stalls=(Stall(kind, 700_000_000),))
    calm, stalled = record(random_loop), record(loop)
    assert kernel_share(calm.unprofiled, "decode") > 0.6
    assert stalled.main["step_ns"] == pytest.approx(calm.served.phase_ns(), rel=0.03), loop
    assert (stalled.main["bound"], stalled.analysis["critical_path"]["bound"]) == ("compute", "compute"), loop


@pytest.mark.parametrize("machine", [H100, MI300X], ids=str)
@pytest.mark.parametrize("kind", ["collective", "malloc"])
def test_one_huge_wait_in_a_collective_changes_no_verdict(record, machine, kind):
    stalls = (Stall(kind, 700_000_000),)
    run = record(Loop(machine, "overlap", ranks=2, layers=3, steps=9, profiler=COSTLY, stalls=stalls))
    # Alone, the rank that waited cannot see that its peer was late.
    for analysis in (run.analysis, gpuscope.analyze(run.paths[0]).to_dict()):
        (phase,) = analysis["phases"]
        assert phase["step_ns"] == pytest.approx(run.served.phase_ns(), rel=0.03)
        assert (phase["bound"], analysis["critical_path"]["bound"]) == ("compute", "compute")


@pytest.mark.kinds("slow_scheduler")
def test_one_huge_copy_does_not_hide_a_slow_host(record, random_loop):
    loop = replace(random_loop, gpu=1, stalls=(Stall("copy", 2_000_000_000),))
    run = record(loop)
    assert (run.main["bound"], run.analysis["critical_path"]["bound"]) == ("host", "host"), loop
