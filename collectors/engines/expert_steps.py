"""Gives SGLang's expert counts, which have no times, to the steps of its traces."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpuscope.collectors.engines.identity import Engine
from gpuscope.collectors.side_tables import write_table
from gpuscope.deployment.parallel import Parallel
from gpuscope.readers.inputs.run_settings import sglang_layout
from gpuscope.trace import Ints, Trace

_COLUMNS = {"time_ns": "int64", "layer": "int32", "tokens": "int32[]"}
_DRAFT_PASSES = 16  # in a row at most, each of which leaves a row of zeros
_MOST_PADDING = 2  # times a batch's tokens, for a CUDA graph's next size


@dataclass(frozen=True)
class Routed:
    rank: int  # whose table holds the counts of all ranks
    starts: Ints  # of its steps
    counts: Ints  # [steps, layers, experts]
    owners: list[int] | None  # the rank that holds each expert

    def save(self, folder: Path) -> None:
        steps, layers = np.nonzero(self.counts.any(axis=2))
        rows = [
            {"time_ns": int(self.starts[step]), "layer": int(layer), "tokens": self.counts[step, layer]}
            for step, layer in zip(steps, layers, strict=True)
        ]
        placement = dict.fromkeys(np.unique(layers).tolist(), self.owners) if self.owners else {}
        write_table(folder, self.rank, "routing", _COLUMNS, rows, placement=placement)


def routed_steps(counts: Ints, files: Sequence[Path], engine: Engine, top_k: int) -> Routed | None:
    """None if the server was idle. Raises ValueError."""
    from gpuscope import readers

    if not counts.any():
        return None
    if (
        len(counts) == engine.told.get("expert_distribution_recorder_buffer_size")
        and counts[-_DRAFT_PASSES:].any()
    ):
        raise ValueError("its buffer ran over. Record fewer steps, or raise the recorder's buffer size")
    layout = sglang_layout(engine.settings)
    job, traces = readers.read_job(files, False)
    marks = [_marks(trace) for trace in traces]
    if layout.dp > 1 and (len(marks) != layout.gpus or len({len(starts) for starts, _ in marks}) > 1):
        raise ValueError("data-parallel attention needs the same steps from every rank")
    starts, own = marks[0]
    tokens = np.array([tokens for _, tokens in marks] if layout.dp > 1 else [own])
    # The dump sums the ranks' counts. Without an all-to-all, each of them routes every token.
    copies = layout.gpus if engine.settings.get("moe_a2a_backend", "none") == "none" else 1
    counts = counts[counts.any(axis=(1, 2))]
    if (counts % copies).any():
        raise ValueError("the ranks did not count alike")
    counts = counts // copies
    least = tokens.sum(axis=0) * layout.dp // len(tokens)
    most = _MOST_PADDING * np.maximum(tokens.max(axis=0), layout.tp) * layout.dp
    busy = least > 0
    first = first_pass(counts.sum(axis=2).max(axis=1) / top_k, least[busy], most[busy])
    member = job.members[0]
    rank = member.rank if member.claim.rank is None else member.claim.rank
    kept = counts[first : first + busy.sum()]
    return Routed(rank, starts[busy], kept, _owners(engine, layout, counts.shape[2]))


def first_pass(routed: np.typing.NDArray[np.float64], least: Ints, most: Ints) -> int:
    """Where the traced steps begin among the passes, by their tokens. The recorder starts just before the
    profiler, so of equally good places it is the first."""
    if 0 < len(least) <= len(routed):
        windows = sliding_window_view(routed, len(least))
        fits = ((windows >= least) & (windows <= most)).all(axis=1)
        if fits.any():
            return int(np.where(fits, (windows - least).sum(axis=1), np.inf).argmin())
    raise ValueError("the counts do not match the tokens of the trace's steps")


def _marks(trace: Trace) -> tuple[Ints, Ints]:
    """The start and the tokens of each pass through the target model."""
    from gpuscope.analysis.arrays import named
    from gpuscope.analysis.marks import parse_mark
    from gpuscope.analysis.timeline import Phase

    spans = trace.spans.take(named(trace.strings, trace.spans.name, r"^step\["))
    found, end = [], 0
    for row in range(len(spans)):
        batch = parse_mark(trace.strings[spans.name[row]])
        if spans.start[row] >= end and batch.phase != Phase.DRAFT:
            found.append((spans.start[row], batch.tokens or 0))
            end = spans.end[row]
    starts, tokens = np.array(found, np.int64).reshape(-1, 2).T
    return starts, tokens


def _owners(engine: Engine, layout: Parallel, experts: int) -> list[int] | None:
    in_order = engine.told.get("init_expert_location", "trivial") == "trivial"
    spread = 1 < layout.ep == layout.gpus and experts % layout.ep == 0
    if not (in_order and spread) or engine.settings.get("ep_num_redundant_experts"):
        return None
    return [expert * layout.ep // experts for expert in range(experts)]
