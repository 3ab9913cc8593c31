"""Reads a line of JSON Lines, for bodies, jobs and stored batches alike."""

import json
from typing import Any

import orjson

from tiffin.errors import BadInput
from tiffin.formats.encoding import encode
from tiffin.formats.jsons import require_within_limits
from tiffin.formats.text import require_whole

# Python writes NaN for a missing value. Unlike orjson, this decoder also keeps long integers whole.
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)


class SeveralValues(BadInput):
    """More follows the first JSON value."""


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


def json_line_for_model(text: str, place: str) -> Any:
    """The value as it reaches a model from a job, where it travels in a JSON body."""
    try:
        return orjson.loads(encode(json_line(text, place)))
    except orjson.JSONDecodeError as error:
        raise BadInput(f"{place} is not valid JSON: {error.msg}") from None
