"""Step times from a trace and a config: the cost model gives their shape, and the trace their level."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpuscope.replay.job import TracedJob
from gpuscope.serving.calibration import DRAWS, Calibration, loosened, mirrored
from gpuscope.serving.expected import EXPECTED_ERROR, LAUNCH_RANGE, System, expected_steps
from gpuscope.serving.from_trace import HOST_RANGE, LEAST_ERROR
from gpuscope.serving.scaling import scale
from gpuscope.serving.steps import WorkerSteps
from gpuscope.serving.steptime import ATTENTION, CONTEXT, EXPERTS, HOST, PREFILL, StepModel, terms
from gpuscope.trace import Floats
from gpuscope.units import count

# Where the trace does not show the requests' lengths.
USUAL_PROMPT, USUAL_OUTPUT = 1024, 256
_USUAL_BATCH = 32  # on each data-parallel rank, where no step decodes
# Steps with fewer prompt tokens are all fixed cost, and say nothing of a prompt's.
_LEAST_PROMPT = 64
# What attention's kernels take in a layer, however short the context.
_ATTENTION_MS = 0.008


@dataclass(frozen=True, eq=False)
class Modelled:
    """With the load that the trace suggests."""

    calibration: Calibration
    batch: float
    prompt: float
    output: float
    prompt_known: bool  # from the trace's prompts or contexts


def system_of(job: TracedJob, steps: WorkerSteps) -> System | None:
    """None where the cost model has nothing to say of these steps. A pipeline's are one stage's."""
    model, gpu, engine = job.deployment.served, job.deployment.gpu.value, job.deployment.engine.known
    if not (model and gpu and gpu.bf16_tflops and gpu.memory_tbps):
        return None
    if job.timeline.on_cpu or steps.parallel.pp > 1:
        return None
    return System(model, gpu, engine.name if engine else None)


def fit_with_model(steps: WorkerSteps, system: System) -> Modelled | None:
    """For steps as `WorkerSteps.joined` gives them. None if there are none to go by."""
    rows = steps.decodes | (steps.lane.max(initial=0) >= _LEAST_PROMPT)
    if not rows.any():
        return None
    decodes, prefills, context = steps.decodes, steps.prefills & rows, steps.mean_context
    prompt = _prompt(steps.length[prefills], context)
    length = prompt or USUAL_PROMPT
    system = replace(system, prompt=length, context=max(context or 0, length + USUAL_OUTPUT / 2))
    expected = expected_steps(system, steps.parallel)

    cached = steps.batch * (context or _context_by_time(steps, system, expected))
    pairs = steps.lane * steps.length / 2
    sizes = np.where(np.isnan(steps.context), cached, steps.context), steps.prompt, steps.lane
    design = terms(expected.knots, steps.batch, *sizes, np.where(np.isnan(steps.pairs), pairs, steps.pairs))[
        rows
    ]
    ms, whole = _device_ms(steps)[rows], steps.ns[rows] / 1e6
    if not system.checkpoint.shape.experts or not ms[:, EXPERTS].any():
        # Nothing tells these kernels from attention's GEMMs.
        both = [ATTENTION, EXPERTS]
        usual = design @ expected.coefficients[both].T
        ms[:, both] = usual * (ms[:, both].sum(1) / usual.sum(1))[:, None]
    # Launching sets the pace of these, and their idle time would shrink under a longer prompt.
    launching = (prefills & (steps.part_ns[:, HOST] > steps.ns / 2))[rows]
    ms[launching, HOST] = np.nan
    prompted = design[:, PREFILL] > 0
    least_ms = np.median(whole[launching]) if launching.any() else expected.least_prefill_ms
    least_ms = whole[prompted & ~launching].min(initial=least_ms)
    expected = replace(expected, least_prefill_ms=float(least_ms))
    if not expected.least_ms(steps.batch, steps.lane)[rows][launching].all():
        expected = replace(expected, graph_tokens=0)  # a step that a graph would hold was launched

    random = np.random.default_rng(0)
    scaled, beaten = scale(system, expected, design, ms, random)
    best = scaled.models(*np.ones((2, 1 + DRAWS)))[0]
    fitted = np.maximum(design @ best.total, best.least_ms(steps.batch, steps.lane)[rows])
    error = float(np.median(np.abs(fitted / whole - 1)))
    doubts = [max(error, LEAST_ERROR) if seen.any() else EXPECTED_ERROR for seen in (decodes, prefills)]
    further = np.exp(np.vstack(((0, 0), mirrored(random, 2))) * doubts)
    hosts, launches = np.linspace(*HOST_RANGE, DRAWS), np.geomspace(*LAUNCH_RANGE, DRAWS)
    draws = [
        _with_host(model, hosts[place], (hosts if launching.any() else launches)[place])
        for model, place in zip(scaled.models(*further.T)[1:], random.permutation(DRAWS), strict=True)
    ]
    batches, lanes = steps.batch[decodes], steps.lane[prefills]
    calibration = Calibration(
        "trace",
        best,
        loosened(draws, 0, random),
        len(ms),
        # A level for each part would fit any one step.
        step_error=error if len(ms) > len(set(prompted.tolist())) * 2 else None,
        smallest_batch=float(batches.min()) if len(batches) else None,
        largest_batch=float(batches.max(initial=0)),
        prompts=(float(lanes.min()), float(lanes.max())) if len(lanes) else None,
        longest_context=float(np.nanmax(steps.context / steps.batch.clip(1e-9))) if context else None,
        notes=tuple(_doubts(batches, lanes, context, beaten)),
    )
    decoding = steps.batch[steps.batch > 0]
    batch = round(decoding.mean()) if len(decoding) else _USUAL_BATCH * best.lanes
    return Modelled(calibration, batch, length, USUAL_OUTPUT, prompt is not None)


def _prompt(lengths: Floats, context: float | None) -> float | None:
    """A decoding request is halfway through its output. Recorded prompts may be chunks of longer ones."""
    found = max((context or 0) - USUAL_OUTPUT / 2, np.mean(lengths) if len(lengths) else 0)
    return float(round(found)) if found >= _LEAST_PROMPT else None


def _context_by_time(steps: WorkerSteps, system: System, expected: StepModel) -> float:
    """The context at which the cost model's attention takes as long as the trace's."""
    ms, token_ms = steps.attention_ns[steps.decodes] / 1e6, expected.coefficients[ATTENTION, CONTEXT]
    if not (ms.any() and token_ms):
        return system.context
    reading = np.maximum(ms - _ATTENTION_MS * len(system.checkpoint.shape.mixers), ms / 4)
    return float(np.median(reading / steps.batch[steps.decodes]) / token_ms)


def _device_ms(steps: WorkerSteps) -> Floats:
    """By part. Kernels that ran while the path was on the host count as theirs, since they will grow."""
    hidden = (steps.own_ns - steps.part_ns).clip(0)
    hidden *= np.minimum(steps.part_ns[:, HOST] / hidden.sum(1).clip(1), 1)[:, None]
    ns = steps.part_ns + hidden
    ns[:, HOST] = (ns[:, HOST] - hidden.sum(1)).clip(0)
    return np.asarray(ns / 1e6)


def _with_host(model: StepModel, factor: float, launching: float) -> StepModel:
    coefficients = model.coefficients.copy()
    coefficients[HOST] *= factor
    return replace(model, coefficients=coefficients, least_prefill_ms=model.least_prefill_ms * launching)


def _doubts(batches: Floats, prompts: Floats, context: float | None, beaten: bool) -> Iterator[str]:
    if beaten:
        yield (
            "The recorded steps are faster than this GPU's peaks allow for this model. "
            "Check --config, --gpu, --parallel, --precision and --context."
        )
    if not len(prompts):
        yield (
            "The trace has no prefill step of more than one token, so the cost model stands in. "
            "Record while requests arrive."
        )
    if not len(batches):
        yield "The trace has no decode step, so the cost model stands in. Record some under your load."
    yield "Step times are the trace's, less an estimate of the profiler's cost. Benchmark results need none."
    if len(batches) and batches.max() < 2 * batches.min():
        yield (
            f"Decode steps hold only about {count(round(batches.mean()), 'request')}, so other batches "
            "follow the cost model. Record while the load rises or falls."
        )
    if len(prompts) and prompts.max() < 2 * prompts.min():
        yield (
            f"Prefill steps hold only about {prompts.mean():,.0f} tokens, so other sizes follow the cost "
            "model. Record short and long prompts."
        )
    if len(batches) and not context:
        yield "The marks give no context lengths, so they are judged from attention's time. Give --context."
