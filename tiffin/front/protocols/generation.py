"""What the protocols for language models share: one request, and one stream of events."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from pydantic import ConfigDict, Field

from tiffin.errors import BadInput, quoted
from tiffin.front.bodies.fields import Fields
from tiffin.messages import Choice, Json, Part, Request, Token


class GenerationBody(Fields):
    """A protocol adds its own fields, and translates them into chat messages and the handler's parameters."""

    model_config = ConfigDict(extra="forbid")

    stream: bool = False
    temperature: float = Field(1, ge=0, le=2)
    top_p: Any = None
    # vLLM has these fields too.
    top_k: int | None = Field(None, ge=-1)
    min_p: Any = None
    seed: Any = None
    repetition_penalty: Any = None
    chat_template_kwargs: Any = None
    cache_salt: str = ""  # This selects a separate prefix cache.
    # Neither of these changes an answer.
    metadata: Any = None
    service_tier: Any = None

    def request_for(self, inputs: Any, **parameters: Any) -> Request:
        names = ("temperature", "top_p", "min_p", "seed", "repetition_penalty", "chat_template_kwargs", "cache_salt")
        shared = {name: getattr(self, name) for name in names} | {"top_k": max(self.top_k or 0, 0)}
        parameters = {"continue_final_message": False, **shared, **parameters}
        return Request(inputs, parameters, "text-generation", detailed=True, model_defaults=False)


def function_tool(name: Any, **described: Any) -> Json:
    return {"type": "function", "function": {"name": name, **described}}


def image_part(url: Any) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def allowed_tools(tools: list[Json], names: list[str]) -> list[Json]:
    """Returns the tools that a tool_choice of the type allowed_tools lists."""
    listed, allowed = {tool["function"]["name"] for tool in tools}, set(names)
    if unknown := [name for name in names if name not in listed]:
        raise BadInput(f"tool_choice allows {quoted(unknown[0])}, which is not among the tools")
    return [tool for tool in tools if tool["function"]["name"] in allowed]


def objects(value: Any, where: str) -> Iterator[tuple[str, Json]]:
    """Yields each object of a list, after its place in the body."""
    if not isinstance(value, list):
        raise BadInput(f"{where} must be a list of objects")
    for at, each in enumerate(value):
        if not isinstance(each, dict):
            raise BadInput(f"{where}[{at}] must be an object")
        yield f"{where}[{at}]", each


def string_at(given: Json, key: str, where: str) -> str:
    if not isinstance(value := given.get(key), str):
        raise BadInput(f"{where}.{key} must be a string")
    return value


class BlockEvent(NamedTuple):
    stage: Literal["begin", "delta", "end"]
    position: int
    block: Part  # This is the whole block so far.
    delta: str = ""
    is_cut: bool = False  # A token limit has ended the block.


class Blocks:
    """Gathers an answer into blocks of reasoning, text and calls. A whole answer is read as a stream of one piece."""

    def __init__(self) -> None:
        self.blocks: list[Part] = []

    def events(self, piece: Choice) -> Iterator[BlockEvent]:
        for part in piece.parts:
            if not self.blocks or part.id or part.kind != self.blocks[-1].kind:
                if self.blocks:
                    yield self._event("end")
                self.blocks.append(replace(part, text=""))
                yield self._event("begin")
            if part.text:
                self.blocks[-1].text += part.text
                yield self._event("delta", part.text)
        if piece.finish and self.blocks:
            yield self._event("end", is_cut=piece.finish == "length")

    def _event(self, stage: Literal["begin", "delta", "end"], delta: str = "", is_cut: bool = False) -> BlockEvent:
        return BlockEvent(stage, len(self.blocks) - 1, self.blocks[-1], delta, is_cut)


class Usage:
    def __init__(self, draws: int = 1, own_cache: bool = False) -> None:
        """Counts tokens. A hit in the shared prefix cache is not reported: it would confirm another caller's prompt."""
        self._own_cache = own_cache
        self._draws = draws
        self.prompt = self.cached = self.generated = self.reasoning = 0

    def count(self, choice: Choice) -> Choice:
        self.generated += len(choice.ids)
        self.reasoning += choice.reasoning_tokens
        if choice.finish and choice.index % self._draws == 0:  # A prompt counts once for all of its choices.
            self.prompt += choice.prompt_tokens
            self.cached += choice.cached_tokens if self._own_cache else 0
        return choice

    def totals(self) -> Json:
        prompt, generated = self.prompt, self.generated
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}


def shown_tokens(choice: Choice) -> list[Token]:
    """Returns a choice's tokens without the end token, which OpenAI does not list."""
    return choice.tokens[:-1] if isinstance(choice.stopped_by, int) else choice.tokens


def spelling(token: Token) -> str:
    return token.raw.decode(errors="backslashreplace")


def logprob_entry(token: Token) -> Json:
    def entry(each: Token) -> Json:
        return {"token": spelling(each), "logprob": each.logprob, "bytes": list(each.raw)}

    return {**entry(token), "top_logprobs": list(map(entry, token.top))}
