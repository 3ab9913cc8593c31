"""Turns tokens into text, a piece at a time. Text that has been let through is never taken back."""

from collections.abc import Callable, Collection, Sequence

_BROKEN = "\ufffd"
_MAX_CONTEXT_TOKENS = 16


class Detokenizer:
    """Decodes incrementally. A token's text depends on those before it, and a character may take several tokens."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: list[int], hidden: Collection[int]) -> None:
        self._decode = decode
        self._hidden = hidden
        self._pending: list[int] = []
        self._context: list[int] = []
        self._context_text = ""
        shown = [token for token in prompt[-4 * _MAX_CONTEXT_TOKENS :] if token not in hidden]
        for count in range(1, min(len(shown), _MAX_CONTEXT_TOKENS) + 1):
            if _BROKEN not in (text := decode(shown[-count:])):
                self._context, self._context_text = shown[-count:], text
                break

    def push(self, token: int) -> str:
        if token in self._hidden:
            return ""
        self._pending.append(token)
        text = self._pending_text()
        if not text or text.endswith(_BROKEN):
            return ""
        self._context, self._context_text, self._pending = self._pending, self._decode(self._pending), []
        return text

    def flush(self) -> str:
        return self._pending_text() if self._pending else ""

    def _pending_text(self) -> str:
        text = self._decode(self._context + self._pending)
        # A stray byte can spoil the bytes before it, which have gone out already.
        return text[len(self._context_text) :] if text.startswith(self._context_text) else self._decode(self._pending)


class StopMatcher:
    """Finds the first of some strings in a text that arrives in pieces, holding back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self.held = ""  # After a match, this is the text that follows the stop.

    def feed(self, piece: str) -> tuple[str, str | None]:
        """Returns the text before any stop, and the stop that follows it, if one is complete."""
        text = self.held + piece
        # Matches are ordered by where they end, so that the result is the same however the text was cut.
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start, stop = min(found)
            self.held = text[end:]
            return text[:start], stop
        near_end = range(max(0, len(text) - self._longest), len(text))
        start = next((at for at in near_end if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
        self.held = text[start:]
        return text[:start], None

    def release(self) -> str:
        """Returns what was held back, once the text has ended."""
        text, self.held = self.held, ""
        return text
