"""The decoder of an encoder-decoder model: rows that grow a token at a time, and may branch as beams do."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tiffin.engines.cpu.bidirectional import Sequences
from tiffin.engines.cpu.embedders import TokenEmbedder
from tiffin.engines.cpu.kernels import codes
from tiffin.engines.cpu.kernels.features import LANES
from tiffin.engines.cpu.matrices import Array, Matrix, aligned_copy, merge
from tiffin.engines.cpu.program import Columns, Program
from tiffin.engines.cpu.stack import Stack


class CrossAttentionCache(NamedTuple):
    """Holds every layer's keys and values of the encoder's output."""

    cache: Array
    sequences: Sequences


class CrossAttentionProjector:
    def __init__(self, stack: Stack, tensors: Mapping[str, Any], threads: int, bits: int) -> None:
        self._stack, self._program, spec = stack, Program(threads), stack.spec
        self.matrices: dict[str, Matrix] = {}
        heads, size = stack.attention.kv_heads, stack.attention.head_size
        cache = {"cache": Columns("cache"), "key_heads": heads, "head_size": size}
        for layer, cross in enumerate(each.cross for each in spec.layers):
            assert cross
            (matrix,), starts, parts = merge(tensors, cross.qkv[1:], bits)
            self.matrices |= parts
            both = Columns("projected", matrix.columns, rows_of="x")
            self._program.multiply(both, Columns("x", spec.hidden), matrix)
            keys, values = (both.columns(start, heads * size) for start in starts)
            self._program.add(codes.WRITE_KV, x=keys, weights=values, places=Columns("slots"), layer=layer, **cache)

    def project(self, states: list[Array]) -> CrossAttentionCache:
        sequences = Sequences([len(each) for each in states])
        cache = self._stack.new_cache(len(sequences.tables))
        for rows in sequences.groups():
            start = sequences.starts[rows.start]
            x = aligned_copy(np.concatenate(states[rows]))
            self._program.run(x=x, cache=cache, slots=sequences.slots[start : start + len(x)])
        return CrossAttentionCache(cache, sequences)


class Beams:
    """The rows that are being decoded. Beams share the full KV cache blocks of their common prefix."""

    def __init__(self, stack: Stack, embedder: TokenEmbedder, cross: CrossAttentionCache, rows_each: int) -> None:
        self._stack, self._embedder, self._cross = stack, embedder, cross
        self._sources = np.arange(len(cross.sequences.keys)).repeat(rows_each)
        self._tables = np.zeros((len(self._sources), 0), np.int32)
        self._length = self._blocks = 0
        self._cache = stack.new_cache(0)

    def decode(self, ids: Array) -> Array:
        """Takes the same number of new tokens for each row, and returns the logits after each row's last one."""
        return self.decode_all(ids)[ids.shape[1] - 1 :: ids.shape[1]]

    def decode_all(self, ids: Array) -> Array:
        """Returns the logits after every new token, row after row."""
        stack, (rows, count) = self._stack, ids.shape
        positions = np.arange(self._length, self._length + count, dtype=np.int32)
        self._length += count
        if (missing := -(-self._length // LANES) - self._tables.shape[1]) > 0:
            self._tables = np.hstack([self._tables, self._free_blocks(rows * missing).reshape(rows, missing)])
        slots = self._tables[:, positions // LANES] * LANES + positions % LANES
        positions, width = np.tile(positions, rows), self._tables.shape[1]
        x = stack.rows(rows * count)
        x[:, : stack.spec.hidden] = self._embedder.embed(ids.ravel(), positions, np.full(rows, count))
        spans = stack.spans((row * count, count, row * width, 0, self._length) for row in range(rows))
        cross_spans, start = [], 0
        # The beams of one source attend together, so that its keys are read once.
        for source, beams in itertools.groupby(self._sources.tolist()):
            size = count * len(list(beams))
            cross_spans.append((start, size, *self._cross.sequences.keys[source]))
            start += size
        cross = {"cross_cache": self._cross.cache, "cross_tables": self._cross.sequences.tables}
        own = {"cache": self._cache, "tables": self._tables, "slots": slots.ravel(), "spans": spans}
        return stack.run(x=x, positions=positions, cross_spans=stack.spans(cross_spans), **cross, **own)

    def keep(self, rows: list[int]) -> None:
        """Keeps only these rows. A row that is named twice gets its own copy of the block that is not yet full."""
        self._tables, self._sources = self._tables[rows], self._sources[rows]
        firsts = {row: at for at, row in reversed(list(enumerate(rows)))}
        if self._length % LANES and (copies := [at for at, row in enumerate(rows) if firsts[row] != at]):
            size = LANES * self._stack.attention.head_size
            for at, new in zip(copies, self._free_blocks(len(copies)).tolist(), strict=True):
                old, self._tables[at, -1] = int(self._tables[at, -1]), new
                self._cache[:, new * size : (new + 1) * size] = self._cache[:, old * size : (old + 1) * size]

    def _free_blocks(self, count: int) -> Array:
        free = np.ones(self._blocks + count, bool)
        free[self._tables] = False
        found = np.flatnonzero(free)[:count].astype(np.int32)
        if found[-1] >= self._blocks:
            self._blocks, old = 3 * (int(found[-1]) + 1), self._cache
            self._cache = self._stack.new_cache(self._blocks)
            self._cache[:, : old.shape[1]] = old
        return found
