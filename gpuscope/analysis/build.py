"""Builds one rank's timeline, and joins several."""

from collections import defaultdict

import numpy as np

from gpuscope.analysis.arrays import at
from gpuscope.analysis.health import check_rank
from gpuscope.analysis.host import describe_host, lane_of
from gpuscope.analysis.idle import split_idle_time
from gpuscope.analysis.layers import find_layers
from gpuscope.analysis.links import link
from gpuscope.analysis.marks import find_engine, find_marks
from gpuscope.analysis.phases import tell_idle_ranks
from gpuscope.analysis.roles import assign_roles, declared_roles
from gpuscope.analysis.steps import find_steps
from gpuscope.analysis.timeline import Process, Timeline
from gpuscope.rules import Kernel, Rules
from gpuscope.threads import both
from gpuscope.trace import MISSING, Ints, SpanKind, Trace

_TABLES = ("ops", "calls", "steps", "messages", "operators", "frames", "ranges", "spans")
_TEXT = ("name", "operator", "shapes", "types", "frame", "kernel", "mark", "collective", "group", "members")
# Columns that point into another table.
_ROWS = {
    "ops": ("previous", "order", "first_op", "last_op", "after_op", "next_op", "op"),
    "calls": ("launch",),
    "steps": ("step",),
}
_POINTS_INTO = {key: table for table, keys in _ROWS.items() for key in keys}


def build_timeline(trace: Trace, rules: Rules) -> Timeline:
    rank = trace.rank or 0
    ops, calls = link(trace, rank)
    ranges = lane_of(trace.spans.take(trace.spans.kind == SpanKind.ANNOTATION), rank)
    declared = declared_roles(trace.strings, ranges, calls)
    (calls, operators, frames), (ops, kernels) = both(
        lambda: describe_host(trace, calls, rank),
        lambda: assign_roles(split_idle_time(ops, calls), calls, trace.strings, rules, declared),
        len(ops),
    )
    marks = find_marks(trace.strings, ranges)
    engine = find_engine(trace, marks)
    ops, calls, steps = find_steps(trace, ops, calls, marks, kernels, engine)
    ops, steps = find_layers(ops, steps)
    process = Process(
        rank,
        trace.source,
        trace.world_size,
        trace.devices,
        trace.environment,
        trace.synthetic,
        (*trace.findings, *check_rank(trace, ops, calls, steps)),
        engine,
    )
    lanes = operators, frames, ranges, lane_of(trace.spans, rank)
    return Timeline({rank: process}, trace.strings, kernels, ops, calls, steps, trace.messages, *lanes)


def join(parts: list[Timeline]) -> Timeline:
    """All ranks in one set of tables, each still on its own clock.

    Empties `parts`, so that each column is freed as soon as it is copied.
    """
    if len(parts) == 1:
        return parts.pop()
    parts[:] = tell_idle_ranks(parts)
    strings = sorted(set().union(*(part.strings for part in parts)))
    index = {text: row for row, text in enumerate(strings)}
    processes = {rank: process for part in parts for rank, process in part.processes.items()}
    kinds = {name: type(getattr(parts[0], name)) for name in _TABLES}
    pieces: dict[str, dict[str, list[Ints]]] = {name: defaultdict(list) for name in _TABLES}
    kernels: dict[int, Kernel] = {}
    rows_before = dict.fromkeys(_ROWS, 0)
    while parts:
        part = parts.pop(0)
        renamed = np.array([index[text] for text in part.strings], np.int32)
        kernels |= {int(renamed[name]): kernel for name, kernel in part.kernels.items()}
        for name in _TABLES:
            for key, column in getattr(part, name).columns().items():
                if key in _TEXT:
                    column = at(renamed, column)
                elif key in _POINTS_INTO:
                    column = np.where(column == MISSING, MISSING, column + rows_before[_POINTS_INTO[key]])
                pieces[name][key].append(column)
        rows_before = {name: rows + len(getattr(part, name)) for name, rows in rows_before.items()}
        del part
    joined = {
        name: kinds[name](**{key: np.concatenate(columns.pop(key)) for key in list(columns)})
        for name, columns in pieces.items()
    }
    return Timeline(processes, strings, kernels, **joined)
