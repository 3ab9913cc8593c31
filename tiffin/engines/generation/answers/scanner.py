"""Reads a text that arrives in pieces. A reader is a generator that yields whenever it needs more of the text.

So a parser reads as if it had the whole text, and its result cannot depend on where the pieces were cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from tiffin.engines.generation.text import StopMatcher

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

SPACE = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self.taken: list[str] | None = None  # While this is a list, it collects all that is read.
        self._unread = ""

    def add(self, piece: str) -> None:
        self._unread += piece

    def peek(self) -> Reading[str]:
        """Returns the next character without taking it, or an empty string at the end."""
        while not (self._unread or self.ended):
            yield
        return self._unread[:1]

    def take(self, count: int = 1) -> str:
        text, self._unread = self._unread[:count], self._unread[count:]
        if self.taken is not None:
            self.taken.append(text)
        return text

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        """Takes as many of these characters as there are."""
        found = []
        while (yield from self.peek()) and (run := characters.match(self._unread)) and run.end():
            found.append(self.take(run.end()))
        return "".join(found)

    def accept(self, *markers: str) -> Reading[str]:
        """Takes one of the markers if it comes next. No marker may be the start of another."""
        while True:
            if found := next((each for each in markers if self._unread.startswith(each)), ""):
                return self.take(len(found))
            if self.ended or not any(each.startswith(self._unread) for each in markers):
                return ""
            yield

    def until(self, markers: Sequence[str], sink: Sink) -> Reading[str]:
        """Passes text to the sink up to the first marker, and takes that. Returns an empty string at the end."""
        while True:
            clear, marker = StopMatcher(markers).feed(self._unread)
            sink(self.take(len(self._unread if self.ended and not marker else clear)))
            if marker or self.ended:
                return self.take(len(marker or ""))
            yield

    def before(self, markers: Sequence[str]) -> Reading[tuple[str, str]]:
        """Returns the whole text up to the first marker, and that marker."""
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        return "".join(pieces), marker

    def json_value(self, sink: Sink, depth: int = 0, pauses_within: int = -1) -> Reading[bool]:
        """Passes on JSON until all brackets have closed, and says if they did. A tag such as </tool_call> ends it too.

        It pauses before an object that opens at the depth `pauses_within`.
        """
        while (character := (yield from self.peek())) not in ("", "<"):
            if character == "{" and depth == pauses_within:
                break
            sink(self.take())
            if character == '"':
                yield from self.json_string(sink)
            depth += (character in "{[") - (character in "}]")
            if not depth:
                return True
        return False

    def json_string(self, sink: Sink) -> Reading[None]:
        """Passes on the rest of a JSON string, with its closing quote."""
        while (marker := (yield from self.until(('"', "\\"), sink))) == "\\":
            yield from self.peek()
            sink(marker + self.take())
        sink(marker)
