"""Reads a run folder's metrics.json, or a saved reply of /metrics or /v1/loads."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from gpuscope.errors import InputError
from gpuscope.readers.files.listing import list_files, named_like_trace
from gpuscope.readers.files.source import Source
from gpuscope.readers.inputs.metrics import ServerMetrics, Stretch, summarise
from gpuscope.readers.inputs.metrics_scrape import ROLES, is_amount, parse_loads, parse_metrics
from gpuscope.readers.inputs.tables import read_text
from gpuscope.trace import Finding

NAME, FORMAT = "metrics.json", 1
_LARGEST_BYTES = 64 * 2**20
_HEAD_BYTES = 2**16
_KEY = re.compile(r"[a-z_.]+(<=(inf|\d+(\.\d+)?(e[-+]\d+)?))?")
_ITERATION = re.compile(r"^[^\n{]{0,200}Iteration\(\d+\): \d+ context requests", re.M)
_SIGNS = re.compile(
    r'^(# (HELP|TYPE) )?(vllm|sglang):\w+[ {]|\A\s*\{.*"(loads|unprofiled)"\s*:\s*[\[{]', re.M | re.S
)


def read_metrics(path: str | PathLike[str]) -> ServerMetrics | None:
    """`path` is a run folder or a file. None if it holds no metrics."""
    file = Path(path)
    in_run = file.is_dir()
    file = file / NAME if in_run else file
    if not (file.is_file() and (in_run or _looks_like_metrics(file))):
        return None
    try:
        return _parse(read_text(file, _LARGEST_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        cause = f"its metrics cannot be read ({getattr(error, 'strerror', None) or error})"
        raise InputError(file, cause, "Take them again with record --server URL --metrics-only.") from None


def metrics_alone(path: Path) -> ServerMetrics | None:
    """The metrics, if `path` is a file of them or a run folder that has no traces."""
    # The trace readers explain a path that cannot be read.
    with suppress(OSError):
        is_run = (path / NAME).is_file() and (path / "run.json").is_file()
        if path.is_file() or (is_run and not any(map(named_like_trace, list_files([path]).files))):
            return read_metrics(path)
    return None


def metrics_beside(folders: Sequence[Path]) -> tuple[ServerMetrics | None, list[Finding]]:
    """For the run folders of one job's traces. Metrics that cannot be used cost only themselves."""
    try:
        found = {each for folder in folders if (each := read_metrics(folder))}
    except InputError as error:
        return None, [Finding("unreadable_metrics", f"{error.source}: {error.cause}.", error.remedy)]
    return found.pop() if len(found) == 1 else None, []


def _looks_like_metrics(file: Path) -> bool:
    try:
        head = _head(file)
    except (OSError, InputError):
        return False
    # A trace may quote the engine: Nsight's database holds its log.
    if "\0" in head or '"traceEvents"' in head:
        return False
    if _ITERATION.search(head):
        cause = "vLLM's iteration log times only the wait for a step's result, which is no step time"
        raise InputError(file, cause, "Use record --server URL --metrics-only.")
    return bool(_SIGNS.search(head))


def _head(file: Path) -> str:
    with file.open("rb") as raw:
        start = next(Source(file, raw, _HEAD_BYTES).text_blocks())
    return start.decode(errors="replace").replace("\r", "\n")


def _parse(text: str) -> ServerMetrics:
    if text.lstrip().startswith("{"):
        found = json.loads(text)
        if "loads" not in found:
            return _recorded(found)
        scrape = parse_loads(found)
    else:
        scrape = parse_metrics(text)
    if scrape is None:
        raise ValueError("it holds none of vLLM's or SGLang's")
    return summarise(scrape.engine, scrape.role, Stretch(scrape.totals, scrape.levels))


def _recorded(found: dict[str, Any]) -> ServerMetrics:
    if found.get("format") != FORMAT or found["format"] is True:
        raise ValueError(f"its format is not {FORMAT}")
    if found.get("engine") not in ("vllm", "sglang") or found.get("role") not in (*ROLES, None):
        raise ValueError("its engine or role is unknown")
    after = None if found.get("after") is None else _stretch(found["after"])
    return summarise(found["engine"], found.get("role"), _stretch(found.get("unprofiled")), after)


def _stretch(found: object) -> Stretch:
    parts = [found.get(key) if isinstance(found, dict) else None for key in ("totals", "levels")]
    checked = [
        part
        for part in parts
        if isinstance(part, dict) and all(_KEY.fullmatch(key) and is_amount(n) for key, n in part.items())
    ]
    if len(checked) < len(parts):
        raise ValueError("its totals or levels are missing, or are not all counts")
    return Stretch(*checked)
