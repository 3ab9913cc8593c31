"""The front's routes."""

from starlette.applications import Starlette
from starlette.routing import Route

from tiffin.front import monitoring, openai, toolkit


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
        ]
    )
