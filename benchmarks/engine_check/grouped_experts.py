"""SGLang's launcher, with one grouped product in place of its CPU path's loop over experts.

It runs in SGLang's Python. The scheduler's process imports it again, and so gets the same change.
"""

import runpy
import sys
from typing import Any

import torch
import torch.nn.functional as functional
from sglang.srt.layers.moe import fused_moe_native


def grouped(layer: Any, tokens: torch.Tensor, routes: Any, _config: Any) -> torch.Tensor:
    weights, experts, _ = routes
    order = experts.flatten().argsort()
    ends = experts.flatten().bincount(minlength=layer.num_experts).cumsum(0, dtype=torch.int32)
    both = functional.grouped_mm(tokens[order // experts.shape[1]], layer.w13_weight.mT, offs=ends)
    gate, up = both.chunk(2, -1)
    results = functional.grouped_mm(functional.silu(gate) * up, layer.w2_weight.mT, offs=ends)
    unsorted = torch.empty_like(results)
    unsorted[order] = results
    return (unsorted.view(*experts.shape, -1) * weights.unsqueeze(-1)).sum(1).to(tokens.dtype)


fused_moe_native.moe_forward_native = grouped

if __name__ == "__main__":
    # This folder's own modules must not hide the engine's.
    del sys.path[0]
    runpy.run_module("sglang.launch_server", run_name="__main__")
