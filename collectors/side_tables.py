"""Writes a side table. It appears whole or not at all."""

import json
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gpuscope.side_format import FORMAT, METADATA_KEY, table_name

_PENDING = ".table.json"


def write_table(
    folder: Path,
    rank: int,
    kind: str,
    columns: Mapping[str, str],
    rows: Sequence[Mapping[str, Any]],
    **about: object,
) -> None:
    """`columns` gives Arrow's name for each type, with `[]` after it for a list. `about` goes in as JSON.

    A Python without PyArrow leaves the rows for `finish_tables`.
    """
    if find_spec("pyarrow"):
        return _write(folder / table_name(rank, kind), columns, rows, about)
    table = {"columns": columns, "rows": rows, "about": about}
    (folder / f".{table_name(rank, kind)}{_PENDING}").write_text(json.dumps(table))


def finish_tables(folder: Path) -> None:
    for pending in folder.glob(f".*{_PENDING}"):
        _write(folder / pending.name[1:].removesuffix(_PENDING), **json.loads(pending.read_text()))
        pending.unlink()


def _write(
    path: Path, columns: Mapping[str, str], rows: Sequence[Mapping[str, Any]], about: Mapping[str, object]
) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def arrow(name: str) -> Any:
        return pa.list_(arrow(name[:-2])) if name.endswith("[]") else pa.type_for_alias(name)

    metadata = {METADATA_KEY: json.dumps({"format": FORMAT, **about})}
    schema = pa.schema({name: arrow(kind) for name, kind in columns.items()}, metadata)
    spare = path.with_name(f".{path.name}")
    try:
        with spare.open("wb") as file:
            pq.write_table(pa.Table.from_pylist(rows, schema), file, write_page_checksum=True)
        spare.replace(path)
    finally:
        spare.unlink(missing_ok=True)
