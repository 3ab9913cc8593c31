"""Takes requests through the generation engine, a step at a time."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tiffin.errors import TooLarge
from tiffin.messages import MAX_RESULT_BYTES, Choice, ForwardPass, Reply
from tiffin.runner.faults import Focus, presentable

if TYPE_CHECKING:
    from tiffin.engines.generation.engine import Engine
    from tiffin.engines.generation.sequence_state import SequenceState


_MAX_MEDIA_BYTES = 512 << 20
_COMPILER_WAIT_SECONDS = 0.002  # The runner looks for new messages this often while a grammar compiles.


@dataclass
class Assignment:
    """What a handler makes of a request for the engine."""

    states: Iterator["SequenceState"]  # They are drawn as there is room for them.
    result: Callable[[list[Choice]], Any] | None = None
    # A stream has this in place of `result`. It makes the event for a piece.
    event: Callable[[Choice], Any] | None = None
    reply: Reply = field(default_factory=Reply)
    background: bool = False
    compiling: Future[Any] | None = None  # No state is drawn until the grammar has compiled.
    on_choice: Callable[[Choice], None] = lambda _: None  # This gets each text of a `result` as soon as it is whole.


@dataclass
class _Generation:
    assignment: Assignment
    # These are in the engine, and the key is their index.
    states: dict[int, "SequenceState"] = field(default_factory=dict)
    choices: dict[int, Choice] = field(default_factory=dict)


class GenerationRequests:
    """Feeds requests to the engine. A stream gets a reply at once, one for each piece, and a last one."""

    def __init__(
        self,
        engine: "Engine",
        on_reply: Callable[[int, Reply], None],
        on_pass: Callable[[ForwardPass], None],
        focus: Focus,
    ) -> None:
        self.engine = engine
        self._on_reply = on_reply
        self._on_pass = on_pass
        self._focus = focus
        self._entries: dict[int, _Generation] = {}
        self._unopened: OrderedDict[int, Assignment] = OrderedDict()
        self._compiling: dict[int, Future[Any]] = {}
        self._media_bytes: dict[int, int] = {}  # Only the requests that have images are listed.

    def submit(self, request_id: int, assignment: Assignment) -> None:
        if assignment.compiling:
            self._compiling[request_id] = assignment.compiling
        self._unopened[request_id] = assignment
        self.open_waiting()

    def open_waiting(self) -> None:
        """Opens waiting requests while there is room, because an image's tensors are far larger than its file."""
        self._compiling = {number: each for number, each in self._compiling.items() if not each.done()}
        while self._unopened and self._has_room():
            request_id = next((each for each in self._unopened if each not in self._compiling), None)
            if request_id is None:
                return
            with self._focus([request_id]):
                self._open(request_id, self._unopened.pop(request_id))

    def delay(self) -> float | None:
        """Returns the seconds until `step` has something to do, or None if there is no work."""
        return 0 if self._compiling else self.engine.delay()

    def _open(self, request_id: int, assignment: Assignment) -> None:
        entry = self._entries[request_id] = _Generation(assignment)
        try:
            self._draw(request_id, entry)
        except Exception as error:
            self._fail(request_id, error)
            return
        if assignment.event:
            reply = assignment.reply
            self._on_reply(request_id, Reply(more=True, tokens=reply.tokens, truncated=reply.truncated))
        self._finish_if_whole(request_id, entry)

    def cancel(self, request_id: int) -> None:
        self._unopened.pop(request_id, None)
        if compiling := self._compiling.pop(request_id, None):
            compiling.cancel()
        self._media_bytes.pop(request_id, None)
        if entry := self._entries.pop(request_id, None):
            for state in entry.states.values():
                self.engine.remove(state)

    def step(self) -> None:
        if self.engine.delay() == 0:
            self._step_engine()
        elif self._compiling:
            with self._focus([*self._compiling]):
                wait(self._compiling.values(), _COMPILER_WAIT_SECONDS, FIRST_COMPLETED)
        self.open_waiting()

    def _step_engine(self) -> None:
        shown: set[Any] = set()

        def show(owners: set[Any]) -> None:
            """Adds to the requests on show, because a device may still be running the step before."""
            if not owners <= shown:
                shown.update(owners, self._compiling)
                focus.enter_context(self._focus([*shown]))

        with ExitStack() as focus:
            outputs, forward, owners = self.engine.step(show)
        if forward.items:  # A step may have run only an image's tower.
            self._on_pass(forward)
        for request_id in self._entries.keys() & owners:
            self._entries[request_id].assignment.reply.count(forward)
        for owner, piece in outputs:
            assert isinstance(owner, int)
            if entry := self._entries.get(owner):
                try:
                    self._take(owner, entry, piece)
                except Exception as error:
                    with self._focus([owner]):
                        self._fail(owner, error)
                else:
                    self._finish_if_whole(owner, entry)

    def _has_room(self) -> bool:
        return sum(self._media_bytes.values()) < _MAX_MEDIA_BYTES

    def _draw(self, request_id: int, entry: _Generation) -> None:
        if request_id in self._media_bytes:
            self._count_media(request_id, entry)
        # It draws one more than can run, so that the engine is never idle between two of them.
        while len(entry.states) <= self.engine.max_running and (self._has_room() or not entry.states):
            if not (state := next(entry.assignment.states, None)):
                return
            entry.states[state.index] = state
            self.engine.add(state, request_id, entry.assignment.background)
            if state.sequence.media:
                self._count_media(request_id, entry)

    def _count_media(self, request_id: int, entry: _Generation) -> None:
        tensors = {id(each): each for state in entry.states.values() for each in state.sequence.media.values()}
        self._media_bytes[request_id] = sum(each.nbytes for each in tensors.values())

    def _take(self, request_id: int, entry: _Generation, piece: Choice | Exception) -> None:
        if isinstance(piece, Exception):
            raise piece
        assignment, reply = entry.assignment, entry.assignment.reply
        reply.output_bytes += piece.nbytes
        reply.output_tokens += len(piece.ids)
        if reply.output_bytes > MAX_RESULT_BYTES:
            raise TooLarge(f"the result would be larger than {MAX_RESULT_BYTES >> 20} MiB; ask for less")
        if assignment.event:
            event = assignment.event(piece)
            self._on_reply(request_id, Reply(event, tokens=reply.tokens, output_tokens=reply.output_tokens, more=True))
        elif (whole := entry.choices.setdefault(piece.index, piece)) is not piece:
            whole.extend(piece)
        if piece.finish:
            reply.unfinished += piece.finish == "length"
            del entry.states[piece.index]
            if not assignment.event:
                assignment.on_choice(entry.choices[piece.index])
            self._draw(request_id, entry)

    def _finish_if_whole(self, request_id: int, entry: _Generation) -> None:
        if entry.states:
            return
        assignment = entry.assignment
        try:
            if assignment.result:
                assignment.reply.result = assignment.result([entry.choices[index] for index in sorted(entry.choices)])
        except Exception as error:
            self._fail(request_id, error)
        else:
            self.cancel(request_id)
            self._on_reply(request_id, assignment.reply)

    def _fail(self, request_id: int, error: Exception) -> None:
        self.cancel(request_id)
        self._on_reply(request_id, Reply(error=presentable(error)))
