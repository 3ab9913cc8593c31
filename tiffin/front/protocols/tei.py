"""Text Embeddings Inference's routes, the /v1/rerank of Cohere, Jina and vLLM, and vLLM's /v1/score."""

import asyncio
import time
import uuid
from itertools import cycle
from typing import Any, ClassVar

import orjson
from pydantic import Field

from tiffin.errors import BadInput
from tiffin.front.bodies.fields import Fields
from tiffin.front.context import RequestContext, model_route
from tiffin.front.protocols.openai import routes
from tiffin.front.reference.openapi import takes
from tiffin.front.responses.results import to_json
from tiffin.messages import Request

_ERROR_TYPES = {400: "Validation", 413: "Validation", 415: "Validation", 503: "Overloaded"}
_RANKING = ("sentence-ranking",)
_QUERY, _TEXTS = "What do pandas eat?", ["The zoo opened in 1932.", "Pandas eat bamboo."]


class _EmbedBody(routes.EmbeddingFields):
    inputs: Any
    normalize: bool = True


class _SparseBody(routes.EmbeddingFields):
    inputs: Any


class _RankingFields(Fields):
    passed_on: ClassVar = {"instruction"}

    instruction: str | None = Field(None, description="This replaces the default in a reranker's template")


class _RerankBody(_RankingFields):
    query: str
    texts: list[str] = Field(min_length=1)


class _TokenizeBody(Fields):
    inputs: str | list[str]
    add_special_tokens: bool = True


class _Document(Fields):
    text: str


class _CohereBody(_RankingFields):
    query: str
    documents: list[str | _Document] = Field(min_length=1)
    return_documents: bool = True


class _ScoreBody(_RankingFields):
    text_1: str | list[str] = Field(min_length=1)
    text_2: str | list[str] = Field(min_length=1)


def _envelope(message: str, status: int) -> dict[str, str]:
    return {"error": message, "error_type": _ERROR_TYPES.get(status, "Backend")}


@takes(_EmbedBody, tasks=("sentence-embeddings",), example={"inputs": "Green tea"})
@model_route(_envelope)
async def embed(context: RequestContext) -> Any:
    """TEI's embeddings."""
    body = await _EmbedBody.read_for(context, await context.takes_media())
    inputs = routes.embedding_inputs(body.inputs, "inputs")
    request = Request(inputs, {**body.rest, "normalize": body.normalize}, task="sentence-embeddings")
    return (await context.ask(request))["embeddings"]


@takes(_SparseBody, tasks=("sparse-embeddings",), example={"inputs": "Green tea"})
@model_route(_envelope)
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


@takes(_RerankBody, tasks=_RANKING, example={"query": _QUERY, "texts": _TEXTS})
@model_route(_envelope)
async def rerank(context: RequestContext) -> Any:
    """TEI's reranking."""
    body = await _RerankBody.read_for(context)
    return await _ask_scores(context, Request({"query": body.query, "texts": body.texts}, body.rest))


@takes(
    _TokenizeBody,
    tasks=("sentence-embeddings", "sparse-embeddings", "sentence-ranking", "text-classification"),
    example={"inputs": "Green tea"},
)
@model_route(_envelope)
async def tokenize(context: RequestContext) -> Any:
    """TEI's list of a text's tokens."""
    body = await _TokenizeBody.read_for(context)
    texts = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    return await context.ask(Request(texts, {**body.rest, "add_special_tokens": body.add_special_tokens}, "tokenize"))


@takes(_CohereBody, tasks=_RANKING, example={"query": _QUERY, "documents": _TEXTS})
@model_route(routes.envelope)
async def cohere_rerank(context: RequestContext) -> dict[str, Any]:
    """Cohere's reranking."""
    body = await _CohereBody.read_for(context)
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    parameters = body.rest
    if parameters.get("top_n") == 0:  # In vLLM, 0 means all.
        del parameters["top_n"]
    results = [
        {"index": each["index"], "relevance_score": each["score"]}
        | ({"document": {"text": texts[each["index"]]}} if body.return_documents else {})
        for each in await _ask_scores(context, Request({"query": body.query, "texts": texts}, parameters))
    ]
    return {
        "id": f"rerank-{uuid.uuid4().hex}",
        "model": await context.model_name(),
        "usage": {"total_tokens": context.reply.tokens},
        "results": results,
    }


@takes(_ScoreBody, tasks=_RANKING, example={"text_1": _QUERY, "text_2": _TEXTS})
@model_route(routes.envelope)
async def score(context: RequestContext) -> dict[str, Any]:
    """vLLM's scores for pairs."""
    body = await _ScoreBody.read_for(context)
    firsts, seconds = ([each] if isinstance(each, str) else each for each in (body.text_1, body.text_2))
    if len(firsts) not in (1, len(seconds)):
        raise BadInput("text_1 must be one text, or as many as text_2")
    pairs = [[first, second] for first, second in zip(cycle(firsts), seconds)]
    result = await _ask_scores(context, Request(pairs, body.rest, cuts_long_input=False))
    return {
        "id": f"score-{uuid.uuid4().hex}",
        "object": "list",
        "created": int(time.time()),
        "model": await context.model_name(),
        "data": [{"index": at, "object": "score", "score": each} for at, each in enumerate(result["scores"])],
        "usage": {"prompt_tokens": context.reply.tokens, "total_tokens": context.reply.tokens},
    }


async def _ask_scores(context: RequestContext, request: Request) -> Any:
    """These protocols score from 0 to 1, whatever a cross-encoder's own activation is. MaxSim has no such range."""
    request.task = "sentence-ranking"
    if "similarity" not in await context.description():
        request.parameters = {"activation_fn": "sigmoid", **request.parameters}
    return await context.ask(request)
