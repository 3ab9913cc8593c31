"""OpenAI's errors, embeddings, images and models."""

import base64
import time
from typing import Any, ClassVar, Literal

from numpy.typing import NDArray
from pydantic import Field

from tiffin.errors import BadInput, PastContext
from tiffin.front.bodies.fields import Fields
from tiffin.front.context import RequestContext, json_route, model_route
from tiffin.front.protocols.pooling import PoolingFields
from tiffin.front.reference.openapi import takes
from tiffin.messages import Request, TokenIds

_STARTED = int(time.time())


class EmbeddingFields(Fields):
    """The task's other parameters are taken too."""

    passed_on: ClassVar = {"input_type", "prompt_name"}

    input_type: str | None = Field(None, description="query or document, which picks the prompt and the modules")
    prompt_name: str | None = None


class _EmbeddingsBody(EmbeddingFields, PoolingFields):
    input: Any = Field(description="A text or a list. For CLIP or SigLIP, an entry may be an image as a data: URI")
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, ge=1)
    model_token_ids: bool = False  # This says that the token ids in `input` are from this model's own tokenizer.


class _ImagesBody(Fields):
    passed_on: ClassVar = {"output_compression"}

    prompt: str
    n: int = Field(1, ge=1, le=10)
    size: str = Field("auto", pattern=r"^(auto|[0-9]{1,5}x[0-9]{1,5})$")
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int | None = Field(None, ge=0, le=100, description="A JPEG's or WebP's quality; 100 is best")
    stream: Literal[False] = False
    partial_images: int = Field(0, ge=0, le=3)  # Only a stream has these.
    background: Literal["auto", "opaque"] = "auto"
    # These fields are hints to OpenAI's own models.
    quality: str | None = None
    style: str | None = None
    moderation: str | None = None
    complexity: str | None = None
    safety_identifier: str | None = None


def envelope(error: Exception | str, status: int) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = "context_length_exceeded" if isinstance(error, PastContext) else None
    return {"error": {"message": str(error), "type": kind, "param": None, "code": code}}


@takes(_EmbeddingsBody, tasks=("sentence-embeddings",), example={"input": "Green tea"})
@model_route(envelope)
async def embeddings(context: RequestContext) -> dict[str, Any]:
    """OpenAI's embeddings."""
    body = await _EmbeddingsBody.read_for(context, await context.takes_media())
    inputs, parameters = embedding_inputs(body.input, "input"), body.rest | await body.truncation(context)
    if not body.model_token_ids and any(isinstance(each, TokenIds) for each in inputs):
        raise BadInput(
            "input holds token ids, and those of OpenAI's tokenizer are other words to this model. Send text: with "
            "LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False. If the ids are this model's own, "
            'say so with "model_token_ids": true'
        )
    if "normalize_embeddings" not in parameters and parameters.get("normalize") is None:
        parameters["normalize"] = body.use_activation is not False  # OpenAI's vectors have unit length.
    if body.dimensions:
        parameters = {"truncate_dim": body.dimensions, **parameters}
    result = await context.ask(Request(inputs, parameters, task="sentence-embeddings", cuts_long_input=False))

    vectors = list(result["embeddings"])
    if body.encoding_format == "base64":
        vectors = list(map(vector_base64, vectors))
    tokens = context.reply.tokens
    return {
        "object": "list",
        "model": await context.model_name(),
        "data": [{"object": "embedding", "index": at, "embedding": vector} for at, vector in enumerate(vectors)],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def vector_base64(vector: NDArray[Any]) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


def embedding_inputs(given: Any, field: str) -> list[str | TokenIds]:
    values = [given] if isinstance(given, str) or _is_token_ids(given) else given
    if not isinstance(values, list) or not values or not all(isinstance(v, str) or _is_token_ids(v) for v in values):
        raise BadInput(f"{field} must be a string, a list of token ids, or a non-empty list of either")
    return [value if isinstance(value, str) else TokenIds(value) for value in values]


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(each) is int for each in value)


@takes(_ImagesBody, tasks=("text-to-image",), example={"prompt": "A lighthouse at dusk"})
@model_route(envelope)
async def images(context: RequestContext) -> dict[str, Any]:
    """OpenAI's image generation."""
    body = await _ImagesBody.read_for(context)
    parameters = body.rest
    if body.size != "auto":
        parameters["width"], parameters["height"] = map(int, body.size.split("x"))
    kind = f"image/{body.output_format}"
    request = Request([body.prompt] * body.n, parameters, task="text-to-image", accept=kind, detailed=True)
    encoded = await context.ask(request)
    # We keep no files, so a URL holds the image itself.
    start = f"data:{kind};base64," if body.response_format == "url" else ""
    data = [{body.response_format: start + image} for image in encoded]
    return {"created": int(time.time()), "output_format": body.output_format, "data": data}


@json_route(envelope)
async def models(context: RequestContext) -> dict[str, Any]:
    """The models that this server has."""
    return {"object": "list", "data": list(map(_model_object, await context.gateway.visible_names()))}


@json_route(envelope)
async def model(context: RequestContext) -> dict[str, Any]:
    """One of the models that this server has."""
    return _model_object(await context.gateway.find_model(context.http.path_params["id"]))


def _model_object(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "tiffin"}
