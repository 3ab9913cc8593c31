"""The routes of /v1/responses. They expect a ResponseStore in `app.state.responses`."""

import asyncio
import logging
import sqlite3
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from starlette.routing import Route

from tiffin.errors import BadInput, NotFound, StartupError, TooLarge, Unavailable, one_line, quoted
from tiffin.front.context import RequestContext, json_route, model_route
from tiffin.front.protocols.openai.routes import envelope
from tiffin.front.protocols.responses.body import ResponsesBody
from tiffin.front.protocols.responses.store import ResponseStore
from tiffin.front.protocols.responses.writer import ResponseWriter, response_id_of
from tiffin.front.protocols.tokens import count_tokens
from tiffin.front.reference.openapi import takes
from tiffin.messages import Json

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_ITEMS = 30_000


@takes(ResponsesBody, tasks=("chat",), example={"input": "Hello", "max_output_tokens": 32})
@model_route(envelope)
async def create(context: RequestContext) -> Any:
    """OpenAI's responses."""
    body = await ResponsesBody.read_for(context, await context.takes_media())
    items = await _conversation(context, body)
    body.store = body.store and not context.is_row  # A batch would push every live conversation out of the store.
    request, writer = body.request(items), ResponseWriter(body, await context.model_name())

    async def closing() -> list[Any]:
        try:
            stored = body.store and await _in_store(context, lambda store: store.add(writer.response, items))
        except Unavailable as error:  # The answer is worth more than a refusal, and it says that it was not stored.
            logger.error("A response was not stored: %s", error)
            stored = False
        writer.response["store"] = stored
        return [writer.last_event()]

    if body.stream:
        return await context.stream(request, writer.error_event, writer.events, closing)
    deque(writer.events((await context.ask(request))[0]), 0)
    await closing()
    return writer.response


@takes(ResponsesBody, tasks=("chat",), example={"input": "Hello"})
@model_route(envelope)
async def input_tokens(context: RequestContext) -> Json:
    """The number of tokens that a response's prompt would have."""
    body = await ResponsesBody.read_for(context, await context.takes_media())
    request = body.request(await _conversation(context, body))
    return {"object": "response.input_tokens", "input_tokens": await count_tokens(context, request)}


@json_route(envelope)
async def retrieve(context: RequestContext) -> Json:
    """A stored response."""
    response_id = context.http.path_params["id"]
    if context.http.query_params.get("stream") == "true":
        raise BadInput("a stored response cannot be streamed again")
    if not (response := await _in_store(context, lambda store: store.response(response_id))):
        raise _gone("response", response_id)
    return response


@json_route(envelope)
async def delete(context: RequestContext) -> Json:
    """Deletes a stored response."""
    response_id = context.http.path_params["id"]
    if not await _in_store(context, lambda store: store.delete(response_id)):
        raise _gone("response", response_id)
    return {"id": response_id, "object": "response.deleted", "deleted": True}


async def _conversation(context: RequestContext, body: ResponsesBody) -> list[Json]:
    """Returns the stored conversation, and then the body's items with their references looked up."""
    items, earlier = body.items, body.previous_response_id
    if len(items) > _MAX_ITEMS:
        raise TooLarge(f"input may hold {_MAX_ITEMS} items")

    def resolved(store: ResponseStore) -> list[Json]:
        if (conversation := store.conversation(earlier) if earlier else []) is None:
            raise _gone("response", earlier)
        found: dict[str, Json] = {}
        for item in items:
            if _is_reference(item) and (item_id := str(item.get("id"))) not in found:
                response = store.response(response_id_of(item_id)) or {"output": []}
                found |= {each["id"]: each for each in response["output"]}
                if item_id not in found:
                    raise _gone("item", item_id)
        references = [item["id"] for item in items if _is_reference(item)]
        if len(set(references)) < len(references):  # A small body could otherwise stand for a huge one.
            raise BadInput("input refers to the same item twice")
        return conversation + [found[item["id"]] if _is_reference(item) else item for item in items]

    return await _in_store(context, resolved) if earlier or any(map(_is_reference, items)) else items


def _is_reference(item: Json) -> bool:
    """A reference may leave its type out, or send null."""
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and item.keys() - {"type"} == {"id"})


async def _in_store(context: RequestContext, work: Callable[[ResponseStore], T]) -> T:
    try:
        return await asyncio.to_thread(work, context.http.app.state.responses)
    except (OSError, sqlite3.DatabaseError, StartupError) as error:
        raise Unavailable(f"the store of responses cannot be used: {one_line(error)}") from None


def _gone(kind: str, name: object) -> NotFound:
    return NotFound(
        f"there is no {kind} {quoted(name, 60)}: it was not stored, or has been deleted or pushed out by newer ones. "
        "Send the whole conversation as input"
    )


ROUTES = [
    Route("/v1/responses", create, methods=["POST"]),
    Route("/v1/responses/input_tokens", input_tokens, methods=["POST"]),
    Route("/v1/responses/{id}", retrieve),
    Route("/v1/responses/{id}", delete, methods=["DELETE"]),
]
