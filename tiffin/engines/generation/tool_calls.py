"""Finds tool calls in a model's text, in the formats of Qwen and Hermes, Mistral, Granite and Llama 3."""

import json
import re
import secrets
import string
from collections.abc import Collection
from typing import Any

from tiffin.engines.generation.text import StopMatcher
from tiffin.messages import ToolCall

_OPENERS = ("<tool_call>", "[TOOL_CALLS]", "<|tool_call|>", "<|python_tag|>")
MARKERS = (*_OPENERS, "</tool_call>", "[ARGS]")
_BETWEEN = re.compile(rf"(?:[\s;,]|{'|'.join(map(re.escape, MARKERS))})*")
_AFTER = re.compile(r"(?:[\s;,]|</tool_call>)*")
_OPENER = re.compile("|".join(map(re.escape, _OPENERS)))
_NAMED = re.compile(r"([\w.-]+)\[ARGS\]\s*")


def _past(pattern: re.Pattern[str], text: str) -> str:
    return text[found.end() :] if (found := pattern.match(text)) else text


class ToolCallReader:
    """Lets text through until a call may have begun. The rest is read at the end, and is text if it is no call."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._openers = StopMatcher(_OPENERS)
        self._held = ""
        self._state = "start"

    def feed(self, piece: str) -> str:
        self._held += piece
        if self._state == "start" and (first := self._held.lstrip()[:1]):
            self._state = "call" if first in "{[" else "text"  # Llama 3 starts a call with no marker.
        if self._state != "text":
            return ""
        text, opener = self._openers.feed(self._held)
        self._held = ""
        if opener:
            self._state, self._held = "call", opener + self._openers.held
        return text

    def end(self) -> tuple[str, list[ToolCall]]:
        if self._state != "call":
            return self._openers.held + self._held, []
        calls: list[ToolCall] = []
        rest, texts = self._held, []
        while rest:
            if found := self._leading_calls(_past(_BETWEEN, rest)):
                calls, rest = calls + found[0], _past(_AFTER, found[1])
            else:
                end = following.start() if (following := _OPENER.search(rest, 1)) else len(rest)
                texts.append(rest[:end])
                rest = rest[end:]
        return "".join(texts), calls

    def _leading_calls(self, text: str) -> tuple[list[ToolCall], str] | None:
        named = _NAMED.match(text)
        try:
            value, end = json.JSONDecoder().raw_decode(text, named.end() if named else 0)
        except (ValueError, RecursionError):
            return None
        values = [{"name": named[1], "arguments": value}] if named else value if isinstance(value, list) else [value]
        calls = [call for each in values if (call := self._call(each))]
        return (calls, text[end:]) if calls and len(calls) == len(values) else None

    def _call(self, value: Any) -> ToolCall | None:
        if not isinstance(value, dict) or not isinstance(name := value.get("name"), str) or name not in self._names:
            return None
        arguments = value.get("arguments", value.get("parameters", {} if len(value) == 1 else None))
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except (ValueError, RecursionError):
            return None
        if not isinstance(arguments, dict):
            return None
        # Mistral's template takes nine letters or digits, and nothing else.
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        # Half a surrogate pair cannot be sent, unless it stays escaped.
        return ToolCall(call_id, name, written.encode(errors="backslashreplace").decode())
