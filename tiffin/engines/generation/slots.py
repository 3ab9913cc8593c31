"""Continuous batching for a compiled language model, which keeps a cache for each of a fixed number of rows."""

from typing import Any

import torch

from tiffin.engines.encoder import Floats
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
from tiffin.engines.generation.fairness import FairShare
from tiffin.engines.generation.sampling import HostSampler
from tiffin.errors import BadInput

_UNUSED_SAMPLING = (1.0, 1.0, 1.0)  # The graph requires top-k, top-p and temperature, but our sampler draws.


class SlotBatcher:
    def __init__(self, model: Any, rows: int, vocabulary_size: int) -> None:
        self.sampler: Sampler = HostSampler()
        self._model = model
        self._vocabulary_size = vocabulary_size  # The compiled vocabulary may be padded past this size.
        self._slots: list[Sequence | None] = [None] * rows
        self._waiting: set[Sequence] = set()

    def add(self, sequence: Sequence) -> None:
        self._waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._waiting.discard(sequence)
        self._slots = [None if each is sequence else each for each in self._slots]

    def occupancy(self) -> Occupancy:
        running = len(self._slots) - self._slots.count(None)
        return Occupancy(running, len(self._waiting), running / len(self._slots), 0)

    def step(self, announce: Announce = announce_nothing) -> StepResult:
        """Prefills one newcomer, and decodes a token for all the others."""
        samples: list[Sample] = []
        tokens = 0
        if self._waiting and None in self._slots:
            share = FairShare(filter(None, self._slots))
            # Nothing is preempted here, so a batch job takes only the rows that nobody else waits for.
            newcomer = min(self._waiting, key=lambda each: (each.background, share.priority(each)))
            self._waiting.remove(newcomer)
            slot, length = self._slots.index(None), len(newcomer.tokens)
            if newcomer.scores_prompt:
                return StepResult([Sample(newcomer, 0, BadInput("a compiled model cannot score a prompt"))], [], 0, 0)
            self._slots[slot] = newcomer
            if length > 1:  # The model takes a lone token for a decode, so such a prompt goes with the decodes.
                announce([newcomer])
                rows = self._forward([newcomer.tokens], [list(range(length))], [slot])
                samples, tokens = self.sampler.sample(rows, [LogitsRow(newcomer, length)])(), length
        served = samples[0].sequence if samples else None
        due = {slot: each for slot, each in enumerate(self._slots) if each and each is not served}
        if due:
            announce(list(due.values()))
            # Every row decodes, in order. The newcomer repeats its last KV write, and an empty row's is never read.
            ids = [[each.tokens[-1] if each else 0] for each in self._slots]
            positions = [[len(each.tokens) - 1 if each else 0] for each in self._slots]
            rows = self._forward(ids, positions, list(range(len(ids))))
            drawn = [LogitsRow(due[slot], len(due[slot].tokens)) if slot in due else None for slot in range(len(ids))]
            samples += self.sampler.sample(rows, drawn)()
        computed, padding = [sample.sequence for sample in samples], len(self._slots) - len(due) if due else 0
        return StepResult(samples, computed, len(samples), tokens + len(due), padding)

    def _forward(self, ids: list[list[int]], positions: list[list[int]], slots: list[int]) -> Floats:
        with torch.no_grad():
            logits = self._model.forward(
                input_ids=torch.tensor(ids),
                position_ids=torch.tensor(positions),
                seq_ids=torch.tensor(slots),
                sampling_params=torch.tensor([_UNUSED_SAMPLING] * len(slots)),
            )
        return logits[:, -1, : self._vocabulary_size].float().numpy()
