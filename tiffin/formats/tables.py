"""Reads CSV as spreadsheets really save it."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, TextIO

from tiffin.errors import BadInput
from tiffin.messages import MAX_BODY_BYTES

INPUT_COLUMNS = (("inputs",), ("question", "context"))

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # never in a decoded body
_HEADER_SEARCH_ROWS = 20  # a title or Excel's "sep=;" may stand above the header

csv.field_size_limit(MAX_BODY_BYTES)


def csv_inputs(text: str) -> list[Any]:
    """Strings from a column named inputs, or objects from columns named question and context."""
    table = Table(lambda: io.StringIO(text, newline=""), INPUT_COLUMNS)
    inputs: list[Any] = []
    for cells, fault in table.rows():
        if fault:
            raise BadInput(fault)
        named = {name: cells[at] for name, at in table.wanted.items()}
        inputs.append(named if len(named) > 1 else named.popitem()[1])
    return inputs


def is_fixed_header(line: str, columns: Sequence[str]) -> bool:
    """For a file that was cut at line ends. Only its first piece has the header, so any other order is refused."""
    names = [name.strip("\"' ") for name in _names(re.split(f"[{_DELIMITERS}]", line))]
    if names != list(columns) and set(columns) <= set(names):
        raise BadInput(f"in a batch transform, the CSV's columns must be exactly {','.join(columns)}")
    return names == list(columns)


def csv_record(line: str, columns: Sequence[str], delimiter: str) -> Any:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, strict=True))
    except csv.Error:
        raise BadInput("the record has a stray or unclosed quote") from None
    if cells == list(columns):
        raise BadInput("this is the header, which must be the first line; those above it were taken as records")
    if len(cells) != len(columns):
        wanted = f"exactly {','.join(columns)}; quote any text that holds {delimiter!r}"
        raise BadInput(f"the record has {len(cells)} cells, and the columns must be {wanted}")
    return dict(zip(columns, cells, strict=True)) if cells[1:] else cells[0]


class Table:
    """Its header is the first row that has one of the sets of columns, whatever their case."""

    def __init__(self, open_text: Callable[[], TextIO], column_sets: Sequence[Sequence[str]], hint: str = "") -> None:
        self._open = open_text
        with open_text() as file:
            start = file.read(1 << 16)
        if start.startswith("```"):
            raise BadInput("the CSV is wrapped in a Markdown code fence; remove its first and last lines")
        found = [
            (skipped, -len(cells), delimiter, cells, wanted)
            for delimiter in _DELIMITERS
            for skipped, cells, wanted in _headers(_first_rows(start, delimiter), column_sets)
        ]
        if not found:
            choices = (f"{'columns' if each[1:] else 'a column'} named {' and '.join(each)}" for each in column_sets)
            raise BadInput(f"the CSV needs a header with {', or '.join(choices)}{hint}")
        self._skipped, _, delimiter, cells, wanted = min(found)
        self.header = [cell.replace("\ufeff", "").strip() for cell in cells]
        self._names = _names(cells)
        self.wanted = {name: self._names.index(name.strip().lower()) for name in wanted}
        for name, at in self.wanted.items():
            if self._names.count(self._names[at]) > 1:
                raise BadInput(f"the CSV header has two columns named {name}")
        # A lone column is saved with its commas unquoted wherever the list separator is a semicolon.
        self._delimiter = delimiter if len(cells) > 1 else _NO_DELIMITER
        # A cell's leading spaces are its own, unless the header has a space after a delimiter too.
        as_written = _first_rows(start, delimiter, spaced=False)
        self._spaced = len(cells) > 1 and f"{delimiter} " in delimiter.join(as_written[self._skipped])
        self._quote: str | None = '"'
        if self._delimiter == "\t":  # spreadsheets quote tab-separated cells, and most other tools do not
            try:
                all(self._lines())
            except BadInput:
                self._quote = None

    def rows(self) -> Iterator[tuple[list[str], str | None]]:
        """Each row's cells, and what is wrong with it. Raises where the rows cannot be told apart."""
        width, last = len(self.header), max(self.wanted.values())
        for line, cells in self._lines():
            blank = not any(map(str.strip, cells)) and not (width == 1 and cells == [""])  # "" is an empty text
            if blank or (width > 1 and _names(cells[: width + 1]) == self._names):  # joined files repeat their header
                continue
            if self._delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                raise BadInput(f"a quote that ends on line {line} spans rows; double each quote that is part of a text")
            fault = None
            if len(cells) <= last or any(map(str.strip, cells[width:])):
                fault = f"line {line} of the CSV has {len(cells)} cells, but its header has {width}; "
                fault += f"quote any text that holds {self._delimiter!r}"
            yield cells, fault

    def _lines(self) -> Iterator[tuple[int, list[str]]]:
        with self._open() as file:
            reader = csv.reader(
                file, delimiter=self._delimiter, quotechar=self._quote, skipinitialspace=self._spaced, strict=True
            )
            try:
                yield from ((reader.line_num, cells) for cells in islice(reader, self._skipped + 1, None))
            except csv.Error:
                raise BadInput(f"line {reader.line_num} of the CSV has a stray or unclosed quote") from None


def _first_rows(text: str, delimiter: str, spaced: bool = True) -> list[list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=spaced)
    return list(islice(reader, _HEADER_SEARCH_ROWS))


def _headers(
    rows: list[list[str]], column_sets: Sequence[Sequence[str]]
) -> Iterator[tuple[int, list[str], Sequence[str]]]:
    widest = 0
    for skipped, cells in enumerate(rows):
        filled = sum(map(bool, _names(cells)))
        wanted = next((each for each in column_sets if set(_names(each)) <= set(_names(cells))), None)
        # A word such as "text" may well be a value. Then what stands above it is too wide to be a title.
        if wanted and (wanted in INPUT_COLUMNS or widest < filled):
            yield skipped, cells, wanted
        widest = max(widest, filled)


def _names(cells: Sequence[str]) -> list[str]:
    return [cell.replace("\ufeff", "").strip().lower() for cell in cells]
