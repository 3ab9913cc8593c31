"""Text Embeddings Inference's routes, and vLLM's /rerank and /v1/score."""

import asyncio
import time
import uuid
from itertools import cycle
from typing import Annotated, Any

import orjson
from pydantic import AliasChoices, Field
from starlette.routing import Route

from tiffin.errors import BadInput, TooLarge
from tiffin.front.context import RequestContext, model_route
from tiffin.front.protocols.openai import routes
from tiffin.front.protocols.ranking import (
    QUERY,
    RANKING,
    TEXTS,
    Documents,
    QueryFields,
    RankingFields,
    ask_scores,
    rank_documents,
)
from tiffin.front.reference.openapi import takes
from tiffin.front.responses.results import to_json
from tiffin.messages import MAX_BODY_BYTES, Request

_ERROR_TYPES = {400: "Validation", 413: "Validation", 415: "Validation", 503: "Overloaded"}
_Texts = Annotated[list[str], Field(min_length=1)]


class _EmbedBody(routes.EmbeddingFields):
    inputs: Any
    normalize: bool = True


class _SparseBody(routes.EmbeddingFields):
    inputs: Any


class _RerankBody(QueryFields):
    texts: _Texts | None = Field(None, description="With this field, the answer is TEI's")
    documents: Documents | None = Field(None, description="With this field, the answer is vLLM's")


class _ScoreBody(RankingFields):
    queries: str | list[str] = Field(min_length=1, validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: str | list[str] = Field(
        min_length=1, validation_alias=AliasChoices("documents", "items", "text_2", "data_2")
    )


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
    """TEI's reranking of texts, or vLLM's of documents."""
    body = await _RerankBody.read_for(context)
    if (body.texts is None) == (body.documents is None):
        raise BadInput("exactly one of the fields 'texts' and 'documents' is required")
    if body.documents is not None:
        return await rank_documents(context, body, body.documents, echoes=True, cuts_long_input=False)
    return await ask_scores(context, body, Request({"query": body.query, "texts": body.texts}, body.rest))


@takes(_ScoreBody, tasks=RANKING, example={"queries": QUERY, "documents": TEXTS})
@model_route(routes.envelope)
async def score(context: RequestContext) -> dict[str, Any]:
    """vLLM's scores for pairs."""
    body = await _ScoreBody.read_for(context)
    firsts, seconds = ([each] if isinstance(each, str) else each for each in (body.queries, body.documents))
    if len(firsts) not in (1, len(seconds)):
        raise BadInput(f"there are {len(firsts)} queries for {len(seconds)} documents; send one, or one for each")
    if len(firsts) == 1 and len(firsts[0]) * len(seconds) > MAX_BODY_BYTES:  # Each pair is sent with a copy of it.
        raise TooLarge(
            f"the query, once for each document, would be over {MAX_BODY_BYTES >> 20} MiB; send fewer, or use /rerank"
        )
    pairs = [[first, second] for first, second in zip(cycle(firsts), seconds)]
    result = await ask_scores(context, body, Request(pairs, body.rest, cuts_long_input=False))
    return {
        "id": f"score-{uuid.uuid4().hex}",
        "object": "list",
        "created": int(time.time()),
        "model": await context.model_name(),
        "data": [{"index": at, "object": "score", "score": each} for at, each in enumerate(result["scores"])],
        "usage": {"prompt_tokens": context.reply.tokens, "total_tokens": context.reply.tokens},
    }


ROUTES = [
    Route("/embed", embed, methods=["POST"]),
    Route("/embed_sparse", embed_sparse, methods=["POST"]),
    Route("/rerank", rerank, methods=["POST"]),
    Route("/v1/score", score, methods=["POST"]),
]
