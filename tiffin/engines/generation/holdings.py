"""Tracks what each sequence holds in the cache, and which cached prefix it can start from.

A step reads a sequence's recurrent state from one slot and writes it to another. So a step that failed can be
repeated, and a slot that has been written can stay as the snapshot of a prefix, with no copy.
"""

from array import array
from dataclasses import dataclass, field

from tiffin.engines.generation.batcher import Sequence
from tiffin.engines.generation.blocks import BLOCK_TOKENS, BlockPool, blocks_for, first_key, prefix_key
from tiffin.engines.generation.layout import CacheLayout

NO_STATE = -1
SLOTS_PER_SEQUENCE = 3  # A running sequence holds two slots, and the third leaves room for snapshots.
_REWRITTEN_TOKENS = 8  # In the next turn, a chat template may rewrite this many tokens at the end of a prompt.


@dataclass(eq=False, slots=True)
class Holding:
    sequence: Sequence
    # Each group of layers has a block table. Its entries before the window are stale, and are never read.
    tables: "list[array[int]]"
    computed: int = 0
    state: int = NO_STATE  # This slot has the state after the computed tokens.
    next_state: int = NO_STATE
    marks: tuple[int, ...] = ()  # The snapshots at these lengths are kept, because other prompts may branch there.
    passing: bytes = b""  # This is the key of the latest other snapshot, which the next one replaces.
    keys: list[bytes] = field(default_factory=list)

    @property
    def reusable(self) -> int:
        """Counts the blocks that a cached prefix may cover. The last token is always computed, for its logits."""
        return 0 if self.sequence.scores_prompt else (self.sequence.length - 1) // BLOCK_TOKENS

    def key(self, index: int) -> bytes:
        sequence = self.sequence
        while (at := len(self.keys)) <= index:
            start, end = at * BLOCK_TOKENS, (at + 1) * BLOCK_TOKENS
            images = b"".join(image.digest for image in sequence.images_in(start, end))
            previous = self.keys[-1] if at else first_key(sequence.cache_salt)
            self.keys.append(prefix_key(previous, sequence.tokens[start:end], images))
        return self.keys[index]


class Holdings:
    def __init__(self, layout: CacheLayout) -> None:
        self.blocks = BlockPool(layout.blocks)
        self.states = BlockPool(layout.states)
        self._layout = layout
        self._groups = list(enumerate(layout.groups))

    def missing(self, holding: Holding) -> int:
        """Counts the available blocks that a waiting sequence will take, for its prompt."""
        end = self._cached_prefix(holding)
        found = (self._find(holding, at, index) for at, _ in self._groups for index in self._read(holding, at, end))
        return self._layout.blocks_needed(holding.sequence.length) - sum(map(self.blocks.is_held, found))

    def mark(self, holding: Holding) -> None:
        """Marks where the prompt leaves the cached blocks, and where the next turn of a chat will leave the prompt."""
        if self.states.size:
            stable = (holding.sequence.prompt_length - _REWRITTEN_TOKENS) // BLOCK_TOKENS
            holding.marks = (self._cached_blocks(holding, holding.reusable) * BLOCK_TOKENS, stable * BLOCK_TOKENS)

    def chunk_end(self, holding: Holding, end: int) -> int:
        """Shortens a chunk so that it ends where a snapshot can be taken, since only a chunk's last state is stored."""
        whole_blocks = end - end % BLOCK_TOKENS if self.states.size and end < holding.sequence.length else end
        return min(each for each in (*holding.marks, whole_blocks, end) if each > holding.computed)

    def reuse(self, holding: Holding) -> None:
        """Skips to the end of the longest cached prefix."""
        if (end := self._cached_prefix(holding)) * BLOCK_TOKENS <= holding.computed:
            return
        self._release_passed(holding, end * BLOCK_TOKENS)
        for at, table in enumerate(holding.tables):
            own = len(table)
            table.extend([0] * (end - own))
            for index in self._read(holding, at, end):
                if index < own:
                    self.blocks.release(table[index])
                table[index] = self._find(holding, at, index)
                self.blocks.share(table[index])
        if (snapshot := self.states.find(holding.key(end - 1))) is not None:
            self.states.share(snapshot)
            self._replace_state(holding, snapshot)
        holding.computed = end * BLOCK_TOKENS

    def grow(self, holding: Holding, length: int) -> bool:
        """Takes the blocks for a sequence of this length, or returns False. A window needs only the next chunk's."""
        for (_, group), table in zip(self._groups, holding.tables, strict=True):
            end = length if group.back is None else min(length, holding.computed + self._layout.chunk_tokens)
            while len(table) < blocks_for(end):
                if not self.blocks.available:
                    return False
                table.append(self.blocks.take())
        if self.states.size and holding.next_state == NO_STATE:
            holding.next_state = self.states.take()
        return True

    def advance(self, holding: Holding, end: int) -> None:
        for index in range(holding.computed // BLOCK_TOKENS, end // BLOCK_TOKENS):
            for at, table in enumerate(holding.tables):
                self.blocks.publish(table[index], (holding.key(index), at))
        self._release_passed(holding, end)
        holding.computed = end
        if self.states.size:
            self._replace_state(holding, holding.next_state)
            holding.next_state = NO_STATE
            if end % BLOCK_TOKENS == 0:
                self._take_snapshot(holding)

    def release(self, holding: Holding) -> None:
        held = [
            (index, table[index])
            for (_, group), table in zip(self._groups, holding.tables, strict=True)
            for index in range(group.first_block(holding.computed), len(table))
        ]
        for _, block in sorted(held, reverse=True):  # The last goes first, so that a prefix is the last to be evicted.
            self.blocks.release(block)
        self._replace_state(holding, holding.next_state)
        self._replace_state(holding, NO_STATE)
        holding.tables, holding.computed, holding.next_state = [array("i") for _ in self._groups], 0, NO_STATE

    def _take_snapshot(self, holding: Holding) -> None:
        self.states.forget(holding.passing)
        key = holding.key(holding.computed // BLOCK_TOKENS - 1)
        holding.passing = b"" if holding.computed in holding.marks or self.states.find(key) is not None else key
        self.states.publish(holding.state, key)

    def _replace_state(self, holding: Holding, slot: int) -> None:
        if holding.state != NO_STATE:
            self.states.release(holding.state)
        holding.state = slot

    def _release_passed(self, holding: Holding, position: int) -> None:
        """Releases the blocks that have left the window. They stay cached, like any other prefix."""
        for (_, group), table in zip(self._groups, holding.tables, strict=True):
            for block in table[group.first_block(holding.computed) : group.first_block(position)]:
                self.blocks.release(block)

    def _read(self, holding: Holding, group: int, end: int) -> range:
        """Returns the blocks that a group must find in the cache, if the sequence is to go on after `end` blocks."""
        first = self._layout.groups[group].first_block(end * BLOCK_TOKENS)
        return range(max(first, holding.computed // BLOCK_TOKENS), end)

    def _find(self, holding: Holding, group: int, index: int) -> int:
        block = self.blocks.find((holding.key(index), group))
        return -1 if block is None else block

    def _cached_blocks(self, holding: Holding, end: int) -> int:
        """Returns the longest prefix, of up to `end` blocks, after which every group finds what it reads."""
        while True:
            needed = ((at, index) for at, _ in self._groups for index in self._read(holding, at, end))
            if (gap := next((index for at, index in needed if self._find(holding, at, index) < 0), None)) is None:
                return end
            end = gap

    def _cached_prefix(self, holding: Holding) -> int:
        """Does the same for a prefix that also ends in a snapshot, if the model has state."""
        end, own = self._cached_blocks(holding, holding.reusable), holding.computed // BLOCK_TOKENS
        while self.states.size and end > own and self.states.find(holding.key(end - 1)) is None:
            snapshots = (at for at in range(end, own, -1) if self.states.find(holding.key(at - 1)) is not None)
            end = self._cached_blocks(holding, next(snapshots, own))
        return end
