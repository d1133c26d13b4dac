"""Runs a Program the way CUDA would.

Left out: kernels on different streams do not slow each other (only collectives take SMs away),
and the default stream has no implicit syncs.
"""

import itertools
import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass

from .clock import Clock, Signal
from .program import SMS, Collective, Copy, Kernel
from .recording import Run, Span

LONG_AGO = -(10**9)


@dataclass(frozen=True)
class Timing:
    """Nanoseconds. The latency and the gaps are published H100 figures."""

    launch_call: int = 4_500
    graph_call: int = 10_000  # without a profiler, which makes it far slower
    small_call: int = 1_000  # event record, stream wait, a sync with nothing to wait for
    latency: int = 2_400  # from the end of the call to a start on an idle device
    stream_gap: int = 2_100
    graph_gap: int = 1_300
    wake: int = 2_000  # from the end of device work to the return of the call that waited for it
    queue_depth: int = 1_024
    jitter: float = 0.02  # every duration varies uniformly by this fraction
    sms: int = SMS


@dataclass(frozen=True)
class Profiler:
    """What recording one event costs the host, in nanoseconds."""

    frame_ns: int = 0
    op_ns: int = 0  # also an annotation
    call_ns: int = 0
    node_ns: int = 0  # of a graph, inside the call that launches it
    inside: float = 0.5  # the share of an event's cost that falls within its own span

    def edge(self, category):
        """The cost on the outer and on the inner side of each end of a span."""
        ns = {"python_function": self.frame_ns, "call": self.call_ns}.get(category, self.op_ns)
        return round(ns * (1 - self.inside) / 2), round(ns * self.inside / 2)


def run(program, timing=None, seed=0, profiler=None):
    timing, profiler = timing or Timing(), profiler or Profiler()
    clock, meetings, tokens = Clock(), defaultdict(list), defaultdict(Signal)
    devices = [Device(clock, meetings, tokens, timing.sms) for _ in range(program.ranks)]
    for index, thread in enumerate(program.threads):
        # Seeded by thread, so that editing one thread leaves the others' jitter alone.
        noise = random.Random(f"{seed}/{index}")
        host = Host(clock, devices[thread.rank], index, timing, profiler, noise)
        clock.start(host.perform(thread.actions))
    clock.run()
    return Run([device.spans for device in devices])


class Device:
    """One rank's GPU and driver state."""

    def __init__(self, clock, meetings, tokens, sms):
        self.clock, self.meetings, self.tokens, self.sms = clock, meetings, tokens, sms
        self.spans = []
        self.tails = defaultdict(lambda: Signal(LONG_AGO))  # by stream: its work so far has ended
        self.events = {}
        self.ids = itertools.count(1)
        self.sequence = Counter()
        self.queued, self.room = 0, Signal()
        self.held_sms, self.running = 0, []

    def enqueue(self, span, ns, ready, gap):
        self.spans.append(span)
        if isinstance(span.op, Collective):
            self.sequence[span.op.group, span.op.pair] += 1
            span.sequence = self.sequence[span.op.group, span.op.pair]
        previous, done = self.tails[span.row], Signal()
        self.tails[span.row] = done
        self.clock.start(self._execute(span, ns, ready, gap, previous, done))

    def wait(self, event, stream):
        if event in self.events:  # CUDA ignores a wait for an event that is not yet recorded
            awaited, done = (self.tails[stream], self.events[event][0]), Signal()
            self.tails[stream] = done
            self.clock.start(self._join(awaited, done))

    def occupy_queue(self, until):
        self.queued += 1
        self.clock.start(self._leave_queue(until))

    def _leave_queue(self, until):
        yield until
        self.queued -= 1
        self.clock.fire(self.room)
        self.room = Signal()

    def _join(self, awaited, done):
        yield from awaited
        self.clock.fire(done, max(signal.time for signal in awaited))

    def _execute(self, span, ns, ready, gap, previous, done):
        yield previous
        yield max(ready, previous.time + gap)
        span.start = self.clock.now
        match span.op:
            case Kernel():
                yield from self._compute(ns, min(span.op.grid, self.sms))
            case Collective(buffered=True):
                yield from self._pass_through_buffer(span.op, span.sequence, ns)
            case Collective():
                yield from self._communicate(span.op, span.sequence, ns)
            case Copy():
                yield self.clock.now + ns
        span.end = self.clock.now
        self.clock.fire(done)

    def _compute(self, left, wanted_sms):
        while left > 0:
            rate = min(1, max(1, self.sms - self.held_sms) / wanted_sms)
            began, end_or_change = self.clock.now, Signal()
            self.running.append(end_or_change)
            self.clock.fire_at(end_or_change, began + math.ceil(left / rate))
            yield end_or_change
            self.running.remove(end_or_change)
            left = round(left - (self.clock.now - began) * rate)

    def _communicate(self, op, sequence, ns):
        self._hold(op.sms)
        arrived, ended = self.meetings[op.group, op.pair, sequence], Signal()
        arrived.append((ns, ended))
        if len(arrived) == len(op.pair or op.group):
            end = self.clock.now + max(transfer for transfer, _ in arrived)
            for _, signal in arrived:
                self.clock.fire_at(signal, end)
        yield ended
        self._hold(-op.sms)

    def _pass_through_buffer(self, op, sequence, ns):
        sent = self.tokens[op.group, op.pair, sequence]
        if op.kind == "send":
            yield self.clock.now + ns
            self.clock.fire(sent)
        else:
            yield sent
            yield self.clock.now + ns // 4  # the copy out of the buffer

    def _hold(self, sms):
        self.held_sms += sms
        for signal in self.running:
            self.clock.fire(signal)


class Host:
    """Performs one host thread's actions. Those that take time are generators."""

    def __init__(self, clock, device, thread, timing, profiler, noise):
        self.clock, self.device, self.thread, self.timing, self.noise = clock, device, thread, timing, noise
        self.profiler = profiler
        self.stack = []
        self.step_index = -1
        self.owed = 0  # what the profiler still costs once the last call has returned

    def perform(self, actions):
        for name, *arguments in actions:
            yield from getattr(self, name)(*arguments) or ()
            if self.owed:
                yield self.clock.now + self.owed
                self.owed = 0

    def work(self, ns):
        yield self.clock.now + self._vary(ns)

    def open(self, category, name, args):
        outer, inner = self.profiler.edge(category)
        yield from self._pay(outer)
        self.stack.append(self._begin(category, name))
        self.stack[-1].args = args
        yield from self._pay(inner)

    def close(self):
        self.owed, inner = self.profiler.edge(self.stack[-1].category)
        yield from self._pay(inner)
        self.stack.pop().end = self.clock.now

    def step(self):
        self.step_index += 1

    def launch(self, op, stream):
        names = {Kernel: "cudaLaunchKernel", Collective: "cuLaunchKernelEx"}
        call = yield from self._call(names.get(type(op)) or op.call, self.timing.launch_call, needs_room=True)
        self._enqueue(op, stream, call, self.timing.stream_gap)
        done = self.device.tails[stream]
        self.device.occupy_queue(done)
        if isinstance(op, Copy) and op.pageable:
            yield from self._block(call, [done])

    def graph(self, nodes):
        call = yield from self._call("cudaGraphLaunch", self.timing.graph_call, needs_room=True)
        stretch = self.profiler.node_ns * sum(name == "launch" for name, *_ in nodes)
        rest = stretch // 50  # in real traces the first node starts when the call is 98% over
        yield from self._pay(stretch - rest)
        gap, last = self.timing.stream_gap, None
        for name, subject, stream in nodes:
            if name == "launch":
                self._enqueue(subject, stream, call, gap)
                gap, last = self.timing.graph_gap, self.device.tails[stream]
            elif name == "record":
                self.device.events[subject] = (self.device.tails[stream], stream, call.id)
            else:
                self.device.wait(subject, stream)
        if last:
            self.device.occupy_queue(last)
        yield from self._pay(rest)
        call.end = self.clock.now

    def record(self, event, stream):
        call = yield from self._call("cudaEventRecord", self.timing.small_call)
        self.device.events[event] = (self.device.tails[stream], stream, call.id)

    def wait(self, event, stream):
        call = yield from self._call("cudaStreamWaitEvent", self.timing.small_call)
        self.device.wait(event, stream)
        self._sync_record("Stream Wait Event", call, stream, event)

    def sync_stream(self, stream):
        call = yield from self._sync("cudaStreamSynchronize", [self.device.tails[stream]])
        self._sync_record("Stream Sync", call, stream)

    def sync_event(self, event):
        call = yield from self._sync("cudaEventSynchronize", self.device.events.get(event, ())[:1])
        self._sync_record("Event Sync", call, -1, event)

    def sync_device(self):
        call = yield from self._sync("cudaDeviceSynchronize", list(self.device.tails.values()))
        self._sync_record("Context Sync", call, -1)

    def malloc(self, ns):
        yield from self._call("cudaMalloc", ns)

    def free(self, ns):
        call = yield from self._sync("cudaFree", list(self.device.tails.values()))
        yield from self.work(ns)
        call.end = self.clock.now

    def query(self, name, ns):
        yield from self._call(name, ns)

    def sleep_until(self, time):
        yield time

    def post(self, token):
        self.clock.fire(self.device.tokens[token])

    def take(self, token, ns):
        yield self.device.tokens[token]
        if ns:
            yield self.device.tokens[token].time + self._vary(ns)

    def _pay(self, ns):
        # It draws no jitter, so a run without the profiler differs by the profiler's cost alone.
        if ns:
            yield self.clock.now + ns

    def _vary(self, ns):
        return round(ns * (1 + self.noise.uniform(-self.timing.jitter, self.timing.jitter)))

    def _begin(self, category, name):
        span = Span(category, name, self.thread, next(self.device.ids), tuple(self.stack), self.clock.now)
        self.device.spans.append(span)
        return span

    def _call(self, name, ns, needs_room=False):
        self.owed, inner = self.profiler.edge("call")
        yield from self._pay(self.owed)
        call = self._begin("cuda_runtime" if name.startswith("cuda") else "cuda_driver", name)
        while needs_room and self.device.queued >= self.timing.queue_depth:
            yield self.device.room
        yield from self.work(ns)
        yield from self._pay(2 * inner)
        call.end = self.clock.now
        return call

    def _sync(self, name, signals):
        call = yield from self._call(name, self.timing.small_call)
        yield from self._block(call, signals)
        return call

    def _block(self, call, signals):
        yield from signals
        yield max((signal.time for signal in signals), default=LONG_AGO) + self._vary(self.timing.wake)
        call.end = self.clock.now

    def _enqueue(self, op, stream, call, gap):
        category = "gpu_memcpy" if isinstance(op, Copy) else "kernel"
        span = Span(category, name_of(op), stream, call.id, call.within, op=op, step=self.step_index)
        span.in_graph = call.name == "cudaGraphLaunch"
        ready = self.clock.now + self._vary(self.timing.latency)
        delay = op.delay_ns if isinstance(op, Kernel) else 0
        self.device.enqueue(span, self._vary(op.ns), ready, self._vary(gap) + delay)

    def _sync_record(self, kind, call, stream, event=None):
        span = Span("cuda_sync", kind, stream, call.id, call.within, call.start, call.end)
        span.args = {"cuda_sync_kind": kind}
        if event is not None:
            _, source, record = self.device.events.get(event, (None, -1, -1))
            span.args |= {"wait_on_stream": source, "wait_on_cuda_event_record_corr_id": record}
        self.device.spans.append(span)


def name_of(op):
    match op:
        case Copy():
            host = "Pageable" if op.pageable else "Pinned"
            ends = {"HtoD": f"{host} -> Device", "DtoH": f"Device -> {host}", "DtoD": "Device -> Device"}
            return f"Memcpy {op.direction} ({ends[op.direction]})"
        case Collective():
            name = {
                "allreduce": "AllReduce_Sum_bf16_RING_LL",
                "broadcast": "Broadcast_RING_LL",
                "_allgather_base": "AllGather_RING_LL",
                "_reduce_scatter_base": "ReduceScatter_Sum_bf16_RING_LL",
            }.get(op.kind, "SendRecv")
            return f"ncclDevKernel_{name}(ncclDevKernelArgsStorage<4096ul>)"
    return op.name
