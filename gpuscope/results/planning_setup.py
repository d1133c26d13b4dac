"""From the options of `plan` to what it simulates: step times, requests, workers and limits."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gpuscope.deployment.deployment import Deployment
from gpuscope.deployment.links import MACHINE_GPUS, NETWORK_GBPS, domain_gpus, link
from gpuscope.deployment.parallel import Parallel
from gpuscope.errors import InputError
from gpuscope.interference.planning import measured_slowdowns
from gpuscope.readers.inputs.arrivals import RequestLog, read_log
from gpuscope.readers.inputs.benchmark_choice import chosen_benchmarks
from gpuscope.readers.inputs.options import read_options
from gpuscope.results.loading import recorded
from gpuscope.results.planning_question import Question
from gpuscope.results.planning_requests import shaped
from gpuscope.results.planning_sources import evidence_in, read_phases, with_options
from gpuscope.results.recording import Recording, is_traced, job_of, metrics_of
from gpuscope.rules import Gpu, Rules, load_rules
from gpuscope.serving.calibration import Calibration
from gpuscope.serving.expected import System
from gpuscope.serving.load import Load
from gpuscope.serving.memory import kv_bytes
from gpuscope.serving.planner.benchmarked import from_benchmarks
from gpuscope.serving.planner.evidence import Evidence, from_roofline
from gpuscope.serving.planner.goodput import Limits
from gpuscope.serving.planner.layouts import MAX_BATCH, USUAL_KV_BYTES, USUAL_LOAD, Setup, Slowdowns
from gpuscope.serving.planner.pinned import default_budget
from gpuscope.serving.planner.today import Today, measured
from gpuscope.serving.planner.watched import Watched, beside_trace, from_metrics, shortfall
from gpuscope.serving.simulator import PREFILL_TOKENS

# With no limits given: these multiples of what a request alone would see.
_TTFT_ALLOWANCE, _TPOT_ALLOWANCE = 5, 4
# For a watched server: these multiples of its means, which stand for its 90th percentiles.
_TTFT_TAIL, _TPOT_TAIL = 2, 1.25
# Under a limit that a lone request only just meets, none could be stalled at all.
_LEAST_TPOT_ALLOWANCE = 1.5


@dataclass(frozen=True, eq=False)
class Inputs:
    """What the files that a question names say."""

    evidence: Evidence
    deployment: Deployment
    rules: Rules
    log: RequestLog | None
    notes: list[str]
    synthetic: bool = False
    on_cpu: bool = False
    watched: Watched | None = None

    @property
    def today(self) -> Today | None:
        gpus = self.evidence.workers * self.evidence.calibration.model.gpus
        return measured(self.watched, gpus) if self.watched else None

    @property
    def engine(self) -> str | None:
        return self.watched.metrics.engine if self.watched else _engine(self.deployment)


def read_inputs(asked: Question) -> Inputs:
    recording = None if asked.source is None else read_phases(recorded, asked.source)
    rules = job_of(recording).rules if recording and not asked.rules else load_rules(asked.rules)  # type: ignore[arg-type]
    deployment, notes = read_options(asked.options, rules), []
    log = read_log(Path(asked.arrivals)) if asked.arrivals else None
    if recording:
        recording = with_options(recording, deployment)
        job = job_of(recording)
        deployment, notes = job.deployment, [f"{each.message} {each.remedy}" for each in job.conflicts]
        if asked.config is not None:
            job.check_config(asked.config)
    watched = None
    if asked.files:
        traced = evidence_in(recording) if recording and is_traced(recording) else None
        runs = chosen_benchmarks(
            asked.files, deployment, rules, asked.config, asked.measured_gpus, bool(traced)
        )
        whole = asked.layout == "colocated"
        evidence, deployment = from_benchmarks(runs, asked.kv_tokens, asked.length_spread, traced, whole)
        if recording and metrics_of(recording):
            notes.append("Step times are the benchmarks', so the run's metrics are not used.")
    elif recording:
        evidence, watched = _from_run(asked, recording, log)
    else:
        evidence = _unmeasured(asked, deployment, log)
    if asked.measured_gpus and not (asked.files or watched):
        raise InputError("--measured-gpus", "is the size of a benchmarked deployment", "Use --worker-gpus.")
    synthetic = bool(recording and recording.synthetic)
    on_cpu = bool(recording and recording.on_cpu)
    return Inputs(evidence, deployment, rules, log, notes, synthetic, on_cpu, watched)


def _from_run(
    asked: Question, recording: Recording, log: RequestLog | None
) -> tuple[Evidence, Watched | None]:
    """The engine's metrics if they say enough, as no profiler slowed them. Else the trace."""
    if (metrics := metrics_of(recording)) is None:
        return evidence_in(recording), None
    given = _requests(asked, log, USUAL_LOAD) if log or (asked.input_tokens and asked.output_tokens) else None
    if lacking := shortfall(metrics, bool(given)):
        try:
            return beside_trace(evidence_in(recording), metrics, *lacking), None
        except InputError as error:
            also = f". Nor does its trace do: {error.cause}" * is_traced(recording)
            raise InputError(recording.source, lacking[0] + also, lacking[1]) from None
    trace = None
    with suppress(InputError):  # with no trace, or one of one phase, the metrics still do
        trace = evidence_in(recording)
    return from_metrics(
        recording.source, metrics, job_of(recording).deployment, asked.measured_gpus, given, trace
    )


def _unmeasured(asked: Question, deployment: Deployment, log: RequestLog | None) -> Evidence:
    if not (deployment.served and deployment.gpu.value):
        remedy = "Give a run or a trace, or --benchmarks FILE, or --config FILE with --gpu NAME."
        raise InputError("gpuscope plan", "there is nothing to take step times from", remedy)
    load = _requests(asked, log, USUAL_LOAD)
    system = System(
        deployment.served, deployment.gpu.value, _engine(deployment), load.input_tokens, load.context
    )
    return from_roofline(system, load.longest, asked.pinned.parallel if asked.pinned else None)


def setup_of(asked: Question, inputs: Inputs) -> Setup:
    evidence, pinned = inputs.evidence, asked.pinned
    known = _as_deployed(evidence.calibration, inputs.deployment.parallel.said)
    load = _requests(asked, inputs.log, evidence.load or evidence.likely_load or USUAL_LOAD)
    if asked.length_spread is not None and not inputs.log:
        load = replace(load, log=None)
    load = shaped(load, asked.length_spread, asked.prefix_hit)
    if asked.draft_tokens and evidence.speculated:
        cause = "the measured server already speculated, so the gain would count twice"
        raise InputError("--draft-tokens", cause, "Leave it out, or benchmark a server with no draft.")
    crowd = max(asked.concurrency, default=0) / (pinned.workers * pinned.parallel.dp if pinned else 1)
    most = max(MAX_BATCH, (known.largest_batch or 0) / known.model.lanes, math.ceil(crowd))
    by_default = pinned and known.prompts is None
    length = load.input_tokens + load.output_tokens
    return Setup(
        known,
        known.model,
        evidence.checkpoint,
        evidence.gpu,
        asked.link_gbps or _kv_link_gbps(evidence.gpu),
        kv_bytes(evidence.checkpoint, length) if evidence.checkpoint else USUAL_KV_BYTES,
        asked.kv_tokens or evidence.kv_tokens,
        int(asked.max_batch or evidence.max_batch or most),
        evidence.prefill_tokens
        or (default_budget(inputs.engine, evidence.gpu) if by_default else PREFILL_TOKENS),
        measured_slowdowns(asked.interference, inputs.on_cpu) if asked.interference else Slowdowns(),
        inputs.engine,
        load,
        speculation=asked.speculation,
        speculated=evidence.speculated,
    )


def limits_of(asked: Question, setup: Setup, today: Today | None) -> Limits:
    load = setup.load
    prompt = load.input_tokens if load.log is None else float(load.log.input_tokens.quantile(0.9))
    step_ms = setup.model.decode_ms(1, load.context).sum()
    first_ms = setup.model.prefill_ms(prompt * setup.computed_share).sum()
    first_ms += np.dot(setup.model.front, (1, prompt, step_ms))
    usual = _TTFT_ALLOWANCE * first_ms, _TPOT_ALLOWANCE * step_ms
    if today and not (asked.input_tokens or asked.output_tokens):
        token_ms = max(today.tpot_ms or 0, today.decode_ms / (1 - today.stall_share))
        usual = (
            max(usual[0], _TTFT_TAIL * (today.ttft_ms or 0)),
            max(_TPOT_TAIL * token_ms, _LEAST_TPOT_ALLOWANCE * step_ms),
        )
    ttft_ms, tpot_ms = (round(float(ms), 1 - math.floor(math.log10(ms))) for ms in usual)
    return Limits(asked.ttft_ms or ttft_ms, asked.tpot_ms or tpot_ms)


def _engine(deployment: Deployment) -> str | None:
    return engine.name if (engine := deployment.engine.known) else None


def _kv_link_gbps(gpu: Gpu | None) -> float:
    """A rack that is one NVLink domain holds workers of both phases."""
    return link(gpu, domain_gpus(gpu)).gbps if domain_gpus(gpu) > MACHINE_GPUS else NETWORK_GBPS


def _as_deployed(known: Calibration, parallel: Parallel | None) -> Calibration:
    """A fit may know only how many GPUs there were."""
    if not parallel or parallel.gpus != known.model.gpus:
        return known
    best, *draws = (replace(each, parallel=parallel) for each in (known.model, *known.draws))
    return replace(known, model=best, draws=tuple(draws))


def _requests(asked: Question, log: RequestLog | None, usual: Load) -> Load:
    if log:
        return Load.logged(log.requests, asked.seed)
    prompt, output = asked.input_tokens or usual.input_tokens, asked.output_tokens or usual.output_tokens
    if usual.log is not None and (asked.input_tokens or asked.output_tokens):
        scale = np.array((1, prompt / usual.input_tokens, output / usual.output_tokens))
        usual = replace(usual, log=(usual.log * scale).round().clip(lower=1).astype(np.int64))
    return replace(usual, input_tokens=prompt, output_tokens=output, seed=int(asked.seed))
