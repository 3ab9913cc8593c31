"""The general path, for any model that has `generate`.

Only the model knows the shape of its cache, so no sequence can join a running batch. Newcomers start a cohort of their
own at once. Cohorts merge, by a new prefill, when running apart has cost as much as that prefill will.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from tiffin.engines.generation.batcher import (
    Announce,
    LogitsRow,
    Occupancy,
    Sample,
    Sampler,
    Sequence,
    StepResult,
    announce_nothing,
)
from tiffin.engines.generation.cohort import PER_TOKEN, Cohort, state_holders
from tiffin.engines.generation.fairness import FairShare
from tiffin.engines.isolation import run_isolating

_MAX_START_TOKENS = 8192  # This limits a cohort of several sequences, whose prompts are prefilled in one pass.
_ROOM_TO_GROW = 32


class GeneralBatcher:
    def __init__(
        self, model: Any, sampler: Sampler, filler: int, capacity: int, context: int, max_running: int
    ) -> None:
        self.sampler = sampler
        self.batching = "any"  # The start's check may lower this to "equal" lengths only, or to "none".
        self.rotary_switch = _rotary_switch(model.config.get_text_config(decoder=True))
        self._model = model
        self._holders = state_holders(model)
        self._filler = filler
        self._capacity = capacity  # This counts tokens, padding included.
        self._context = context
        self._max_running = max_running
        self._pass_cost = 16 if model.device.type == "cpu" else 512  # An extra pass costs as much as this many tokens.
        self._cohorts: list[Cohort] = []
        self._waiting: set[Sequence] = set()
        self._preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self._waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._waiting.discard(sequence)
        for cohort in list(self._cohorts):
            cohort.rows = [None if row is sequence else row for row in cohort.rows]
            if not cohort.members:
                self._dissolve(cohort)

    def occupancy(self) -> Occupancy:
        return Occupancy(len(self._running()), len(self._waiting), self._used() / self._capacity, self._preemptions)

    def step(self, announce: Announce = announce_nothing) -> StepResult:
        self._make_room()
        self._regroup()
        self._admit()
        samples: list[Sample] = []
        largest = tokens = padding = 0
        announce(running := self._running())
        for cohort in list(self._cohorts):
            members = cohort.members
            computed = len(members) if cohort.started else sum(len(member.tokens) for member in members)
            padding += len(cohort.rows) * (1 if cohort.started else cohort.width) - computed
            largest, tokens = max(largest, len(members)), tokens + computed
            samples += self._advance(cohort)
        return StepResult(samples, running, largest, tokens, padding)

    def _advance(self, cohort: Cohort) -> list[Sample]:
        def retry(members: list[Sequence]) -> list[Sample]:
            part = self._start(members)  # A failed cohort has lost its cache, so each part of it starts anew.
            part.merges = False
            return self._sample(part)

        def fail(members: list[Sequence], error: Exception) -> list[Sample]:
            return [Sample(each, 0, error) for each in members]

        return run_isolating(cohort.members, lambda _: self._sample(cohort), fail, retry=retry)

    def _sample(self, cohort: Cohort) -> list[Sample]:
        scored = []
        try:
            if (first := cohort.members[0]).scores_prompt:
                prompt: list[LogitsRow | None] = [LogitsRow(first, at) for at in range(1, len(first.tokens))]
                scored = self.sampler.sample(cohort.prompt_logits(), prompt)()
            rows = [LogitsRow(each, len(each.tokens)) if each else None for each in cohort.rows]
            return scored + self.sampler.sample(cohort.advance(self._context), rows)()
        except Exception:
            self._dissolve(cohort)
            raise

    def _running(self) -> list[Sequence]:
        return [member for cohort in self._cohorts for member in cohort.members]

    def _used(self, growth: int = 0) -> int:
        return sum(len(cohort.rows) * (cohort.width + growth) for cohort in self._cohorts)

    def _kind(self, sequence: Sequence) -> Hashable:
        """Returns a key that is equal for sequences that may be batched in one cohort."""
        if self.batching == "none" or sequence.scores_prompt:
            return sequence
        media = tuple((name, name in PER_TOKEN or each.shape[1:]) for name, each in sorted(sequence.media.items()))
        return media, self.batching == "any" or len(sequence.tokens), len(sequence.tokens) > self.rotary_switch

    def _dissolve(self, cohort: Cohort) -> None:
        self._cohorts.remove(cohort)
        self._waiting.update(cohort.members)
        cohort.close()

    def _make_room(self) -> None:
        share = FairShare(self._running())
        newcomers = len({each.owner for each in self._waiting if not share.is_served(each)})
        while len(share) + newcomers > self._max_running and (surplus := share.preempt()):
            self.remove(surplus)
            self.add(surplus)
            self._preemptions += 1

    def _regroup(self) -> None:
        alike = defaultdict(list)
        for cohort in list(self._cohorts):
            # At the context's end, the cohort's longest sequence has left, and the others have further to go.
            if cohort.width + 1 >= self._context or cohort.width == self.rotary_switch:
                self._dissolve(cohort)
            elif cohort.merges:
                alike[self._kind(cohort.members[0])].append(cohort)
        for cohorts in alike.values():
            for at, cohort in enumerate(cohorts):
                cohort.waste += cohort.rows.count(None) + (self._pass_cost if at else 0)
            lengths = [len(member.tokens) for cohort in cohorts for member in cohort.members]
            if len(lengths) * max(lengths) <= min(sum(cohort.waste for cohort in cohorts), _MAX_START_TOKENS):
                for cohort in cohorts:
                    self._dissolve(cohort)
        while self._used(growth=1) > self._capacity:
            self._preemptions += 1
            self._dissolve(max(self._cohorts, key=lambda cohort: min(member.number for member in cohort.members)))

    def _admit(self) -> None:
        share = FairShare(self._running())
        room = self._capacity - self._used(_ROOM_TO_GROW)
        groups: dict[Hashable, list[Sequence]] = defaultdict(list)

        def size(group: list[Sequence]) -> int:
            return len(group) * (max((len(each.tokens) for each in group), default=0) + _ROOM_TO_GROW)

        while self._waiting and len(share) < self._max_running:
            sequence = min(self._waiting, key=share.priority)
            group = groups[self._kind(sequence)]
            grown = size([*group, sequence])
            room -= grown - size(group)
            if (room < 0 and share) or (group and grown > _MAX_START_TOKENS):
                break
            self._waiting.remove(sequence)
            share.admit(sequence)
            group.append(sequence)
        for group in filter(None, groups.values()):
            self._start(group)

    def _start(self, members: list[Sequence]) -> Cohort:
        self._waiting.difference_update(members)
        self._cohorts.append(cohort := Cohort(self._model, self._holders, members, self._filler))
        return cohort


def _rotary_switch(config: Any) -> int:
    """Returns the length past which LongRoPE changes its factors, or 0. A batch changes with its longest row."""
    scaling = getattr(config, "rope_scaling", None) or {}
    if "longrope" not in repr(scaling):
        return 0
    name = "original_max_position_embeddings"
    return getattr(config, name, None) or scaling.get(name) or config.max_position_embeddings
