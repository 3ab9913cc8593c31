"""Continuous batching: sequences join and leave at every token."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from tiffin.engines.generation.batcher import Batcher, Sequence
from tiffin.engines.generation.sequence_state import SequenceState
from tiffin.messages import Choice, ForwardPass, GenerationReport


@dataclass(slots=True)
class _Member:
    state: SequenceState
    owner: Hashable
    since: float  # This is the time of the sequence's arrival, and later of its last token.


class Output(NamedTuple):
    owner: Hashable
    piece: Choice | Exception  # After an error or a piece with a `finish`, the sequence has left.


class EngineStep(NamedTuple):
    outputs: list[Output]
    forward: ForwardPass
    owners: set[Hashable]  # These owners' sequences were computed, with or without an output.


class Engine:
    def __init__(
        self, batcher: Batcher, max_running: int, max_wait: float = 0, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.max_running = max_running
        self._batcher = batcher
        self._max_wait = max_wait
        self._clock = clock
        self._members: dict[Sequence, _Member] = {}
        self._idle = True
        self._report = GenerationReport()
        self._preemptions = 0

    def add(self, state: SequenceState, owner: Hashable, background: bool = False) -> None:
        state.sequence.owner = owner
        if background:
            state.sequence.send_to_background()
        self._idle |= not self._members
        self._members[state.sequence] = _Member(state, owner, self._clock())
        self._batcher.add(state.sequence)

    def remove(self, state: SequenceState) -> None:
        if self._members.pop(state.sequence, None):
            self._batcher.remove(state.sequence)

    def delay(self) -> float | None:
        """Returns the seconds until a step is due, or None with no work. Only an idle engine waits to fill a batch."""
        if not self._members:
            return None
        if not self._idle or len(self._members) >= self.max_running:
            return 0
        return max(0, next(iter(self._members.values())).since + self._max_wait - self._clock())

    def step(self, announce: Callable[[set[Hashable]], None] = lambda _: None) -> EngineStep:
        """Runs one step. Before each pass starts, `announce` is told the owners of its sequences."""
        self._idle = False
        started = self._clock()
        stepped = self._batcher.step(lambda sequences: announce(self._owners(sequences)))
        self._report.drafted_tokens += stepped.drafted
        self._report.accepted_tokens += stepped.accepted
        found, owners = [], self._owners(stepped.computed)
        for sample in stepped.samples:
            if not (member := self._members.get(sample.sequence)):
                continue
            piece: Choice | Exception | None
            try:
                piece = member.state.take(sample)
            except Exception as error:
                piece = error
            if isinstance(piece, Choice):
                self._count(member, piece)
            if piece:
                found.append(Output(member.owner, piece))
                if isinstance(piece, Exception) or piece.finish:
                    self.remove(member.state)
        requests = min(max(1, len(owners)), stepped.sequences)
        forward = ForwardPass(stepped.sequences, requests, stepped.tokens, stepped.padding, self._clock() - started)
        return EngineStep(found, forward, owners)

    def report(self) -> GenerationReport:
        """Returns the present load, and what has happened since the last report."""
        report, self._report = self._report, GenerationReport()
        report.running, report.waiting, report.cache_used, preemptions = self._batcher.occupancy()
        report.preemptions, self._preemptions = preemptions - self._preemptions, preemptions
        return report

    def _owners(self, sequences: list[Sequence]) -> set[Hashable]:
        return {self._members[each].owner for each in sequences if each in self._members}

    def _count(self, member: _Member, piece: Choice) -> None:
        report, now = self._report, self._clock()
        report.output_tokens += len(piece.ids)
        if member.state.generated > 1:
            report.token_gaps.append(now - member.since)
        else:
            report.first_token_times.append(now - member.since)
            report.prompt_tokens += piece.prompt_tokens
            report.cached_tokens += piece.cached_tokens
        member.since = now
