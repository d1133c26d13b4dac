"""Counts the tokens that each expert is given, without making the host wait for the device."""

import logging
import operator
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from gpuscope.collectors import routing
from gpuscope.collectors.side_tables import write_table
from gpuscope.side_format import MOST_EXPERTS, MOST_LAYERS

# A copy is one launch and counting is several, so choices are copied until they fill this much.
_MOST_COPIED_BYTES = 64 * 2**20
_MOST_CALLS = 200_000
_COLUMNS = {"time_ns": "int64", "layer": "int32", "tokens": "int32[]"}

_log = logging.getLogger("gpuscope")


@dataclass(frozen=True)
class _Layer:
    experts: int
    placement: list[int] | None
    order: list[int] | None


class RoutingLog:
    def __init__(self) -> None:
        self._layers: dict[tuple[int, int], _Layer] = {}  # by model and layer
        self._calls: list[tuple[int, tuple[int, int], Tensor, bool]] = []
        self._copied_bytes = 0
        self._complained = False

    def start(self) -> None:
        routing.open_log = self

    def stop(self) -> None:
        if routing.open_log is self:
            routing.open_log = None

    def add(
        self,
        model: int,
        choices: Tensor,
        layer: int,
        experts: int,
        placement: Sequence[int] | None,
        order: Sequence[int] | None,
    ) -> None:
        now, key = time.time_ns(), (model, operator.index(layer))
        if not isinstance(choices, Tensor) or choices.is_floating_point() or choices.dtype == torch.bool:
            raise ValueError("choices must be a tensor of expert ids")
        if choices.is_meta or (choices.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        if key not in self._layers:
            self._layers[key] = _checked(key[1], operator.index(experts), placement, order)
        if experts != self._layers[key].experts:
            raise ValueError(f"layer {layer} had {self._layers[key].experts} experts, and now has {experts}")
        if len(self._calls) >= _MOST_CALLS:
            raise ValueError(f"only the first {_MOST_CALLS:,} calls are kept")
        # The caller may reuse its tensor, so a reference would not do.
        copy = self._copied_bytes + choices.nbytes <= _MOST_COPIED_BYTES
        self._copied_bytes += copy * choices.nbytes
        self._calls.append((now, key, choices.clone() if copy else _count(choices, experts), copy))

    def complain(self, cause: str) -> None:
        if not self._complained:
            self._complained = True
            _log.warning("gpuscope: some expert routing is not recorded: %s.", cause)

    def save(self, folder: Path, rank: int) -> None:
        calls, self._calls = self._calls, []
        # A program that reports its own routing has said all of it.
        calls = [call for call in calls if call[1][0] == routing.BY_HAND] or calls
        if not calls:
            return
        for device in {tensor.device for _, _, tensor, _ in calls if tensor.is_cuda}:
            torch.cuda.synchronize(device)  # they may have been filled on any stream
        numbers = _number_layers(list(dict.fromkeys(key for _, key, _, _ in calls)))
        rows = [
            {"time_ns": now, "layer": numbers[key], "tokens": _tokens(tensor, copy, self._layers[key])}
            for now, key, tensor, copy in calls
        ]
        placement = {numbers[key]: ranks for key in numbers if (ranks := self._layers[key].placement)}
        write_table(folder, rank, "routing", _COLUMNS, rows, placement=placement)


def _checked(
    layer: int, experts: int, placement: Sequence[int] | None, order: Sequence[int] | None
) -> _Layer:
    if not (0 <= layer < MOST_LAYERS and 0 < experts <= MOST_EXPERTS):
        raise ValueError(f"layer {layer} with {experts} experts is out of range")
    if any(isinstance(each, Tensor) and not each.is_cpu for each in (placement, order)):
        raise ValueError("placement and order must be on the host, as reading them would wait for the GPU")
    ranks, ids = (None if each is None else list(map(operator.index, each)) for each in (placement, order))
    if ranks is not None and (len(ranks) != experts or min(ranks) < 0):
        raise ValueError(f"placement must give a rank for each of the {experts} experts")
    if ids is not None and sorted(ids) != list(range(experts)):
        raise ValueError(f"order must name each of the {experts} experts once")
    return _Layer(experts, ranks, ids)


def _count(choices: Tensor, experts: int) -> Tensor:
    # `bincount` waits for the device, and an id out of range would end `scatter_add_` in an assert.
    bins = choices.reshape(-1).long().clamp(-1, experts).add_(1)
    counts = torch.zeros(experts + 2, dtype=torch.int32, device=choices.device)
    return counts.scatter_add_(0, bins, counts.new_ones(1).expand(len(bins)))[1:-1]


def _tokens(tensor: Tensor, is_choices: bool, layer: _Layer) -> list[int]:
    counts = _count(tensor.cpu(), layer.experts) if is_choices else tensor.cpu()
    tokens: list[int] = counts.tolist()
    return [each for _, each in sorted(zip(layer.order, tokens, strict=True))] if layer.order else tokens


def _number_layers(keys: list[tuple[int, int]]) -> dict[tuple[int, int], int]:
    """The first model to run keeps its numbers, and each other one follows on."""
    numbers: dict[tuple[int, int], int] = {}
    for model in dict.fromkeys(model for model, _ in keys):
        first = max(numbers.values(), default=-1) + 1
        numbers |= {key: first + key[1] for key in keys if key[0] == model}
    return numbers
