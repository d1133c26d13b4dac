"""Fuse chains of kernels that repeat. Those that a setting fuses are proposed apart from the rest."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpuscope.advice.diagnosis import Diagnosis, Proposal
from gpuscope.analysis.arrays import at, groups, last_where, marked
from gpuscope.replay.edits.fusion import Chain, find_chains, fuse
from gpuscope.rules import Fix, Role
from gpuscope.trace import MISSING, Mask
from gpuscope.units import count, duration

_MOST_LISTED = 3
_OPEN_EXPERTS = (Role.ROUTER, Role.PERMUTE, Role.EXPERT_GEMM)
_CLOSE_EXPERTS = (Role.UNPERMUTE, Role.COMMUNICATION, Role.NORM, Role.ATTENTION, Role.DENSE_GEMM)


def propose(diagnosis: Diagnosis) -> Iterator[Proposal]:
    chains = find_chains(diagnosis.job, marked(diagnosis.loops.ops, len(diagnosis.timeline.ops)))
    chains = [chain for chain in chains if diagnosis.window.ops[chain.ops].any()]
    in_experts = _in_experts(diagnosis) & (not _compiles_whole(diagnosis))
    # Some fused kernels serve decode alone.
    phase = at(diagnosis.window.phase, diagnosis.timeline.ops.step)
    chains = [replace(c, ops=c.ops[rows]) for c in chains for rows in groups(phase[c.ops[:, 0]])]
    fixes = {chain: _fix(diagnosis, chain, in_experts) for chain in chains}
    fixes = {chain: fix for chain, fix in fixes.items() if not (fix and fix.moot)}
    ready = {chain: fix for chain, fix in fixes.items() if fix is None or fix.today}
    rest = {chain: fix for chain, fix in fixes.items() if chain not in ready}
    found = [_proposal(diagnosis, each) for each in (ready, rest) if each]
    if len(found) == 2 and found[0].title == found[1].title:
        found[1] = replace(found[1], title=f"{found[1].title} elsewhere")
    yield from found


def _proposal(diagnosis: Diagnosis, fixes: dict[Chain, Fix | None]) -> Proposal:
    ops = diagnosis.timeline.ops

    def removable(chain: Chain) -> int:
        ns = (ops.finish - ops.begin)[chain.ops] + diagnosis.job.graph.typical.gap_ns
        return int((ns.sum(axis=1) - ns.max(axis=1)).sum())

    by_title: dict[str, list[Chain]] = defaultdict(list)
    for chain in sorted(fixes, key=removable, reverse=True):
        by_title[chain.title].append(chain)
    ranked = sorted(by_title.values(), key=lambda alike: -sum(map(removable, alike)))
    evidence, noun = [], "op" if diagnosis.timeline.on_cpu else "kernel"
    for alike in ranked[:_MOST_LISTED]:
        firsts = np.concatenate([chain.ops[:, 0] for chain in alike])
        each = np.concatenate([(ops.finish - ops.begin)[chain.ops].sum(axis=1) for chain in alike])
        lengths = "-".join(map(str, sorted({f(c.ops.shape[1] for c in alike) for f in (min, max)})))
        evidence.append(
            f"{alike[0].title}: {lengths} {noun}s in {duration(np.median(each))}, "
            f"{diagnosis.each_step(ops.step[firsts], 'time')}."
            + " The recorded shapes confirm it."
            * all(chain.confirmed for chain in alike)
        )
    if len(ranked) > _MOST_LISTED:
        evidence[-1] += f" {count(len(ranked) - _MOST_LISTED, 'more chain saves', 'more chains save')} less."
    titles: dict[Fix, str] = {}
    today = all(fix is None or fix.today for fix in fixes.values())
    # The gain needs every setting, while two examples of code are enough.
    for first, *_ in ranked[: None if diagnosis.deployment.engine_name != "pytorch" and today else 2]:
        if fix := fixes[first]:
            titles.setdefault(fix, first.title)
    title = f"Fuse {ranked[0][0].title}" if len(ranked) == 1 else f"Fuse {len(ranked)} {noun} chains"
    found = {alike[0].title: np.concatenate([chain.ops.ravel() for chain in alike]) for alike in ranked}
    places, more = tuple(found.values())[:_MOST_LISTED], dict(list(found.items())[_MOST_LISTED:])
    whole = _compiles_whole(diagnosis) and today and bool(titles)
    title = "Compile the model" if whole else title
    edit = fuse(diagnosis.job, list(fixes), whole)
    return Proposal("fusion", title, edit, evidence, _joined(titles), places[0], places, more, swaps=True)


def _compiles_whole(diagnosis: Diagnosis) -> bool:
    """On a CPU, vLLM's one setting for fusion compiles all of the model, routing included."""
    return diagnosis.timeline.on_cpu and diagnosis.deployment.engine_name == "vllm"


def _joined(titles: dict[Fix, str]) -> Fix | None:
    if len(titles) < 2:
        return next(iter(titles), None)
    text = " ".join(f"{title}: {fix.text}" for fix, title in titles.items())
    unless = tuple(each for fix in titles for each in fix.unless)
    return Fix(text, all(fix.today for fix in titles), any(fix.lossy for fix in titles), unless=unless)


def _fix(diagnosis: Diagnosis, chain: Chain, in_experts: Mask) -> Fix | None:
    timeline, firsts = diagnosis.timeline, chain.ops[:, 0]
    layered = timeline.ops.layer != MISSING
    outside = layered.any() and layered[firsts].mean() < 0.5
    names = (timeline.strings[name] for name in timeline.ops.name[chain.ops[0]])
    return diagnosis.fix(
        "fusion" if chain.name is None else f"fusion.{chain.name}",
        chain.ops.ravel(),
        place="outside" if outside else "experts" if in_experts[firsts].mean() > 0.5 else "layer",
        native=timeline.on_cpu or all("at::native" in name or "2at6native" in name for name in names),
        **diagnosis.batch_of(firsts),
    )


def _in_experts(diagnosis: Diagnosis) -> Mask:
    """The ops from a layer's router to the sum of its experts."""
    ops = diagnosis.timeline.ops
    opens = ops.plays(*_OPEN_EXPERTS)[ops.in_order]
    latest = last_where(opens | ops.plays(*_CLOSE_EXPERTS)[ops.in_order])
    inside: Mask = at(opens, latest, False)[ops.order] & ~ops.plays(*_CLOSE_EXPERTS)
    return inside
