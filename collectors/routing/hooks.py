"""Records the routing of `transformers` MoE models, with hooks that last as long as the recording."""

import gc
import re
import sys
from collections.abc import Iterator
from functools import partial
from inspect import signature
from itertools import chain, compress, tee
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gpuscope.collectors.routing import note
from gpuscope.collectors.torch_names import compiled_wrappers

_LAYER = re.compile(r"\.(\d+)\.")
_ROUTER = "Llama4Router"
_CHOICES = ("top_k_index", "router_indices")
_ID_TYPES = (torch.int64, torch.int32)


class RoutingHooks:
    """Hooks go on the experts alone: any global hook makes a compiled model compile again."""

    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []

    def start(self) -> None:
        roots = _models()
        # Hooks would record nothing there, and taking them off again would make it compile again.
        compiled = [module for root in roots for module in root.modules() if _compiled(module)]
        taken = {id(inner) for module in compiled for inner in module.modules()}
        # The outermost model comes first, and claims the experts of those inside it.
        models = sorted((dict(model.named_modules()) for model in roots), key=len, reverse=True)
        for model, modules in enumerate(models):
            found = {name: each for name, each in modules.items() if _routes(each) and id(each) not in taken}
            layers = [int(number[1]) for name in found if (number := _LAYER.search(f".{name}"))]
            numbered = len(set(layers)) == len(found)
            for layer, module in zip(layers if numbered else range(len(found)), found.values(), strict=True):
                taken.add(id(module))
                self._handles.append(_hook(module, model, layer))

    def stop(self) -> None:
        while self._handles:
            self._handles.pop().remove()


def _hook(module: nn.Module, model: int, layer: int) -> RemovableHandle:
    # Partials of plain functions, so that a model can still be copied and pickled.
    if type(module).__name__ == _ROUTER:
        return module.register_forward_hook(partial(_after_router, model, layer))
    hook = partial(_before_experts, model, layer, _placement(module))
    return module.register_forward_pre_hook(hook, with_kwargs=True)


def _before_experts(
    model: int, layer: int, placement: list[int] | None, module: Any, args: Any, kwargs: dict[str, Any]
) -> None:
    choices = args[1] if len(args) > 1 else next((kwargs[key] for key in _CHOICES if key in kwargs), None)
    # Switch Transformers pass a one-hot mask, which has a third dimension.
    if isinstance(choices, Tensor) and choices.dtype in _ID_TYPES and choices.dim() <= 2:
        # LongCat's routers also choose among experts that do nothing, with ids past the real ones.
        experts = len(placement) if placement else getattr(module, "num_routed_experts", module.num_experts)
        note(model, choices, layer, experts, placement)


def _after_router(model: int, layer: int, module: Any, args: Any, output: Any) -> None:
    """Llama 4 hands its experts no ids, so they are taken from the router's logits."""
    if isinstance(output, tuple) and not torch.compiler.is_compiling():
        note(model, output[-1].detach().topk(module.top_k).indices, layer, module.num_experts)


def _placement(module: Any) -> list[int] | None:
    """With expert parallelism the ids stay global, `num_experts` is local, and each rank holds a run."""
    weights = next(module.parameters(), None)
    if not getattr(module, "_is_expert_parallel", False) or not hasattr(weights, "device_mesh"):
        return None
    sharded: Any = weights
    mesh = sharded.device_mesh
    ranks = torch.distributed.get_process_group_ranks(mesh.get_group(mesh.ndim - 1))
    return [rank for rank in ranks for _ in range(module.num_experts)]


def _routes(module: nn.Module) -> bool:
    if not _is_moe_class(kind := type(module)) or not hasattr(module, "num_experts"):
        return False
    # After `self` come the hidden states, and then the ids.
    return kind.__name__ == _ROUTER or len(signature(kind.forward).parameters) > 2


def _compiled(module: nn.Module) -> bool:
    own = vars(module)
    return bool(own.get("_compiled_call_impl")) or hasattr(own.get("forward"), "_torchdynamo_orig_callable")


def _is_moe_class(kind: type) -> bool:
    name = kind.__name__
    routed = name == _ROUTER or ("Expert" in name and "Shared" not in name)
    return routed and any(base.__module__.startswith("transformers") for base in kind.__mro__)


def _models() -> list[nn.Module]:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None or not any(map(_is_moe_class, _subclasses(nn.Module))):
        return []
    kinds = set(_subclasses(base)) | compiled_wrappers()
    built = set(vars(nn.Module()))  # a module whose constructor failed early has none of these
    return [each for each in _instances(kinds) if not built.isdisjoint(vars(each))]


def _instances(kinds: set[type]) -> list[Any]:
    """`gc.get_referrers` would compare every reference in the process with each of thousands of classes.

    It all runs in one call, because another thread's unfinished tuple fails while a list holds it.
    Testing `type` spares proxies the lookups of `isinstance`.
    """
    objects, same = tee(chain.from_iterable(map(gc.get_objects, [None])))
    return list(compress(objects, map(set(map(id, kinds)).__contains__, map(id, map(type, same)))))


def _subclasses(kind: type) -> Iterator[type]:
    child: type
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)
