"""Makes a caller's messages and tools fit a model's chat template."""

import re
from contextlib import suppress
from typing import Any

import orjson

from tiffin.errors import BadInput, quoted
from tiffin.formats.jsons import require_within_limits

from .._inputs import string, wrong_shape
from .parameters import LanguageParameters
from .rewriting import rewritten
from .template import ChatTemplate, Message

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


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def continues(messages: list[Message], parameters: LanguageParameters) -> bool:
    """Returns whether the model continues the last message instead of starting a new one."""
    given = parameters.continue_final_message
    if given is None:
        return messages[-1].get("role") == "assistant" and not parameters.add_generation_prompt
    return given


def for_template(
    messages: list[Any], parameters: LanguageParameters, template: ChatTemplate, where: str, keep_parts: bool = False
) -> tuple[list[Message], dict[str, Any]]:
    """Returns the messages as the template expects them, and the other arguments of apply_chat_template."""
    if not (source := template.source):
        raise BadInput("this model has no chat template, so it takes a text and not messages")
    _require_few(messages, where)
    beside: list[Any] = [[tool.function.parameters, tool.function.model_extra] for tool in parameters.tools]
    beside.append([parameters.documents, parameters.chat_template_kwargs])
    room = _room_after([messages, beside], _MAX_VALUES, where)
    turns = [_message(message, f"{where}[{at}]", keep_parts) for at, message in enumerate(messages)]
    for call in (call for turn in turns for call in turn.get("tool_calls", ())):
        call["function"]["arguments"] = _arguments(call["function"]["arguments"], where)
        room = _room_after(call["function"]["arguments"], room, where)
    for at, role in enumerate(turn["role"] for turn in turns):
        if role not in _ROLES and not _PRINTS_ROLE.search(source) and not re.search(rf"['\"]{role}['\"]", source):
            raise BadInput(f"{where}[{at}].role is {quoted(role)}, which this model's chat template would leave out")
    options = dict(parameters.chat_template_kwargs)
    if reserved := [name for name in options if name in _RESERVED or name.startswith("return_")]:
        raise BadInput(f"chat_template_kwargs cannot set {quoted(reserved[0])}")
    if effort := parameters.reasoning_effort:  # Most templates have only a switch, and gpt-oss's has only the levels.
        options = {"enable_thinking": effort != "none", **options}
    options |= parameters.given("enable_thinking", "reasoning_effort", "verbosity", "documents")
    offered = [] if parameters.tool_choice == "none" else parameters.tools
    tools = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in offered]
    continues_last, opens_turn = continues(turns, parameters), parameters.add_generation_prompt
    if continues_last and opens_turn:
        raise BadInput("add_generation_prompt cannot be combined with continue_final_message")
    options["add_generation_prompt"] = not continues_last and opens_turn is not False
    turns, tools_option = rewritten(turns, tools, template)
    return turns, {**options, **tools_option, "continue_final_message": continues_last}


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
    if reasoning := message.pop("reasoning", None) or message.get("reasoning_content"):
        message["reasoning_content"] = string(reasoning, f"{where}.reasoning_content")
        # This is gpt-oss's name for it, and its template refuses to have it beside both a text and a call.
        message["thinking"] = "" if content and calls else reasoning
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
