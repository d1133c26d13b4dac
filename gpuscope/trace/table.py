"""Tables as dataclasses of equally long NumPy columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.signedinteger[Any]]
Floats = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]

# Marks a value that the trace does not give, in any integer column.
MISSING = -1


@dataclass(frozen=True, eq=False)
class Table:
    """Each field is a column, annotated with its exact dtype."""

    def __len__(self) -> int:
        return len(getattr(self, next(iter(_schema(type(self))))))

    def columns(self) -> dict[str, NDArray[Any]]:
        return {name: getattr(self, name) for name in _schema(type(self))}

    def take(self, rows: Ints | Mask | slice) -> Self:
        return type(self)(**{name: column[rows] for name, column in self.columns().items()})

    @classmethod
    def schema(cls) -> dict[str, np.dtype[Any]]:
        return dict(_schema(cls))

    @classmethod
    def of(cls, rows: int = 0, **given: ArrayLike) -> Self:
        """Build from arrays or scalars. Columns that are not given are MISSING."""
        dtypes = _schema(cls)
        if unknown := given.keys() - dtypes.keys():
            raise TypeError(f"{cls.__name__} has no column {sorted(unknown)}")
        columns = {name: np.asarray(given.get(name, MISSING), dtype) for name, dtype in dtypes.items()}
        return cls(**{name: c if c.shape == (rows,) else np.full(rows, c) for name, c in columns.items()})

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        if len(parts) < 2:
            return parts[0] if parts else cls.of()
        return cls(**{name: np.concatenate([getattr(p, name) for p in parts]) for name in cls.schema()})


def _dtypes(table: Any) -> dict[str, np.dtype[Any]]:
    return {field.name: np.dtype(field.type.__metadata__[0]) for field in fields(table)}  # type: ignore[union-attr]


_schema: Callable[[Any], dict[str, np.dtype[Any]]] = cache(_dtypes)

Int8 = Annotated[Ints, np.int8]
Int32 = Annotated[Ints, np.int32]
Int64 = Annotated[Ints, np.int64]
