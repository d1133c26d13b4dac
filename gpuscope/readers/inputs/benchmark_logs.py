"""The requests in a detailed result of vLLM's or SGLang's benchmark. No message quotes an answer."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gpuscope.readers.inputs.benchmarks import MOST_CLIENTS
from gpuscope.readers.inputs.engine_logs import is_count
from gpuscope.readers.inputs.tables import json_records
from gpuscope.units import count

_RESULT = re.compile(r'"(?:input_lens|total_input_tokens)"\s*:')
_LATEST_S = 4e9
# Below this share of the rate that was asked for, the cap on clients set the pace.
_KEPT_UP = 0.75


@dataclass(frozen=True, eq=False)
class Benchmarked:
    rows: pd.DataFrame  # seconds (NaN where unknown), input_tokens, output_tokens and cached_tokens
    notes: list[str]
    clients: int | None = None
    rate: float | None = None


def is_result(text: str) -> bool:
    return text.lstrip().startswith(("{", "[")) and bool(_RESULT.search(text))


def benchmarked_requests(text: str) -> Benchmarked:
    runs = [record for _, record in json_records(text) if "input_lens" in record]
    if not runs:
        raise ValueError(
            "is a benchmark's summary, with no single requests: pass it as --benchmarks, or run vLLM's "
            "with --save-detailed or SGLang's with --output-details"
        )
    run, notes = runs[-1], []
    if len(runs) > 1:
        notes.append(f"The log holds {len(runs)} benchmark runs, and only the last is used.")
    rows = _requests(run)
    failed = (rows.output_tokens == 0) | (rows.input_tokens == 0) | rows.pop("failed")
    if failed.all():
        raise ValueError("holds no requests that were answered")
    if failed.any():
        notes.append(f"Left out of the log: {count(int(failed.sum()), 'failed request')}.")
    rows, rate, cap = rows[~failed], _positive(run.get("request_rate")), _positive(run.get("max_concurrency"))
    at_once = str(run.get("request_rate")).lower() in ("inf", "infinity") and not _paced(run)
    if at_once or (rate and cap and _held_back(run, rate, cap)):
        # When a client sent depended on the server that answered, so it would not hold for another layout.
        clients = max(int(min(cap or len(rows), len(rows), MOST_CLIENTS)), 1)
        notes.append(
            f"The benchmark was a closed loop of {count(clients, 'client')}, so its times are not used: "
            "goodput is for random arrivals of its requests."
        )
        return Benchmarked(rows.assign(seconds=np.nan), notes, clients)
    if rows.seconds.notna().all():
        return Benchmarked(rows, notes)
    notes.append("The benchmark saved no arrival times, so its requests arrive at random.")
    return Benchmarked(rows, notes, rate=rate)


def _requests(run: dict[str, Any]) -> pd.DataFrame:
    if not isinstance(run["input_lens"], list):
        raise ValueError("its input_lens is not a list")
    size = len(run["input_lens"])

    def column(name: str, default: float | None = None) -> list[Any]:
        values = run.get(name)
        if values is None and default is not None:
            return [default] * size
        if not isinstance(values, list) or len(values) != size:
            raise ValueError(f"its {name} is not a list as long as its input_lens")
        return values

    def tokens(name: str, default: int | None = None) -> list[int]:
        values: list[Any] = [default if each is None else each for each in column(name, default)]
        if not all(map(is_count, values)):
            raise ValueError(f"its {name} has a value that is not a count of tokens")
        return [int(each) for each in values]

    def seconds(name: str, default: float) -> list[float]:
        values = column(name, default)
        if any(type(each) not in (int, float) or abs(each) > _LATEST_S for each in values):
            raise ValueError(f"its {name} has a value that is not a time in seconds")
        return values

    prompts = tokens("input_lens")
    return pd.DataFrame(
        {
            # vLLM's start is when a request was sent, after it had waited for a free client.
            "seconds": np.subtract(seconds("start_times", np.nan), seconds("queue_times", 0)),
            "input_tokens": prompts,
            "output_tokens": tokens("output_lens"),
            "cached_tokens": np.minimum(tokens("cached_tokens", 0), prompts),
            "failed": np.array(list(map(bool, column("errors", 0))), bool),
        }
    )


def _paced(run: dict[str, Any]) -> bool:
    """A ramp or a replayed trace sets the times, whatever `request_rate` says."""
    if run.get("ramp_up_strategy"):
        return True
    due = _requests(run).seconds
    return bool("queue_times" in run and due.max() - due.min() > 0.25 * (_positive(run.get("duration")) or 4))


def _held_back(run: dict[str, Any], rate: float, cap: float) -> bool:
    """Only SGLang's gives the mean concurrency. vLLM's has the times at which requests were due."""
    served, held = _positive(run.get("request_throughput")), _positive(run.get("concurrency"))
    return bool(served and held and served < _KEPT_UP * rate and held > _KEPT_UP * cap)


def _positive(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 < value < 1e12 and math.isfinite(value) else None
