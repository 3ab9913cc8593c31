"""The routes that turn a text into tokens and back: TEI's /tokenize, and vLLM's /tokenize and /detokenize."""

from dataclasses import replace
from typing import Any

from pydantic import Field
from starlette.routing import Route

from tiffin.errors import BadInput
from tiffin.front.bodies.fields import Fields
from tiffin.front.context import RequestContext, model_route
from tiffin.front.protocols import tei
from tiffin.front.protocols.openai import routes
from tiffin.front.reference.openapi import takes
from tiffin.messages import Json, Request, TokenIds

_TASKS = (
    "feature-extraction", "fill-mask", "multi-vector-embeddings", "question-answering", "sentence-embeddings",
    "sentence-ranking", "sparse-embeddings", "text-classification", "text-generation", "token-classification",
    "zero-shot-classification",
)  # fmt: skip


class _TokenizeBody(Fields):
    """TEI's clients send `inputs`, and vLLM's send `prompt` or `messages`. A chat's other fields are taken too."""

    inputs: str | list[str] | None = None
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = Field(None, min_length=1)
    add_special_tokens: bool = True
    return_token_strs: bool = False

    def tasks(self) -> tuple[str, ...]:
        return ("chat",) if self.messages else ()


class _DetokenizeBody(Fields):
    tokens: list[int]


@takes(_TokenizeBody, tasks=_TASKS, example={"inputs": "Green tea"})
@model_route(tei.envelope)
async def tokenize(context: RequestContext) -> Any:
    """The tokens of a text or a conversation, as TEI or vLLM lists them."""
    body = await _TokenizeBody.read_for(context, await context.takes_media())
    if sum(each is not None for each in (body.inputs, body.prompt, body.messages)) != 1:
        raise BadInput("the body needs one of the fields 'inputs', 'prompt' and 'messages'")
    parameters = {**body.rest, "add_special_tokens": body.add_special_tokens}
    if body.inputs is not None:
        texts = [body.inputs] if isinstance(body.inputs, str) else body.inputs
        return await context.ask(Request(texts, parameters, "tokenize"))
    if body.messages:
        parameters = {"continue_final_message": False, **parameters}
    extras, model = {"spellings": body.return_token_strs}, await context.description()
    found = await context.ask(Request(body.messages or body.prompt, parameters, "encode", extras=extras))
    limit = model.get("max_total_tokens") or model.get("max_input_length")
    return {"count": len(found["tokens"]), "max_model_len": limit, **found}


@takes(_DetokenizeBody, tasks=_TASKS, example={"tokens": [100, 101]})
@model_route(routes.envelope)
async def detokenize(context: RequestContext) -> Json:
    """The text of some token ids, as vLLM gives it."""
    body = await _DetokenizeBody.read_for(context)
    return {"prompt": await context.ask(Request(TokenIds(body.tokens), task="decode"))}


async def count_tokens(context: RequestContext, request: Request) -> int:
    """Counts the tokens of a chat request's prompt, even if they would not fit the context."""
    return len((await context.ask(replace(request, task="encode")))["tokens"])


ROUTES = [Route("/tokenize", tokenize, methods=["POST"]), Route("/detokenize", detokenize, methods=["POST"])]
