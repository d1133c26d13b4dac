"""A run's results as text for an 80-column terminal."""

import textwrap
from typing import Any

from gpuscope.units import count, duration, numbers, percent

_STATISTICS = ("mean", "p50", "p90", "p99")
_LATENCIES = {"TTFT": "ttft_ms", "TPOT": "tpot_ms", "Between tokens": "itl_ms", "Whole request": "latency_ms"}


def render(manifest: dict[str, Any]) -> str:
    summary = manifest["summary"]
    rows = [_row("", _STATISTICS)]
    rows += [_row(label, _times(summary[key])) for label, key in _LATENCIES.items()]
    rows.append(_row("Tokens/s a request", [f"{summary['tokens_per_s'][name]:,.1f}" for name in _STATISTICS]))
    rows += [
        _row(count(step["count"], f"{phase} step"), _times(step))
        for phase, step in summary["step_ms"].items()
    ]
    blocks = [_wrap(_setup(manifest)), "\n".join(rows), _wrap(_totals(manifest))]
    return "\n\n".join(blocks)


def _setup(manifest: dict[str, Any]) -> list[str]:
    settings, environment = manifest["settings"], manifest["environment"]
    hardware = (
        f"GPU run on {environment['gpus'][0]}" if environment["gpus"] else f"CPU run on {environment['cpu']}"
    )
    switches = [
        "per-expert loop" if settings["experts"] == "loop" else "grouped experts",
        *(
            name.replace("_", " ")
            for name in ("fused", "fp8", "cuda_graphs", "padded", "overlap")
            if settings[name]
        ),
        settings["schedule"],
    ]
    if settings.get("gc", "auto") != "auto":
        switches.append(f"gc {settings['gc']}")
    if settings["skew"]:
        switches.append(f"skew {settings['skew']:g}")
    if any(pool["expert_parallel"] for pool in manifest["pools"]):
        switches.append(f"expert parallel with {settings['placement']} placement")
    return [
        f"{hardware}, {count(settings['ranks'], 'rank')}",
        f"Model {settings['model']} in {settings['dtype']}: {', '.join(switches)}",
    ]


def _totals(manifest: dict[str, Any]) -> list[str]:
    summary = manifest["summary"]
    lines = [
        f"{count(summary['requests'], 'request')} in {duration(summary['duration_s'] * 1e9)}: "
        f"{summary['input_tokens']:,} tokens in, {summary['output_tokens']:,} out, "
        f"{summary['output_tokens_per_s']:,.1f} output tokens/s."
    ]
    for pool in manifest["pools"]:
        shares = [summary["expert_share"][rank] for rank in pool["ranks"]]
        if None not in shares:
            lines.append(
                f"Expert work on {numbers(pool['ranks'], 'rank')}: {', '.join(map(percent, shares))}."
            )
    if summary["kv_transfer_bytes"]:
        lines.append(f"KV cache sent from prefill to decode: {summary['kv_transfer_bytes'] / 1e6:,.1f} MB.")
    if manifest["profiled"]:
        lines.append("The profiler slowed this run. For clean timings, run again without -o.")
    return lines


def _times(statistics: dict[str, float] | None) -> list[str]:
    return [duration(statistics[name] * 1e6) if statistics else "-" for name in _STATISTICS]


def _row(label: str, cells: list[str] | tuple[str, ...]) -> str:
    return f"{label:<24}" + "".join(f"{cell:>11}" for cell in cells)


def _wrap(lines: list[str]) -> str:
    return "\n".join(
        textwrap.fill(line, 80, subsequent_indent="  ", break_on_hyphens=False) for line in lines
    )
