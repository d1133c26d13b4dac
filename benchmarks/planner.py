"""The time of the planner's search.

python -m benchmarks.planner --log FILE.csv.gz
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import gpuscope

QWEN3_30B_A3B = {
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "vocab_size": 151936,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.planner", description="See docs/reference/planner.md."
    )
    parser.add_argument("--log", type=Path, required=True, help="a request log, to search 64 GPUs on")
    log = parser.parse_args().log
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(QWEN3_30B_A3B))
        began, cpu = time.perf_counter(), time.process_time()
        plan = gpuscope.plan(config=folder, gpu="H100", gpus=64, arrivals=log)
    print(
        f"{plan.searched} layouts of 64 H100s for Qwen3-30B-A3B: {time.perf_counter() - began:.1f} s, "
        f"{time.process_time() - cpu:.1f} s of CPU"
    )


if __name__ == "__main__":
    main()
