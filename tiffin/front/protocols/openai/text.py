"""OpenAI's completions and chat completions, whole or streamed."""

import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from tiffin.front.context import RequestContext, model_route
from tiffin.front.protocols.generation import Usage, function_tool, logprob_entry, shown_tokens, spelling
from tiffin.front.protocols.openai.bodies import ChatBody, CompletionBody
from tiffin.front.protocols.openai.routes import envelope
from tiffin.front.reference.openapi import takes
from tiffin.messages import Choice, Json, Part


@takes(CompletionBody, tasks=("text-generation",), example={"prompt": "Once upon a time", "max_tokens": 32})
@model_route(envelope)
async def completions(context: RequestContext) -> Any:
    """OpenAI's completions."""
    body = await CompletionBody.read_for(context)
    offsets: Counter[int] = Counter()
    hides_special = body.skip_special_tokens is not False

    def shaped(choice: Choice) -> Json:
        logprobs = None if body.logprobs is None else _completion_logprobs(choice, offsets, hides_special)
        return {**_common(choice, logprobs), "text": choice.echo + choice.text}

    return await _answer(context, body, "cmpl", "text_completion", shaped, lambda piece: iter([shaped(piece)]))


@takes(ChatBody, tasks=("chat",), example={"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32})
@model_route(envelope)
async def chat(context: RequestContext) -> Any:
    """OpenAI's chat completions."""
    body = await ChatBody.read_for(context, await context.takes_media())
    begun: dict[int, int] = {}  # Each choice that has begun has its number of calls.

    def common(choice: Choice) -> Json:
        return _common(choice, {"content": list(map(logprob_entry, shown_tokens(choice)))} if body.logprobs else None)

    def reasoning(choice: Choice) -> Json:
        text = "".join(part.text for part in choice.parts if part.kind == "reasoning")
        return {"reasoning_content": text} if text and body.include_reasoning else {}

    def whole(choice: Choice) -> Json:
        calls = [_call(part) for part in choice.parts if part.kind == "call"]
        message = {"role": "assistant", "content": choice.text or (None if calls else ""), **reasoning(choice)}
        return {**common(choice), "message": message | ({"tool_calls": calls} if calls else {})}

    def deltas(piece: Choice) -> Iterator[Json]:
        if piece.index not in begun:
            begun[piece.index] = 0
            yield {"index": piece.index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        delta: Json = reasoning(piece) | ({"content": piece.text} if piece.text else {})
        for part in (part for part in piece.parts if part.kind == "call"):
            begun[piece.index] += bool(part.id)
            delta.setdefault("tool_calls", []).append({"index": begun[piece.index] - 1, **_call(part)})
        if delta or piece.tokens:
            yield {**common(piece), "delta": delta, "finish_reason": None}
        if piece.finish:  # The finish reason has its own event, because some clients stop reading at it.
            yield {**_common(piece, None), "delta": {}}

    return await _answer(context, body, "chatcmpl", "chat.completion" + ".chunk" * body.stream, whole, deltas)


async def _answer(
    context: RequestContext,
    body: ChatBody | CompletionBody,
    prefix: str,
    kind: str,
    whole: Callable[[Choice], Json],
    pieces: Callable[[Choice], Iterator[Json]],
) -> Any:
    request, usage = body.request(), Usage(body.n, body.has_own_cache)
    model = await context.model_name()
    head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}
    if not body.stream:
        choices = [whole(usage.count(choice)) for choice in await context.ask(request)]
        return {**head, "choices": choices, "usage": _usage(usage)}

    def events(piece: Choice) -> Iterator[Json]:
        return ({**head, "choices": [each]} for each in pieces(usage.count(piece)))

    async def closing() -> list[Any]:
        counts = [{**head, "choices": [], "usage": _usage(usage)}] if body.stream_options.include_usage else []
        return [*counts, b"[DONE]"]

    return await context.stream(request, envelope, events, closing)


def _usage(usage: Usage) -> Json:
    details = {"cached_tokens": usage.cached}, {"reasoning_tokens": usage.reasoning}
    return {**usage.totals(), "prompt_tokens_details": details[0], "completion_tokens_details": details[1]}


def _common(choice: Choice, logprobs: Json | None) -> Json:
    return {"index": choice.index, "logprobs": logprobs, "finish_reason": choice.finish}


def _call(part: Part) -> Json:
    if not part.id:
        return {"function": {"arguments": part.text}}
    return {"id": part.id, **function_tool(part.name, arguments=part.text)}


def _characters(raw: bytes) -> int:
    """Counts the characters that start in these UTF-8 bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in raw)


def _prompt_offsets(choice: Choice) -> Iterator[int]:
    """Yields each prompt token's offset in the text, to which a tokenizer may add special tokens and leading spaces."""
    text, at, offset = choice.echo.encode(), 0, 0
    for token in choice.prompt:
        yield offset
        spellings = (token.raw, b"" if token.special else token.raw.removeprefix(b" "))
        length = next((len(each) for each in spellings if text.startswith(each, at)), len(token.raw))
        at, offset = at + length, offset + _characters(text[at : at + length])


def _completion_logprobs(choice: Choice, offsets: Counter[int], hides_special: bool) -> Json:
    tokens, starts = [*choice.prompt, *shown_tokens(choice)], list(_prompt_offsets(choice))
    offsets[choice.index] += len(choice.echo)
    for token in shown_tokens(choice):
        starts.append(offsets[choice.index])
        if not (token.special and hides_special):
            # A tokenizer that adds a leading space drops it again at the very start of a text.
            dropped = token.raw.startswith(b" ") and token.text.encode() == token.raw[1:] != b""
            offsets[choice.index] += _characters(token.raw) - dropped
    return {
        "tokens": list(map(spelling, tokens)),
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [
            None if token.logprob is None else {spelling(each): each.logprob for each in (*token.top, token)}
            for token in tokens
        ],
        "text_offset": starts,
    }
