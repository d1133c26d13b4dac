"""Sorts the kernels in which ranks meet into sequences that come in the same order on each rank."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpuscope.analysis.arrays import at, groups, median, row_of
from gpuscope.analysis.pairing import Coupling
from gpuscope.analysis.timeline import Timeline
from gpuscope.rules import Role, Trait
from gpuscope.trace import MISSING, Ints

# RCCL has one generic kernel for everything.
_MAY_SEND = ("send_recv", "generic")


@dataclass(frozen=True, eq=False)
class Channel:
    sequences: list[Ints]  # one a rank; a sender's comes before its receiver's
    coupling: Coupling
    numbered: bool = False  # the messages' sequence numbers count its collectives
    one_group: bool = True  # else only the kernels' names are alike, and several groups may be among them


def find_channels(timeline: Timeline) -> list[Channel]:
    """Those that tell most about clocks come first."""
    ops, messages = timeline.ops, timeline.messages
    rows = np.flatnonzero(
        (ops.plays(Role.COMMUNICATION) & ~ops.has(Trait.ONE_SIDED)) | ops.has(Trait.EXCHANGES)
    )
    message = row_of(messages.op, rows)
    columns = [at(c, message) for c in (messages.group, messages.members, messages.peer, messages.collective)]
    parts: dict[tuple[Coupling, Hashable], dict[tuple[bool, int], list[Ints]]] = defaultdict(
        lambda: defaultdict(list)
    )
    named_groups = set()
    for each in groups(ops.rank[rows], ops.name[rows], *columns):
        rank, kernel = int(ops.rank[rows[each[0]]]), timeline.kernel(rows[each[0]])
        group, members, peer, collective = (int(column[each[0]]) for column in columns)
        recorded = timeline.text(collective) or ""
        receives = peer != MISSING and "recv" in recorded
        key: tuple[Coupling, Hashable]
        if Trait.EXCHANGES in kernel.traits:
            key = Coupling.FUSED, kernel.role
        elif peer != MISSING:
            key = Coupling.SEND, (group, *((peer, rank) if receives else (rank, peer)))
        else:
            coupling = Coupling.ROOTED if kernel.collective in ("broadcast", "reduce") else Coupling.TOGETHER
            coupling = Coupling.EITHER_WAY if recorded in ("send", "recv") else coupling
            kind = kernel.library, kernel.collective, Trait.PEER_WAIT in kernel.traits
            key = coupling, kind if group == MISSING else (group, members)
            if group != MISSING:
                named_groups.add(key)
        parts[key][receives, rank].append(rows[each])

    channels: list[Channel] = []
    for key, ranks in parts.items():
        sequences = [np.sort(np.concatenate(pieces)) for _, pieces in sorted(ranks.items())]
        coupling, grouped = key[0], key in named_groups
        if len(sequences) < 2:
            continue
        sends = not grouped and timeline.kernel(sequences[0][0]).collective in _MAY_SEND
        if coupling == Coupling.TOGETHER and sends and _outside_layers(timeline, sequences[0]):
            coupling = Coupling.EITHER_WAY
        stages = list(_between_stages(timeline, sequences)) if coupling == Coupling.EITHER_WAY else []
        numbered = grouped and coupling != Coupling.EITHER_WAY  # each rank counts its own sends
        channels += stages or [Channel(sequences, coupling, numbered, grouped or coupling == Coupling.SEND)]

    def weight(channel: Channel) -> int:
        """Sends tell about clocks only where one side waits."""
        if channel.coupling < Coupling.SEND:
            return len(channel.sequences[0])
        return max(median(ops.duration[rows]) for rows in channel.sequences)

    return sorted(_by_stage(timeline, channels), key=lambda channel: (channel.coupling, -weight(channel)))


def _by_stage(timeline: Timeline, channels: list[Channel]) -> Iterator[Channel]:
    """A pipeline's stages run the same kernels in the same rhythm, but each in a group of its own."""
    rank, stage = timeline.ops.rank, dict.fromkeys(timeline.processes, 0)
    links = [
        (int(rank[each.sequences[0][0]]), int(rank[each.sequences[1][0]]))
        for each in channels
        if each.coupling == Coupling.SEND and _outside_layers(timeline, each.sequences[0])
    ]
    for sender, receiver in sorted(link for link in links if link[0] < link[1]):
        stage[receiver] = stage[sender] + 1
    for channel in channels:
        if channel.one_group or channel.coupling >= Coupling.SEND:
            yield channel
            continue
        for each in groups(np.array([stage[rank[rows[0]]] for rows in channel.sequences])):
            yield replace(channel, sequences=[channel.sequences[place] for place in each])


def _outside_layers(timeline: Timeline, rows: Ints) -> bool:
    """A pipeline sends between two passes. An all-to-all made of sends comes in each layer."""
    layers = timeline.steps.layers[timeline.steps.rank == timeline.ops.rank[rows[0]]]
    return median(layers) > 1 and len(np.unique(_places(timeline, rows)[0])) <= len(layers) + 1


def _places(timeline: Timeline, rows: Ints) -> tuple[Ints, int]:
    """How many attention kernels were launched before each of one rank's ops, and how many in all."""
    ops = timeline.ops
    attention = np.sort(ops.order[(ops.rank == ops.rank[rows[0]]) & ops.plays(Role.ATTENTION)])
    return np.searchsorted(attention, ops.order[rows]), len(attention)


def _between_stages(timeline: Timeline, sequences: list[Ints]) -> Iterator[Channel]:
    """Sends that name no peer. A stage receives before its layers, and then sends to a higher rank."""
    ops, sends, receives = timeline.ops, [], []
    for rows in sequences:
        rows = rows[np.argsort(ops.order[rows])]
        place, last = _places(timeline, rows)
        before, after = int((place == 0).sum()), int((place == last).sum())
        if not last or not before + after or len(rows) % (before + after):
            return
        receiving = np.arange(len(rows)) % (before + after) < before
        sends += [(rows[~receiving], after)] * bool(after)
        receives += [(rows[receiving], before)] * bool(before)
    pairs = list(zip(sends, receives, strict=False))
    if len(sends) == len(receives) and all(
        sent == received and ops.rank[sender[0]] < ops.rank[receiver[0]]
        for (sender, sent), (receiver, received) in pairs
    ):
        yield from (Channel([sender, receiver], Coupling.SEND) for (sender, _), (receiver, _) in pairs)
