"""What the hosts will do, written down before any clock runs. Times are nanoseconds."""

from contextlib import contextmanager
from dataclasses import dataclass

MAIN = 7  # the id that CUPTI gives torch's default stream
SMS = 132


@dataclass(frozen=True)
class Kernel:
    name: str
    ns: int  # with the GPU to itself
    grid: int = SMS
    block: int = 256
    registers: int = 32
    shared_memory: int = 0
    delay_ns: int = 0  # its stream rests this much longer before it, for no recorded reason


@dataclass(frozen=True)
class Copy:
    ns: int
    bytes: int = 4096
    direction: str = "HtoD"
    pageable: bool = False  # the call then returns only when the copy has ended
    call: str = "cudaMemcpyAsync"


@dataclass(frozen=True)
class Collective:
    """Meets the next collective that each other member launches for the same group (and pair)."""

    kind: str  # torch's name: allreduce, all_to_allv, _allgather_base, send, recv...
    ns: int  # the transfer; the longest among the members holds for all
    group: tuple[int, ...]
    elements: int = 4096
    dtype: str = "BFloat16"
    sms: int = 0  # taken from the kernels beside it, also while it waits for peers
    pair: tuple[int, int] | None = None  # source and destination, for send and recv
    buffered: bool = False  # the send then ends without waiting for its recv


class Thread:
    """One host thread. Each method appends an action, which the engine performs under the same name."""

    def __init__(self, rank, world):
        self.rank, self.world = rank, world
        self.actions = []
        self._captured = None

    def work(self, ns):
        self._host_only("work", ns)

    @contextmanager
    def span(self, category, name, args=None):
        self._host_only("open", category, name, args or {})
        yield
        self._host_only("close")

    def op(self, name, args=None):
        return self.span("cpu_op", name, args)

    def annotation(self, name):
        return self.span("user_annotation", name)

    def frame(self, name):
        return self.span("python_function", name)

    @contextmanager
    def step(self, mark=None):
        """Begin a step, which lasts until the next. Without a mark it leaves no sign in the trace."""
        self._do("step")
        if mark is None:
            yield
        else:
            with self.annotation(mark):
                yield

    def launch(self, op, stream=MAIN):
        self._capturable("launch", op, stream)

    def send(self, to, ns, stream=MAIN):
        self.launch(Collective("send", ns, self.world, pair=(self.rank, to)), stream)

    def receive(self, source, ns, stream=MAIN):
        self.launch(Collective("recv", ns, self.world, pair=(source, self.rank)), stream)

    def record(self, stream=MAIN):
        event = object()
        self._capturable("record", event, stream)
        return event

    def wait(self, event, stream=MAIN):
        self._capturable("wait", event, stream)

    @contextmanager
    def graph(self):
        """Replay the block with one call. As in real capture, side streams fork and join by events."""
        self._captured = []
        yield
        nodes, self._captured = self._captured, None
        self._do("graph", nodes)

    def sync_stream(self, stream=MAIN):
        self._do("sync_stream", stream)

    def sync_event(self, event):
        self._do("sync_event", event)

    def sync_device(self):
        self._do("sync_device")

    def malloc(self, ns):
        self._do("malloc", ns)

    def free(self, ns):
        """cudaFree drains the device, and then takes `ns`."""
        self._do("free", ns)

    def query(self, name, ns):
        """An API call that neither launches nor waits."""
        self._host_only("query", name, ns)

    def sleep_until(self, time):
        self._do("sleep_until", time)

    def post(self, token=None):
        """Return a token that any thread of any rank can `take`, as through a queue. It leaves no record."""
        token = object() if token is None else token
        self._do("post", token)
        return token

    def take(self, token, ns=0):
        """The token arrives `ns` after it was posted."""
        self._do("take", token, ns)

    def _do(self, *action):
        if self._captured is not None:
            raise ValueError(f"{action[0]} is not allowed while a graph is captured")
        self.actions.append(action)

    def _capturable(self, *action):
        (self.actions if self._captured is None else self._captured).append(action)

    def _host_only(self, *action):
        # What the host did during capture does not happen again in a replay.
        if self._captured is None:
            self.actions.append(action)


class Program:
    def __init__(self, ranks=1):
        self.ranks = ranks
        self.threads = []

    def thread(self, rank=0):
        """Add a host thread to a rank. All threads start at time zero."""
        self.threads.append(Thread(rank, tuple(range(self.ranks))))
        return self.threads[-1]
