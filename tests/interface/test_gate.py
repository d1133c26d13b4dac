"""`diff --fail-over`: what fails, what passes, and what it cannot tell."""

import json

import numpy as np
import pytest
from simulator import Loop, serve
from sketch import GEMM, Sketch, load, load_run

import gpuscope
from gpuscope.analysis.slowdown import Slowdown, StepTimes

HEADLINES = {0: "Passes the 5% gate", 1: "Fails the 5% gate", 2: "Cannot tell"}


def decode(times, size=8):
    return [(f"step[DECODE bs={size}]", time) for time in times]


def prefill(times, size=512):
    return [(f"step[EXTEND bs=1 toks={size}]", time) for time in times]


def served(steps):
    """Steps of one kernel each, launched long before, that take so many microseconds."""
    sketch, now = Sketch(), 1000
    for place, (mark, time) in enumerate(steps):
        sketch.mark(mark, 4 * place, 4 * place + 3)
        sketch.kernel(GEMM, now, now := now + time, 4 * place + 1)
    return sketch


STEADY, NOISY = decode([100] * 12), decode([100, 140, 80, 150, 95, 70])


@pytest.mark.parametrize(
    ("before", "after", "code", "words"),
    [
        (STEADY, decode([120, 300, 125, 400, 121, 240]), 1, "82% slower"),
        (STEADY, decode([100, 100, 100, 300] * 3), 1, "50% slower on average"),
        (NOISY, [(mark, 1.2 * time) for mark, time in NOISY], 1, "20% slower"),
        (decode([100]), decode([110]), 1, "10% slower"),
        (STEADY, decode([100, 130]), 1, "15% slower"),
        (STEADY, decode([104] * 12), 0, "4.0% slower"),
        (STEADY, decode([50, 90, 60, 55, 80]), 0, "1.67x as fast"),
        (STEADY, decode([100] * 6 + [900] + [100] * 5), 0, "stalled once"),
        (NOISY, decode([108, 150, 75, 145, 104, 90]), 0, "no change beyond the noise"),
        (decode([100, 130] * 5 + [100]), decode([130, 100] * 5 + [130]), 0, "no change beyond the noise"),
        (NOISY, decode([140, 150, 75, 145, 135, 140]), 2, "too noisy"),
        (STEADY, prefill([150]) + STEADY, 0, "occurs only after"),
        (prefill([150]) + STEADY, prefill([150] * 3), 2, "a decode step occurs only before"),
        (STEADY, decode([130] * 12, 16), 2, "other batch sizes"),
        (STEADY, decode([90] * 12, 4), 2, "other batch sizes"),
        (STEADY, decode([110] * 12, 4), 1, "at least 10% slower"),
        (STEADY, decode([101] * 12, 16), 0, "batches differ"),
        (prefill([500] * 3), prefill([505] * 3, 516), 0, "batches differ"),
        (prefill([500] * 3), prefill([650] * 3, 516), 1, "at least 28% slower"),
        (STEADY + decode([80] * 3, 2), decode([80] * 3, 2) + decode([150] * 12, 16), 2, "other batch sizes"),
    ],
)
def test_the_headline_agrees_with_the_exit_code(command, tmp_path, before, after, code, words):
    sides = served(before).write(tmp_path / "a.json"), served(after).write(tmp_path / "b.json")
    found = command("diff", *sides, "--fail-over", "5%")
    assert found.code == code
    assert found.out.startswith(HEADLINES[code]) and words in " ".join(found.out.split())


def test_steps_without_time_do_not_pass(command, tmp_path):
    sides = served(STEADY).write(tmp_path / "a.json"), served(decode([0] * 12)).write(tmp_path / "b.json")
    found = command("diff", *sides, "--fail-over", "5%", "--json")
    result = json.loads(found.out)
    assert (found.code, result["gate"]["outcome"], result["phases"][0]["after_ns"]) == (2, "unknown", None)
    with pytest.warns(UserWarning, match="has no time"):
        assert gpuscope.diff(*sides).slower_by(0.05) == ["decode"]


def test_a_whole_trace_of_fewer_steps_is_not_taken_for_as_quick():
    found = gpuscope.diff(load(served(STEADY)), load(served(decode([200] * 6))), window="all")
    with pytest.warns(UserWarning, match="different numbers of steps"):
        assert found.slower_by(0.05) == ["all"]


@pytest.mark.parametrize("steps", [2, 3, 4])
def test_the_last_step_which_lacks_its_gap_hides_no_slow_scheduler(steps):
    sides = [load_run(serve(Loop(steps=steps, schedule_ns=ns))) for ns in (150_000, 5_150_000)]
    (found,) = gpuscope.diff(*sides).phases.itertuples()
    assert [found.before_ns, found.after_ns] == [gpuscope.analyze(s).phases["step_ns"][0] for s in sides]
    assert (found.after_steps, found.change_ns) == (steps, pytest.approx(5e6, rel=0.03))


def test_a_finding_about_the_pair_is_shown_everywhere():
    found = gpuscope.diff(load(served(STEADY)), load(served(prefill([150]) + STEADY)))
    assert found.health[found.health["side"] == "both"]["code"].tolist() == ["uncompared_phase"]
    assert "! A prefill step occurs only after" in repr(found)
    assert "<p>A prefill step occurs only after, so" in found._repr_html_()


@pytest.mark.parametrize("steps", [4, 12])
def test_the_error_rates(steps):
    dice, sizes = np.random.default_rng(steps), np.ones(steps, np.int64)

    def fails(before, after):
        return bool(Slowdown.of(StepTimes(before, sizes), StepTimes(after, sizes)).proof(0.05))

    pairs = dice.lognormal(0, 0.1, (150, 2, steps))
    assert np.mean([fails(*pair) for pair in pairs]) < 0.06
    assert all(fails(old, old * dice.choice([1.2, 1.3, 4], steps)) for old, _ in pairs)
    assert not any(fails(old, old * 1.04) for old, _ in pairs)
