"""Text Embeddings Inference's routes, and the /v1/rerank of Cohere, Jina and vLLM."""

import uuid
from typing import Any

from pydantic import Field

from tiffin.front import openai
from tiffin.front.exchange import Exchange, json_route
from tiffin.front.fields import Fields
from tiffin.messages import Request

_ERROR_TYPES = {400: "Validation", 413: "Validation", 415: "Validation", 503: "Overloaded"}


class _EmbedBody(Fields):
    inputs: Any
    normalize: bool = True


class _RerankBody(Fields):
    query: str
    texts: list[str] = Field(min_length=1)


class _TokenizeBody(Fields):
    inputs: str | list[str]
    add_special_tokens: bool = True


class _Document(Fields):
    text: str


class _CohereBody(Fields):
    query: str
    documents: list[str | _Document] = Field(min_length=1)
    return_documents: bool = True


def _envelope(message: str, status: int) -> dict[str, str]:
    return {"error": message, "error_type": _ERROR_TYPES.get(status, "Backend")}


@json_route(_envelope)
async def embed(exchange: Exchange) -> Any:
    body = await _EmbedBody.read(exchange.http)
    inputs = openai.embedding_inputs(body.inputs, "inputs")
    request = Request(inputs, {**body.rest, "normalize": body.normalize}, task="sentence-embeddings")
    return (await exchange.ask(request))["embeddings"]


@json_route(_envelope)
async def rerank(exchange: Exchange) -> Any:
    body = await _RerankBody.read(exchange.http)
    return await exchange.ask(_ranking(body.query, body.texts, body.rest))


@json_route(_envelope)
async def tokenize(exchange: Exchange) -> Any:
    body = await _TokenizeBody.read(exchange.http)
    texts = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    return await exchange.ask(Request(texts, {**body.rest, "add_special_tokens": body.add_special_tokens}, "tokenize"))


@json_route(openai.envelope)
async def cohere_rerank(exchange: Exchange) -> dict[str, Any]:
    body = await _CohereBody.read(exchange.http)
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    parameters = body.rest
    if parameters.get("top_n") == 0:  # vLLM's way to say all
        del parameters["top_n"]
    results = [
        {"index": each["index"], "relevance_score": each["score"]}
        | ({"document": {"text": texts[each["index"]]}} if body.return_documents else {})
        for each in await exchange.ask(_ranking(body.query, texts, parameters))
    ]
    return {
        "id": f"rerank-{uuid.uuid4().hex}",
        "model": (await exchange.gateway.watch.known_status()).model_id,
        "usage": {"total_tokens": exchange.reply.tokens},
        "results": results,
    }


def _ranking(query: str, texts: list[str], parameters: dict[str, Any]) -> Request:
    # These protocols score from 0 to 1, whatever the model's own activation is.
    return Request({"query": query, "texts": texts}, {"activation_fn": "sigmoid", **parameters}, "sentence-ranking")
