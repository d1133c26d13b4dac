"""How well the step without the profiler is estimated, on programs that are not ours, on a CPU.

    python -m benchmarks.unprofiled [--rounds 9] [--only REGEX] [-o DIR]

Each round times a few steps, records a few, and times a few more, so that the machine's drift falls on both
sides alike. A figure is the median over the rounds. Recordings that DIR holds are analysed again, and not
made again.
"""

import argparse
import gc
import json
import re
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers

import gpuscope
from gpuscope.readers import read_file
from gpuscope.trace import SpanKind

Step = Callable[[], object]
_WARM_UP, _STEPS = 2, 5
_SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
_GROUPED = {"num_key_value_heads": 2, "num_experts_per_tok": 2}


def language_model(kind: str, batch: int, **sizes: object) -> Step:
    ids = {"vocab_size": 512, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **(_SMALL | ids | sizes))
    return partial(transformers.AutoModel.from_config(config).eval(), torch.randint(3, 512, (batch, 1)))


def image_model(kind: str, **sizes: object) -> Step:
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return partial(transformers.AutoModel.from_config(config).eval(), torch.randn(1, 3, 32, 32))


def torch_transformer() -> Step:
    tokens = torch.randn(2, 4, 64)
    return partial(torch.nn.Transformer(64, 4, 2, 2, 128, batch_first=True).eval(), tokens, tokens)


# The factors in gpuscope/replay/profiler.py were set on these.
FITTED: dict[str, Callable[[], Step]] = {
    "Llama": partial(language_model, "llama", 2),
    "Llama, wide": partial(language_model, "llama", 8, hidden_size=256, intermediate_size=512),
    "GPT-2": partial(language_model, "gpt2", 2),
    "BERT": partial(language_model, "bert", 2),
    "Mixtral": partial(language_model, "mixtral", 4, **_GROUPED),
    "Qwen3-MoE": partial(
        language_model, "qwen3_moe", 4, moe_intermediate_size=32, num_experts=16, **_GROUPED
    ),
    "nn.Transformer": torch_transformer,
}
HELD_OUT: dict[str, Callable[[], Step]] = {
    "OLMoE": partial(language_model, "olmoe", 4, num_experts=16, **_GROUPED),
    "Gemma 2": partial(language_model, "gemma2", 2, head_dim=16, num_key_value_heads=2),
    "GPT-NeoX": partial(language_model, "gpt_neox", 16),
    "ViT": partial(image_model, "vit", image_size=32, patch_size=8, **_SMALL),
    "ConvNeXt": partial(image_model, "convnext", hidden_sizes=[16, 32, 64, 64], depths=[2, 2, 2, 2]),
}


def step_ns(step: Step) -> float:
    stamps = []
    for _ in range(_WARM_UP + _STEPS):
        step()
        stamps.append(time.perf_counter_ns())
    return float(np.median(np.diff(stamps[_WARM_UP - 1 :])))


def record(step: Step, file: Path, shapes: bool, stacks: bool) -> None:
    gc.collect()
    before = step_ns(step)
    with torch.profiler.profile(record_shapes=shapes, with_stack=stacks) as profiler:
        for index in range(_WARM_UP + _STEPS):
            with torch.profiler.record_function(f"ProfilerStep#{index}"):
                step()
    after = step_ns(step)
    profiler.export_chrome_trace(str(file))
    file.with_suffix(".times").write_text(json.dumps([before, after]))


def judge(file: Path) -> dict[str, float]:
    measured = np.mean(json.loads(file.with_suffix(".times").read_text()))
    [phase] = gpuscope.analyze(gpuscope.load(file, cache=False)).phases.itertuples()
    [trace] = read_file(file, cache=False)
    events = np.bincount(trace.spans.kind, minlength=len(SpanKind)) / (_WARM_UP + _STEPS)
    return {
        "recorded": phase.step_ns / measured - 1,
        "estimate": phase.unprofiled_ns / measured - 1,
        "low": phase.unprofiled_low_ns / measured - 1,
        "high": phase.unprofiled_high_ns / measured - 1,
        "added_us": (phase.step_ns - measured) / 1e3,
        "ops": events[SpanKind.OP],
        "frames": events[SpanKind.PYTHON],
    }


def measure(folder: Path, rounds: int, only: str) -> pd.DataFrame:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    records = []
    for name, build in (FITTED | HELD_OUT).items():
        step = build() if re.search(only, name) else None
        for turn, shapes, stacks in product(range(rounds), (False, True), (False, True)) if step else ():
            file = folder / f"{re.sub(r'[^A-Za-z0-9]', '', name)}-{shapes:d}{stacks:d}-{turn}.json"
            if step and not file.with_suffix(".times").is_file():
                record(step, file, shapes, stacks)
            case = {"program": name, "fitted": name in FITTED, "shapes": shapes, "stacks": stacks}
            records.append(case | judge(file))
    return pd.DataFrame(records).groupby(["fitted", "program", "shapes", "stacks"]).median().reset_index()


def report(cases: pd.DataFrame) -> None:
    print("Errors against the step timed with no profiler [CPU]")
    print(cases.round(2).to_string(index=False))
    for fitted, rows in cases.groupby("fitted"):
        recorded, estimate = rows["recorded"].abs(), rows["estimate"].abs()
        print(
            f"{'Fitted' if fitted else 'Held out'}, {len(rows)} cases: median error {estimate.median():.1%}, "
            f"worst {estimate.max():.1%}, {(estimate <= 0.1).sum()} within 10%, "
            f"{((rows['low'] <= 0) & (rows['high'] >= 0)).sum()} in range; "
            f"as recorded {recorded.median():.1%}, worst {recorded.max():.1%}"
        )
    plain, stacked = (rows.set_index(["shapes", "program"]) for _, rows in cases.groupby("stacks"))
    op = (plain["added_us"] / plain["ops"]).groupby("shapes").median()
    frame = ((stacked["added_us"] - plain["added_us"]) / stacked["frames"]).median()
    print(f"An op costs {op[False]:.2f} us, or {op[True]:.2f} us with shapes; a frame costs {frame:.2f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", default="")
    parser.add_argument("-o", "--output", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.output or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        report(measure(folder, options.rounds, options.only))


if __name__ == "__main__":
    main()
