"""Collects the parts of an answer that a parser finds."""

import json
import secrets
import string
from collections.abc import Collection
from typing import Any

from tiffin.messages import Part, add_part


class PartWriter:
    def __init__(self, tools: Collection[str], max_calls: int | None) -> None:
        self._tools = tools
        self._max_calls = max_calls
        self._calls = 0
        self._parts: list[Part] = []

    def drain(self) -> list[Part]:
        parts, self._parts = self._parts, []
        return parts

    def text(self, text: str) -> None:
        add_part(self._parts, Part("text", text))

    def reasoning(self, text: str) -> None:
        add_part(self._parts, Part("reasoning", text))

    def begin_call(self, name: Any) -> bool:
        """Begins a call, unless there is no such tool."""
        if not isinstance(name, str) or name not in self._tools:
            return False
        self._calls += 1
        # Mistral's template takes an id of nine letters or digits, and nothing else.
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        self._add_to_call(Part("call", "", name, call_id))
        return True

    def arguments(self, text: str) -> None:
        self._add_to_call(Part("call", text))

    def whole_call(self, value: Any) -> bool:
        """Writes a call that has been parsed as JSON, unless it is none."""
        if isinstance(value, dict) and isinstance(value.get("function"), dict):
            value = value["function"]
        if not isinstance(value, dict):
            return False
        arguments = value.get("arguments", value.get("parameters", {} if value.keys() <= {"name", "type"} else None))
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            written = as_json(arguments)
        except (ValueError, RecursionError):
            return False
        if not (isinstance(arguments, dict) and self.begin_call(value.get("name"))):
            return False
        self.arguments(written)
        return True

    def _add_to_call(self, part: Part) -> None:
        if self._calls <= (self._max_calls or self._calls):
            add_part(self._parts, part)


def as_json(value: Any) -> str:
    """Raises ValueError for a number that JSON lacks. Half a surrogate pair stays escaped, or it could not be sent."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()
