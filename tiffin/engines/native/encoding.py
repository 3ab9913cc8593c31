"""Runs whole sequences through a stack that attends both ways."""

from collections.abc import Iterator, Sequence

import numpy as np

from tiffin.engines.native.cpu import LANES
from tiffin.engines.native.matrices import Array
from tiffin.engines.native.stack import Stack

_GROUP_TOKENS = 1024


class Sequences:
    """Where the tokens of sequences lie: end to end as rows, and from the start of a block in a cache."""

    def __init__(self, lengths: Sequence[int], seen: Sequence[tuple[int, int]] | None = None) -> None:
        """`seen` is each one's range of tokens that are not padding."""
        self.lengths = np.array(lengths, np.int32)
        self.starts = self.lengths.cumsum(dtype=np.int32) - self.lengths
        self.positions = np.arange(self.lengths.sum(), dtype=np.int32) - self.starts.repeat(self.lengths)
        blocks = -(-self.lengths // LANES)
        first_blocks = blocks.cumsum(dtype=np.int32) - blocks
        self.slots = self.positions + first_blocks.repeat(self.lengths) * LANES
        self.tables = np.arange(blocks.sum(), dtype=np.int32)
        self.seen = seen or [(0, length) for length in lengths]
        self.keys = [(block, *own) for block, own in zip(first_blocks.tolist(), self.seen, strict=True)]

    def groups(self) -> Iterator[slice]:
        """Of neighbours, so that a run's scratch stays small."""
        firsts = np.unique(self.starts // _GROUP_TOKENS, return_index=True)[1].tolist()
        return map(slice, firsts, [*firsts[1:], len(self.starts)])


class Encoding:
    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self._cache, self._blocks = stack.new_cache(1), 1

    def run(self, x: Array, sequences: Sequences, wanted: Array = None) -> Array:
        """For a stack that narrows, `wanted` is the position of one token in each sequence."""
        stack, starts, keys = self.stack, sequences.starts.tolist(), sequences.keys
        if len(sequences.tables) > self._blocks:
            self._blocks = 2 * len(sequences.tables)
            self._cache = stack.new_cache(self._blocks)
        whole = zip(starts, sequences.lengths.tolist(), keys, strict=True)
        given = {"spans": stack.spans((start, length, *own) for start, length, own in whole)}
        if wanted is not None:
            rows = (sequences.starts + wanted).astype(np.int32)
            given["wanted"] = rows[:, None]
            given["last_spans"] = stack.spans((row, 1, *own) for row, own in zip(rows.tolist(), keys, strict=True))
        places = {"positions": sequences.positions, "slots": sequences.slots, "tables": sequences.tables}
        return stack.run(x=x, cache=self._cache, **places, **given)
