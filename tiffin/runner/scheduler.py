"""Takes requests through a handler, one forward pass at a time."""

import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tiffin.engines.isolation import run_isolating
from tiffin.errors import TooLarge
from tiffin.messages import MAX_RESULT_BYTES, ForwardPass, Reply, Request
from tiffin.runner.faults import Focus, presentable
from tiffin.runner.handler import Item, Launch, Steps
from tiffin.runner.plan import plan_batches

# A batch job's batches are this much smaller, since a newcomer must wait for the running one.
_BACKGROUND_PASS_SHARE = 4
_BACKGROUND_TIME_SHARE = 16  # Other requests get this many tokens for each of a batch job's.


@dataclass(eq=False)
class _ScheduledRequest:
    id: int
    lane: "_Lane"
    suspect: bool
    state: Any = None
    undrawn: Iterator[Item] | None = None
    drawn: list["_Slot"] = field(default_factory=list)  # These wait for its next round.
    queued: bool = False
    outputs: list[Any] = field(default_factory=list)
    uncomputed: int = 0
    reply: Reply = field(default_factory=Reply)
    over: bool = False  # It has been answered, has failed or was cancelled.


class _Slot(NamedTuple):
    entry: _ScheduledRequest
    position: int
    item: Item

    @property
    def key(self) -> Hashable:
        """A suspect's items each run alone."""
        return object() if self.entry.suspect else self.item.key


# This holds each slot with its output, and the seconds that they took.
_Computed = tuple[list[tuple[_Slot, Any]], float]


class _Launched(NamedTuple):
    slots: list[_Slot]
    wait: Callable[[], Sequence[Any]]
    started: float


@dataclass
class _Lane:
    entries: deque[_ScheduledRequest] = field(default_factory=deque)
    passes: deque[list[_Slot]] = field(default_factory=deque)  # These are the batches of the current round.

    def __bool__(self) -> bool:
        return bool(self.entries or self.passes)


class Scheduler:
    """Light and heavy requests wait in lanes of their own, which share the model's time evenly.

    Batch jobs have a third lane. It gets the time that is left, and always a little.

    A lane works in rounds: each of its requests in turn adds a few items, and the plan cuts those into batches.
    """

    def __init__(
        self,
        handler: Steps,
        max_items: int,
        on_reply: Callable[[int, Reply], None],
        on_pass: Callable[[ForwardPass], None],
        focus: Focus = nullcontext,
        launch: Launch | None = None,
    ) -> None:
        """With `launch`, the host prepares the next batch, and finishes the last one, while the device computes."""
        self._launch = launch
        self._in_flight: _Launched | None = None
        self._collected = 0.0  # This is when the last launched batch ended.
        self._handler = handler
        self._max_items = max_items
        self._on_reply = on_reply
        self._on_pass = on_pass
        self._focus = focus
        self._turn_tokens = max(1, handler.costs.token_budget // 2)
        self._entries: dict[int, _ScheduledRequest] = {}
        self._light, self._heavy, self._background = _Lane(), _Lane(), _Lane()
        self._light_lead = 0  # This counts tokens, from when both lanes had work.
        self._background_debt = 0  # Others may compute this many tokens before a batch job's next batch.
        self._computing: list[_ScheduledRequest] = []

    @property
    def busy(self) -> bool:
        return bool(self._light or self._heavy or self._background or self._in_flight)

    @property
    def pass_abandoned(self) -> bool:
        """Says whether every caller of the running batch has left."""
        return all(entry.over for entry in self._computing)

    def submit(self, request_id: int, request: Request) -> None:
        lane = self._background if request.background else self._heavy if request.heavy else self._light
        entry = self._entries[request_id] = _ScheduledRequest(request_id, lane, request.suspect)
        with self._failing_alone(entry):
            items, entry.state = self._handler.prepare(request)
            entry.undrawn = iter(items)
            self._enqueue(entry)

    def cancel(self, request_id: int) -> None:
        if entry := self._entries.pop(request_id, None):
            entry.over = True
            # Its lane may hold the entry for a while.
            entry.state, entry.undrawn, entry.drawn, entry.outputs = None, None, [], []

    def step(self) -> None:
        """Runs the next batch or, if batches are launched, starts it and ends the one before."""
        previous, self._in_flight = self._in_flight, None
        self._next_pass(previous.slots if previous else [])
        if previous:
            self._collect(previous)

    def _next_pass(self, running: list[_Slot]) -> None:
        contested = bool(self._light and self._heavy)
        if not contested:
            self._light_lead = 0
        lane = self._light if self._light and self._light_lead <= 0 else self._heavy
        if self._background and (not lane or self._background_debt <= 0):
            lane = self._background
        if not lane.passes:
            self._plan_round(lane)
        if lane.passes:
            slots = lane.passes.popleft()
            if not self._launched(slots, running):
                self._compute(slots)
            tokens = sum(slot.item.size for slot in slots)
            if lane is self._background:
                self._background_debt = _BACKGROUND_TIME_SHARE * max(1, tokens)
            else:
                self._background_debt -= max(1, tokens) if self._background else 0
                if contested:
                    self._light_lead += tokens if lane is self._light else -tokens

    def _enqueue(self, entry: _ScheduledRequest) -> None:
        if not entry.queued and not entry.over and (entry.undrawn or entry.drawn):
            entry.queued = True
            entry.lane.entries.append(entry)

    def _draw_turn(self, entry: _ScheduledRequest) -> list[_Slot]:
        """Prepares a request's next items. That happens only now, so that it waits with its JPEG, not its tensors."""
        turn, entry.drawn = entry.drawn, []
        tokens = sum(max(1, slot.item.size) for slot in turn)
        while entry.undrawn and not entry.drawn:
            item = next(entry.undrawn, None)
            if item is None:
                entry.undrawn = None
                break
            # One item past the turn is drawn too, so that a request's last turn is known to be its last.
            (turn if tokens < self._turn_tokens else entry.drawn).append(_Slot(entry, len(entry.outputs), item))
            entry.outputs.append(None)
            entry.uncomputed += 1
            entry.reply.tokens += item.size
            tokens += max(1, item.size)
        self._finish_if_whole(entry)
        return turn

    def _plan_round(self, lane: _Lane) -> None:
        slots: list[_Slot] = []
        costs = self._handler.costs
        if lane is self._background:
            budget = max(1, costs.token_budget // _BACKGROUND_PASS_SHARE)
            passes = max(costs.passes_per_round, _BACKGROUND_PASS_SHARE)
            costs = replace(costs, token_budget=budget, passes_per_round=passes)
        room = costs.token_budget * costs.passes_per_round
        while lane.entries and room > 0:
            entry = lane.entries.popleft()
            entry.queued = False
            if entry.over:
                continue
            with self._failing_alone(entry):
                turn = self._draw_turn(entry)
                slots += turn
                room -= sum(max(1, slot.item.size) for slot in turn)
                self._enqueue(entry)
        sizes, keys = [slot.item.size for slot in slots], [slot.key for slot in slots]
        for batch in plan_batches(sizes, keys, costs, self._max_items):
            lane.passes.append([slots[index] for index in batch])

    def _launched(self, slots: list[_Slot], running: list[_Slot]) -> bool:
        """Tries to start a batch on the device. One that fails is computed again by `_compute`, to find the cause."""
        slots = [slot for slot in slots if not slot.entry.over]
        if self._launch and slots and not any(slot.entry.suspect for slot in slots):
            # A fault of the batch that is still running may show only now.
            with suppress(Exception), self._focus(list({slot.entry.id for slot in (*running, *slots)})):
                started = time.perf_counter()
                self._in_flight = _Launched(slots, self._launch([slot.item for slot in slots]), started)
        return self._in_flight is not None

    def _collect(self, launched: _Launched) -> None:
        slots, outputs = launched.slots, None
        with suppress(Exception), self._focus(list({slot.entry.id for slot in slots})):
            outputs = list(zip(slots, launched.wait(), strict=True))
        started, self._collected = max(launched.started, self._collected), time.perf_counter()
        if outputs is None:
            self._compute(slots)
        else:
            self._hand_out(outputs, self._collected - started)

    def _compute(self, slots: list[_Slot]) -> None:
        slots = [slot for slot in slots if not slot.entry.over]
        for outputs, seconds in run_isolating(slots, self._forward, self._fail_all, owner=lambda slot: slot.entry):
            self._hand_out(outputs, seconds)

    def _forward(self, slots: list[_Slot]) -> list[_Computed]:
        slots = [slot for slot in slots if not slot.entry.over]
        self._computing = list(dict.fromkeys(slot.entry for slot in slots))
        if not slots:
            return []
        started = time.perf_counter()
        with self._focus([entry.id for entry in self._computing]):
            outputs = list(zip(slots, self._handler.compute([slot.item for slot in slots]), strict=True))
        return [(outputs, time.perf_counter() - started)]

    def _fail_all(self, slots: list[_Slot], error: Exception) -> list[_Computed]:
        """Fails the one request that the slots belong to."""
        self._fail(slots[0].entry, error)
        return []

    def _hand_out(self, outputs: list[tuple[_Slot, Any]], seconds: float) -> None:
        sizes, entries = [slot.item.size for slot, _ in outputs], dict.fromkeys(slot.entry for slot, _ in outputs)
        padding = max(sizes) * len(sizes) - sum(sizes) if self._handler.costs.pads else 0
        forward = ForwardPass(len(sizes), len(entries), sum(sizes), padding, seconds)
        self._on_pass(forward)
        largest = max((self._take(slot, output) for slot, output in outputs if not slot.entry.over), default=0)
        for entry in entries:
            entry.reply.count(forward, largest)
            if not entry.over:
                with self._failing_alone(entry):
                    self._finish_if_whole(entry)

    def _take(self, slot: _Slot, output: Any) -> int:
        """Stores an output, and returns its size."""
        entry, position, item = slot
        size = 0
        if isinstance(output, Exception):
            self._fail(entry, output)
        elif isinstance(output, Item):
            entry.drawn.append(_Slot(entry, position, output))
            self._enqueue(entry)
        else:
            entry.outputs[position] = output
            entry.uncomputed -= 1
            entry.reply.truncated += item.truncated
            entry.reply.unfinished += item.unfinished
            size = _size(output)
            entry.reply.output_bytes += size
        return size

    def _finish_if_whole(self, entry: _ScheduledRequest) -> None:
        if entry.reply.output_bytes > MAX_RESULT_BYTES:
            raise TooLarge(f"the result would be larger than {MAX_RESULT_BYTES >> 20} MiB; send fewer inputs")
        if not entry.undrawn and not entry.uncomputed:
            entry.reply.result = self._handler.finish(entry.state, entry.outputs)
            self._on_reply(entry.id, entry.reply)
            self.cancel(entry.id)

    @contextmanager
    def _failing_alone(self, entry: _ScheduledRequest) -> Iterator[None]:
        with self._focus([entry.id]):
            try:
                yield
            except Exception as error:
                self._fail(entry, error)

    def _fail(self, entry: _ScheduledRequest, error: Exception) -> None:
        self.cancel(entry.id)
        with self._focus([entry.id]):
            self._on_reply(entry.id, Reply(error=presentable(error)))


def _size(output: Any) -> int:
    """Estimates how many bytes an output holds in arrays and text."""
    if isinstance(output, dict | list):
        return sum(map(_size, output.values() if isinstance(output, dict) else output))
    return len(output) if isinstance(output, str) else getattr(output, "nbytes", 0)
