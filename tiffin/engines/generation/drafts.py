"""Guesses a sequence's next tokens from its own text, for speculative decoding.

A draft continues the longest earlier match of the text's end. A step computes it along with the last token, and so has
the logits for each token that turns out as drafted. A draft only saves steps: every token is still sampled as usual.
"""

from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tiffin.engines.generation.batcher import Sequence

# This takes the sequences that decode, and the step's count of tokens.
Drafter = Callable[[list[Sequence], int], dict[Sequence, list[int]]]

MAX_DRAFT = 15
_SHORTEST_MATCH, _LONGEST_MATCH = 2, 32
_EVEN_MATCH = 3  # A match of this length goes on about half of the time.
_MAX_PROBABILITY = 0.97
_PRIOR_HITS = 2
_DECAY = 0.95  # Each new guess shrinks the weight of the earlier ones by this factor.
_CODE_POINTS = 0x110000


class StepCosts(NamedTuple):
    fixed_tokens: float  # Reading the weights takes as long as computing this many tokens.
    least_probability: float  # A less likely token does not pay for the host's work on it.
    max_tokens: int  # Drafts never make a step larger than this.


class _Guess(NamedTuple):
    token: int
    probability: float  # This is the chance that it is right, if all before it are.


class _History:
    """Holds a sequence's tokens as a string, which Python searches quickly, and learns how far to trust its matches."""

    def __init__(self, sequence: Sequence) -> None:
        self._start = max((image.end for image in sequence.placed.images), default=0)  # No image is drafted.
        self._text = ""
        self._guessed: list[_Guess] = []  # These have the probabilities that were expected before any learning.
        self._hits = self._expected = 0.0

    def guess(self, tokens: list[int]) -> list[_Guess]:
        new = tokens[self._start + len(self._text) :]
        self._learn(new)
        self._text += "".join([chr(token % _CODE_POINTS) for token in new])
        end, length = self._longest_match()
        following = tokens[self._start + end : self._start + end + MAX_DRAFT] if length else []
        following = (following * MAX_DRAFT)[:MAX_DRAFT]  # A match near the end is a text that repeats itself.
        self._guessed = [_Guess(token, at / (at + _EVEN_MATCH)) for at, token in enumerate(following, length)]
        trust = (self._hits + _PRIOR_HITS) / (self._expected + _PRIOR_HITS)
        return [_Guess(token, min(_MAX_PROBABILITY, trust * prior)) for token, prior in self._guessed]

    def _learn(self, new: list[int]) -> None:
        """Scores the last guess even if it was not drafted, so that a sequence which has backed off can come back."""
        for guess, token in zip(self._guessed, new, strict=False):
            self._hits = _DECAY * self._hits + (guess.token == token)
            self._expected = _DECAY * self._expected + guess.probability
            if guess.token != token:
                return

    def _longest_match(self) -> tuple[int, int]:
        """Returns the end and the length of the longest earlier copy of the text's end. The latest wins a tie."""
        text, end, length = self._text, len(self._text), 0
        while length < _LONGEST_MATCH:
            wanted = max(_SHORTEST_MATCH, length + 1)
            if wanted >= end or (start := text.rfind(text[-wanted:], 0, end - 1)) < 0:
                break
            end, length = start + wanted, wanted
            while length < min(end, _LONGEST_MATCH) and text[end - length - 1] == text[-length - 1]:
                length += 1
        return end, length


class NgramDrafter:
    def __init__(self, costs: StepCosts) -> None:
        self._costs = costs
        self._histories: WeakKeyDictionary[Sequence, _History] = WeakKeyDictionary()

    def __call__(self, decoding: list[Sequence], tokens: int) -> dict[Sequence, list[int]]:
        """Adds the likeliest tokens to the step while they raise its yield of tokens for its time."""
        fixed, least, most = self._costs
        if tokens >= most:
            return {}
        expected, least = float(tokens), max(least, tokens / (fixed + tokens))
        candidates = [each for sequence in decoding for each in self._candidates(sequence, least)]
        drafts: dict[Sequence, list[int]] = {}
        for probability, sequence, token in sorted(candidates, key=lambda each: -each[0])[: most - tokens]:
            if probability <= expected / (fixed + tokens):
                break
            drafts.setdefault(sequence, []).append(token)
            expected, tokens = expected + probability, tokens + 1
        return drafts

    def _candidates(self, sequence: Sequence, least: float) -> list[tuple[float, Sequence, int]]:
        """Returns the guesses in order, each with the chance that it and all before it are right."""
        if not (history := self._histories.get(sequence)):
            history = self._histories[sequence] = _History(sequence)
        found, probability = [], 1.0
        for guess in history.guess(sequence.tokens)[: sequence.max_length - len(sequence.tokens) - 1]:
            if (probability := probability * guess.probability) <= least:
                break
            found.append((probability, sequence, guess.token))
        return found[bool(sequence.in_flight) :]  # The first guess is for the token that the device has drawn.
