"""Indented JSON. Python indents in its slow encoder only, so the rows of tables go through the quick one."""

import json
from itertools import chain
from typing import Any

_CELLS = (str, int, float, type(None))


def json_text(value: Any, line: str = "\n") -> str:
    """As `json.dumps` gives it with an indent of two. `line` begins each of its lines but the first."""
    inner = line + "  "
    if isinstance(value, dict) and set(map(type, value)) == {str}:
        items = (f"{json.dumps(key)}: {json_text(each, inner)}" for key, each in value.items())
        return f"{{{inner}{f',{inner}'.join(items)}{line}}}"
    # No string holds a bare line break, so only the layout is replaced.
    if not _is_table(value):
        return json.dumps(value, indent=2, allow_nan=False).replace("\n", line)
    cell = inner + "  "
    rows = json.dumps(value, separators=(f",{cell}", ": "), allow_nan=False)[2:-2]
    rows = rows.replace(f"}},{cell}{{", f"{inner}}},{inner}{{{cell}")
    return f"[{inner}{{{cell}{rows}{inner}}}{line}]"


def _is_table(value: Any) -> bool:
    if not (isinstance(value, list) and set(map(type, value)) == {dict} and all(value)):
        return False
    kinds = set(map(type, chain.from_iterable(map(dict.values, value))))
    return all(issubclass(kind, _CELLS) for kind in kinds)
