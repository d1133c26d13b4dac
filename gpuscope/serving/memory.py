"""What a model and its KV cache take of a worker's memory."""

from gpuscope.deployment.memory import held_cache_bytes
from gpuscope.deployment.parallel import Parallel
from gpuscope.deployment.precision import Checkpoint, weight_bytes
from gpuscope.deployment.shape import ModelShape


def expert_bytes(model: Checkpoint) -> float:
    return weight_bytes(model.shape, model.precisions, ["experts"])


def kv_bytes(model: Checkpoint, tokens: float) -> float:
    """For each token of a request of this length. Windows and states weigh less, the longer it is."""
    return held_cache_bytes(model, Parallel(), tokens) / tokens


def kv_shards(shape: ModelShape) -> int:
    """Over how many tensor-parallel GPUs the cache divides."""
    return min((mixer.kv_heads for mixer in shape.mixers if mixer.cached), default=1)
