"""Results as plain data for JSON. A value that the trace cannot give is null."""

import math
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import pandas as pd

SCHEMA = 1
_AS_THEY_ARE = (str, int, type(None))


def result_data(result: object) -> dict[str, Any]:
    return {"schema": SCHEMA, **plain(result)}


def plain(value: Any) -> Any:
    if type(value) in _AS_THEY_ARE:
        return value
    if isinstance(value, pd.DataFrame):
        names, columns = [str(name) for name in value], [_column(column) for _, column in value.items()]
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
    if is_dataclass(value):
        return {
            field.name: plain(getattr(value, field.name)) for field in fields(value) if field.name[0] != "_"
        }
    if isinstance(value, dict):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if value is pd.NA or (isinstance(value, float) and not math.isfinite(value)) else value


def _column(column: Any) -> list[Any]:
    """A table can have a row for each of many thousand kernels, so the usual columns skip `plain`."""
    cells: list[Any] = column.to_numpy(object, na_value=None).tolist()
    if all(issubclass(kind, _AS_THEY_ARE) and kind is not np.str_ for kind in set(map(type, cells))):
        return cells
    return [cell if type(cell) is float and math.isfinite(cell) else plain(cell) for cell in cells]
