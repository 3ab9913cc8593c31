"""The front's routes."""

from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tiffin.errors import quoted
from tiffin.front import monitoring, openai, openai_audio, openai_text, prompt_route, tei, toolkit
from tiffin.front.exchange import plain_envelope
from tiffin.settings import Settings


def build_app(settings: Settings, more_routes: Sequence[Route] = ()) -> Starlette:
    """The routes expect a Gateway in `app.state.gateway`, and the prompts in `app.state.templates`."""
    posted = {
        "/": toolkit.predict,
        "/predict": toolkit.predict,
        "/embed": tei.embed,
        "/rerank": tei.rerank,
        "/tokenize": tei.tokenize,
        "/v1/rerank": tei.cohere_rerank,
        "/v1/score": tei.score,
        "/v1/chat/completions": openai_text.chat,
        "/v1/completions": openai_text.completions,
        "/v2/models/{name}/infer": prompt_route.infer,
        "/v1/embeddings": openai.embeddings,
        "/v1/images/generations": openai.images,
        "/v1/audio/transcriptions": openai_audio.transcriptions,
        "/v1/audio/translations": openai_audio.translations,
        "/v1/audio/speech": openai_audio.speech,
    }
    if settings.tiffin_predict_route:
        posted[settings.tiffin_predict_route] = toolkit.predict
    app = Starlette(
        routes=[
            *(Route(path, endpoint, methods=["POST"]) for path, endpoint in posted.items()),
            *more_routes,
            Route("/v1/models", openai.models),
            Route("/v1/models/{id:path}", openai.model),
            Route("/", monitoring.health),
            Route("/health", monitoring.health),
            Route("/info", monitoring.info),
            Route("/stats", monitoring.stats),
        ],
        exception_handlers={404: _no_such_route, 405: _no_such_route},
    )
    app.state.settings = settings
    return app


async def _no_such_route(http: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    envelope = openai.envelope if http.url.path.startswith("/v1/") else plain_envelope
    message = f"there is no route for {http.method} {quoted(http.url.path, 100)}"
    return JSONResponse(envelope(message, error.status_code), error.status_code, error.headers)
