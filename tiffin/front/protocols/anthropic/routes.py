"""The routes of /v1/messages, with Anthropic's content blocks, events and errors."""

import secrets
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import orjson
from starlette.routing import Route

from tiffin.errors import PastContext
from tiffin.front.context import RequestContext, model_route
from tiffin.front.protocols.anthropic.body import CountBody, MessagesBody, ThreadRefused
from tiffin.front.protocols.generation import Blocks, Usage
from tiffin.front.protocols.tokens import count_tokens
from tiffin.front.reference.openapi import takes
from tiffin.front.responses.events import TypedEvent
from tiffin.messages import Choice, Json, Part

_ERROR_TYPES = {
    401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large",
    503: "overloaded_error", 504: "timeout_error",
}  # fmt: skip
# Each kind of block has a type for its deltas, and a key for their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # Some clients drop a thinking block whose signature is empty.
_HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


def envelope(error: Exception | str, status: int) -> TypedEvent:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    # Anthropic's clients shorten a conversation when they find these words.
    message = f"prompt is too long: {error}" if isinstance(error, PastContext) else str(error)
    # With this code, Anthropic's tool runner goes on without a thread.
    details = {"details": {"error_code": "thread_unsupported_request"}} if isinstance(error, ThreadRefused) else {}
    return TypedEvent(type="error", error={"type": kind, "message": message, **details})


@takes(MessagesBody, tasks=("chat",), example={**_HELLO, "max_tokens": 32})
@model_route(envelope)
async def messages(context: RequestContext) -> Any:
    """Anthropic's messages."""
    body = await MessagesBody.read_for(context, await context.takes_media())
    request, writer = body.request(), _MessageWriter(body, await context.model_name())
    if body.stream:
        return await context.stream(request, envelope, writer.events)
    deque(writer.events((await context.ask(request))[0]), 0)
    return writer.whole()


@takes(CountBody, tasks=("chat",), example=_HELLO)
@model_route(envelope)
async def message_tokens(context: RequestContext) -> Json:
    """The number of tokens that the prompt of these messages has."""
    body = await CountBody.read_for(context, await context.takes_media())
    return {"input_tokens": await count_tokens(context, body.request())}


class _MessageWriter:
    def __init__(self, body: MessagesBody, model: str) -> None:
        self._max_tokens = body.max_tokens
        self._hides_thinking = bool(body.thinking and body.thinking.display == "omitted")
        self._blocks = Blocks()
        self._usage = Usage()
        self._message: Json = {"id": f"msg_{secrets.token_hex(16)}", "type": "message", "role": "assistant"}
        self._message |= {"model": model, "content": [], "stop_reason": None, "stop_sequence": None}

    def events(self, piece: Choice) -> Iterator[TypedEvent]:
        if "usage" not in self._message:
            self._message["usage"] = {"input_tokens": piece.prompt_tokens, "output_tokens": 0}
            yield TypedEvent(type="message_start", message={**self._message})
        self._usage.count(piece)
        for stage, index, block, delta, _ in self._blocks.events(piece):
            if stage == "begin":
                yield TypedEvent(type="content_block_start", index=index, content_block=self._content(block, False))
            elif stage == "end":
                if block.kind == "reasoning":
                    yield _delta(index, "signature_delta", "signature", _SIGNATURE)
                yield TypedEvent(type="content_block_stop", index=index)
            elif block.kind != "reasoning" or not self._hides_thinking:
                yield _delta(index, *_DELTAS[block.kind], delta)
        if piece.finish:
            usage = {"input_tokens": self._usage.prompt, "output_tokens": self._usage.generated}
            self._message |= (ending := self._ending(piece)) | {"usage": usage}
            yield TypedEvent(type="message_delta", delta=ending, usage=usage)
            yield TypedEvent(type="message_stop")

    def whole(self) -> Json:
        return self._message | {"content": [self._content(block, True) for block in self._blocks.blocks]}

    def _ending(self, last: Choice) -> Json:
        reason, stop = "tool_use" if last.finish == "tool_calls" else "end_turn", None
        if last.finish == "length":
            reason = "max_tokens" if self._usage.generated >= self._max_tokens else "model_context_window_exceeded"
        elif last.finish == "stop" and isinstance(last.stopped_by, str):
            reason, stop = "stop_sequence", last.stopped_by
        return {"stop_reason": reason, "stop_sequence": stop}

    def _content(self, block: Part, is_whole: bool) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            thinking = "" if self._hides_thinking else block.text
            return {"type": "thinking", "thinking": thinking, "signature": _SIGNATURE if is_whole else ""}
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": _input(block.text) if is_whole else {}}


def _delta(index: int, kind: str, key: str, text: str) -> TypedEvent:
    return TypedEvent(type="content_block_delta", index=index, delta={"type": kind, key: text})


def _input(arguments: str) -> Any:
    """Returns arguments as they were written, so that no number is rounded. A tool must not run on half of them."""
    with suppress(orjson.JSONDecodeError):
        if isinstance(orjson.loads(arguments), dict):
            return orjson.Fragment(arguments)
    return {"INVALID_JSON": arguments}


ROUTES = [
    Route("/v1/messages", messages, methods=["POST"]),
    Route("/v1/messages/count_tokens", message_tokens, methods=["POST"]),
]
