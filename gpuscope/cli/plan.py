"""gpuscope plan"""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from gpuscope.cli.common import AsJson, NoCache, Rules, print_json, read
from gpuscope.cli.deployment import with_deployment
from gpuscope.errors import InputError

T = TypeVar("T")


def _option(metavar: str, words: str) -> Any:
    return typer.Option(metavar=metavar, help=words, readable=False, show_default=False)


MeasuredGpus = Annotated[int | None, _option("N", "The GPUs of the measured deployment.")]
KvTokens = Annotated[int | None, _option("N", "The tokens that the measured KV cache holds.")]


@with_deployment
def plan(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[PATH]...", help="A run folder, or a trace of both phases.", readable=False),
    ] = None,
    benchmarks: Annotated[
        list[Path] | None, _option("FILE", "Results of vLLM's or SGLang's benchmark, or a CSV. Repeatable.")
    ] = None,
    measured_gpus: MeasuredGpus = None,
    kv_tokens: KvTokens = None,
    interference: Annotated[Path | None, _option("DIR", "A result of gpuscope interference.")] = None,
    input_tokens: Annotated[int | None, _option("N", "The mean length of a prompt.")] = None,
    output_tokens: Annotated[int | None, _option("N", "The mean length of an answer.")] = None,
    length_spread: Annotated[
        float | None, _option("SHARE", "How far lengths lie from their means; 0 for fixed lengths.")
    ] = None,
    arrivals: Annotated[
        Path | None, _option("FILE", "A request log: an engine's, a benchmark's, Azure's or Mooncake's.")
    ] = None,
    prefix_hit: Annotated[
        float | None, _option("SHARE", "The share of prompt tokens that are cached.")
    ] = None,
    accept_length: Annotated[
        float | None, _option("X", "The mean tokens that a speculative step yields, its own included.")
    ] = None,
    draft_tokens: Annotated[int | None, _option("N", "The tokens drafted for each speculative step.")] = None,
    concurrency: Annotated[str | None, _option("N,...", "Predict latency with so many clients.")] = None,
    rate: Annotated[str | None, _option("R,...", "Predict latency at so many requests a second.")] = None,
    ttft_ms: Annotated[float | None, _option("MS", "The limit on the time to the first token.")] = None,
    tpot_ms: Annotated[float | None, _option("MS", "The limit on the time for each later token.")] = None,
    gpus: Annotated[int | None, _option("N", "The GPU budget.")] = None,
    workers: Annotated[
        str | None, _option("POOL", "Predict these workers, like 2xtp8ep8. No search.")
    ] = None,
    prefill_workers: Annotated[str | None, _option("POOL", "With these to prefill for --workers.")] = None,
    fewest_gpus: Annotated[
        bool, typer.Option("--fewest-gpus", help="Find the fewest GPUs that serve --rate within the limits.")
    ] = False,
    price: Annotated[float | None, _option("PRICE", "Of a GPU for an hour, for the cost of tokens.")] = None,
    link_gbps: Annotated[
        float | None,
        _option("GB/S", "Each GPU's link for the KV cache. Default: 50 (400 Gb/s), or an NVL72's NVLink."),
    ] = None,
    layout: Annotated[
        str | None,
        _option("KIND", "Try only colocated, chunked, disaggregated, shared or attention-experts."),
    ] = None,
    worker_gpus: Annotated[str | None, _option("N,...", "Try only workers of these sizes.")] = None,
    chunk_tokens: Annotated[str | None, _option("N,...", "Try only chunks of these sizes.")] = None,
    max_batch: Annotated[int | None, _option("N", "The most requests that a scheduler runs at once.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Draw other requests.")] = 0,
    as_json: AsJson = False,
    rules: Rules = None,
    no_cache: NoCache = False,
    **deployed: Any,
) -> None:
    """Rank the ways to lay out prefill and decode, by goodput under latency limits."""
    from gpuscope.results.planning import plan
    from gpuscope.results.planning_sources import read_phases

    result = plan(
        read_phases(lambda each: read(each, rules, no_cache, None), paths) if paths else None,
        benchmarks=benchmarks or (),
        measured_gpus=measured_gpus,
        kv_tokens=kv_tokens,
        interference=interference,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        length_spread=length_spread,
        arrivals=arrivals,
        prefix_hit=prefix_hit,
        accept_length=accept_length,
        draft_tokens=draft_tokens,
        concurrency=_listed("--concurrency", concurrency, int),
        rate=_listed("--rate", rate, float),
        ttft_ms=ttft_ms,
        tpot_ms=tpot_ms,
        gpus=gpus,
        workers=workers,
        prefill_workers=prefill_workers,
        fewest_gpus=fewest_gpus,
        price=price,
        link_gbps=link_gbps,
        layout=layout,
        worker_gpus=_listed("--worker-gpus", worker_gpus, int),
        chunk_tokens=_listed("--chunk-tokens", chunk_tokens, int),
        max_batch=max_batch,
        seed=seed,
        rules=rules or (),
        **deployed,
    )
    if as_json:
        print_json(result.to_dict())
    else:
        from gpuscope.render.planning import report
        from gpuscope.render.terminal import show

        show(report(result))


def _listed(flag: str, option: str | None, kind: Callable[[str], T]) -> list[T]:
    try:
        return [] if option is None else [kind(word) for word in option.split(",")]
    except ValueError:
        raise InputError(
            f"{flag} {option}", "it is not a list of numbers", f"For instance: {flag} 2,4"
        ) from None
