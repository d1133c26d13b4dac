"""gpuscope whatif"""

from typing import Annotated, Any

import typer

from gpuscope.cli.common import (
    AsJson,
    Eager,
    NoCache,
    Paths,
    Rules,
    Scheduler,
    Window,
    WindowChoice,
    only_needing,
    print_json,
    read,
)
from gpuscope.cli.deployment import with_deployment
from gpuscope.cli.second_look import remembered
from gpuscope.errors import InputError

_SCALE = (
    "Multiply the time of a role, or of the kernels or host ranges that match. "
    "A prefix role:, kernel: or host: says which. Repeatable."
)


def _to(metavar: str, words: str) -> Any:
    panel = "What to deploy instead (needs the model's config)"
    return typer.Option(metavar=metavar, help=words, show_default=False, rich_help_panel=panel)


@with_deployment
@remembered
def whatif(
    paths: Paths,
    cuda_graphs: Annotated[
        bool, typer.Option("--cuda-graphs", help="Capture eager launches in graphs.")
    ] = False,
    fuse: Annotated[bool, typer.Option("--fuse", help="Fuse the kernel chains that repeat.")] = False,
    group_experts: Annotated[bool, typer.Option("--group-experts", help="Group per-expert loops.")] = False,
    overlap: Annotated[bool, typer.Option("--overlap", help="Run two micro-batches in turn.")] = False,
    balance: Annotated[bool, typer.Option("--balance", help="Give all ranks the same load.")] = False,
    remove_syncs: Annotated[bool, typer.Option("--remove-syncs", help="Never block the host.")] = False,
    link: Annotated[
        float | None, typer.Option(metavar="FACTOR", help="Multiply the link's bandwidth.")
    ] = None,
    scale: Annotated[list[str] | None, typer.Option(metavar="REGEX=FACTOR", help=_SCALE)] = None,
    to_batch: Annotated[int | None, _to("N", "Requests in a step of the whole worker.")] = None,
    to_context: Annotated[int | None, _to("TOKENS", "The mean context of a decoding request.")] = None,
    to_precision: Annotated[
        str | None, _to("NAME", "Of the weights: bf16, fp8, fp4, int4 or fp8-experts.")
    ] = None,
    to_parallel: Annotated[str | None, _to("LAYOUT", "A worker's layout, such as tp4ep4.")] = None,
    to_gpu: Annotated[str | None, _to("NAME", "Another GPU, such as B200.")] = None,
    as_json: AsJson = False,
    window: Window = WindowChoice.STEPS,
    eager: Eager = None,
    rules: Rules = None,
    no_cache: NoCache = False,
    scheduler: Scheduler = None,
    **deployed: Any,
) -> None:
    """Predict the step time with changes, alone or combined."""
    import gpuscope

    factors: dict[str, float] = {}
    for target, factor in map(_split, scale or ()):
        factors[target] = factors.get(target, 1) * factor
    with only_needing("gpuscope.results.prediction", no_cache, scheduler):
        recording = read(paths, rules, no_cache, scheduler, eager=eager, **deployed)
    prediction = gpuscope.whatif(
        recording,
        cuda_graphs=cuda_graphs,
        fuse=fuse,
        group_experts=group_experts,
        overlap=overlap,
        balance=balance,
        remove_syncs=remove_syncs,
        link=link,
        scale=factors,
        to_batch=to_batch,
        to_context=to_context,
        to_precision=to_precision,
        to_parallel=to_parallel,
        to_gpu=to_gpu,
        window=window.value,
    )
    if as_json:
        print_json(prediction.to_dict())
    else:
        from gpuscope.render.prediction import report
        from gpuscope.render.terminal import show

        show(report(prediction))


def _split(option: str) -> tuple[str, float]:
    target, _, factor = option.rpartition("=")
    try:
        if target:
            return target, float(factor)
    except ValueError:
        pass
    raise InputError(f"--scale {option}", "it is not REGEX=FACTOR", "For instance: --scale attention=0.5")
