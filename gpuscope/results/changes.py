"""From a choice of changes to the edits that replay them. The command line and the dashboard share it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from gpuscope.advice.cuda_graph import in_order
from gpuscope.advice.diagnosis import Proposal
from gpuscope.analysis.arrays import marked
from gpuscope.analysis.efficiency.model import Efficiency
from gpuscope.analysis.imbalance import find_layer_runs
from gpuscope.errors import InputError
from gpuscope.replay.costs import Edit, Level
from gpuscope.replay.edits.balance import balance_experts, balance_sequences, shorten_peer_waits
from gpuscope.replay.edits.fusion import find_chains, fuse
from gpuscope.replay.edits.graphs import capture_graphs, plan_capture
from gpuscope.replay.edits.grouping import find_loops, group_experts
from gpuscope.replay.edits.host import find_waits, remove_waits
from gpuscope.replay.edits.overlap import exposed_transfers, overlap
from gpuscope.replay.edits.scale import scale, speed_up_link
from gpuscope.replay.edits.target.edit import Move
from gpuscope.replay.edits.target.setting import Target
from gpuscope.replay.predict import Predictor
from gpuscope.results.recording import Recording
from gpuscope.results.targets import as_changes, measure_work, plan_move, read_target
from gpuscope.rules import Role, Trait
from gpuscope.trace import MISSING, Mask

# A change's kind, with its edit, or with a caveat such as the reason that it has nothing to act on.
Found = tuple[str, Edit | str]

# For each kind of recommendation, the switch that does it wherever it can be done.
SWITCH_OF = {
    "cuda_graph": "cuda_graphs",
    "fusion": "fuse",
    "group_experts": "group_experts",
    "overlap": "overlap",
    "rebalance_experts": "balance",
    "rebalance_sequences": "balance",
    "sync": "remove_syncs",
    "pageable_copy": "remove_syncs",
    "allocator": "remove_syncs",
}


@dataclass(frozen=True)
class Changes:
    """The arguments of `gpuscope.whatif`, and the recommendations for which it has none."""

    switches: frozenset[str] = frozenset()
    link: float | None = None
    scale: tuple[tuple[str, float], ...] = ()
    to_batch: int | None = None
    to_context: int | None = None
    to_precision: str | None = None
    to_parallel: str | None = None
    to_gpu: str | None = None
    proposals: tuple[Proposal, ...] = ()


@dataclass(eq=False)
class Editor:
    """Keeps what it finds in the trace, so a second choice is quicker than the first."""

    recording: Recording
    predictor: Predictor
    _whole: dict[Proposal, bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._switched = lru_cache(maxsize=8)(self._find_switched)
        self._moved = lru_cache(maxsize=32, typed=True)(self._plan_move)

    @cached_property
    def work(self) -> Efficiency:
        """Refuses a recording that cannot be rescaled."""
        return measure_work(self.recording.source, self.predictor)

    def move(self, changes: Changes) -> Move | None:
        asked = (changes.to_batch, changes.to_context, changes.to_precision, changes.to_parallel)
        return self._moved(*asked, changes.to_gpu)

    def edits(self, changes: Changes) -> Iterator[Found]:
        job, move = self.predictor.job, self.move(changes)
        for target, factor in changes.scale:
            yield f"scale {target}", scale(job, target, factor)
        # After `scale`, which must not scale the kernels that it adds; before `link`, which sees its sizes.
        if move:
            yield from as_changes(move)
        if changes.link is not None:
            edit, communicates = speed_up_link(job, changes.link), job.timeline.ops.plays(Role.COMMUNICATION)
            yield "link", edit if communicates.any() else "There is no communication to speed up."
        for each in in_order(changes.proposals):
            yield each.kind, each.edit
            yield from ((each.kind, caveat) for caveat in each.caveats)
            if move and move.changed and each.kind not in SWITCH_OF:
                yield each.kind, f"“{each.title}” was sized for the recorded deployment, and may differ here."
        yield from self._switched(changes.switches, changes.proposals)

    def including(self, changes: Changes, proposals: Sequence[Proposal]) -> Changes:
        """A recommendation becomes the option that does the same, and yields to one that does more."""
        for each in proposals:
            if self.is_option(each) and not covers(changes, each):
                changes = _with_option(changes, each)
        return replace(changes, proposals=tuple(each for each in proposals if not covers(changes, each)))

    def is_option(self, proposal: Proposal) -> bool:
        """Whether an option gives the very same costs here. Some recommendations are only a part of one."""
        if proposal not in self._whole:
            same, option = False, _with_option(Changes(), proposal)
            with suppress(InputError):
                edits = [edit for _, edit in self.edits(option) if isinstance(edit, Edit)]
                costs = self.predictor.costs
                same = bool(edits) and all(
                    np.array_equal(costs(edits, level).lags(), costs([proposal.edit], level).lags())
                    for level in Level
                )
            self._whole[proposal] = same
        return self._whole[proposal]

    def _plan_move(self, *asked: Any) -> Move | None:
        target = read_target(self.predictor.job.rules, *asked)
        return None if target == Target() else plan_move(self.predictor.job, self.work, target)

    def _find_switched(self, switches: frozenset[str], proposals: tuple[Proposal, ...]) -> list[Found]:
        return list(_switched(self.predictor, switches, proposals))


def covers(changes: Changes, proposal: Proposal) -> bool:
    """Whether an option already acts on what the recommendation would, so that both would count twice."""
    return SWITCH_OF.get(proposal.kind) in changes.switches or bool(proposal.weights and changes.to_precision)


def _with_option(changes: Changes, proposal: Proposal) -> Changes:
    if switch := SWITCH_OF.get(proposal.kind):
        return replace(changes, switches=changes.switches | {switch})
    return replace(changes, to_precision=proposal.weights or changes.to_precision)


def _switched(predictor: Predictor, switches: frozenset[str], others: Sequence[Proposal]) -> Iterator[Found]:
    job, timeline = predictor.job, predictor.job.timeline
    looped: Mask = np.zeros(len(timeline.ops), bool)
    removed: Mask = np.zeros(len(timeline.calls), bool)
    if "balance" in switches:
        yield from _balance(predictor)
    if "group_experts" in switches:
        loops = find_loops(job)
        looped, removed = marked(loops.ops, len(timeline.ops)), loops.calls
        yield (
            "group_experts",
            group_experts(job, loops) if len(loops.ops) else "There is no per-expert loop.",
        )
    if "fuse" in switches:
        chains = find_chains(job, looped)
        yield "fusion", fuse(job, chains) if chains else "No chain of kernels that could be fused repeats."
    if "overlap" in switches:
        exposed = exposed_transfers(timeline)
        yield (
            "overlap",
            overlap(job, exposed) if exposed.any() else "No layer has exposed transfers to overlap.",
        )
    if "remove_syncs" in switches:
        waits = find_waits(timeline).all
        removed = removed | waits
        yield "sync", remove_waits(job, waits) if waits.any() else "The host never waits for the device."
    if "cuda_graphs" in switches:
        masks = [each.removes for each in others if each.removes is not None]
        capture = plan_capture(job, np.logical_or.reduce([removed, *masks]))
        yield (
            "cuda_graph",
            capture_graphs(job, capture)
            if capture.calls.any()
            else "The model's layers have no eager launches to capture.",
        )


def _balance(predictor: Predictor) -> Iterator[Found]:
    window, matching = predictor.window, predictor.job.matching
    layer_run = find_layer_runs(window, matching)
    if (layer_run.layer_run != MISSING).any():
        yield "rebalance_experts", balance_experts(window, layer_run)
        yield "rebalance_sequences", balance_sequences(window, layer_run)
    elif window.timeline.ops.has(Trait.PEER_WAIT).any():
        yield "rebalance_experts", shorten_peer_waits(window, matching.collective == MISSING)
    else:
        yield "rebalance_experts", "Balance needs the layers of several ranks that collectives link."
