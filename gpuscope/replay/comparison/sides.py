"""Each phase of one recording as tables with a row for each step."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np
import pandas as pd

from gpuscope.analysis.arrays import median
from gpuscope.analysis.frames import texts
from gpuscope.analysis.intervals import Intervals
from gpuscope.analysis.timeline import ROLES, Timeline
from gpuscope.analysis.window import Window
from gpuscope.replay.edges import CAUSES
from gpuscope.replay.graph import Graph
from gpuscope.replay.path import Path, critical_path
from gpuscope.trace import MISSING, Finding, Ints
from gpuscope.units import step_name


@dataclass(frozen=True, eq=False)
class Side:
    """One phase of one recording. Each frame has a row for each step, labelled with its tokens."""

    tokens: int | None
    step: pd.DataFrame
    causes: pd.DataFrame
    roles: pd.DataFrame
    kernels: pd.DataFrame
    steps: int = field(default=1, kw_only=True)  # with those that set no step time, and so have no row
    # Each step from its first op to its last. None if that is all there is, as no step has a successor.
    without_gaps: pd.DataFrame | None = field(default=None, kw_only=True)
    marked_steps: int = field(default=0, kw_only=True)  # within the one row of a whole trace


def sides_of(graph: Graph, chosen: Window, short: Mapping[str, str]) -> dict[str, Side]:
    """`short` names the kernels of both recordings, so that a name means one kernel on either side."""
    names = [short.get(name, "") for name in chosen.timeline.strings]
    ops, steps = chosen.timeline.ops, chosen.timeline.steps
    if chosen.whole:
        path = critical_path(graph, graph.recorded, chosen)
        side = _side(chosen.timeline, names, path, chosen.stretches(ops.begin, ops.finish), ops.rank)
        roles, kernels = (table.mean().to_frame().T for table in (side.roles, side.kernels))
        marked = int(((steps.rank == chosen.lead) & (steps.mark != MISSING)).sum())
        return {"all": replace(side, roles=roles, kernels=kernels, marked_steps=marked)}
    sides, paths = {}, cache(partial(critical_path, graph, graph.recorded))
    for phase, own in chosen.by_phase.items():
        mine = steps.take(own.steps[own.representative[phase]])
        period = np.where(own.in_phase(phase), own.period, MISSING)
        side = _side(own.timeline, names, paths(own), Intervals(mine.start, mine.end), period)
        sides[str(phase)] = Side(
            median(mine.tokens.clip(0)) or None,
            *(table.set_axis(mine.tokens[table.index]) for table in (side.step, side.causes)),
            *(table.set_axis(steps.tokens[table.index]) for table in (side.roles, side.kernels)),
            steps=len(own.phases[phase]),
            without_gaps=pd.DataFrame({"step": ops.finish[mine.last_op] - mine.start}, mine.tokens)
            if (mine.next_op != MISSING).any()
            else None,
        )
    return sides


def _side(timeline: Timeline, short: list[str], path: Path, stretches: Intervals, period: Ints) -> Side:
    ops, pieces, counted = timeline.ops, path.clipped(stretches), period != MISSING
    causes = texts([str(cause) for cause in CAUSES], pieces.cause)
    roles = texts([str(role) for role in ROLES], ops.role[counted])
    names = texts(short, ops.name[counted])
    own = (ops.finish - ops.begin)[counted]
    return Side(
        None,
        pd.DataFrame({"step": stretches.end - stretches.start}),
        _by_step(stretches.holding(pieces.start), causes, pieces.end - pieces.start),
        _by_step(period[counted], roles, own),
        _by_step(period[counted], names, own),
    )


def _by_step(step: Ints, names: pd.Categorical, ns: Ints) -> pd.DataFrame:
    table = pd.DataFrame({"step": step, "name": names, "ns": ns})
    wide = table.pivot_table("ns", "step", "name", aggfunc="sum", fill_value=0, observed=True)
    wide.columns = wide.columns.astype(object)
    return wide


def drop_unmatched_gaps(old: dict[str, Side], new: dict[str, Side]) -> Iterator[Finding]:
    """A lone step lacks the time until the next one, so the other side's steps must go without it too."""
    for phase in [phase for phase in old if phase in new]:
        for sides, other in ((old, new), (new, old)):
            if (spans := sides[phase].without_gaps) is not None and other[phase].without_gaps is None:
                sides[phase] = replace(sides[phase], step=spans)
                yield Finding(
                    "gaps_left_out",
                    f"On one side no step follows a {step_name(phase)}, so both are timed from their first "
                    "op to their last. A change in the time between steps goes unseen.",
                    "Record several steps on both sides.",
                )
