"""An untrusted SQLite file, read into NumPy columns."""

import functools
import itertools
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gpuscope.readers import limits
from gpuscope.readers.cleaning.text import printable
from gpuscope.trace import Ints

Columns = dict[str, Ints]

ABSENT = -(1 << 63)
# A table that went through pandas has floats in every column that held a NULL.
_INTEGER = """case typeof("{name}") when 'integer' then "{name}"
    when 'real' then cast("{name}" as integer) else {default} end"""
_IDS_PER_QUERY = 20_000


class Database:
    """Tables and columns come and go between nsys releases, so whatever is absent reads as empty."""

    def __init__(self, path: Path) -> None:
        # `immutable` takes no lock and makes no journal, even for a file in WAL mode.
        self._connection = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro&immutable=1", uri=True)
        self._connection.text_factory = functools.partial(str, errors="replace")
        self.cut = _is_cut(path)
        # A damaged tree can list its pages over and over. No sound table has this many rows.
        self._most_rows = path.stat().st_size // 6
        # Nor does reading a sound file take this much work, whatever its schema makes SQLite compute.
        ticks, most_ticks = itertools.count(), 100 + path.stat().st_size // 500
        self._connection.set_progress_handler(lambda: next(ticks) > most_ticks, 100_000)
        self._tables: set[str] | None = None
        self.damaged: set[str] = set()  # the tables whose rows stopped early

    def close(self) -> None:
        self._connection.close()

    @property
    def tables(self) -> set[str]:
        """Stored tables only: a view or a virtual table could compute for ever."""
        if self._tables is None:
            self._connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, limits.RECORD_BYTES)
            # Without `writable_schema`, SQLite refuses a file that is shorter than its header says.
            for setting in ("trusted_schema = off", "cell_size_check = on", "writable_schema = on"):
                self._connection.execute(f"pragma {setting}")
            listed = self._connection.execute(
                "select type, name, rootpage, sql from sqlite_master"
            ).fetchall()
            # SQLite goes by the statement, so the type beside it is not enough.
            other = {name for _, name, _, sql in listed if not str(sql).upper().startswith("CREATE TABLE")}
            stored = {name for kind, name, page, _ in listed if kind == "table" and page} - other
            self._tables = set(map(_printable, stored))
        return self._tables

    def column_names(self, table: str) -> set[str]:
        if table not in self.tables:
            return set()
        return {row[1] for row in self._connection.execute(f'pragma table_info("{table}")')}

    def rows(self, table: str, *columns: str) -> Iterator[Any]:
        present = self.column_names(table)
        found = self._select(table, [f'"{name}"' if name in present else "null" for name in columns])
        return (tuple(map(_printable, row)) for row in found)

    def texts(self, table: str, column: str) -> Iterator[str]:
        """For a table with many rows, so none is made printable. Anything but text reads as empty."""
        wanted = f"""case typeof("{column}") when 'text' then "{column}" else '' end"""
        return itertools.chain.from_iterable(
            self._select(table, [wanted if column in self.column_names(table) else "''"])
        )

    def integers(self, table: str, *columns: str) -> Columns:
        """Anything but a number reads as -1, or as ABSENT in "start" and "end"."""
        present = self.column_names(table)
        defaults = {name: ABSENT if name in ("start", "end") else -1 for name in columns}
        stored = [name for name in columns if name in present]
        wanted = [_INTEGER.format(name=name, default=defaults[name]) for name in stored]
        values = np.fromiter(itertools.chain.from_iterable(self._select(table, wanted or ["0"])), np.int64)
        grid = values.reshape(-1, len(stored) or 1)
        return {
            n: grid[:, stored.index(n)] if n in stored else np.full(len(grid), defaults[n]) for n in columns
        }

    def strings(self, ids: Ints) -> Mapping[int, str]:
        """The text of these ids. The table can hold far more, such as every symbol of every stack."""
        wanted = (
            np.unique(ids[ids >= 0]).tolist() if {"id", "value"} <= self.column_names("StringIds") else []
        )
        texts: dict[int, str] = {}
        for first in range(0, len(wanted), _IDS_PER_QUERY):
            listed = ",".join(map(str, wanted[first : first + _IDS_PER_QUERY]))
            texts.update(self._select("StringIds", ["id", "value"], f"id in ({listed})"))
        return {key: printable(text) for key, text in texts.items() if isinstance(text, str)}

    def _select(self, table: str, expressions: list[str], where: str = "1") -> Iterator[Any]:
        """The rows up to the first page that is damaged or missing."""
        if table not in self.tables:
            return
        # Without an index, so that two reads of one table give its rows in one order.
        query = f'select {", ".join(expressions)} from "{table}" not indexed where {where}'
        try:
            # `chain` keeps an abandoned generator from closing its cursor after the database.
            yield from itertools.chain(self._connection.execute(f"{query} limit {self._most_rows}"))
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_CORRUPT:
                raise
            self.damaged.add(table)


def _printable(value: Any) -> Any:
    return printable(value) if isinstance(value, str) else value


def _is_cut(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(100)
    page_bytes, pages = int.from_bytes(header[16:18]), int.from_bytes(header[28:32])
    return path.stat().st_size < pages * (1 << 16 if page_bytes == 1 else page_bytes)
