"""`gpuscope record`: profile an unmodified program, or a running server."""

import shlex
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, NoReturn, TypeVar

import typer

from gpuscope.cli.ending import die_of
from gpuscope.cli.running import progress
from gpuscope.errors import InputError

T = TypeVar("T")

_NOTHING_RECORDED = (
    "It must be a Python program that runs torch operators after any --delay, started without -I, -E or -S, "
    "and with PYTHONPATH passed on to its workers. With --stacks, one that calls no model needs --steps 0."
)
_NO_TRAFFIC = (
    "gpuscope: the engine ended, and nothing was recorded. It needs requests once it is up, and after any "
    "--delay. Its own warm-up and health checks do not count."
)


def record(
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="A new folder for the run.")],
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="A Python program, or its launcher.")
    ] = None,
    server: Annotated[
        str | None, typer.Option(metavar="URL", help="Record a running vLLM or SGLang instead.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(help="Steps to record. With 0, only --seconds counts.  [default: 20]")
    ] = None,
    seconds: Annotated[
        float, typer.Option(help="End after this long without a step. For a server: after this long.")
    ] = 10,
    warmup: Annotated[int | None, typer.Option(help="Steps of a command to pass over.  [default: 2]")] = None,
    delay: Annotated[float | None, typer.Option(help="Seconds to let a command run first.")] = None,
    stacks: Annotated[bool, typer.Option("--stacks", help="Record Python frames. Slows the host.")] = False,
    no_shapes: Annotated[bool, typer.Option("--no-shapes", help="Leave out the sizes of inputs.")] = False,
    no_nvml: Annotated[bool, typer.Option("--no-nvml", help="Do not sample power and clocks.")] = False,
    server_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where the server writes its traces, seen from here.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(help="Seconds that a server may take to write them.  [default: 600]")
    ] = None,
    metrics_only: Annotated[
        bool, typer.Option("--metrics-only", help="Only read the server's metrics, for --seconds.")
    ] = False,
    load: Annotated[
        int | None, typer.Option(metavar="CLIENTS", help="Send the server requests from this many clients.")
    ] = None,
    input_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="The length of their prompts.  [default: 512]")
    ] = None,
    output_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="The length of their answers.  [default: 64]")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="PATH", help="The served model's config.json, if it is not found.")
    ] = None,
) -> None:
    """Record an unmodified Python program, or a running vLLM or SGLang."""
    from gpuscope.collectors.recording.window import Window
    from gpuscope.units import count

    if bool(command) == (server is not None):
        cause = "it has both a command and --server" if command else "there is nothing to record"
        raise InputError("record", cause, "Give either -- COMMAND or --server URL.")
    lengths = {"--input-tokens": input_tokens, "--output-tokens": output_tokens}
    asked = {"--steps": steps, "--stacks": stacks or None, "--no-shapes": no_shapes or None}
    if command:
        others = {"--server-dir": server_dir, "--timeout": timeout, "--metrics-only": metrics_only or None}
        _refuse(others | {"--load": load, "--config": config} | lengths, "it is only for --server")
    else:
        _refuse({"--warmup": warmup, "--delay": delay}, "it is only for a command")
    if load is None:
        _refuse(lengths, "it is only for --load")
    if metrics_only:
        unused = {"--server-dir": server_dir, "--timeout": None if load else timeout} | asked
        _refuse(unused, "it is for the profiler, which --metrics-only leaves off")
    window = Window(
        Window.steps if steps is None else steps,
        Window.warmup if warmup is None else warmup,
        seconds,
        stacks,
        not no_shapes,
        not no_nvml,
    )

    if command:
        from gpuscope.collectors.recording.command import record_command
        from gpuscope.collectors.recording.folder import disk_is_full

        outcome = record_command(output, command, window, delay or 0)
        status, traces = outcome.status, outcome.traces
        if outcome.full_disk:
            lost = (
                f"the run may be incomplete ({count(traces, 'trace')} saved)"
                if traces
                else "nothing was saved"
            )
            progress(f"gpuscope: {disk_is_full(output, lost)}")
            _end_as(status or 2)
        if outcome.outlived:
            late = f"gpuscope: a process outlives the command, and will add its trace to {output} itself."
            progress(late)
            if not traces:
                _end_as(status)
        if outcome.engine and not (traces or outcome.outlived):
            progress(_NO_TRAFFIC)
            _end_as(status or 2)
        if not (traces or status):
            raise InputError(command[0], "it ended, and nothing was recorded", _NOTHING_RECORDED)
    else:
        from gpuscope.collectors.engines.load import Load
        from gpuscope.collectors.engines.server import ServerOptions, record_metrics, record_server

        sizes = _given({"input_tokens": input_tokens, "output_tokens": output_tokens})
        options = ServerOptions(
            server or "",
            server_dir,
            ServerOptions.timeout if timeout is None else timeout,
            None if load is None else Load(load, **sizes),
            config,
            frozenset(flag for flag, value in asked.items() if value),
        )
        if metrics_only:
            record_metrics(output, window, options)
            progress(f"Saved the metrics. Next: gpuscope analyze {shlex.quote(str(output))}")
            return
        status, traces = 0, record_server(output, window, options)
    # Standard output is the command's.
    saved = f"Saved {count(traces, 'trace')}. Next: gpuscope analyze {shlex.quote(str(output))}"
    progress(saved if traces else "gpuscope: the command failed, and nothing was recorded.")
    _end_as(status)


def _given(options: Mapping[str, T | None]) -> dict[str, T]:
    return {name: value for name, value in options.items() if value is not None}


def _refuse(options: Mapping[str, object], cause: str) -> None:
    if given := _given(options):
        raise InputError(next(iter(given)), cause, "Leave it out.")


def _end_as(status: int) -> NoReturn:
    """As the command ended, but for signals that dump core."""
    if status < 0 and -status in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        die_of(-status)
    raise typer.Exit(status if status >= 0 else 128 - status)
