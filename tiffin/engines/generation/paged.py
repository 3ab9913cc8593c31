"""The paged paths: a step's tokens lie end to end, and attend to a cache of blocks."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from tiffin.engines.generation.batcher import (
    Announce,
    LogitsRow,
    Occupancy,
    PromptImage,
    Sample,
    Sampler,
    Sequence,
    StepResult,
    announce_nothing,
)
from tiffin.engines.generation.blocks import BLOCK_TOKENS, blocks_for
from tiffin.engines.generation.scheduler import Chunk, StepScheduler
from tiffin.engines.isolation import run_isolating
from tiffin.engines.lost_device import exit_if_device_is_lost
from tiffin.engines.packed import Int32s

logger = logging.getLogger(__name__)

_Awaited = Callable[[], list[Sample]]


class PackedImages(NamedTuple):
    places: Int32s  # These tokens of the step belong to images.
    rows: list[Any]  # End to end, these tensors have the tower's row for each of them.
    horizons: Int32s  # Each token of the step sees up to this position, which in a two-way image is past its own.


class PackedStep(NamedTuple):
    # These have an entry for each token.
    ids: Int32s  # An id of -n stands for the nth draw of the step in flight.
    positions: Int32s
    slots: Int32s  # A slot is the token's place in the KV cache. Each group of layers has a row of them.
    # These have an entry for each chunk.
    counts: Int32s
    lengths: Int32s  # This is the sequence's length up to the chunk's end.
    table_starts: Int32s

    tables: Int32s  # The block tables of all the sequences lie end to end, in a row for each group of layers.
    wanted: Int32s  # These tokens need logits.
    states: Int32s  # Each chunk has a row, with the slots that its recurrent state is read from and written to.
    images: PackedImages | None = None
    rotary: Int32s | None = None  # With M-RoPE, these three rows take the place of `positions` in the rotation.


class _OpenDraft(NamedTuple):
    """The rest of a draft that has been computed, and has been right so far."""

    sequence: Sequence
    tokens: tuple[int, ...]
    row: int  # If the first of the tokens is right, this row of the logits predicts the one after it.


class PagedNetwork(Protocol):
    def forward(self, step: PackedStep) -> Any:
        """Writes the tokens to the KV cache, and returns a row of logits for each wanted token, on the device."""


class PagedTower(Protocol):
    def run(self, awaited: list[tuple[Sequence, PromptImage]], announce: Announce) -> list[Sample]:
        """Works on the images for a short while, and fills in `encoded`. Returns the errors of those that failed."""


class PagedBatcher:
    """Batches over a paged KV cache. With `overlaps`, the next pass starts before this step's tokens reach the host.

    That pass is sampled only in the next call, when stops, grammars and cancellations have seen those tokens.

    For the same reason, a draft's logits are sampled a token at a time, in steps that run no pass.
    """

    def __init__(
        self,
        network: PagedNetwork,
        sampler: Sampler,
        scheduler: StepScheduler,
        overlaps: bool = False,
        tower: PagedTower | None = None,
    ) -> None:
        self.sampler = sampler
        self._network = network
        self._scheduler = scheduler
        self._overlaps = overlaps
        self._tower = tower
        self._ahead: tuple[list[Chunk], Any] | None = None  # This holds a pass that has started, and its logits.
        self._drafts: list[_OpenDraft] = []
        self._draft_logits: Any = None

    def add(self, sequence: Sequence) -> None:
        self._scheduler.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)
        if self._ahead and not any(self._scheduler.runs(chunk.sequence) for chunk in self._ahead[0]):
            self._ahead = None

    def occupancy(self) -> Occupancy:
        return self._scheduler.occupancy()

    def step(self, announce: Announce = announce_nothing) -> StepResult:
        if self._drafts and (accepted := self._follow_drafts()):
            return StepResult(accepted, [], 0, 0, accepted=len(accepted))
        failed, self._draft_logits = [], None
        if self._tower:
            if not self._ahead:
                self._scheduler.admit()
            failed = self._tower.run(self._scheduler.awaited_images(), announce)
        if not (chunks := self._ahead[0] if self._ahead else self._scheduler.plan()):
            return StepResult(failed, [], 0, 0)
        announce(sequences := [chunk.sequence for chunk in chunks])

        def start(whole: list[Chunk]) -> list[_Awaited]:
            try:
                result, draws = self._start(whole)
            except Exception as error:
                exit_if_device_is_lost(error)
                if not any(chunk.draft for chunk in whole):
                    raise
            else:
                if self._overlaps and not self._drafts:  # After a draft, the next step's positions are not known yet.
                    self._start_next(draws, announce)
                return [result]
            return self._retry(whole)

        started = run_isolating(chunks, start, self._failed, shrink=_first_half, retry=self._retry)
        samples = failed + [each for wait in started for each in wait()]
        tokens, drafted = sum(chunk.end - chunk.start for chunk in chunks), sum(len(chunk.draft) for chunk in chunks)
        return StepResult(samples, sequences, len(chunks), tokens, drafted=drafted)

    def _follow_drafts(self) -> list[Sample]:
        """Samples the next token of each sequence whose last one was as drafted."""
        runs = self._scheduler.runs
        right = [x for x in self._drafts if runs(x.sequence) and x.sequence.tokens[-1] == x.tokens[0]]
        self._drafts = [_OpenDraft(sequence, tokens[1:], row + 1) for sequence, tokens, row in right if tokens[1:]]
        if not right:
            return []
        for draft in right:
            self._scheduler.accept(draft.sequence)
        rows = [LogitsRow(draft.sequence, len(draft.sequence.tokens)) for draft in right]
        try:
            return self.sampler.sample(self._draft_logits[[draft.row for draft in right]], list(rows))()
        except Exception as error:
            exit_if_device_is_lost(error)
            return [Sample(*row, error) for row in rows]

    def _retry(self, chunks: list[Chunk]) -> list[_Awaited]:
        """Runs without drafts, so that no request fails for a guess."""
        running = [chunk.without_draft() for chunk in self._still_running(chunks)]
        return [self._start(running)[0]] if running else []

    def _failed(self, chunks: list[Chunk], error: Exception) -> list[_Awaited]:
        samples = [Sample(chunk.sequence, chunk.end - len(chunk.draft), error) for chunk in self._still_running(chunks)]
        return [lambda: samples]

    def _still_running(self, chunks: list[Chunk]) -> list[Chunk]:
        """Drops the chunks of sequences that have left since their step was started ahead."""
        return [chunk for chunk in chunks if self._scheduler.runs(chunk.sequence)]

    def _start(self, chunks: list[Chunk]) -> tuple[_Awaited, list[Sequence]]:
        ahead, self._ahead = self._ahead, None
        logits = ahead[1] if ahead else self._network.forward(pack_step(chunks))
        rows: list[LogitsRow | None] = []
        drafts = []
        for chunk in chunks:
            runs, positions = self._scheduler.runs(chunk.sequence), range(chunk.first_wanted, chunk.without_draft().end)
            rows += [LogitsRow(chunk.sequence, position + 1) if runs else None for position in positions]
            if chunk.draft:
                drafts.append(_OpenDraft(chunk.sequence, chunk.draft, len(rows)))
                rows += [None] * len(chunk.draft)
        result = self.sampler.sample(logits, rows)
        self._scheduler.advance(chunks)
        if drafts:
            self._drafts, self._draft_logits = drafts, logits
        return result, [row.sequence for row in rows if row and row.draws]

    def _start_next(self, draws: list[Sequence], announce: Announce) -> None:
        for number, sequence in enumerate(draws, 1):
            sequence.in_flight = number
        try:
            if chunks := self._scheduler.plan():
                announce([chunk.sequence for chunk in chunks])
                self._ahead = chunks, self._network.forward(pack_step(chunks))
        except Exception as error:  # The next call tries again with nothing in flight, and finds the cause.
            exit_if_device_is_lost(error)
            logger.debug("A step could not start ahead", exc_info=True)
        for sequence in draws:
            sequence.in_flight = 0


def _first_half(chunk: Chunk) -> list[Chunk]:
    """Halves a prefill chunk that does not fit the memory. The rest runs in a later step."""
    chunk = chunk.without_draft()
    middle = (chunk.start + chunk.end) // 2
    for image in chunk.sequence.images_in(middle, middle):
        if image.two_way:
            middle = image.end if image.end < chunk.end else image.start
    return [chunk._replace(end=middle, first_wanted=min(chunk.first_wanted, middle))] if middle > chunk.start else []


def pack_step(chunks: list[Chunk]) -> PackedStep:
    ids: list[int] = []
    for sequence, start, end, *_, draft in chunks:
        ids += sequence.tokens[start:end]
        if end - len(draft) > len(sequence.tokens):
            ids.append(-sequence.in_flight)
        ids += draft
    columns = [(chunk.start, chunk.end, chunk.first_wanted, blocks_for(chunk.end), *chunk.states) for chunk in chunks]
    starts, ends, first_wanted, blocks, *states = np.array(columns, np.int32).T
    groups, sizes = len(chunks[0].tables), blocks.tolist()
    used = (chunk.tables[group][:size] for group in range(groups) for chunk, size in zip(chunks, sizes, strict=True))
    tables = np.frombuffer(bytearray().join(used), np.int32).reshape(groups, -1)
    counts, table_starts = ends - starts, blocks.cumsum(dtype=np.int32) - blocks
    positions = np.arange(len(ids), dtype=np.int32) + (ends - counts.cumsum(dtype=np.int32)).repeat(counts)
    index, offset = np.divmod(positions, BLOCK_TOKENS)
    slots = tables.take(table_starts.repeat(counts) + index, axis=1) * BLOCK_TOKENS + offset
    wanted = np.flatnonzero(positions >= first_wanted.repeat(counts)).astype(np.int32)
    step = PackedStep(
        np.array(ids, np.int32), positions, slots, counts, ends, table_starts, tables, wanted, np.stack(states, 1)
    )
    return _with_images(step, chunks) if any(chunk.sequence.placed.images for chunk in chunks) else step


def _with_images(step: PackedStep, chunks: list[Chunk]) -> PackedStep:
    places: list[int] = []
    rows, horizons, rotary = [], step.positions.copy(), None
    for (sequence, start, end, *_), first in zip(chunks, (step.counts.cumsum() - step.counts).tolist(), strict=True):
        for image in sequence.images_in(start, end):
            inside = slice(bisect_left(image.places, start), bisect_left(image.places, end))
            places += (own := [first + place - start for place in image.places[inside]])
            rows.append(sequence.encoded[image][inside])
            if image.two_way:
                horizons[own] = image.end - 1
        if (axes := sequence.placed.rotary) is not None:
            rotary = np.tile(step.positions, (3, 1)) if rotary is None else rotary
            columns, known = rotary[:, first : first + end - start], axes[:, start:end]
            columns += axes.max() + 1 - sequence.prompt_length  # Later tokens count on from the prompt's highest.
            columns[:, : known.shape[1]] = known
    step.ids[places] = 0  # An image's token may have no embedding.
    images = PackedImages(np.array(places, np.int32), rows, horizons) if places else None
    return step._replace(images=images, rotary=rotary)
