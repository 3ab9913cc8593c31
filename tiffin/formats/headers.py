"""Tells a table's header from a title above it, and from the values below it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tiffin.errors import BadInput, quoted

INPUT_COLUMNS = (("inputs",), ("question", "context"))
MAX_COLUMNS = 16_384  # A spreadsheet has the same limit.
SEARCHED_ROWS = 20
SAMPLED_ROWS = SEARCHED_ROWS + 3  # Some values below the header are looked at too.

_LISTED_COLUMNS = 20

Cells = list[str]
ColumnSets = Sequence[Sequence[str]]


class Header(NamedTuple):
    row: int  # Rows are counted from 0.
    delimiter: str
    cells: Cells
    wanted: dict[str, int]  # This maps each wanted column to its index.


def names_of(cells: Sequence[str]) -> Cells:
    return [cell.strip().lower() for cell in cells]


def find_header(readings: Mapping[str, list[Cells]], column_sets: ColumnSets) -> Header | None:
    """Returns the first row that has one of the sets of columns, in any letter case, if it is clearly a header.

    `readings` has the table's first rows as each delimiter splits them.
    """
    doubted = SEARCHED_ROWS  # This is the first row that may have been the header.
    for row in range(SEARCHED_ROWS):
        split = [(delimiter, rows[row]) for delimiter, rows in readings.items() if row < len(rows)]
        for delimiter, cells in sorted(split, key=lambda each: -len(each[1])):
            names = names_of(cells)
            if not (wanted := _set_among(names, column_sets)):
                continue
            header = Header(row, delimiter, cells, {name: names.index(name.strip().lower()) for name in wanted})
            may_be_values = doubted < row and _filled(readings[delimiter][row - 1])
            if may_be_values or _is_doubtful(header, readings, chosen=len(column_sets) == 1):
                doubted = min(doubted, row)
                continue
            if _may_be_a_title(header, readings, column_sets):
                return None
            for name, at in header.wanted.items():
                if names.count(names[at]) > 1:
                    raise BadInput(f"the header has two columns named {name}")
            return header
    return None


def _set_among(names: Cells, column_sets: ColumnSets) -> Sequence[str] | None:
    return next((each for each in column_sets if set(names_of(each)) <= set(names)), None)


def _may_be_a_title(header: Header, readings: Mapping[str, list[Cells]], column_sets: ColumnSets) -> bool:
    """Returns whether a lone word such as Messages may be a title, because the next row is a wider header."""
    if len(_filled(header.cells)) > 1 or tuple(header.wanted) in INPUT_COLUMNS:
        return False
    following = (next(filter(_filled, rows[header.row + 1 :]), []) for rows in readings.values())
    return any(_width(cells) > 1 and _set_among(names_of(cells), column_sets) for cells in following)


def no_header(what: str, readings: Mapping[str, list[Cells]], column_sets: ColumnSets, hint: str) -> BadInput:
    choices = (f"{'columns' if each[1:] else 'a column'} named {' and '.join(each)}" for each in column_sets)
    wish = f"{what} needs a header with {', or '.join(choices)}"
    tops = [[cells for cells in rows if _filled(cells)][:3] for rows in readings.values()]
    if not all(tops):
        return BadInput(f"{wish}{hint}")
    top = max(tops, key=lambda rows: (len(rows[0]) == len(rows[-1]) > 1, min(map(len, rows[1:] or rows))))
    # A title fills only the first cell of its row.
    columns = next((cells for cells in top if _filled(cells) != [0]), top[0])
    listed = ", ".join(quoted(cell.strip()) for cell in columns[:_LISTED_COLUMNS])
    more = f" and {len(columns) - _LISTED_COLUMNS} more" * (len(columns) > _LISTED_COLUMNS)
    return BadInput(f"{wish}, and above it at most a title and a blank row. Its columns are {listed}{more}{hint}")


def _is_doubtful(header: Header, readings: Mapping[str, list[Cells]], chosen: bool) -> bool:
    rows, cells = readings[header.delimiter], header.cells
    others = [each for delimiter, each in readings.items() if delimiter != header.delimiter and header.row < len(each)]
    title = [at for at in range(header.row) if _filled(rows[at]) and not rows[at][0].startswith("sep=")]
    ours = tuple(header.wanted) in INPUT_COLUMNS  # Unlike these names, a word such as "text" may well be a value.
    numbered = cells[0].strip().isdigit()
    if not title:
        return not (ours or chosen) and (numbered or any(_width(x[header.row]) >= len(cells) > 1 for x in others))

    apart = not _filled(rows[header.row - 1])
    if len(_filled(cells)) == 1:
        # In a single column, a title looks like a value, so something must set it apart from the header.
        lines = sum(not rows[at][0].startswith("# ") for at in title)  # A comment is no value.
        following = [bool(_filled(each)) for each in rows[header.row + 1 : header.row + 4]]
        double_spaced = following[:2] == [False, True] and not any(following[2:])
        set_off = not lines or chosen or (not double_spaced if apart else lines == 1 and "inputs" in cells)
        return not (ours and set_off and (lines <= 1 or "inputs" in cells))
    if numbered or any(1 < len(each[at]) <= len(each[header.row]) for each in others for at in title):
        return True
    below = [each for each in rows[header.row + 1 :] if _filled(each) and names_of(each) != names_of(cells)]
    if not (ours or chosen) and below and (len(below[0]) == 1 or _shares_a_value(header, below[0])):
        return True
    spaced = any(cell.startswith(" ") for cell in cells)
    widest = max(len(_filled(rows[at])) if spaced else _width(rows[at]) for at in title)
    if apart:
        return not ours and widest >= len(_filled(cells))
    # A header's first cell is empty above an index, and a title's is not.
    indented = _filled(rows[title[-1]])[0] > _filled(cells)[0] and len(rows[title[-1]]) == len(cells) == 2
    # Headings over groups of columns leave gaps, which a header does not.
    above = _filled(rows[title[-1]])
    grouped = above[-1] - above[0] >= len(above)
    return indented or widest >= (len(_filled(cells)) if ours or chosen or grouped else 2)


def _filled(cells: Cells) -> list[int]:
    return [at for at, cell in enumerate(cells) if cell.strip()]


def _width(cells: Cells) -> int:
    """Counts a row's filled columns. A comma with a space after it belongs to a sentence, and starts no column."""
    return sum(not (at and cells[at].startswith(" ")) for at in _filled(cells))


def _shares_a_value(header: Header, values: Cells) -> bool:
    pairs = enumerate(zip(header.cells, values, strict=False))
    return any(name and name == value and at not in header.wanted.values() for at, (name, value) in pairs)


def distinct_names(header: Sequence[str]) -> list[str]:
    """Returns a unique name for each column. A column with no name, or with a repeated one, gets its number added."""
    names: dict[str, None] = {}
    for at, name in enumerate(header, 1):
        while not name or name in names:
            name = f"{name or 'column'}_{at}"
        names[name] = None
    return list(names)
