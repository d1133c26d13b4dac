import numpy as np

import gpuscope
from gpuscope.advice.advisor import _fits
from gpuscope.advice.diagnosis import Proposal


def test_a_plan_joins_no_changes_that_exclude_each_other(corpus):
    trace = corpus / "serving-dense/sglang-qwen3-8b-mi300x/decode.json.gz"
    analysis = gpuscope.analyze(gpuscope.load(trace, config=corpus / "models/Qwen3-8B"))
    by_kind = {each.kind: each for each in reversed(analysis.recommendations)}
    assert "16-bit KV cache" in by_kind["fusion"].fix
    assert by_kind["fusion"].title in analysis.plan.changes
    assert by_kind["lower_cache"].title not in analysis.plan.changes


def test_two_swaps_conflict_in_any_of_their_places():
    def swap(ops, **places):
        return Proposal("fusion", "", None, [], None, np.array(ops), swaps=True, **places)

    chains = swap([0], places=(np.array([0]), np.array([1])), more={"a third chain": np.array([2])})
    assert [_fits([chains], swap([op])) for op in range(4)] == [False, False, False, True]


def test_evidence_about_one_phase_gives_its_share_of_that_phase(corpus):
    trace = corpus / "moe/sglang-qwen3-30b-a3b-tp4ep4-gb300"
    analysis = gpuscope.analyze(gpuscope.load(trace, config=corpus / "models/Qwen3-30B-A3B"))
    [fp8] = (each for each in analysis.recommendations if each.kind == "lower_weights")
    said = " ".join(fp8.evidence)
    assert "35% of the critical path in a decode step" in said
    assert "26% of the critical path in a prefill step" in said
    [graphs] = (each for each in analysis.recommendations if each.kind == "cuda_graph")
    assert "22% of the critical path in a prefill step." in graphs.evidence[0]
