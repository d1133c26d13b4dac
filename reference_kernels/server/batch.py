"""A step's chunks as tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpuscope.reference_kernels.server.scheduler import Chunk


@dataclass(frozen=True)
class Batch:
    """One row a token: first `decodes` tokens of different requests, then the prompts' chunks."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    decodes: int
    decode_context: int
    prefills: list[tuple[int, int, int]]  # slot, start, end
    sampled: Tensor | None  # the rows that yield a token; None for all
    fixed: bool = False  # no shape may depend on the routing
    in_slot_order: bool = False  # the decodes hold slots 0, 1, 2 and so on


def token_table(chunks: list[Chunk], rows: int, spare_slot: int) -> Tensor:
    """Tokens, positions and slots, `[3, rows]` or longer, on the host. Padding goes to the spare slot."""
    table = [
        (chunk.sequence.tokens[position], position, chunk.sequence.slot)
        for chunk in chunks
        for position in range(chunk.start, chunk.end)
    ]
    table += [(0, 0, spare_slot)] * (rows - len(table))
    return torch.tensor(list(zip(*table, strict=True)))


def make_batch(chunks: list[Chunk], spare_slot: int, device: torch.device) -> Batch:
    """With no chunks, one token of padding: the rank must still serve its experts to the others."""
    tokens, positions, slots = token_table(chunks, 1, spare_slot).to(device)
    prefills = [
        (chunk.sequence.slot, chunk.start, chunk.end) for chunk in chunks if not chunk.sequence.decoding
    ]
    decodes = len(chunks) - len(prefills) if chunks else 1
    context = max((chunk.end for chunk in chunks if chunk.sequence.decoding), default=1)
    if chunks and not prefills:
        return Batch(tokens, positions, slots, decodes, context, [], None)
    rows, end = [], 0
    for chunk in chunks:
        end += len(chunk)
        if chunk.samples:
            rows.append(end - 1)
    sampled = torch.tensor(rows, dtype=torch.int64, device=device)
    return Batch(tokens, positions, slots, decodes, context, prefills, sampled)
