"""A model's shape and precisions from its Hugging Face `config.json`: read right, or refused."""

from os import PathLike
from pathlib import Path
from typing import Any

from gpuscope.deployment.precision import Checkpoint, Precisions
from gpuscope.readers.files.listing import config_file
from gpuscope.readers.inputs.configs.keys import Keys
from gpuscope.readers.inputs.configs.model import language_config, model_shape
from gpuscope.readers.inputs.configs.precisions import stored_precisions, trained_precision
from gpuscope.readers.inputs.configs.schemes import scheme
from gpuscope.readers.inputs.tables import explained, read_json

_MOST_BYTES = 64 * 2**20  # a list of every expert's modules takes a few megabytes
_REMEDY = "Give the model's config.json, as Hugging Face has it. docs/reference/models.md lists what is read."


def read_config(path: str | PathLike[str]) -> Checkpoint:
    """`path` is a `config.json` or its folder. ModelOpt's `hf_quant_config.json` beside it is read too."""
    path = config_file(path)
    with explained(path, _REMEDY):
        config = read_object(path)
        checkpoint = from_config(config)
    if not (beside := path.with_name("hf_quant_config.json")).exists():
        return checkpoint
    with explained(beside, "Give the file as the checkpoint has it, or move it away if it is another's."):
        found = scheme(Keys(read_object(beside)))
    shape = checkpoint.shape
    return Checkpoint(shape, stored_precisions(shape, language_config(config), found), checkpoint.family)


def read_object(path: Path) -> dict[str, Any]:
    value = read_json(path, _MOST_BYTES)
    if not isinstance(value, dict):
        raise ValueError("is not a JSON object")
    return value


def from_config(config: dict[str, Any]) -> Checkpoint:
    """Raises ValueError, with the key that is missing, wrong or not understood."""
    config = language_config(config)
    shape, keys = model_shape(config), Keys(config)
    family = kind if isinstance(kind := config.get("model_type"), str) else None
    experts = {"expert_dtype": config["expert_dtype"]} if "expert_dtype" in config else {}
    for name in ("quantization_config", "compression_config"):
        if (given := keys.section(name)).values:
            return Checkpoint(shape, stored_precisions(shape, config, scheme(given.changed(experts))), family)
    return Checkpoint(shape, Precisions.uniform(trained_precision(keys)), family)


def from_run(model: dict[str, Any], dtype: object) -> Checkpoint:
    """From the `model` and `dtype` in a reference server's run.json. Raises ValueError."""
    names = {
        "layers": "num_hidden_layers",
        "hidden": "hidden_size",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "head_dim": "head_dim",
        "experts": "num_experts",
        "top_k": "num_experts_per_tok",
        "expert_width": "moe_intermediate_size",
        "shared_width": "shared_expert_intermediate_size",
        "vocabulary": "vocab_size",
        "dense_layers": "mlp_only_layers",
        "dense_width": "dense_intermediate_size",
    }
    return from_config({theirs: model.get(ours) for ours, theirs in names.items()} | {"dtype": dtype})
