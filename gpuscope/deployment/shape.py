"""A language model layer by layer: its weight matrices as engines fuse them, and what its cache holds.

Norms, biases and convolutions are left out. They are under a thousandth of a served model.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal

Role = Literal["attention", "mlp", "shared", "router", "experts", "head", "embedding"]
# What tensor parallelism divides: the outputs, the inputs (an all-reduce follows), or nothing.
Split = Literal["column", "row", "replicated"]


@dataclass(frozen=True)
class Matrix:
    """`count` matrices of one size, of which a token goes through `active`."""

    role: Role
    name: str
    inputs: int
    outputs: int
    split: Split
    count: int = 1
    active: int = 1

    @property
    def parameters(self) -> int:
        return self.count * self.inputs * self.outputs


@dataclass(frozen=True)
class Indexer:
    """Scores every cached token cheaply, so that attention reads only the best `top_k`."""

    heads: int
    size: int
    top_k: int
    shared: bool = False  # reuses an earlier layer's choice, and has neither weights nor keys
    stride: int = 1  # tokens that are pooled into one key
    projections: tuple[Matrix, ...] | None = None  # where they are not DeepSeek's

    @property
    def cached(self) -> int:
        return 0 if self.shared else self.size // self.stride

    @property
    def pair_flops(self) -> int:
        return 2 * self.heads * self.cached

    def matrices(self, hidden: int, query_inputs: int) -> tuple[Matrix, ...]:
        if self.shared:
            return ()
        if self.projections is not None:
            return self.projections
        return (
            Matrix("attention", "index_query", query_inputs, self.heads * self.size, "replicated"),
            Matrix("attention", "index_key", hidden, self.size + self.heads, "replicated"),
        )


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention over the whole context, the last `window` tokens, or the token's `chunk`."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    window: int | None = None
    chunk: int | None = None
    gate: int = 0  # outputs of a gate on the result, projected with the queries
    keys_are_values: bool = False  # one projection makes both, and both are still cached
    shared_cache: bool = False  # reads an earlier layer's keys and values
    indexer: Indexer | None = None

    @property
    def cached(self) -> int:
        """Elements for each token that is kept."""
        own = 0 if self.shared_cache else self.kv_heads * (self.key_size + self.value_size)
        return own + (self.indexer.cached if self.indexer else 0)

    @property
    def state(self) -> int:
        """Elements for each request, whatever its length."""
        return 0

    @property
    def pair_flops(self) -> int:
        return 2 * self.heads * (self.key_size + self.value_size)

    def kept(self, context: float) -> float:
        """The most tokens of a context that the cache must hold."""
        return min(context, self.window or self.chunk or context)

    def attended(self, context: float) -> float:
        """The tokens that the last one of a context reads."""
        if self.indexer:
            return min(context, self.indexer.top_k)
        return (context - 1) % self.chunk + 1 if self.chunk and context > self.chunk else self.kept(context)

    def matrices(self, hidden: int) -> tuple[Matrix, ...]:
        size = self.key_size + (0 if self.keys_are_values else self.value_size)
        kv = 0 if self.shared_cache else self.kv_heads * size
        return (
            Matrix("attention", "qkv", hidden, self.heads * self.key_size + self.gate + kv, "column"),
            *(self.indexer.matrices(hidden, hidden) if self.indexer else ()),
            Matrix("attention", "output", self.heads * self.value_size, hidden, "row"),
        )


@dataclass(frozen=True)
class CompressedAttention(Attention):
    """DeepSeek-V4's: a window of tokens, and one entry for every `stride` tokens. A key is its own value.

    What is kept and attended counts entries, and the indexer picks among entries.
    """

    stride: int | None = None
    projections: tuple[Matrix, ...] = ()

    @property
    def cached(self) -> int:
        return self.key_size + (self.indexer.cached if self.indexer else 0)

    def kept(self, context: float) -> float:
        return super().kept(context) + (context // self.stride if self.stride else 0)

    def attended(self, context: float) -> float:
        most = super().kept(context) + self.indexer.top_k if self.indexer else self.kept(context)
        return min(self.kept(context), most)

    def matrices(self, hidden: int) -> tuple[Matrix, ...]:
        return self.projections


@dataclass(frozen=True)
class LatentAttention:
    """MLA. All heads share one cached latent, so tensor parallelism repeats the cache."""

    heads: int
    query_rank: int  # 0 where queries are projected in one step
    kv_rank: int
    plain_size: int
    rope_size: int
    value_size: int
    indexer: Indexer | None = None
    gate: int = 0
    window: int | None = None
    shared_cache: bool = False  # reads an earlier layer's latent

    @property
    def _latent(self) -> int:
        return 0 if self.shared_cache else self.kv_rank + self.rope_size

    @property
    def kv_heads(self) -> int:
        return 1

    @property
    def cached(self) -> int:
        return self._latent + (self.indexer.cached if self.indexer else 0)

    @property
    def state(self) -> int:
        return 0

    @property
    def pair_flops(self) -> int:
        """With keys and values expanded, as in prefill."""
        return 2 * self.heads * (self.plain_size + self.rope_size + self.value_size)

    @property
    def absorbed_pair_flops(self) -> int:
        """On the latent itself, as in decode."""
        return 2 * self.heads * (2 * self.kv_rank + self.rope_size)

    def kept(self, context: float) -> float:
        return min(context, self.window or context)

    def attended(self, context: float) -> float:
        return min(context, self.indexer.top_k) if self.indexer else self.kept(context)

    def matrices(self, hidden: int) -> tuple[Matrix, ...]:
        queries, inputs = self.heads * (self.plain_size + self.rope_size), self.query_rank or hidden
        latents = self.query_rank + self._latent
        expanded = self.heads * (self.plain_size + self.value_size)
        return (
            *([Matrix("attention", "qkv_down", hidden, latents, "replicated")] if latents else ()),
            Matrix("attention", "query_up", inputs, queries, "column"),
            *(self.indexer.matrices(hidden, inputs) if self.indexer else ()),
            Matrix("attention", "kv_up", self.kv_rank, expanded, "column"),
            *([Matrix("attention", "gate", hidden, self.gate, "column")] if self.gate else ()),
            Matrix("attention", "output", self.heads * self.value_size, hidden, "row"),
        )


@dataclass(frozen=True)
class LinearAttention:
    """Mamba, a delta net or a short convolution: a fixed state in place of a cache."""

    kv_heads: int  # over how many GPUs the state can divide
    projected: int  # outputs of the input projection
    width: int  # inputs of the output projection
    state: int
    inner: tuple[Matrix, ...] = ()

    @property
    def cached(self) -> int:
        return 0

    @property
    def pair_flops(self) -> int:
        return 0

    def kept(self, context: float) -> float:
        return 0

    def attended(self, context: float) -> float:
        return 0

    def matrices(self, hidden: int) -> tuple[Matrix, ...]:
        return (
            Matrix("attention", "input", hidden, self.projected, "column"),
            *self.inner,
            Matrix("attention", "output", self.width, hidden, "row"),
        )


@dataclass(frozen=True)
class Mlp:
    width: int
    gated: bool = True

    def matrices(self, hidden: int, role: Role = "mlp") -> tuple[Matrix, ...]:
        name, outputs = ("gate_up", 2 * self.width) if self.gated else ("up", self.width)
        return Matrix(role, name, hidden, outputs, "column"), Matrix(role, "down", self.width, hidden, "row")


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    width: int
    gated: bool = True
    shared_width: int = 0  # of all shared experts together
    latent: int = 0  # the routed experts' input size, where that is not the model's
    parallel: Mlp | None = None  # a dense MLP beside them
    identities: int = 0  # further choices of the router, which compute nothing
    router_width: int = 0  # where the router is an MLP, the input size of its last matrix

    @lru_cache(maxsize=256)  # noqa: B019  # a model repeats a few kinds of layer, and every costing asks
    def matrices(self, hidden: int) -> tuple[Matrix, ...]:
        routed = [
            replace(matrix, count=self.count, active=self.top_k)
            for matrix in Mlp(self.width, self.gated).matrices(self.latent or hidden, "experts")
        ]
        if self.latent:
            routed.insert(0, Matrix("mlp", "latent_down", hidden, self.latent, "replicated"))
            routed.append(Matrix("mlp", "latent_up", self.latent, hidden, "replicated"))
        return (
            *(self.parallel.matrices(hidden) if self.parallel else ()),
            Matrix(
                "router", "router", self.router_width or hidden, self.count + self.identities, "replicated"
            ),
            *(Mlp(self.shared_width, self.gated).matrices(hidden, "shared") if self.shared_width else ()),
            *routed,
        )


Mixer = Attention | LatentAttention | LinearAttention


@dataclass(frozen=True)
class Layer:
    mixer: Mixer | None
    feed_forward: Mlp | Experts | None
    extras: tuple[Matrix, ...] = ()  # what few families have, such as the mixing of residual streams

    def matrices(self, hidden: int) -> tuple[Matrix, ...]:
        """In the order of execution."""
        parts = (part for part in (self.mixer, self.feed_forward) if part)
        return (*self.extras, *(matrix for part in parts for matrix in part.matrices(hidden)))


@dataclass(frozen=True)
class ModelShape:
    """The language model alone, without vision towers or layers that draft tokens."""

    hidden: int
    vocabulary: int
    layers: tuple[Layer, ...]
    tied_head: bool = False

    @property
    def head(self) -> Matrix:
        return Matrix("head", "head", self.hidden, self.vocabulary, "column")

    @property
    def mixers(self) -> tuple[Mixer, ...]:
        return tuple(layer.mixer for layer in self.layers if layer.mixer)

    @cached_property
    def experts(self) -> tuple[Experts, ...]:
        """One for each layer that routes, and none in a dense model."""
        return tuple(layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, Experts))

    def matrices(self) -> Iterator[tuple[int | None, Matrix]]:
        """Every stored matrix, with its layer. A tied embedding is the head, and is not listed again."""
        if not self.tied_head:
            yield None, Matrix("embedding", "embedding", self.vocabulary, self.hidden, "row", active=0)
        for index, layer in enumerate(self.layers):
            for matrix in layer.matrices(self.hidden):
                yield index, matrix
        yield None, self.head

    @property
    def parameters(self) -> int:
        return sum(matrix.parameters for _, matrix in self.matrices())

    @property
    def active_parameters(self) -> int:
        """Those that one token is multiplied by."""
        return sum(matrix.active * matrix.inputs * matrix.outputs for _, matrix in self.matrices())
