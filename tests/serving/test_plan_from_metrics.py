"""Against a server whose true step times, stalls and goodputs are known."""

import json

import pandas as pd
import pytest

import gpuscope
from gpuscope.analysis.server_check import check_against
from gpuscope.errors import InputError
from tests.simulator.requests import Service, goodput, recorded

LONG_PROMPTS = Service(rate=3.2, prompt=4000, output=60)
LONG_ANSWERS = Service(rate=14, prompt=300, output=100, per_request=0.0004)
LIGHT = Service(rate=2, prompt=300, output=100)


def run(folder, service=LONG_PROMPTS, engine="sglang", edit=None, number=600, **more):
    stall = recorded(folder, service, engine, number, **more)
    if edit:
        saved = json.loads((folder / "metrics.json").read_text())
        edit(saved, saved["unprofiled"]["totals"])
        (folder / "metrics.json").write_text(json.dumps(saved))
    return stall


def as_it_runs(folder, **options):
    return gpuscope.plan(folder, workers="1xtp1", concurrency=[2], **options)


@pytest.mark.parametrize("service", [LONG_PROMPTS, LONG_ANSWERS], ids=["long prompts", "long answers"])
@pytest.mark.parametrize(("engine", "overlap"), [("sglang", False), ("sglang", True), ("vllm", False)])
def test_the_true_stall_and_step_times_are_found(service, engine, overlap, tmp_path):
    stall = run(tmp_path, service, engine, overlap=overlap)
    plan = as_it_runs(tmp_path, parallel="tp1")
    today, prefill_ms = plan.today, plan.fit.steps.total_ms[1]
    assert today.stall_low <= stall <= today.stall_high < today.stall_low + 0.3
    # Only SGLang without overlap times its steps cleanly. The rest is inferred.
    near = 0.05 if (engine, overlap) == ("sglang", False) else 0.3
    step_ms = 1000 * (service.step + service.per_request * today.batch)
    assert today.decode_ms == pytest.approx(step_ms, rel=near)
    own_s = service.per_token * service.prompt
    if engine == "sglang":
        assert prefill_ms == pytest.approx(1000 * (service.step + own_s), rel=near)
    else:  # its prompts never run alone, so only what they add to a step is measured
        assert today.prefill_share == pytest.approx(service.rate * own_s, rel=near)
    assert (today.rate, plan.input_tokens) == pytest.approx((service.rate, service.prompt), rel=0.1)
    assert (plan.fit.source, plan.layouts.kv_tokens[0]) == ("metrics", 2_000_000)


@pytest.mark.parametrize(
    ("service", "prefillers", "verdict"),
    [(LONG_PROMPTS, 7, "disaggregate"), (LIGHT, 1, "stay_colocated")],
    ids=["split", "stay"],
)
def test_the_verdict_is_the_true_one(service, prefillers, verdict, tmp_path):
    run(tmp_path, service, overlap=verdict != "disaggregate")
    plan = gpuscope.plan(tmp_path)
    assert (plan.verdict, plan.gpus, plan.today.gpus) == (verdict, 8, 1)
    assert "Prefill stalls decode for" in "".join(repr(plan).splitlines()[:4])
    if verdict == "disaggregate":
        limits = plan.ttft_limit_ms / 1000, plan.tpot_limit_ms / 1000
        together = max(goodput(service, 8, 0, *limits), goodput(service, 8, 0, *limits, "mixed", 512))
        assert goodput(service, 8, prefillers, *limits) > 1.1 * together
        assert f"prefill {prefillers} x 1, decode {8 - prefillers} x 1" in plan.summary
    else:
        assert plan.today.stall_high < 0.1


def test_no_pools_are_named_where_overlap_hides_how_a_step_grows(tmp_path):
    run(tmp_path, overlap=True)
    plan = gpuscope.plan(tmp_path)
    found = plan.comparison
    # The test above shows that seven are best, and five do no better than chunks.
    assert (plan.verdict, found.prefill_workers_low, found.prefill_workers_high) == ("too_close", 5, 7)
    assert found.best not in plan.summary
    assert "--benchmarks" in found.measure


@pytest.mark.parametrize("service", [LONG_PROMPTS, LONG_ANSWERS], ids=["long prompts", "long answers"])
def test_analyze_takes_overlap_out_as_plan_does(service, tmp_path):
    run(tmp_path, service, overlap=True, edit=lambda saved, _: saved.update(after=saved["unprofiled"]))
    server = gpuscope.analyze(tmp_path).server
    steps = server.decode
    true_ns = 1e9 * (service.step + service.per_request * steps.batch)
    assert steps.step_low_ns <= true_ns <= steps.step_high_ns
    assert steps.step_ns / 1e6 == pytest.approx(as_it_runs(tmp_path).today.decode_ms, rel=0.001)
    assert server.decode_after == steps
    assert server.prefill_token_ns / 1e9 == pytest.approx(
        service.per_token + service.step / service.prompt, rel=0.2
    )
    row = {"phase": "decode", "requests": steps.batch, "tokens": steps.batch}
    for estimate, disagrees in ((true_ns, False), (true_ns / 2, True)):
        times = {f"unprofiled{end}_ns": estimate for end in ("", "_low", "_high")}
        assert (check_against(server, pd.DataFrame([row | times])).agrees is False) == disagrees


def test_thin_evidence_gives_a_wider_range(tmp_path):
    widths = []
    for number in (12, 600):
        run(tmp_path, number=number)
        point = as_it_runs(tmp_path).points.iloc[0]
        widths.append(point.ttft_high_ms / point.ttft_low_ms)
    assert widths[0] > 1.1 * widths[1]


def test_options_win_over_the_run(tmp_path):
    run(tmp_path, device="cpu")
    plan = as_it_runs(tmp_path, input_tokens=2000, kv_tokens=50_000, tpot_ms=70, length_spread=0)
    assert "The TTFT limit is a guess, and the answer turns on it. Give --ttft-ms." in plan.notes
    assert (plan.input_tokens, plan.layouts.kv_tokens[0], plan.tpot_limit_ms) == (2000, 50_000, 70)
    assert plan.fit.steps.total_ms[1] == pytest.approx(90, rel=0.15)
    assert repr(plan).startswith("[CPU]")
    assert repr(gpuscope.analyze(tmp_path)).startswith("[CPU]")


def without(*prefixes):
    def edit(_, totals):
        for name in [name for name in totals if name.startswith(prefixes)]:
            del totals[name]

    return edit


def test_short_answers_that_are_not_streamed_still_show_the_stall(tmp_path):
    def unstreamed(_, totals):
        totals.update({f"tpot.{part}": totals.pop(f"itl.{part}") for part in ("sum", "count")})

    stall = run(tmp_path, overlap=True, edit=unstreamed)
    today = as_it_runs(tmp_path).today
    assert today.stall_low <= stall <= today.stall_high
    assert today.decode_ms == pytest.approx(10 + 0.1 * today.batch, rel=0.3)
    assert today.stall_share == pytest.approx(1 - today.decode_ms / today.tpot_ms, abs=0.01)


def test_a_split_for_clients_in_step_says_that_it_is_for_other_arrivals(tmp_path):
    def unstalled(_, totals):
        totals["itl.sum"] = totals["itl.count"] * totals["decode.b_us"] / totals["decode.b"] / 1e6

    run(tmp_path, edit=unstalled)
    plan = gpuscope.plan(tmp_path)
    assert (plan.verdict, round(plan.today.stall_share, 1)) == ("disaggregate", 0)
    assert "for random arrivals" in plan.summary


REFUSED = {
    "the server was idle": {"edit": without("input", "output", "prefill", "decode", "itl", "running")},
    "no prefill was seen": {"edit": without("input", "prefill")},
    "too few decode steps": {"edit": without("decode")},
    "hold no lengths": {"edit": without("input", "output", "computed")},
    "cover no stretch of time": {"edit": without("seconds")},
    "only 3 requests finished": {"number": 3},
    "disaggregated already": {"edit": lambda saved, _: saved.update(role="decode")},
    "how many GPUs": {"engine": "vllm"},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_run_that_says_too_little_is_refused(message, tmp_path):
    run(tmp_path, **{"number": 30} | REFUSED[message])
    with pytest.raises(InputError, match=message):
        gpuscope.plan(tmp_path)


def test_options_supply_what_a_run_lacks(tmp_path):
    run(tmp_path, edit=without("input", "output", "computed", "itl", "ttft"))
    today = as_it_runs(tmp_path, input_tokens=4000, output_tokens=60).today
    assert (today.rate, today.prefill_share) == pytest.approx((3.2, 0.54), rel=0.1)
    run(tmp_path, engine="vllm")
    assert gpuscope.plan(tmp_path, measured_gpus=4, workers="1xtp4", concurrency=[2]).today.gpus == 4
