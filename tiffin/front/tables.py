"""Reads the inputs in a CSV body, as spreadsheets really save it."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from typing import Any

from tiffin.errors import BadInput
from tiffin.front.media import MAX_BODY_BYTES

_COLUMN_SETS = (("inputs",), ("question", "context"))
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # never in a decoded body
_HEADER_SEARCH_ROWS = 20  # a title or Excel's "sep=;" may stand above the header

csv.field_size_limit(MAX_BODY_BYTES)


def csv_inputs(text: str) -> list[Any]:
    """Strings from a column named inputs, or objects from columns named question and context."""
    delimiter, skipped, header = _find_header(text)
    for name in _wanted(header):
        if header.count(name) > 1:
            raise BadInput(f"the CSV header has two columns named {name}")
    # A lone column is saved with its commas unquoted wherever the list separator is a semicolon.
    delimiter = delimiter if len(header) > 1 else _NO_DELIMITER
    for quote in ('"', None):
        lines = io.StringIO(text, newline="")
        reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=len(header) > 1, strict=True)
        try:
            rows = ((reader.line_num, cells) for cells in islice(reader, skipped + 1, None))
            return list(_inputs(rows, header, delimiter))
        except csv.Error:
            if delimiter != "\t":  # spreadsheets quote tab-separated cells, and most other tools do not
                break
    raise BadInput(f"line {reader.line_num} of the CSV has a stray or unclosed quote")


def _inputs(rows: Iterator[tuple[int, list[str]]], header: list[str], delimiter: str) -> Iterator[Any]:
    columns, lone = {name: header.index(name) for name in _wanted(header)}, len(header) == 1
    last = max(columns.values())
    for line, cells in rows:
        blank = not any(map(str.strip, cells)) and not (lone and cells == [""])  # "" is an empty text
        if blank or (not lone and _names(cells[: len(header) + 1]) == header):  # joined files repeat their header
            continue
        if len(cells) <= last or any(map(str.strip, cells[len(header) :])):
            raise BadInput(
                f"line {line} of the CSV has {len(cells)} cells, but its header has {len(header)}; "
                f"quote any text that holds {delimiter!r}"
            )
        if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            raise BadInput(f"a quote that ends on line {line} spans rows; double each quote that is part of a text")
        yield cells[last] if len(columns) == 1 else {name: cells[at] for name, at in columns.items()}


def _find_header(text: str) -> tuple[str, int, list[str]]:
    """The delimiter, the number of rows above the header, and the header."""
    found = (
        (skipped, -len(names), delimiter, names)
        for delimiter in _DELIMITERS
        for skipped, names in enumerate(_first_rows(text, delimiter))
        if _wanted(names)
    )
    best = min(found, default=None)
    if best is None:
        raise BadInput("the CSV needs a header with a column named inputs, or columns named question and context")
    return best[2], best[0], best[3]


def _wanted(header: list[str]) -> tuple[str, ...]:
    return next((names for names in _COLUMN_SETS if set(names) <= set(header)), ())


def _first_rows(text: str, delimiter: str) -> Iterator[list[str]]:
    reader = csv.reader(io.StringIO(text[: 1 << 16], newline=""), delimiter=delimiter, skipinitialspace=True)
    return map(_names, islice(reader, _HEADER_SEARCH_ROWS))


def _names(cells: list[str]) -> list[str]:
    return [cell.replace("\ufeff", "").strip().lower() for cell in cells]
