"""What to type to run a layout. The texts are data, in rules/fixes/layouts.toml."""

import math
from dataclasses import replace

from gpuscope.deployment.deployment import Deployment, differ
from gpuscope.deployment.links import MACHINE_GPUS, domain_gpus
from gpuscope.deployment.parallel import Parallel
from gpuscope.rules import ENGINES, Rules
from gpuscope.rules.choosing import Facts, Value, filled
from gpuscope.serving.planner.layouts import Layout, Setup

# SGLang refuses a budget that is not whole KV pages, and this is the usual largest.
_PAGE = 64
_PEAK_BATCH = 2  # times the mean
_TRAY_GPUS = 4  # a machine of an NVL72 rack


def engine_flags(
    rules: Rules, setup: Setup, layout: Layout, batch: float, deployment: Deployment | None = None
) -> dict[str, str]:
    """For each engine that can run it, with a worker's mean decode `batch`."""
    found, lanes, running = {}, layout.parallel.dp, deployment and deployment.engine.known
    # The engines count a step's decodes against the chunk's budget, which must hold a full batch too.
    # A limit far above the batch is lowered, or the budget would undo the chunks.
    full = min(setup.max_batch, _PEAK_BATCH * batch / lanes)
    step_tokens = _PAGE * math.ceil(max(layout.chunk + batch / lanes, full) / _PAGE)
    if layout.kind == "chunked":
        setup = replace(setup, max_batch=min(setup.max_batch, step_tokens))
    # Without chunks, TensorRT-LLM refuses a prompt that is longer than a step's budget.
    prompt_tokens = max(setup.prefill_tokens, setup.load.longest + setup.max_batch)
    for engine in ENGINES:
        facts = {
            "engine": engine,
            "version": running.version if running and running.name == engine else None,
            "vendor": setup.gpu.vendor if setup.gpu else "nvidia",
        }
        fix = rules.own_fix(f"layout_{layout.kind.replace('-', '_')}", facts)
        worker = _worker(rules, setup, facts, layout.parallel, "decode" if layout.prefill else "both")
        prefill_worker = _worker(rules, setup, facts, layout.parallels[0], "prefill")
        if fix and worker is not None and prefill_worker is not None:
            values = {
                "workers": layout.workers,
                "worker": worker,
                "prefill_workers": layout.prefill_workers,
                "prefill_worker": prefill_worker,
                "chunk": layout.chunk,
                "step_tokens": step_tokens,
                "worker_step_tokens": step_tokens * lanes,
                "prompt_tokens": prompt_tokens,
                "worker_prompt_tokens": _PAGE * math.ceil(prompt_tokens / _PAGE) * layout.parallels[0].dp,
            }
            found[engine] = "; ".join((filled(fix.text, values), *_besides(setup, deployment)))
    return found


def _worker(rules: Rules, setup: Setup, facts: Facts, parallel: Parallel, phase: str) -> str | None:
    """None if the engine cannot divide a model so."""
    gpus, model, domain = parallel.stage_gpus, setup.checkpoint, domain_gpus(setup.gpu)
    machines = math.ceil(parallel.gpus / (_TRAY_GPUS if domain > MACHINE_GPUS else MACHINE_GPUS))
    experts = model.shape.experts[0].count if model and model.shape.experts else 0
    spread = parallel.dp == parallel.ep == gpus > 1
    needed = {
        "expert_parallel": spread,
        "data_parallel": parallel.dp > 1 and not spread,
        "tensor_parallel": parallel.dp == 1,
        "experts": parallel.ep > 1 and not spread,
        "stages": parallel.pp > 1,
    }
    helpful = {
        "all_to_all": min(parallel.dp, parallel.ep) > 1 and machines > parallel.pp,
        "spare_experts": experts % parallel.ep > 0,
        "machines": machines > 1,
        "fp8_cache": model and model.precisions.cache.name == "fp8",
    }
    values: dict[str, Value] = vars(parallel) | {
        "gpus": gpus,
        "batch": setup.max_batch,
        "worker_batch": setup.max_batch * parallel.dp,
        "all_spread": parallel.ep == gpus,
        "spare": -experts % parallel.ep,
        "slots": experts + -experts % parallel.ep,
        "machines": machines,
        "phase": phase,
    }
    fixes = {
        key: rules.own_fix(f"worker_{key}", facts, **values) for key, on in (needed | helpful).items() if on
    }
    if any(fix is None for key, fix in fixes.items() if key in needed):
        return None
    return " ".join(fix.text for fix in fixes.values() if fix)


def _besides(setup: Setup, deployment: Deployment | None) -> list[str]:
    """What was simulated, and takes more than a flag."""
    found = []
    if deployment and (stored := deployment.model.value) and (weights := deployment.weights.value):
        own = stored.precisions.experts if stored.shape.experts else stored.precisions.mlp
        if differ(own, weights):
            found.append(f"MODEL is a checkpoint in {weights.name}")
    if setup.checkpoint and (cache := setup.checkpoint.precisions.cache).quantised and cache.name != "fp8":
        found.append(f"with the KV cache in {cache.name}")
    if drafted := setup.speculation.draft_tokens:
        found.append(f"with speculative decoding of {drafted} draft tokens")
    return found
