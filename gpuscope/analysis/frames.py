"""Builds result frames in which a missing value is null and nanoseconds stay integers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from gpuscope.analysis.arrays import marked
from gpuscope.trace import MISSING, Ints


def frame(records: Sequence[Mapping[str, Any]], columns: str) -> pd.DataFrame:
    """`columns` names them all, so that a frame with no rows has them too."""
    return pd.DataFrame({name: _column([record[name] for record in records]) for name in columns.split()})


def without_times(table: pd.DataFrame) -> pd.DataFrame:
    """Keeps the counts, and makes null all that was measured."""
    return table.assign(**{name: None for name in table.columns if name.endswith(("_ns", "noise"))})


def nullable(values: Ints) -> pd.arrays.IntegerArray:
    return pd.arrays.IntegerArray(values.astype(np.int64), values == MISSING)


def texts(strings: Sequence[str], indexes: Ints) -> pd.Categorical:
    used = np.flatnonzero(marked(indexes, len(strings)))
    codes = np.full(len(strings) + 1, MISSING)
    names, codes[used] = np.unique(
        np.array([strings[i] for i in used.tolist()], np.object_), return_inverse=True
    )
    return pd.Categorical.from_codes(codes.take(indexes), pd.Index(names, dtype=object), validate=False)


def _column(values: list[Any]) -> Any:
    known = [value for value in values if value is not None]
    if not known:
        return pd.Series(values, dtype=object)
    if len(known) == len(values):
        return values
    whole = all(isinstance(value, int | np.integer) and not isinstance(value, bool) for value in known)
    return pd.array(values, "Int64") if whole else pd.Series(values)
