"""The routes that show a text's tokens."""

from typing import Any

from starlette.routing import Route

from tiffin.front.bodies.fields import Fields
from tiffin.front.context import RequestContext, model_route
from tiffin.front.protocols import tei
from tiffin.front.reference.openapi import takes
from tiffin.messages import Request


class _TokenizeBody(Fields):
    inputs: str | list[str]
    add_special_tokens: bool = True


@takes(
    _TokenizeBody,
    tasks=("sentence-embeddings", "sparse-embeddings", "sentence-ranking", "text-classification"),
    example={"inputs": "Green tea"},
)
@model_route(tei.envelope)
async def tokenize(context: RequestContext) -> Any:
    """TEI's list of a text's tokens."""
    body = await _TokenizeBody.read_for(context)
    texts = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    return await context.ask(Request(texts, {**body.rest, "add_special_tokens": body.add_special_tokens}, "tokenize"))


ROUTES = [Route("/tokenize", tokenize, methods=["POST"])]
