"""What is doubtful about a trace that is known to be a server's, as `record --server` took it."""

import re
from collections.abc import Iterator

from gpuscope.analysis.marks import parse_mark
from gpuscope.analysis.timeline import Phase, Timeline
from gpuscope.deployment.deployment import Deployment
from gpuscope.deployment.facts import Source
from gpuscope.rules import Role
from gpuscope.trace import Finding

NO_REQUESTS = "no_requests"
_PLAIN_VLLM_MARK = re.compile(r"execute_context_\d+\(\d")
_MODEL_CALL = re.compile(r"aten::(linear|mm|addmm|matmul|embedding)$|GraphLaunch|scheduler\.run_batch")
_MODEL_WORK = (Role.DENSE_GEMM, Role.EXPERT_GEMM, Role.ATTENTION)


def check_served(said: Deployment, timeline: Timeline) -> Iterator[Finding]:
    if said.engine.source is not Source.RUN or not timeline.processes:
        return
    # By their names, as a trace that lost its kernels has marks and no steps.
    names = [name for name in timeline.strings if name.startswith(("step[", "execute_"))]
    batches = {name: batch for name in names if (batch := parse_mark(name)).engine != "pytorch"}
    worked = [name for name, batch in batches.items() if batch.phase != Phase.IDLE]
    if not (worked if batches else _ran_a_model(timeline)):
        yield Finding(
            NO_REQUESTS,
            "The server had no requests: it ran no step.",
            "Start the load first and record while it runs, or record with --load.",
        )
    if any(map(_PLAIN_VLLM_MARK.match, worked)):
        yield Finding(
            "plain_marks",
            "vLLM's step marks lack the requests' lengths, so attention's work is unknown.",
            'Restart it with "detailed_trace_annotation":true in --profiler-config, or give --context.',
        )


def _ran_a_model(timeline: Timeline) -> bool:
    """Other work shows nothing: an idle server's ranks still tell each other that no request has come."""
    return bool(timeline.ops.plays(*_MODEL_WORK).any()) or any(map(_MODEL_CALL.search, timeline.strings))
