"""The requests in SGLang's own logs. They hold prompts and answers, so no message here quotes a value."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gpuscope.readers.inputs.tables import json_records
from gpuscope.units import count

MOST_COUNTED = 2**31
_LATEST_S = 4e9  # in the year 2096. A time in milliseconds is far later.
_EXPORTED = re.compile(r'"request_parameters"\s*:|"request_received_ts"\s*:')
# A prompt is on its request's line, so only what follows the logger's prefix says what a line is.
_LINE = re.compile(
    r'^[^{\n]{0,200}?\] (?:(?P<json>\{"timestamp": "[^"]*", "event": "request\.finished")'
    r"|(?P<text>Finish: obj=)|(?P<stats>ReqTimeStats\(rid=)).*",
    re.MULTILINE,
)
_STATS = re.compile(
    r"rid=(?P<id>.*?), (?:bootstrap_room=\d+, )?input[_ ]len=(?P<prompt_tokens>\d+), "
    r"(?:cached_input_len=(?P<cached_tokens>\d+), )?output[_ ]len=(?P<completion_tokens>\d+), "
    r".*?entry_time=(?P<request_received_ts>[\d.]+)"
)
_NUMBERS = re.compile(r"'(prompt_tokens|completion_tokens|cached_tokens|request_received_ts)': ([\d.]+)[,}]")
_NUMBERED = ("prompt_tokens", "completion_tokens", "cached_tokens", "request_received_ts")
# What the server sends itself as it starts. Each gets 8 tokens.
_WARM_UP = re.compile(r"The capital city of France is|Describe the image\.|\[10, 11, 12(?:, 13)?\]")
_WARM_UP_TOKENS, _LONGEST_WARM_UP = 8, 32


class Logged(NamedTuple):
    id: str
    seconds: float  # NaN where the log does not say
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    aborted: bool
    warm_up: bool
    scheduler: bool = False  # from the scheduler's line, which repeats what the front end's says


def logged_requests(text: str) -> tuple[list[Logged], int] | None:
    """And the number of lines that were cut short. None if it is no log of SGLang's."""
    if _LINE.search(text):
        lines = [_from_line(match) for match in _LINE.finditer(text)]
        return [each for each in lines if each], lines.count(None)
    if not _EXPORTED.search(text) or not text.lstrip().startswith(("{", "[")):
        return None
    try:
        records, cut = list(json_records(text)), 0
    except ValueError:
        # A server may be writing the last line, and appends to one that it left unfinished.
        records = list(_whole_lines(text))
        cut = sum(bool(line.strip()) for line in text.split("\n")) - len(records)
        if cut > max(1, len(records) // 100):
            raise
    found = []
    for line, record in records:
        try:
            found.append(_request(record, str(record.get("request_parameters"))))
        except ValueError as error:
            raise ValueError(f"line {line} {error}") from None
    return found, cut


def _whole_lines(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(text.split("\n"), 1):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(record, dict):
            yield number, record


def _from_line(match: re.Match[str]) -> Logged | None:
    line = match.string[match.start(match.lastgroup or 0) : match.end()]
    try:
        if match["json"]:
            return _request(json.loads(line)["out"]["meta_info"], line)
        if match["stats"]:
            found = _STATS.search(line).groupdict()  # type: ignore[union-attr]
            numbers = {name: float(found[name]) for name in _NUMBERED if found[name]}
            return _request(found | numbers, "")._replace(scheduler=True)
        request, _, info = line.rpartition("'meta_info': {")
        if not (request and info.rstrip().endswith("}")):
            return None
        named = re.match("'id': '(.*?)'", info)
        reason = {"type": "abort"} if "'type': 'abort'" in info else None
        numbers = {name: float(value) for name, value in _NUMBERS.findall(info)}
        return _request({"id": named and named[1], "finish_reason": reason, **numbers}, request)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def _request(info: dict[str, Any], request: str) -> Logged:
    reason = info.get("finish_reason")
    aborted = isinstance(reason, dict) and reason.get("type") == "abort"
    if "prompt_tokens" not in info and not aborted:
        raise ValueError("lacks prompt_tokens")
    tokens = {name: 0 if info.get(name) is None else info[name] for name in _NUMBERED[:3]}
    for name, value in tokens.items():
        if not is_count(value):
            raise ValueError(f"has a value for {name} that is not a count of tokens")
    prompt, output, cached = map(int, tokens.values())
    seconds = info.get("request_received_ts")
    if seconds is not None and (type(seconds) not in (int, float) or not 0 <= seconds < _LATEST_S):
        raise ValueError("has a request_received_ts that is not a time in seconds")
    warm_up = output == _WARM_UP_TOKENS and bool(_WARM_UP.search(request))
    when = np.nan if seconds is None else seconds
    return Logged(str(info.get("id") or ""), when, prompt, output, min(cached, prompt), aborted, warm_up)


def is_count(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= MOST_COUNTED and not value % 1


def served(requests: Sequence[Logged], cut: int) -> tuple[pd.DataFrame, list[str]]:
    """Those that were the users' load, and notes on the rest."""
    rows = pd.DataFrame(requests, columns=Logged._fields)
    if not rows.scheduler.all():
        rows = rows[~rows.scheduler]
    # Each rank may log a request at its own time, and a client may use one id twice.
    rows = rows.sort_values("seconds", kind="stable")
    again = rows.groupby(["id", "input_tokens", "output_tokens"]).seconds.diff() <= rows.scheduler * 1.0
    rows = rows[~(again & (rows.id != ""))]
    probes = rows.id.str.contains("HEALTH_CHECK", regex=False).astype(bool)
    # Where prompts were not logged, the warm-up is known by its size and by coming first.
    small = (
        (rows.output_tokens == _WARM_UP_TOKENS)
        & (rows.input_tokens <= _LONGEST_WARM_UP)
        & (not rows.warm_up.any())
    )
    warm_up = (
        rows.warm_up | (small & (small | probes).cummin() & bool(not (small | probes).all()))
    ) & ~probes
    empty = ((rows.output_tokens == 0) | (rows.input_tokens == 0)) & ~probes
    left_out = {
        "health check": probes.sum(),
        "warm-up request": warm_up.sum(),
        "failed or unanswered request": empty.sum(),
        "unfinished line": cut,
    }
    rows, notes = rows[~(probes | warm_up | empty)], []
    listed = ", ".join(count(int(number), name) for name, number in left_out.items() if number)
    if rows.empty:
        raise ValueError("holds no requests that were answered" + f", only {listed}" * bool(listed))
    if listed:
        notes.append(f"Left out of the log: {listed}.")
    if aborted := int(rows.aborted.sum()):
        notes.append(f"The log has {count(aborted, 'aborted request')}, counted as far as answered.")
    if rows.seconds.isna().all():
        notes.append("The log has no arrival times, so its requests arrive at random.")
    elif untimed := int(rows.seconds.isna().sum()):
        notes.append(f"Left out {count(untimed, 'request')} with no arrival time.")
        rows = rows.dropna(subset="seconds")
    return rows[["seconds", "input_tokens", "output_tokens", "cached_tokens"]], notes
