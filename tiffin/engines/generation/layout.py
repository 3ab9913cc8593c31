"""Says how the cache is divided among a model's layers. The scheduler and the networks share this plain data."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tiffin.engines.generation.blocks import BLOCK_TOKENS, blocks_for

_MAX_PADDING = 0.1  # A group with fewer layers than the others leaves part of its blocks unused.


class LayerGroup(NamedTuple):
    """Attention layers that share a block table. A block holds the keys and values of one group's layers."""

    layers: tuple[int, ...]
    back: int | None = None  # A token sees this many tokens before itself, or else all of them.

    def first_block(self, position: int) -> int:
        """Returns the first block that a token at this position, or a later one, reads."""
        return 0 if self.back is None else max(0, position - self.back) // BLOCK_TOKENS


@dataclass(frozen=True)
class CacheLayout:
    blocks: int
    groups: tuple[LayerGroup, ...]
    chunk_tokens: int  # No step computes more tokens of one sequence.
    states: int = 0  # This counts the slots for the state of recurrent layers.

    @property
    def depth(self) -> int:
        """Counts the layers that a block has room for."""
        return max(len(group.layers) for group in self.groups)

    @property
    def tokens(self) -> int:
        """Counts the tokens that fit if no window frees a block."""
        return self.blocks // len(self.groups) * BLOCK_TOKENS

    @property
    def places(self) -> dict[int, tuple[int, int]]:
        """Maps each layer to its group, and to its place in that group's blocks."""
        return {layer: (at, place) for at, group in enumerate(self.groups) for place, layer in enumerate(group.layers)}

    def blocks_needed(self, length: int) -> int:
        """Returns the most blocks that a sequence holds on its way to this length."""
        whole = blocks_for(length)
        backs = (group.back for group in self.groups)
        return sum(whole if back is None else min(whole, blocks_for(back + self.chunk_tokens) + 1) for back in backs)

    def longest(self, positions: int) -> int:
        """Returns the length, up to `positions`, of the longest sequence that fits."""
        return bisect_right(range(1, positions + 1), self.blocks, key=self.blocks_needed)


def group_layers(backs: Mapping[int, int | None]) -> tuple[LayerGroup, ...]:
    """Cuts the layers of each window into groups of one size, so that any free block can serve any group."""
    kinds = {back: [layer for layer in backs if backs[layer] == back] for back in backs.values()}

    def padding(size: int) -> int:
        return sum(-len(layers) % size for layers in kinds.values())

    sizes = range(1, max(map(len, kinds.values())) + 1)
    size = max(size for size in sizes if padding(size) <= _MAX_PADDING * len(backs))
    return tuple(
        LayerGroup(tuple(layers[at : at + size]), back)
        for back, layers in kinds.items()
        for at in range(0, len(layers), size)
    )
