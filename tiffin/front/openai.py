"""OpenAI's protocol."""

import base64
import time
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tiffin.errors import BadInput, NotFound, invalid_field, quoted
from tiffin.front.bodies import json_object, read_text
from tiffin.front.exchange import Exchange, json_route
from tiffin.messages import Request, TokenIds

_STARTED = int(time.time())


class _EmbeddingsBody(BaseModel):
    model_config = ConfigDict(extra="allow")  # the handler takes or refuses the rest, such as prompt_name

    input: Any
    model: str | None = None  # there is one model, and clients insist on naming one of OpenAI's
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, ge=1)


def envelope(message: str, status: int) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


@json_route(envelope)
async def embeddings(exchange: Exchange) -> dict[str, Any]:
    try:
        body = _EmbeddingsBody.model_validate(json_object(await read_text(exchange.http)))
    except ValidationError as error:
        raise invalid_field(error, "field", ()) from None
    parameters = dict(body.model_extra or {})
    if body.dimensions:  # OpenAI's shortened vectors have unit length
        parameters = {"truncate_dim": body.dimensions, "normalize": True, **parameters}
    result = await exchange.ask(Request(_embedding_inputs(body.input), parameters, task="sentence-embeddings"))

    vectors = list(result["embeddings"])
    if body.encoding_format == "base64":
        vectors = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
    tokens = exchange.reply.tokens
    return {
        "object": "list",
        "model": (await exchange.gateway.watch.known_status()).model_id,
        "data": [{"object": "embedding", "index": at, "embedding": vector} for at, vector in enumerate(vectors)],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _embedding_inputs(given: Any) -> list[str | TokenIds]:
    values = [given] if isinstance(given, str) or _is_token_ids(given) else given
    if not isinstance(values, list) or not values or not all(isinstance(v, str) or _is_token_ids(v) for v in values):
        raise BadInput("input must be a string, a list of token ids, or a non-empty list of either")
    return [value if isinstance(value, str) else TokenIds(value) for value in values]


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(each) is int for each in value)


@json_route(envelope)
async def models(exchange: Exchange) -> dict[str, Any]:
    return {"object": "list", "data": [await _served_model(exchange)]}


@json_route(envelope)
async def model(exchange: Exchange) -> dict[str, Any]:
    served, asked = await _served_model(exchange), exchange.http.path_params["id"]
    if asked != served["id"]:
        raise NotFound(f"there is no model {quoted(asked, 100)} here; this server has {served['id']}")
    return served


async def _served_model(exchange: Exchange) -> dict[str, Any]:
    status = await exchange.gateway.watch.known_status()
    return {"id": status.model_id, "object": "model", "created": _STARTED, "owned_by": "tiffin"}
