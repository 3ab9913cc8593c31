"""OpenAI's completions and chat completions, whole or streamed."""

import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from tiffin.front.context import RequestContext, model_route
from tiffin.front.protocols.openai.bodies import ChatBody, CompletionBody
from tiffin.front.protocols.openai.routes import envelope
from tiffin.front.reference.openapi import takes
from tiffin.messages import Choice, Json, Token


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
    begun: set[int] = set()

    def common(choice: Choice) -> Json:
        return _common(choice, {"content": list(map(_chat_logprob, _shown(choice)))} if body.logprobs else None)

    def whole(choice: Choice) -> Json:
        message = {"role": "assistant", "content": choice.text or (None if choice.tool_calls else "")}
        return {**common(choice), "message": message | ({"tool_calls": _calls(choice)} if choice.tool_calls else {})}

    def deltas(piece: Choice) -> Iterator[Json]:
        delta: Json = {"content": piece.text} if piece.text else {}
        if piece.tool_calls:
            delta["tool_calls"] = [{"index": at, **call} for at, call in enumerate(_calls(piece))]
        if piece.index not in begun:
            begun.add(piece.index)
            yield {"index": piece.index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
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
    request, usage = body.request(), Usage(body.n, own_cache=bool(body.cache_salt or body.prompt_cache_key))
    model = await context.model_name()
    head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}
    if not body.stream:
        choices = [whole(usage.count(choice)) for choice in await context.ask(request)]
        return {**head, "choices": choices, "usage": usage.with_details()}

    def events(piece: Choice) -> Iterator[Json]:
        return ({**head, "choices": [each]} for each in pieces(usage.count(piece)))

    async def closing() -> list[Any]:
        counts = [{**head, "choices": [], "usage": usage.with_details()}] if body.stream_options.include_usage else []
        return [*counts, b"[DONE]"]

    return await context.stream(request, envelope, events, closing)


class Usage:
    def __init__(self, draws: int = 1, own_cache: bool = False) -> None:
        """Counts tokens. A hit in the shared prefix cache is not reported: it would confirm another caller's prompt."""
        self._own_cache = own_cache
        self._draws = draws
        self._prompt = self._cached = self._generated = 0

    def count(self, choice: Choice) -> Choice:
        self._generated += len(choice.ids)
        if choice.finish and choice.index % self._draws == 0:  # A prompt counts once for all of its choices.
            self._prompt += choice.prompt_tokens
            self._cached += choice.cached_tokens if self._own_cache else 0
        return choice

    def totals(self) -> Json:
        prompt, generated = self._prompt, self._generated
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}

    def with_details(self) -> Json:
        return {**self.totals(), "prompt_tokens_details": {"cached_tokens": self._cached}}


def _common(choice: Choice, logprobs: Json | None) -> Json:
    return {"index": choice.index, "logprobs": logprobs, "finish_reason": choice.finish}


def _calls(choice: Choice) -> list[Json]:
    return [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in choice.tool_calls
    ]


def _shown(choice: Choice) -> list[Token]:
    """Returns a choice's tokens without the end token, which OpenAI does not list."""
    return choice.tokens[:-1] if isinstance(choice.stopped_by, int) else choice.tokens


def _spelling(token: Token) -> str:
    return token.raw.decode(errors="backslashreplace")


def _chat_logprob(token: Token) -> Json:
    def entry(each: Token) -> Json:
        return {"token": _spelling(each), "logprob": each.logprob, "bytes": list(each.raw)}

    return {**entry(token), "top_logprobs": list(map(entry, token.top))}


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
    tokens, starts = [*choice.prompt, *_shown(choice)], list(_prompt_offsets(choice))
    offsets[choice.index] += len(choice.echo)
    for token in _shown(choice):
        starts.append(offsets[choice.index])
        if not (token.special and hides_special):
            # A tokenizer that adds a leading space drops it again at the very start of a text.
            dropped = token.raw.startswith(b" ") and token.text.encode() == token.raw[1:] != b""
            offsets[choice.index] += _characters(token.raw) - dropped
    return {
        "tokens": list(map(_spelling, tokens)),
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [
            None if token.logprob is None else {_spelling(each): each.logprob for each in (*token.top, token)}
            for token in tokens
        ],
        "text_offset": starts,
    }
