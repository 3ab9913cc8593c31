"""An encoder's batch without padding: the tokens of its sequences lie end to end."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiffin.engines.architectures.spec import Head
from tiffin.engines.encoder import Floats, own_rows
from tiffin.engines.tokenization.tokens import UNPOOLED, TokenLayout, Tokens

Int32s = NDArray[np.int32]


class PackedTokens(NamedTuple):
    # These have an entry for each token.
    ids: Int32s
    types: Int32s
    positions: Int32s
    # These have an entry for each sequence.
    starts: Int32s
    lengths: Int32s
    seen: list[tuple[int, int]]  # This is the range of tokens that are not the caller's padding.
    wanted: Int32s  # This is the row that a head reads, if it reads only one.
    unpooled: Int32s | None = None  # The pooling leaves out this many tokens at the start.
    kept: Sequence[list[int] | None] = ()  # An output for each token has only these rows.

    @property
    def ranges(self) -> Int32s:
        """Returns the first row and the end of each sequence's tokens that are pooled."""
        ranges = np.array(self.seen, np.int32) + self.starts[:, None]
        if self.unpooled is not None:
            ranges[:, 0] += self.unpooled
        return ranges

    def split(self, output: Floats, head: Head) -> list[Floats]:
        """Returns a copy of each sequence's output, so that a long request does not keep the whole batch's alive."""
        if head.pooling == "none":
            return list(map(own_rows, np.split(output[: len(self.ids)], self.starts[1:]), self.kept))
        return [own.copy() for own in output[: len(self.starts)]]


def pack_tokens(batch: Sequence[Tokens], layout: TokenLayout, head: Head) -> PackedTokens:
    lengths = np.array([len(each.ids) for each in batch], np.int32)
    starts = lengths.cumsum(dtype=np.int32) - lengths
    ids = np.fromiter(chain.from_iterable(each.ids for each in batch), np.int32)
    types = np.zeros_like(ids)
    if layout.uses_types and any(any(each.types) for each in batch):
        types = np.fromiter(chain.from_iterable(each.types for each in batch), np.int32)
    layout.require_embedded(ids, types)
    positions = np.arange(len(ids), dtype=np.int32) - starts.repeat(lengths)
    unpooled = None if layout.pools_prompt else np.array([each.mask.count(UNPOOLED) for each in batch], np.int32)
    wanted = starts if unpooled is None else starts + unpooled
    if head.pooling in ("last", "marked"):
        wanted = starts + np.array([_wanted_position(each, head) for each in batch], np.int32)
    seen, kept = list(map(_unpadded, batch)), [each.kept for each in batch]
    return PackedTokens(ids, types, positions, starts, lengths, seen, wanted, unpooled, kept)


def _wanted_position(tokens: Tokens, head: Head) -> int:
    if head.pooling == "marked":  # The mark is the highest number in the mask.
        return tokens.mask.index(max(tokens.mask))
    return next((at for at in reversed(range(_unpadded(tokens)[1])) if tokens.ids[at] != head.skipped_id), 0)


def _unpadded(tokens: Tokens) -> tuple[int, int]:
    """Returns the range of tokens inside the padding that a caller may have asked for, on either side."""
    count = len(tokens.mask) - tokens.mask.count(0)
    start = next((at for at, seen in enumerate(tokens.mask) if seen), 0)
    return start, start + (count or len(tokens.mask))
