"""Cuts a text of any length into overlapping windows of tokens, each with its offsets in the text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from tiffin.engines.encoder import TokenEncoder
from tiffin.engines.model import ModelSource
from tiffin.engines.tokenization.tokens import SECOND, TokenLayout, Tokens
from tiffin.runner.handler import Item, State

from ._text import EncoderHandler, Reduced

# A text is tokenized in pieces, because a tokenizer holds a hundred bytes for each character that it is given.
_PIECE_CHARACTERS = 20_000
_LAST_GAP = re.compile(r".*\S(?= \S)", re.DOTALL)


class WindowToken(NamedTuple):
    id: int
    start: int
    end: int
    word_start: int
    word_end: int


class TokenWindow(NamedTuple):
    tokens: list[WindowToken]
    first: int  # This is the index of the window's first token among all the text's tokens.


class WindowHandler(EncoderHandler[State]):
    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        assert isinstance(self.encoder, TokenEncoder)
        self.layout: TokenLayout = self.encoder.tokenizer.layout
        self.tokenizer = self.library_tokenizer

    def framed(self, *parts: Sequence[int]) -> tuple[Tokens, list[int]]:
        """Adds the model's special tokens around one or two runs of ids. Also returns where each run starts."""
        ids: list[int] = []
        types: list[int] = []
        starts = []
        for token, token_type in self.layout.single if len(parts) == 1 else self.layout.pair:
            if token < 0:
                starts.append(len(ids))
            piece = parts[token == SECOND] if token < 0 else [token]
            ids += piece
            types += [token_type] * len(piece)
        return Tokens(ids, types, [1] * len(ids)), starts

    def item(self, reduced: Reduced, truncated: bool = False) -> Item:
        size = len(reduced.data.ids)
        return Item(reduced, size, self.facts.batching_key(size), truncated)


def read_tokens(tokenizer: Any, text: str) -> Iterator[WindowToken]:
    start = 0
    while start < len(text):
        end = start + _PIECE_CHARACTERS
        if end < len(text) and (gap := _LAST_GAP.match(text, start, end)):
            end = gap.end()
        yield from (_placed_tokens if tokenizer.is_fast else _word_tokens)(tokenizer, text[start:end], start)
        start = end


def _placed_tokens(tokenizer: Any, piece: str, base: int) -> Iterator[WindowToken]:
    encoded = tokenizer(piece, add_special_tokens=False, verbose=False).encodings[0]
    offsets, words = encoded.offsets, encoded.word_ids
    word_starts = {word: start for word, (start, _) in zip(words[::-1], offsets[::-1], strict=True)}
    word_ends = {word: end for word, (_, end) in zip(words, offsets, strict=True)}
    for token_id, (start, end), word in zip(encoded.ids, offsets, words, strict=True):
        yield WindowToken(token_id, base + start, base + end, base + word_starts[word], base + word_ends[word])


def _word_tokens(tokenizer: Any, piece: str, base: int) -> Iterator[WindowToken]:
    """Gives each token the offsets of its word, because a tokenizer written in Python reports none."""
    for word in re.finditer(r"\S+", piece):
        start, end = base + word.start(), base + word.end()
        for token_id in tokenizer.encode(word[0], add_special_tokens=False):
            yield WindowToken(token_id, start, end, start, end)


def windows(tokens: Iterable[WindowToken], room: int, overlap: int) -> Iterator[TokenWindow]:
    """Yields windows that are cut where a tokenizer's `stride` would cut them. An empty text has none."""
    tokens = iter(tokens)
    held, first = list(islice(tokens, room)), 0
    while held:
        yield TokenWindow(held, first)
        fresh = list(islice(tokens, room - overlap))
        held, first = (held[room - overlap :] + fresh if fresh else []), first + room - overlap
