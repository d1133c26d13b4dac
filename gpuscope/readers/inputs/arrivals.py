"""Request logs: Azure's CSV, Mooncake's JSON lines, and those of the engines and their benchmarks."""

import math
import re
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpuscope.readers.inputs.benchmark_logs import benchmarked_requests, is_result
from gpuscope.readers.inputs.engine_logs import Logged, logged_requests, served
from gpuscope.readers.inputs.tables import (
    counts,
    csv_cells,
    explained,
    is_json,
    json_cells,
    json_records,
    read_text,
    refuse,
)
from gpuscope.units import count

_REMEDY = (
    "Give what SGLang's --export-metrics-to-file or --log-requests wrote, a benchmark's detailed result, "
    "a CSV with TIMESTAMP, ContextTokens and GeneratedTokens, "
    "or JSON lines with timestamp (ms), input_length and output_length."
)
# The names that each column goes by, in lower case and without punctuation.
_COLUMNS = {
    "timestamp": ("timestamp",),
    "input_tokens": ("contexttokens", "inputlength", "inputtokens"),
    "output_tokens": ("generatedtokens", "outputlength", "outputtokens"),
}
_YEAR_FIRST = r"\d{4}[-/]\d\d?[-/]\d\d?[ T]\d\d?:\d\d:\d\d.*"
_LARGEST_MS = 4.5e12  # a difference in nanoseconds must fit in 64 bits
_LOG_NAME = re.compile(r"[^.].*\.(?:log|jsonl?|txt|out)(?:\..*)?", re.IGNORECASE)
_SERVER_LOG = re.compile(r"\] (?:Received request |Engine \d+: Avg |(?:Prefill|Decode) batch|server_args=)")
_FEW_REQUESTS = 100


@dataclass(frozen=True, eq=False)
class RequestLog:
    """`requests` has `arrival_ns` since the first, `input_tokens` and `output_tokens`, as int64, by arrival.

    With no times, all arrive at 0. A log with the hashes of each prompt's blocks also has `reusable_tokens`:
    those that came before. One of a server whose prefix cache was hit has `cached_tokens`.
    """

    requests: pd.DataFrame
    notes: tuple[str, ...] = ()
    clients: int | None = None  # of a benchmark's closed loop
    rate: float | None = None  # that a benchmark asked for, where it saved no times


def read_arrivals(path: str | Path) -> pd.DataFrame:
    return read_log(path).requests


def read_log(path: str | Path) -> RequestLog:
    with explained(path, _REMEDY):
        if Path(path).is_dir():
            return _from_folder(Path(path))
        if Path(path).suffix == ".pkl":
            raise ValueError("is a pickle, which could run code as it is read")
        text = read_text(path)
        if found := logged_requests(text):
            return _of_engine(*served(*found))
        if is_result(text):
            run = benchmarked_requests(text)
            return _of_engine(run.rows, run.notes, run.clients, run.rate)
        if _SERVER_LOG.search(text):
            raise ValueError(
                "is a server's log with no counts of each request's tokens. SGLang writes them with "
                "--log-requests, and vLLM never does: plan from gpuscope record --metrics-only"
            )
        return RequestLog(_from_table(text))


def _from_folder(folder: Path) -> RequestLog:
    """SGLang starts a file every hour."""
    requests: list[Logged] = []
    cut = logs = 0
    for file in sorted(folder.iterdir()):
        if file.is_file() and _LOG_NAME.fullmatch(file.name):
            with explained(file, _REMEDY):
                if found := logged_requests(read_text(file)):
                    requests += found[0]
                    cut, logs = cut + found[1], logs + 1
    if not logs:
        raise ValueError("is a folder with no request log of SGLang's")
    rows, notes = served(requests, cut)
    return _of_engine(
        rows, [f"The log is {count(logs, 'file')}, taken as one server's."] * (logs > 1) + notes
    )


def _of_engine(
    rows: pd.DataFrame, notes: list[str], clients: int | None = None, rate: float | None = None
) -> RequestLog:
    arrivals = ((rows.seconds - rows.seconds.min()).fillna(0) * 1e9).round()
    columns = [
        "arrival_ns",
        "input_tokens",
        "output_tokens",
        *["cached_tokens"] * bool(rows.cached_tokens.any()),
    ]
    log = rows.assign(arrival_ns=arrivals)[columns].astype(np.int64).sort_values("arrival_ns", kind="stable")
    if len(log) < _FEW_REQUESTS:
        notes = [*notes, f"The log has only {count(len(log), 'request')}, which the simulation repeats."]
    return RequestLog(log.reset_index(drop=True), tuple(notes), clients, rate)


def _from_table(text: str) -> pd.DataFrame:
    cells = (json_cells if is_json(text) else csv_cells)(text, _COLUMNS)
    if cells.empty:
        raise ValueError("holds no requests")
    log = pd.DataFrame(
        {
            "arrival_ns": _times(cells.timestamp, is_json(text)),
            "input_tokens": counts(cells.input_tokens, "a count of tokens"),
            "output_tokens": counts(cells.output_tokens, "a count of tokens"),
        }
    )
    log = log.reset_index(drop=True).sort_values("arrival_ns", kind="stable")
    if is_json(text) and '"hash_ids"' in text:
        hashes = [record.get("hash_ids") for _, record in json_records(text)]
        if all(type(ids) is list and {*map(type, ids)} <= {int, float, str} for ids in hashes):
            log["reusable_tokens"] = _reusable([hashes[row] for row in log.index], log.input_tokens)
    return log.reset_index(drop=True)


def _reusable(hashes: list[Any], prompts: "pd.Series[int]") -> NDArray[np.int64]:
    """A hash stands for its block and all before it. Blocks are of the least power of two that will do."""
    seen: set[float | str] = set()
    known = []
    for ids in hashes:
        known.append(len(list(takewhile(seen.__contains__, ids))))
        seen.update(ids)
    most = max((tokens / len(ids) for tokens, ids in zip(prompts, hashes, strict=True) if ids), default=1)
    block = 2 ** math.ceil(math.log2(max(most, 1)))
    return np.asarray(np.minimum(np.array(known) * block, prompts.to_numpy()), np.int64)


def _times(cells: "pd.Series[str]", numbers_are_ms: bool) -> NDArray[np.int64]:
    # A bare number in a CSV could be seconds, milliseconds or a spreadsheet's days.
    if numbers_are_ms and not re.fullmatch(_YEAR_FIRST, cells.iloc[0]):
        ms = pd.to_numeric(cells, errors="coerce")
        refuse(cells, ~(ms.abs() < _LARGEST_MS), "a time in milliseconds")
        return np.asarray(((ms - ms.min()) * 1e6).round(), np.int64)
    # Other orders of day and month cannot be told apart.
    spelt = cells.where(cells.str.fullmatch(_YEAR_FIRST)).str.replace(",", ".").str.removesuffix(" UTC")
    dates = pd.to_datetime(spelt, format="ISO8601", errors="coerce", utc=True)
    refuse(cells, ~dates.dt.year.between(1970, 2200), "a time like 2023-11-16 18:17:03.979")
    return (dates - dates.min()).to_numpy("timedelta64[ns]").astype(np.int64)
