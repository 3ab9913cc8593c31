"""The Hugging Face Inference Toolkit's protocol."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel
from starlette.requests import Request as HttpRequest

from tiffin.config.settings import Settings
from tiffin.errors import BadInput
from tiffin.formats.bodies import Body, Rows, parameters_of
from tiffin.formats.jsons import scalar
from tiffin.formats.media_types import answer_type
from tiffin.front.bodies.parsing import read_request
from tiffin.front.bodies.raw import body_limit, read_body
from tiffin.front.context import RequestContext, model_route
from tiffin.front.reference.openapi import OWN_TASK, takes
from tiffin.front.responses.events import EVENT_STREAM
from tiffin.messages import JSON, Blob, Request


class InputsBody(BaseModel):
    """CSV, plain text, JSON Lines, forms and files are read too."""

    inputs: str | list[Any] | dict[str, Any]
    parameters: dict[str, Any] | None = None


@takes(InputsBody, tasks=(OWN_TASK,))
@model_route()
async def predict(context: RequestContext) -> Any:
    """The model's task, in the Inference Toolkit's shapes."""
    path = context.http.path_params
    if "id" in path:
        context.client = await context.gateway.client_for(path["id"])
    task = await _select_task(context, path["task"]) if "task" in path else None
    request = await read(context.http, await context.description())
    request.task = task
    return await answer(context, request)


async def answer(context: RequestContext, request: Request) -> Any:
    return await (context.stream(request, _tgi_envelope) if request.stream else context.ask(request))


async def _select_task(context: RequestContext, task: str) -> str | None:
    """Returns the task to put in the request. A second copy of the model loads only if the first cannot do the task."""
    own = await context.description()
    if own["task"].startswith("sentence-") and task == "feature-extraction":  # This is the toolkit's rule.
        task = "sentence-embeddings"
    if task in own["other_tasks"]:
        return task
    if task != own["task"] and not own["custom_code"]:
        context.client = context.gateway.client_for_task(context.client, task)
    return None


def _tgi_envelope(error: Exception | str, status: int) -> dict[str, str]:
    return {"error": str(error), "error_type": "validation" if status < 500 else "generation"}


async def read(http: HttpRequest, model: dict[str, Any], body: Body | None = None, accept: str = "") -> Request:
    """Reads a request. A route that has already read the body or chosen the type passes `body` or `accept`."""
    settings: Settings = http.app.state.settings
    from_client = "hf_hub/" in http.headers.get("user-agent", "")
    # InferenceClient wants sound as bytes, but does not say so.
    default = "audio/wav" if from_client and model["task"].startswith("text-to-") else ""
    offered = [*model["answer_types"], *([EVENT_STREAM] if model["streams"] else [])]
    accept = accept or answer_type(http.headers.get("accept", ""), offered, settings.default_accept or default)
    content_type = http.headers.get("content-type") or settings.default_content_type

    if model["reads"] == "raw":
        request = Request(Blob(await read_body(http, body_limit(http, model["takes_media"])), content_type))
    else:
        if body is None:
            body = await read_request(http, content_type, model["takes_media"])
        request = _request(body, _query(http), whole=model["reads"] == "body")
    request.accept, request.compat = accept, from_client or settings.api_inference_compat
    if model["streams"]:
        request.stream = _wants_stream(request)
    return request


def record_reader(http: HttpRequest, model: dict[str, Any], parameters: dict[str, Any]) -> Callable[[Any], Request]:
    """Returns a reader of a body's records. Each is an input, or a request whose parameters outrank the shared ones."""
    whole, shared = model["reads"] == "body", {**_query(http), **parameters}

    def read_record(record: Any) -> Request:
        is_request = isinstance(record, dict) and (whole or "inputs" in record)
        request = _request(record if is_request else {"inputs": record}, shared, whole)
        request.compat = http.app.state.settings.api_inference_compat
        if model["streams"] and _wants_stream(request):
            raise BadInput("one of many records cannot be streamed")
        return request

    return read_record


def _wants_stream(request: Request) -> bool:
    given = (request.parameters.pop("stream", None), request.extras.get("stream"), request.accept == EVENT_STREAM)
    wanted = next(each for each in given if each is not None)
    if not isinstance(wanted, bool):
        raise BadInput("stream must be true or false")
    request.accept = JSON
    return wanted


def _request(body: Body, query: dict[str, Any], whole: bool) -> Request:
    rows = isinstance(body.get("inputs"), Rows)
    if rows:
        body["inputs"] = list(body["inputs"])
    if whole:
        return Request({**body, "parameters": {**query, **parameters_of(body)}} if query else body)
    if "inputs" not in body:
        raise BadInput('the body needs the key "inputs", as in {"inputs": "a text"}')
    extras = {key: value for key, value in body.items() if key not in ("inputs", "parameters")}
    return Request(body["inputs"], {**query, **parameters_of(body)}, rows=rows, extras=extras)


def _query(http: HttpRequest) -> dict[str, Any]:
    """Returns the query string's parameters. A name that is repeated with different values makes a list."""
    if not http.scope["query_string"]:
        return {}
    values = defaultdict(list)
    for name, value in http.query_params.multi_items():
        values[name].append(value)
    return {name: given if len(set(given)) > 1 else scalar(given[0]) for name, given in values.items()}
