"""The tuned paths: a step's tokens lie end to end, and attend to a cache of blocks."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tiffin.engines.generation.batcher import Floats, Load, Logits, Sequence, Stepped
from tiffin.engines.generation.blocks import BLOCK_TOKENS
from tiffin.engines.generation.scheduler import Chunk, Scheduler

Ints = NDArray[np.int64]


class Packed(NamedTuple):
    # For each token.
    ids: Ints
    positions: Ints
    slots: Ints  # its place in the cache
    # For each chunk.
    counts: Ints
    tables: Ints  # its sequence's blocks

    wanted: Ints  # the tokens that need logits


class Network(Protocol):
    def forward(self, packed: Packed) -> Floats:
        """Writes the tokens to the cache, and returns a row of logits for each of the wanted."""


class PagedBatcher:
    def __init__(self, network: Network, scheduler: Scheduler) -> None:
        self._network = network
        self._scheduler = scheduler

    def add(self, sequence: Sequence) -> None:
        self._scheduler.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)

    def load(self) -> Load:
        return self._scheduler.load()

    def step(self) -> Stepped:
        chunks = self._scheduler.plan()
        return Stepped(self._compute(chunks), len(chunks), sum(chunk.end - chunk.start for chunk in chunks))

    def _compute(self, chunks: list[Chunk]) -> list[Logits]:
        rows: Floats | None
        try:
            rows = self._network.forward(_pack(chunks))
        except Exception as error:
            if len(chunks) == 1:
                return [Logits(chunks[0].sequence, chunks[0].start, error)]
            rows = None
        if rows is None:  # halve until the guilty one stands alone, once the error has let go of the pass's tensors
            return self._compute(chunks[: len(chunks) // 2]) + self._compute(chunks[len(chunks) // 2 :])
        self._scheduler.advance(chunks)
        found, at = [], 0
        for chunk in chunks:
            if count := chunk.end - chunk.first_wanted:
                found.append(Logits(chunk.sequence, chunk.first_wanted, rows[at : at + count]))
                at += count
        return found


def _pack(chunks: list[Chunk]) -> Packed:
    ids: list[int] = []
    positions: list[int] = []
    wanted: list[int] = []
    tables = np.zeros((len(chunks), max(len(chunk.blocks) for chunk in chunks)), np.int64)
    for table, chunk in zip(tables, chunks, strict=True):
        ids += chunk.sequence.tokens[chunk.start : chunk.end]
        positions += range(chunk.start, chunk.end)
        wanted += range(len(ids) - (chunk.end - chunk.first_wanted), len(ids))
        table[: len(chunk.blocks)] = chunk.blocks
    counts = np.array([chunk.end - chunk.start for chunk in chunks])
    index, offset = np.divmod(positions, BLOCK_TOKENS)
    slots = tables[np.repeat(np.arange(len(chunks)), counts), index] * BLOCK_TOKENS + offset
    return Packed(np.array(ids), np.array(positions), slots, counts, tables, np.array(wanted, np.int64))
