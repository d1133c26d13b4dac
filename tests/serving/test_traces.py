"""Step times from traces, and what `analyze` says of disaggregation."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from serving_cases import model, served
from sketch import DECODE, GEMM, load, queued

import gpuscope
from gpuscope.errors import InputError
from gpuscope.readers.inputs.options import Options, read_options
from gpuscope.render.serving import answer
from gpuscope.results.planning_sources import evidence_in, with_options
from gpuscope.rules import load_rules
from gpuscope.serving.steptime import layout_of

VARIED = [step for n in range(1, 9) for step in [(0, 4 * n)] * 3 + [(100 * n, 0)]] + [(0, 32)]
STALLED = ([(0, 8)] * 2 + [(0, 16)] * 2 + [(200, 0)]) * 8 + [(0, 16)]


def fitted(*sketches, **options):
    given = read_options(Options(**options), load_rules())
    return evidence_in(with_options(load(*sketches), given)).calibration


def test_each_part_is_fitted_to_its_own_time():
    found = fitted(served(VARIED))
    assert found.model.decode_ms(20, 0) == pytest.approx([0.14, 0.52, 0, 0], rel=0.03, abs=1e-4)
    assert found.model.prefill_ms(500) == pytest.approx([0.6, 1.9, 0, 0], rel=0.03, abs=1e-4)
    assert (found.largest_batch, found.prompts, found.model.gpus) == (32, (100, 800), 1)
    assert found.step_error < 0.02


def test_one_batch_size_leaves_larger_ones_in_doubt():
    found = fitted(served([(0, 8), (0, 8), (200, 0)] * 6))
    at, beyond = ([draw.decode_ms(batch, 0).sum() for draw in found.draws] for batch in (8, 128))
    assert max(at) / min(at) < 1.25 < 1.6 < max(beyond) / min(beyond)
    assert "Record while the load rises" in " ".join(found.notes)


def test_two_steps_have_no_error_to_report_and_smaller_batches_are_extrapolated():
    recording = load(served([(0, 32), (200, 0)]))
    found = gpuscope.plan(
        recording, layout="colocated", input_tokens=200, output_tokens=50, concurrency=[2, 32]
    )
    assert found.fit.step_error is None
    assert found.points.extrapolated.tolist() == [["batch"], []]


@pytest.mark.parametrize(("collective", "batch"), [("experts", 64), ("tensor", 32)])
def test_ranks_add_their_batches_only_under_expert_parallelism(collective, batch):
    found = fitted(*(served(VARIED, rank, 2, collective) for rank in range(2)))
    assert (found.model.gpus, found.model.data_parallel, found.largest_batch) == (2, batch == 64, batch)
    two, one = (model.decode_ms(batch, 0) for model in (found.model, found.model.resized(1, 8)))
    assert two[2] == pytest.approx(0.1, rel=0.03) and one[2] == 0
    assert 1.6 < one[1] / two[1] <= 2


@pytest.mark.parametrize("gpus", [1, 2, 16, 32])
def test_a_ranks_own_batch_sets_its_attention_time_on_any_number_of_ranks(gpus):
    eight = replace(model((1, 2, 4, 8, 16, 32), (0, 0, 1, 2, 3), fixed=5), parallel=layout_of(8, True))
    for each in (1, 2, 4, 9):
        expected = eight.decode_ms(8 * each, 0)[0]
        assert eight.resized(gpus, 8).decode_ms(gpus * each, 0)[0] == pytest.approx(expected) and expected > 5


def test_the_chunk_that_gains_are_measured_against_is_named():
    recording = load(served([(0, 8), (0, 8), (100, 8), (0, 8)]))
    found = gpuscope.plan(recording, layout="chunked", gpus=1, input_tokens=64, output_tokens=8)
    assert "Gains are over chunks of 100 tokens, the largest recorded" in " ".join(found.notes)


def test_detailed_marks_give_the_context():
    mark = "execute_8_context_0(sq0sk0sqsq0sqsk0)_generation_8(sq8sk16000sqsq8sqsk16000)"
    sketch = served(VARIED[:4] * 2)
    for event in sketch.events:
        event["name"] = mark if "generation_4(" in event["name"] else event["name"]
    assert fitted(sketch).longest_context == 2000


def test_a_missing_phase_is_named_or_filled_from_the_cost_model(config):
    decodes = served([(0, 8)] * 6)
    with pytest.raises(InputError, match=r"no prefill step.*while new requests arrive"):
        fitted(decodes)
    with pytest.raises(InputError, match="no decode step"):
        fitted(served([(200, 0)] * 6))
    found = fitted(decodes, config=config())
    assert found.prompts is None and "than one token, so the cost model" in found.notes[1]
    # Eight of Qwen3-30B-A3B's experts in each layer take an H100 over a millisecond to read.
    assert "faster than this GPU's peaks" in found.notes[0]
    assert found.model.decode_ms(8, 0).sum() == pytest.approx(0.564, rel=0.1)


def test_a_prompt_of_one_token_is_no_prefill_step(config):
    sketch = served([(1, 0), *[(0, 1)] * 6])
    with pytest.raises(InputError, match="no prefill step with a count of more than one token"):
        fitted(sketch)
    assert fitted(sketch, config=config()).prompts is None


def test_the_option_gives_the_context():
    assert fitted(served(VARIED), context=5000).longest_context == 5000


def test_a_trace_of_prefill_alone_is_enough_with_a_config(config):
    recording = load(served([(20_000, 0)] * 4))
    found = gpuscope.plan(recording, config=config(), layout="colocated", gpus=1, concurrency=[2])
    assert found.input_tokens == 20_000 and "batch" in found.points.extrapolated[0]
    assert found.fit.steps.total_ms[1] == pytest.approx(80.5, rel=0.03)
    assert "no decode step" in " ".join(found.notes)


def test_one_phase_and_a_config_give_a_figure_that_is_no_recommendation(config):
    given = read_options(Options(config=config(), context=4128), load_rules())
    result = gpuscope.analyze(with_options(load(served([(0, 2000)] * 6)), given))
    found = result.serving
    assert vars(found.assumed_load) == {"requests": 2000, "input_tokens": 4000, "output_tokens": 256}
    assert found.replicas.low < found.replicas.speedup < found.replicas.high
    assert "disaggregation" not in [each.kind for each in result.recommendations]
    assert "assuming 2,000 requests of 4,000 tokens in and 256 out. To narrow" in answer(result, found)


def test_a_batch_whose_prompts_all_come_first_shows_no_mix(config):
    given = read_options(Options(config=config()), load_rules())
    one_batch, arriving = (
        gpuscope.analyze(with_options(load(served(steps)), given)).serving
        for steps in ([(200, 0)] * 4 + [(0, 4)] * 9, STALLED)
    )
    assert (one_batch.assumed_load.requests, one_batch.assumed_load.input_tokens) == (4, 200)
    assert arriving.assumed_load is None


def test_stalls_are_measured_and_a_flat_decode_step_makes_them_worth_removing():
    result = gpuscope.analyze(load(served(STALLED)))
    found = result.serving
    assert (found.prefill_steps, found.decode_steps, found.expert_traffic_ns) == (8, 33, None)
    assert (found.stall_ns, found.longest_stall_ns) == (8 * 1_300_000, 1_300_000)
    advice = next(each for each in result.recommendations if each.kind == "disaggregation")
    assert 1 < advice.low < advice.speedup < advice.high < 1 / (1 - found.stall_share) * 1.1
    assert advice.assumptions and "gpuscope plan" in advice.fix
    assert "Disaggregate: disaggregating gains" in repr(result)
    assert result.to_dict()["serving"]["stall_ns"] == found.stall_ns


@pytest.mark.parametrize(("gain", "opening"), [(1.003, "Neither: fusing gains under 2%"), (1.1, "Fuse: ")])
def test_a_fusion_that_helps_only_a_rare_phase_is_not_the_answer(gain, opening):
    analysis = SimpleNamespace(
        recommendations=[SimpleNamespace(kind="fusion", speedup=gain, needs_code=False)]
    )
    assert answer(analysis, SimpleNamespace(replicas=0.9, recommendation=None, assumed_load=None)).startswith(
        opening
    )


def test_a_fusion_that_needs_new_code_is_not_the_answer():
    analysis = SimpleNamespace(recommendations=[SimpleNamespace(kind="fusion", speedup=1.1, needs_code=True)])
    said = answer(analysis, SimpleNamespace(replicas=0.9, recommendation=None, assumed_load=None))
    assert said.startswith("Neither: fusing needs new code for its 1.10x")


def test_there_is_no_gain_where_decode_grows_with_its_batch():
    steps = ([(0, 2000)] * 2 + [(0, 4000)] * 2 + [(8000, 0)]) * 4 + [(0, 4000)]
    result = gpuscope.analyze(load(served(steps)))
    assert result.serving.stall_share > 0.2 and result.serving.replicas.speedup < 1
    assert "disaggregation" not in [each.kind for each in result.recommendations]


def test_a_mixed_step_stalls_by_what_it_adds():
    found = gpuscope.analyze(load(served([(0, 8), (0, 8), (100, 8), (100, 8), (0, 8)]))).serving
    assert (found.stall_ns, found.longest_stall_ns) == (800_000, 400_000)


def test_prompts_in_a_row_are_one_stall_and_an_idle_server_has_none():
    steps = [(0, 8), (0, 8), (100, 0), (100, 0), (0, 8)]
    assert gpuscope.analyze(load(served(steps))).serving.longest_stall_ns == 1_800_000
    assert gpuscope.analyze(load(served(steps, pause_after=1))).serving.stall_ns == 0


def test_expert_traffic_is_counted_and_all_reduces_are_not():
    experts, tensor = (
        gpuscope.analyze(load(*(served(STALLED, rank, 2, kind) for rank in range(2)))).serving
        for kind in ("experts", "tensor")
    )
    assert experts.expert_traffic_ns == pytest.approx(len(STALLED) * 100_000, rel=0.01)
    assert experts.single_gpus.prefill_share == 0.5
    assert (tensor.expert_traffic_ns, tensor.single_gpus) == (None, None)


def test_one_phase_gives_no_figure_and_says_what_to_record():
    found = gpuscope.analyze(load(queued([GEMM] * 3, 4, mark=DECODE))).serving
    assert (found.stall_ns, found.replicas, found.recommendation) == (None, None, None)
    assert "while requests arrive" in found.missing
    assert gpuscope.analyze(load(queued([GEMM] * 3, 4, mark="ProfilerStep#1"))).serving is None


def test_a_decode_step_that_counts_only_tokens_has_that_many_requests():
    sketch = queued([GEMM], steps=3, mark="gpuscope::step phase=decode tokens=8")
    assert gpuscope.analyze(load(sketch)).serving.decode_steps == 3
