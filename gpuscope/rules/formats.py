"""What a kernel's name shows of its operands: their number formats, and attention's head size."""

import functools
import re
import tomllib
from pathlib import Path
from typing import Any


def product_formats(name: str) -> tuple[str | None, str | None]:
    """Of a GEMM's weights and of its input."""
    rule = _first("product", name)
    return rule.get("weights"), rule.get("inputs")


def cache_format(name: str) -> str | None:
    return _first("cache", name).get("precision")


def head_size(name: str) -> int | None:
    found = (re.search(pattern, name.lower()) for pattern in _rules()["head_sizes"])
    return next((int(each[1]) for each in found if each and len(each[1]) < 6), None)


def is_softmax_attention(name: str) -> bool:
    return bool(re.search(_rules()["softmax_attention"], name.lower()))


@functools.lru_cache(1 << 14)
def _first(kind: str, name: str) -> dict[str, str]:
    name = name.lower()
    return next((rule for pattern, rule in _compiled(kind) if pattern.search(name)), {})


@functools.cache
def _compiled(kind: str) -> list[tuple[re.Pattern[str], dict[str, str]]]:
    return [(re.compile(r["match"], re.VERBOSE if "\n" in r["match"] else 0), r) for r in _rules()[kind]]


@functools.cache
def _rules() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
