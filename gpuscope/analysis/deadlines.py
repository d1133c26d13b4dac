"""What the host's waits say about when device work must have ended."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuscope.analysis.arrays import FOREVER, NEVER, at, codes, groups, named, row_of
from gpuscope.analysis.intervals import Intervals
from gpuscope.trace import MISSING, Int8, Int64, Ints, OpKind, SyncKind, Table, Trace

EVERY_LANE = -2
# A sync with nothing to wait for returns within this.
_BLOCKED_NS = 30_000
# A copy this small is a result being read, and no offload.
_RESULT_BYTES = 64 * 1024


@dataclass(frozen=True, eq=False)
class Waits(Table):
    """Calls that returned at `end`, once their lane had done the work launched by `launched`."""

    start: Int64
    end: Int64
    launched: Int64
    lane: Int64
    certain: Int8  # else the trace does not say what the call awaited, and this is the likeliest


@dataclass(frozen=True, eq=False)
class Queues:
    """A trace's ops as the host queued them."""

    trace: Trace

    @cached_property
    def launch(self) -> Ints:
        return row_of(self.trace.calls.correlation, self.trace.ops.correlation)

    @cached_property
    def called(self) -> Ints:
        return at(self.trace.calls.start, self.launch, NEVER)

    @cached_property
    def queued(self) -> Ints:
        """When each op's launch returned."""
        return at(self.trace.calls.end, self.launch, FOREVER)

    @cached_property
    def lane(self) -> Ints:
        return codes(self.trace.ops.device, self.trace.ops.stream)

    @cached_property
    def lanes(self) -> list[Ints]:
        """Each lane's ops, by their stamped start."""
        return list(groups(self.lane))

    @cached_property
    def busy(self) -> Intervals:
        return Intervals.union(self.trace.ops.start, self.trace.ops.end)

    @cached_property
    def waits(self) -> Waits:
        return Waits.concat([self._syncs(), self._downloads()])

    @cached_property
    def done(self) -> Ints:
        """For each wait, the stamped end of the work that it awaited."""
        waits, done = self.waits, np.full(len(self.waits), NEVER)
        for group in groups(waits.lane):
            rows = self._in_order(waits.lane[group[0]])
            place = np.searchsorted(self.queued[rows], waits.launched[group], "right") - 1
            done[group] = at(np.maximum.accumulate(self.trace.ops.end[rows]), place, NEVER)
        return done

    def deadlines(self, waits: Waits) -> Ints:
        """For each op, when the first of these waits that awaited it returned."""
        due = np.full(len(self.lane), FOREVER)
        for group in groups(waits.lane):
            rows = self._in_order(waits.lane[group[0]])
            own = waits.take(group[np.argsort(waits.launched[group], kind="stable")])
            returned = np.minimum.accumulate(own.end[::-1])[::-1]
            due[rows] = np.minimum(
                due[rows], at(returned, np.searchsorted(own.launched, self.queued[rows]), FOREVER)
            )
        return due

    def _in_order(self, lane: int) -> Ints:
        if lane == EVERY_LANE:
            return self._by_launch
        rows = self.lanes[lane]
        return rows[np.argsort(self.queued[rows], kind="stable")]

    @cached_property
    def _by_launch(self) -> Ints:
        return np.argsort(self.queued, kind="stable")

    def _syncs(self) -> Waits:
        ops, calls, syncs, strings = self.trace.ops, self.trace.calls, self.trace.syncs, self.trace.strings
        rows = np.flatnonzero(named(strings, calls.name, "(Stream|Event|Device|Ctx|Thread)Synchronize"))
        mine, order = calls.take(rows), self._by_launch
        last = at(order, np.searchsorted(self.queued[order], mine.start, "right") - 1)
        lane, launched = at(self.lane, last), mine.start
        # A thread that launches nothing may have another GPU as its current one.
        everything = named(strings, mine.name, "(Device|Ctx|Thread)Synchronize") & (np.ptp(ops.device) == 0)
        everything &= at(calls.thread, at(self.launch, last)) == mine.thread
        # torch reads a result with a copy, and then at once a sync of the same stream.
        reads = named(strings, mine.name, "StreamSynchronize") & (at(self.launch, last) == rows - 1)
        reads &= (at(calls.thread, rows - 1) == mine.thread) & (at(ops.kind, last) == OpKind.COPY)
        reads &= (at(ops.bytes, last) <= _RESULT_BYTES) & (
            lane == np.argmax([len(each) for each in self.lanes])
        )

        record = row_of(syncs.correlation, mine.correlation)
        on_stream, on_event = (at(syncs.kind, record) == kind for kind in (SyncKind.STREAM, SyncKind.EVENT))
        recorded = at(calls.start, row_of(calls.correlation, at(syncs.event_correlation, record)), NEVER)
        stream = np.where(on_stream, at(syncs.stream, record), at(syncs.event_stream, record))
        streams = np.array([ops.stream[each[0]] for each in self.lanes])
        told = (on_stream | (on_event & (recorded != NEVER))) & (len(set(streams)) == len(streams))
        certain = told | everything | reads
        waits = Waits.of(
            len(rows),
            start=mine.start,
            end=mine.end,
            launched=np.where(told & on_event, recorded, launched),
            lane=np.select([told, everything], [row_of(streams, stream), EVERY_LANE], lane),
            certain=certain,
        )
        return waits.take((waits.lane != MISSING) & (certain | (mine.end - mine.start > _BLOCKED_NS)))

    def _downloads(self) -> Waits:
        """Copies to the host whose call returns only with the data. An "async" one may, and is then slow."""
        ops, calls, strings = self.trace.ops, self.trace.calls, self.trace.strings
        rows = np.flatnonzero((ops.kind == OpKind.COPY) & (self.launch != MISSING))
        mine, name = calls.take(self.launch[rows]), ops.name[rows]
        blocked = mine.end - mine.start > _BLOCKED_NS
        certain = ~named(strings, mine.name, "Async") | (named(strings, name, "-> Pageable") & blocked)
        waits = Waits.of(
            len(rows),
            start=mine.start,
            end=mine.end,
            launched=mine.end,
            lane=self.lane[rows],
            certain=certain,
        )
        return waits.take(
            named(strings, name, "DtoH") & named(strings, mine.name, "Memcpy") & (certain | blocked)
        )
