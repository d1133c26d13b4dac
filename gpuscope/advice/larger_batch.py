"""Decode twice the requests at once: more tokens a second, though each step is longer."""

from collections.abc import Iterator

from gpuscope.advice.diagnosis import Diagnosis, EstimatedChange
from gpuscope.advice.parts import by_phase
from gpuscope.analysis.timeline import Phase
from gpuscope.deployment.memory import usable_bytes
from gpuscope.replay.costs import Level
from gpuscope.replay.edits.target.edit import Move
from gpuscope.replay.edits.target.setting import Target
from gpuscope.replay.edits.target.sources import sources
from gpuscope.rules import Role
from gpuscope.serving.disaggregation import Estimate
from gpuscope.units import count, duration, percent

KIND = "larger_batch"
_TIMES = 2
# Every user pays for it in latency, so it must bring this much even on its cautious assumptions.
_LEAST_GAIN = 1.1


def proposed_requests(now: float) -> int:
    return round(now * _TIMES)


def propose(diagnosis: Diagnosis) -> Iterator[EstimatedChange]:
    step, usable = diagnosis.efficiency.step_work, usable_bytes(diagnosis.deployment.gpu.value)
    batch, predictor = diagnosis.efficiency.batches.get(Phase.DECODE), diagnosis.predictor
    before = predictor.baseline.step_ns
    if not (step and usable and batch and batch.decode.context > 0 and Phase.DECODE in before):
        return
    now, then = round(batch.decode.count), proposed_requests(batch.decode.count)
    move = Move(diagnosis.job, diagnosis.efficiency, Target(batch=then))
    larger = move.phases[Phase.DECODE].after
    filled = (larger.weight_bytes + larger.cache_bytes) / usable
    known = Phase.DECODE in by_phase(diagnosis, Role.DENSE_GEMM, Role.EXPERT_GEMM)
    if filled > 1 or not known or not (fix := diagnosis.fix(KIND, requests=-(-then // step.parallel.dp))):
        return
    edits = [move.edit(" ".join(sources(move)))]
    after = [predictor.time(predictor.replay(edits, level)).step_ns[Phase.DECODE] for level in Level]
    # Each request still needs its own prefill.
    steps = {phase: len(rows) for phase, rows in diagnosis.window.phases.items()}
    rest = sum(steps[phase] * ns for phase, ns in before.items() if phase != Phase.DECODE)
    low, likely, high = (
        (rest + steps[Phase.DECODE] * before[Phase.DECODE]) / (rest + steps[Phase.DECODE] * ns / _TIMES)
        for ns in (max(after), after[Level.LIKELY], min(after))
    )
    if low < _LEAST_GAIN:
        return
    slowest, quickest = duration(max(after)), duration(min(after))
    yield EstimatedChange(
        KIND,
        f"Decode {then} requests at once (more tokens a second, longer steps)",
        Estimate(likely, low, high, prefill_share=0),
        evidence=(
            f"A decode step takes {duration(before[Phase.DECODE])} for {count(now, 'request')}, "
            f"and would take {duration(after[Level.LIKELY])} ({quickest} to {slowest}) for {then}.",
            f"The weights and their KV cache would fill {percent(filled)} of the usable memory.",
        ),
        assumptions=tuple(edit.assumption for edit in edits),
        caveats=("Each user then waits longer for a token, and the requests must be there to batch.",),
        fix=fix,
        steps=(str(Phase.DECODE), before[Phase.DECODE], after[Level.LIKELY]),
    )
