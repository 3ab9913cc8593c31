"""Learns from a transformers tokenizer how its model wants tokens framed."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer as RustTokenizer

from tiffin.engines import probes
from tiffin.engines.tokenization.tokens import (
    FIRST,
    SECOND,
    FrameTemplate,
    RustSplit,
    Split,
    TokenLayout,
    library_split,
)
from tiffin.errors import StartupError

_UNSTATED_LIMIT = 8192


def require_vocabulary(tokenizer: Any, folder: Path) -> None:
    """Refuses a tokenizer that knows no words, which transformers 5 makes when the tokenizer's files are missing."""
    if len(tokenizer) - len(set(tokenizer.all_special_ids)) <= 1:
        raise StartupError(f"{folder} has no tokenizer files; save the tokenizer beside the model")


def max_tokens(model: Any, tokenizer: Any) -> int:
    """Returns the length of the longest input that the model has positions for."""
    if hasattr(model, "static_length"):
        return model.static_length
    positions = getattr(model.config, "max_position_embeddings", None)
    if not positions or positions < 0:
        # A tokenizer with no limit states a huge one.
        return tokenizer.model_max_length if tokenizer.model_max_length < 10**7 else _UNSTATED_LIMIT
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    reserved = getattr(table, "padding_idx", None)  # RoBERTa's positions start after this index.
    return positions if reserved is None else positions - reserved - 1


def read_layout(model: Any, tokenizer: Any, limit: int, strips: bool = False) -> TokenLayout:
    pad_ids = (getattr(model.config, "pad_token_id", None), tokenizer.pad_token_id, 0)
    return TokenLayout(
        single=_template(tokenizer, ["water"]),
        pair=_template(tokenizer, ["water", "house"]),
        vocab_size=min(len(tokenizer), getattr(model.config, "vocab_size", None) or len(tokenizer)),
        pad_id=next(pad for pad in pad_ids if isinstance(pad, int) and pad >= 0),
        uses_types="token_type_ids" in tokenizer("water"),
        default_limit=min(tokenizer.model_max_length, limit),
        truncation_side=tokenizer.truncation_side,
        padding_side=tokenizer.padding_side,
        strips=strips,
        embedded_tokens=getattr(model.config, "vocab_size", None) or 0,
        embedded_types=getattr(model.config, "type_vocab_size", None) or 0,
    )


def rust_copy(tokenizer: Any) -> RustTokenizer | None:
    """Returns a copy of the tokenizer's Rust core, if that alone splits text as the whole tokenizer does."""
    try:
        backend = RustTokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    except Exception:  # The tokenizer has no Rust core, or one with Python parts.
        return None
    ours, theirs = RustSplit(backend), library_split(tokenizer)
    return backend if all(ours(text, False) == theirs(text, False) for text in probes.TEXTS) else None


def fastest_split(tokenizer: Any) -> Split:
    backend = rust_copy(tokenizer)
    return RustSplit(backend) if backend else library_split(tokenizer)


def _template(tokenizer: Any, words: list[str]) -> FrameTemplate:
    encoded = tokenizer(*words)
    ids = encoded["input_ids"]
    slots = list(zip(ids, encoded.get("token_type_ids") or [0] * len(ids), strict=True))
    start = 0
    for marker, word in zip((FIRST, SECOND), words, strict=False):
        own = tokenizer.encode(word, add_special_tokens=False)
        places = (at for at in range(start, len(slots)) if [s[0] for s in slots[at : at + len(own)]] == own)
        start = next(places, -1)
        if not own or start < 0:
            raise StartupError(f"the model's {type(tokenizer).__name__} does not tokenize plain text")
        slots[start : start + len(own)] = [(marker, slots[start][1])]
    return slots
