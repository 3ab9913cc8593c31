"""SageMaker's protocol: endpoints, and batch transform with many records a call."""

import asyncio
import csv
import io
from collections.abc import Iterable
from contextlib import suppress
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
from tiffin.front.bodies.raw import read_body
from tiffin.front.context import RequestContext, json_route, model_route
from tiffin.front.protocols import toolkit
from tiffin.front.reference.openapi import OWN_TASK, takes
from tiffin.front.responses.results import marked, to_json
from tiffin.messages import JSON, MAX_INPUTS, Blob, Reply, Request

_CSV = "text/csv"
_ANSWER_TYPES = (JSON, *JSON_LINES_TYPES, _CSV)
# These tasks multiply the work: one returns a vector for each token, and the other runs a pass for each label.
_MULTIPLYING_TASKS = ("feature-extraction", "zero-shot-classification")
_MAX_MEGABYTES = 100  # This is SageMaker's limit for all calls in flight together.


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
    megabytes = settings.sagemaker_max_payload_in_mb or max(1, min(6 if slow else 1, _MAX_MEGABYTES // (calls or 1)))
    return {
        "MaxConcurrentTransforms": calls or max(1, min(16 if slow else 2, _MAX_MEGABYTES // megabytes)),
        "BatchStrategy": settings.sagemaker_batch_strategy or ("SINGLE_RECORD" if slow else "MULTI_RECORD"),
        "MaxPayloadInMB": megabytes,
    }


@takes(toolkit.InputsBody, tasks=(OWN_TASK,))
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
        body = await read_body(http)
        # A thread leaves the event loop free while it reads many records.
        records = await asyncio.to_thread(_records, body, content_type, model["task"], settings.sagemaker_batch)
        results = await _answer_each(context, records, model)
        if accept == _CSV:
            return Blob(_csv([result.decode()] for result in results), _CSV)
        return Blob(b"".join(result + b"\n" for result in results), accept)
    if accept == JSON:
        return await toolkit.answer(context, await toolkit.read(http, model))
    result = _as_json(await context.ask(_unstreamed(await toolkit.read(http, model, accept=JSON))))
    return Blob(_table(orjson.loads(result)) if accept == _CSV else result + b"\n", accept)


def _records(body: bytes, content_type: MediaType, task: str, in_batch: bool) -> list[Any]:
    """Reads each line alone, so that it does not matter where the file was split. A bad record becomes its error."""
    name, charset = content_type.name, content_type.parameters.get("charset")
    with suppress(BadInput):
        body, charset = decode_text(body, charset).encode(), None
    if name in CSV_TYPES and not in_batch:
        return decode_body(body, name, takes_media=False)["inputs"]
    if name == JSON:
        with suppress(BadInput):  # A file that was not split may be one request on many lines.
            return [json_value(decode_text(body, charset), "the body")]
    if max(body.count(b"\n"), body.count(b"\r")) > MAX_INPUTS:
        raise TooLarge(f"a call may hold {MAX_INPUTS} records; lower MaxPayloadInMB")
    lines = [line for line in body.splitlines() if line.strip()]
    columns = ("question", "context") if task == "question-answering" else ("inputs",)
    if name in CSV_TYPES and lines and is_fixed_header(lines[0].decode(errors="replace"), columns):
        del lines[0]

    def record(line: bytes) -> Any:
        try:
            text = decode_text(line, charset)
            if name in CSV_TYPES:
                return csv_record(text, columns, "\t" if "tab" in name else ",")
            return text if name == "text/plain" else json_line_for_model(text, "the record")
        except BadInput as error:
            return error

    return list(map(record, lines))


async def _answer_each(context: RequestContext, records: list[Any], model: dict[str, Any]) -> list[bytes]:
    """Answers each record. A bad one gets its error in its place, since a refusal would fail the rest of its file."""
    read, requests, refused = toolkit.record_reader(context.http, model, {}), [], {}
    for index, record in enumerate(records):
        try:
            if isinstance(record, BadInput):
                raise record
            requests.append(read(record))
        except BadInput as error:
            refused[index] = Reply(error=error)
    answered, results = iter(await context.ask_each(requests)), []
    replies = [refused.get(index) or next(answered) for index in range(len(records))]
    if replies and all(reply.error for reply in replies):  # Otherwise a job of the wrong format would complete.
        raise BadInput(f"all {len(replies)} records of the call failed; the first: {replies[0].error}")
    for index, reply in enumerate(replies):
        results.append(_as_json({"error": str(reply.error)} if reply.error else marked(reply)))
        if index % 256 == 255:
            await asyncio.sleep(0)
    return results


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
