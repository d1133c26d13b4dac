"""Replays each proposal, drops those within the noise, and ranks the rest."""

import re
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from types import ModuleType

import numpy as np

from gpuscope.advice import (
    all_reduce,
    attention_backend,
    cuda_graph,
    disaggregation,
    fusion,
    gemm_tuning,
    group_experts,
    host_stall,
    idle_ranks,
    larger_batch,
    link,
    lower_cache,
    lower_weights,
    moe_backend,
    moe_config,
    overlap,
    padding,
    precision,
    rebalance,
    slow_gpu,
    spread_experts,
    syncs,
    tuning,
)
from gpuscope.advice.diagnosis import Diagnosis, EstimatedChange, Proposal
from gpuscope.advice.doubts import ON_HOST, caveats, withheld
from gpuscope.analysis.timeline import ROLES, Phase
from gpuscope.replay.costs import Costs, Edit, Level
from gpuscope.replay.predict import Gain, Predictor, Timing, ratio
from gpuscope.rules import Fix
from gpuscope.threads import thread_map

_RULES = (
    cuda_graph,
    fusion,
    group_experts,
    overlap,
    syncs,
    host_stall,
    rebalance,
    idle_ranks,
    slow_gpu,
    link,
    precision,
    moe_backend,
    moe_config,
    spread_experts,
    attention_backend,
    gemm_tuning,
    lower_weights,
    lower_cache,
    all_reduce,
    padding,
    tuning,
    disaggregation,
    larger_batch,
)
# The replay's own error is no smaller than this, however steady the steps are.
_LEAST_GAIN = 0.02
# A change that gains only if the profiler cost less than estimated must then gain this much.
_LEAST_POSSIBLE = 0.1
# A change joins the plan if it adds this much to those before it.
_LEAST_ADDED = 0.005
# A change that may cost accuracy ranks as a free one with this share of its gain.
_LOSSY_WORTH = 0.5
# These act on the host or on a whole rank, and their ops only show where.
_NO_ROLE = ON_HOST - {"group_experts"} | {"slow_gpu", "spread_requests"}
_FLAG = re.compile(r" (?:--\w|-cc\.)")

_Tried = tuple[Proposal, Timing, Gain | None]  # with no gain if that is within the noise


@dataclass(frozen=True)
class Location:
    """An op that shows the evidence. `start_ns` is on the trace's own clock."""

    rank: int
    name: str
    start_ns: int
    correlation: int | None


@dataclass(frozen=True)
class Recommendation:
    """The speedup is end to end. The step times are medians for `phase`, the one that gains most.

    All are without the profiler.
    """

    kind: str
    title: str
    speedup: float
    low: float
    high: float
    phase: str | None
    baseline_step_ns: int | None
    predicted_step_ns: int | None
    evidence: tuple[str, ...]
    assumptions: tuple[str, ...]
    caveats: tuple[str, ...]
    fix: str | None
    example: Location | None
    role: str | None = None  # of the kernels that it acts on most
    needs_code: bool = False  # no setting brings it, so it ranks below those that one does

    @property
    def lengthens_step(self) -> bool:
        """Its speedup is then in tokens a second alone, and it ranks last."""
        return self.kind == larger_batch.KIND


@dataclass(frozen=True)
class Combination:
    """Changes replayed together, so that no gain counts twice."""

    changes: tuple[str, ...]
    speedup: float
    low: float
    high: float
    phase: str | None
    baseline_step_ns: int | None
    predicted_step_ns: int | None


@dataclass(frozen=True)
class Advice:
    recommendations: tuple[Recommendation, ...] = ()
    plan: Combination | None = None
    within_noise: dict[str, float] = field(default_factory=dict)  # speedups by title, best first
    proposals: tuple[Proposal, ...] = ()  # those replayed: the recommended in their order, then the rest


def advise(diagnosis: Diagnosis) -> Advice:
    predictor = diagnosis.predictor

    def try_out(rule: ModuleType) -> list[_Tried | EstimatedChange]:
        tried: list[_Tried | EstimatedChange] = []
        for proposal in rule.propose(diagnosis):
            if proposal.fix and proposal.fix.moot:
                continue
            if isinstance(proposal, EstimatedChange):
                tried.append(proposal)
            elif not withheld(diagnosis.job, proposal.kind):
                timing = predictor.time(predictor.replay([proposal.edit]))
                matters = _matters(predictor, timing)
                if not matters and proposal.kind in ON_HOST and predictor.profiler_matters:
                    # Its gain may only have been taken for the profiler's cost.
                    other = predictor.slower_host
                    matters = _matters(other, other.time(other.replay([proposal.edit])), _LEAST_POSSIBLE)
                gain = predictor.gain([proposal.edit], timing) if matters else None
                tried.append((proposal, timing, gain))
        return tried

    found = list(chain.from_iterable(thread_map(try_out, _RULES)))
    tried = [each for each in found if not isinstance(each, EstimatedChange)]
    replaced = {kind for proposal, _, gain in tried if gain for kind in proposal.replaces}
    replaced |= {kind for proposal, _, _ in tried for kind in proposal.rules_out}
    tried = [each for each in tried if each[0].kind not in replaced]
    timings = {proposal: timing for proposal, timing, _ in tried}
    gains = {proposal: gain for proposal, _, gain in tried if gain}
    ranked = sorted(gains, key=lambda proposal: _place(proposal.fix, gains[proposal].speedup))
    dropped = sorted((p for p in timings if p not in gains), key=lambda p: timings[p].steady_ns)
    listed = [(proposal.fix, _recommend(diagnosis, proposal, gains[proposal])) for proposal in ranked]
    listed += [(each.fix, _unreplayed(each)) for each in found if isinstance(each, EstimatedChange)]
    listed.sort(key=lambda each: (each[1].lengthens_step, *_place(each[0], each[1].speedup)))
    return Advice(
        tuple(recommendation for _, recommendation in listed),
        _plan(predictor, ranked, dropped, timings[ranked[0]]) if ranked else None,
        {proposal.title: ratio(predictor.baseline, timings[proposal]) for proposal in dropped},
        (*ranked, *dropped),
    )


def _needs_code(fix: Fix | None) -> bool:
    return fix is not None and not fix.today


def _place(fix: Fix | None, speedup: float) -> tuple[bool, float]:
    return _needs_code(fix), (1 - speedup) * (_LOSSY_WORTH if fix and fix.lossy else 1)


def _fits(chosen: list[Proposal], proposal: Proposal) -> bool:
    """A plan that starts with a setting can be carried out today, and replaces no kernel twice."""
    if _needs_code(proposal.fix) and not _needs_code(chosen[0].fix):
        return False
    if any(_undoes(each, proposal) or _undoes(proposal, each) for each in chosen):
        return False
    return not (
        proposal.swaps
        and any(each.swaps and np.isin(proposal.all_ops, each.all_ops).any() for each in chosen)
    )


def _undoes(one: Proposal, other: Proposal) -> bool:
    return other.fix is not None and any(each.holds(one.brings) for each in other.fix.unless)


def _plan(
    predictor: Predictor, ranked: list[Proposal], dropped: list[Proposal], timing: Timing
) -> Combination | None:
    # A change that is worthless alone may count once another has moved the critical path.
    chosen = ranked[:1]
    for proposal in [*ranked[1:], *dropped]:
        if not _fits(chosen, proposal):
            continue
        together = predictor.time(predictor.replay(cuda_graph.together(predictor.job, [*chosen, proposal])))
        adds = timing.steady_ns / max(together.steady_ns, 1) - 1
        late = proposal not in ranked
        if adds > (_LEAST_GAIN if late else _LEAST_ADDED) and (
            not late or _sure(predictor, chosen, proposal)
        ):
            chosen, timing = [*chosen, proposal], together
    if len(chosen) == 1:
        return None
    gain = predictor.gain(cuda_graph.together(predictor.job, chosen), timing)
    return Combination(tuple(p.title for p in chosen), gain.speedup, gain.low, gain.high, *_best_phase(gain))


def _sure(predictor: Predictor, chosen: list[Proposal], proposal: Proposal) -> bool:
    """Whether it adds to the others even on its cautious assumptions."""
    cautious = replace(proposal.edit, apply=partial(_cautiously, proposal.edit))
    edits = [each.edit for each in chosen]
    without, together = (predictor.time(predictor.replay(each)) for each in (edits, [*edits, cautious]))
    return ratio(without, together) > 1 + _LEAST_ADDED


def _cautiously(edit: Edit, costs: Costs) -> None:
    level, costs.level = costs.level, Level.LOW
    edit.apply(costs)
    costs.level = level


def _matters(predictor: Predictor, after: Timing, gain: float = _LEAST_GAIN) -> bool:
    before, window = predictor.baseline, predictor.window
    least = {phase: 1 + max(window.noise(phase) or 0, gain) for phase in window.phases}
    overall = before.steady_ns > after.steady_ns * next(iter(least.values()), 1 + gain)
    in_a_phase = any(before.step_ns[phase] > after.step_ns[phase] * least[phase] for phase in least)
    return overall or (in_a_phase and before.steady_ns > after.steady_ns)


def _best_phase(gain: Gain) -> tuple[str | None, int | None, int | None]:
    before, after = gain.before.step_ns, gain.after.step_ns
    if not before:
        return None, None, None
    phase: Phase = max(before, key=lambda each: before[each] / max(after[each], 1))
    return str(phase), before[phase], after[phase]


def _recommend(diagnosis: Diagnosis, proposal: Proposal, gain: Gain) -> Recommendation:
    return Recommendation(
        proposal.kind,
        proposal.title,
        gain.speedup,
        gain.low,
        gain.high,
        *_best_phase(gain),
        tuple(proposal.evidence),
        (proposal.edit.assumption,),
        (*proposal.caveats, *caveats(diagnosis.job, proposal.kind), *_of_release(diagnosis, proposal.fix)),
        proposal.fix.text if proposal.fix else None,
        _example(diagnosis, proposal),
        proposal.role or _role(diagnosis, proposal),
        _needs_code(proposal.fix),
    )


def _of_release(diagnosis: Diagnosis, fix: Fix | None) -> list[str]:
    older = diagnosis.fix("older_release")
    return [older.text] if older and fix and fix.today and _FLAG.search(fix.text) else []


def _unreplayed(change: EstimatedChange) -> Recommendation:
    return Recommendation(
        change.kind,
        change.title,
        change.gain.speedup,
        change.gain.low,
        change.gain.high,
        *change.steps,
        evidence=change.evidence,
        assumptions=change.assumptions,
        caveats=change.caveats,
        fix=change.fix.text if change.fix else None,
        example=None,
        role=change.role,
        needs_code=_needs_code(change.fix),
    )


def _role(diagnosis: Diagnosis, proposal: Proposal) -> str | None:
    ops, rows = diagnosis.timeline.ops, diagnosis.in_window(proposal.ops)
    if proposal.kind in _NO_ROLE or not len(rows):
        return None
    return str(ROLES[np.argmax(np.bincount(ops.role[rows], (ops.finish - ops.begin)[rows]))])


def _example(diagnosis: Diagnosis, proposal: Proposal) -> Location | None:
    ops, rows = diagnosis.timeline.ops, diagnosis.in_window(proposal.ops)
    if not len(rows):
        return None
    op = int(rows[np.argmax((diagnosis.running_ns + ops.starved_ns)[rows])])
    rank, correlation = int(ops.rank[op]), int(ops.correlation[op])
    start = int(diagnosis.job.matching.clocks[rank].inverse()(ops.start[op]))
    return Location(
        rank, diagnosis.timeline.kernel(op).short, start, None if correlation < 0 else correlation
    )
