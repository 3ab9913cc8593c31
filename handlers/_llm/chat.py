"""Makes a caller's messages and tools fit a model's chat template."""

import json
import re
from contextlib import suppress
from typing import Any

import orjson

from tiffin.errors import BadInput, quoted
from tiffin.formats.jsons import require_within_limits

from .._inputs import string, wrong_shape
from .parameters import LanguageParameters

Message = dict[str, Any]

# These are apply_chat_template's own arguments. A caller may not set them, since `chat_template` is code.
_RESERVED = frozenset({
    "add_generation_prompt", "chat_template", "continue_final_message", "conversation", "conversations", "documents",
    "max_length", "messages", "padding", "processor_kwargs", "self", "template", "tokenize", "tokenizer_kwargs",
    "tools", "truncation",
})  # fmt: skip
_MAX_MESSAGES = 10_000
_MAX_TOOL_CALLS = 10_000
_MAX_VALUES = 200_000
_ROLES = ("system", "user", "assistant", "tool")
_PRINTS_ROLE = re.compile(r"""role['"\]]*\s*(?:[+~|]|-?\}\})""")
_READS_TOOLS = re.compile(r"\{[{%][^}]*\btools\b")
_TOOLS_INTRODUCTION = (
    "You can call these functions:\n{}\n"
    'To call one, reply with <tool_call>\n{{"name": its name, "arguments": a JSON object}}\n</tool_call>'
)


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def continues(messages: list[Message], parameters: LanguageParameters) -> bool:
    """Returns whether the model continues the last message instead of starting a new one."""
    given = parameters.continue_final_message
    return messages[-1].get("role") == "assistant" if given is None else given


def for_template(
    messages: list[Any], parameters: LanguageParameters, template: Any, where: str, keep_parts: bool = False
) -> tuple[list[Message], dict[str, Any]]:
    """Returns the messages as the template expects them, and the other arguments of apply_chat_template."""
    if not template:
        raise BadInput("this model has no chat template, so it takes a text and not messages")
    _require_few(messages, where)
    beside: list[Any] = [[tool.function.parameters, tool.function.model_extra] for tool in parameters.tools]
    beside.append([parameters.documents, parameters.chat_template_kwargs])
    room = _room_after([messages, beside], _MAX_VALUES, where)
    turns = [_message(message, f"{where}[{at}]", keep_parts) for at, message in enumerate(messages)]
    for call in (call for turn in turns for call in turn.get("tool_calls", ())):
        call["function"]["arguments"] = _arguments(call["function"]["arguments"], where)
        room = _room_after(call["function"]["arguments"], room, where)
    source = "\n".join(template.values()) if isinstance(template, dict) else template
    for at, role in enumerate(turn["role"] for turn in turns):
        if role not in _ROLES and not _PRINTS_ROLE.search(source) and not re.search(rf"['\"]{role}['\"]", source):
            raise BadInput(f"{where}[{at}].role is {quoted(role)}, which this model's chat template would leave out")
    options = dict(parameters.chat_template_kwargs)
    if reserved := [name for name in options if name in _RESERVED or name.startswith("return_")]:
        raise BadInput(f"chat_template_kwargs cannot set {quoted(reserved[0])}")
    options |= parameters.given("enable_thinking", "documents")
    tools = [tool.model_dump(exclude_none=True) for tool in parameters.tools if parameters.tool_choice != "none"]
    if "tool" not in source:
        _write_calls_as_text(turns)
    if tools and _READS_TOOLS.search(source):
        options["tools"] = tools
    elif tools:  # The tools are listed in the first message, because some templates refuse a system message.
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        _append(turns[0], _TOOLS_INTRODUCTION.format(listed))
    continues_last = continues(turns, parameters)
    return turns, {**options, "add_generation_prompt": not continues_last, "continue_final_message": continues_last}


def _require_few(messages: list[Any], where: str) -> None:
    if len(messages) > _MAX_MESSAGES:
        raise BadInput(f"{where} has {len(messages)} messages, and may have {_MAX_MESSAGES}")
    calls = (message.get("tool_calls") for message in messages if isinstance(message, dict))
    if (count := sum(len(each) for each in calls if isinstance(each, list))) > _MAX_TOOL_CALLS:
        raise BadInput(f"{where} has {count} tool_calls, and may have {_MAX_TOOL_CALLS}")


def _room_after(value: Any, room: int, where: str) -> int:
    """Takes the value's JSON values from `room`. A template walks them in Python while every stream waits."""
    unread = [value]
    while unread:
        if isinstance(each := unread.pop(), dict | list):
            room -= len(each)
            if room < 0:
                raise BadInput(f"{where} may hold {_MAX_VALUES} JSON values, with the tools and documents")
            unread += each.values() if isinstance(each, dict) else each
    return room


def _message(given: Any, where: str, keep_parts: bool) -> Message:
    if not isinstance(given, dict):
        raise wrong_shape(where, given, "an object with a role and content")
    message = {name: value for name, value in given.items() if value is not None}
    role = string(message.get("role"), f"{where}.role")
    if not role.isidentifier():
        raise BadInput(f"{where}.role must be a word such as system, user, assistant or tool")
    content = message.get("content", "" if role == "assistant" else None)
    if isinstance(content, list) and not keep_parts:
        content = "\n".join(_text_of(part, f"{where}.content[{at}]") for at, part in enumerate(content))
    if not isinstance(content, str | list):
        raise wrong_shape(f"{where}.content", content, "a string or a list of parts")
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise wrong_shape(f"{where}.tool_calls", calls, "a list")
        message["tool_calls"] = [_call(call, f"{where}.tool_calls[{at}]") for at, call in enumerate(calls)]
    return {**message, "role": "system" if role == "developer" else role, "content": content}


def _text_of(part: Any, where: str) -> str:
    if not isinstance(part, dict):
        raise wrong_shape(where, part, "an object with a type")
    if part.get("type") not in ("text", "refusal"):
        raise BadInput(f"{where} has the type {quoted(part.get('type'))}, and this model reads only text")
    return string(part.get(part["type"]), f"{where}.{part['type']}")


def _call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        raise wrong_shape(where, call, "an object with a function")
    name = string(function.get("name"), f"{where}.function.name")
    return {**call, "function": {"name": name, "arguments": function.get("arguments") or {}}}


def _arguments(given: Any, where: str) -> Any:
    """Parses a tool call's arguments, which OpenAI's clients send as a string and templates expect as an object."""
    if isinstance(given, str):
        require_within_limits(given, f"a tool call in {where}")
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(given)
    return given


def _write_calls_as_text(turns: list[Message]) -> None:
    """Rewrites tool calls and their results as plain text, for a template that would drop them."""

    def tagged(tag: str, text: str) -> str:
        return f"<{tag}>\n{text}\n</{tag}>"

    for turn in turns:
        if calls := turn.pop("tool_calls", ()):
            written = (tagged("tool_call", json.dumps(call["function"], ensure_ascii=False)) for call in calls)
            _append(turn, "\n\n".join(written))
        if turn["role"] == "tool" and isinstance(turn["content"], str):
            turn |= {"role": "user", "content": tagged("tool_response", turn["content"])}


def _append(turn: Message, text: str) -> None:
    content = turn["content"]
    if isinstance(content, list):
        turn["content"] = [*content, {"type": "text", "text": text}]
    else:
        turn["content"] = f"{content}\n\n{text}" if content else text
