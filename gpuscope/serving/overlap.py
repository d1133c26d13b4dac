"""SGLang's step times without what its scheduler counts under the other phase, as the planner takes them."""

from dataclasses import replace

import numpy as np

from gpuscope.deployment.deployment import Deployment
from gpuscope.deployment.parallel import Parallel
from gpuscope.readers.inputs.metrics import ServerMetrics
from gpuscope.serving.calibration import mirrored
from gpuscope.serving.observed import DOUBTS, observe, sloped
from gpuscope.serving.planner.watched import scheduler_of

_MIXED = "SGLang's overlap scheduler counts some of each phase's time under the other."


def untangled(metrics: ServerMetrics, deployment: Deployment) -> ServerMetrics:
    if metrics.engine != "sglang" or metrics.role:
        return metrics
    after = metrics.after and _stretch(metrics.after, deployment, _prompt(metrics))
    own = _stretch(metrics, deployment, None)
    return replace(own, decode_after=after.decode) if after else own


def _prompt(metrics: ServerMetrics) -> float | None:
    """A request's mean uncached tokens. In a short stretch, requests may begin and none finish."""
    if metrics.input_tokens:
        return max(metrics.input_tokens.mean * (1 - (metrics.cached_share or 0)), 1)
    return (
        metrics.prefill_tokens / metrics.ttft_ns.count if metrics.prefill_tokens and metrics.ttft_ns else None
    )


def _stretch(metrics: ServerMetrics, deployment: Deployment, usual_prompt: float | None) -> ServerMetrics:
    parallel, decode = deployment.parallel.known or Parallel(), metrics.decode
    workers = max((metrics.replicas or 1) // parallel.dp, 1)
    scheduler, _ = scheduler_of(metrics, deployment, parallel, workers)
    if not (decode and metrics.prefill_token_ns and (scheduler.ahead or scheduler.lanes > 1)):
        return metrics
    if not metrics.seconds:
        return replace(metrics, notes=(*metrics.notes, f"{_MIXED} Both times still hold that."))
    prompt = _prompt(metrics) or usual_prompt
    noises = np.vstack((np.zeros(DOUBTS), mirrored(np.random.default_rng(0), DOUBTS)))
    seen = [observe(metrics, scheduler, prompt or scheduler.budget, each) for each in noises]
    best, times = seen[0], [each.decode_ms * 1e6 for each in seen]
    # With no gaps between tokens, the clock bounds a step only from above.
    gaps = metrics.itl_ns or metrics.tpot_ns
    least = min(times) if gaps else 0
    steps = replace(
        decode,
        step_ns=round(times[0]),
        per_request_ns=decode.per_request_ns if sloped(metrics, best) else None,
        step_low_ns=round(least),
        step_high_ns=round(max(times)),
    )
    if not (prompt and gaps):
        note = f"{_MIXED} Without --enable-metrics and whole requests, both times may be too long."
        return replace(metrics, decode=steps, notes=(*metrics.notes, note))
    token_ns = round(best.prefill_ms * 1e6 / best.prompt_tokens)
    note = f"{_MIXED} That is taken out of both, as in gpuscope plan."
    return replace(metrics, decode=steps, prefill_token_ns=token_ns, notes=(*metrics.notes, note))
