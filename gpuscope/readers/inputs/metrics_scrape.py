"""One reading of an engine's metrics, as numbers under names that both engines share. No label is kept."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prometheus_client.samples import Sample

ROLES = ("prefill", "decode")
# SGLang's `decode_moments`: sums over steps of 1, b, t, b², bt and the tokens made, with t in microseconds.
MOMENTS = tuple(f"decode.{name}" for name in ("steps", "b", "us", "bb", "b_us", "tokens"))
LARGEST = 1e30

_HISTOGRAMS = {
    "vllm:request_prompt_tokens": "input",
    "vllm:request_generation_tokens": "output",
    "vllm:request_prefill_kv_computed_tokens": "computed",
    "vllm:time_to_first_token_seconds": "ttft",
    "vllm:request_time_per_output_token_seconds": "tpot",
    "vllm:inter_token_latency_seconds": "itl",
    "vllm:request_queue_time_seconds": "queue",
    "vllm:request_prefill_time_seconds": "prefill",
    "sglang:time_to_first_token_seconds": "ttft",
    "sglang:request_time_per_output_token_seconds": "tpot",
    "sglang:inter_token_latency_seconds": "itl",
    "sglang:queue_time_seconds": "queue",
    "sglang:uncached_prompt_tokens_histogram": "computed",
}
_TOTALS = {
    **{f"{name}_{part}": f"{ours}.{part}" for name, ours in _HISTOGRAMS.items() for part in ("sum", "count")},
    **{f"{name}_bucket": ours for name, ours in _HISTOGRAMS.items()},
    "vllm:iteration_tokens_total_count": "iterations",
    "vllm:prompt_tokens_total": "prompt_tokens",
    "vllm:generation_tokens_total": "generated_tokens",
    "vllm:num_preemptions_total": "preemptions",
    # Some releases have these three counters and no histogram of lengths.
    "sglang:num_requests_total": "input.count",
    "sglang:prompt_tokens_total": "input.sum",
    "sglang:generation_tokens_total": "output.sum",
    "sglang:prompt_tokens_histogram_bucket": "input",
    "sglang:generation_tokens_histogram_bucket": "output",
    "sglang:num_retracted_requests_total": "preemptions",
    # It shows a restart even where no request has come.
    "sglang:scheduler_process_cpu_seconds_total": "cpu_seconds",
}
_LEVELS = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:kv_cache_usage_perc": "kv_usage",
    "vllm:gpu_cache_usage_perc": "kv_usage",
    "sglang:num_running_reqs": "running",
    "sglang:num_queue_reqs": "waiting",
    "sglang:token_usage": "kv_usage",
    "sglang:max_total_num_tokens": "kv_capacity",
}
_LOADS = {
    "num_running_reqs": "running",
    "num_waiting_reqs": "waiting",
    "token_usage": "kv_usage",
    "max_total_num_tokens": "kv_capacity",
    "max_running_requests": "max_running",
}
_CALLS = ("http_requests_total", "sglang:http_responses_total")
_CACHE, _STARTED = "vllm:cache_config_info", "process_start_time_seconds"
_WANTED = (*_TOTALS, *_LEVELS, *_CALLS, _CACHE, _STARTED)


@dataclass(frozen=True)
class Scrape:
    engine: str
    totals: dict[str, float] = field(default_factory=dict)  # they only grow; a bucket is "ttft<=0.1"
    levels: dict[str, float] = field(default_factory=dict)
    role: str | None = None
    started: float | None = None

    def joined(self, other: "Scrape") -> "Scrape":
        totals, levels = self.totals | other.totals, self.levels | other.levels
        return Scrape(self.engine, totals, levels, self.role or other.role, self.started or other.started)


def is_amount(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < LARGEST


def parse_metrics(text: str) -> Scrape | None:
    """The text of /metrics. None if it is neither engine's. Raises ValueError if it cannot be used."""
    from prometheus_client.parser import text_string_to_metric_families  # it brings a web server

    lines = "\n".join(line for line in map(str.strip, text.split("\n")) if line.startswith(_WANTED))
    try:
        samples = [sample for family in text_string_to_metric_families(lines) for sample in family.samples]
    except (ValueError, IndexError, OverflowError):
        raise ValueError("a line is not in Prometheus's text format") from None
    engines = {sample.name.partition(":")[0] for sample in samples if ":" in sample.name}
    if not engines:
        return None
    servers = {(each.labels.get("instance"), each.labels["model_name"]) for each in samples if _named(each)}
    if len(engines) > 1 or len(servers) > 1:
        raise ValueError("it mixes the metrics of several servers or models")
    if len({(each.name, *sorted(each.labels.items())) for each in samples}) < len(samples):
        raise ValueError("it holds several scrapes")
    totals: dict[str, float] = defaultdict(float)
    levels: dict[str, dict[str, float]] = defaultdict(dict)
    for name, labels, value, *_ in _once_a_replica(samples):
        replica = labels.get("dp_rank", labels.get("engine", ""))
        if name in _TOTALS:
            bound = f"<={float(labels.get('le', 'inf'))}" * name.endswith("_bucket")
            totals[_TOTALS[name] + bound] += value
        elif name in _LEVELS:
            levels[_LEVELS[name]][replica] = value
        elif name == _CACHE:
            levels["kv_capacity"] |= _capacity(labels, replica)
        elif name in _CALLS and _is_profile_call(labels):
            totals["profile_calls"] += value
    if "sglang" in engines and "input.count" in totals:
        totals["output.count"] = totals["input.count"]
    role = next((kind for each in samples if (kind := each.labels.get("engine_type")) in ROLES), None)
    started = next((each.value for each in samples if each.name == _STARTED and is_amount(each.value)), None)
    return Scrape(engines.pop(), dict(totals), _over_replicas(levels), role, started)


def parse_loads(reply: Mapping[str, Any]) -> Scrape | None:
    """SGLang's /v1/loads, which has an entry for each data-parallel rank. None if it is not that."""
    loads = reply.get("loads")
    if not isinstance(loads, list) or not loads or not all(isinstance(load, dict) for load in loads):
        return None
    totals: dict[str, float] = defaultdict(float)
    levels: dict[str, dict[str, float]] = defaultdict(dict)
    role = None
    for replica, load in enumerate(loads):
        prefill = [load.get("total_prefill_busy_us"), load.get("total_prefill_uncached_tokens")]
        for names, values in (
            (MOMENTS, load.get("decode_moments")),
            (("prefill.us", "prefill.tokens"), prefill),
        ):
            if isinstance(values, list) and len(values) == len(names) and all(map(is_amount, values)):
                for name, value in zip(names, values, strict=True):
                    totals[name] += value
        for theirs, ours in _LOADS.items():
            if is_amount(load.get(theirs)):
                levels[ours][str(replica)] = load[theirs]
        if isinstance(split := load.get("disaggregation"), dict) and split.get("mode") in ROLES:
            role = split["mode"]
    return Scrape("sglang", dict(totals), _over_replicas(levels), role) if levels else None


def _named(sample: "Sample") -> bool:
    return "model_name" in sample.labels


def _once_a_replica(samples: list["Sample"]) -> Iterator["Sample"]:
    """SGLang's tensor and pipeline ranks repeat their replica's counts, and priorities break them down."""
    speakers: dict[tuple[str, str | None], tuple[str, str | None]] = {}
    ranked = sorted(samples, key=lambda each: [each.labels.get(f"{a}p_rank", "").zfill(9) for a in "pt"])
    for sample in ranked:
        labels = sample.labels
        if "tp_rank" in labels:
            rank = (labels["tp_rank"], labels.get("pp_rank"))
            if (
                labels.get("priority")
                or speakers.setdefault((sample.name, labels.get("dp_rank")), rank) != rank
            ):
                continue
        if is_amount(sample.value):
            yield sample


def _over_replicas(levels: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """The fullest cache is the one that preempts."""
    found = {
        name: (max if name == "kv_usage" else math.fsum)(each.values())
        for name, each in levels.items()
        if each
    }
    return found | ({"replicas": len(levels["running"])} if "running" in levels else {})


def _capacity(labels: Mapping[str, str], replica: str) -> dict[str, float]:
    """The tokens are one engine's. The blocks are those of all engines, repeated under each."""
    tokens, blocks, size = (
        labels.get(key, "") for key in ("kv_cache_size_tokens", "num_gpu_blocks", "block_size")
    )
    if tokens.isdecimal():
        return {replica: int(tokens[:20])}
    return {"": int(blocks[:10]) * int(size[:10])} if blocks.isdecimal() and size.isdecimal() else {}


def _is_profile_call(labels: Mapping[str, str]) -> bool:
    path, status = (
        labels.get("handler", labels.get("endpoint", "")),
        labels.get("status", labels.get("status_code", "")),
    )
    return path.endswith(("/start_profile", "/stop_profile")) and status.startswith("2")
