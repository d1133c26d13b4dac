"""Number formats, and which of them each part of a checkpoint is stored in."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

from gpuscope.deployment.shape import Matrix, ModelShape, Role


@dataclass(frozen=True)
class Precision:
    name: str
    bytes: float  # an element, with its share of the block's scale

    @property
    def quantised(self) -> bool:
        return self.bytes < 2


FP32 = Precision("fp32", 4)
BF16 = Precision("bf16", 2)
FP16 = Precision("fp16", 2)
FP8 = Precision("fp8", 1)  # a scale for 128 x 128 weights adds a four-thousandth
INT8 = Precision("int8", 1)
FP4 = Precision("fp4", 1 / 2 + 1 / 16)  # NVFP4: a byte of scale for 16
MXFP4 = Precision("fp4", 1 / 2 + 1 / 32)
INT4 = Precision("int4", 1 / 2 + 2.5 / 128)  # a 16-bit scale and a 4-bit zero for 128
PRECISIONS = {precision.name: precision for precision in (FP32, BF16, FP16, FP8, INT8, FP4, INT4)}


@dataclass(frozen=True)
class Precisions:
    """Each role's commonest precision, and the matrices that differ from their role."""

    experts: Precision = BF16
    attention: Precision = BF16
    mlp: Precision = BF16
    shared: Precision = BF16
    router: Precision = BF16
    head: Precision = BF16
    embedding: Precision = BF16
    activations: Precision = BF16  # between kernels, and in collectives
    cache: Precision = BF16
    # What a GEMM with quantised weights rounds its input to. None where only the weights are quantised.
    inputs: Precision | None = None
    exceptions: Mapping[tuple[int | None, Role, str], Precision] = field(default_factory=dict, hash=False)

    @classmethod
    def uniform(cls, precision: Precision) -> "Precisions":
        return cls(**{part.name: precision for part in fields(cls) if part.default is BF16})  # type: ignore[arg-type]

    def of(self, layer: int | None, matrix: Matrix) -> Precision:
        usual: Precision = getattr(self, matrix.role)
        return self.exceptions.get((layer, matrix.role, matrix.name), usual)

    def with_weights(self, precision: Precision) -> "Precisions":
        """Every layer's weights but the routers' in another precision."""
        inputs = precision if precision.name in ("fp8", "fp4", "int8") else None
        layers = replace(self, experts=precision, attention=precision, mlp=precision, shared=precision)
        return replace(layers, inputs=inputs, exceptions={})


def weight_bytes(shape: ModelShape, precisions: Precisions, roles: Collection[Role] | None = None) -> float:
    """Of one copy of the model, or of these roles in it."""
    return sum(
        matrix.parameters * precisions.of(layer, matrix).bytes
        for layer, matrix in shape.matrices()
        if roles is None or matrix.role in roles
    )


@dataclass(frozen=True)
class Checkpoint:
    shape: ModelShape
    precisions: Precisions
    family: str | None = field(default=None, compare=False)  # the config's model_type

    @property
    def weight_bytes(self) -> float:
        return weight_bytes(self.shape, self.precisions)

    @cached_property
    def alike(self) -> tuple[tuple[int, ...], ...]:
        """The layers, grouped by their sizes and precisions."""
        found = defaultdict(list)
        for index, layer in enumerate(self.shape.layers):
            stored = tuple(self.precisions.of(index, each) for each in layer.matrices(self.shape.hidden))
            found[layer, stored].append(index)
        return tuple(map(tuple, found.values()))

    def in_precision(self, weights: Precision) -> Precisions:
        """As such a model is usually published. With experts in four bits, attention stays as it was."""
        lowered = self.precisions.with_weights(weights)
        if weights.bytes < 1 and self.shape.experts:
            return replace(lowered, attention=self.precisions.attention)
        return lowered
