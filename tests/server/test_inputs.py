"""Settings, model configs and placements that cannot work are refused before any rank starts."""

import codecs
import json
from dataclasses import replace

import pytest

from gpuscope.errors import InputError
from gpuscope.reference_kernels.server import job
from gpuscope.reference_kernels.server.placement import place
from gpuscope.reference_kernels.server.settings import Settings
from gpuscope.reference_kernels.server.shape import PRESETS, load_shape

CONFIG = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "vocab_size": 256,
    "norm_topk_prob": True,
    "rope_theta": 1000000,
}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"experts": "grouped", "cuda_graphs": True}, "--cuda-graphs: needs a GPU"),
        ({"fused": True}, "--fused: needs a GPU"),
        ({"cuda_graphs": True}, "Add --experts grouped"),
        ({"fp8": True}, "Add --experts grouped"),
        ({"schedule": "fifo"}, "Use prefill-first, chunked, disaggregated"),
        ({"ranks": 0}, "--ranks: 0 is out of range"),
        ({"skew": -1.0}, "zero or more"),
        ({"rate": float("nan")}, "--rate: nan is out of range"),
        ({"input_tokens": 10**20}, "at most"),
        ({"rate": 1e-300}, "over a week"),
        ({"ranks": 3}, "8 experts do not divide among 3 ranks"),
        ({"overlap": True}, "--overlap: no ranks share experts"),
        ({"ranks": 2, "replicate_experts": True, "placement": "balanced"}, "--placement: no ranks share"),
        ({"schedule": "disaggregated"}, "no rank is left to decode"),
        ({"schedule": "disaggregated", "ranks": 2, "max_batch": 5000}, "at most 3840 slots"),
        ({"prefill_ranks": 1}, "Add --schedule disaggregated"),
        ({"time_scale": 2.0}, "Add --arrivals"),
        ({"arrivals": "log.csv", "rate": 1.0}, "its own times"),
        ({"model": "smal"}, "one of tiny, small"),
        ({"ranks": 2, "placement": "balance"}, "Use contiguous, round-robin, balanced"),
        ({"model": "qwen3-30b-a3b", "layers": 100_000}, "this machine has"),
    ],
)
def test_settings_that_cannot_work(changes, message, tiny):
    with pytest.raises(InputError, match=message):
        job.plan_job(tiny(**changes))


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [(0, ("cpu", "float32", 2)), (1, ("cuda", "bfloat16", 1)), (8, ("cuda", "bfloat16", 2))],
)
def test_the_default_fits_the_hardware(gpus, expected, monkeypatch):
    monkeypatch.setattr(job, "count_gpus", lambda: gpus)
    settings = job.plan_job(Settings()).settings
    assert (settings.device, settings.dtype, settings.ranks) == expected


@pytest.mark.parametrize(
    ("gpus", "changes", "message"),
    [
        (0, {"device": "cuda"}, "PyTorch sees none"),
        (1, {"ranks": 2}, "PyTorch sees 1"),
        (2, {"experts": "grouped", "dtype": "float64"}, "no float64"),
    ],
)
def test_gpu_settings_that_cannot_work(gpus, changes, message, monkeypatch):
    monkeypatch.setattr(job, "count_gpus", lambda: gpus)
    with pytest.raises(InputError, match=message):
        job.plan_job(Settings(**changes))


def test_missing_torch_names_the_extra(monkeypatch):
    monkeypatch.setattr(job, "find_spec", lambda package: None)
    with pytest.raises(InputError, match="pip install 'torch>="):
        job.plan_job(Settings())


def test_the_qwen_preset_has_the_models_size():
    shape = PRESETS["qwen3-30b-a3b"]
    assert shape.parameters(shape.experts) == pytest.approx(30.5e9, rel=0.005)


@pytest.mark.parametrize(
    "raw",
    [
        json.dumps(CONFIG).encode(),
        codecs.BOM_UTF8 + json.dumps(CONFIG).encode(),
        json.dumps(CONFIG).encode("utf-16"),
        json.dumps({"text_config": CONFIG}).encode(),
        json.dumps(CONFIG | {"head_dim": None, "hidden_size": 64.0}).encode(),
    ],
)
def test_a_config_gives_the_shape(raw, tmp_path):
    (tmp_path / "config.json").write_bytes(raw)
    assert load_shape(str(tmp_path)) == load_shape(str(tmp_path / "config.json")) == PRESETS["tiny"]


def test_other_families_names_are_understood(tmp_path):
    changes = {"num_experts": None, "n_routed_experts": 8, "n_shared_experts": 2}
    changes |= {"first_k_dense_replace": 1, "intermediate_size": 96}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
    expected = replace(PRESETS["tiny"], shared_width=64, dense_layers=(0,), dense_width=96)
    assert load_shape(str(tmp_path)) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts": None}, "has no num_experts"),
        ({"hidden_size": "big"}, "hidden_size is 'big'"),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"num_experts_per_tok": 9}, "9 experts a token out of only 8"),
        ({"num_key_value_heads": 3}, "4 heads do not divide among 3"),
        ({"head_dim": 7}, "rope needs pairs"),
        ({"norm_topk_prob": "false"}, "not true or false"),
        ({"rms_norm_eps": -1}, "not a positive number"),
        ({"mlp_only_layers": "0"}, "not a list"),
        (
            {"kv_lora_rank": 64, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8},
            "latent attention",
        ),
        ({"sliding_window": 128}, "sliding, sparse, gated or linear attention"),
        ({"moe_latent_size": 32}, "not plain gated MLPs"),
        ({"moe_intermediate_size": [32, 64]}, "differ by layer"),
        ({"num_experts": 1, "num_experts_per_tok": 1, "intermediate_size": 64}, "runs models with experts"),
    ],
)
def test_a_config_that_cannot_work(changes, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
    with pytest.raises(InputError, match=f"config.json: .*{message}"):
        load_shape(str(tmp_path))


def test_named_placements():
    assert place(PRESETS["tiny"], 2, "contiguous", 0)[1].tolist() == [0, 0, 0, 0, 1, 1, 1, 1]
    assert place(PRESETS["tiny"], 4, "round-robin", 0)[1].tolist() == [0, 1, 2, 3, 0, 1, 2, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[0, 0, 0, 0, 0, 1, 1, 1]", "unevenly"),
        ("[0, 0, 0, 0, 2, 2, 2, 2]", "unevenly"),
        ("[0, 1]", "not a list of 8"),
        ('{"0": 1}', "not a list of 8"),
        ("[[0, 0, 0, 0, 1, 1, 1, 1]]", "places 1 layer"),
        ("[0, 1", "not valid JSON"),
    ],
)
def test_a_placement_that_cannot_work(text, message, tmp_path):
    (tmp_path / "placement.json").write_text(text)
    with pytest.raises(InputError, match=message):
        place(PRESETS["tiny"], 2, str(tmp_path / "placement.json"), 0)
