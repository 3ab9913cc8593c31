"""The requests that the clients send: a file's rows, read as `tiffin batch` reads them, or samples."""

from collections.abc import Iterator
from itertools import islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

from tiffin import samples
from tiffin.errors import BadInput, StartupError
from tiffin.jobs import openai_lines
from tiffin.jobs.calls import RouteCall
from tiffin.jobs.row_requests import RowRequestBuilder, json_call
from tiffin.jobs.sources import UNREADABLE, open_source
from tiffin.samples.texts import distinct_texts

MAX_ROWS = 10_000
_MAX_BYTES = 256 << 20


class FileInputs(NamedTuple):
    calls: list[RouteCall]
    faults: list[str]  # These say why rows were left out.


def read_rows(file: Path, encoding: str | None, builder: RowRequestBuilder) -> FileInputs:
    """Reads the file's first rows in advance, so that reading does not slow the clients. Raises StartupError."""
    found, size = FileInputs([], []), 0
    try:
        for row in islice(open_source(file, encoding, builder.column_sets).rows(), MAX_ROWS):
            try:
                found.calls.append(call := builder.call(row, openai_lines.is_request(row.columns)))
            except BadInput as error:
                found.faults.append(str(error))
                continue
            if (size := size + len(call.body)) > _MAX_BYTES:
                break
    except UNREADABLE as error:
        raise StartupError(f"{file}: {error}") from None
    if not found.calls:
        why = f"no row can be used. The first: {found.faults[0]}" if found.faults else "it has no rows"
        raise StartupError(f"{file}: {why}")
    return found


def sample_calls(model: dict[str, Any], parameters: dict[str, Any]) -> Iterator[RouteCall]:
    """Returns the model's example without end, with new prose after its last text each time. Raises StartupError."""
    if not (example := samples.sendable(model["example"])):
        raise StartupError(f"there is no sample {model['medium']}; name a folder of yours with --input")
    parameters = example.get("parameters", {}) | parameters
    if model["medium"]:
        return repeat(json_call(example["inputs"], parameters))
    return (json_call(_extended(example["inputs"], text), parameters) for text in distinct_texts(0))


def _extended(value: Any, text: str) -> Any:
    if isinstance(value, dict) and value:
        last = next(reversed(value))
        return value | {last: _extended(value[last], text)}
    if isinstance(value, list) and value:
        return [*value[:-1], _extended(value[-1], text)]
    return f"{value} {text}" if isinstance(value, str) else value
