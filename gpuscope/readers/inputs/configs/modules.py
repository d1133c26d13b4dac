"""Which matrices a checkpoint's lists of module names, globs and regular expressions mean."""

import fnmatch
import re
from collections.abc import Iterable

from gpuscope.deployment.shape import Matrix
from gpuscope.patterns import UserPattern
from gpuscope.readers.inputs.configs.families import Family

_ROOTS = ("model.", "language_model.model.", "model.language_model.", "backbone.")
_ROOT = re.compile(r"^((model|language_model|thinker|backbone)\.)+")
_MLPS = "mlp block_sparse_moe feed_forward mixer moe ffn"
_PARENTS = {
    "attention": ["self_attn", "attn", "mixer"],
    "linear": ["linear_attn", "mamba", "mixer", "conv"],
    "mlp": _MLPS.split(),
    "shared": [f"{mlp}.shared_expert{s}" for mlp in _MLPS.split() for s in ("", "s")],
    "experts": [f"{mlp}.experts{number}" for mlp in _MLPS.split() for number in ("", ".0")],
}
# Engines fuse these, and so need one precision for all the parts.
_LEAVES = {
    "qkv": "q_proj k_proj v_proj qkv_proj",
    "qkv_down": "q_a_proj kv_a_proj_with_mqa",
    "query_up": "q_b_proj q_proj",
    "kv_up": "kv_b_proj",
    "index_query": "indexer.wq_b",
    "index_key": "indexer.wk",
    "output": "o_proj out_proj",
    "input": "in_proj in_proj_qkvz in_proj_qkv",
    "selection": "x_proj",
    "time_step": "dt_proj",
    "gate_up": "gate_proj up_proj gate_up_proj w1 w3 input_linear",
    "up": "up_proj",
    "down": "down_proj w2 output_linear",
    "latent_down": "fc1_latent_proj",
    "latent_up": "fc2_latent_proj",
}


def module_names(family: Family, layer: int | None, matrix: Matrix, linear: bool) -> list[str]:
    """What a checkpoint may call a matrix. `linear` is for a layer of linear attention."""
    if layer is None:
        return ["lm_head"]
    role = "linear" if linear and matrix.role == "attention" else matrix.role
    layer, half = divmod(layer, 2) if family.paired_layers else (layer, 0)
    parents = family.modules.get(role, "").format(half=half).split() or _PARENTS[role]
    leaves = _LEAVES.get(matrix.name, f"{matrix.name}_proj").split()
    return [f"layers.{layer}.{parent}.{leaf}" for parent in parents for leaf in leaves]


class Modules:
    """A plain name means that module wherever it is, with everything inside it."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._plain, expressions = set(), []
        for pattern in patterns:
            if pattern.startswith("re:"):
                expressions.append(pattern[3:])
            elif "*" in pattern:
                expressions += [fnmatch.translate(pattern), fnmatch.translate(f"{pattern}.*")]
            else:
                self._plain.add(_ROOT.sub("", pattern).removesuffix(".weight").strip("."))
        try:
            either = re.compile("|".join(f"(?:{one})" for one in expressions) or "(?!)")
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"a pattern of modules is not a regular expression ({error})") from error
        self._expression = UserPattern(either, "quantization_config") if expressions else either

    def hold(self, names: list[str]) -> bool:
        return any(self._holds(name) for name in names)

    def _holds(self, name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[start:end]) for end in range(1, len(parts) + 1) for start in range(end))
        if self._plain and not self._plain.isdisjoint(runs):
            return True
        return any(self._expression.match(root + name) for root in ("", "language_model.", *_ROOTS))
