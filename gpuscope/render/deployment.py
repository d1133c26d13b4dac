"""What was deployed, in one line."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import RenderableType

from gpuscope.render.terminal import shorten, text

ENGINE_TITLES = {"vllm": "vLLM", "sglang": "SGLang", "trtllm": "TensorRT-LLM", "pytorch": "PyTorch"}


def deployed(deployment: Mapping[str, Any]) -> Iterator[RenderableType]:
    parts = deployment_facts(deployment)
    # A report already names the device.
    if parts and parts != [deployment["gpu"]]:
        yield text(f"Deployment: {', '.join(parts)}", "dim")


def deployment_facts(deployment: Mapping[str, Any]) -> list[str]:
    engine, version, model = (deployment[key] for key in ("engine", "engine_version", "model"))
    weights, cache = deployment["precision"], deployment["kv_precision"]
    words = {
        "engine": engine and f"{ENGINE_TITLES[engine]} {shorten(version or '', 24)}".strip(),
        "model": model and f"{parameter_count(model['parameters'])} parameters",
        "precision": weights,
        "kv_precision": cache and cache != weights and f"{cache} cache",
        "parallel": deployment["parallel"],
        "gpu": deployment["gpu"],
        "context": (context := deployment["context"]) and f"contexts of {context:,}",
    }
    guessed = {key for key, source in deployment["sources"].items() if source == "guess"}
    return [each + " (a guess)" * (key in guessed) for key, each in words.items() if each]


def parameter_count(count: int) -> str:
    return f"{count / 1e9:,.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M"
