"""Writes a job's records as JSON Lines, CSV, a workbook or Parquet."""

import csv
import datetime
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import orjson

from tiffin.errors import StartupError
from tiffin.formats import workbooks
from tiffin.formats.arrow import carried_array
from tiffin.formats.cells import cell_text, csv_cell
from tiffin.formats.row_json import encode, encode_whole, loaded

Record = dict[str, Any]  # The model's answer in a record is an orjson.Fragment.
Records = Callable[[], Iterator[Record]]  # Each call starts again from the first record.
Sink = Callable[[Path, Records], None]

_MAX_SPREAD_COLUMNS = 16
_TIMES = {datetime.date, datetime.datetime, datetime.time, datetime.timedelta}
_GROUP_ROWS = 4096
_GROUP_BYTES = 4 << 20


def write_json_lines(path: Path, records: Records) -> None:
    with path.open("wb") as file:
        file.writelines(encode_whole(record) + b"\n" for record in records())


def write_csv(path: Path, records: Records) -> None:
    header, rows = _as_table(records)
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        # With every cell quoted, a spreadsheet that splits at semicolons cannot start a cell inside one.
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow(map(csv_cell, header))
        writer.writerows(map(csv_cell, cells) for cells in rows())


def write_workbook(path: Path, records: Records) -> None:
    workbooks.write_table(path, *_as_table(records))


def _as_table(records: Records) -> tuple[list[str], Callable[[], Iterator[list[Any]]]]:
    """Returns the header and the rows. If every answer is one small object, each of its fields gets a column."""
    shapes: dict[str, set[tuple[str, ...]]] = {}
    for record in records():
        for name, value in record.items():
            seen = shapes.setdefault(name, set())
            if isinstance(value, orjson.Fragment) and len(seen) < 2:
                seen.add(tuple(_lone_object(loaded(value))))
    fields = {name: seen.pop() if len(seen) == 1 else () for name, seen in shapes.items()}
    header = [f"{name}.{key}" if keys else name for name, keys in fields.items() for key in keys or [""]]

    def cells(record: Record) -> Iterator[Any]:
        for name, keys in fields.items():
            value = record.get(name)
            yield from map(_lone_object(loaded(value)).get, keys) if keys else [value]

    return header, lambda: (list(cells(record)) for record in records())


def _lone_object(value: Any) -> dict[str, Any]:
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return value if isinstance(value, dict) and len(value) <= _MAX_SPREAD_COLUMNS else {}


def write_parquet(path: Path, records: Records) -> None:
    """Writes Parquet. A column whose values have no common type is written as text."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    misfits = (pa.ArrowException, OverflowError, UnicodeError)
    types: dict[str, Any] = {}
    as_text: set[str] = set()
    carried: set[str] = set()  # These columns are copied from the input as Arrow data.

    def column(group: list[Record], name: str, kind: Any = None) -> Any:
        cells = [record.get(name) for record in group]
        if (array := carried_array(cells)) is not None:
            carried.add(name)
            return array
        values = list(map(loaded, cells))
        if name in as_text:
            return pa.array([x if x is None else cell_text(x).encode(errors="replace") for x in values], pa.string())
        kinds = set(map(type, values)) - {type(None)}
        if len(kinds) > 1 and kinds & _TIMES:
            raise pa.ArrowInvalid("a number would become a date, or a date lose its time")
        if {bool, float} <= kinds or (kind == pa.float64() and bool in kinds):
            raise pa.ArrowInvalid("true would become 1.0")
        return pa.array(values, kind)

    for group in _groups(records()):
        for name in dict.fromkeys(name for record in group for name in record):
            try:
                both = (types.setdefault(name, pa.null()), column(group, name).type)
                if name in carried:
                    types[name] = both[1]
                    continue
                schema = pa.unify_schemas([pa.schema({"x": each}) for each in both], promote_options="permissive")
                if schema[0].type != types[name]:
                    pq.ParquetWriter(io.BytesIO(), schema).close()  # This raises for a column of empty objects.
                types[name] = schema[0].type
            except misfits:
                as_text.add(name)

    def attempt() -> bool:
        empty = {name for name, kind in types.items() if kind == pa.null()} - carried
        plain = types | dict.fromkeys(as_text | empty, pa.string())
        schema = pa.schema([(name.encode(errors="replace").decode(), kind) for name, kind in plain.items()])
        with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
            for group in _groups(records()):
                columns = []
                for name, kind in plain.items():
                    try:
                        columns.append(column(group, name, kind))
                    except misfits:  # One cause is a long integer among floats.
                        if name in as_text:
                            raise
                        as_text.add(name)
                        return False
                writer.write_table(pa.Table.from_arrays(columns, schema=schema))
        return True

    while not attempt():
        pass


def _groups(records: Iterator[Record]) -> Iterator[list[Record]]:
    group: list[Record] = []
    size = 0
    for record in records:
        group.append(record)
        size += len(encode(record))
        if len(group) == _GROUP_ROWS or size > _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


_SINKS: dict[str, Sink] = {
    ".jsonl": write_json_lines,
    ".ndjson": write_json_lines,
    ".csv": write_csv,
    ".xlsx": write_workbook,
    ".parquet": write_parquet,
}


def sink_for(path: Path) -> Sink:
    if path.suffix.lower() not in _SINKS:
        raise StartupError(f"{path}: an output's name must end in .jsonl, .csv, .xlsx or .parquet")
    return _SINKS[path.suffix.lower()]
