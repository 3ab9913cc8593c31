"""Hosts one model: starts its runner when there is work, passes requests to it, and replaces it if it dies."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from tiffin.config.settings import Settings
from tiffin.errors import InternalError, StartupError, TiffinError, Unavailable, one_line
from tiffin.formats.packing import pack
from tiffin.host.backoff import Backoff
from tiffin.host.process import Runner, started
from tiffin.messages import GenerationReport, Reply
from tiffin.runner.wire import Cancel, Fetched, Loaded, LoadFailed, Proceed, Progress, Submit

logger = logging.getLogger(__name__)

_STEADY_SECONDS = 60  # A runner that has lived this long is not in a loop of crashes.
_MAX_UNEXPLAINED_DEATHS = 5


class Unwanted(Exception):
    """Every caller who waited for a model has left before there was room for it."""


class HostOwner(Protocol):
    """What a host needs of its pool."""

    async def make_place(self, host: "Host") -> None: ...

    async def make_room(self, host: "Host") -> None: ...

    def observe(self, host: "Host", progress: Progress) -> None: ...

    def load_failed(self, host: "Host", reason: str) -> None: ...


@dataclass(slots=True)
class PendingRequest:
    """A request that awaits its answer."""

    payload: bytes
    deliver: Callable[[bytes, bool], None]  # It takes a packed Reply, and whether more will follow.
    submitted: bool = False
    turn: int = 0  # This is the turn that the runner's heartbeat showed when this was submitted.
    replies: int = 0  # A stream's first reply says only that it is accepted.
    crashes: int = 0  # This counts the runners that died while they worked on this.
    unexplained_deaths: int = 0


class Host:
    def __init__(
        self, name: str, model: str, settings: Settings, worker: int, owner: HostOwner, stays_loaded: bool
    ) -> None:
        """Workers count from 0. The name of a copy for /pipeline also has its task, and `model` never does."""
        self.name = name
        self.model = model
        self.state: Literal["unloaded", "loading", "loaded", "restarting", "failed"] = "unloaded"
        self.description: dict[str, Any] | None = None  # It outlives an unload.
        self.needs: Fetched | None = None
        self.has_place = False  # The pool has allowed this host to start a process.
        self.has_room = False  # The pool has allowed it to take the memory.
        self.last_used = time.monotonic()
        self._settings = settings
        self._worker = worker
        self._owner = owner
        self._stays_loaded = stays_loaded
        self._requests: dict[int, PendingRequest] = {}
        self._suspects: dict[int, PendingRequest] = {}  # These have been in a crash, and are tried in this order.
        self._describers: list[asyncio.Future[dict[str, Any]]] = []
        self._runner: Runner | None = None
        self._gpu_bytes = 0
        self._tries_triton = False  # This is about the load that is under way.
        self._leaving = False  # It takes no more requests, and ends when it has answered those that it has.
        self._unloaders = 0  # This counts the tasks that wait for it to unload.
        self._left = asyncio.Event()
        self._backoff = Backoff()
        self._failure = ""
        self._life: asyncio.Task[None] | None = None
        if stays_loaded:
            self._wake()

    @property
    def idle(self) -> bool:
        return not self._requests and not self._describers

    @property
    def wanted(self) -> bool:
        return self._stays_loaded or not self.idle

    @property
    def asleep(self) -> bool:
        return self._life is None

    @property
    def computing(self) -> int:
        return len(self._runner.heartbeat.numbers) if self._runner else 0

    def memory(self) -> int:
        """Returns the bytes that the model takes on its device, or is expected to take."""
        if self.needs and self._runner:
            self.needs.expected_bytes = self._gpu_bytes or self._runner.resident_bytes() or self.needs.expected_bytes
        return self.needs.expected_bytes if self.needs else 0

    async def describe(self) -> dict[str, Any]:
        """Returns the model's description, and loads it if it has never been loaded. Raises Unavailable."""
        if self.description:
            return self.description
        if self.state == "failed":
            raise self._refusal()
        self._describers.append(described := asyncio.get_running_loop().create_future())
        self._wake()
        try:
            return await described
        finally:
            self._describers.remove(described)

    def submit(self, requests: dict[int, PendingRequest]) -> None:
        """Takes requests. Each is answered in the end, unless it is withdrawn."""
        self._requests.update(requests)
        if self.state == "failed":
            self._refuse(requests, self._refusal())
        elif requests:
            self._pass_on(requests)
            self._wake()

    def withdraw(self, numbers: Iterable[int]) -> None:
        if found := [number for number in numbers if number in self._requests]:
            if self._runner:
                self._runner.send(Cancel(found))
            # They all leave the line first, or refusing one suspect would submit the next.
            had_suspects = [self._suspects.pop(number) for number in found if number in self._suspects]
            self._refuse(found, Unavailable("the caller has left"))
            if had_suspects:
                self._pass_on(self._requests)

    async def unload(self) -> None:
        """Returns when the memory is free. Requests that come meanwhile wait for the next load.

        If this is cancelled while the model still has work, the model stays, and takes those requests.
        """
        if not self.has_place:
            return
        left, stayed_loaded = self._left, self._stays_loaded
        self._leaving, self._stays_loaded = True, False
        self._unloaders += 1
        try:
            self._end_if_done()
            await left.wait()
        finally:
            self._unloaders -= 1
            is_ending = self._runner and self._is_done()
            if not (left.is_set() or self._unloaders or is_ending):
                self._leaving, self._stays_loaded = False, stayed_loaded
                self._pass_on(self._requests)

    async def close(self) -> None:
        if self._life:
            self._life.cancel()
            await asyncio.wait([self._life])
        self._refuse(self._requests, Unavailable("the server is stopping"))

    def _wake(self) -> None:
        if not self._life:
            self.state, self._life = "loading", asyncio.create_task(self._live())

    async def _live(self) -> None:
        try:
            while self.wanted or self.state == "restarting":
                try:
                    await self._run_runner()
                except Unwanted:
                    self.state = "loading"  # Other callers may have come meanwhile.
                except (StartupError, OSError) as error:
                    self._fail_to_load(one_line(error))
                await asyncio.sleep(self._backoff.seconds_left)
                if self.state == "failed" and self._stays_loaded:
                    self.state = "restarting"
        finally:
            self.state, self._life = "unloaded", None

    async def _run_runner(self) -> None:
        """Runs one runner to its end. Raises StartupError if it does not get as far as serving."""
        try:
            await self._owner.make_place(self)
            async with started(self._settings, self._worker) as runner:
                watchdog = asyncio.create_task(runner.watch(self._settings.timeout, self._requests.__contains__))
                try:
                    if loaded := await self._load(runner):
                        await self._serve(runner)
                finally:
                    watchdog.cancel()
                ended_by_us = self._is_done()
        finally:
            self.has_place = self.has_room = self._leaving = False
            self._left.set()
            self._left = asyncio.Event()
        if not loaded:
            if self._tries_triton and not runner.was_terminated:
                failure = f"the model's process {runner.fate} while it tried the Triton engine"
                self._settings = self._settings.model_copy(update={"tiffin_triton_failure": failure})
            elif not runner.was_terminated:
                raise StartupError(f"while it was loading, the model's process {runner.fate}")
        elif ended_by_us:
            logger.info("Unloaded %s", self.name)
            self.state = "loading"  # Other callers may have come meanwhile.
        else:
            self._recover(runner)

    async def _load(self, runner: Runner) -> bool:
        self._tries_triton = False
        while True:
            match await runner.receive():
                case Fetched() as needs:
                    if not self.description:  # After its first load, a model's memory has been measured.
                        self.needs = needs
                    self._tries_triton = needs.tries_triton
                    await self._owner.make_room(self)
                    runner.send(Proceed())
                case Loaded(description, gpu_bytes):
                    self.description, self._gpu_bytes = description, gpu_bytes
                    # A replacement must load these very weights, whatever the Hub has by then.
                    self._settings = self._settings.model_copy(update={"hf_model_dir": Path(description["model_dir"])})
                    return True
                case LoadFailed(reason):
                    raise StartupError(reason)
                case _:
                    return False

    async def _serve(self, runner: Runner) -> None:
        assert self.description
        self.state, self._runner = "loaded", runner
        self.last_used = since = time.monotonic()
        try:
            for described in self._describers:
                if not described.done():
                    described.set_result(self.description)
            leaving, self._leaving = self._leaving, False
            # It answers these even if it is to leave, or two models could push each other out for ever.
            self._pass_on(self._requests)
            self._leaving = leaving
            self._end_if_done()
            while isinstance(progress := await runner.receive(), Progress):
                self._owner.observe(self, progress)
                for number, reply, more in progress.replies:
                    self._backoff.reset()
                    self._answer(number, reply, more)
        finally:
            self._runner = None
            self.state = "loading" if self._is_done() else "restarting"
            if time.monotonic() >= since + _STEADY_SECONDS:
                self._backoff.reset()
            if self.description["streams"]:
                self._owner.observe(self, Progress(generation=GenerationReport()))

    def _pass_on(self, requests: dict[int, PendingRequest]) -> None:
        if not self._runner:
            return
        cleared = self._cleared({} if self._leaving else requests)
        if due := {number: pending for number, pending in cleared.items() if not pending.submitted}:
            for pending in due.values():
                pending.submitted, pending.replies, pending.turn = True, 0, self._runner.heartbeat.turn
            payloads = {number: pending.payload for number, pending in due.items()}
            self._runner.send(Submit(payloads, frozenset(due.keys() & self._suspects)))

    def _cleared(self, requests: dict[int, PendingRequest]) -> dict[int, PendingRequest]:
        """Suspects are tried one at a time. One that has been in two crashes gets the runner to itself."""
        if not self._suspects:
            return requests
        number, suspect = next(iter(self._suspects.items()))
        others = {each: pending for each, pending in requests.items() if not pending.crashes}
        return {number: suspect} if suspect.crashes > 1 else {number: suspect, **others}

    def _answer(self, number: int, reply: bytes, more: bool = False) -> None:
        if pending := self._requests.get(number) if more else self._requests.pop(number, None):
            pending.replies += 1
            pending.deliver(reply, more)
            self.last_used = time.monotonic()
            if not more and number in self._suspects:
                del self._suspects[number]
                self._pass_on(self._requests)
            self._end_if_done()

    def _refuse(self, numbers: Iterable[int], error: TiffinError) -> None:
        reply = pack(Reply(error=error))
        for number in list(numbers):
            self._answer(number, reply)

    def _is_done(self) -> bool:
        return self._leaving and not self._suspects and not any(each.submitted for each in self._requests.values())

    def _end_if_done(self) -> None:
        if self._runner and self._is_done():
            self.memory()  # The measurement is kept for the next load.
            self._runner.kill()

    def _recover(self, runner: Runner) -> None:
        """Tries the dead runner's requests again, unless one is the sure cause or that could repeat a side effect."""
        assert self.description
        runs_once = self.description["custom_code"] and self.description["batch_sharing"] == "none"
        pause = self._backoff.begin_pause(least=0)
        logger.error("The runner of %s %s; starting another in %g s", self.name, runner.fate, pause)
        blamed = set(runner.heartbeat.numbers)
        # Between two pieces of work it shows no request, though it may hold an answer that it has not sent.
        in_doubt = not blamed or runner.lost_replies
        for number, pending in list(self._requests.items()):
            if not pending.submitted:
                continue
            pending.unexplained_deaths += not blamed
            if pending.replies > 1:
                self._refuse([number], Unavailable("the model's process died in the middle of this stream"))
            elif runs_once and (number in blamed or (in_doubt and pending.turn != runner.heartbeat.turn)):
                reason = f"the model's process died, and its custom code is not called twice: it {runner.fate}"
                self._refuse([number], InternalError(reason))
            elif (pending.crashes and blamed == {number}) or pending.unexplained_deaths >= _MAX_UNEXPLAINED_DEATHS:
                reason = f"the model's process died each time that this was tried: it {runner.fate}"
                self._refuse([number], InternalError(reason))  # A 503 would invite the caller to crash it again.
            pending.submitted = False
            pending.crashes += number in blamed
        suspects = [(number, pending) for number, pending in self._requests.items() if pending.crashes]
        # The small ones go first, so that a sentence does not wait for a long list.
        self._suspects = dict(sorted(suspects, key=lambda item: (-item[1].crashes, len(item[1].payload))))

    def _fail_to_load(self, reason: str) -> None:
        self.state, self._failure = "failed", reason
        self._backoff.begin_pause(least=2)
        self._owner.load_failed(self, reason)
        self._refuse(self._requests, self._refusal())
        for described in self._describers:
            if not described.done():
                described.set_exception(self._refusal())

    def _refusal(self) -> Unavailable:
        return Unavailable(f"the model could not be loaded: {self._failure}", self._backoff.seconds_left)
