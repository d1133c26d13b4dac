import pytest
from hypothesis import given
from hypothesis import strategies as st
from sketch import load, queued

import gpuscope
from gpuscope.rules.variants import DISTINCT_WIDTH, distinct_names

FILL = "void at::native::vectorized_elementwise_kernel<4, at::native::FillFunctor<{}> >(int)".format
GEMM = "sm90_xmma_gemm_bf16f32_bf16f32_f32_{}_n_tilesize128x128x64_warpgroupsize1x1x1_cublas".format


def names(*kernels):
    return list(load(queued(list(kernels), steps=2)).ops["name"][: len(kernels)])


def test_a_name_keeps_what_tells_it_from_the_others():
    assert names(FILL("float"), GEMM("nt")) == ["fill", "sm90_xmma_gemm_bf16f32_bf16f..128x128x64"]
    assert names(FILL("float"), FILL("c10::Half"), GEMM("nt"), GEMM("tn")) == [
        "fill<float>",
        "fill<Half>",
        "sm90_xmma_gemm_bf16f32_bf16f..128x128x64<nt>",
        "sm90_xmma_gemm_bf16f32_bf16f..128x128x64<tn>",
    ]


@given(st.dictionaries(st.text("ab_<> #2", max_size=70), st.sampled_from(["k", "k<a>", "k<>", "k" * 40])))
def test_no_two_names_are_alike_whatever_their_order(short):
    found = distinct_names(short)
    assert len(set(found.values())) == len(short)
    assert all(len(name) <= DISTINCT_WIDTH for name in found.values())
    assert found == distinct_names(dict(reversed(short.items())))


def test_diff_gives_a_kernel_one_name_on_both_sides():
    before, after = (
        load(queued([FILL(each) for each in types], steps=5)) for types in (["float"], ["float", "long"])
    )
    assert set(gpuscope.diff(before, after).kernels["name"]) == {"fill<float>", "fill<long>"}


def test_whatif_takes_a_variant_or_its_whole_family():
    recording = load(queued([FILL("float"), FILL("long")], ns=100, steps=5))

    def saved(name):
        return 1 - 1 / gpuscope.whatif(recording, scale={name: 0.5}).speedup

    assert saved("^fill$") == pytest.approx(2 * saved("fill<long>"), rel=0.01)
    assert saved("fill<long>") == pytest.approx(0.25, abs=0.02)


def test_deepseeks_kernels_each_have_a_name(corpus):
    ops = gpuscope.load(corpus / "moe/deepseek-v3-train-ep64-h800", cache=False).ops
    assert ops["name"].nunique() == ops["full_name"].nunique() == 91
