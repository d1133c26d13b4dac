"""Each quantisation tool's config gives each matrix the precision that the checkpoint stores it in."""

import json

import pytest

from gpuscope.errors import InputError
from gpuscope.readers.inputs.configs import from_config, read_config

CONFIG = {
    **{"num_hidden_layers": 12, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 256},
    **{"num_attention_heads": 4, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    **{"n_shared_experts": 1, "first_k_dense_replace": 1},
}
ROLES = ("attention", "mlp", "shared", "experts", "head")
NV, MX, I4 = 0.5 + 1 / 16, 0.5 + 1 / 32, 0.5 + 2.5 / 128
FLOAT8 = {"num_bits": 8, "type": "float"}


def _tensors(weights, inputs=None, targets=("Linear",), ignore=("lm_head",), **more):
    group = {"weights": weights, "input_activations": inputs, "targets": list(targets)}
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"0": group},
        "ignore": list(ignore),
        **more,
    }


def _precisions(quantisation):
    return from_config(CONFIG | {"quantization_config": quantisation}).precisions


@pytest.mark.parametrize(
    ("quantisation", "sizes", "inputs", "cache"),
    [
        ({"quant_method": "fp8"}, (1, 1, 1, 1, 2), "fp8", 2),
        ({"quant_method": "fp8", "modules_to_not_convert": ["gate", "self_attn"]}, (2, 1, 1, 1, 2), "fp8", 2),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, (1, 1, 1, MX, 2), "fp8", 2),
        ({"quant_method": "mxfp4"}, (2, 2, 2, MX, 2), None, 2),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, (I4, I4, I4, I4, 2), None, 2),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1, "lm_head": True}, (1, 1, 1, 1, 1), None, 2),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*attn.*": {}}}, (2, I4, I4, I4, 2), None, 2),
        (_tensors(FLOAT8, FLOAT8, kv_cache_scheme=FLOAT8), (1, 1, 1, 1, 2), "fp8", 1),
        (_tensors(FLOAT8, ignore=["re:.*shared_expert.*"]), (1, 1, 2, 1, 1), None, 2),
        (
            _tensors({"num_bits": 4, "group_size": 32}, None, ["re:.*\\.experts\\."]),
            (2, 2, 2, NV, 2),
            None,
            2,
        ),
        (
            {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["model.layers.*.self_attn"]},
            (2, NV, NV, NV, 2),
            "fp4",
            2,
        ),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"*.experts": {"quant_algo": "NVFP4"}, "*attn*": {"quant_algo": "FP8"}},
            },
            (1, 2, 2, NV, 2),
            "fp4",
            2,
        ),
        (
            {
                "quant_method": "quark",
                "global_quant_config": {"weight": {"dtype": "fp4", "group_size": 32}},
                "layer_quant_config": {"*self_attn*": {"weight": {"dtype": "fp8_e4m3"}}},
                "kv_cache_quant_config": {"*k_proj": {"output_tensors": {"dtype": "fp8_e4m3"}}},
                "exclude": ["model.layers.0.mlp.*"],
            },
            (1, 2, MX, MX, 2),
            None,
            1,
        ),
    ],
)
def test_bytes_a_weight_by_role(quantisation, sizes, inputs, cache):
    found = _precisions(quantisation)
    assert tuple(getattr(found, role).bytes for role in ROLES) == sizes
    assert (found.inputs and found.inputs.name, found.cache.bytes) == (inputs, cache)
    assert (found.router.bytes, found.embedding.bytes, found.exceptions) == (2, 2, {})


@pytest.mark.parametrize(
    ("pattern", "layers"),
    [
        ("model.layers.1.self_attn.o_proj", {1}),
        ("language_model.model.layers.1", {1}),
        ("model.layers.1.", {1}),
        ("model.layers.1*", {1, 10, 11}),
        ("re:model\\.layers\\.[23]\\.", {2, 3}),
        ("model.visual.blocks.1.mlp", set()),
        ("mtp.layers.1.self_attn", set()),
    ],
)
def test_which_layers_a_pattern_leaves_alone(pattern, layers):
    exceptions = _precisions({"quant_method": "fp8", "ignored_layers": [pattern]}).exceptions
    assert {layer for layer, _, _ in exceptions} == layers


def test_a_pattern_for_dense_mlps_does_not_reach_experts():
    dense = {"quant_method": "fp8", "ignore": ["re:.*mlp\\.(gate|up|down)_proj"]}
    assert [getattr(_precisions(dense), role).bytes for role in ROLES] == [1, 2, 1, 1, 2]
    # Gemma 4's experts are beside its `mlp`, not inside it.
    gemma = {"model_type": "gemma4_text", "layer_types": ["full_attention"] * 12}
    gemma |= {"hidden_size_per_layer_input": 0, "quantization_config": dense | {"ignore": ["*.mlp*"]}}
    found = from_config(CONFIG | gemma).precisions
    assert (found.mlp.bytes, found.experts.bytes) == (2, 1)


def test_a_longcat_layer_is_two():
    ignored = {"quant_method": "fp8", "ignore": ["model.layers.1.self_attn.1.o_proj"]}
    config = CONFIG | {"model_type": "longcat_flash", "num_layers": 6, "quantization_config": ignored}
    assert list(from_config(config).precisions.exceptions) == [(3, "attention", "output")]


def test_modelopts_own_file_gives_weights_and_cache(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    beside = tmp_path / "hf_quant_config.json"
    beside.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}))
    found = read_config(tmp_path / "config.json").precisions
    assert (found.experts.bytes, found.cache.name, found.activations.name) == (NV, "fp8", "bf16")
    beside.write_text(json.dumps({"quantization": {"quant_algo": "FP3"}}))
    with pytest.raises(InputError, match=r"hf_quant_config\.json: quant_algo is 'FP3'"):
        read_config(tmp_path)


@pytest.mark.parametrize(
    ("quantisation", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ({"quant_method": "awq"}, "has no bits"),
        ({"quant_method": "fp8", "ignore": "lm_head"}, "not a list of names"),
        ({"quant_method": "fp8", "ignore": ["re:("]}, "not a regular expression"),
        (_tensors(FLOAT8, sparsity_config={"format": "sparse-24-bitmask"}), "sparse weights"),
    ],
)
def test_refusals(quantisation, message):
    with pytest.raises(ValueError, match=message):
        _precisions(quantisation)


def test_a_pattern_that_backtracks_without_end_is_refused(monkeypatch):
    monkeypatch.setattr("gpuscope.patterns._MOST_S", 0.02)
    with pytest.raises(InputError, match="quantization_config: the pattern takes too long"):
        _precisions({"quant_method": "fp8", "ignore": [r"re:(.|..|.)*\d{9}"]})


def test_published_checkpoints(corpus):
    deepseek = read_config(corpus / "models" / "DeepSeek-V3.1-NVFP4")
    # Its list leaves the embedding, the head and MLA's four input projections in BF16. So are the routers.
    plain = 2 * 129280 * 7168 + 61 * (7168 * 2112 + 1536 * 24576 + 512 * 32768) + 58 * 7168 * 256
    assert deepseek.weight_bytes == 2 * plain + NV * (deepseek.shape.parameters - plain)
    kimi = read_config(corpus / "models" / "Kimi-K2.5")
    experts = 60 * 384 * 3 * 7168 * 2048
    assert kimi.weight_bytes == (0.5 + 2 / 32) * experts + 2 * (kimi.shape.parameters - experts)


def test_a_tied_head_is_the_embedding_and_stays_unquantised():
    config = CONFIG | {"tie_word_embeddings": True, "quantization_config": _tensors(FLOAT8, ignore=[])}
    assert from_config(config).precisions.head.bytes == 2


def test_zero_points_take_room():
    assert _precisions(_tensors({"num_bits": 4, "group_size": 128, "symmetric": False})).experts.bytes == I4
