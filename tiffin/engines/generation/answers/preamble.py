"""Lets a model reason, and choose between an answer and a call, before a schema begins to bind its text."""

from collections.abc import Iterable
from typing import Literal

import numpy as np

from tiffin.engines.generation.answers.markup import Markup, Start
from tiffin.engines.generation.batcher import Bits
from tiffin.engines.generation.grammar import Guide
from tiffin.engines.generation.vocabulary import Vocabulary

_Goal = Literal["reasoning", "answer", "call"]


class Preamble:
    """Outside its reasoning, the model may write only the markup that leads to one of the goals."""

    def __init__(self, markup: Markup, start: Start, guide: Guide, vocabulary: Vocabulary) -> None:
        self.answer = guide
        self.chosen: Guide | None = None  # Once the markup has reached the answer or a call, this binds the rest.
        self._markup = markup
        self._vocabulary = vocabulary
        self._ways: dict[_Goal, tuple[int, ...]] = {}  # These tokens are left to each goal. Reasoning has no ways.
        if start != "reasoning":
            self._offer("", may_reason=start == "open" and markup.reasons)

    def allowed(self, ends: tuple[int, ...], early: bool) -> tuple[Bits | None, bool]:
        """Returns the next token's mask, which is None while the model reasons, and whether the text may end."""
        if not self._ways:
            return None, False
        bits = bits_of((ids[0] for ids in self._ways.values() if ids), self._vocabulary.size)
        if self._ways.get("answer") != ():
            return bits, False
        own, may_end = self.answer.allowed(ends, early)
        return bits | own, may_end

    def claims(self, token: int) -> bool:
        """Takes the token, unless it is the first of the answer."""
        if not self._ways:
            return True
        if self._ways.get("answer") == () and self.answer.allowed((), False)[0][token // 8] >> token % 8 & 1:
            return False
        self._ways = {goal: ids[1:] for goal, ids in self._ways.items() if ids[:1] == (token,)}
        self._settle()
        return True

    def end_reasoning(self) -> None:
        self._offer(self._markup.after_closer, may_reason=False)

    def _offer(self, gap: str, may_reason: bool) -> None:
        markup, encode = self._markup, self._vocabulary.encode_markup
        self._ways = {"answer": encode(gap) + encode(markup.before_answer)}
        if markup.before_call and self.answer.calls:
            self._ways["call"] = encode(gap) + encode(markup.before_call)
        if may_reason:
            self._ways["reasoning"] = encode(markup.opener)
        self._settle()

    def _settle(self) -> None:
        if not any(self._ways.values()):
            goals = {"answer": self.answer, "call": self.answer.calls}
            self.chosen, self._ways = goals.get(next(iter(self._ways))), {}


def bits_of(tokens: Iterable[int], size: int) -> Bits:
    bits = np.zeros(-(-size // 8), np.uint8)
    for token in tokens:
        bits[token // 8] |= 1 << token % 8
    return bits
