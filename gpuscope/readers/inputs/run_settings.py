"""What the settings in a run.json mean: those of `record --server`, and the reference server's."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from gpuscope.deployment.deployment import Deployment
from gpuscope.deployment.engine import Engine, Setting
from gpuscope.deployment.facts import Fact, Source, stated
from gpuscope.deployment.parallel import MOST_GPUS, Parallel
from gpuscope.deployment.precision import FP8, PRECISIONS, Precision

# SGLang and TensorRT-LLM import vLLM's layers, so vLLM comes last.
_PACKAGES = {"sglang": "sglang", "trtllm": "tensorrt_llm", "vllm": "vllm"}
_RECORDERS_OWN = (
    "steps",
    "warmup",
    "nvml",
    "seconds",
    "stacks",
    "shapes",
    "load",
    "input_tokens",
    "output_tokens",
)
# Other methods, such as compressed-tensors and awq, leave the width to the checkpoint.
_FORMAT_WORDS = {
    "fp4": "fp4",
    "w4a": "int4",
    "fp8": "fp8",
    "int8": "int8",
    "bf16": "bf16",
    "bfloat16": "bf16",
}
# Another program's run.json lacks these keys, or has something else under them.
FOREIGN = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)


@dataclass(frozen=True)
class Workload:
    """The reference server's mean request, and its scheduler's limits."""

    input_tokens: float
    output_tokens: float
    chunk_tokens: int  # 0 unless prefill is chunked
    max_batch: int
    prefill_tokens: int


def deployment_in(run: dict[str, Any]) -> Deployment:
    settings, environment = {key: _whole(each) for key, each in run["settings"].items()}, run["environment"]
    found = Deployment(engine=_engine(settings, environment))
    if (name := environment.get("engine")) in ("sglang", "vllm"):
        cache, layout = (
            ("kv_cache_dtype", sglang_layout) if name == "sglang" else ("cache_dtype", _vllm_layout)
        )
        found = replace(
            found,
            weights=stated(named_precision(settings.get("quantization")), Source.RUN),
            cache=stated(named_precision(settings.get(cache)), Source.RUN),
        )
        with suppress(*FOREIGN):
            found = replace(found, parallel=Fact(layout(settings), Source.RUN))
    with suppress(*FOREIGN):
        found = found.over(_reference_server(run))
    return found


def workload_in(run: dict[str, Any]) -> Workload | None:
    with suppress(*FOREIGN):
        settings, summary = run["settings"], run["summary"]
        prompt, output = (
            summary[f"{end}_tokens"] / max(summary["requests"], 1) for end in ("input", "output")
        )
        chunk, *limits = (int(settings[name]) for name in ("chunk_tokens", "max_batch", "prefill_tokens"))
        if all(1 <= each <= 1e7 for each in (prompt, output, chunk, *limits)):
            return Workload(prompt, output, chunk if settings["schedule"] == "chunked" else 0, *limits)
    return None


def _whole(setting: Any) -> Any:
    """Some tools write 8 as 8.0."""
    return int(setting) if isinstance(setting, float) and setting.is_integer() else setting


def _engine(settings: dict[str, Any], environment: dict[str, Any]) -> Fact[Engine]:
    versions = {name: environment.get(package) for name, package in _PACKAGES.items()}
    versions = {name: version for name, version in versions.items() if isinstance(version, str)}
    if isinstance(name := environment.get("engine"), str) and name in _PACKAGES:
        own = {k: v for k, v in settings.items() if k not in _RECORDERS_OWN and isinstance(v, Setting)}
        return Fact(Engine(name, versions.get(name), own), Source.RUN)
    # A program that imports an engine may only be calling its kernels.
    return stated(next((Engine(*each) for each in versions.items()), None), Source.GUESS)


def named_precision(setting: object) -> Precision | None:
    return next((PRECISIONS[name] for word, name in _FORMAT_WORDS.items() if word in str(setting)), None)


def sglang_layout(settings: dict[str, Any]) -> Parallel:
    """Its tp_size counts a stage's GPUs. Without data-parallel attention, dp_size counts whole workers."""
    dp = settings.get("attn_dp_size", 1)
    if dp == 1 and settings.get("enable_dp_attention"):
        # Older releases count attention's groups in dp_size. Newer ones reset that to 1.
        dp = settings["dp_size"]
        if dp == 1:
            raise ValueError("attention's groups were not recorded")
    tp, left = divmod(settings["tp_size"], dp)
    layout = Parallel(tp, dp, settings.get("ep_size", 1), settings.get("pp_size", 1))
    if left or layout.gpus > MOST_GPUS:
        raise ValueError("no worker has these sizes")
    return layout


def _vllm_layout(settings: dict[str, Any]) -> Parallel:
    """An MoE model's data-parallel ranks share its experts, and are one worker. A dense model's are not."""
    tp, dp, pp = (settings[f"{axis}_parallel_size"] for axis in ("tensor", "data", "pipeline"))
    dp = 1 if settings.get("is_moe_model") is False else dp
    layout = Parallel(tp, dp, tp * dp if settings["enable_expert_parallel"] else 1, pp)
    if layout.gpus > MOST_GPUS:
        raise ValueError("no worker has these sizes")
    return layout


def _reference_server(run: dict[str, Any]) -> Deployment:
    from gpuscope.readers.inputs.configs import from_run

    model = from_run(run["model"], run["settings"]["dtype"])
    if run["settings"].get("fp8"):
        model = replace(model, precisions=replace(model.precisions, experts=FP8, inputs=FP8))
    # Ranks that each hold every expert are workers of their own. Pools may differ, and then none speaks.
    sizes = {len(pool["ranks"]) if pool["expert_parallel"] else 1 for pool in run.get("pools", ())}
    layout = Parallel(dp=max(sizes), ep=max(sizes)) if len(sizes) == 1 else None
    return replace(Deployment.of_model(model, Source.RUN), parallel=stated(layout, Source.RUN))
