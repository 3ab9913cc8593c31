"""Lists a text's tokens as TEI's /tokenize does."""

from typing import Any

import numpy as np


def listed_tokens(text: str, encoded: Any) -> list[dict[str, Any]]:
    """`encoded` is the Rust tokenizer's encoding of the text. TEI gives offsets in bytes, not characters."""
    places = np.cumsum([0, *(len(character.encode()) for character in text)]).tolist()
    tokens, rows = [], zip(encoded.ids, encoded.tokens, encoded.special_tokens_mask, encoded.offsets, strict=True)
    for token_id, token, special, (start, end) in rows:
        shown, first, last = (token, None, None) if special else (text[start:end], places[start], places[end])
        tokens.append({"id": token_id, "text": shown, "special": bool(special), "start": first, "stop": last})
    return tokens
