"""The front's routes."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tiffin.errors import quoted
from tiffin.front import monitoring, openai, toolkit
from tiffin.front.exchange import plain_envelope


def build_app() -> Starlette:
    """The routes expect a Gateway in `app.state.gateway`."""
    return Starlette(
        routes=[
            Route("/", toolkit.predict, methods=["POST"]),
            Route("/predict", toolkit.predict, methods=["POST"]),
            Route("/v1/embeddings", openai.embeddings, methods=["POST"]),
            Route("/v1/models", openai.models),
            Route("/v1/models/{id:path}", openai.model),
            Route("/", monitoring.health),
            Route("/health", monitoring.health),
            Route("/info", monitoring.info),
            Route("/stats", monitoring.stats),
        ],
        exception_handlers={404: _no_such_route, 405: _no_such_route},
    )


async def _no_such_route(http: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    envelope = openai.envelope if http.url.path.startswith("/v1/") else plain_envelope
    message = f"there is no route for {http.method} {quoted(http.url.path, 100)}"
    return JSONResponse(envelope(message, error.status_code), error.status_code, error.headers)
