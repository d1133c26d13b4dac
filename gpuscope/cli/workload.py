"""`gpuscope workload`: run the reference MoE server, and record it."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from gpuscope.cli.running import ended_by_interrupt, progress


def _panel(title: str) -> Any:
    def option(text: str, *names: str, metavar: str | None = None) -> Any:
        return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=title)

    return option


_output, _job, _kernels = _panel("Output"), _panel("Model and machine"), _panel("Kernels")
_experts, _schedule, _requests = _panel("Expert parallelism"), _panel("Scheduling"), _panel("Requests")


def workload(
    output: Annotated[
        Path | None, _output("Record into this new folder. Without it, no profiler runs.", "-o", "--output")
    ] = None,
    as_json: Annotated[bool, _output("Print the results as JSON, with each request.", "--json")] = False,
    steps: Annotated[int, _output("Steps to record.")] = 14,
    skip_steps: Annotated[int, _output("Steps to serve before recording.")] = 0,
    model: Annotated[str, _job("tiny, small, small-shared, qwen3-30b-a3b, or a config.json.")] = "small",
    layers: Annotated[int | None, _job("Use this many layers instead of the model's.")] = None,
    device: Annotated[str, _job("auto, cpu or cuda.")] = "auto",
    dtype: Annotated[str, _job("float64, float32, bfloat16, or auto: bfloat16 on GPUs only.")] = "auto",
    ranks: Annotated[int | None, _job("Processes: 2, or 1 where there is one GPU.")] = None,
    threads: Annotated[int, _job("Compute threads a rank.")] = 1,
    seed: Annotated[int, _job("Seeds the weights and the requests.")] = 0,
    experts: Annotated[str, _kernels("loop over the experts, or one grouped product.")] = "loop",
    fused: Annotated[
        bool, _kernels("Triton kernels for the small operations. Needs a GPU.", "--fused")
    ] = False,
    fp8: Annotated[bool, _kernels("Block-scaled FP8 in the grouped products.", "--fp8")] = False,
    cuda_graphs: Annotated[
        bool, _kernels("Replay decode as CUDA graphs. Needs a GPU.", "--cuda-graphs")
    ] = False,
    padded: Annotated[bool, _kernels("Pad decode as graphs do, but run it eagerly.", "--padded")] = False,
    replicate_experts: Annotated[
        bool, _experts("No expert parallelism: each rank holds every expert.", "--replicate-experts")
    ] = False,
    overlap: Annotated[bool, _experts("Two micro-batches, to hide the all-to-alls.", "--overlap")] = False,
    skew: Annotated[float, _experts("Zipf exponent of the experts' popularity; 0 is balanced.")] = 0.0,
    placement: Annotated[str, _experts("contiguous, round-robin, balanced, or a JSON file.")] = "contiguous",
    schedule: Annotated[str, _schedule("prefill-first, chunked or disaggregated.")] = "prefill-first",
    max_batch: Annotated[int, _schedule("Running requests a rank.")] = 8,
    prefill_tokens: Annotated[int, _schedule("Tokens of whole prompts in a prefill step.")] = 512,
    chunk_tokens: Annotated[int, _schedule("Prompt tokens in a chunked step.")] = 64,
    prefill_ranks: Annotated[int | None, _schedule("Disaggregated ranks that prefill: half.")] = None,
    gc: Annotated[str, _schedule("Collect garbage: auto, each-step or each-step-frozen.")] = "auto",
    requests: Annotated[int, _requests("How many; from a log, the first so many.")] = 32,
    input_tokens: Annotated[int, _requests("Mean prompt length.")] = 96,
    output_tokens: Annotated[int, _requests("Mean output length.")] = 14,
    rate: Annotated[float | None, _requests("Poisson arrivals a second, instead of all at once.")] = None,
    arrivals: Annotated[str | None, _requests("An Azure or Mooncake request log.", metavar="FILE")] = None,
    length_scale: Annotated[float, _requests("Multiplies the log's token counts.")] = 1.0,
    time_scale: Annotated[float, _requests("Multiplies the log's arrival times.")] = 1.0,
) -> None:
    """Run a small MoE server whose bottlenecks can be switched on and off, and record it."""
    options = {name: value for name, value in locals().items() if name not in ("output", "as_json")}

    from gpuscope.reference_kernels.server.report import render
    from gpuscope.reference_kernels.server.run import measure, record
    from gpuscope.reference_kernels.server.settings import Settings

    settings = Settings(**options)
    with ended_by_interrupt("rank"):
        run = record(output, settings, progress) if output else measure([settings], progress)[0]
    if as_json:
        rows = json.loads(run.requests.to_json(orient="records"))
        print(json.dumps({"schema": 1, **run.manifest, "requests": rows}))
        return
    print(render(run.manifest))
    if output:
        print(f"\nNext: gpuscope analyze {shlex.quote(str(output))}")
