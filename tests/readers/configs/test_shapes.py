"""Published models' sizes and caches, the Hub's spellings, and refusals."""

import json

import pytest

from gpuscope.deployment.memory import held_cache_bytes
from gpuscope.deployment.parallel import Parallel
from gpuscope.deployment.precision import Checkpoint, Precisions
from gpuscope.errors import InputError
from gpuscope.readers.inputs.configs import from_config, from_run, read_config

DENSE = {
    **{"num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 256},
    **{"num_attention_heads": 4, "num_key_value_heads": 2},
}
MOE = DENSE | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = MOE | {"kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
INDEXED = LATENT | {"index_topk": 100, "index_n_heads": 2, "index_head_dim": 16}
COMPRESSED = MOE | {
    **{"model_type": "deepseek_v4", "head_dim": 32, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 8},
    **{"index_topk": 100, "index_n_heads": 2, "index_head_dim": 16, "sliding_window": 10, "hc_mult": 4},
    "compress_ratios": [0, 4, 128, 4, 0],
}
CONTEXT = 10_000


def cached_elements(shape, context):
    return held_cache_bytes(Checkpoint(shape, Precisions()), Parallel(), context) / 2


@pytest.mark.parametrize(
    ("name", "parameters", "cached"),
    [
        ("Qwen3-30B-A3B", 30.5e9, 48 * 2 * 4 * 128 * CONTEXT),
        ("ERNIE-4.5-MoE", 21.8e9, 28 * 2 * 4 * 128 * CONTEXT),
        ("Jamba", 51.6e9, 4 * 2 * 8 * 128 * CONTEXT + 28 * 8192 * (16 + 3)),
        ("Llama-4-Maverick", 400.7e9, 2 * 8 * 128 * (12 * CONTEXT + 36 * 8192)),
        ("DeepSeek-R1", 671e9, 61 * 576 * CONTEXT),
        ("GLM-5", 744e9, 78 * (576 + 128) * CONTEXT),
        ("gpt-oss-20b", 20.9e9, 2 * 8 * 64 * 12 * (CONTEXT + 128)),
        ("gemma-4-26B-A4B", 25.2e9, 5 * 2 * 2 * 512 * CONTEXT + 25 * 2 * 8 * 256 * 1024),
        ("Qwen3.5-397B-A17B", 397e9, 15 * 2 * 2 * 256 * CONTEXT + 45 * (64 * 128 * 128 + 3 * 12288)),
    ],
)
def test_published_models(name, parameters, cached, corpus):
    shape = read_config(corpus / "models" / name).shape
    assert shape.parameters == pytest.approx(parameters, rel=0.003)
    assert cached_elements(shape, CONTEXT) == cached


def test_dbrx_as_the_hub_spells_it():
    config = {"model_type": "dbrx", "d_model": 6144, "n_heads": 48, "n_layers": 40, "vocab_size": 100352}
    ffn = {"ffn_hidden_size": 10752, "moe_num_experts": 16, "moe_top_k": 4, "moe_jitter_eps": 0}
    shape = from_config(config | {"attn_config": {"kv_n_heads": 8}, "ffn_config": ffn}).shape
    assert shape.parameters == pytest.approx(131.6e9, rel=0.001)
    assert cached_elements(shape, 1) == 40 * 2 * 8 * 128


def test_nemotron_h_has_one_block_a_layer():
    mamba = {
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 32,
        "n_groups": 2,
        "conv_kernel": 4,
    }
    config = MOE | mamba | {"model_type": "nemotron_h", "hybrid_override_pattern": "ME*-", "head_dim": 16}
    shape = from_config(config).shape
    assert [(bool(one.mixer), bool(one.feed_forward)) for one in shape.layers] == [(1, 0), (0, 1)] * 2
    assert cached_elements(shape, 10) == 128 * 32 + 3 * (128 + 2 * 2 * 32) + 10 * 2 * 2 * 16


def test_hunyuan_lists_its_sizes_by_layer():
    lists = {"moe_topk": [1, 2, 3, 4], "moe_intermediate_size": [8, 8, 8, 16], "num_shared_expert": [2] * 4}
    experts = from_config(DENSE | lists | {"model_type": "hunyuan_v1_moe", "num_experts": 8}).shape.experts
    assert [(one.top_k, one.shared_width) for one in experts] == [(1, 16), (2, 16), (3, 16), (4, 32)]


@pytest.mark.parametrize(
    ("changes", "routed"),
    [
        ({"first_k_dense_replace": 1}, [1, 2, 3]),
        ({"moe_layer_start_index": 1, "moe_layer_end_index": 2}, [1, 2]),
        ({"moe_layer_end_index": -1}, [0, 1, 2, 3]),
        ({"decoder_sparse_step": 2}, [1, 3]),
        ({"moe_layer_freq": 2}, [0, 2]),
        ({"moe_layer_freq": [0, 1, 1, 0]}, [1, 2]),
        ({"expert_layer_period": 3, "expert_layer_offset": 2}, [2]),
        ({"mlp_only_layers": [0, 2]}, [1, 3]),
        ({"moe_layers_enum": "2,3"}, [2, 3]),
        ({"enable_moe_block": False}, []),
    ],
)
def test_which_layers_have_experts(changes, routed):
    layers = from_config(MOE | changes).shape.layers
    assert [index for index, layer in enumerate(layers) if hasattr(layer.feed_forward, "top_k")] == routed


ALL, WINDOW = (1000, 1000), (10, 10)
SLIDING = DENSE | {"sliding_window": 10}
QWEN = SLIDING | {"use_sliding_window": True, "max_window_layers": 2}
KDA = {"model_type": "kimi_linear", "linear_attn_config": {"full_attn_layers": [2], "head_dim": 16}}


@pytest.mark.parametrize(
    ("config", "kept_and_attended"),
    [
        (SLIDING, [WINDOW] * 4),
        (SLIDING | {"use_sliding_window": False}, [ALL] * 4),
        (SLIDING | {"sliding_window_pattern": "LLG"}, [WINDOW, WINDOW, ALL, WINDOW]),
        (SLIDING | {"sliding_window_pattern": 3}, [WINDOW, WINDOW, ALL, WINDOW]),
        (SLIDING | {"hybrid_layer_pattern": [0, 1, 1, 0]}, [ALL, WINDOW, WINDOW, ALL]),
        (QWEN | {"model_type": "qwen2"}, [ALL, ALL, WINDOW, WINDOW]),
        (QWEN | {"model_type": "qwen2_moe"}, [WINDOW, ALL, ALL, ALL]),
        (QWEN | {"model_type": "qwen3_moe"}, [WINDOW] * 4),
        (DENSE | {"attention_chunk_size": 300}, [(300, 100)] * 3 + [ALL]),
        (INDEXED, [(1000, 100)] * 4),
        (COMPRESSED, [WINDOW, (260, 110), (17, 17), (260, 110)]),
        (LATENT | KDA, [(0, 0), ALL, (0, 0), (0, 0)]),
        (MOE | {"model_type": "minimax_m1", "attn_type_list": [0, 0, 1, 0]}, [(0, 0), (0, 0), ALL, (0, 0)]),
    ],
)
def test_what_a_layer_keeps_and_reads_of_1000_tokens(config, kept_and_attended):
    mixers = from_config(config).shape.mixers
    assert [(mixer.kept(1000), mixer.attended(1000)) for mixer in mixers] == kept_and_attended


@pytest.mark.parametrize(
    ("config", "cached"),
    [
        (INDEXED | {"index_topk_pattern": "FSFS"}, [56, 40, 56, 40]),
        (INDEXED | {"index_topk_freq": 2}, [56, 56, 40, 56]),
        (INDEXED | {"index_kpool": 4}, [44] * 4),
        (COMPRESSED, [32, 48, 32, 48]),
        (DENSE | {"num_kv_shared_layers": 1}, [64, 64, 64, 0]),
        (DENSE | {"use_cla": True, "cla_share_factor": 2}, [64, 0, 64, 0]),
        (SLIDING | {"sliding_window_pattern": 2, "swa_num_key_value_heads": 4}, [128, 64, 128, 64]),
    ],
)
def test_what_a_layer_caches_for_a_token(config, cached):
    assert [mixer.cached for mixer in from_config(config).shape.mixers] == cached


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (MOE | {"num_null_experts": 4}, "'num_null_experts', a key about experts"),
        (MOE | {"moe_use_shared": False}, "'moe_use_shared', a key about experts"),
        (DENSE | {"moe_n_routed": 8}, "'moe_n_routed', a key about experts"),
        (MOE | {"per_layer_config": {"1": {"moe_kind": 2}}}, "'moe_kind', a key about experts"),
        (MOE | {"num_experts": None, "total_experts": 8}, "'total_experts', a key about experts"),
        (DENSE | {"num_experts_per_tok": 2}, "has no num_experts"),
        (MOE | {"num_experts_per_tok": None}, "has no num_experts_per_tok"),
        (MOE | {"num_experts_per_tok": 9}, "9 experts a token out of only 8"),
        (MOE | {"num_local_experts": 16}, "num_experts is 8, but num_local_experts is 16"),
        (MOE | {"num_hidden_layers": 10**6}, "num_hidden_layers is 1000000"),
        (MOE | {"hidden_size": float("nan")}, "hidden_size is nan"),
        (MOE | {"hidden_size": True}, "hidden_size is True"),
        (MOE | {"hidden_size": 64.5}, "hidden_size is 64.5"),
        (MOE | {"num_key_value_heads": 8}, "8 KV heads for only 4"),
        (MOE | {"layer_types": ["full_attention"]}, "not a list for 4 layers"),
        (MOE | {"layer_types": ["ring_attention"] * 4}, "'ring_attention', which is not understood"),
        (MOE | {"layer_types": ["linear_attention"] * 4}, "of a kind that is not known"),
        (MOE | {"mamba_d_state": 16}, "'mamba_d_state', which is not understood"),
        (DENSE | {"hidden_act": "gelu"}, "may have no gate"),
        (DENSE | {"dtype": "int3"}, "dtype is 'int3'"),
        (DENSE | {"text_config": []}, "not an object"),
    ],
)
def test_refusals_name_the_key(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=f"config.json: .*{message}"):
        read_config(tmp_path)


@pytest.mark.parametrize("config", [MOE, INDEXED, COMPRESSED, LATENT | KDA, QWEN])
def test_any_wrong_value_is_read_or_refused_and_never_crashes(config):
    refused = 0
    for key in [*config, "layer_types", "per_layer_config", "quantization_config", "dtype", "moe_layers"]:
        for value in (None, -1, 0, 1e300, 10**400, "x", "", [], [[]] * 4, [None] * 4, {"1": 2}, True):
            try:
                assert from_config(config | {key: value}).weight_bytes > 0
            except ValueError:
                refused += 1
    assert refused > 5 * len(config)


def test_a_run_of_the_reference_server_keeps_its_dense_layers():
    model = {"layers": 2, "hidden": 8, "heads": 2, "kv_heads": 1, "head_dim": 4, "vocabulary": 16}
    model |= {"experts": 4, "top_k": 2, "expert_width": 3, "shared_width": 5}
    checkpoint = from_run(model | {"dense_layers": [0], "dense_width": 7}, "float32")
    assert checkpoint.weight_bytes == 4 * 8 * (2 * 16 + 2 * 24 + 3 * 7 + 4 + 3 * (4 * 3 + 5))


@pytest.mark.parametrize(
    ("config", "state"),
    [
        (LATENT | KDA, 4 * 16 * 16 + 3 * (3 * 4 * 16)),  # and three past inputs of q, k and v
        (MOE | {"model_type": "minimax", "attn_type_list": [0, 0, 1, 0]}, 4 * 16 * 16),
        (MOE | {"model_type": "lfm2_moe", "full_attn_idxs": [1], "conv_L_cache": 3}, 2 * 64),
    ],
)
def test_linear_attentions_state(config, state):
    assert from_config(config).shape.mixers[0].state == state


@pytest.mark.parametrize(
    ("outer", "inner", "tied"), [(False, True, False), (True, None, True), (None, True, True)]
)
def test_the_multimodal_model_decides_whether_the_head_is_tied(outer, inner, tied):
    config = {"tie_word_embeddings": outer, "text_config": DENSE | {"tie_word_embeddings": inner}}
    assert from_config(config).shape.tied_head is tied
