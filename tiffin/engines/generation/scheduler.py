"""Chooses the tokens of each step, and their places in the cache. It knows counts and token ids, not tensors."""

import heapq
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tiffin.engines.generation.batcher import Occupancy, Sequence
from tiffin.engines.generation.blocks import BLOCK_TOKENS, BlockPool, blocks_for, first_key, prefix_key
from tiffin.engines.generation.fairness import FairShare

# Smaller sequences may go before one that the cache has no room for, but only so often.
_LOOKAHEAD = 32
_MAX_PASSED_OVER = 16
_BACKGROUND_BESIDE_OTHERS = 3  # So few background sequences add little time to a step.
_MAX_SCORED_TOKENS = 64  # Each scored token brings a whole row of logits.


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int
    first_wanted: int  # The positions from here to `end` need logits.
    blocks: "array[int]"


@dataclass(eq=False, slots=True)
class _Entry:
    sequence: Sequence
    computed: int = 0
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    keys: list[bytes] = field(default_factory=list)
    passed_over: int = 0
    preempted: bool = False

    @property
    def pending(self) -> int:
        """Counts the tokens still to compute. A last token that is in flight needs no step after it."""
        sequence = self.sequence
        return 0 if sequence.in_flight and sequence.length >= sequence.max_length else sequence.length - self.computed

    def chunk(self, count: int) -> Chunk:
        sequence, end = self.sequence, self.computed + count
        first_wanted = self.computed if sequence.scores_prompt else min(end, sequence.length - 1)
        return Chunk(sequence, self.computed, end, first_wanted, self.blocks)

    def key(self, index: int) -> bytes:
        while (at := len(self.keys)) <= index:
            tokens = self.sequence.tokens[at * BLOCK_TOKENS : (at + 1) * BLOCK_TOKENS]
            self.keys.append(prefix_key(self.keys[-1] if at else first_key(self.sequence.cache_salt), tokens))
        return self.keys[index]

    def reusable_keys(self) -> Iterator[bytes]:
        """Yields the keys of the blocks still to compute. The last token is always computed, for its logits."""
        end = 0 if self.sequence.scores_prompt else (self.sequence.length - 1) // BLOCK_TOKENS
        return map(self.key, range(self.computed // BLOCK_TOKENS, end))


class StepScheduler:
    """Plans steps. No sequence may outgrow the whole cache, and the oldest is never preempted, so each one finishes."""

    def __init__(self, blocks: int, max_running: int, prefill_budget: int) -> None:
        self._pool = BlockPool(blocks)
        self._max_running = max_running
        self._prefill_budget = prefill_budget
        self._running: dict[Sequence, _Entry] = {}
        self._waiting: dict[Sequence, _Entry] = {}
        self._preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence] = _Entry(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._release((self._running if sequence in self._running else self._waiting).pop(sequence))

    def runs(self, sequence: Sequence) -> bool:
        return sequence in self._running

    def occupancy(self) -> Occupancy:
        used = 1 - self._pool.available / self._pool.size
        return Occupancy(len(self._running), len(self._waiting), used, self._preemptions)

    def plan(self) -> list[Chunk]:
        """Takes one token of each sequence that decodes, and a budget's worth of prefill."""
        self._grow()
        while self._waiting and self._admit_one():
            pass
        for entry in self._running.values():
            if entry.pending > 1:
                self._reuse(entry)
        entries, budget = self._oldest_first(), self._prefill_budget
        if urgent := [entry for entry in entries if not entry.sequence.background]:
            # The other background sequences keep their blocks, and wait.
            entries = entries[: len(urgent) + _BACKGROUND_BESIDE_OTHERS]
            budget = budget if any(entry.pending > 1 for entry in urgent) else max(1, budget // 8)
        counts = {entry: 1 for entry in entries if entry.pending == 1}
        prefilling = [entry for entry in entries if entry.pending > 1]
        counts |= self._share_prefill_budget([x for x in prefilling if not x.sequence.background] or prefilling, budget)
        return [entry.chunk(count) for entry, count in counts.items()]

    def advance(self, chunks: list[Chunk]) -> None:
        """Records that the chunks are computed, or that the device will have computed them before any later step."""
        for chunk in chunks:
            if entry := self._running.get(chunk.sequence):
                entry.computed = chunk.end
                for index in range(chunk.start // BLOCK_TOKENS, chunk.end // BLOCK_TOKENS):
                    self._pool.publish(entry.blocks[index], entry.key(index))

    def _oldest_first(self) -> list[_Entry]:
        return sorted(self._running.values(), key=lambda entry: entry.sequence.number)

    def _grow(self) -> None:
        for entry in self._oldest_first():
            while len(entry.blocks) * BLOCK_TOKENS < entry.computed + entry.pending and self.runs(entry.sequence):
                if self._pool.available:
                    entry.blocks.append(self._pool.take())
                else:
                    self._preempt(self._oldest_first()[-1])

    def _preempt(self, entry: _Entry) -> None:
        """Frees a sequence's blocks and queues it again. Later it prefills whatever the prefix cache has lost."""
        self._release(entry)
        entry.computed, entry.preempted = 0, True
        self._waiting[entry.sequence] = self._running.pop(entry.sequence)
        self._preemptions += 1

    def _release(self, entry: _Entry) -> None:
        while entry.blocks:  # The last block goes first, so that a prefix is the last to be evicted.
            self._pool.release(entry.blocks.pop())

    def _admit_one(self) -> bool:
        share = FairShare(self._running)
        full = len(self._running) >= self._max_running
        if full and not share.has_surplus:
            return False
        queue = heapq.nsmallest(_LOOKAHEAD, self._waiting.values(), key=lambda each: share.priority(each.sequence))
        first = queue[0]
        if not share.is_served(first.sequence) and (full or not self._fits(first)) and (surplus := share.preempt()):
            self._preempt(self._running[surplus])
            return True
        candidates = [] if full else queue[: 1 if first.passed_over >= _MAX_PASSED_OVER else None]
        entry = next(filter(self._fits, candidates), None)
        if entry is None or (entry is not first and share.is_served(entry.sequence)):
            return False
        first.passed_over += entry is not first
        self._running[entry.sequence] = self._waiting.pop(entry.sequence)
        self._reuse(entry)
        entry.blocks.extend(self._pool.take() for _ in range(len(entry.blocks), blocks_for(entry.sequence.length)))
        return True

    def _fits(self, entry: _Entry) -> bool:
        needed = blocks_for(entry.sequence.length)
        for key in entry.reusable_keys():
            if (block := self._pool.find(key)) is None:
                break
            needed -= self._pool.is_held(block)
        # With no room to grow, the newcomer would be preempted at once.
        return needed + len(self._running) <= self._pool.available

    def _reuse(self, entry: _Entry) -> None:
        for key in entry.reusable_keys():
            if (block := self._pool.find(key)) is None:
                return
            index = entry.computed // BLOCK_TOKENS
            self._pool.share(block)
            for own in entry.blocks[index : index + 1]:
                self._pool.release(own)
            entry.blocks[index : index + 1] = array("i", [block])
            if not entry.preempted:
                entry.sequence.reused += (index + 1) * BLOCK_TOKENS - entry.computed
            entry.computed = (index + 1) * BLOCK_TOKENS

    def _share_prefill_budget(self, oldest_first: list[_Entry], budget: int) -> dict[_Entry, int]:
        """Splits the prefill budget. The shortest prompts go first, but the oldest is sure of a quarter."""
        counts: Counter[_Entry] = Counter()
        claims: dict[bytes, _Entry] = {}
        turns = [(entry, max(1, budget // 4)) for entry in oldest_first[:1]]
        turns += [(entry, budget) for entry in sorted(oldest_first, key=lambda entry: entry.pending)]
        for entry, most in turns:
            key = next(entry.reusable_keys(), None)
            if key and claims.setdefault(key, entry) is not entry:
                continue  # Another sequence is computing this same block.
            limit = min(entry.pending, _MAX_SCORED_TOKENS) if entry.sequence.scores_prompt else entry.pending
            if count := min(most, budget, limit - counts[entry]):
                counts[entry] += count
                budget -= count
        return counts
