"""gpuscope demo"""

import os
import shlex
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import typer

from gpuscope.cli.running import ended_by_interrupt, progress

_FOLDER = Path("gpuscope-demo")
# One rank, since two on a busy machine time each other's waits. The run is five prefill steps and all are
# recorded, so the prediction and the measurement are of the same work.
_WORKLOAD: dict[str, Any] = {
    "ranks": 1,
    "requests": 20,
    "max_batch": 4,
    "input_tokens": 192,
    "output_tokens": 1,
    "prefill_tokens": 2048,
}
_PAIRS = 3


def demo(
    output: Annotated[
        Path,
        typer.Option("-o", "--output", metavar="DIR", help="Record here, or in DIR-2 if it holds a run."),
    ] = _FOLDER,
) -> None:
    """Find a fault planted in the reference MoE server, predict the gain, fix it, and measure."""
    import gpuscope
    from gpuscope.collectors.recording.folder import MANIFEST
    from gpuscope.reference_kernels.server.job import plan_job
    from gpuscope.reference_kernels.server.run import record, time_in_turns
    from gpuscope.reference_kernels.server.settings import Settings
    from gpuscope.render.demo import finding, outcome
    from gpuscope.render.terminal import printable, show

    folder, numbers = output, count(2)
    # Unlike pathlib, this does not raise for a folder that cannot be read, which recording explains.
    while os.path.isfile(folder / MANIFEST):  # noqa: PTH113
        folder = Path(f"{output if output.name not in ('', '..') else output.resolve()}-{next(numbers)}")
    faulty, fixed = (Settings(**_WORKLOAD, gc=gc) for gc in ("each-step", "each-step-frozen"))
    plan_job(faulty)  # refuses a machine without torch, before anything is announced
    progress("Recording a small MoE server with a planted fault.")
    with ended_by_interrupt("rank"):
        record(folder, faulty, stacks=True)
    analysis = gpuscope.analyze(folder)
    show(finding(analysis))

    from gpuscope.dashboards.report import write_report

    write_report(analysis, page := folder / "report.html")
    progress("Fixing it, timing both servers, and recording again.")
    with ended_by_interrupt("rank", lambda: "the first recording"):
        pairs = time_in_turns(faulty, fixed, _PAIRS)
        record(after := folder / "fixed", fixed, stacks=True)
    show(outcome(analysis, pairs))
    # Printed unwrapped, so that each can be pasted.
    first, second = (printable(shlex.quote(str(each))) for each in (folder, after))
    print(f"\nReport:    {printable(str(page))}")
    print(f"Compare:   gpuscope diff {first} {second}")
    print(f"Dashboard: gpuscope dashboard {first}")
