"""What a language model writes, free of any protocol."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Token(NamedTuple):
    id: int
    text: str  # for a written token, what it let through of the choice's text
    raw: bytes
    special: bool
    logprob: float | None  # the model's own, before any option; None for a prompt's first token
    top: tuple["Token", ...] = ()
    rank: int = 0  # 1 is the likeliest


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON


@dataclass(slots=True)
class Choice:
    """One text, or a piece of one. A whole one is nothing but its pieces joined."""

    index: int
    prompt_tokens: int
    seed: int | None = None
    cached_tokens: int = 0
    text: str = ""
    ids: list[int] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)  # if logprobs were asked for
    # In the first piece; the last two only if asked for.
    prompt_ids: list[int] = field(default_factory=list)
    echo: str = ""
    prompt: list[Token] = field(default_factory=list)
    # In the last piece.
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish: Literal["stop", "length", "tool_calls"] | None = None
    stopped_by: str | int | None = None  # a stop string, or the id of an end token

    def extend(self, piece: "Choice") -> None:
        self.text += piece.text
        self.ids += piece.ids
        self.tokens += piece.tokens
        self.tool_calls, self.finish, self.stopped_by = piece.tool_calls, piece.finish, piece.stopped_by

    @property
    def nbytes(self) -> int:
        """About what it takes in memory."""
        scored = sum(1 + len(token.top) for token in (*self.tokens, *self.prompt))
        return len(self.text) + len(self.echo) + 40 * len(self.ids) + 8 * len(self.prompt_ids) + 200 * scored
