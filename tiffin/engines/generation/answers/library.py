"""Parses an answer with transformers' response parser, for a model that brings a template for it."""

from typing import Any

from tiffin.engines.generation.answers.parser import AnswerRules
from tiffin.engines.generation.answers.parts import PartWriter
from tiffin.messages import Part

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class LibraryParser:
    def __init__(self, rules: AnswerRules, prompt: str) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        tools = [{"name": name, "parameters": schema} for name, schema in rules.tools.items()]
        self.is_reasoning = False
        self.closer = _closer(rules.response_template["fields"])
        self._parser: Any = ResponseParser(rules.response_template, prefix=prompt, tools=tools)
        self._writer = PartWriter(rules.tools, rules.max_calls)
        self._unparsed = ""  # This is the text of the call that is being read, or what may yet begin one.
        self._is_blank = True  # White space at the start of a field only parts it from the field before.
        for event in self._parser.initial_events:
            self._take(event)
        self._writer.drain()

    def feed(self, piece: str, is_last: bool = False) -> list[Part]:
        self._unparsed += piece
        try:
            if self._parser:
                for event in self._parser.feed(piece):
                    self._take(event)
                for event in self._parser.finalize()[1] if is_last else ():
                    self._take(event)
        except (ValueError, KeyError, RecursionError):  # The call is malformed or cut short, so the rest stays text.
            self._parser, self.is_reasoning = None, False
        if not self._parser:
            self._writer.text(self._unparsed)
            self._unparsed = ""
        return self._writer.drain()

    def _take(self, event: dict[str, Any]) -> None:
        kind, field = event["type"], event["field"]
        self.is_reasoning = field in _REASONING_FIELDS and kind != "region_close"
        if kind == "region_open":
            self._is_blank = True
        elif field == "tool_calls" and kind == "region_close":
            values = event["value"] if isinstance(event["value"], list) else [event["value"]]
            if False in [self._writer.whole_call(value) for value in values]:
                self._writer.text(self._unparsed)
            self._unparsed = ""
        elif field != "tool_calls":
            text = event.get("text", "")
            self._unparsed = self._unparsed.partition(text)[2] if text else self._unparsed
            if text := text.lstrip() if self._is_blank else text:
                self._is_blank = False
                (self._writer.reasoning if self.is_reasoning else self._writer.text)(text)


def _closer(fields: dict[str, Any]) -> str:
    """Returns the longest text that closes the reasoning, since the parser waits after one that may go on."""
    given: str | list[str] = next((fields[name].get("close", []) for name in _REASONING_FIELDS if name in fields), [])
    return given if isinstance(given, str) else max(given, key=len, default="")
