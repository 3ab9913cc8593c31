"""SageMaker's protocol: endpoints, and batch transform with many records a call."""

import asyncio
import csv
import functools
import io
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from typing import Any

import orjson
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tiffin.errors import BadInput, TooLarge, UnwritableType
from tiffin.formats.bodies import CSV_TYPES, JSON_LINES_TYPES, decode_body
from tiffin.formats.cells import csv_cell
from tiffin.formats.json_lines import json_line_for_model
from tiffin.formats.jsons import json_value
from tiffin.formats.media_types import MediaType, answer_type, media_type
from tiffin.formats.tables import csv_record, is_fixed_header
from tiffin.formats.text import decode_text
from tiffin.front.bodies.raw import TRANSFORM_MB, body_limit, read_body
from tiffin.front.context import Endpoint, RequestContext, json_route, model_route
from tiffin.front.protocols import toolkit
from tiffin.front.protocols.records import answer_each
from tiffin.front.reference.openapi import OWN_TASK, takes
from tiffin.front.responses.results import to_json
from tiffin.messages import JSON, MAX_INPUTS, Blob, Request
from tiffin.system import logs

_CSV = "text/csv"
_ANSWER_TYPES = (JSON, *JSON_LINES_TYPES, _CSV)
# These tasks multiply the work: one returns a vector for each token, and the other runs a pass for each label.
_MULTIPLYING_TASKS = ("feature-extraction", "zero-shot-classification")
_ATTRIBUTES = {"X-Batch-Size": "batch_size", "X-Truncated": "truncated", "X-Output-Truncated": "output_truncated"}


class _Filler(Enum):
    """The output for a line that is not a record. A job that joins inputs to outputs needs a line for every line."""

    HEADER = b"output"
    BLANK = b"null"


async def ping(http: HttpRequest) -> Response:
    """SageMaker's probe."""
    return Response(status_code=200 if http.app.state.gateway.pinned_state == "ready" else 503)


@json_route()
async def execution_parameters(context: RequestContext) -> dict[str, Any]:
    """How SageMaker's batch transform should call.

    A call must end within ten minutes, so a slow model gets one record in each, and many calls at once.
    """
    settings, model = context.gateway.settings, await context.description()
    slow = model["slow"] or model["task"] in _MULTIPLYING_TASKS
    calls = settings.sagemaker_max_concurrent_transforms
    megabytes = settings.sagemaker_max_payload_in_mb or max(1, min(6 if slow else 1, TRANSFORM_MB // (calls or 1)))
    return {
        "MaxConcurrentTransforms": calls or max(1, min(16 if slow else 2, TRANSFORM_MB // megabytes)),
        "BatchStrategy": settings.sagemaker_batch_strategy or ("SINGLE_RECORD" if slow else "MULTI_RECORD"),
        "MaxPayloadInMB": megabytes,
    }


def _with_custom_attributes(endpoint: Endpoint) -> Endpoint:
    """Repeats our headers in the only one that SageMaker passes on to a caller."""

    @functools.wraps(endpoint)
    async def wrapped(http: HttpRequest) -> Response:
        response = await endpoint(http)
        values = {name: response.headers.get(header) for header, name in _ATTRIBUTES.items()}
        values["request_id"] = logs.request_id.get()
        attributes = ",".join(f"{name}={value}" for name, value in values.items() if value)
        response.headers["X-Amzn-SageMaker-Custom-Attributes"] = attributes
        return response

    return wrapped


@takes(toolkit.InputsBody, tasks=(OWN_TASK,))
@_with_custom_attributes
@model_route()
async def invocations(context: RequestContext) -> Any:
    """SageMaker's predictions."""
    http, settings, model = context.http, context.gateway.settings, await context.description()
    accept = ""  # If it stays empty, the model's own types decide.
    with suppress(UnwritableType):
        offered = [*model["answer_types"], *_ANSWER_TYPES]
        accept = answer_type(http.headers.get("accept", ""), offered, settings.default_accept)
    if model["reads"] == "raw" or accept not in _ANSWER_TYPES:
        return await toolkit.answer(context, await toolkit.read(http, model))

    content_type = media_type(http.headers.get("content-type") or settings.default_content_type)
    name = content_type.name
    has_records = name in (*JSON_LINES_TYPES, *CSV_TYPES, "text/plain")
    if (has_records or name == JSON) if settings.sagemaker_batch else (has_records and accept in JSON_LINES_TYPES):
        body = await read_body(http, body_limit(http, model["takes_media"]))
        in_batch = settings.sagemaker_batch
        # SageMaker joins only CSV to CSV, and JSON to JSON.
        may_join = in_batch and name != "text/plain" and (name in CSV_TYPES) == (accept == _CSV)
        # A thread leaves the event loop free while it reads many records.
        records = await asyncio.to_thread(_records, body, content_type, model["task"], in_batch, may_join)
        results = await _answer_each(context, records, model)
        if accept == _CSV:
            return Blob(_csv([result.decode()] for result in results), _CSV)
        return Blob(b"".join(result + b"\n" for result in results), accept)
    if accept == JSON:
        return await toolkit.answer(context, await toolkit.read(http, model))
    result = _as_json(await context.ask(_unstreamed(await toolkit.read(http, model, accept=JSON))))
    return Blob(_table(orjson.loads(result)) if accept == _CSV else result + b"\n", accept)


def _records(body: bytes, content_type: MediaType, task: str, in_batch: bool, may_join: bool) -> list[Any]:
    """Reads each line alone, so that it does not matter where the file was split. A bad record becomes its error."""
    name, charset = content_type.name, content_type.parameters.get("charset")
    with suppress(BadInput):
        body, charset = decode_text(body, charset).encode(), None
    if name in CSV_TYPES and not in_batch:
        return decode_body(body, name, takes_media=False)["inputs"]
    if name == JSON and b"\n" in body.strip():
        with suppress(BadInput):  # A file that was not split may be one request on many lines.
            return [json_value(decode_text(body, charset), "the body")]
    if max(body.count(b"\n"), body.count(b"\r")) > MAX_INPUTS:
        raise TooLarge(f"a call may hold {MAX_INPUTS} records; lower MaxPayloadInMB, or send single records")
    # SageMaker counts line feeds, so a carriage return inside a record must not add a line.
    lines = body.removesuffix(b"\n").split(b"\n") if may_join and b"\n" in body else body.splitlines()
    columns = ("question", "context") if task == "question-answering" else ("inputs",)
    first = next((index for index, line in enumerate(lines) if line.strip()), None)

    def record(index: int, line: bytes) -> Any:
        if not line.strip():
            return _Filler.BLANK
        if index == first and name in CSV_TYPES and is_fixed_header(line.decode(errors="replace"), columns):
            return _Filler.HEADER
        try:
            text = decode_text(line, charset)
            if name in CSV_TYPES:
                return csv_record(text, columns, "\t" if "tab" in name else ",")
            return text if name == "text/plain" else json_line_for_model(text, "the record")
        except BadInput as error:
            return error

    records = (record(index, line.removesuffix(b"\r")) for index, line in enumerate(lines))
    return [each for each in records if may_join or not isinstance(each, _Filler)]


async def _answer_each(context: RequestContext, records: list[Any], model: dict[str, Any]) -> list[bytes]:
    """Returns one line of output for each record."""
    read, asked = toolkit.record_reader(context.http, model, {}), [x for x in records if not isinstance(x, _Filler)]
    results, lines = iter(await answer_each(context, asked, read, "records")), []
    for index, record in enumerate(records):
        lines.append(record.value if isinstance(record, _Filler) else _as_json(next(results)))
        if index % 256 == 255:
            await asyncio.sleep(0)
    return lines


def _unstreamed(request: Request) -> Request:
    if request.stream:
        raise BadInput(f"a stream cannot be written as a table or as JSON Lines; accept {JSON}")
    return request


def _as_json(result: Any) -> bytes:
    return result.data if isinstance(result, Blob) else to_json(result)  # Custom code's result is already encoded.


def _table(result: Any) -> bytes:
    rows = result if isinstance(result, list) else [result]
    if not all(isinstance(row, dict) for row in rows):
        raise UnwritableType(f"this answer is not a list of objects, so it has no form as CSV; accept {JSON}")
    columns = list(dict.fromkeys(name for row in rows for name in row))
    return _csv([columns, *([row.get(name) for name in columns] for row in rows)])


def _csv(rows: Iterable[list[Any]]) -> bytes:
    file = io.StringIO()
    csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(map(csv_cell, row) for row in rows)
    return file.getvalue().encode()
