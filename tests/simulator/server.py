"""The host threads of a serving loop: who schedules, who waits for whom, and what gets a mark."""

from contextlib import contextmanager, nullcontext
from itertools import groupby

from .engine import run
from .forward import Forward
from .loop import Batch
from .program import Kernel, Program
from .truth import Served

OUTPUT_STREAM, OFFLOAD_STREAM, CHANCE_STREAM, FIRST_GRAPH_STREAM = 14, 24, 28, 40
HANDOFF_NS = 35_000  # from one thread to another, or through shared memory to another process
GLOO_NS = 70_000


def serve(loop):
    program = Program(loop.stages * loop.ranks)
    servers = [Server(loop, program, rank) for rank in range(program.ranks)]
    for server in servers:
        server.serve()
    result = run(program, loop.machine.timing, loop.seed, loop.profiler)
    if loop.chance_kernels:
        # They delay nothing, so the first run shows where the gaps will be.
        for rank in range(program.ranks):
            launch_into_gaps(loop, program.thread(rank), result.ops(rank))
        result = run(program, loop.machine.timing, loop.seed, loop.profiler)
    if loop.graph_streams > 1:
        for rank in range(program.ranks):
            spread_nodes(result.ops(rank), loop.graph_streams)
    return Served(result.spans, loop, [server.begun for server in servers])


def spread_nodes(ops, streams):
    """A graph begins and ends on its launch's stream. Between, it moves on from stream to stream."""
    for _, nodes in groupby(ops, lambda op: op.id):
        inner = list(nodes)[1:-1]
        for index, op in enumerate(inner):
            op.reported_stream = FIRST_GRAPH_STREAM + index * streams // len(inner)


def launch_into_gaps(loop, host, ops):
    timing, kernel = loop.machine.timing, Kernel(loop.machine.kernels["fill"], loop.machine.shortest_ns, 1)
    lead = timing.launch_call + loop.profiler.call_ns + timing.latency + kernel.ns + 1_500
    for op in ops:
        if isinstance(op.op, Kernel) and op.op.delay_ns:
            host.sleep_until(op.start - lead)
            host.launch(kernel, CHANCE_STREAM)


class Server:
    """One rank."""

    def __init__(self, loop, program, rank):
        self.loop, self.rank, self.host = loop, rank, program.thread(rank)
        self.output_thread, self.gloo_thread = program.thread(rank), program.thread(rank)
        self.forward = Forward(loop, self.host)
        self.first, self.last = self.forward.stage == 0, self.forward.stage == loop.stages - 1
        self.begun = []  # for each step, its batch's number and the batch
        self.unread = None  # the event after the tokens that overlap scheduling has yet to read
        self.prepared = None

    def serve(self):
        loop, batches = self.loop, self.loop.batches()
        for index, batch in enumerate(batches):
            with self.forward.frame("engine/core.py(301): step"):
                self.schedule(index)
                if index in loop.dummy and self.rank == loop.ranks - 1:
                    self.run_dummy(index, batch)
                else:
                    self.run_batch(index, batch)
            if batch.last and index + 1 < len(batches):
                self.pause(index)
        self.read_overlapped(None)

    def schedule(self, index):
        loop, host = self.loop, self.host
        ahead = loop.in_flight if loop.stages > 1 else {"async": 2}.get(loop.scheduling)
        if not self.first:
            host.take(("scheduled", index, self.rank % loop.ranks), HANDOFF_NS)
        else:
            if ahead and index >= ahead:
                self.await_tokens(index - ahead)
            self.forward.python("engine/scheduler.py(188): schedule", loop.schedule_ns)
            host.post(("scheduled", index, self.rank))
        host.work(self.stall("host", index))
        if loop.ranks > 1 and (loop.cpu_collective or loop.parallel == "dp"):
            self.meet(index)

    def await_tokens(self, index):
        with self.forward.frame("<built-in method acquire of _thread.lock object at 0x7f3a5c1e2d40>"):
            self.host.take(("tokens", index, self.rank % self.loop.ranks), HANDOFF_NS)

    def meet(self, index):
        """The op only hands the collective to one of gloo's threads. The caller's wait has no event."""
        host, worker, recorded = self.host, self.gloo_thread, self.loop.cpu_collective == "gloo"
        with host.op("c10d::allreduce_") if recorded else nullcontext():
            self.forward.work(12_000)
        worker.take(host.post(), 10_000)
        with worker.annotation("gloo:all_reduce") if recorded else nullcontext():
            worker.post(("arrived", index, self.rank))
            for peer in self.forward.peers:
                worker.take(("arrived", index, peer))
            worker.work(GLOO_NS)
        host.take(worker.post(), 10_000)

    def pause(self, index):
        self.read_overlapped(None)
        if self.first:
            if self.loop.stages > 1 or self.loop.scheduling == "async":
                self.await_tokens(index)
            if self.loop.marks == "vllm":  # it tells its workers of ended requests in an empty batch
                with self.host.annotation(vllm_mark(Batch("decode", 0, 0))):
                    self.forward.work(100_000)
            with self.forward.frame("queue.py(171): get"):
                self.host.work(self.loop.pause_ns)

    def run_dummy(self, index, batch):
        """It joins its peers' collectives with a padded batch, and samples nothing."""
        empty = batch._replace(phase="idle", requests=0)
        with self.step(index, empty, "step[IDLE bs=0]" if self.loop.marks == "sglang" else None):
            self.forward.python("engine/runner.py(902): dummy_run", self.loop.prepare_ns // 2)
            for _ in range(self.loop.drafts * (batch.phase == "decode")):
                self.forward.model(empty._replace(tokens=batch.requests), draft=True)
            self.forward.model(batch._replace(requests=0))
        self.read_overlapped(None)
        self.host.post(("tokens", index, self.rank))

    def run_batch(self, index, batch):
        loop, forward = self.loop, self.forward
        drafting = loop.drafts and batch.phase == "decode"
        if drafting and loop.marks == "sglang":
            self.marked_drafts(index, batch)
            batch, drafting = batch._replace(phase="verify"), False
        mark = {"vllm": vllm_mark, "sglang": sglang_mark}[loop.marks](batch) if loop.marks else None
        with self.step(index, batch, mark):
            self.prepare(index, batch)
            for _ in range(loop.drafts if drafting else 0):
                self.draft(batch)
            if not self.first:
                forward.pass_on(batch, "recv")
            forward.late_collective_ns = self.stall("collective", index)
            forward.model(batch)
            if not self.last:
                forward.pass_on(batch, "send")
        if loop.offload_ns:
            self.host.wait(self.host.record(), OFFLOAD_STREAM)
            forward.copy("DtoH", loop.offload_ns, OFFLOAD_STREAM)
        if self.last:  # both engines sample outside their marks
            forward.small(batch, "sampling", "aten::argmax", 9_000)
            self.read(index)

    def marked_drafts(self, index, batch):
        loop, drafted = self.loop, Batch("draft", batch.requests, batch.requests)
        if loop.draft_marks == "range":
            marks, passes = ["draft"], loop.drafts
        else:
            marks, passes = [f"step[{loop.draft_marks} bs={batch.requests}]"] * loop.drafts, 1
        for mark in marks:
            with self.step(index, drafted, mark):
                for _ in range(passes):
                    self.draft(batch)

    def draft(self, batch):
        drafted = Batch("draft", batch.requests, batch.requests)
        self.forward.model(drafted, draft=True)
        self.forward.small(drafted, "sampling", "aten::argmax", 9_000)

    def prepare(self, index, batch):
        if self.prepared:  # the last batch's inputs must have left the pinned buffers
            self.host.sync_event(self.prepared)
        self.forward.python("engine/runner.py(412): prepare_inputs", self.loop.prepare_ns // 2)
        if ns := self.stall("malloc", index):
            self.host.malloc(ns)
        self.forward.copy("HtoD")
        self.forward.copy("HtoD", self.stall("copy", index))
        self.forward.python("engine/runner.py(530): build_metadata", self.loop.prepare_ns // 2)
        self.forward.small(batch, "fill", "aten::fill_", 200)
        if self.loop.scheduling == "async":
            self.prepared = self.host.record()

    def read(self, index):
        host, forward, done = self.host, self.forward, ("tokens", index, self.rank % self.loop.ranks)
        match self.loop.scheduling:
            case "sync":
                self.read_now()
                self.process()
                host.post(done)
            case "overlap":
                forward.copy("DtoH")
                self.read_overlapped(host.record())
            case "async":
                host.wait(host.record(), OUTPUT_STREAM)
                forward.copy("DtoH", stream=OUTPUT_STREAM)
                copied, reader = host.record(OUTPUT_STREAM), self.output_thread
                reader.take(host.post(), HANDOFF_NS)
                reader.sync_event(copied)
                # The profiler records this thread's API calls, and none of its frames.
                reader.work(round(self.loop.output_ns * self.loop.host))
                reader.post(done)

    def read_now(self):
        host, forward, call = self.host, self.forward, self.loop.machine.blocking_copy
        match self.loop.readback:
            case "event":
                forward.copy("DtoH")
                host.sync_event(host.record())
            case "pageable":
                forward.copy("DtoH", pageable=True)
            case "cpu" if call:
                forward.copy("DtoH", pageable=True, call=call)
            case "cpu":
                forward.copy("DtoH", pageable=True)
                host.sync_stream()

    def read_overlapped(self, newer):
        if self.unread:
            self.host.sync_event(self.unread)
            self.process()
        self.unread = newer

    def process(self):
        self.forward.python("engine/scheduler.py(655): process_output", self.loop.output_ns)

    def stall(self, kind, index):
        mine = self.loop.stalls if self.rank == self.host.world[-1] else ()
        return sum(stall.ns for stall in mine if (stall.kind, stall.batch) == (kind, index))

    @contextmanager
    def step(self, index, batch, mark):
        self.begun.append((index, batch))
        with self.host.step(mark):
            yield


def vllm_mark(batch):
    counts, none = f"{batch.requests}({batch.tokens})", "0(0)"
    context, generation = (counts, none) if batch.phase == "prefill" else (none, counts)
    return f"execute_context_{context}_generation_{generation}"


def sglang_mark(batch):
    if batch.phase == "prefill":
        return f"step[EXTEND bs={batch.requests} toks={batch.tokens}]"
    return f"step[{batch.phase.upper()} bs={batch.requests}]"
