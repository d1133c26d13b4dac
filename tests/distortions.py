"""Spoils a simulated run's stamps as real profilers and clocks do. Times are nanoseconds."""

from dataclasses import replace


def restamped(run, stamp):
    """`stamp(rank, span)` gives each span's start and end."""

    def changed(rank, span):
        start, end = stamp(rank, span)
        return replace(span, start=round(start), end=round(end))

    return replace(run, spans=[[changed(rank, span) for span in own] for rank, own in enumerate(run.spans)])


def _read(span, offset, ppm):
    return [time + offset + time * ppm / 1e6 for time in (span.start, span.end)]


def host_clocks(run, *clocks):
    """Each rank's whole recording is on a clock of its own: an offset, and a rate in ppm."""
    return restamped(run, lambda rank, span: _read(span, *clocks[rank]))


def gpu_clock(run, offset, ppm=0, since=0):
    def stamp(_, span):
        return _read(span, offset, ppm) if span.op and span.start >= since else (span.start, span.end)

    return restamped(run, stamp)


def overrun(run, op, ns):
    return restamped(run, lambda _, span: (span.start, span.start + ns if span is op else span.end))


def burst(run, steps):
    """Those steps' ops are stamped after everything else, fifty times too short."""
    after = max(span.end for own in run.spans for span in own) + 2_000_000

    def stamp(_, span):
        late = span.op and span.step in steps
        return (after + span.start / 50, after + span.end / 50) if late else (span.start, span.end)

    return restamped(run, stamp)


def recorded_over(run, *steps):
    """Each rank's profiler ran for its own range of steps."""

    def kept(rank, own):
        inside = [span for span in own if span.op and span.step in steps[rank]]
        ids = {span.id for span in inside}
        calls = [span for span in own if not span.op and span.id in ids]
        first = min(min(span.start for span in (call, *call.within[:1])) for call in calls)
        last = max(span.end for span in inside)
        return [span for span in own if (span.id in ids if span.op else first <= span.start <= last)]

    return replace(run, spans=[kept(rank, own) for rank, own in enumerate(run.spans)])
