"""The roofline of each GEMM whose shapes were recorded."""

import json
import math
import re
from collections.abc import Iterator

import numpy as np

from gpuscope.analysis.arrays import groups
from gpuscope.analysis.dataflow import FACTORS
from gpuscope.analysis.timeline import Timeline
from gpuscope.deployment.precision import BF16, FP8, FP16, FP32
from gpuscope.deployment.roofline import TF32, Bounds, bounds
from gpuscope.deployment.work import Gemm, Work, gemm_work
from gpuscope.rules import Gpu, Role, Trait
from gpuscope.trace import MISSING, Floats, Ints

_TYPES = (("float8", FP8), ("bfloat16", BF16), ("half|float16", FP16), ("^float$", FP32))


def gemm_works(timeline: Timeline, rows: Ints) -> Iterator[tuple[Ints, Work]]:
    """For each shape, its GEMMs' places in `rows`, and the work of one."""
    ops, origins = timeline.ops, timeline.origins
    is_gemm = ops.plays(Role.DENSE_GEMM, Role.EXPERT_GEMM) & ~ops.has(Trait.AUXILIARY)
    inputs = [column[rows] for column in (origins.operator, origins.shapes, origins.types)]
    known = np.flatnonzero(is_gemm[rows] & (inputs[1] != MISSING) & (inputs[2] != MISSING))
    full = ops.has(Trait.FP32)[rows]
    for group in groups(*(column[known] for column in inputs), full[known]):
        mine = known[group]
        if gemm := _product(*(timeline.strings[column[mine[0]]] for column in inputs)):
            precision = TF32 if gemm.weights is FP32 and not full[mine[0]] else gemm.weights
            yield (
                mine,
                gemm_work(Role.DENSE_GEMM, "", gemm, precision, BF16 if precision is FP8 else precision),
            )


def gemm_bounds(timeline: Timeline, rows: Ints, gpu: Gpu) -> Bounds[Floats]:
    found = Bounds(np.full(len(rows), np.nan), np.full(len(rows), np.nan))
    for mine, work in gemm_works(timeline, rows):
        one = bounds(gpu, work.flops, work.bytes, work.inputs)
        found.memory_ns[mine], found.arithmetic_ns[mine] = one.memory_ns, one.arithmetic_ns
    return found


def _product(operator: str, shapes: str, types: str) -> Gemm | None:
    try:
        first = FACTORS[operator]
        (*batch, m, k), (*_, inner, n) = (
            map(float, shape) for shape in json.loads(shapes)[first : first + 2]
        )
        name = str(json.loads(types)[first]).lower()
    except (LookupError, TypeError, ValueError, OverflowError):
        return None
    precision = next((each for word, each in _TYPES if re.search(word, name)), None)
    if precision is None or k != inner:
        return None
    return Gemm(math.prod(batch) * m, k, n, precision, math.prod(batch))
