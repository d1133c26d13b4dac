"""Small tables as people save them: any delimiter, encoding and header case, titles, blank rows.

The functions raise ValueError with the line and the cause, and `explained` adds the file.
"""

import csv
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gpuscope.errors import InputError
from gpuscope.readers.files.source import Source
from gpuscope.readers.limits import MIB

if TYPE_CHECKING:  # options and configs are read before a trace, which need not wait for pandas
    import pandas as pd

# For each column, the names that it goes by, in lower case and without punctuation.
Columns = Mapping[str, Sequence[str]]
_OBJECT_LINE = re.compile(r"^[ \t\[]*\{", re.MULTILINE)
# A terminal's colours, and the zeros that a log has once it was truncated while open.
_NO_TEXT = re.compile(rb"\x1b\[[0-9;]*m|\x00+")
_HEADER_CHARACTERS = 1 << 14
_SPACES = "' \u00a0\u202f\u2019"


@contextmanager
def explained(path: str | PathLike[str], remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(path, f"cannot be read ({cause})", remedy) from error
    except (ValueError, csv.Error) as error:
        raise InputError(path, str(error), remedy) from error


def read_text(path: str | PathLike[str], most_bytes: float = math.inf) -> str:
    data = bytearray()
    with Path(path).open("rb") as file:
        source = Source(Path(path), file)
        for block in source.text_blocks():
            data += block
            if len(data) > most_bytes:
                raise ValueError(f"is larger than {most_bytes // MIB} MiB")
    if source.damage:
        raise ValueError(f"cannot be read (the compressed data {source.damage})")
    return (
        _NO_TEXT.sub(b"", data)
        .decode(errors="replace")
        .replace("\r\n", "\n")
        .replace("\r", "\n")
        .rstrip("\x1a")
    )


def read_json(path: str | PathLike[str], most_bytes: float = math.inf) -> Any:
    text = read_text(path, most_bytes)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON ({error})") from error


def is_json(text: str) -> bool:
    return bool(_OBJECT_LINE.search(text[:4096]))


def possible_headers(line: str) -> Iterator[tuple[str, list[str]]]:
    """The line's cells under each delimiter, as spreadsheets change it."""
    for delimiter in ",;\t|":
        reader = csv.reader([line[:_HEADER_CHARACTERS]], delimiter=delimiter, skipinitialspace=True)
        yield delimiter, _stripped(next(reader, []))


def csv_rows(lines: Sequence[str], delimiter: str, above: int) -> Iterator[tuple[int, list[str]]]:
    """Each row that is neither blank nor a comment, with its line in a file that has `above` before these."""
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    for cells in map(_stripped, reader):
        if any(cells) and not cells[0].startswith("#"):
            yield above + reader.line_num, cells


def csv_cells(
    text: str,
    columns: Columns,
    optional: Columns | None = None,
    wanted: Callable[[int, list[str]], bool] = lambda line, cells: True,
) -> "pd.DataFrame":
    """The text of the `wanted` rows, indexed by line, in the `columns` and the `optional` ones that exist."""
    lines = text.split("\n")
    above, delimiter, header, positions = _header(lines, columns)
    others = {
        name: position
        for name, names in (optional or {}).items()
        for position in [place for place, title in enumerate(header) if plain_name(title) in names][:1]
    }
    rows = []
    for line, cells in csv_rows(lines[above:], delimiter, above):
        if cells == header or not wanted(line, cells):
            continue
        if len(cells) <= max(positions) or "".join(cells[len(header) :]).strip():
            raise ValueError(f"line {line} has {len(cells)} fields, and the header has {len(header)}")
        cells += [""] * (len(header) - len(cells))
        rows.append((line, *(cells[position] for position in (*positions, *others.values()))))
    return _cells(rows, [*columns, *others])


def json_cells(text: str, columns: Columns) -> "pd.DataFrame":
    """The same for JSON objects."""
    layouts: dict[tuple[str, ...], dict[str, int]] = {}
    rows = []
    for line, record in json_records(text):
        if (names := tuple(record)) not in layouts:
            layouts[names] = _positions(names, columns)
        if len(positions := layouts[names]) < len(columns):
            raise ValueError(f"line {line} lacks {_lacking(positions, columns)}")
        rows.append((line, *(str(record[names[position]]).strip() for position in positions.values())))
    return _cells(rows, columns)


def json_records(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Objects one after another, on a line each or not, or lists of them, with the line of each."""
    decoder, space = json.JSONDecoder(), re.compile(r"\s*")
    end, line, counted = 0, 1, 0
    while (start := space.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"line {getattr(error, 'lineno', line)} is not valid JSON") from error
        for record in value if isinstance(value, list) else [value]:
            yield line, record if isinstance(record, dict) else {}


def counts(cells: "pd.Series[str]", expected: str, least: int = 0, most: int = 2**31) -> NDArray[np.int64]:
    import pandas as pd

    # A count is whole, so a mark before exactly three digits can only group thousands.
    grouped = cells.str.fullmatch(f"[1-9][0-9]{{0,2}}(?:[,.{_SPACES}][0-9]{{3}})+")
    # Except in "1.000", which may be one.
    refuse(cells, cells.str.fullmatch(r"[1-9][0-9]{0,2}\.000"), "plainly a whole number or thousands")
    digits = cells.mask(grouped, cells.str.replace("[^0-9]", "", regex=True)).str.replace(",", ".")
    numbers = pd.to_numeric(digits, errors="coerce")
    refuse(cells, ~numbers.between(least, most) | (numbers % 1 != 0), expected)
    return numbers.to_numpy(np.int64)


def decimals(cells: "pd.Series[str]", expected: str) -> NDArray[np.float64]:
    """Positive numbers. "1,234" is read by the decimal mark that the other cells show."""
    import pandas as pd

    bare = cells.str.replace(f"[{_SPACES}]", "", regex=True)
    unclear = bare.str.fullmatch("[1-9][0-9]{0,2}[,.][0-9]{3}|[1-9][0-9]{0,2}(?:,[0-9]{3})+")
    marks = bare[~unclear].str.extract("([,.])[^,.]*$")[0].dropna()
    if marks.empty:
        refuse(cells, unclear & bare.str.contains(","), "plainly a decimal or thousands")
    mark, group = (",", ".") if len(marks) and marks.mode()[0] == "," else (".", ",")
    grouped = bare.str.fullmatch(f"[1-9][0-9]{{0,2}}(?:[{group}][0-9]{{3}})+(?:[{mark}][0-9]*)?")
    refuse(
        cells, ~grouped & bare.str.contains(group, regex=False), f"{expected} with the decimal mark {mark!r}"
    )
    numbers = pd.to_numeric(bare.str.replace(group, "").str.replace(",", "."), errors="coerce")
    refuse(cells, ~numbers.between(1e-4, 1e9), expected)
    return numbers.to_numpy(np.float64)


def refuse(cells: "pd.Series[str]", bad: "pd.Series[bool]", expected: str) -> None:
    if bad.any():
        first = int(bad.to_numpy().argmax())
        raise ValueError(f"line {cells.index[first]} has {cells.iloc[first][:40]!r}, which is not {expected}")


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _stripped(cells: list[str]) -> list[str]:
    return list(map(str.strip, cells))


def _header(lines: list[str], columns: Columns) -> tuple[int, str, list[str], list[int]]:
    nearest: dict[str, int] = {}
    # People put a title above the header.
    for number, line in enumerate(lines[:50], 1):
        for delimiter, header in possible_headers(line):
            positions = _positions(header, columns)
            if len(positions) == len(columns):
                return number, delimiter, header, list(positions.values())
            nearest = max(nearest, positions, key=len)
    raise ValueError(f"has no header that names {_lacking(nearest, columns)}")


def _positions(names: Sequence[str], columns: Columns) -> dict[str, int]:
    plain = list(map(plain_name, names))
    found = {column: [i for i, name in enumerate(plain) if name in columns[column]] for column in columns}
    for column, indices in found.items():
        if len(indices) > 1 and all(found.values()):
            raise ValueError(f"has {len(indices)} columns for {column}")
    return {column: indices[0] for column, indices in found.items() if indices}


def _lacking(positions: dict[str, int], columns: Columns) -> str:
    return ", ".join(column for column in columns if column not in positions)


def _cells(rows: Sequence[tuple[Any, ...]], columns: Iterable[str]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(rows, columns=["line", *columns], dtype=object).set_index("line")
