"""Text Embeddings Inference's routes, and vLLM's /v1/score."""

import asyncio
import time
import uuid
from itertools import cycle
from typing import Any, ClassVar

import orjson
from pydantic import Field
from starlette.routing import Route

from tiffin.errors import BadInput
from tiffin.front.bodies.fields import Fields
from tiffin.front.context import RequestContext, model_route
from tiffin.front.protocols.openai import routes
from tiffin.front.reference.openapi import takes
from tiffin.front.responses.results import to_json
from tiffin.messages import Request

_ERROR_TYPES = {400: "Validation", 413: "Validation", 415: "Validation", 503: "Overloaded"}
RANKING = ("sentence-ranking",)
QUERY, TEXTS = "What do pandas eat?", ["The zoo opened in 1932.", "Pandas eat bamboo."]


class _EmbedBody(routes.EmbeddingFields):
    inputs: Any
    normalize: bool = True


class _SparseBody(routes.EmbeddingFields):
    inputs: Any


class RankingFields(Fields):
    passed_on: ClassVar = {"instruction"}

    instruction: str | None = Field(None, description="This replaces the default in a reranker's template")


class _RerankBody(RankingFields):
    query: str
    texts: list[str] = Field(min_length=1)


class _ScoreBody(RankingFields):
    text_1: str | list[str] = Field(min_length=1)
    text_2: str | list[str] = Field(min_length=1)


def envelope(error: Exception | str, status: int) -> dict[str, str]:
    return {"error": str(error), "error_type": _ERROR_TYPES.get(status, "Backend")}


@takes(_EmbedBody, tasks=("sentence-embeddings",), example={"inputs": "Green tea"})
@model_route(envelope)
async def embed(context: RequestContext) -> Any:
    """TEI's embeddings."""
    body = await _EmbedBody.read_for(context, await context.takes_media())
    inputs = routes.embedding_inputs(body.inputs, "inputs")
    request = Request(inputs, {**body.rest, "normalize": body.normalize}, task="sentence-embeddings")
    return (await context.ask(request))["embeddings"]


@takes(_SparseBody, tasks=("sparse-embeddings",), example={"inputs": "Green tea"})
@model_route(envelope)
async def embed_sparse(context: RequestContext) -> Any:
    """TEI's sparse embeddings."""
    body = await _SparseBody.read_for(context)
    request = Request(routes.embedding_inputs(body.inputs, "inputs"), body.rest, task="sparse-embeddings")
    written = []
    # An object for each number takes far more memory and time than an array, so one vector is written at a time.
    for vector in (await context.ask(request))["embeddings"]:
        entries = zip(vector["indices"].tolist(), vector["values"], strict=True)
        written.append(orjson.Fragment(to_json([{"index": index, "value": value} for index, value in entries])))
        await asyncio.sleep(0)
    return written


@takes(_RerankBody, tasks=RANKING, example={"query": QUERY, "texts": TEXTS})
@model_route(envelope)
async def rerank(context: RequestContext) -> Any:
    """TEI's reranking."""
    body = await _RerankBody.read_for(context)
    return await ask_scores(context, Request({"query": body.query, "texts": body.texts}, body.rest))


@takes(_ScoreBody, tasks=RANKING, example={"text_1": QUERY, "text_2": TEXTS})
@model_route(routes.envelope)
async def score(context: RequestContext) -> dict[str, Any]:
    """vLLM's scores for pairs."""
    body = await _ScoreBody.read_for(context)
    firsts, seconds = ([each] if isinstance(each, str) else each for each in (body.text_1, body.text_2))
    if len(firsts) not in (1, len(seconds)):
        raise BadInput("text_1 must be one text, or as many as text_2")
    pairs = [[first, second] for first, second in zip(cycle(firsts), seconds)]
    result = await ask_scores(context, Request(pairs, body.rest, cuts_long_input=False))
    return {
        "id": f"score-{uuid.uuid4().hex}",
        "object": "list",
        "created": int(time.time()),
        "model": await context.model_name(),
        "data": [{"index": at, "object": "score", "score": each} for at, each in enumerate(result["scores"])],
        "usage": {"prompt_tokens": context.reply.tokens, "total_tokens": context.reply.tokens},
    }


async def ask_scores(context: RequestContext, request: Request) -> Any:
    """These protocols score from 0 to 1, whatever a cross-encoder's own activation is. MaxSim has no such range."""
    request.task = "sentence-ranking"
    if "similarity" not in await context.description():
        request.parameters = {"activation_fn": "sigmoid", **request.parameters}
    return await context.ask(request)


ROUTES = [
    Route("/embed", embed, methods=["POST"]),
    Route("/embed_sparse", embed_sparse, methods=["POST"]),
    Route("/rerank", rerank, methods=["POST"]),
    Route("/v1/score", score, methods=["POST"]),
]
