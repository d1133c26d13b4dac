"""Makes chosen kernels, host ranges or the link faster or slower."""

import math
import re

import numpy as np

from gpuscope.analysis.arrays import named
from gpuscope.analysis.host import launched_under
from gpuscope.errors import InputError
from gpuscope.patterns import UserPattern
from gpuscope.replay import assumptions
from gpuscope.replay.costs import Costs, Edit
from gpuscope.replay.edits.host import host_ranges, scale_ranges
from gpuscope.replay.job import TracedJob
from gpuscope.rules import Role, Trait
from gpuscope.trace import MISSING, Mask
from gpuscope.units import count, duration

# With this, the longest op that readers accept still fits 64 bits many times over.
_LARGEST_FACTOR = 1_000


def collective_ns(job: TracedJob) -> int:
    """What a collective takes however small it is. gloo's depends on the host, so the trace must tell."""
    matched = np.flatnonzero(job.matching.collective >= 0)
    if not (job.timeline.on_cpu and len(matched)):
        return assumptions.COLLECTIVE_NS
    return int(np.percentile(job.graph.edges.lag[matched], 25))


def scale(job: TracedJob, target: str, factor: float) -> Edit:
    """`target` is a role, or a pattern for kernels or else host ranges. A prefix can say which.

    With `under:` it is the ops that those host ranges launch.
    """
    source = f"--scale {target}={factor:g}"
    if not 0 <= factor <= _LARGEST_FACTOR:
        raise InputError(
            source, f"the factor is not from 0 to {_LARGEST_FACTOR}", "Use 0.5 to halve the time."
        )
    found = re.fullmatch(r"(?:(role|kernel|host|under):(?!:))?(.*)", target, re.DOTALL)
    kind, text = found.groups() if found else (None, target)
    timeline, note = job.timeline, ""
    if kind == "role" or (kind is None and text in list(Role)):
        if text not in list(Role):
            raise InputError(source, "there is no such role", f"Use one of: {', '.join(Role)}.")
        chosen = timeline.ops.plays(Role(text))
    elif kind == "under":
        spans = named(timeline.strings, timeline.spans.name, _compile(text, source))
        chosen = launched_under(timeline, spans) != MISSING
        if others := int((launched_under(timeline, spans, any_thread=True) != MISSING).sum() - chosen.sum()):
            note = f" Other threads launched {count(others, 'op')} meanwhile, which stay as they are."
    else:
        pattern = _compile(text, source)
        short = [name or "" for name in timeline.short_names]
        families = [timeline.families.get(name, "") for name in timeline.strings]
        chosen = np.logical_or.reduce(
            [named(names, timeline.ops.name, pattern) for names in (timeline.strings, short, families)]
        )
        if kind == "host" or (kind is None and not chosen.any()):
            ranges, chosen = host_ranges(timeline, pattern), chosen & False
            if len(ranges):
                assumption = f"Host time in '{text}' takes {factor:g} times as long."
                return scale_ranges(job, ranges, assumptions.Assumption(factor, factor, factor), assumption)
    if not chosen.any():
        raise InputError(
            source, "nothing in the trace matches", "List names with gpuscope analyze --details."
        )

    def apply(costs: Costs) -> None:
        costs.run[chosen] *= factor

    found_ops = f"{'launches' if kind == 'under' else 'matches'} {count(int(chosen.sum()), 'op')}"
    return Edit(apply, f"'{text}' {found_ops}, which take {factor:g} times as long.{note}")


def speed_up_link(job: TracedJob, factor: float, chosen: Mask | None = None) -> Edit:
    if not (math.isfinite(factor) and factor >= 1 / _LARGEST_FACTOR):
        raise InputError(f"--link {factor:g}", "the factor is out of range", "Use 2 for twice the bandwidth.")
    ops = job.timeline.ops
    moves = ops.plays(Role.COMMUNICATION) & ~ops.has(Trait.PEER_WAIT)
    rows = np.flatnonzero(moves if chosen is None else moves & chosen)
    unseen = (job.matching.collective[rows] < 0) & ~ops.has(Trait.ONE_SIDED)[rows]
    least = collective_ns(job)

    def apply(costs: Costs) -> None:
        fixed = np.minimum(costs.run[rows], least * costs.pick(assumptions.FIXED_COST_FACTOR))
        moving = (costs.run[rows] - fixed) * np.where(
            unseen, costs.pick(assumptions.UNMATCHED_TIME_MOVING), 1
        )
        costs.run[rows] += moving * (1 / factor - 1)

    return Edit(
        apply,
        f"Transfers go {factor:.3g} times as fast; each collective keeps a fixed cost of {duration(least)}.",
    )


def _compile(text: str, source: str) -> UserPattern:
    try:
        return UserPattern(re.compile(text), source)
    except (re.error, OverflowError) as error:
        remedy = "Put a backslash before brackets and other special characters."
        raise InputError(source, f"the pattern is not a regular expression ({error})", remedy) from None
