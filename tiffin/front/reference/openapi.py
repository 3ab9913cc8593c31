"""The OpenAPI document, made from the routes themselves, the classes that check their bodies, and the loaded task."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import BaseModel
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tiffin import __version__
from tiffin.errors import Unavailable
from tiffin.formats.media_types import FORM_TYPE
from tiffin.front.context import Endpoint
from tiffin.front.gateway import Gateway, pin
from tiffin.front.reference import task_schema
from tiffin.front.reference.form_schema import form_content
from tiffin.messages import JSON, Json

OWN_TASK = "own"

_FITTING, _SERVER, _OTHERS = "For this model", "The server and its batches", "For other models, and the clouds"
_RESPONSES: Json = {
    "200": {"description": "The answer"},
    "4XX": {"description": "The request is wrong, and `error` says how"},
    "503": {"description": "The server is loading, overloaded or stopping; see Retry-After"},
    "504": {"description": "TIFFIN_REQUEST_TIMEOUT has passed"},
}
_KEYS = {"bearer": {"type": "http", "scheme": "bearer"}, "key": {"type": "apiKey", "in": "header", "name": "X-API-Key"}}
_OF_BENTOML = {"/livez": "Liveness", "/healthz": "Liveness", "/readyz": "Readiness", "/metrics": "Prometheus metrics"}
_SURVEY_SECONDS = 10
_FOR_THE_CLOUDS = ("/score", "/invocations", "/ping", "/execution-parameters")


class _Note(NamedTuple):
    body: type[BaseModel]
    media_type: str
    tasks: tuple[str, ...]
    example: Json | None


_NOTES: dict[Callable[..., Any], _Note] = {}


def takes(
    body: type[BaseModel], media_type: str = JSON, *, tasks: tuple[str, ...] = (), example: Json | None = None
) -> Callable[[Endpoint], Endpoint]:
    """Documents an endpoint's body, and the tasks whose models answer it. A form also gets a `file` field."""

    def note(endpoint: Endpoint) -> Endpoint:
        _NOTES[endpoint] = _Note(body, media_type, tasks, example)
        return endpoint

    return note


def tasks_of(endpoint: Callable[..., Any]) -> tuple[str, ...]:
    return note.tasks if (note := _NOTES.get(endpoint)) else ()


async def document(http: HttpRequest) -> Response:
    """Returns the OpenAPI document. It loads no model, so it has only the bodies of those that have been loaded."""
    gateway: Gateway = http.app.state.gateway
    paths: dict[str, Json] = {}
    schemas: Json = {}
    unloaded = await _unloaded_tasks(gateway)
    for route in (route for route in http.app.routes if route.include_in_schema):
        for method in route.methods - {"HEAD"}:
            paths.setdefault(route.path_format, {})[method.lower()] = _operation(route, gateway, unloaded, schemas)
    for operation in paths["/v1/responses/{id}"].values():  # They belong beside the route that stores a response.
        operation["tags"] = paths["/v1/responses"]["post"]["tags"]
    for name, model in list(_models(gateway).items())[1:]:
        unknown = paths["/models/{id}"]["post"] | {"parameters": [], "summary": "Its task shows once it is loaded"}
        unknown["x-unloaded-model"] = name  # The page offers to load it.
        own = _task_operation(model, schemas) if model else unknown
        paths[f"/models/{name.lstrip('/')}"] = {"post": own | {"tags": [_FITTING]}}
    for path, summary in _OF_BENTOML.items():
        paths[path] = {"get": {"tags": [_SERVER], "summary": summary, "responses": _RESPONSES}}
    found: Json = {
        "openapi": "3.1.0",
        "info": {"title": "Tiffin", "version": __version__},
        "tags": [{"name": name} for name in (_FITTING, _SERVER, _OTHERS)],
        "paths": paths,
        "components": {"schemas": schemas},
    }
    if gateway.settings.api_key:
        found["components"]["securitySchemes"], found["security"] = _KEYS, [{name: []} for name in _KEYS]
    return JSONResponse(found)


def _operation(route: Route, gateway: Gateway, unloaded: dict[str, set[str]], schemas: Json) -> Json:
    operation: Json = {
        "tags": [_group(route, gateway)],
        "summary": (inspect.getdoc(route.endpoint) or "").partition("\n")[0],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ],
        "responses": _RESPONSES,
    }
    if not (note := _NOTES.get(route.endpoint)):
        return operation
    if OWN_TASK in note.tasks and not route.param_convertors and (model := gateway.own_client.described):
        return operation | _task_operation(model, schemas)
    schema = task_schema.shared(note.body.model_json_schema(ref_template=task_schema.REFERENCE), schemas)
    names = _models_for(gateway, note.tasks) if len(_models(gateway)) > 1 else []
    names += [name for name, tasks in unloaded.items() if tasks & set(note.tasks)]
    example = ({"model": names[0]} if names and "model" in schema.get("properties", {}) else {}) | (note.example or {})
    if note.media_type == FORM_TYPE:
        content = form_content(schema, example)
    else:
        content = {"schema": schema} | ({"example": example} if note.example else {})
    return operation | {"requestBody": {"required": True, "content": {note.media_type: content}}}


def _task_operation(model: Json, schemas: Json) -> Json:
    files: Json = {kind: {} for kind in model["answer_types"]}
    return {
        "summary": f"{model['task']}, in the Inference Toolkit's shapes",
        "requestBody": {"required": True, "content": task_schema.bodies(model, schemas)},
        "responses": _RESPONSES | {"200": {**_RESPONSES["200"], "content": files}},
    }


def _group(route: Route, gateway: Gateway) -> str:
    note = _NOTES.get(route.endpoint)
    if route.path in _FOR_THE_CLOUDS:
        return _OTHERS
    if not note or not note.tasks:
        return _SERVER
    if OWN_TASK in note.tasks:
        return _OTHERS if route.param_convertors else _FITTING
    return _FITTING if _models_for(gateway, note.tasks) else _OTHERS


def _models(gateway: Gateway) -> dict[str, Json | None]:
    """Returns the models by name, the default first, each with its description if it has been loaded."""
    if pinned := pin.get():
        return {pinned.client.name: pinned.client.described}
    status = gateway.poller.status
    known = {client.target.model: client.described for client in gateway.clients if not client.target.task}
    default, *others = (status.listed or [status.model_id]) if status else [""]
    return {default: known[""], **{name: known.get(name) for name in others}}


async def _unloaded_tasks(gateway: Gateway) -> dict[str, set[str]]:
    """Returns the tasks of those of several models that are not loaded, so that an example can name one."""
    models = _models(gateway)
    clients = [gateway.client_of(name) for name, model in models.items() if not model and len(models) > 1]
    found: dict[str, set[str]] = {}
    # The document is worth having even while the model service or the Hub does not answer.
    with suppress(Unavailable, TimeoutError):
        async with asyncio.timeout(_SURVEY_SECONDS):
            for client in clients:
                found[client.name] = set(await client.tasks() or ())
    return found


def _models_for(gateway: Gateway, tasks: tuple[str, ...]) -> list[str]:
    """Returns the names of the loaded models that answer any of these tasks."""
    return [
        name
        for name, model in _models(gateway).items()
        if model and {model["task"], *model["other_tasks"], "chat" if model["chats"] else ""} & set(tasks)
    ]
