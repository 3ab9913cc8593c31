"""The OpenAPI document, made from the routes themselves and the classes that check their bodies."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tiffin import __version__
from tiffin.formats.media_types import FORM_TYPE
from tiffin.front.exchange import Endpoint
from tiffin.messages import JSON

Json = dict[str, Any]

_BODIES: dict[Callable[..., Any], tuple[type[BaseModel], str]] = {}
_RESPONSES = {
    "200": {"description": "The answer"},
    "4XX": {"description": "The request is wrong, and `error` says how"},
    "503": {"description": "The server is loading, overloaded or stopping; see Retry-After"},
    "504": {"description": "TIFFIN_REQUEST_TIMEOUT has passed"},
}
_KEYS = {"bearer": {"type": "http", "scheme": "bearer"}, "key": {"type": "apiKey", "in": "header", "name": "X-API-Key"}}


def takes(body: type[BaseModel], media_type: str = JSON) -> Callable[[Endpoint], Endpoint]:
    """Documents an endpoint's body. A form has a `file` besides."""

    def note(endpoint: Endpoint) -> Endpoint:
        _BODIES[endpoint] = body, media_type
        return endpoint

    return note


async def document(http: HttpRequest) -> Response:
    paths: dict[str, Json] = {}
    schemas: Json = {}
    for route in http.app.routes:
        for method in route.methods - {"HEAD"}:
            paths.setdefault(route.path_format, {})[method.lower()] = _operation(route, schemas)
    for probe in ("/livez", "/healthz", "/readyz", "/metrics"):
        paths[probe] = {"get": {"summary": "BentoML's own", "responses": _RESPONSES}}
    found: Json = {"openapi": "3.1.0", "info": {"title": "Tiffin", "version": __version__}, "paths": paths}
    found["components"] = {"schemas": schemas}
    if http.app.state.settings.api_key:
        found["components"]["securitySchemes"], found["security"] = _KEYS, [{name: []} for name in _KEYS]
    return JSONResponse(found)


def _operation(route: Route, schemas: Json) -> Json:
    in_path = (
        {"name": x, "in": "path", "required": True, "schema": {"type": "string"}} for x in route.param_convertors
    )
    operation: Json = {"parameters": list(in_path), "responses": _RESPONSES}
    if route.endpoint in _BODIES:
        body, media_type = _BODIES[route.endpoint]
        schema = body.model_json_schema(ref_template="#/components/schemas/{model}")
        schemas |= schema.pop("$defs", {})
        if media_type == FORM_TYPE:
            schema["properties"]["file"] = {"type": "string", "format": "binary"}
            schema["required"] = [*schema.get("required", ()), "file"]
        operation["requestBody"] = {"required": True, "content": {media_type: {"schema": schema}}}
    return operation
