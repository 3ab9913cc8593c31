"""Chooses the tokens of each step, and their places in the cache. It knows counts and token ids, not tensors."""

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tiffin.engines.generation.batcher import Load, Sequence
from tiffin.engines.generation.blocks import BLOCK_TOKENS, BlockPool, blocks_for, prefix_key

# Smaller sequences may go before one that the cache has no room for, but only so often.
_LOOKAHEAD = 32
_MAX_PASSED_OVER = 16
_BACKGROUND_BESIDE_OTHERS = 3  # so few add little to a step
_MAX_SCORED_TOKENS = 64  # each brings a whole row of logits


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int
    blocks: list[int]

    @property
    def first_wanted(self) -> int:
        """The positions from here to `end` need logits."""
        return self.start if self.sequence.scores_prompt else min(self.end, len(self.sequence.tokens) - 1)


@dataclass(eq=False, slots=True)
class _Entry:
    sequence: Sequence
    computed: int = 0
    blocks: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    passed_over: int = 0
    preempted: bool = False

    @property
    def pending(self) -> int:
        return len(self.sequence.tokens) - self.computed

    def key(self, index: int) -> bytes:
        while (at := len(self.keys)) <= index:
            tokens = self.sequence.tokens[at * BLOCK_TOKENS : (at + 1) * BLOCK_TOKENS]
            self.keys.append(prefix_key(self.keys[-1] if at else b"", tokens))
        return self.keys[index]

    def reusable_keys(self) -> Iterator[bytes]:
        """Of the blocks still to compute. The last token is always computed, for its logits."""
        end = 0 if self.sequence.scores_prompt else (len(self.sequence.tokens) - 1) // BLOCK_TOKENS
        return map(self.key, range(self.computed // BLOCK_TOKENS, end))


class Scheduler:
    """No sequence may outgrow the whole cache. The oldest is never preempted, so each ends in its turn."""

    def __init__(self, blocks: int, max_running: int, prompt_budget: int) -> None:
        self._pool = BlockPool(blocks)
        self._max_running = max_running
        self._prompt_budget = prompt_budget
        self._running: dict[Sequence, _Entry] = {}
        self._waiting: dict[Sequence, _Entry] = {}
        self._preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence] = _Entry(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._release((self._running if sequence in self._running else self._waiting).pop(sequence))

    def load(self) -> Load:
        used = 1 - self._pool.available / self._pool.size
        return Load(len(self._running), len(self._waiting), used, self._preemptions)

    def plan(self) -> list[Chunk]:
        """One token of each sequence that is being written, and a budget's worth of prompts."""
        self._grow()
        while self._waiting and self._admit_one():
            pass
        for entry in self._running.values():
            self._reuse(entry)
        entries, budget = self._oldest_first(), self._prompt_budget
        if urgent := [entry for entry in entries if not entry.sequence.background]:
            # The others keep their blocks, and rest.
            entries = entries[: len(urgent) + _BACKGROUND_BESIDE_OTHERS]
            budget = budget if any(entry.pending > 1 for entry in urgent) else max(1, budget // 8)
        counts = {entry: 1 for entry in entries if entry.pending == 1}
        reading = [entry for entry in entries if entry.pending > 1]
        counts |= self._share_prompt_budget([x for x in reading if not x.sequence.background] or reading, budget)
        return [Chunk(each.sequence, each.computed, each.computed + n, each.blocks) for each, n in counts.items()]

    def advance(self, chunks: list[Chunk]) -> None:
        """The planned chunks have been computed."""
        for sequence, start, end, blocks in chunks:
            entry = self._running[sequence]
            entry.computed = end
            for index in range(start // BLOCK_TOKENS, end // BLOCK_TOKENS):
                self._pool.publish(blocks[index], entry.key(index))

    def _oldest_first(self) -> list[_Entry]:
        return sorted(self._running.values(), key=lambda entry: entry.sequence.number)

    def _grow(self) -> None:
        for entry in self._oldest_first():
            while entry.sequence in self._running and len(entry.blocks) < blocks_for(len(entry.sequence.tokens)):
                if self._pool.available:
                    entry.blocks.append(self._pool.take())
                else:
                    self._preempt(self._oldest_first()[-1])

    def _preempt(self, entry: _Entry) -> None:
        """It is computed anew later, as far as its blocks have been reused by then."""
        self._release(entry)
        entry.computed, entry.preempted = 0, True
        self._waiting[entry.sequence] = self._running.pop(entry.sequence)
        self._preemptions += 1

    def _release(self, entry: _Entry) -> None:
        while entry.blocks:  # from the end, so that a prefix is the last to be forgotten
            self._pool.release(entry.blocks.pop())

    def _admit_one(self) -> bool:
        places = Counter(sequence.owner for sequence in self._running)
        full = len(self._running) >= self._max_running
        if full and max(places.values()) == 1:
            return False
        queue = heapq.nsmallest(
            _LOOKAHEAD, self._waiting.values(), key=lambda each: (places[each.sequence.owner], each.sequence.number)
        )
        first = queue[0]
        if not places[first.sequence.owner] and (full or not self._fits(first)) and max(places.values()) > 1:
            # One caller's long list must not keep the others out.
            greediest = places.most_common(1)[0][0]
            self._preempt([entry for entry in self._oldest_first() if entry.sequence.owner == greediest][-1])
            return True
        candidates = [] if full else queue[: 1 if first.passed_over >= _MAX_PASSED_OVER else None]
        entry = next(filter(self._fits, candidates), None)
        if entry is None or (entry is not first and entry.sequence.owner in places):
            return False
        first.passed_over += entry is not first
        self._running[entry.sequence] = self._waiting.pop(entry.sequence)
        self._reuse(entry)
        entry.blocks += [self._pool.take() for _ in range(len(entry.blocks), blocks_for(len(entry.sequence.tokens)))]
        return True

    def _fits(self, entry: _Entry) -> bool:
        needed = blocks_for(len(entry.sequence.tokens))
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
            entry.blocks[index : index + 1] = [block]
            if not entry.preempted:
                entry.sequence.reused += (index + 1) * BLOCK_TOKENS - entry.computed
            entry.computed = (index + 1) * BLOCK_TOKENS

    def _share_prompt_budget(self, oldest_first: list[_Entry], budget: int) -> dict[_Entry, int]:
        """The shortest go first, but the oldest is sure of a quarter."""
        counts: Counter[_Entry] = Counter()
        claims: dict[bytes, _Entry] = {}
        turns = [(entry, max(1, budget // 4)) for entry in oldest_first[:1]]
        turns += [(entry, budget) for entry in sorted(oldest_first, key=lambda entry: entry.pending)]
        for entry, most in turns:
            key = next(entry.reusable_keys(), None)
            if key and claims.setdefault(key, entry) is not entry:
                continue  # another is computing this very block
            limit = min(entry.pending, _MAX_SCORED_TOKENS) if entry.sequence.scores_prompt else entry.pending
            if count := min(most, budget, limit - counts[entry]):
                counts[entry] += count
                budget -= count
        return counts
