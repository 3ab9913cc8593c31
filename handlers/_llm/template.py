"""Finds out what a chat template shows of a conversation, by rendering small ones."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tiffin.engines.generation.answers.markup import Markup

Message = dict[str, Any]

_USER = {"role": "user", "content": "probe_question"}
_SYSTEM = {"role": "system", "content": "probe_rule"}
_LATER = {"content": "probe_later"}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
_BARE_TOOL = {"type": "function", "function": {"name": "probe_tool"}}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "A tool.", "parameters": _SCHEMA}}


class ChatTemplate:
    def __init__(self, template: str | dict[str, str] | None, apply: Callable[..., str]) -> None:
        """`apply` is the tokenizer's or the processor's apply_chat_template. A model may have named templates."""
        self.source = "\n".join(template.values()) if isinstance(template, dict) else template or ""
        self._apply = apply

    @cached_property
    def markup(self) -> "Markup":
        from tiffin.engines.generation.answers.markup import markup_of

        return markup_of(self.source)

    @cached_property
    def shows_system(self) -> bool:
        return "probe_rule" in self._render([_SYSTEM, _USER])

    @cached_property
    def shows_system_before_result(self) -> bool:
        """Mistral Nemo's template shows it only if the user has the last word."""
        return "probe_rule" in self._render([_SYSTEM, *_round_of_calls(1)], tools=[_TOOL])

    @cached_property
    def shows_later_system(self) -> bool:
        text = self._render([_SYSTEM, _SYSTEM | _LATER, _USER])
        return "probe_rule" in text and "probe_later" in text

    @cached_property
    def shows_repeated_roles(self) -> bool:
        return "probe_later" in self._render([_USER, _USER | _LATER])

    @cached_property
    def shows_user_after_result(self) -> bool:
        return "probe_later" in self._render([*_round_of_calls(1), _USER | _LATER], tools=[_TOOL])

    @cached_property
    def shows_tools(self) -> bool:
        return "probe_tool" in self._render([_USER], tools=[_TOOL])

    @cached_property
    def shows_bare_tools(self) -> bool:
        """Says whether a tool may lack a description and parameters."""
        return "probe_tool" in self._render([_USER], tools=[_BARE_TOOL])

    @cached_property
    def shows_system_tools(self) -> bool:
        """Says whether the tools go in the system message, as they do for Phi-4-mini."""
        return "probe_tool" in self._render([_SYSTEM | {"tools": json.dumps([_TOOL])}, _USER])

    @cached_property
    def shows_calls(self) -> bool:
        return self._shows_calls(1, tools=[_TOOL])

    @cached_property
    def shows_calls_without_tools(self) -> bool:
        return self._shows_calls(1)

    @cached_property
    def shows_parallel_calls(self) -> bool:
        return self._shows_calls(2, tools=[_TOOL])

    @cached_property
    def takes_any_call_id(self) -> bool:
        """Mistral's older templates take only ids of nine letters or digits."""
        return bool(self._render(_round_of_calls(1, "call_probe_"), tools=[_TOOL]))

    @cached_property
    def has_known_calls(self) -> bool:
        """Says whether our parser reads a call as this template writes it."""
        from tiffin.engines.generation.answers.parser import AnswerParser, AnswerRules

        written = self._render(_round_of_calls(1)[:2], tools=[_TOOL], add_generation_prompt=False)
        prompts = (self._render([_USER], tools=[_TOOL], add_generation_prompt=each) for each in (True, False))
        before = next((each for each in prompts if written.startswith(each)), "")
        parser = AnswerParser(AnswerRules(self.markup, {"probe_tool": _SCHEMA}), "open")
        parts = parser.feed(written[len(before) :], is_last=True)
        return any(part.kind == "call" and "probe_value0" in part.text for part in parts)

    def _shows_calls(self, count: int, **options: Any) -> bool:
        text = self._render(_round_of_calls(count), **options)
        return all(f"probe_{kind}{at}" in text for kind in ("value", "result") for at in range(count))

    def _render(self, messages: list[Any], **options: Any) -> str:
        try:
            return self._apply(messages, **{"tokenize": False, "add_generation_prompt": True, **options})
        except Exception:  # A template refuses a conversation by raising, and may raise any error.
            return ""


def _round_of_calls(count: int, prefix: str = "probecal") -> list[Message]:
    functions = {
        f"{prefix}{at}": {"name": "probe_tool", "arguments": {"key": f"probe_value{at}"}} for at in range(count)
    }
    calls = [{"id": call_id, "type": "function", "function": each} for call_id, each in functions.items()]
    results = [
        {"role": "tool", "tool_call_id": each, "content": f"probe_result{at}"} for at, each in enumerate(functions)
    ]
    return [_USER, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
