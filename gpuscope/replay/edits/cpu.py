"""What edits need to know of a run without a GPU, where one thread both dispatches and computes."""

from gpuscope.analysis.timeline import CallKind, Timeline
from gpuscope.trace import Ints


def calls_of(timeline: Timeline, ops: Ints) -> Ints:
    """The calls in which a thread ran these ops itself."""
    return timeline.ops.launch[ops[timeline.launched_by(CallKind.INLINE)[ops]]]
