"""Reads a line of JSON Lines, for bodies, jobs and stored batches alike."""

import json
import re
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

import orjson

from tiffin.errors import BadInput
from tiffin.formats.jsons import require_within_limits
from tiffin.formats.row_json import LongNumber, encode
from tiffin.formats.text import require_whole

# Python writes NaN for a missing value. Unlike orjson, this decoder also keeps long integers whole.
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)
_MAY_BE_INEXACT = re.compile(r"NaN|Infinity|\d[eE][-+]?\d{3}|[1-9][\d.]{15}")


class SeveralValues(BadInput):
    """More text follows the first JSON value."""


def json_line(text: str, place: str) -> Any:
    require_within_limits(require_whole(text, place), place)
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}" if "\n" in text else f"column {error.colno}"
        kind = SeveralValues if error.msg == "Extra data" else BadInput
        raise kind(f"{place} is not valid JSON: {error.msg.removesuffix(' at')} at {where}") from None
    except ValueError:
        raise BadInput(f"{place} has a number that is too long") from None


def as_written(text: str) -> Any:
    """Reads valid JSON again for the output, keeping NaN and long numbers. Returns None if it has neither."""
    return json.loads(text, parse_float=_number) if _MAY_BE_INEXACT.search(text) else None


def _number(text: str) -> float | LongNumber:
    """Parses a number, and keeps it whole unless it spells a float, which programs write shortest or in 17 digits."""
    value = float(text)
    with suppress(InvalidOperation):  # Even a decimal's exponent has a limit.
        if repr(value) != text and Decimal(text) not in (Decimal(repr(value)), Decimal(f"{value:.17g}")):
            return LongNumber(text)
    return value


def json_line_for_model(text: str, place: str) -> Any:
    """Returns the line's value as a model would get it from a job, which sends it in a JSON body."""
    try:
        return orjson.loads(encode(json_line(text, place)))
    except orjson.JSONDecodeError as error:
        raise BadInput(f"{place} is not valid JSON: {error.msg}") from None
