"""Cohere's routes, which Jina and vLLM serve too."""

import uuid
from typing import Any

from pydantic import Field
from starlette.routing import Route

from tiffin.front.bodies.fields import Fields
from tiffin.front.context import RequestContext, model_route
from tiffin.front.protocols.openai import routes
from tiffin.front.protocols.tei import QUERY, RANKING, TEXTS, RankingFields, ask_scores
from tiffin.front.reference.openapi import takes
from tiffin.messages import Request


class _Document(Fields):
    text: str


class _CohereBody(RankingFields):
    query: str
    documents: list[str | _Document] = Field(min_length=1)
    return_documents: bool = True


@takes(_CohereBody, tasks=RANKING, example={"query": QUERY, "documents": TEXTS})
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
        for each in await ask_scores(context, Request({"query": body.query, "texts": texts}, parameters))
    ]
    return {
        "id": f"rerank-{uuid.uuid4().hex}",
        "model": await context.model_name(),
        "usage": {"total_tokens": context.reply.tokens},
        "results": results,
    }


ROUTES = [Route("/v1/rerank", cohere_rerank, methods=["POST"])]
