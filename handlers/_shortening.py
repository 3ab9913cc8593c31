"""Cuts a query or a document to a number of its own tokens, before the model's limit applies to the whole input."""

from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import tee
from typing import Any

from tiffin.engines.encoder import TokenEncoder
from tiffin.engines.routes import RoutedEncoder
from tiffin.engines.tokenization.tokens import MAX_CHARACTERS_READ, Role, TokenOptions
from tiffin.errors import BadInput
from tiffin.runner.handler import Item

from ._text import EncoderHandler

_MARGIN = 128  # The last tokens of a text's beginning may differ from the whole text's.


def shortened_items(
    handler: EncoderHandler[Any],
    inputs: Iterable[tuple[str, ...]],
    limits: tuple[int, ...],
    options: TokenOptions,
    first: int = 0,
    name: str = "input",
) -> Iterator[Item]:
    """Returns an item for each input of one or two texts. Each text has its limit, and 0 is none."""
    shorten = lru_cache(maxsize=2)(partial(_shortened, handler, options.role))  # Every pair repeats the query.
    ahead, behind = tee((whole, tuple(map(shorten, whole, limits))) for whole in inputs)
    texts = (kept[0] if len(kept) == 1 else (kept[0], kept[1]) for _, kept in ahead)
    for item, (whole, kept) in zip(handler.items(texts, options, first, name), behind, strict=True):
        yield Item(item.data, item.size, item.key, item.truncated or kept != whole)


def _shortened(handler: EncoderHandler[Any], role: Role | None, text: str, limit: int) -> str:
    if not limit:
        return text
    reach = min(8 * (limit + _MARGIN), MAX_CHARACTERS_READ)  # A huge text is read only as far as is needed.
    while len(spans := _spans(handler, role, text[:reach])) < limit + _MARGIN:
        if reach >= min(len(text), MAX_CHARACTERS_READ):
            break
        reach = min(4 * reach, MAX_CHARACTERS_READ)
    # Two tokens may share a character, which then goes.
    return text if len(spans) <= limit else text[: min(spans[limit - 1][1], spans[limit][0])]


def _spans(handler: EncoderHandler[Any], role: Role | None, text: str) -> list[tuple[int, int]]:
    encoder = handler.encoder.of(role) if isinstance(handler.encoder, RoutedEncoder) else handler.encoder
    if isinstance(encoder, TokenEncoder) and (rust := encoder.tokenizer.rust):
        return rust.encoding(text, False).offsets
    if not handler.library_tokenizer.is_fast:
        raise BadInput(
            "this model's tokenizer gives no offsets, which max_tokens_per_query and max_tokens_per_doc need"
        )
    return handler.library_tokenizer(text, add_special_tokens=False, verbose=False).encodings[0].offsets
