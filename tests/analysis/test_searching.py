import re

import numpy as np
import pytest

from gpuscope.analysis.searching import Names
from gpuscope.rules import load_rules

NAMES = [
    "fmhasm100fkernel_qkvbfloat16obfloat16hqk576hv512pagedkv",
    "void flashinfer::mla::batchmlapagedattentionkernel<1>(params)",
    "gemla_kernel",
    "void vllm::scaled_fp8_quant_kernel<half>(half*)",
    "scaled_fp8_quant_kernel_dynamic",
    "nccldevkernel_allreduce_sum_bf16_ring_ll",
    "rope_é_cache",
    "_fwd_grouped_kernel_stage1",
    "not_fwd_kernel",
]


def test_every_built_in_sign_finds_among_many_names_what_it_finds_in_each():
    names = [f"{name}_{number}" for number in range(340) for name in NAMES]
    many, places = Names([name.upper() for name in names]), np.arange(1, len(names))
    for sign in load_rules().signs:
        if sign.source == "kernel":
            expected = [place for place in places if sign.pattern.search(names[place])]
            assert many.found_by(sign.pattern, places).tolist() == expected


@pytest.mark.parametrize(
    ("pattern", "places"),
    [("(?<![a-z])mla", [1]), (r"quant_kernel(?!\w*dynamic)", [3]), (r"rope\w*_cache", [6])],
)
def test_lookaround_and_other_alphabets_still_count_among_many_names(pattern, places):
    assert Names(NAMES + ["copy"] * 3000).found_by(re.compile(pattern), np.arange(3009)).tolist() == places
