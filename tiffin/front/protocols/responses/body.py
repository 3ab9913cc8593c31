"""The body of /v1/responses, and the chat request that it stands for."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, Field

from tiffin.errors import BadInput, quoted
from tiffin.front.protocols.generation import allowed_tools, function_tool, image_part, objects, string_at
from tiffin.front.protocols.openai.bodies import OpenAiBody
from tiffin.messages import Json, Request

_OWN_TYPES = ("function", "namespace", "custom")
_MAX_NAMESPACE = 126  # With a dot and a letter, this makes the longest name that a tool may have.
_DESCRIBING = ("description", "parameters", "strict")
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}


class _Reasoning(BaseModel):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class _TextOptions(BaseModel):
    format: dict[str, Any] | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ResponsesBody(OpenAiBody):
    input: str | list[dict[str, Any]] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[dict[str, Any]] = Field([], max_length=1024)
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _Reasoning = _Reasoning()
    include: list[str] = Field([])
    top_logprobs: int = Field(0, ge=0, le=20)
    truncation: Literal["auto", "disabled"] = "disabled"  # A conversation that is too long is refused in both cases.
    background: Literal[False] = False
    # None of these changes an answer. `max_tool_calls` limits only hosted tools.
    stream_options: Any = None
    max_tool_calls: Any = None
    client_metadata: Any = None
    storage_routing: Any = None

    @property
    def items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    @property
    def own_tools(self) -> list[Json]:
        """Returns the tools that the caller runs. The others are OpenAI's hosted tools, which we lack."""
        return [tool for tool in self.tools if tool.get("type") in _OWN_TYPES]

    def functions(self) -> Iterator[tuple[str | None, Json]]:
        """Yields each function after the name of its namespace, if it has one."""
        for where, tool in objects(self.tools, "tools"):
            if string_at(tool, "type", where) not in _OWN_TYPES:
                continue
            namespace = string_at(tool, "name", where) if tool["type"] == "namespace" else None
            if namespace and len(namespace) > _MAX_NAMESPACE:  # Each function's name holds a copy of it.
                raise BadInput(f"{where}.name may have {_MAX_NAMESPACE} characters")
            for place, each in objects(tool.get("tools"), f"{where}.tools") if namespace else [(where, tool)]:
                if each.get("type") != "function":
                    raise BadInput(f"the tool {quoted(each.get('name'))} is no function, and only those can be called")
                string_at(each, "name", place)
                yield namespace, each

    def request(self, items: list[Json]) -> Request:
        """`items` is the whole conversation, with the part that was stored."""
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not (messages := messages + _messages(items)):
            raise BadInput("input must hold at least one message")
        shape = self.text.format
        return self.request_for(
            messages,
            max_new_tokens=self.max_output_tokens,
            response_format=shape and {"type": shape.get("type"), "schema": shape.get("schema")},
            verbosity=self.text.verbosity,
            reasoning_effort=self.reasoning.effort,
            details=self.wants_logprobs,
            top_n_tokens=self.top_logprobs,
            prompt_cache_key=self.prompt_cache_key,
            parallel_tool_calls=self.parallel_tool_calls,
            **self._tool_parameters(),
        )

    def _tool_parameters(self) -> Json:
        tools = [
            function_tool(full_name(namespace, each["name"]), **{key: each.get(key) for key in _DESCRIBING})
            for namespace, each in self.functions()
        ]
        choice, offered = self.tool_choice, self.tools
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            listed = dict(objects(choice.get("tools"), "tool_choice.tools"))
            names = [_name_in(each, where) for where, each in listed.items() if each.get("type") == "function"]
            tools, offered = allowed_tools(tools, names), list(listed.values())
            choice = choice.get("mode", "auto")
        elif isinstance(choice, dict) and choice.get("type") == "function":
            choice = function_tool(_name_in(choice, "tool_choice"))
        elif isinstance(choice, dict):
            raise _lacking(choice)
        if choice == "required" and offered and not tools:
            raise _lacking(offered[0])
        return {"tools": tools, "tool_choice": choice}


def full_name(namespace: Any, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _name_in(given: Json, where: str) -> str:
    return full_name(given.get("namespace"), string_at(given, "name", where))


def _lacking(tool: Json) -> BadInput:
    return BadInput(f"tool_choice requires the hosted tool {quoted(tool.get('type'))}, which this server lacks")


def _messages(items: list[Json]) -> list[Json]:
    """Makes chat messages. The reasoning, text and calls of one answer are several items, but one message."""
    messages: list[Json] = []

    def answer(is_new: bool) -> Json:
        if is_new or not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return messages[-1]

    for where, item in objects(items, "input"):
        kind, last = item.get("type") or "message", messages[-1] if messages else {}
        if kind == "message" and item.get("role") == "assistant":
            is_new = bool(last.get("content") and not last.get("tool_calls"))
            answer(is_new)["content"] += _parts(item.get("content"), f"{where}.content")
        elif kind == "message":
            content = _parts(item.get("content"), f"{where}.content")
            messages.append({"role": string_at(item, "role", where), "content": content})
        elif kind == "reasoning":
            texts = objects(item.get("content") or item.get("summary") or [], f"{where}.content")
            if text := "\n\n".join(string_at(each, "text", place) for place, each in texts):
                answer(True)["reasoning_content"] = text
        elif kind == "function_call":
            call = function_tool(_name_in(item, where), arguments=string_at(item, "arguments", where))
            answer(False)["tool_calls"].append({"id": string_at(item, "call_id", where), **call})
        elif kind == "function_call_output":
            content = _parts(item.get("output"), f"{where}.output")
            messages.append({"role": "tool", "tool_call_id": string_at(item, "call_id", where), "content": content})
        else:
            raise BadInput(f"{where} has the type {quoted(kind)}, which this server does not read")
    return messages


def _parts(content: Any, where: str) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    parts = []
    for place, part in objects(content, where):
        if key := _TEXT_KEYS.get(kind := str(part.get("type"))):
            parts.append({"type": "text", "text": string_at(part, key, place)})
        elif kind == "input_image":
            parts.append(image_part(string_at(part, "image_url", place)))
        else:
            raise BadInput(f"{place} has the type {quoted(kind)}; allowed: input_text, input_image, output_text")
    return parts
