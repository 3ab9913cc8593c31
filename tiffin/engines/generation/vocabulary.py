"""Wraps a tokenizer with what the generation engine needs from it."""

from typing import Any

from llguidance.hf import from_tokenizer

from tiffin.messages import Token


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int) -> None:
        self.size = size  # This counts the logits, which may be padded past the tokenizer's vocabulary.
        self._tokenizer = tokenizer
        self._core = getattr(tokenizer, "backend_tokenizer", None)
        added = tokenizer.added_tokens_decoder
        self.special = frozenset({*tokenizer.all_special_ids, *(at for at, each in added.items() if each.special)})
        self._added = {each.content: at for at, each in added.items()}
        self._markup: dict[str, tuple[int, ...]] = {}
        self.guided = _for_llguidance(tokenizer, size)

    def ids_of(self, added_tokens: tuple[str, ...]) -> set[int]:
        return {self._added[text] for text in added_tokens if text in self._added}

    def encode_markup(self, text: str) -> tuple[int, ...]:
        """Tokenizes a few marks of a chat template, which come in the middle of a text."""
        if text not in self._markup:
            ids = self._tokenizer.encode(text, add_special_tokens=False)
            # Some tokenizers put a space at the start of every text.
            has_extra_space = len(ids) > 1 and not self.decode(ids[:1]).strip(" ") and not text.startswith(" ")
            self._markup[text] = tuple(ids[has_extra_space:])
        return self._markup[text]

    def decode(self, ids: list[int]) -> str:
        if self._core:  # The Rust tokenizer is several times faster than going through transformers.
            return self._core.decode(ids, skip_special_tokens=False)
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def token(self, token: int, logprob: float | None, top: tuple[Token, ...] = (), rank: int = 0) -> Token:
        special = token in self.special
        raw = self.guided.decode_bytes([token]) if self.guided and not special else self.decode([token]).encode()
        return Token(token, raw.decode(errors="replace"), raw, special, logprob, top, rank)


def _for_llguidance(tokenizer: Any, size: int) -> Any:
    """Returns llguidance's form of the tokenizer, or None for a kind that it cannot read, such as WordPiece."""
    try:
        return from_tokenizer(tokenizer, max(size, len(tokenizer)))
    except ValueError:
        return None
