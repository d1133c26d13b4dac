"""Another batch, context, precision, layout or GPU: whether a recording can tell, and what to say of it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral

from gpuscope.analysis.efficiency.measure import measure_efficiency
from gpuscope.analysis.efficiency.model import Efficiency
from gpuscope.analysis.routing import summarise_routing
from gpuscope.analysis.timeline import Phase
from gpuscope.deployment.dividing import undivided
from gpuscope.deployment.graphs import LARGEST_GRAPH
from gpuscope.deployment.links import link
from gpuscope.deployment.memory import usable_bytes
from gpuscope.deployment.precision import FP32, PRECISIONS
from gpuscope.errors import InputError
from gpuscope.readers.inputs.options import named_gpu, named_layout
from gpuscope.replay.costs import Edit
from gpuscope.replay.edits.target.edit import Move
from gpuscope.replay.edits.target.setting import Target
from gpuscope.replay.edits.target.sources import ACCURACY, sources
from gpuscope.replay.job import TracedJob
from gpuscope.replay.predict import Predictor
from gpuscope.rules import Gpu, Role, Rules
from gpuscope.units import count, duration, step_name

MOST_BATCH, _MOST_CONTEXT = 2**16, 2**24
_EXPERTS = "-experts"
_WORTH_A_CAVEAT = 0.03
# By default, vLLM and SGLang give one rank no more prompt tokens in a step.
_LARGEST_CHUNK = 16_384


@dataclass(frozen=True)
class Memory:
    """On one GPU after the change. `fits` is None where a missing figure decides it."""

    weight_bytes: int
    cache_bytes: int | None
    usable_bytes: int | None
    fits: bool | None


def read_target(
    rules: Rules,
    batch: int | None,
    context: int | None,
    precision: str | None,
    parallel: str | None,
    gpu: str | None,
) -> Target:
    formats = {name: each for name, each in PRECISIONS.items() if each is not FP32}
    name = str(precision).lower()
    weights = formats.get(name.removesuffix(_EXPERTS))
    if precision is not None and not weights:
        remedy = f"Use {', '.join(formats)}, or fp8{_EXPERTS} for the routed experts alone."
        raise InputError(f"--to-precision {precision}", "engines serve no such format", remedy)
    new_gpu = None if gpu is None else named_gpu(rules, gpu, "--to-gpu")
    if new_gpu and not _has_peaks(new_gpu):
        kinds = [rule.gpu.name for rule in rules.gpu_rules if rule.gpu.name.startswith(f"{new_gpu.name} ")]
        remedy = f"Name one of {', '.join(kinds)}." if kinds else "Add them with --rules."
        raise InputError(f"--to-gpu {new_gpu.name}", "its peaks are not in the rules", remedy)
    return Target(
        batch=_whole("--to-batch", batch, MOST_BATCH),
        context=_whole("--to-context", context, _MOST_CONTEXT),
        weights=weights,
        only_experts=name.endswith(_EXPERTS),
        parallel=named_layout(parallel, "--to-parallel"),
        gpu=new_gpu,
    )


def measure_work(source: str, predictor: Predictor) -> Efficiency:
    """Refuses a recording that can tell of no target."""
    job, window = predictor.job, predictor.window
    deployment = job.deployment
    if job.timeline.on_cpu:
        cause = "it was recorded on a CPU, and the cost model rescales only a GPU's kernels"
        raise InputError(source, cause, "Record on a GPU, or use gpuscope plan with --config and --gpu.")
    if deployment.served is None:
        raise InputError(source, "the model's sizes are unknown", "Give its config.json with --config.")
    if deployment.parallel.value is None:
        raise InputError(source, "the recorded layout is unknown", "Give it with --parallel, such as tp4ep4.")
    if not _has_peaks(deployment.gpu.value):
        raise InputError(
            source, "the recorded GPU's peaks are unknown", "Name it with --gpu, or add it with --rules."
        )
    routing = summarise_routing(job.side.routes, window, job.host_clocks) if job.side.routes else None
    efficiency = measure_efficiency(window, deployment, job.graph.edges.lag[: len(job.timeline.ops)], routing)
    if not efficiency.batches:
        remedy = "Record whole steps with their marks: gpuscope analyze says how for this engine."
        raise InputError(source, "no whole step has a mark that counts its tokens", remedy)
    return efficiency


def plan_move(job: TracedJob, efficiency: Efficiency, target: Target) -> Move:
    """Refuses a target of which the recording cannot tell."""
    _check(target, efficiency, job.deployment.gpu.value)
    return Move(job, efficiency, target)


def as_changes(move: Move) -> Iterator[tuple[str, Edit | str]]:
    """The edit, and then each caveat."""
    moved = [each for each in move.phases.values() if each.moves]
    if not moved:
        yield "target", "The target is what was recorded, so nothing is rescaled."
        return
    yield "target", move.edit(" ".join(sources(move)))
    yield from (("target", each) for each in dict.fromkeys(_caveats(move)))


def memory_after(move: Move) -> Memory:
    """For the phase that holds most."""
    settings = [each.after for each in move.phases.values()]
    weights = settings[0].weight_bytes
    caches = [each.cache_bytes for each in settings]
    known, whole = max((each for each in caches if each >= 0), default=0), not math.isnan(sum(caches))
    usable = usable_bytes(settings[0].gpu)
    fits = None if usable is None else False if weights + known > usable else whole or None
    return Memory(round(weights), round(known) if whole else None, round(usable) if usable else None, fits)


def _whole(flag: str, number: object, most: int) -> int | None:
    if number is None:
        return None
    if isinstance(number, bool) or not isinstance(number, Integral) or not 1 <= int(number) <= most:
        raise InputError(flag, f"{number!r} is out of range", f"Give a whole number from 1 to {most:,}.")
    return int(number)


def _has_peaks(gpu: Gpu | None) -> bool:
    return bool(gpu and gpu.memory_tbps and gpu.bf16_tflops)


def _check(target: Target, efficiency: Efficiency, recorded: Gpu | None) -> None:
    step, gpu = efficiency.step_work, target.gpu or recorded
    assert step and gpu
    changed = target.model(step.model).precisions != step.model.precisions
    if (weights := target.weights) and weights.name in gpu.lacks and changed:
        cause = f"the {gpu.name} cannot multiply in {weights.name.upper()}"
        raise InputError(f"--to-precision {weights.name}", cause, "Use int4, or another GPU with --to-gpu.")
    if target.only_experts and not step.model.shape.experts:
        raise InputError("--to-precision", "the model has no experts", f"Leave out {_EXPERTS}.")
    if target.context:
        contexts = [each.decode.context for each in efficiency.batches.values() if each.decode.count]
        if not contexts:
            raise InputError(
                "--to-context", "the recording has no decode step", "Record some, or leave it out."
            )
        if math.isnan(sum(contexts)):
            raise InputError("--to-context", "the recorded context is unknown", "Give it with --context.")
    if (layout := target.parallel) and layout != step.parallel:
        source = f"--to-parallel {layout}"
        if layout.pp != step.parallel.pp:
            cause = "the replay cannot add or remove pipeline stages"
            raise InputError(source, cause, "gpuscope plan --workers predicts them.")
        if what := next(undivided(step.model.shape, layout), None):
            raise InputError(source, what, "Choose sizes that divide the model.")


def _caveats(move: Move) -> Iterator[str]:
    target, deployment = move.target, move.job.deployment
    yield from (f"{each.message} {each.remedy}" for each in move.efficiency.findings)
    if deployment.parallel.known is None and (layout := deployment.parallel.value) and layout.gpus > 1:
        yield f"The recorded layout is taken to be {layout}; --parallel corrects it."
    for phase in dict.fromkeys(part.phase for part in move.efficiency.parts):
        if phase not in move.phases and phase != Phase.IDLE:
            yield f"The work of a {step_name(phase)} is unknown, so it stays as recorded."
    for phase, found in ((phase, each) for phase, each in move.phases.items() if each.moves):
        before, after, name = found.before, found.after, step_name(phase)
        total_ns = sum(each.part.time_ns for each in found.parts)
        for part in (each.part for each in found.parts if not each.sized):
            if (
                part.role is Role.ATTENTION
                and math.isnan(before.batch.decode.context)
                and before.batch.decode.count
            ):
                yield f"The context of a {name} is unknown, so attention is a guess: give --context."
            elif part.time_ns > _WORTH_A_CAVEAT * total_ns:
                took = duration(part.time_ns)
                yield f"In a {name}, the work of {part.role} ({took}) is unknown, and its change a guess."
        requests = after.batch.decode.count / after.parallel.dp
        if before.padded / before.parallel.dp <= LARGEST_GRAPH < requests and move.in_graphs(phase):
            yield f"{count(requests, 'request')} need a larger graph than engines capture by default."
        was, now = (each.fullest.prefill.tokens / each.parallel.dp for each in (before, after))
        if now > max(was, _LARGEST_CHUNK):
            yield (
                f"Engines split {count(now, 'prompt token')} over several steps by default, "
                "and the memory counts no activations for so many."
            )
        stored = after.model.precisions
        for lacking in sorted(
            {stored.experts.name, stored.mlp.name, stored.attention.name} & after.gpu.lacks
        ):
            if after.gpu != before.gpu:
                yield f"The {after.gpu.name} lacks {lacking.upper()}, so the engine must widen such weights."
        if (before.parallel, before.gpu) != (after.parallel, after.gpu) and after.parallel.stage_gpus > 1:
            joining = link(after.gpu, after.parallel.stage_gpus)
            if joining.crosses_machines or joining.assumed:
                how = "cross machines" if joining.crosses_machines else "use a link that the rules lack"
                yield f"Collectives {how}, taken to carry {joining.gbps:g} GB/s for each GPU."
        if before.model.precisions != stored and target.weights and target.weights.quantised:
            yield ACCURACY
        if found.changes_vendor:
            yield "The host stays as recorded. The usual times were fitted on NVIDIA's GPUs alone."
        elif before.gpu != after.gpu:
            yield "The host stays as recorded, and the new GPU's kernels are taken to be as well tuned."
    if move.collectives:
        yield "The new collectives count as compute on the critical path, and no other change acts on them."
