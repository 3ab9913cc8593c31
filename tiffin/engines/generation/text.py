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


class Needles:
    """Finds the first of some strings in a text that arrives in pieces, holding back what may be the start of one."""

    def __init__(self, needles: Sequence[str]) -> None:
        self._needles = needles
        self.held = ""  # After a match, this is the text that follows the needle.

    def feed(self, piece: str) -> tuple[str, str | None]:
        """Returns the text before any needle, and the needle that follows it, if one is complete."""
        text = self.held + piece
        # Matches are ordered by where they end, so that the result is the same however the text was cut.
        found = [(at + len(needle), at, needle) for needle in self._needles if (at := text.find(needle)) >= 0]
        if found:
            end, start, needle = min(found)
            self.held = text[end:]
            return text[:start], needle
        starts = (at for at in range(len(text)) if any(needle.startswith(text[at:]) for needle in self._needles))
        start = next(starts, len(text)) if self._needles else len(text)
        self.held = text[start:]
        return text[:start], None
