"""Copies between GPUs are communication; other copies are not."""

import pytest
from sketch import ALL_REDUCE, GEMM, US, Sketch, analyze, causes, load

import gpuscope

PEER = "Memcpy PtoP (Device -> Device)"
LOCAL = "Memcpy DtoD (Device -> Device)"
DOWN = "Memcpy DtoH (Device -> Pinned)"
UP = "Memcpy HtoD (Pinned -> Device)"


def copy(sketch, name, start, end, launch, call="cudaMemcpyAsync", stream=7):
    by = sketch.call(call, launch, launch + 1)
    sketch.span("gpu_memcpy", name, start, end, stream, 0, inDevice=0, correlation=by, bytes=20_000_000)
    sketch.events[-1]["args"]["stream"] = stream


def between_gemms(name, call="cudaMemcpyAsync"):
    sketch = Sketch()
    sketch.kernel(GEMM, 10, 110, launch=0)
    copy(sketch, name, 110, 310, 2, call)
    sketch.kernel(GEMM, 310, 410, launch=4)
    return sketch


@pytest.mark.parametrize(
    ("name", "call", "cause"),
    [
        (PEER, "cudaMemcpyAsync", "communication"),
        (LOCAL, "hipMemcpyPeerAsync", "communication"),
        (DOWN, "cudaMemcpyPeerAsync", "communication"),
        (LOCAL, "cudaMemcpyPeerAsync", "memory"),
        (LOCAL, "hipMemcpyAsync", "memory"),
        (DOWN, "cudaMemcpyAsync", "memory"),
        (UP, "cudaMemcpyAsync", "memory"),
    ],
)
def test_a_copy_counts_by_where_it_goes(name, call, cause):
    sketch = between_gemms(name, call)
    device = analyze(sketch).devices.iloc[0]
    assert causes(sketch)[cause] == 200
    assert device.comm_ns == device.exposed_comm_ns == (200 * US if cause == "communication" else 0)
    assert (device.kernels, device.role_ns) == (2, {"dense_gemm": 200 * US})


def test_one_name_can_be_both_local_and_between_gpus():
    sketch = between_gemms(LOCAL, "hipMemcpyPeerAsync")
    copy(sketch, LOCAL, 410, 420, 6, "hipMemcpyAsync")
    assert list(load(sketch).ops.role) == ["dense_gemm", "communication", "dense_gemm", "copy"]
    assert analyze(sketch).overlap[["collective", "count"]].to_numpy().tolist() == [["peer_copy", 1]]


def test_a_peer_copy_hides_behind_kernels_and_holds_no_sms():
    sketch = Sketch()
    sketch.kernel(GEMM, 10, 160, launch=0)
    copy(sketch, PEER, 10, 210, 2, stream=9)
    row = analyze(sketch).overlap.astype(object).fillna("none").iloc[0]
    assert (row.library, row.hidden_ns, row.exposed_ns, row.sms) == ("copy engine", 150 * US, 50 * US, "none")


def test_a_peer_copy_is_all_transfer():
    kind = analyze(between_gemms(PEER)).collectives.kinds.iloc[0]
    assert (kind.wait_ns, kind.transfer_ns, kind.verdict, kind.bus_gbps) == (0, 200 * US, "transfer", 100)


def test_a_faster_link_shortens_a_peer_copy():
    found = gpuscope.whatif(load(between_gemms(PEER)), link=2, window="all")
    assert 90 * US <= found.baseline_ns - found.predicted_ns <= 100 * US


def test_peer_copies_are_not_paired_across_ranks():
    """Rank 1 is steadily 40 us behind. That is no offset between the clocks, and nobody waits."""
    ranks = [Sketch(rank, 2) for rank in range(2)]
    for rank, sketch in enumerate(ranks):
        for turn in range(20):
            start = 100 + 300 * turn + 40 * rank
            sketch.kernel(GEMM, start, start + 100, launch=4 * turn)
            copy(sketch, PEER, start + 100, start + 200, 4 * turn + 2)
    found = analyze(*ranks).collectives
    assert (found.matched, set(found.clock_shift_ns.values())) == (0, {0})


def test_peer_copies_do_not_make_other_waits_known():
    sketch = between_gemms(PEER)
    sketch.kernel(ALL_REDUCE, 410, 500, launch=6)
    assert analyze(sketch).collectives.wait_ns == {0: None}
