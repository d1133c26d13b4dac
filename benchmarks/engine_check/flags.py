"""Passes all that gpuscope tells a user to type through vLLM's and SGLang's own parsers."""

import json
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.engine_check.flags_printed import (
    RELEASES,
    Usage,
    in_fixes,
    in_plans,
    in_prose,
    usages_in,
)
from gpuscope.rules import load_rules

_PROBE = Path(__file__).with_name("flags_probe.py")
# What a reader puts in place of each word in capitals. Nothing connects to these.
_STAND_INS = {"RANK": "0", "HOST": "127.0.0.1", "PORT": "5000", "URL": "http://127.0.0.1:5000", "N": "8"}
# A check that lets one of these pass is broken.
KNOWN_BAD = {
    "vllm": (
        "Pass --dbo-schedule all-reduce-overlap.",
        "Pass --enable-expert-par.",
        "Pass --enable-expert-parallel true.",
        "Pass --disable-cascade-attn.",
        "Pass --moe-backend tritonn.",
        "Pass --attention-backend FLASH.",
        "Pass --quantization fp9.",
        "Pass -cc.pass_config.fuse_all=true.",
        "Pass -cc.cudagraph_mode=WHOLE.",
        "Raise --eplb-config.spare_experts.",
        """Pass --profiler-config '{"profiler":"torch","trace_dir":"/tmp"}'.""",
        """Pass --kv-transfer-config '{"kv_connector":"Nixl","kv_role":"kv_producer"}'.""",
        "vllm bench serve --model MODEL --clients 8",
        "Set VLLM_TORCH_PROFILER_DIR=DIR.",
        "Set VLLM_FLOAT32_MATMUL_PRECISION=low.",
    ),
    "sglang": (
        "Pass --disable-cuda-graph.",
        "python -m sglang.launch_server --model-path MODEL --tp-size 2 --dp-size N --enable-dp-attention",
        "Pass --enable-flashinfer-allreduce-fusion.",
        "Pass --attention-backend compressed.",
        "Pass --enable-two-batch.",
        "Pass --moe-runner-backend tritonn.",
        "python -m sglang.bench_serving --backend sglang",
        "Set SGLANG_USE_AITER_TOO=1.",
        "Set SGLANG_ENABLE_CP_V2=1.",
    ),
}


def check_flags(sglang_python: Path, vllm_python: Path, model: Path) -> list[str]:
    """The faults. It starts each engine's Python once, and no server."""
    rules = load_rules()
    printed = list(dict.fromkeys([*in_fixes(rules), *in_plans(rules, model), *in_prose()]))
    tried = [usage for usage in printed if not usage.other_release]
    bad = [
        usage
        for engine, texts in KNOWN_BAD.items()
        for text in texts
        for usage in usages_in(text, (engine,), "self-test")
    ]
    faults, refusals = [], {}
    with ThreadPoolExecutor() as pool:
        asked = {
            engine: pool.submit(_ask, engine, python, [u for u in tried + bad if engine in u.engines], model)
            for engine, python in (("sglang", sglang_python), ("vllm", vllm_python))
        }
    for engine, answer in asked.items():
        version, refusals[engine] = answer.result()
        if version != RELEASES[engine]:
            faults.append(f"{engine} is {version}, and the flags are written for {RELEASES[engine]}")
    for usage in tried:
        if all(why := [refusals[engine][usage] for engine in usage.engines]):
            faults.append(f"{usage.where}: {' or '.join(usage.engines)} refuses `{usage}`: {'; '.join(why)}")
    missed = [usage for usage in bad if not refusals[usage.engines[0]][usage]]
    faults += [f"self-test: {usage.engines[0]} took `{usage}`, which is known to be bad" for usage in missed]
    kinds = ", ".join(
        f"{sum(usage.kind == kind for usage in tried)} {kind}s" for kind in ("command", "flag", "variable")
    )
    print(f"Flags: tried {kinds}. Caught {len(bad) - len(missed)} of {len(bad)} known bad ones.")
    passed = {usage.words[0] for usage in tried}
    untried = sorted({usage.words[0].partition("=")[0] for usage in printed if usage.words[0] not in passed})
    print(f"Not tried, as only named for other releases: {' '.join(untried)}")
    return faults


def _ask(engine: str, python: Path, usages: list[Usage], model: Path) -> tuple[str, dict[Usage, str | None]]:
    """The engine's version, and why it refuses each usage, if it does."""
    stand_ins = _STAND_INS | {"MODEL": str(model), "DIR": str(model)}
    placeholder = re.compile(rf"\b({'|'.join(stand_ins)})\b")
    questions = [
        {
            "kind": usage.kind,
            "program": usage.program,
            "words": [placeholder.sub(lambda found: stand_ins[found[1]], word) for word in usage.words],
            "model": str(model),
        }
        for usage in usages
    ]
    with tempfile.TemporaryDirectory() as folder:
        asked, answered = Path(folder, "usages.json"), Path(folder, "verdicts.json")
        asked.write_text(json.dumps(questions))
        subprocess.run([python, "-P", _PROBE, engine, asked, answered], check=True, timeout=900)
        found = json.loads(answered.read_text())
    return found["version"], dict(zip(usages, found["verdicts"], strict=True))
