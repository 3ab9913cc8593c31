"""Builds the front's application from its routes."""

import re
from collections.abc import Mapping, Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tiffin.config.settings import Settings
from tiffin.errors import quoted
from tiffin.front import monitoring, pages
from tiffin.front.access import own_note
from tiffin.front.context import Envelope, plain_envelope
from tiffin.front.protocols import azure, cohere, prompt, sagemaker, tei, tokens, toolkit, vertex
from tiffin.front.protocols.anthropic import routes as anthropic
from tiffin.front.protocols.openai import audio, routes, text
from tiffin.front.protocols.responses import routes as responses
from tiffin.front.protocols.responses.store import ResponseStore
from tiffin.front.reference import openapi

_ENVELOPES: dict[str, Envelope] = {
    "/v1/messages": anthropic.envelope,
    "/v1/": routes.envelope,
    "/v2/embed": cohere.envelope,
    "/v2/rerank": cohere.envelope,
}
_MODEL_BEFORE_VERSION = re.compile(r"^/models/.+(?=/v\d/)")


def build_app(settings: Settings, more_routes: Sequence[Route] = ()) -> Starlette:
    """The routes expect a Gateway in `app.state.gateway`."""
    posted = {
        "/": toolkit.predict,
        "/predict": toolkit.predict,
        "/score": azure.score,
        "/invocations": sagemaker.invocations,
        "/v1/chat/completions": text.chat,
        "/v1/completions": text.completions,
        "/v2/models/{name}/infer": prompt.infer,
        "/v1/embeddings": routes.embeddings,
        "/v1/images/generations": routes.images,
        "/v1/audio/transcriptions": audio.transcriptions,
        "/v1/audio/translations": audio.translations,
        "/v1/audio/speech": audio.speech,
    }
    if settings.enable_task_route:
        posted |= dict.fromkeys(("/pipeline/{task}", "/models/{id:path}/pipeline/{task}"), toolkit.predict)
    if settings.tiffin_predict_route:
        posted[settings.tiffin_predict_route] = toolkit.predict
    fetched = {"/ping": sagemaker.ping, "/execution-parameters": sagemaker.execution_parameters}
    if settings.on_vertex:
        posted[str(settings.aip_predict_route)] = vertex.predict
        fetched[str(settings.aip_health_route)] = monitoring.health
    app = Starlette(
        routes=[
            *(Route(path, endpoint) for path, endpoint in fetched.items()),
            *(Route(path, endpoint, methods=["POST"]) for path, endpoint in posted.items()),
            *responses.ROUTES,
            *anthropic.ROUTES,
            *tei.ROUTES,
            *cohere.ROUTES,
            *tokens.ROUTES,
            Route("/models/{id:path}", toolkit.predict, methods=["POST"]),
            *more_routes,
            Route("/v1/models", routes.models),
            Route("/v1/models/{id:path}", routes.model),
            Route("/", pages.home),
            Route("/health", monitoring.health),
            Route("/info", monitoring.info),
            Route("/stats", monitoring.stats),
            Route("/docs.json", openapi.document, include_in_schema=False),
            *pages.ROUTES,
        ],
        exception_handlers={404: _no_such_route, 405: _no_such_route},
    )
    app.state.settings = settings
    app.state.responses = ResponseStore(settings)
    app.state.tasks_of = openapi.tasks_of
    app.state.templates = {}
    return app


async def _no_such_route(http: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"there is no route for {http.method} {quoted(http.scope['path'], 100)}"
    return error_response(http.scope["path"], message, error.status_code, error.headers)


def error_response(path: str, message: str, status: int, headers: Mapping[str, str] | None) -> Response:
    """Writes the error for a request that reaches no route."""
    own_note().reason = message
    path = _MODEL_BEFORE_VERSION.sub("", path)
    envelope = next((each for start, each in _ENVELOPES.items() if path.startswith(start)), plain_envelope)
    return JSONResponse(envelope(message, status), status, headers)
