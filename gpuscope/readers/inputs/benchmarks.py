"""Serving benchmark results: vLLM's and SGLang's JSON, or a CSV."""

import math
import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gpuscope.readers.inputs import benchmarked
from gpuscope.readers.inputs.tables import (
    counts,
    csv_cells,
    decimals,
    explained,
    is_json,
    json_records,
    plain_name,
    read_text,
)

_REMEDY = (
    "Give the JSON of vllm bench serve --save-result or of sglang.benchmark.serving, "
    "or a CSV with concurrency, input_tokens, output_tokens, ttft_ms and tpot_ms."
)
_COLUMNS = {
    "concurrency": ("concurrency",),
    "input_tokens": ("inputtokens",),
    "output_tokens": ("outputtokens",),
    "ttft_ms": ("ttftms",),
    "tpot_ms": ("tpotms",),
}
MOST_CLIENTS, MOST_TOKENS = 100_000, 10_000_000
# A run at a fixed rate has no rush at its start, and so many rounds make a closed loop's negligible.
_STEADY_ROUNDS = 100
_SUMMARY = re.compile(
    r"(?:(?:grand|overall|weighted|geometric) )?"
    r"(?:(?:sub)?totals?|sum|summary|(?:geo)?mean|averages?|avg|median|overall|std(?:ev|dev)?|min|max|p[0-9]{2})"
    r"(?: (?:of|for|over|across) .*| ?\(.*\))?[:.]?|.+ (?:total|average)",
    re.IGNORECASE,
)
# Totals of fewer requests too often divide by chance.
_LEAST_EVEN = 8


def read_benchmarks(paths: Sequence[str | PathLike[str]]) -> pd.DataFrame:
    """A row a run: the CSV's columns, `requests`, `spread`, `closed_loop`, `served` and `origin`.

    What is unknown is NaN. `attrs["summaries"]` has the origins of the rows that only sum up others.
    """
    tables, summaries = [], []
    for path in paths:
        with explained(path, _REMEDY):
            text = read_text(path)
            table, skipped = (_from_json(text), []) if is_json(text) else _from_csv(text)
            if table.empty:
                raise ValueError("holds no results")
        tables.append(table.assign(origin=[f"{Path(path).name}, line {line}" for line in table.index]))
        summaries += [f"{Path(path).name}, line {line}" for line in skipped]
    rows = pd.concat(tables, ignore_index=True)
    rows.attrs["summaries"] = summaries
    return rows


def _from_csv(text: str) -> tuple[pd.DataFrame, list[int]]:
    """The runs, and the lines of summary rows."""
    words: dict[int, set[tuple[int, str]]] = {}

    def unmarked(line: int, cells: list[str]) -> bool:
        words[line] = {(at, cell.lower()) for at, cell in enumerate(cells) if _SUMMARY.fullmatch(cell)}
        return not words[line]

    cells = csv_cells(text, _COLUMNS, benchmarked.COLUMNS, unmarked)
    if cells.empty and words:
        # Every row names its statistic, or a data set called "summary". Means are what is fitted.
        common = set.intersection(*words.values())
        plain = {line for line, own in words.items() if {word for _, word in own - common} <= {"mean"}}
        cells = csv_cells(text, _COLUMNS, benchmarked.COLUMNS, lambda line, _: line in plain)
    if _ends_in_total(cells):
        cells = cells.iloc[:-1]
    skipped = [line for line in words if line not in cells.index]
    if cells.empty:
        return cells, skipped
    ttft, tpot = np.split(decimals(pd.concat([cells.ttft_ms, cells.tpot_ms]), "a time in milliseconds"), 2)
    columns = {
        "concurrency": counts(cells.concurrency, "a number of clients", 1, MOST_CLIENTS),
        "input_tokens": counts(cells.input_tokens, "a count of tokens", 1, MOST_TOKENS),
        "output_tokens": counts(cells.output_tokens, "a count of two or more tokens", 2, MOST_TOKENS),
    }
    said = cells.drop(columns=list(_COLUMNS))
    served = [
        benchmarked.in_cells(line, dict(zip(said.columns, row, strict=True)))
        for line, *row in said.itertuples()
    ]
    runs = pd.DataFrame(columns, cells.index).assign(
        ttft_ms=ttft, tpot_ms=tpot, requests=np.nan, spread=np.nan, closed_loop=True
    )
    return runs.assign(served=pd.Series(served, cells.index, object)), skipped


def _ends_in_total(cells: pd.DataFrame) -> bool:
    """A spreadsheet's last row of sums or means often has no label."""
    if len(cells) < 3:
        return False
    columns = [pd.to_numeric(cells[name].str.replace(",", "."), errors="coerce") for name in _COLUMNS]
    numbers = np.column_stack(columns).astype(float)
    last, above = numbers[-1], numbers[:-1]
    if np.allclose(last, above.sum(0), 2e-3):
        return True
    return np.ptp(above[:, 0]) > 0 and np.allclose(last, above.mean(0), 2e-3)


def _from_json(text: str) -> pd.DataFrame:
    records = list(json_records(text))
    return pd.DataFrame([_run(line, record) for line, record in records], [line for line, _ in records])


def _run(line: int, record: dict[str, Any]) -> dict[str, Any]:
    def number(key: str, least: float = 1e-4, most: float = 1e12) -> float:
        if (value := record.get(key)) is None:
            raise ValueError(f"the result on line {line} has no {key}")
        if not least <= (found := _number(value)) <= most:
            raise ValueError(
                f"the result on line {line} has {key} = {str(value)[:40]}, which is out of range"
            )
        return found

    if "completed" not in record and "concurrency" in record:  # the CSV's columns, saved as JSON
        requests, clients = math.nan, number("concurrency", 1, MOST_CLIENTS)
        prompt, output = number("input_tokens", 1, MOST_TOKENS), number("output_tokens", 2, MOST_TOKENS)
        ttft, tpot, closed = number("ttft_ms"), number("tpot_ms"), True
        names = {
            plain_name(key): "" if value is None else str(value).strip() for key, value in record.items()
        }
        said = {
            name: names[key] for name, keys in benchmarked.COLUMNS.items() for key in keys if key in names
        }
        served, spread = benchmarked.in_cells(line, said), math.nan
    else:
        ttft, tpot, requests = number("mean_ttft_ms"), number("mean_tpot_ms"), number("completed", 1)
        # The lengths asked for are only an upper bound, and other datasets ignore them.
        prompt = number("total_input_tokens", requests, MOST_TOKENS * requests) / requests
        output = number("total_output_tokens", 2 * requests, MOST_TOKENS * requests) / requests
        clients = min(number("max_concurrency", 1), requests) if record.get("max_concurrency") else requests
        closed = not math.isfinite(_number(record.get("request_rate")))
        served, spread = benchmarked.in_result(record), _spread(record, requests) if closed else math.nan
        if not closed:
            # Little's law.
            under_way = requests / number("duration") * (ttft + (output - 1) * tpot) / 1000
            clients = min(clients, max(round(under_way), 1))
            requests = _STEADY_ROUNDS * clients
    return {
        "concurrency": min(round(clients), MOST_CLIENTS),
        "input_tokens": prompt,
        "output_tokens": output,
        "ttft_ms": ttft,
        "tpot_ms": tpot,
        "requests": requests,
        "spread": spread,
        "closed_loop": closed,
        "served": served,
    }


def _spread(record: dict[str, Any], requests: float) -> float:
    """How far answers' lengths lie from their mean, as an even spread. Equal ones keep clients in step."""
    if isinstance(listed := record.get("output_lens"), list):
        lengths = np.array([length for length in map(_number, listed) if 0 < length <= MOST_TOKENS])
        if len(lengths) > 1:
            return min(math.sqrt(3) * float(lengths.std() / lengths.mean()), 1)
    # SGLang draws lengths between this share of the length asked for and all of it.
    ratio = _number(record.get("random_range_ratio"))
    if "random" in str(record.get("dataset_name")) and 0 <= ratio <= 1:
        return (1 - ratio) / (1 + ratio)
    even = requests >= _LEAST_EVEN and _number(record["total_output_tokens"]) % requests == 0
    return 0 if even else math.nan


def _number(value: object) -> float:
    try:
        return float(value) if type(value) in (int, float, str) else math.nan  # type: ignore[arg-type]
    except (ValueError, OverflowError):
        return math.nan
