"""Chooses the tokens of each step, and their places in the cache. It knows counts and token ids, not tensors."""

import heapq
from array import array
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from tiffin.engines.generation.batcher import Occupancy, PromptImage, Sequence
from tiffin.engines.generation.blocks import BLOCK_TOKENS
from tiffin.engines.generation.drafts import Drafter
from tiffin.engines.generation.fairness import FairShare
from tiffin.engines.generation.holdings import SLOTS_PER_SEQUENCE, Holding, Holdings
from tiffin.engines.generation.layout import CacheLayout

# Smaller sequences may go before one that the cache has no room for, but only so often.
_LOOKAHEAD = 32
_MAX_PASSED_OVER = 16
_BACKGROUND_BESIDE_OTHERS = 3  # So few background sequences add little time to a step.
_BACKGROUND_TOWER_STEPS = 16  # Beside other sequences, the tower works for a batch job in one of so many steps.
_MAX_SCORED_TOKENS = 64  # Each scored token brings a whole row of logits.


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int
    first_wanted: int  # The positions from here to `end` need logits.
    tables: "list[array[int]]"
    states: tuple[int, int]  # The recurrent state is read from the first slot, and written to the second.
    draft: tuple[int, ...] = ()  # The chunk ends with these guesses, which are not among the sequence's tokens.

    def without_draft(self) -> "Chunk":
        return self._replace(end=self.end - len(self.draft), draft=()) if self.draft else self


@dataclass(eq=False, slots=True)
class _Entry(Holding):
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
        return Chunk(sequence, self.computed, end, first_wanted, self.tables, (self.state, self.next_state))


class StepScheduler:
    """Plans steps. No sequence may outgrow the whole cache, and the oldest is never preempted, so each one finishes."""

    def __init__(
        self, layout: CacheLayout, max_running: int, prefill_budget: int, drafter: Drafter | None = None
    ) -> None:
        self._layout = layout
        self._drafter = None if layout.states else drafter  # A recurrent state cannot take a wrong guess back.
        self._cache = Holdings(layout)
        self._max_running = min(max_running, layout.states // SLOTS_PER_SEQUENCE) if layout.states else max_running
        self._prefill_budget = prefill_budget
        self._running: dict[Sequence, _Entry] = {}
        self._waiting: dict[Sequence, _Entry] = {}
        self._preemptions = 0
        self._turns = 0

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence] = _Entry(sequence, [array("i") for _ in self._layout.groups])

    def remove(self, sequence: Sequence) -> None:
        self._cache.release((self._running if sequence in self._running else self._waiting).pop(sequence))

    def runs(self, sequence: Sequence) -> bool:
        return sequence in self._running

    def occupancy(self) -> Occupancy:
        used = 1 - self._cache.blocks.available / self._layout.blocks
        return Occupancy(len(self._running), len(self._waiting), used, self._preemptions)

    def admit(self) -> None:
        """Gives the running sequences their room and any cached prefix, and then lets waiting ones in."""
        for entry in self._oldest_first():
            if entry.pending > 1 and self.runs(entry.sequence):
                self._reuse(entry)
            while self.runs(entry.sequence) and not self._cache.grow(entry, entry.computed + entry.pending):
                self._preempt(self._oldest_first()[-1])
        while self._waiting and self._admit_one():
            pass

    def awaited_images(self) -> list[tuple[Sequence, PromptImage]]:
        """Returns the images that the next chunks need from the tower. The oldest sequence's are first."""
        entries, self._turns = self._oldest_first(), self._turns + 1
        awaited = [
            (entry.sequence, image)
            for entry in entries
            for image in entry.sequence.images_in(entry.computed, entry.computed + self._layout.chunk_tokens)
            if image not in entry.sequence.encoded
        ]
        urgent = [each for each in awaited if not each[0].background]
        beside_others = any(not entry.sequence.background for entry in entries)
        return urgent if urgent or (beside_others and self._turns % _BACKGROUND_TOWER_STEPS) else awaited

    def plan(self) -> list[Chunk]:
        """Takes one token of each sequence that decodes, a budget's worth of prefill, and the drafts that pay."""
        self.admit()
        entries, budget = self._oldest_first(), self._prefill_budget
        if urgent := [entry for entry in entries if not entry.sequence.background]:
            # The other background sequences keep their blocks, and wait.
            entries = entries[: len(urgent) + _BACKGROUND_BESIDE_OTHERS]
            budget = budget if any(entry.pending > 1 for entry in urgent) else max(1, budget // 8)
        counts = {entry: 1 for entry in entries if entry.pending == 1 and _clear_of_images(entry, 1)}
        prefilling = [entry for entry in entries if entry.pending > 1]
        counts |= self._share_prefill_budget([x for x in prefilling if not x.sequence.background] or prefilling, budget)
        chunks = [entry.chunk(count) for entry, count in counts.items()]
        if not self._drafter:
            return chunks
        decoding = [x.sequence for x in counts if x.pending == 1 and x.computed >= x.sequence.prompt_length]
        drafts = self._drafter(decoding, sum(counts.values()))
        return [self._with_draft(x, drafts[x.sequence]) if x.sequence in drafts else x for x in chunks]

    def _with_draft(self, chunk: Chunk, draft: list[int]) -> Chunk:
        """Adds the draft if the cache has room for it. No sequence is preempted for a guess."""
        draft = draft[: self._layout.chunk_tokens - 1]
        if not self._cache.grow(self._running[chunk.sequence], end := chunk.end + len(draft)):
            return chunk
        return chunk._replace(end=end, draft=tuple(draft))

    def advance(self, chunks: list[Chunk]) -> None:
        """Records that the chunks are computed, or that the device will have computed them before any later step."""
        for chunk in chunks:
            if entry := self._running.get(chunk.sequence):
                self._cache.advance(entry, chunk.end - len(chunk.draft))
                if encoded := entry.sequence.encoded:
                    entry.sequence.encoded = {image: rows for image, rows in encoded.items() if image.end > chunk.end}

    def accept(self, sequence: Sequence) -> None:
        """Records that the sequence's last token is computed already, because it was drafted."""
        self._cache.advance(self._running[sequence], len(sequence.tokens))

    def _oldest_first(self) -> list[_Entry]:
        return sorted(self._running.values(), key=lambda entry: entry.sequence.number)

    def _preempt(self, entry: _Entry) -> None:
        """Frees a sequence's blocks and queues it again. Later it prefills whatever the prefix cache has lost."""
        self._cache.release(entry)
        entry.sequence.encoded, entry.preempted = {}, True
        self._waiting[entry.sequence] = self._running.pop(entry.sequence)
        self._preemptions += 1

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
        self._cache.mark(entry)
        self._reuse(entry)
        return self._cache.grow(entry, entry.sequence.length)

    def _fits(self, entry: _Entry) -> bool:
        # With no room to grow, the newcomer would be preempted at once.
        room = len(self._running) * len(self._layout.groups)
        return self._cache.missing(entry) + room <= self._cache.blocks.available

    def _reuse(self, entry: _Entry) -> None:
        before = entry.computed
        self._cache.reuse(entry)
        if not entry.preempted:
            entry.sequence.reused += entry.computed - before

    def _share_prefill_budget(self, oldest_first: list[_Entry], budget: int) -> dict[_Entry, int]:
        """Splits the prefill budget. The shortest prompts go first, but the oldest is sure of a quarter."""
        counts: Counter[_Entry] = Counter()
        claims: dict[bytes, _Entry] = {}
        turns = [(entry, max(1, budget // 4)) for entry in oldest_first[:1]]
        turns += [(entry, budget) for entry in sorted(oldest_first, key=lambda entry: entry.pending)]
        for entry, most in turns:
            if budget <= 0:
                break
            index = entry.computed // BLOCK_TOKENS
            if index < entry.reusable and claims.setdefault(entry.key(index), entry) is not entry:
                continue  # Another sequence is computing this same block.
            limit = min(entry.pending, _MAX_SCORED_TOKENS) if entry.sequence.scores_prompt else entry.pending
            count = min(counts[entry] + min(most, budget), limit, self._layout.chunk_tokens)
            count = self._cache.chunk_end(entry, entry.computed + count) - entry.computed
            if count := _clear_of_images(entry, count):
                budget -= count - counts[entry]
                counts[entry] = count
        return counts


def _clear_of_images(entry: _Entry, count: int) -> int:
    """Stops a chunk before an image that it cannot take. A two-way image at its start goes whole, past the budget."""
    start = entry.computed
    for image in entry.sequence.images_in(start, start + count):
        if image not in entry.sequence.encoded:
            return max(0, image.start - start)
        if image.two_way and start + count < image.end:
            return (image.start if image.start > start else image.end) - start
    return count
