"""The command line's options as a page's fields. One name serves as keyword, URL parameter and flag."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from gpuscope.deployment.engine import SERVING_ENGINES
from gpuscope.deployment.precision import PRECISIONS
from gpuscope.serving.planner.layouts import KINDS


@dataclass(frozen=True)
class Field:
    name: str
    label: str
    kind: Literal["integer", "number", "integers", "numbers", "text", "choice", "flag", "file", "files"]
    hint: str = ""
    choices: tuple[str, ...] = ()

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")


DEPLOYMENT = (
    Field("config", "Model config", "file"),
    Field("gpu", "GPU", "text", "H100"),
    Field("engine", "Engine", "choice", choices=tuple(SERVING_ENGINES)),
    Field("parallel", "Layout", "text", "tp8ep8"),
    Field("precision", "Weights", "choice", choices=tuple(PRECISIONS)),
    Field("kv_precision", "KV cache precision", "choice", choices=tuple(PRECISIONS)),
    Field("context", "Mean context", "integer", "tokens"),
)

EAGER = Field("eager", "Eager trace", "file")
CORRECTIONS = (*DEPLOYMENT, EAGER)

TARGET = (
    Field("to_batch", "New batch", "integer", "requests"),
    Field("to_context", "New context", "integer", "tokens"),
    Field(
        "to_precision",
        "New weights",
        "choice",
        choices=("bf16", "fp8", "fp8-experts", "int8", "fp4", "fp4-experts", "int4", "int4-experts"),
    ),
    Field("to_parallel", "New layout", "text", "tp4ep4"),
    Field("to_gpu", "New GPU", "text", "B200"),
)

PLAN = (
    Field("ttft_ms", "First token within (ms)", "number"),
    Field("tpot_ms", "Each token within (ms)", "number"),
    Field("gpus", "GPUs", "integer"),
    Field("link_gbps", "Link between workers (GB/s)", "number"),
    Field("input_tokens", "Prompt tokens", "integer"),
    Field("output_tokens", "Output tokens", "integer"),
    Field("length_spread", "Spread of lengths", "number", "0 for fixed"),
    Field("arrivals", "Request log", "file"),
    Field("prefix_hit", "Cached share of prompts", "number", "0 to 1"),
    Field("accept_length", "Accepted tokens a step", "number", "no drafts"),
    Field("draft_tokens", "Drafted tokens a step", "integer", "no drafts"),
    Field("concurrency", "Clients", "integers", "like 8,64"),
    Field("rate", "Requests a second", "numbers", "like 20"),
    Field("fewest_gpus", "Find the fewest GPUs", "flag"),
    Field("price", "Price of a GPU hour", "number", "like 2.5"),
    Field("workers", "Workers", "text", "like 2xtp8ep8"),
    Field("prefill_workers", "Prefill workers", "text", "like 1xtp4"),
    Field("layout", "Kind of layout", "choice", choices=KINDS),
    Field("worker_gpus", "Worker sizes", "integers", "like 2,4"),
    Field("chunk_tokens", "Chunk sizes", "integers", "like 512,2048"),
    Field("max_batch", "Batch limit", "integer"),
    Field("benchmarks", "Benchmark results", "files"),
    Field("measured_gpus", "GPUs that were measured", "integer"),
    Field("kv_tokens", "Measured KV cache (tokens)", "integer"),
    Field("interference", "Sharing result", "file"),
    Field("seed", "Seed", "integer", "0"),
)

FIELDS: Mapping[str, Field] = {field.name: field for field in (*CORRECTIONS, *TARGET, *PLAN)}
