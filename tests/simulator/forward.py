"""A serving loop's forward pass, as its host thread launches it."""

from contextlib import nullcontext
from itertools import groupby

from .program import MAIN, Collective, Copy, Kernel

# Each kernel's role, its torch op, and its work in nanoseconds for a decode of 32 tokens.
ATTENTION = (
    ("norm", "_C::fused_add_rms_norm", 1_500),
    ("dense_gemm", "aten::mm", 22_000),
    ("rope", "_C::rotary_embedding", 1_200),
    ("attention", "vllm::unified_attention_with_output", 55_000),
    ("dense_gemm", "aten::mm", 16_000),
)
EXPERTS = (
    ("norm", "_C::fused_add_rms_norm", 1_500),
    ("router", "_moe_C::topk_softmax", 2_500),
    ("expert_gemm", "vllm::fused_experts", 130_000),
    ("activation", "_C::silu_and_mul", 2_000),
    ("expert_gemm", "vllm::fused_experts", 70_000),
)
CHANCE_GAP_NS = 12_000
HELPERS = ("<built-in function isinstance>", "<built-in function len>", "engine/utils.py(17): shape_of")


class Forward:
    def __init__(self, loop, host):
        self.loop, self.host = loop, host
        self.stage = host.rank // loop.ranks
        self.peers = tuple(range(self.stage * loop.ranks, (self.stage + 1) * loop.ranks))
        self.late_collective_ns = 0

    def model(self, batch, draft=False):
        loop = self.loop
        graphs = "piecewise" if loop.graphs and batch.phase == "prefill" else loop.graphs
        with self.frame("engine/model.py(210): forward"):
            calls = list(self.calls(batch, draft))
            for captured, piece in groupby(calls, lambda call: is_captured(graphs, call[0])):
                if captured:
                    self.python("torch/cuda/graphs.py(139): replay", loop.python_ns)
                    self.host.query("cudaStreamIsCapturing", 100)
                with self.host.graph() if captured else nullcontext():
                    for _, name, op in piece:
                        self.launch(name, op)

    def calls(self, batch, draft):
        loop, layers = self.loop, 1 if draft else self.loop.layers
        if self.stage == 0:
            yield self.kernel(batch, "embedding", "aten::index_select", 1_000)
        for layer in range(layers):
            for row in ATTENTION:
                yield self.kernel(batch, *row)
            yield from self.collective(batch, "_allgather_base")
            for row in () if draft else EXPERTS:
                rests = loop.chance_kernels and layer == layers - 1 and row[0] == "router"
                yield self.kernel(batch, *row, delay_ns=CHANCE_GAP_NS * rests)
            yield from () if draft else self.collective(batch, "_reduce_scatter_base")
        if self.stage == loop.stages - 1:
            yield self.kernel(batch._replace(tokens=batch.requests), "dense_gemm", "aten::mm", 60_000)

    def kernel(self, batch, role, name, ns, **options):
        loop, machine = self.loop, self.loop.machine
        # Decode mostly reads weights, so its time grows slowly with its tokens.
        ns *= loop.gpu * (0.97 + batch.tokens / 1024)
        if role == "attention":
            ns *= batch.requests / 32 if batch.phase != "prefill" else 1
        if role == "expert_gemm" and self.host.rank == self.peers[-1]:
            ns *= loop.skew
        ns = round((machine.shortest_ns + ns) * loop.scale.get(role, 1))
        symbol = {"attention": "prefill" if batch.phase == "prefill" else "decode"}.get(role, role)
        grid = 8 * machine.timing.sms if role.endswith(("gemm", "attention")) else max(1, batch.tokens)
        return role, name, Kernel(machine.kernels[symbol], ns, grid, **options)

    def collective(self, batch, data_parallel_kind):
        if self.loop.ranks > 1:
            kind = "allreduce" if self.loop.parallel == "tp" else data_parallel_kind
            ns = round((11_000 + 25 * batch.tokens) * self.loop.scale.get("communication", 1))
            ns, self.late_collective_ns = ns + self.late_collective_ns, 0
            yield "communication", "record_param_comms", Collective(kind, ns, self.peers, 4096 * batch.tokens)

    def pass_on(self, batch, kind):
        """Send a stage's output to the next stage, or receive its input."""
        rank, step = self.host.rank, self.loop.ranks
        pair = (rank, rank + step) if kind == "send" else (rank - step, rank)
        size, ns = 4096 * batch.tokens, 14_000 + 25 * batch.tokens
        op = Collective(kind, ns, self.host.world, size, pair=pair, buffered=self.loop.buffered)
        self.launch("record_param_comms", op)

    def small(self, batch, role, name, ns):
        self.launch(*self.kernel(batch._replace(tokens=batch.requests), role, name, ns)[1:])

    def copy(self, direction, ns=0, stream=MAIN, **options):
        size = 256 + 40 * ns
        self.launch("aten::copy_", Copy(1_400 + ns, size, direction, **options), stream)

    def launch(self, name, op, stream=MAIN):
        with self.frame("torch/nn/modules/module.py(1779): _call_impl"):
            self.python("engine/layers.py(64): forward", self.loop.python_ns)
            with self.host.op(name):
                self.work(2_000)
                with self.host.op("aten::slice"):
                    self.work(100)
                    with self.host.op("aten::as_strided"):
                        self.work(50)
                self.host.launch(op, stream)
                self.work(500)

    def python(self, name, ns):
        """Interpreted code. With stacks it shows as short nested frames, one for each 2 us, up to 60."""
        calls = min(ns // 4_000, 30) if self.loop.stacks else 0
        with self.frame(name):
            for index in range(calls):
                with self.frame(HELPERS[2]):
                    self.work(400)
                    with self.frame(HELPERS[index % 2]):
                        self.work(30)
                self.work(ns / calls - 430)
            if not calls:
                self.work(ns)

    def work(self, ns):
        self.host.work(round(ns * self.loop.host))

    def frame(self, name):
        return self.host.frame(name) if self.loop.stacks else nullcontext()


def is_captured(graphs, role):
    return graphs == "full" or (graphs == "piecewise" and role != "attention")
