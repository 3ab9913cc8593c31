"""Parses the answers of Qwen, Gemma 4, Mistral, Llama 3, Phi-4, Granite and gpt-oss.

transformers' response parser gives a call only when it has ended, and knows only the models that bring a template
for it. This one streams a call's arguments.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from tiffin.engines.generation.answers.calls import CALL_MARKERS, CLOSERS, OPENERS, CallReader
from tiffin.engines.generation.answers.markup import Markup, Start
from tiffin.engines.generation.answers.parts import PartWriter
from tiffin.engines.generation.answers.scanner import SPACE, Reading, Scanner
from tiffin.messages import Part

# The line breaks that a template puts before a call are no part of the text.
_OPENERS_IN_TEXT = (*OPENERS, "\n<tool_call>", "\n\n<tool_call>")
_BETWEEN_CALLS = re.compile(r"[\s;,\]]*")
_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.-]+)")


@dataclass(frozen=True)
class AnswerRules:
    markup: Markup
    tools: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # Each name has the schema of its arguments.
    max_calls: int | None = None
    max_reasoning_tokens: int | None = None
    response_template: Any = None  # If this is set, transformers' parser reads the answer with it.

    @property
    def markers(self) -> tuple[str, ...]:
        """Returns the special tokens that the parser must see."""
        markup = self.markup
        return (markup.opener, markup.closer, *markup.special_tokens, *(CALL_MARKERS if self.tools else ()))


class StreamParser(Protocol):
    is_reasoning: bool
    closer: str  # This text ends the reasoning. It is empty if none is known.

    def feed(self, piece: str, is_last: bool = False) -> list[Part]:
        """Returns the parts that are certain now."""


class AnswerParser:
    def __init__(self, rules: AnswerRules, start: Start) -> None:
        self.is_reasoning = start == "reasoning"
        self.closer = rules.markup.closer
        self._markup = rules.markup
        self._scanner = Scanner()
        self._writer = PartWriter(rules.tools, rules.max_calls)
        self._calls = CallReader(self._scanner, self._writer, rules.tools) if rules.tools else None
        self._reading = self._channels(start) if rules.markup.has_channels else self._tagged(start)

    def feed(self, piece: str, is_last: bool = False) -> list[Part]:
        self._scanner.add(piece)
        self._scanner.ended = is_last
        next(self._reading, None)
        return self._writer.drain()

    def _tagged(self, start: Start) -> Reading[None]:
        """Reads reasoning only at the start, so that an answer can quote its tags."""
        space = ""
        if start in ("open", "after_reasoning"):
            space = yield from self._scanner.span(SPACE)
            start = "reasoning" if (yield from self._scanner.accept(self._markup.opener)) else start
        if start == "reasoning":
            yield from self._reasoning((self._markup.closer,))
            yield from self._scanner.span(SPACE)
            space = ""
        yield from self._answer(space, ())

    def _channels(self, start: Start) -> Reading[None]:
        """Reads gpt-oss's messages. Each has a header, which names its channel and any tool that it calls."""
        scanner, writer = self._scanner, self._writer
        header = {"reasoning": "<|channel|>analysis", "answer": "<|channel|>final"}.get(start)
        while True:
            if header is None:
                header, marker = yield from scanner.before(("<|message|>",))
                if not marker:
                    return writer.text("" if header.lstrip().startswith(("<", "to=")) else header)
            if (recipient := _RECIPIENT.search(header)) and writer.begin_call(recipient[1]):
                yield from scanner.until(_MESSAGE_ENDS, writer.arguments)
            elif "<|channel|>analysis" in header:
                yield from self._reasoning(_MESSAGE_ENDS)
            else:
                yield from self._answer("", _MESSAGE_ENDS)
            header = None

    def _reasoning(self, ends: tuple[str, ...]) -> Reading[None]:
        """Reads reasoning without the white space around it. A call that is drafted in it is no call."""
        space = ""

        def write(text: str) -> None:
            nonlocal space
            if kept := text.rstrip():
                self._writer.reasoning(space + kept)
                space = ""
            space += text[len(kept) :]

        self.is_reasoning = True
        yield from self._scanner.span(SPACE)
        yield from self._scanner.until(ends, write)
        self.is_reasoning = False

    def _answer(self, space: str, ends: tuple[str, ...]) -> Reading[None]:
        """Reads text and calls. What begins like a call and is none stays text."""
        scanner, write = self._scanner, self._writer.text
        if not self._calls:
            write(space)
            yield from scanner.until(ends, write)
            return
        held = space + (yield from scanner.span(SPACE))
        while True:
            opener = yield from scanner.accept(*OPENERS)
            # Llama 3 and Phi-4 often begin a call with no marker.
            if not opener and (yield from scanner.peek()) not in ("{", "["):
                write(held)
            elif (yield from self._call(self._calls, held + opener)):
                held = ""
                continue
            while (opener := (yield from scanner.until((*_OPENERS_IN_TEXT, *ends), write))) not in ("", *ends):
                if (yield from self._call(self._calls, opener)):
                    held = ""
                    break
            else:
                return

    def _call(self, calls: CallReader, opener: str) -> Reading[bool]:
        scanner = self._scanner
        taken = scanner.taken = [opener]
        is_call = yield from calls.read()
        scanner.taken = None
        if not is_call:
            self._writer.text("".join(taken))
            return False
        yield from scanner.span(_BETWEEN_CALLS)
        while (yield from scanner.accept(*CLOSERS)):
            yield from scanner.span(_BETWEEN_CALLS)
        return True
