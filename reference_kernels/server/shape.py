"""The model's sizes, from a preset or a Hugging Face `config.json`."""

import math
from dataclasses import dataclass, replace
from typing import Any

from gpuscope.deployment.shape import Attention, Experts, LatentAttention, Mlp, ModelShape
from gpuscope.readers.files.listing import config_file
from gpuscope.readers.inputs.configs import read_object
from gpuscope.readers.inputs.configs.keys import Keys
from gpuscope.readers.inputs.configs.model import language_config, model_shape
from gpuscope.readers.inputs.tables import explained


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    experts: int
    top_k: int
    expert_width: int
    vocabulary: int
    shared_width: int = 0
    dense_layers: tuple[int, ...] = ()
    dense_width: int = 0
    renormalise: bool = True
    rope_theta: float = 1e6
    eps: float = 1e-6

    def parameters(self, experts: int) -> int:
        """The matrix elements on a rank that holds `experts` of each layer's experts."""
        dense = sum(layer < self.layers for layer in self.dense_layers)
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        sparse = 3 * (experts * self.expert_width + self.shared_width) + self.experts
        rows = self.layers * attention + (self.layers - dense) * sparse + dense * 3 * self.dense_width
        return self.hidden * (rows + 2 * self.vocabulary)


_SMALL = Shape(3, 512, 8, 2, 64, experts=32, top_k=4, expert_width=128, vocabulary=4096)
PRESETS = {
    "tiny": Shape(2, 64, 4, 2, 16, experts=8, top_k=2, expert_width=32, vocabulary=256),
    "small": _SMALL,
    "small-shared": replace(_SMALL, shared_width=256),
    "qwen3-30b-a3b": Shape(48, 2048, 32, 4, 128, experts=128, top_k=8, expert_width=768, vocabulary=151936),
}


def load_shape(model: str) -> Shape:
    """`model` is a preset's name, a `config.json`, or a folder that holds one."""
    if model in PRESETS:
        return PRESETS[model]
    path = config_file(model)
    with explained(path, f"Give the config.json of a model like Qwen3-MoE, or one of {', '.join(PRESETS)}."):
        config = language_config(read_object(path))
        rope = Keys(config).section("rope_parameters").values
        return replace(
            _served(model_shape(config)),
            renormalise=Keys(config).flag("norm_topk_prob"),
            rope_theta=_positive({**config, **rope}, "rope_theta", 1e4),
            eps=_positive(config, "rms_norm_eps", 1e-6),
        )


def _served(model: ModelShape) -> Shape:
    if not model.experts:
        raise ValueError("has no num_experts above 1, and the server runs models with experts")
    attention, experts = _attention(model), model.experts[0]
    dense = {index: one.feed_forward for index, one in enumerate(model.layers) if one.feed_forward != experts}
    widths = {part.width for part in dense.values() if isinstance(part, Mlp)}
    plain = {Experts(experts.count, experts.top_k, experts.width, shared_width=experts.shared_width)}
    if len(widths) > 1 or {layer.feed_forward for layer in model.layers} != plain | set(map(Mlp, widths)):
        raise ValueError("has experts or MLPs that differ by layer, or that are not plain gated MLPs")
    if any(layer.extras for layer in model.layers):
        raise ValueError(
            "has more in a layer than attention and an MLP or experts, which is all the server has"
        )
    return Shape(
        layers=len(model.layers),
        hidden=model.hidden,
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_dim=attention.key_size,
        experts=experts.count,
        top_k=experts.top_k,
        expert_width=experts.width,
        vocabulary=model.vocabulary,
        shared_width=experts.shared_width,
        dense_layers=tuple(dense),
        dense_width=max(widths, default=0),
    )


def _attention(model: ModelShape) -> Attention:
    mixers, first = {layer.mixer for layer in model.layers}, model.layers[0].mixer
    if not isinstance(first, Attention) or mixers != {
        Attention(first.heads, first.kv_heads, first.key_size, first.key_size)
    }:
        kind = "latent" if isinstance(first, LatentAttention) else "sliding, sparse, gated or linear"
        raise ValueError(f"describes {kind} attention, and the server has only full grouped-query attention")
    if first.heads % first.kv_heads:
        raise ValueError(f"its {first.heads} heads do not divide among {first.kv_heads} KV heads")
    if first.key_size % 2:
        raise ValueError(f"its head size is {first.key_size}, and rope needs pairs")
    return first


def _positive(config: dict[str, Any], key: str, default: float) -> float:
    value = default if config.get(key) is None else config[key]
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(f"{key} is {value!r}, not a positive number")
    return float(value)
