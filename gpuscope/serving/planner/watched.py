"""From an engine's metrics to evidence: its workers, scheduler, KV cache and requests."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from gpuscope.deployment.deployment import Deployment
from gpuscope.deployment.parallel import Parallel
from gpuscope.errors import InputError
from gpuscope.readers.inputs.metrics import Histogram, ServerMetrics
from gpuscope.serving.calibration import Calibration
from gpuscope.serving.expected import System, uncalibrated
from gpuscope.serving.from_metrics import fit_metrics
from gpuscope.serving.load import SPREAD, Load
from gpuscope.serving.observed import Observed, Scheduler, computed_tokens, sloped
from gpuscope.serving.planner.evidence import Evidence
from gpuscope.serving.planner.pinned import default_budget
from gpuscope.trace import Floats

_FEWEST_REQUESTS = 5
_DRAWN = 500
_LONGER = "Record for longer, while it serves its usual load: gpuscope record --server URL --metrics-only."


@dataclass(frozen=True, eq=False)
class Watched:
    """A server as its metrics show it. `seen` has the best reading, then each draw's."""

    metrics: ServerMetrics
    load: Load
    rate: float  # the whole server's requests a second
    seen: list[Observed]


def shortfall(metrics: ServerMetrics, lengths_known: bool) -> tuple[str, str] | None:
    """Why these metrics give no plan, and what to do."""
    sglang, tokens = metrics.engine == "sglang", computed_tokens(metrics)
    if metrics.role:
        remedy = "Plan from a server that does both phases, or with --config and --gpu."
        return f"it is the {metrics.role} worker of a deployment that is disaggregated already", remedy
    if not metrics.seconds:
        return "its metrics cover no stretch of time, so they give no load", _LONGER
    if not (tokens or metrics.decode or metrics.itl_ns or metrics.running):
        return "the server was idle", f"{_LONGER} --load CLIENTS sends requests."
    if not tokens:
        return "no prefill was seen", _LONGER
    if sglang and not (metrics.decode or metrics.prefill_token_ns):
        return "this SGLang's /v1/loads gave no step times", "Record a trace, or give --benchmarks."
    if not (metrics.decode if sglang else metrics.itl_ns and metrics.steps):
        return "too few decode steps were seen", _LONGER
    if not (metrics.prefill_token_ns if sglang else metrics.prefill_ns and metrics.output_tokens):
        return "no prefill was timed", _LONGER
    if metrics.requests is None and not lengths_known:
        remedy = "Start SGLang with --enable-metrics, or give --input-tokens and --output-tokens."
        return "its metrics hold no lengths of requests", remedy
    if (metrics.requests or 0) < _FEWEST_REQUESTS and not (sglang and lengths_known):
        return f"only {metrics.requests or 0} requests finished", _LONGER
    return None


def from_metrics(
    source: str,
    metrics: ServerMetrics,
    deployment: Deployment,
    measured_gpus: int | None,
    given: Load | None,
    trace: Evidence | None,
) -> tuple[Evidence, Watched]:
    """`given` stands in where the metrics have no lengths. Needs metrics with no `shortfall`."""
    parallel, workers = _workers(source, metrics, deployment, measured_gpus, trace)
    kv_tokens = metrics.kv_capacity_tokens and metrics.kv_capacity_tokens // workers
    load = _requests(metrics, kv_tokens) or given
    assert load and metrics.seconds
    scheduler, most = scheduler_of(metrics, deployment, parallel, workers)
    shape, shaped_by = _shape(deployment, metrics.engine, parallel, load, trace)
    calibration, seen = fit_metrics(metrics, scheduler, parallel, load, shape)
    notes = [*metrics.notes, _named(metrics, shaped_by, bool(trace))]
    if not sloped(metrics, seen[0]):
        notes.append(
            f"The metrics do not show how a step grows past {seen[0].batch:.0f} requests, so that is "
            f"{shaped_by or 'assumed'}. Benchmarks at several concurrencies would."
        )
    if parallel.dp > 1:
        notes.append("Data-parallel ranks step together, so how often their prompts coincide is estimated.")
    if seen[0].accepted > 1:
        notes.append("The server decoded speculatively, so a fitted step is one token's share of a step.")
    if metrics.engine == "vllm" and scheduler.ahead is None:
        notes.append("vLLM gave no settings, so its scheduler is taken to be the default one.")
    evidence = Evidence(
        replace(calibration, notes=tuple(notes)),
        deployment.served,
        deployment.gpu.value,
        load,
        scheduler.budget * scheduler.mixed,
        most,
        scheduler.budget,
        workers=workers,
        kv_tokens=kv_tokens,
        speculated=seen[0].accepted > 1,
    )
    prompts = computed_tokens(metrics) / max(load.input_tokens * (1 - load.prefix_hit), 1)
    finished = metrics.requests if load is not given else None
    return evidence, Watched(metrics, load, (finished or prompts) / metrics.seconds, seen)


def beside_trace(trace: Evidence, metrics: ServerMetrics, cause: str, remedy: str) -> Evidence:
    """Metrics with a `shortfall` still give the KV cache's capacity."""
    known = trace.calibration
    note = f"Step times are the trace's, and not the engine's metrics': {cause}. {remedy}"
    workers = max((metrics.replicas or 1) // known.model.lanes, 1)
    kv_tokens = (metrics.kv_capacity_tokens or 0) // workers or None
    return replace(trace, calibration=replace(known, notes=(note, *known.notes)), kv_tokens=kv_tokens)


def _workers(
    source: str, metrics: ServerMetrics, deployment: Deployment, gpus: int | None, trace: Evidence | None
) -> tuple[Parallel, int]:
    replicas = metrics.replicas or 1
    parallel = deployment.parallel.known or (trace.calibration.model.parallel if trace else None)
    workers = max(replicas // parallel.dp, 1) if parallel else replicas
    if gpus and not (parallel and parallel.gpus * workers == gpus):
        if gpus % replicas:
            cause = f"the server's {replicas} replicas cannot share that many"
            raise InputError(f"--measured-gpus {gpus}", cause, "Give a worker's layout with --parallel.")
        return Parallel(tp=gpus // replicas), replicas
    if parallel is None:
        remedy = "Give a worker's layout, like --parallel tp4, or the server's GPUs with --measured-gpus."
        raise InputError(source, "it does not say how many GPUs the server has", remedy)
    return parallel, workers


def scheduler_of(
    metrics: ServerMetrics, deployment: Deployment, parallel: Parallel, workers: int
) -> tuple[Scheduler, int | None]:
    """And a lane's cap on requests."""
    settings = engine.settings if (engine := deployment.engine.value) else {}

    def size(name: str) -> int | None:
        return value if type(value := settings.get(name)) is int and value > 0 else None

    usual, lanes = default_budget(metrics.engine, deployment.gpu.value), parallel.dp
    if metrics.engine == "sglang":
        budget = size("chunked_prefill_size") or size("max_prefill_tokens") or usual
        mixed, ahead = bool(settings.get("enable_mixed_chunk")), not settings.get("disable_overlap_schedule")
        most = metrics.max_running and max(metrics.max_running // (workers * lanes), 1)
        return Scheduler(workers, lanes, budget, mixed, ahead), most
    said = settings.get("async_scheduling")
    budget = size("max_num_batched_tokens") or usual
    return Scheduler(workers, lanes, budget, True, None if said is None else bool(said)), size("max_num_seqs")


def _shape(
    deployment: Deployment, engine: str, parallel: Parallel, load: Load, trace: Evidence | None
) -> tuple[Calibration | None, str | None]:
    if trace and trace.calibration.model.parallel == parallel:
        return trace.calibration, "the trace's"
    model, gpu = deployment.served, deployment.gpu.value
    if model and gpu and gpu.bf16_tflops and gpu.memory_tbps:
        system = System(model, gpu, engine, load.input_tokens, load.context)
        return uncalibrated(system, parallel), "the cost model's"
    return None, None


def _named(metrics: ServerMetrics, shaped_by: str | None, traced: bool) -> str:
    times = (
        "SGLang's own counts of its decode steps and prefill time"
        if metrics.engine == "sglang"
        else "inferred from vLLM's gaps between tokens and its requests' prefill times"
    )
    rest = f"Their parts, and other sizes of step, are {shaped_by}." if shaped_by else ""
    return f"Step times are {times}{', and not the profiled ones' * traced}. {rest}".strip()


def _requests(metrics: ServerMetrics, kv_tokens: int | None) -> Load | None:
    prompts, outputs = metrics.input_tokens, metrics.output_tokens
    if not (prompts and outputs) or prompts.count < _FEWEST_REQUESTS:
        return None
    load = Load(max(prompts.mean, 1), max(outputs.mean, 1), prefix_hit=metrics.cached_share or 0)
    lengths = [_lengths(each) for each in (prompts, outputs)]
    if all(each is None for each in lengths):
        return load
    random, even = np.random.default_rng(0), np.linspace(1 - SPREAD, 1 + SPREAD, _DRAWN)
    prompt, output = (
        random.permutation(even * own.mean if each is None else each)
        for each, own in zip(lengths, (prompts, outputs), strict=True)
    )
    # Prompts and answers are paired by chance, and every real pair did fit.
    fit = np.minimum(((kv_tokens or math.inf) - 2) / (prompt + output), 1)
    log = pd.DataFrame({"arrival_ns": 0, "input_tokens": prompt * fit, "output_tokens": output * fit})
    return replace(Load.logged(log.round().astype(np.int64)), prefix_hit=load.prefix_hit)


def _lengths(histogram: Histogram) -> Floats | None:
    """Spread over its buckets, with its exact mean. None where one bucket holds all."""
    if len(histogram.buckets) < 2:
        return None
    edges, counts = np.array(histogram.buckets, float).T
    if not counts[-1] or np.diff(counts, prepend=0).max() > 0.98 * counts[-1]:
        return None
    edges = np.minimum(edges, 1.5 * max(edges[-2], 1))
    ranks = (np.arange(_DRAWN) + 0.5) / _DRAWN * counts[-1]
    lengths = np.interp(ranks, np.append(0, np.maximum.accumulate(counts)), np.append(edges[0] / 2, edges))
    return np.asarray(lengths * histogram.mean / max(lengths.mean(), 1e-9))
