"""Which engine answers, and what it says of itself. Only routes that it has are asked for."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gpuscope.collectors.engines.endpoints import Server, Unanswered
from gpuscope.deployment.engine import Setting
from gpuscope.errors import InputError

# The replies also hold keys, paths and addresses, so only these are kept.
_SGLANG_SETTINGS = """
    tp_size pp_size dp_size ep_size enable_dp_attention attn_dp_size attention_backend moe_a2a_backend
    moe_runner_backend deepep_mode device dtype quantization kv_cache_dtype page_size mem_fraction_static
    max_total_num_tokens context_length chunked_prefill_size max_prefill_tokens max_running_requests
    enable_mixed_chunk schedule_policy disable_radix_cache disable_overlap_schedule disable_cuda_graph
    disable_decode_cuda_graph disable_prefill_cuda_graph cuda_graph_max_bs_decode enable_torch_compile
    enable_two_batch_overlap enable_single_batch_overlap enable_eplb ep_num_redundant_experts enable_symm_mem
    enable_fused_qk_norm_rope disable_custom_all_reduce load_balance_method disaggregation_mode
    speculative_algorithm speculative_num_draft_tokens expert_distribution_recorder_mode
"""
_VLLM_SETTINGS = {
    "model_config": "dtype quantization max_model_len enforce_eager",
    "cache_config": """cache_dtype block_size gpu_memory_utilization enable_prefix_caching
        kv_cache_size_tokens""",
    "parallel_config": """tensor_parallel_size pipeline_parallel_size data_parallel_size is_moe_model
        enable_expert_parallel enable_eplb all2all_backend enable_dbo disable_custom_all_reduce""",
    "scheduler_config": "max_num_batched_tokens max_num_seqs enable_chunked_prefill async_scheduling",
    "kernel_config": "moe_backend",
    "device_config": "device",
    "speculative_config": "num_speculative_tokens",
    "kv_transfer_config": "kv_role",
}
_WORD = re.compile(r"[\w.+-]{1,99}")
_VLLM_OVERRIDES = frozenset({"max_iterations", "profiler_kwargs"})


@dataclass(frozen=True)
class Model:
    """As the server names it. None of this is stored."""

    name: str
    path: str  # a folder, or a name on the Hugging Face hub
    longest: int | None  # tokens in a request
    revision: str | None = None
    overrides: dict[str, Any] = field(default_factory=dict)  # of its config.json


@dataclass(frozen=True)
class Engine:
    name: str
    version: str | None
    model: Model
    settings: dict[str, Setting]
    ranks: int | None  # how many traces to expect
    told: dict[str, Any] = field(repr=False)  # its whole reply, secrets included
    # The fields that vLLM's /start_profile takes, and None if it has no such route.
    profile_fields: frozenset[str] | None = frozenset()
    info_route: str = "/server_info"

    def since(self, *release: int) -> bool:
        return _release(self.version) >= release


def identify(server: Server) -> Engine:
    try:
        cards = server.read("/v1/models").get("data")
    except Unanswered:
        raise
    except InputError:
        # vLLM's key guards only its /v1 routes, so without one it can still be recorded.
        if unnamed := _vllm(server, {}):
            return unnamed
        raise
    card = cards[0] if isinstance(cards, list) and cards and isinstance(cards[0], dict) else {}
    found = None
    if card.get("owned_by") == "sglang":
        found = _sglang(server, card)
    elif card.get("owned_by") == "vllm":
        found = _vllm(server, card)
    if found is None:
        cause = "it answers neither as vLLM nor as SGLang"
        raise InputError(
            server.url, cause, "Give the address of the engine itself, not of a router or proxy."
        )
    return found


def section(found: object, *keys: str) -> dict[str, Any]:
    """The object under these keys, or an empty one."""
    for key in keys:
        found = found.get(key) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else {}


def _sglang(server: Server, card: dict[str, Any]) -> Engine | None:
    # The second is the older name, which newer releases warn of.
    for route in ("/server_info", "/get_server_info"):
        if "tp_size" in (info := server.read(route)):
            return sglang_engine(info, card, route)
    return None


def sglang_engine(info: dict[str, Any], card: dict[str, Any], route: str = "/server_info") -> Engine:
    settings = _plain(info, _SGLANG_SETTINGS)
    # With data-parallel attention, the replicas share the tensor-parallel ranks.
    axes = ("tp_size", "pp_size", *(() if info.get("enable_dp_attention") else ("dp_size",)))
    overrides = {}
    with suppress(TypeError, ValueError, RecursionError):
        overrides = section(json.loads(info.get("json_model_override_args", "")))
    model = _model(card, info.get("model_path"), info.get("revision"), overrides)
    ranks = _product(settings, *axes)
    return Engine("sglang", _word(info.get("version")), model, settings, ranks, info, info_route=route)


def _vllm(server: Server, card: dict[str, Any]) -> Engine | None:
    if not (version := _word(server.read("/version").get("version"))):
        return None
    api = server.read("/openapi.json")
    routes = section(api, "paths")
    fields: frozenset[str] | None = None
    if not routes:
        fields = _VLLM_OVERRIDES if _release(version) >= (0, 33) else frozenset()
    elif "/start_profile" in routes:
        fields = frozenset(section(api, "components", "schemas", "StartProfileRequest", "properties"))
    # It has this route only with VLLM_SERVER_DEV_MODE=1.
    info = server.read("/server_info?config_format=json", 60) if "/server_info" in routes else {}
    return vllm_engine(version, section(info, "vllm_config"), card, fields)


def vllm_engine(
    version: str | None, config: dict[str, Any], card: dict[str, Any], fields: frozenset[str] | None = None
) -> Engine:
    settings = _plain(config, "optimization_level")
    settings |= _plain(
        {"attention_backend": section(config, "attention_config").get("backend")}, "attention_backend"
    )
    for part, names in _VLLM_SETTINGS.items():
        settings |= _plain(section(config, part), names)
    sizes = [f"{axis}_parallel_size" for axis in ("tensor", "pipeline", "data")]
    # Behind an outside balancer, each replica has an address of its own.
    alone = any(
        section(config, "parallel_config").get(f"data_parallel_{lb}_lb") for lb in ("external", "hybrid")
    )
    ranks = _product(settings, *sizes) if sizes[0] in settings and not alone else None
    about = section(config, "model_config")
    model = _model(card, about.get("hf_config_path"), about.get("revision"), section(about, "hf_overrides"))
    return Engine("vllm", version, model, settings, ranks, config, fields)


def _model(card: dict[str, Any], path: object, revision: object, overrides: dict[str, Any]) -> Model:
    longest = card.get("max_model_len")
    return Model(
        str(card.get("id")),
        str(path or card.get("root") or card.get("id") or ""),
        longest if type(longest) is int else None,
        _word(revision),
        overrides,
    )


def _plain(found: dict[str, Any], names: str) -> dict[str, Setting]:
    values = {name: found.get(name) for name in names.split()}
    return {
        name: value
        for name, value in values.items()
        if value is not None and (_word(value) or (isinstance(value, int | float) and abs(value) < 2**63))
    }


def _product(settings: dict[str, Setting], *names: str) -> int:
    product = 1
    for name in names:
        product *= size if type(size := settings.get(name)) is int and size > 0 else 1
    return product


def _word(value: object) -> str | None:
    return value if isinstance(value, str) and _WORD.fullmatch(value) else None


def _release(version: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version or "")[:3]))
