"""Ranks the ways to lay out prefill and decode on a budget of GPUs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from gpuscope.deployment.links import MACHINE_GPUS
from gpuscope.deployment.parallel import MOST_GPUS
from gpuscope.deployment.summary import described
from gpuscope.results.loading import Paths
from gpuscope.results.planning_question import Question
from gpuscope.results.planning_requests import request_notes
from gpuscope.results.planning_result import ServingPlan
from gpuscope.results.planning_setup import Inputs, limits_of, read_inputs, setup_of
from gpuscope.serving.planner.answers import Answer, best_layout, fewest, predicted
from gpuscope.serving.planner.evidence import File
from gpuscope.serving.planner.flags import engine_flags
from gpuscope.serving.planner.goodput import Trial
from gpuscope.serving.planner.layouts import TOGETHER, Layout, Setup
from gpuscope.serving.planner.pinned import default_chunk, memory_doubts, scheduled
from gpuscope.serving.planner.pricing import Pricing
from gpuscope.serving.planner.search import break_even_gbps
from gpuscope.serving.planner.space import space_of
from gpuscope.serving.planner.tables import Tables
from gpuscope.serving.planner.today import Today, as_it_is, doubts, misfit, with_simulations
from gpuscope.serving.planner.verdict import counted

if TYPE_CHECKING:
    from gpuscope.results.recording import Recording


def plan(
    source: "Paths | Recording | None" = None,
    *,
    benchmarks: Paths = (),
    config: File | None = None,
    gpu: str | None = None,
    engine: str | None = None,
    parallel: str | None = None,
    precision: str | None = None,
    kv_precision: str | None = None,
    context: int | None = None,
    measured_gpus: int | None = None,
    kv_tokens: int | None = None,
    interference: File | None = None,
    input_tokens: int | None = None,
    output_tokens: int | None = None,
    length_spread: float | None = None,
    arrivals: File | None = None,
    prefix_hit: float | None = None,
    accept_length: float | None = None,
    draft_tokens: int | None = None,
    concurrency: Sequence[int] = (),
    rate: Sequence[float] = (),
    ttft_ms: float | None = None,
    tpot_ms: float | None = None,
    gpus: int | None = None,
    workers: str | None = None,
    prefill_workers: str | None = None,
    fewest_gpus: bool = False,
    price: float | None = None,
    link_gbps: float | None = None,
    layout: str | None = None,
    worker_gpus: Sequence[int] = (),
    chunk_tokens: Sequence[int] = (),
    max_batch: int | None = None,
    seed: int = 0,
    rules: Paths = (),
) -> ServingPlan:
    """Rank layouts by goodput per GPU. Each argument is the `gpuscope plan` option of the same name.

    Step times come from the run `source`, or from `benchmarks`, or from `config` and `gpu` alone.
    """
    asked = Question(**locals())
    asked.check()
    inputs = read_inputs(asked)
    setup = setup_of(asked, inputs)
    trial = Trial(setup.load, limits_of(asked, setup, inputs.today))
    return _result(asked, inputs, setup, trial, _answer(asked, inputs, setup, trial))


def _loads(asked: Question, inputs: Inputs, setup: Setup) -> tuple[list[int], list[float]]:
    """The clients and the rates to predict: those asked for, else a log's own."""
    if asked.has_load or not (log := inputs.log):
        return list(map(int, asked.concurrency)), list(asked.rate)
    rate = setup.load.rate or log.rate
    return [log.clients] if log.clients else [], [rate] if rate else []


def _answer(asked: Question, inputs: Inputs, setup: Setup, trial: Trial) -> Answer:
    evidence, known, (clients, rates) = inputs.evidence, setup.calibration, _loads(asked, inputs, setup)
    choices = asked.layout, asked.worker_gpus, asked.chunk_tokens, evidence.chunk
    if asked.fewest_gpus:
        wanted = asked.rate_to_serve(rates)
        space = space_of(setup, int(asked.gpus or MOST_GPUS), *choices)
        return fewest(inputs.rules, Pricing(setup, trial, space), wanted)
    if asked.pinned:
        chunk = evidence.chunk or (default_chunk(setup) if known.prompts is None else 0)
        layout = scheduled(setup, asked.pinned, asked.layout, asked.chunk_tokens, chunk)
        with_goodput = bool(asked.ttft_ms or asked.tpot_ms or not (clients or rates))
        answer = predicted(setup, trial, layout, with_goodput)
        return replace(answer, notes=[*memory_doubts(setup, layout, clients), *answer.notes])
    # A load that was asked for is meant for the measured deployment, unless a budget comes with it.
    as_measured = asked.has_load and asked.layout in (None, *TOGETHER) and not asked.gpus
    size = max((known.model.gpus, *asked.worker_gpus))
    usual = size * evidence.workers if as_measured else max(MACHINE_GPUS, max(4, evidence.workers) * size)
    budget = int(asked.gpus or usual)
    space = space_of(setup, budget, *choices)
    if as_measured and known.source != "roofline" and not len(asked.worker_gpus):
        space = replace(space, workers=[known.model.parallel])
    return best_layout(inputs.rules, Pricing(setup, trial, space), budget)


def _under_load(asked: Question, inputs: Inputs, setup: Setup, winner: Layout) -> Layout:
    """A load alone asks about the measured deployment, and not about the search's winner."""
    sizes = len(asked.worker_gpus) or len(asked.chunk_tokens)
    searching = asked.pinned or asked.gpus or sizes or asked.ttft_ms or asked.tpot_ms
    if (
        not ((asked.files or inputs.watched) and asked.has_load)
        or searching
        or asked.layout not in (None, "colocated")
    ):
        return winner
    chunk = 0 if asked.layout else inputs.evidence.chunk
    return Layout(TOGETHER[bool(chunk)], inputs.evidence.workers, setup.model.parallel, chunk)


def _today(asked: Question, inputs: Inputs, tables: Tables, answer: Answer) -> tuple[Today | None, Answer]:
    """Unless the question is about other requests, it is about the watched server's."""
    today, chunk = inputs.today, inputs.evidence.chunk
    if not (today and inputs.watched) or asked.has_requests or asked.draft_tokens:
        return today, answer
    own = Layout(TOGETHER[bool(chunk)], inputs.evidence.workers, tables.setup.model.parallel, chunk)
    today = with_simulations(inputs.watched, today, own, tables, answer)
    other = asked.has_load or asked.ttft_ms or asked.tpot_ms or asked.layout or asked.pinned or asked.gpus
    return today, answer if other else as_it_is(inputs.watched, today, answer)


def _notes(
    asked: Question, inputs: Inputs, setup: Setup, answer: Answer, today: Today | None
) -> Iterator[str]:
    if not (inputs.log or inputs.evidence.load or (asked.input_tokens and asked.output_tokens)):
        yield "The lengths are a guess. Give --input-tokens and --output-tokens, or --arrivals."
    if answer.scores and not asked.has_limits:
        own = today and not (asked.input_tokens or asked.output_tokens)
        if asked.ttft_ms or asked.tpot_ms:
            name = "TPOT" if asked.ttft_ms else "TTFT"
            origin = "follows today's latency" if own else "is a guess"
            yield f"The {name} limit {origin}, and the answer turns on it. Give --{name.lower()}-ms."
        else:
            origin = "follow today's latencies" if own else "are a guess"
            yield f"The limits {origin}, and the answer turns on them. Give --ttft-ms and --tpot-ms."
    yield from doubts(today) if today else ()
    yield from (*inputs.notes, *(inputs.log.notes if inputs.log else ()), *answer.notes)
    yield from request_notes(setup)


def _result(asked: Question, inputs: Inputs, setup: Setup, trial: Trial, answer: Answer) -> ServingPlan:
    tables = Tables(setup, trial, answer.gpus, asked.price)
    today, answer = _today(asked, inputs, tables, answer)
    winner, scores = answer.winner, answer.scores
    ranking = (
        tables.ranking(scores, answer.baseline, counted(scores, setup)) if scores else tables.unranked(winner)
    )
    points = tables.points(_under_load(asked, inputs, setup, winner), *_loads(asked, inputs, setup))
    batches = ranking.batch[ranking.counted] if scores else points.batch[::-1]
    batch = float(batches.astype(float).fillna(0).iloc[0])
    fit = tables.fit(winner, today.batch if today else batch)
    reachable = answer.verdict != "unreachable"
    return ServingPlan(
        answer.verdict,
        answer.summary,
        synthetic=inputs.synthetic,
        on_cpu=inputs.on_cpu,
        gpus=answer.gpus,
        ttft_limit_ms=trial.limits.ttft_ms,
        tpot_limit_ms=trial.limits.tpot_ms,
        link_gbps=setup.link_gbps,
        input_tokens=round(setup.load.input_tokens),
        output_tokens=round(setup.load.output_tokens),
        layouts=ranking,
        searched=answer.searched,
        frontier=tables.frontier([] if asked.pinned and len(points) else scores),
        points=points,
        break_even_gbps=break_even_gbps(setup, trial, scores),
        flags=engine_flags(inputs.rules, setup, winner, batch, inputs.deployment) if reachable else {},
        fit=replace(fit, tpot_error=misfit(today)) if today else fit,
        notes=tuple(_notes(asked, inputs, setup, answer, today)),
        deployment=described(inputs.deployment),
        comparison=answer.comparison,
        sizing=answer.sizing,
        today=today,
    )
