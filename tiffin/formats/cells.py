"""A value as a table's cell, which a spreadsheet will not run."""

import json
import re
from typing import Any

from tiffin.formats.encoding import encode

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")


def cell_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    written = encode(value)
    return json.loads(written) if written.startswith(b'"') else written.decode()


def csv_cell(value: Any) -> str:
    text = "" if value is None else cell_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
