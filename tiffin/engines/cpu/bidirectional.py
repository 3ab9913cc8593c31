"""Runs whole sequences through a stack, with no KV cache between one run and the next."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from tiffin.engines.cpu.kernels.features import LANES
from tiffin.engines.cpu.matrices import Array
from tiffin.engines.cpu.stack import Stack

_GROUP_TOKENS = 1024


class Sequences:
    """The places of a batch's tokens. As rows they lie end to end, and in the KV cache each sequence starts a block."""

    def __init__(self, lengths: Sequence[int], seen: Sequence[tuple[int, int]] | None = None) -> None:
        """`seen` gives each sequence's range of tokens that are not padding."""
        blocks = [0, *accumulate(-(-length // LANES) for length in lengths)]
        self.lengths, self.starts = np.array([lengths, [0, *accumulate(lengths[:-1])]], np.int32)
        self.tables = np.arange(blocks[-1], dtype=np.int32)
        self.positions = np.arange(sum(lengths), dtype=np.int32) - self.starts.repeat(self.lengths)
        self.slots = self.positions + np.array([block * LANES for block in blocks[:-1]], np.int32).repeat(self.lengths)
        self.seen = seen or [(0, length) for length in lengths]
        self.keys = [(block, *own) for block, own in zip(blocks, self.seen, strict=False)]

    def groups(self) -> Iterator[slice]:
        """Groups neighbouring sequences, so that a run's scratch stays small."""
        firsts = np.unique(self.starts // _GROUP_TOKENS, return_index=True)[1].tolist()
        return map(slice, firsts, [*firsts[1:], len(self.starts)])


class BidirectionalPass:
    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self._cache, self._blocks = stack.new_cache(1), 1

    def run(self, x: Array, sequences: Sequences, wanted: Array = None) -> Array:
        """Returns a row for each token or, if the stack is `wanted_only`, for the wanted row of each sequence."""
        stack, starts, keys = self.stack, sequences.starts.tolist(), sequences.keys
        if len(sequences.tables) > self._blocks:
            self._blocks = 2 * len(sequences.tables)
            self._cache = stack.new_cache(self._blocks)
        whole = zip(starts, sequences.lengths.tolist(), keys, strict=True)
        given = {"spans": stack.spans((start, length, *own) for start, length, own in whole)}
        if stack.wanted_only:
            given["wanted"] = wanted[:, None]
            given["wanted_spans"] = stack.spans((row, 1, *own) for row, own in zip(wanted.tolist(), keys, strict=True))
        places = {"positions": sequences.positions, "slots": sequences.slots, "tables": sequences.tables}
        return stack.run(x=x, cache=self._cache, **places, **given)
