"""Cohere's routes, which Jina and vLLM serve too."""

import uuid
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field
from starlette.routing import Route

from tiffin.errors import BadInput
from tiffin.front.bodies.fields import Fields
from tiffin.front.context import RequestContext, model_route
from tiffin.front.protocols.openai import routes
from tiffin.front.protocols.ranking import QUERY, RANKING, TEXTS, Documents, QueryFields, rank_documents
from tiffin.front.reference.openapi import takes
from tiffin.media.source import is_data_uri
from tiffin.messages import Json, Request
from tiffin.system import logs

_TRUNCATIONS: dict[str | None, Json] = {
    None: {},
    "END": {"truncation_direction": "right"},
    "START": {"truncation_direction": "left"},
    "NONE": {"truncation": False},
}
# The integers have a fixed scale. One that was fitted to a request would make a query's unlike its documents'.
_ENCODINGS: dict[str, Callable[[NDArray[np.float32]], Any]] = {
    "float": list,
    "int8": lambda vectors: list(np.rint(vectors * 127).astype(np.int8)),
    "uint8": lambda vectors: list((np.rint(vectors * 127) + 128).astype(np.uint8)),
    "binary": lambda vectors: list((np.packbits(vectors > 0, axis=-1).astype(np.int16) - 128).astype(np.int8)),
    "ubinary": lambda vectors: list(np.packbits(vectors > 0, axis=-1)),
    "base64": lambda vectors: list(map(routes.vector_base64, vectors)),
}


class _CohereRerankBody(QueryFields):
    passed_on: ClassVar = {*QueryFields.passed_on, "top_n", "return_documents"}

    documents: Documents
    top_n: int | None = Field(None, ge=0)
    return_documents: bool | None = None


class _CohereText(BaseModel):
    type: Literal["text"]
    text: str


class _CohereUrl(BaseModel):
    url: str


class _CohereImage(BaseModel):
    type: Literal["image_url"]
    image_url: _CohereUrl


class _CohereInput(BaseModel):
    content: list[Annotated[_CohereText | _CohereImage, Field(discriminator="type")]]


class _CohereEmbedBody(Fields):
    model_config = ConfigDict(extra="forbid")

    passed_on: ClassVar = {"prompt_name"}

    texts: list[str] = Field([])
    images: list[str] = Field([], description="Each is a data: URI")
    inputs: list[_CohereInput] = Field([], description="Each has one text or one image")
    input_type: Literal["search_document", "search_query", "classification", "clustering", "image"] | None = None
    prompt_name: str | None = None
    embedding_types: list[Literal["float", "int8", "uint8", "binary", "ubinary", "base64"]] = Field([])
    output_dimension: int | None = Field(None, ge=1)
    truncate: Literal["NONE", "START", "END"] | None = None
    max_tokens: int | None = Field(None, ge=1)
    priority: int | None = None  # This changes no answer.


def envelope(error: Exception | str, _status: int) -> dict[str, str]:
    return {"id": logs.request_id.get(), "message": str(error)}


@takes(_CohereRerankBody, tasks=RANKING, example={"query": QUERY, "documents": TEXTS})
@model_route(routes.envelope)
async def rerank_v1(context: RequestContext) -> Json:
    """Cohere's first reranking, and Jina's."""
    body = await _CohereRerankBody.read_for(context)
    return await rank_documents(context, body, body.documents, echoes=True, cuts_long_input=True)


@takes(_CohereRerankBody, tasks=RANKING, example={"query": QUERY, "documents": TEXTS})
@model_route(envelope)
async def rerank(context: RequestContext) -> Json:
    """Cohere's reranking."""
    body = await _CohereRerankBody.read_for(context)
    answer = await rank_documents(context, body, body.documents, echoes=False, cuts_long_input=True)
    return answer | {"meta": _meta(context)}


@takes(
    _CohereEmbedBody, tasks=("sentence-embeddings",), example={"texts": ["Green tea"], "input_type": "search_document"}
)
@model_route(envelope)
async def embed(context: RequestContext) -> Json:
    """Cohere's embeddings."""
    body = await _CohereEmbedBody.read_for(context, await context.takes_media())
    model = await context.description()
    parameters = {
        **_purpose(body.input_type, model),
        **body.rest,
        "normalize": True,
        "truncate_dim": body.output_dimension,
        "max_length": body.max_tokens,
        "modality": "text",  # So a text that is a URL is not fetched. A data: URI is an image all the same.
    }
    # With truncation off, a handler heeds only the model's limit. A lower one is enforced here, once it has cut.
    refuses_here = body.truncate == "NONE" and 0 < (body.max_tokens or 0) < model.get("max_input_length", 0)
    parameters |= {} if refuses_here else _TRUNCATIONS[body.truncate]
    result = await context.ask(Request(_inputs(body, model), parameters, task="sentence-embeddings"))
    if refuses_here and context.reply.truncated:
        raise BadInput(f"a text has more than max_tokens={body.max_tokens} tokens, and truncate is NONE")
    kinds = dict.fromkeys(body.embedding_types or ["float"])
    return {
        "id": f"embed-{uuid.uuid4().hex}",
        "response_type": "embeddings_by_type",
        "embeddings": {kind: _ENCODINGS[kind](result["embeddings"]) for kind in kinds},
        "texts": body.texts,
        "meta": _meta(context),
    }


def _inputs(body: _CohereEmbedBody, model: Json) -> list[str]:
    if bool(body.texts) + bool(body.images) + bool(body.inputs) != 1:
        raise BadInput("exactly one of the fields 'texts', 'images' and 'inputs' must be a list that is not empty")

    def image(url: str, where: str) -> str:
        if "image" not in model.get("modalities", ()):
            raise BadInput(f"{where} is an image, and only text can be embedded by this model")
        if not is_data_uri(url):
            raise BadInput(f"{where} must be a data: URI, as in data:image/png;base64,...")
        return url

    def only_part(given: _CohereInput, where: str) -> str:
        if len(given.content) != 1:
            raise BadInput(f"{where} has {len(given.content)} parts, and a vector is of one text or one image")
        (part,) = given.content
        return part.text if isinstance(part, _CohereText) else image(part.image_url.url, where)

    images = [image(each, f"images[{at}]") for at, each in enumerate(body.images)]
    return body.texts or images or [only_part(each, f"inputs[{at}]") for at, each in enumerate(body.inputs)]


def _purpose(input_type: str | None, model: Json) -> Json:
    """Returns the parameter that picks the model's prompt. Few models have one for classification or clustering."""
    if input_type in ("search_query", "search_document"):
        return {"input_type": input_type}
    return {"prompt_name": next((name for name in model.get("prompts", ()) if name.lower() == input_type), None)}


def _meta(context: RequestContext) -> Json:
    counts = {"input_tokens": context.reply.tokens}
    return {"api_version": {"version": "2"}, "billed_units": counts, "tokens": counts}


ROUTES = [
    Route("/v1/rerank", rerank_v1, methods=["POST"]),
    Route("/v2/rerank", rerank, methods=["POST"]),
    Route("/v2/embed", embed, methods=["POST"]),
]
