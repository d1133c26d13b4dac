"""No time vanishes."""

from dataclasses import replace

import numpy as np
import pytest

import gpuscope


def test_a_step_lasts_until_the_next_one_starts(record, random_loop):
    run = record(random_loop)
    name = "verify" if run.served.of_phase("verify") else "decode"
    # A full pipeline's steps come in bunches, so their median may lie anywhere in the middle.
    low, high = np.percentile([step.ns for step in run.served.of_phase(name) if step.closed], [30, 70])
    found = run.phases[name] if random_loop.marks else run.main
    assert 0.97 * low <= found["step_ns"] <= 1.03 * high, random_loop


def test_the_steps_hold_all_the_time_with_requests_in_flight(record, random_loop):
    run = record(random_loop)
    for rank in range(len(run.paths)):
        truth = [step for step in run.served.truth if step.rank == rank]
        found = sum(step["duration_ns"] for step in run.analysis["steps"] if step["rank"] == rank)
        total, usual = sum(step.ns for step in truth), run.served.phase_ns(truth[-1].phase, rank)
        # A step with no successor may or may not be given the host's time after its last op.
        unsure = sum(max(0, usual - step.ns) for step in truth if not step.closed)
        # Without marks, a period need not start where a step does, so one is lost at the ends.
        lost = 0 if random_loop.marks else 2 * usual
        assert 0.98 * total - lost <= found <= 1.02 * total + unsure, (rank, random_loop)


@pytest.mark.kinds("pauses")
def test_a_pause_with_no_requests_is_in_no_step(record, random_loop):
    run = record(random_loop)
    longest = max(step.ns for step in run.served.truth)
    assert max(step["duration_ns"] for step in run.analysis["steps"]) <= 1.05 * longest, random_loop
    assert run.phases["prefill"]["step_ns"] == pytest.approx(run.served.phase_ns("prefill"), rel=0.05)


@pytest.mark.kinds("pauses")
def test_a_pause_is_reported_as_idle(record, random_loop):
    run = record(random_loop)
    idle = run.analysis["idle"]
    assert idle["pauses"] == random_loop.waves - 1, random_loop
    assert idle["ns"] == pytest.approx(run.served.idle_ns(), rel=0.03), random_loop


@pytest.mark.kinds("dummy_batches")
def test_dummy_batches_count_as_device_work(record, random_loop):
    run = record(random_loop)
    busy, idle = (device["busy_ns"] for device in run.analysis["devices"])
    assert idle / busy == pytest.approx(run.served.busy_ns(1) / run.served.busy_ns(0), rel=0.03), random_loop


@pytest.mark.kinds("drafts")
def test_drafts_keep_their_own_time(record, random_loop):
    loop = replace(random_loop, marks="sglang")
    run = record(loop)
    found = sum(step["duration_ns"] for step in run.analysis["steps"] if step["phase"] == "draft")
    assert found == pytest.approx(sum(step.ns for step in run.served.of_phase("draft")), rel=0.03), loop


@pytest.mark.kinds("sync", "overlap")
def test_diff_sees_time_that_is_added_between_steps(record, random_loop):
    before, after = record(random_loop), record(replace(random_loop, schedule_ns=15_000_000))
    comparison = gpuscope.diff(before.recording, after.recording)
    (phase,) = comparison.to_dict()["phases"]
    added = after.served.phase_ns() - before.served.phase_ns()
    assert phase["change_ns"] == pytest.approx(added, rel=0.03), random_loop
    assert len(comparison.slower_by(0.05)) == 1
