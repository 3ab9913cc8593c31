"""Reads CSV as spreadsheets really save it."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, tee
from typing import Any

from tiffin.errors import BadInput, TooLarge
from tiffin.formats.headers import (
    INPUT_COLUMNS,
    MAX_COLUMNS,
    SAMPLED_ROWS,
    Cells,
    ColumnSets,
    find_header,
    names_of,
    no_header,
)
from tiffin.formats.text import lines_of, require_whole
from tiffin.messages import MAX_BODY_BYTES, MAX_INPUTS

MAX_BODY_CELLS = 10_000_000

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\ud800"  # Decoded text never holds a lone surrogate.
_MAX_HEADER_CHARACTERS = 1_000_000
_SAMPLED_CHARACTERS = 2 * _MAX_HEADER_CHARACTERS

csv.field_size_limit(MAX_BODY_BYTES)


class _StrayQuote(BadInput):
    """A stray quote makes it impossible to tell the rows apart."""


def csv_inputs(text: str) -> list[Any]:
    """Returns strings from a column named inputs, or objects from columns named question and context."""
    table = Table(lambda: lines_of(text), INPUT_COLUMNS, is_body=True)
    inputs: list[Any] = []
    for cells, fault in table.rows():
        if fault:
            raise BadInput(fault)
        named = {name: cells[at] for name, at in table.wanted.items()}
        inputs.append(named if len(named) > 1 else named.popitem()[1])
    return inputs


def is_fixed_header(line: str, columns: Sequence[str]) -> bool:
    """Returns whether the line is a header of exactly these columns, in a file that was split at line ends.

    Only the file's first piece has the header, so a header with any other order of columns is refused.
    """
    readings = [names_of(cells) for each in _DELIMITERS for cells in _sample(lines_of(line), each)]
    if list(columns) not in readings and any(set(columns) <= set(names) for names in readings):
        raise BadInput(f"in a batch transform, the CSV's columns must be exactly {','.join(columns)}")
    return list(columns) in readings


def csv_record(line: str, columns: Sequence[str], delimiter: str) -> Any:
    try:
        _, cells = next(_records([line], delimiter))
    except _StrayQuote:
        raise BadInput("the record has a stray or unclosed quote") from None
    if cells == list(columns):
        raise BadInput("this is the header, which must be the first line; those above it were taken as records")
    if len(cells) != len(columns):
        wanted = f"exactly {','.join(columns)}; quote any text that holds {delimiter!r}"
        raise BadInput(f"the record has {len(cells)} cells, and the columns must be {wanted}")
    return dict(zip(columns, cells, strict=True)) if cells[1:] else cells[0]


class Table:
    def __init__(
        self, lines: Callable[[], Iterator[str]], column_sets: ColumnSets, hint: str = "", is_body: bool = False
    ) -> None:
        """Each call of `lines` starts from the top. A body has limits on its rows and cells, and a file has none."""
        self._open, self._is_body = lines, is_body
        if next(lines(), "").startswith("```"):
            raise BadInput("the CSV is wrapped in a Markdown code fence; remove its first and last lines")
        readings = {delimiter: _sample(lines(), delimiter) for delimiter in _DELIMITERS}
        header = find_header(readings, column_sets)
        if not header:
            for delimiter in _DELIMITERS:  # A row that is too wide is the likelier cause.
                if not readings[delimiter]:
                    next(_records(lines(), delimiter, strict=False), None)
            raise no_header("the CSV", readings, column_sets, hint)
        self.header, self.wanted = [cell.strip() for cell in header.cells], header.wanted
        self._names, self._skipped = names_of(header.cells), header.row + 1
        # A lone column is saved with its commas unquoted wherever the list separator is a semicolon.
        self._delimiter = header.delimiter if len(header.cells) > 1 else _NO_DELIMITER
        # A cell's leading spaces are its own, unless the header has a space after a delimiter too.
        self._spaced = any(cell.startswith(" ") for cell in header.cells[1:])
        self._quote: str | None = '"'
        if sum(map(len, header.cells)) > _MAX_HEADER_CHARACTERS:
            raise TooLarge(f"the CSV's header is longer than {_MAX_HEADER_CHARACTERS} characters")
        if self._delimiter == "\t":  # Spreadsheets quote tab-separated cells, and most other tools do not.
            try:
                all(self._filled_rows())
            except _StrayQuote:
                self._quote = None

    def rows(self) -> Iterator[tuple[Cells, str | None]]:
        """Yields each row's cells and its fault, if any. Raises BadInput where the rows cannot be told apart."""
        width, last = len(self.header), max(self.wanted.values())
        for line, cells in self._filled_rows():
            if width > 1 and self._is_header(cells):  # Files that were joined repeat their header.
                continue
            if self._delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                raise BadInput(f"a quote that ends on line {line} spans rows; double each quote that is part of a text")
            fault = None
            if len(cells) <= last or "".join(cells[width:]).strip():
                fault = f"line {line} of the CSV has {len(cells)} cells, but its header has {width}; "
                fault += f"quote any text that holds {self._delimiter!r}"
            yield cells, fault

    def _is_header(self, cells: Cells) -> bool:
        return cells[0].strip().lower() == self._names[0] and names_of(cells) == self._names

    def _filled_rows(self) -> Iterator[tuple[int, Cells]]:
        rows = size = 0
        records = _records(self._open(), self._delimiter, self._quote, self._spaced)
        for line, cells in islice(records, self._skipped, None):
            size += len(cells)
            if self._is_body and size > MAX_BODY_CELLS:
                raise TooLarge(f"the CSV has more than {MAX_BODY_CELLS} cells")
            if "".join(cells).strip() or (len(self.header) == 1 and cells == [""]):  # A quoted "" is an empty text.
                rows += 1
                if self._is_body and rows > MAX_INPUTS:
                    raise TooLarge(f"a request may hold {MAX_INPUTS} inputs, and the CSV has more rows")
                yield line, cells


def _sample(lines: Iterator[str], delimiter: str) -> list[Cells]:
    """Returns the first rows, as far as this delimiter can read them. A cell that follows a space begins with one."""

    def start() -> Iterator[str]:
        room = _SAMPLED_CHARACTERS
        while room > 0 and (line := next(lines, None)) is not None:
            yield line[:room]
            room -= len(line)

    rows: list[Cells] = []
    first, second = tee(start())
    both_ways = _records(first, delimiter, spaced=True, strict=False), _records(second, delimiter, strict=False)
    with suppress(BadInput):
        for (_, spaced), (_, written) in islice(zip(*both_ways, strict=False), SAMPLED_ROWS):
            padding = [" " * cell.startswith(" ") for cell in written] + [""] * len(spaced)
            rows.append([pad + cell for pad, cell in zip(padding, spaced, strict=False)])
    return rows


def _records(
    lines: Iterable[str], delimiter: str, quote: str | None = '"', spaced: bool = False, strict: bool = True
) -> Iterator[tuple[int, Cells]]:
    """Yields each record's cells, after the number of its last line."""
    record: list[str] = []

    def too_wide(line: int) -> TooLarge:
        return TooLarge(f"line {line} of the CSV has more than {MAX_COLUMNS} cells")

    def watched() -> Iterator[str]:
        """Stops a row of too many cells before their memory is spent."""
        size = checked = 0
        for number, line in enumerate(lines, 1):
            if not record:
                size = checked = 0
            record.append(line)
            size += len(line)
            if size >= MAX_COLUMNS and size > 2 * checked:
                checked, text = size, require_whole("".join(record), f"line {number} of the CSV")
                if _many_cells(delimiter, quote, spaced).match(text):
                    raise too_wide(number)
            yield line

    reader = csv.reader(watched(), delimiter=delimiter, quotechar=quote, skipinitialspace=spaced, strict=strict)
    try:
        for cells in reader:
            if len(cells) > MAX_COLUMNS:
                raise too_wide(reader.line_num)
            record.clear()
            yield reader.line_num, cells
    except csv.Error:
        raise _StrayQuote(f"line {reader.line_num} of the CSV has a stray or unclosed quote") from None


def _many_cells(delimiter: str, quote: str | None, spaced: bool) -> re.Pattern[str]:
    in_quotes = (" *+" * spaced + '"[^"]*+(?:""[^"]*+)*+') if quote else ""
    return re.compile(f"(?:(?:{in_quotes})?+[^{delimiter}]*+[{delimiter}]){{{MAX_COLUMNS}}}")
