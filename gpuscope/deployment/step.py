"""A step's work on one GPU of a worker, part by part, in the order of execution."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from gpuscope.deployment.batch import Batch
from gpuscope.deployment.parallel import Parallel
from gpuscope.deployment.precision import Checkpoint, Precision
from gpuscope.deployment.shape import Attention, Experts, LatentAttention, Matrix, Mixer, Mlp
from gpuscope.deployment.touched import TouchedBy, touched_evenly
from gpuscope.deployment.work import Gemm, Work, attention_cost, collective_work, gemm_work
from gpuscope.rules import Role

_ROLES = {"experts": Role.EXPERT_GEMM, "router": Role.ROUTER}


@dataclass(frozen=True)
class StepWork:
    """Every GPU is taken to get an even share. Batches count over the whole worker."""

    model: Checkpoint
    parallel: Parallel = field(default_factory=Parallel)
    touched: TouchedBy = touched_evenly

    @property
    def alike(self) -> tuple[tuple[int, ...], ...]:
        return self.model.alike

    def routed(self, touched: TouchedBy, parallel: Parallel | None = None) -> "StepWork":
        """The same with other routing."""
        return replace(self, touched=touched, parallel=parallel or self.parallel)

    def all(self, batch: Batch) -> Iterator[tuple[int, Work]]:
        """Each work of every pipeline stage, with how often it occurs."""
        for layers in self.alike:
            yield from ((len(layers), work) for work in self.layer(layers[0], batch))
        yield from ((1, work) for work in self.head(batch))

    def layer(self, index: int, batch: Batch) -> Iterator[Work]:
        layer = self.model.shape.layers[index]
        if layer.mixer:
            yield from self._mixer(index, layer.mixer, batch.times(1 / self.parallel.dp))
        if layer.feed_forward:
            yield from self._feed_forward(index, layer.feed_forward, batch.tokens)
        for matrix in layer.extras:
            yield self._gemm(index, matrix, batch.tokens / self.parallel.dp, self.parallel.tp)

    def head(self, batch: Batch) -> Iterator[Work]:
        shape, tp, rows = self.model.shape, self.parallel.tp, batch.sampled / self.parallel.dp
        yield self._gemm(None, shape.head, rows, tp)
        if tp > 1:
            size = rows * shape.vocabulary * self.model.precisions.activations.bytes
            yield collective_work("all_gather", tp, size)

    def _mixer(self, index: int, mixer: Mixer, lane: Batch) -> Iterator[Work]:
        tp, precisions = self.parallel.tp, self.model.precisions
        *before, output = mixer.matrices(self.model.shape.hidden)
        after = [output]
        if isinstance(mixer, LatentAttention) and not lane.prefill.count:
            # Decode applies the keys' half to the queries and the values' half to the result.
            after[:0] = [
                replace(m, outputs=mixer.heads * mixer.value_size) for m in before if m.name == "kv_up"
            ]
            keys = mixer.heads * mixer.plain_size
            before = [replace(m, outputs=keys) if m.name == "kv_up" else m for m in before]
        for matrix in before:
            shards: float = tp
            if isinstance(mixer, Attention):
                queries = mixer.heads * mixer.key_size + mixer.gate
                shards = matrix.outputs / (
                    queries / tp + (matrix.outputs - queries) / min(tp, mixer.kv_heads)
                )
            yield self._gemm(index, matrix, lane.tokens, shards)
        prompts, decodes = (
            attention_cost(mixer, requests, tp, decoding, precisions.activations, precisions.cache)
            for requests, decoding in ((lane.prefill, False), (lane.decode, True))
        )
        inputs = precisions.cache if precisions.cache.name == "fp8" else precisions.activations
        yield Work(Role.ATTENTION, "attention", prompts[0] + decodes[0], prompts[1] + decodes[1], inputs)
        yield from (self._gemm(index, matrix, lane.tokens, tp) for matrix in after)
        if tp > 1:
            scatters = self._exchanges(self.model.shape.layers[index].feed_forward)
            kind = "reduce_scatter" if scatters else "all_reduce"
            yield collective_work(kind, tp, self._hidden_bytes(lane.tokens))

    def _exchanges(self, block: Mlp | Experts | None) -> bool:
        """Each GPU then routes its own share of the tokens, and holds the shared experts whole."""
        return isinstance(block, Experts) and self.parallel.dp > 1 and self.parallel.ep > 1

    def _feed_forward(self, index: int, block: Mlp | Experts, tokens: float) -> Iterator[Work]:
        """Under data-parallel attention, tokens travel to spread experts. Else every GPU gets them all."""
        layout, gpus = self.parallel, self.parallel.stage_gpus
        exchanges, gathers = self._exchanges(block), layout.dp > 1 and layout.ep == 1
        shards = gpus if gathers else 1 if exchanges else layout.tp
        rows = tokens * shards / gpus
        if gathers:
            yield collective_work("all_gather", gpus, self._hidden_bytes(tokens))
        matrices = block.matrices(self.model.shape.hidden)
        routed = [matrix for matrix in matrices if matrix.role == "experts"]
        for matrix in matrices:
            if not isinstance(block, Experts) or matrix.role != "experts":
                yield self._gemm(index, matrix, rows, shards)
                continue
            routes = tokens * block.top_k * block.count / (block.count + block.identities)
            if exchanges and matrix is routed[0]:
                # No engine sends its tokens in fewer than eight bits.
                width = max(self._inputs(self.model.precisions.of(index, matrix)).bytes, 1)
                yield collective_work("dispatch", gpus, routes / gpus * matrix.inputs * width)
            touched = self.touched(block, tokens) / layout.ep
            yield self._gemm(index, matrix, routes / layout.ep, gpus / layout.ep, touched)
            if exchanges and matrix is routed[-1]:
                width = self.model.precisions.activations.bytes
                if gpus > layout.ep:
                    yield collective_work(
                        "all_reduce", gpus // layout.ep, self._hidden_bytes(routes / layout.ep)
                    )
                yield collective_work("combine", gpus, routes / gpus * matrix.outputs * width)
        if shards > 1:
            kind = "reduce_scatter" if gathers else "all_reduce"
            yield collective_work(kind, shards, self._hidden_bytes(rows))
        elif layout.tp > 1:
            yield collective_work("all_gather", layout.tp, self._hidden_bytes(tokens / layout.dp))

    def _gemm(self, index: int | None, matrix: Matrix, rows: float, shards: float, count: float = 1) -> Work:
        precisions = self.model.precisions
        inputs = matrix.inputs / (shards if matrix.split == "row" else 1)
        outputs = matrix.outputs / (shards if matrix.split == "column" else 1)
        if matrix.role != "experts":
            rows, count = rows * matrix.active, matrix.count
        gemm = Gemm(rows, inputs, outputs, precisions.of(index, matrix), count)
        part = f"shared_{matrix.name}" if matrix.role == "shared" else matrix.name
        role = _ROLES.get(matrix.role, Role.DENSE_GEMM)
        return gemm_work(role, part, gemm, self._inputs(gemm.weights), precisions.activations)

    def _inputs(self, weights: Precision) -> Precision:
        """Tensor cores multiply in the wider of the two formats."""
        precisions = self.model.precisions
        if not (weights.quantised and precisions.inputs):
            return precisions.activations
        return max(precisions.inputs, weights, key=lambda each: each.bytes)

    def _hidden_bytes(self, tokens: float) -> float:
        return tokens * self.model.shape.hidden * self.model.precisions.activations.bytes
