"""Turns a value into a table's cell that a spreadsheet will not run as a formula."""

import json
import re
from typing import Any

from tiffin.formats.row_json import encode_whole, loaded

# After a sign, only a call, a link to a program or a reference to another file can do more than arithmetic.
_RUNNABLE = re.compile(
    r"""[\s\0-\x1f]*+ (?: [=\uff1d] | [-+@\uff0b\uff0d\uff20]
    (?: [\W\d]*+ .+ [(\uff08] | .* (?: [|\uff5c] | ['\]] \s*+ [!\#] | \w ! [\w$] ) ) )""",
    re.VERBOSE | re.DOTALL,
)


def cell_text(value: Any) -> str:
    value = loaded(value)
    if isinstance(value, str):
        return value
    written = encode_whole(value)
    return json.loads(written) if written.startswith(b'"') else written.decode()


def csv_cell(value: Any) -> str:
    text = "" if loaded(value) is None else cell_text(value)
    return f"'{text}" if _RUNNABLE.match(text) else text
