"""The body of /v1/messages, and the chat request that it stands for."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, Field

from tiffin.errors import BadInput, quoted
from tiffin.front.protocols.generation import GenerationBody, function_tool, image_part, objects, string_at
from tiffin.messages import Json, Request

_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class ThreadRefused(BadInput):
    """The request asks the server to hold its conversation."""


class _Thinking(BaseModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: str | None = None


class _ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _OutputFormat(BaseModel):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class _OutputConfig(BaseModel):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _OutputFormat | None = None


class CountBody(GenerationBody):
    messages: list[dict[str, Any]] = Field(min_length=1)
    system: str | list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] = Field([])
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _OutputFormat | None = None  # Some frameworks still send the format under this name.
    # None of these changes an answer. `context_management` lets a server shorten a conversation, which we never do.
    cache_control: Any = None
    context_management: Any = None
    diagnostics: Any = None
    inference_geo: Any = None
    speed: Any = None

    def request(self, **parameters: Any) -> Request:
        messages = [{"role": "system", "content": _content(self.system, "system")}] if self.system else []
        messages += (each for where, given in objects(self.messages, "messages") for each in _messages(given, where))
        if messages[1:] and messages[-1]["role"] == "assistant" and _is_empty(messages[-1]):
            messages.pop()  # There is nothing to continue, so the model begins its turn as it always does.
        thinking, shape = self.thinking, self.output_config.format or self.output_format
        return self.request_for(
            messages,
            # A conversation that ends with the assistant's words is continued from them.
            continue_final_message=messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"],
            enable_thinking=thinking and thinking.type != "disabled",
            thinking_token_budget=thinking and thinking.budget_tokens,
            reasoning_effort=self.output_config.effort,
            response_format=shape and {"type": "json_schema", "schema": shape.json_schema},
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            **self._tool_parameters(),
            **parameters,
        )

    def _tool_parameters(self) -> Json:
        """Leaves out the tools that Anthropic defines itself, such as web search, since we lack their schemas."""
        own, lacking, choice = [], [], self.tool_choice
        for where, tool in objects(self.tools, "tools"):
            if tool.get("type") in (None, "custom"):
                described = {"description": tool.get("description"), "parameters": tool.get("input_schema")}
                own.append(function_tool(string_at(tool, "name", where), **described, strict=tool.get("strict")))
            elif tool["type"] == "function":
                raise BadInput(f"{where} is in OpenAI's format; give it a name and an input_schema, and no type")
            elif (choice.type == "tool" and choice.name == tool.get("name")) or choice.type == "any":
                lacking.append(tool["type"])
        if lacking and (choice.type == "tool" or not own):
            raise BadInput(f"tool_choice requires the hosted tool {quoted(lacking[0])}, which this server lacks")
        return {"tools": own, "tool_choice": _TOOL_CHOICES.get(choice.type) or function_tool(choice.name)}


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=0)
    stop_sequences: list[str] = Field([])
    thread: Any = None

    def request(self, **parameters: Any) -> Request:
        if self.thread:
            raise ThreadRefused("this server holds no threads; leave out 'thread', and send the whole conversation")
        # With no tokens to generate, the prompt is only prefilled, which the handler does for one that is echoed.
        limits = {"max_new_tokens": self.max_tokens, "return_full_text": not self.max_tokens}
        return super().request(stop=self.stop_sequences, **limits, **parameters)


def _messages(given: Json, where: str) -> Iterator[Json]:
    """Yields a message for each tool result in a turn, and then one for the rest of it."""
    role, content = string_at(given, "role", where), given.get("content")
    message: Json = {"role": role, "content": content if isinstance(content, str) else [], "tool_calls": []}
    has_results, thoughts = False, []
    for place, block in () if isinstance(content, str) else objects(content, f"{where}.content"):
        kind = block.get("type")
        if kind == "thinking":
            thoughts.append(string_at(block, "thinking", place))
        elif kind == "tool_use":
            call = function_tool(string_at(block, "name", place), arguments=block.get("input"))
            message["tool_calls"].append({"id": string_at(block, "id", place), **call})
        elif kind == "tool_result":
            has_results, result = True, _content(block.get("content") or "", f"{place}.content")
            result = [_text("Error:"), *result] if block.get("is_error") else result
            yield {"role": "tool", "tool_call_id": string_at(block, "tool_use_id", place), "content": result}
        elif kind != "redacted_thinking":
            message["content"] += _parts(block, place)
    if message["content"] or not has_results:
        yield message | {"reasoning_content": "\n\n".join(thoughts) or None}


def _is_empty(message: Json) -> bool:
    has_content = message["content"] not in ("", [], [_text("")])
    return not (has_content or message["tool_calls"] or message["reasoning_content"])


def _content(content: Any, where: str) -> list[Json]:
    if isinstance(content, str):
        return [_text(content)]
    return [part for place, block in objects(content, where) for part in _parts(block, place)]


def _parts(block: Json, where: str) -> list[Json]:
    kind, source = block.get("type"), block.get("source")
    form = source.get("type") if isinstance(source, dict) else None
    if kind == "text":
        return [_text(string_at(block, "text", where))]
    if isinstance(source, dict) and (kind, form) in (("image", "base64"), ("image", "url"), ("document", "text")):
        data = string_at(source, "url" if form == "url" else "data", f"{where}.source")
        if kind == "image":
            return [image_part(data if form == "url" else f"data:{source.get('media_type')};base64,{data}")]
        return [_text(each) for each in (block.get("title"), block.get("context"), data) if each]
    what = f"the type {quoted(kind)}" + (f" and a source of the type {quoted(form)}" if form else "")
    raise BadInput(f"{where} has {what}; this server reads text, plain-text documents, images and tools' blocks")


def _text(text: Any) -> Json:
    return {"type": "text", "text": text}
