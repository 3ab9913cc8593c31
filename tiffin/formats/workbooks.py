"""Reads and writes Excel's workbooks. A text is never turned into a number or a formula."""

import datetime
import math
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from decimal import Decimal
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tiffin.errors import BadInput, TooLarge, one_line, quoted
from tiffin.formats.cells import cell_text
from tiffin.formats.headers import (
    MAX_COLUMNS,
    SAMPLED_ROWS,
    ColumnSets,
    Header,
    distinct_names,
    find_header,
    no_header,
)
from tiffin.formats.row_json import Carried, loaded

MAX_ROWS = 1_048_575  # This does not count the header.

# A sheet's XML shrinks about tenfold. Its texts are all held in memory, so a part that inflates far more is refused.
_MAX_INFLATION = 200
_SMALL_PART_BYTES = 4 << 20
_CELL_UNITS = 32_767  # A cell holds this many UTF-16 code units.
_DIGITS = 15  # A spreadsheet rounds a longer number.
_FIRST_DAY = (1900, 3, 1)  # Spreadsheets disagree about the days before it.
# A workbook spells a character that XML cannot hold as _xHHHH_, and so must spell such an underscore too.
_UNWRITABLE = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_SPELLED = re.compile("_x(00[01][0-9A-F]|005F|D[89A-F][0-9A-F]{2}|FFF[EF])_")
# openpyxl has no error of its own for a damaged file.
_DAMAGE = (zipfile.BadZipFile, zlib.error, SyntaxError, LookupError, ValueError, TypeError, AttributeError)


class Sheet(NamedTuple):
    name: str
    header: Header


class _Stored(NamedTuple):
    value: Any
    number_format: str
    is_error: bool = False  # An error is a value such as #N/A.


def find_sheet(path: Path, name: str | None, column_sets: ColumnSets, hint: str) -> Sheet:
    """Returns the sheet of that name or, with no name, the only visible sheet that has the columns."""
    with _opened(path) as book:
        sheets = [x for x in book.worksheets if (x.sheet_state == "visible" if name is None else x.title == name)]
        if not sheets:
            raise BadInput(f"it has no sheet {quoted(name)}, but {', '.join(map(quoted, book.sheetnames))}")
        samples = {
            sheet.title: {"": [[text_of(_value(x)) for x in row] for row in islice(_cells(sheet), SAMPLED_ROWS)]}
            for sheet in sheets
        }
    found = [Sheet(title, header) for title, rows in samples.items() if (header := find_header(rows, column_sets))]
    if len(found) > 1:
        raise BadInput(f"the sheets {', '.join(quoted(each.name) for each in found)} have rows; --sheet names one")
    if not found:
        title = max(samples, key=lambda title: len(samples[title][""]))
        raise no_header(f"the sheet {quoted(title)}", samples[title], column_sets, hint)
    return found[0]


def read_rows(path: Path, sheet: Sheet) -> Iterator[dict[str, Any]]:
    """Yields the rows that are not blank. A formula is read as its saved result."""
    from openpyxl.cell.read_only import EMPTY_CELL

    header = [cell.strip() for cell in sheet.header.cells]
    names = distinct_names(header)
    with ExitStack() as stack:
        formulas: Iterator[tuple[int, Any]] | None = None  # Few files need this second reading.
        rows = enumerate(_cells(stack.enter_context(_opened(path))[sheet.name]))
        for number, row in islice(rows, sheet.header.row + 1, None):
            if unsure := [at for at, x in enumerate(row) if x.value is None and x is not EMPTY_CELL]:
                formulas = formulas or enumerate(_cells(stack.enter_context(_opened(path, False))[sheet.name]))
                written = next(cells for at, cells in formulas if at == number)
                for at in unsure:
                    if written[at].data_type == "f" and row[at].data_type == "n":
                        place = written[at].coordinate
                        raise BadInput(f"the formula in {place} has no saved result; save the file from a spreadsheet")
            values = list(map(_value, row))
            if len(values) > len(names):
                names = distinct_names(header + [""] * (len(values) - len(header)))
            if any(cell_text(value).strip() for value in values if value is not None):
                named = zip_longest(names, header, values)
                yield {name: value for name, heading, value in named if heading or value is not None}


def text_of(value: Any) -> str:
    """Returns a cell's text, which is empty for an error such as #N/A."""
    return "" if value is None or (isinstance(value, Carried) and value.form.is_error) else cell_text(value)


@contextmanager
def _opened(path: Path, results: bool = True) -> Iterator[Any]:
    import openpyxl

    # openpyxl warns of the features that it would lose on saving.
    warnings.filterwarnings("ignore", module="openpyxl")
    with path.open("rb") as file:
        try:
            _limit_inflation(file)
            book = openpyxl.load_workbook(file, read_only=True, data_only=results, keep_links=False)
        except _DAMAGE as error:
            raise _unreadable(error) from None
        with closing(book):
            yield book


def _limit_inflation(file: BinaryIO) -> None:
    """Refuses a part that inflates too far. Its stated size can be trusted, because zipfile reads no further."""
    with zipfile.ZipFile(file) as archive:
        for part in archive.infolist():
            most = max(_SMALL_PART_BYTES, _MAX_INFLATION * part.compress_size)
            if part.file_size > most and not part.filename.startswith("xl/media/"):  # Pictures are not read.
                size = f"{part.file_size >> 20} MiB, over {_MAX_INFLATION} times its size"
                raise TooLarge(f"its part {quoted(part.filename)} inflates to {size}; save the sheet as CSV")


def _cells(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # Some programs state too small a size, which would lose rows.
    try:
        for at, row in enumerate(sheet.iter_rows()):
            if at > MAX_ROWS or len(row) > MAX_COLUMNS:
                raise TooLarge(f"it has more than a sheet's {MAX_ROWS + 1} rows or {MAX_COLUMNS} columns")
            yield row
    except _DAMAGE as error:
        raise _unreadable(error) from None


def _unreadable(error: Exception) -> BadInput:
    return BadInput(f"it cannot be read as a workbook; it may be damaged or have a password ({one_line(error)})")


def _value(cell: Any) -> Any:
    from openpyxl.styles.numbers import is_datetime

    value = cell.value
    if cell.data_type == "e" and value:
        return Carried(value, _Stored(value, "General", is_error=True))
    if isinstance(value, str):
        return _SPELLED.sub(lambda found: chr(int(found[1], 16)), value)
    if value is None or cell.number_format == "General":
        return value
    shown, form = value, cell.number_format
    if isinstance(value, datetime.datetime) and value.time() == datetime.time() and is_datetime(form.lower()) == "date":
        shown = value.date()
    elif type(value) is int and re.fullmatch("00+", form):  # Postal codes are stored this way.
        shown = str(value).zfill(len(form))
    return Carried(shown, _Stored(value, form))


def require_room(rows: int, columns: int) -> None:
    if rows > MAX_ROWS or columns > MAX_COLUMNS:
        raise TooLarge(f"a sheet holds {MAX_ROWS} rows of {MAX_COLUMNS} columns; write .csv or .parquet instead")


def write_table(path: Path, header: list[str], rows: Callable[[], Iterator[list[Any]]]) -> None:
    """Writes a workbook of one sheet. A text that is too long for a cell continues in further columns."""
    import openpyxl

    spans = [1] * len(header)
    for row in rows():
        spans = [max(span, len(_stored(value))) for span, value in zip(spans, row, strict=True)]
    require_room(0, sum(spans))
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Answers")
    names = [
        f"{name} ({at + 1})" if at else name for name, span in zip(header, spans, strict=True) for at in range(span)
    ]
    sheet.append([_cell(sheet, _stored(name)[0]) for name in names])
    for row in rows():
        padded = ([*_stored(value), *[None] * span][:span] for value, span in zip(row, spans, strict=True))
        sheet.append([part and _cell(sheet, part) for parts in padded for part in parts])
    with path.open("wb") as file:
        book.save(file)


def _stored(value: Any) -> list[_Stored]:
    """Returns the cells that hold a value. A value that a sheet cannot hold exactly becomes text."""
    if isinstance(value, Carried) and isinstance(value.form, _Stored):
        return [value.form]
    value = loaded(value)
    if value is None:
        return []
    if _fits(value):
        places = -int(value.as_tuple().exponent) if isinstance(value, Decimal) else 0
        return [_Stored(value, f"0.{'0' * places}" if places > 0 else "0" if type(value) is int else "")]
    text, parts = cell_text(value), []
    while text:
        size = _CELL_UNITS
        while len((part := _spelled(text[:size])).encode("utf-16-le")) > 2 * _CELL_UNITS:
            size //= 2
        parts.append(_Stored(part, ""))
        text = text[size:]
    return parts


def _spelled(text: str) -> str:
    return _UNWRITABLE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def _fits(value: Any) -> bool:
    if isinstance(value, int):
        return abs(value) < 10**_DIGITS
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, Decimal):
        return len(value.as_tuple().digits) <= _DIGITS and Decimal(repr(float(value))) == value
    if isinstance(value, datetime.date) and (value.year, value.month, value.day) < _FIRST_DAY:
        return False
    if isinstance(value, datetime.datetime | datetime.time):
        return not (value.tzinfo or value.microsecond or getattr(value, "nanosecond", 0))
    return isinstance(value, datetime.date)


def _cell(sheet: Any, stored: _Stored) -> Any:
    from openpyxl.cell import WriteOnlyCell

    value = stored.value
    # openpyxl would round a fraction to 16 digits, and take a text for a formula.
    is_fraction = isinstance(value, float | Decimal)
    cell = WriteOnlyCell(sheet, str(value) if is_fraction else value)
    if is_fraction or isinstance(value, str):
        cell.data_type = "n" if is_fraction else "e" if stored.is_error else "s"
    if stored.number_format:
        cell.number_format = stored.number_format
    return cell
