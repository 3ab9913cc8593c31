"""Writes an answer as a response object, and as the events that build one."""

import itertools
import secrets
import time
from collections.abc import Iterator
from typing import Any

from tiffin.front.protocols.generation import BlockEvent, Blocks, Usage, logprob_entry, shown_tokens
from tiffin.front.protocols.openai.routes import envelope
from tiffin.front.protocols.responses.body import ResponsesBody, full_name
from tiffin.front.responses.events import TypedEvent
from tiffin.messages import Choice, Json, Part

# Each kind of block has a prefix for its id, and a name in the events.
_NAMES = {
    "reasoning": ("rs", "reasoning_text"),
    "text": ("msg", "output_text"),
    "call": ("fc", "function_call_arguments"),
}
_ECHOED = {
    "instructions", "previous_response_id", "max_output_tokens", "tool_choice", "parallel_tool_calls", "temperature",
    "reasoning", "top_logprobs", "background", "store", "user",
}  # fmt: skip


def response_id_of(item_id: str) -> str:
    """An item's id holds its response's, so a reference to an item can be looked up."""
    return f"resp_{item_id.partition('_')[2][:32]}"


class ResponseWriter:
    def __init__(self, body: ResponsesBody, model: str) -> None:
        self._key = secrets.token_hex(16)
        self._functions = {full_name(space, each["name"]): (space, each["name"]) for space, each in body.functions()}
        self._blocks = Blocks()
        self._usage = Usage(own_cache=body.has_own_cache)
        self._numbers = itertools.count()
        self._has_begun = False
        self._waiting_logprobs: list[Json] = []  # These tokens' text has been held back.
        self._logprobs: list[Json] = []
        self.response: Json = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "completed_at", "usage")),
            **body.model_dump(include=_ECHOED),
            "tools": body.own_tools,
            "top_p": 1.0 if body.top_p is None else body.top_p,
            "text": {"format": {"type": "text"}, **body.text.model_dump(exclude_none=True)},
            "metadata": body.metadata or {},
            "truncation": "disabled",
        }

    def events(self, piece: Choice) -> Iterator[TypedEvent]:
        """Takes a piece, and yields all of its events but the one that ends the stream."""
        if not self._has_begun:
            self._has_begun = True
            yield from (
                self._event(kind, response={**self.response, "output": []}) for kind in ("created", "in_progress")
            )
        self._usage.count(piece)
        self._waiting_logprobs += map(logprob_entry, shown_tokens(piece)[piece.reasoning_tokens :])
        if piece.finish and not (piece.parts or self._blocks.blocks):  # Clients expect a message, even an empty one.
            piece.parts = [Part("text", "")]
        for event in self._blocks.events(piece):
            yield from self._block_events(event)
        if piece.finish:
            self._finish(piece.finish == "length")

    def last_event(self) -> TypedEvent:
        return self._event(self.response["status"], response=self.response)

    def error_event(self, error: Exception | str, status: int) -> TypedEvent:
        body = envelope(error, status)
        return TypedEvent(body["error"], **body, type="error", sequence_number=next(self._numbers))

    def _block_events(self, event: BlockEvent) -> Iterator[TypedEvent]:
        block, (prefix, name) = event.block, _NAMES[event.block.kind]
        item_id, at = f"{prefix}_{self._key}{event.position:x}", {"output_index": event.position}
        place: Json = {"item_id": item_id, **at, **({} if block.id else {"content_index": 0})}
        if event.stage == "begin":
            self._logprobs = []
            yield self._event("output_item.added", **at, item=self._item(item_id, block, "in_progress"))
            if not block.id:
                yield self._event("content_part.added", **place, part=self._content(block))
        elif event.stage == "delta":
            scored = {}
            if block.kind == "text":
                scored["logprobs"], self._waiting_logprobs = self._waiting_logprobs, []
                self._logprobs += scored["logprobs"]
            yield self._event(f"{name}.delta", **place, delta=event.delta, **scored)
        else:
            self.response["output"].append(
                item := self._item(item_id, block, "incomplete" if event.is_cut else "completed")
            )
            if block.id:
                yield self._event(f"{name}.done", **place, name=item["name"], arguments=block.text)
            else:
                scored = {"logprobs": self._logprobs} if block.kind == "text" else {}
                yield self._event(f"{name}.done", **place, text=block.text, **scored)
                yield self._event("content_part.done", **place, part=item["content"][0])
            yield self._event("output_item.done", **at, item=item)

    def _item(self, item_id: str, block: Part, status: str) -> Json:
        item, content = {"id": item_id, "status": status}, [] if status == "in_progress" else [self._content(block)]
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        if block.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": content}
        namespace, name = self._functions[block.name]
        call = {"type": "function_call", **item, "call_id": block.id, "name": name, "arguments": block.text}
        return call | ({"namespace": namespace} if namespace else {})

    def _content(self, block: Part) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": self._logprobs[:]}

    def _finish(self, is_cut: bool) -> None:
        usage = self._usage
        self.response |= {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "completed_at": None if is_cut else int(time.time()),
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.generated,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.generated,
            },
        }

    def _event(self, kind: str, **fields: Any) -> TypedEvent:
        return TypedEvent(type=f"response.{kind}", sequence_number=next(self._numbers), **fields)
