"""Decides which of a model worker's models are loaded, and which must make room. It has the service's APIs."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from tiffin.config.catalog import has_main_model, read_catalog
from tiffin.config.settings import Settings
from tiffin.errors import Unavailable
from tiffin.formats.packing import pack
from tiffin.host.host import Host, PendingRequest, Unwanted
from tiffin.messages import LENGTH, PackedRequest, Readiness, Reply, Status, Target
from tiffin.runner.wire import Progress

logger = logging.getLogger(__name__)

MAX_TASK_COPIES = 3

_DEFAULT_MEMORY_SHARE = 0.8
_MAX_WITHDRAWN = 16384
_WANTED_CHECK_SECONDS = 0.05
_LEFT = pack(Reply(error=Unavailable("the caller has left")))


class Pool:
    def __init__(
        self,
        settings: Settings,
        worker: int,
        observe: Callable[[Progress, str], None],
        give_up: Callable[[str], None],
        unattended: bool = True,
    ) -> None:
        """`give_up` is told why the main model cannot be loaded. A pool that is `unattended` keeps trying to reload."""
        self._settings = settings
        self._worker = worker
        self._observe = observe
        self._give_up = give_up
        self._unattended = unattended
        self._catalog = read_catalog(settings)
        self._default = next(iter(self._catalog))
        self._hosts: dict[Target, Host] = {}
        # A lock is fair, so models load in the order of their requests.
        self._place, self._room = asyncio.Lock(), asyncio.Lock()
        self._withdrawn: OrderedDict[int, None] = OrderedDict()  # These requests may still wait in the dispatcher.
        self._eager = has_main_model(settings) and not settings.unload_idle
        self._main = Host(self._default, self._catalog[self._default], worker, self, stays_loaded=self._eager)
        self._hosts[Target(self._default)] = self._main
        self._tidier = asyncio.create_task(self._keep_tidy())

    async def status(self) -> dict[str, Any]:
        own = self._catalog[self._default]
        device = (self._main.description or {}).get("device")
        status = Status(self._default, own.workers, own.max_batch_size(device), own.tiffin_max_wait_ms)
        status.state, status.loaded = self._readiness(), self._main.description
        status.computing = sum(host.computing for host in self._hosts.values())
        if self._settings.tiffin_models:
            status.listed = {name: self._host(name, "").state for name in self._catalog}
        return asdict(status)

    async def describe(self, model: str = "", task: str = "") -> dict[str, Any]:
        """Returns the model's description, or why it cannot be loaded."""
        try:
            return await self._host(model, task).describe()
        except Unavailable as error:
            return {"failure": (str(error), error.retry_after)}

    async def predict(self, requests: list[PackedRequest], model: str = "", task: str = "") -> list[bytes]:
        """Returns a packed Reply for each request."""
        host, loop = self._host(model, task), asyncio.get_running_loop()
        replies: dict[int, asyncio.Future[bytes]] = {number: loop.create_future() for number, _, _ in requests}
        pending = {}
        for number, _, payload in requests:
            if number in self._withdrawn:
                replies[number].set_result(_LEFT)
            else:
                pending[number] = PendingRequest(payload, partial(_settle, replies[number]))
        host.submit(pending)
        try:
            return [await reply for reply in replies.values()]
        finally:
            host.withdraw(pending)

    predict_heavy = predict

    async def stream(self, request: PackedRequest, model: str = "", task: str = "") -> AsyncGenerator[bytes, None]:
        """Yields packed Replies, each after its length. They queue here, so a slow reader never holds up the runner."""
        host, (number, _, payload), more = self._host(model, task), request, True
        replies: asyncio.Queue[tuple[bytes, bool]] = asyncio.Queue()
        host.submit({number: PendingRequest(payload, lambda *reply: replies.put_nowait(reply))})
        try:
            while more:
                arrived = [await replies.get(), *(replies.get_nowait() for _ in range(replies.qsize()))]
                more = arrived[-1][1]
                yield b"".join(LENGTH.pack(len(reply)) + reply for reply, _ in arrived)
        finally:
            host.withdraw([number])

    async def withdraw(self, numbers: list[int]) -> int:
        """Drops requests whose callers have left a batch that others still wait for."""
        self._withdrawn |= dict.fromkeys(numbers)
        while len(self._withdrawn) > _MAX_WITHDRAWN:
            self._withdrawn.popitem(last=False)
        for host in self._hosts.values():
            host.withdraw(numbers)
        return len(numbers)

    async def close(self) -> None:
        self._tidier.cancel()
        await asyncio.gather(*(host.close() for host in self._hosts.values()))

    # The hosts call the methods below.

    async def make_place(self, host: Host) -> None:
        """Limits the copies for /pipeline before another starts, because callers choose their tasks."""

        def copies() -> list[Host]:
            return [each for target, each in self._hosts.items() if target.task and (each.has_place or each is host)]

        if host in copies():
            async with self._place:
                while len(copies()) > MAX_TASK_COPIES:
                    await _push_out(_least_needed(each for each in copies() if each is not host), host)
        host.has_place = True

    async def make_room(self, host: Host) -> None:
        async with self._room:
            while crowd := self._crowd(host):
                await _push_out(_least_needed(crowd), host)
            host.has_room = True

    def observe(self, host: Host, progress: Progress) -> None:
        self._observe(progress, host.name)

    def load_failed(self, host: Host, reason: str) -> None:
        if host is self._main and self._eager and not (host.description and self._unattended):
            self._give_up(reason)
        else:
            logger.error("%s could not be loaded: %s", host.name, reason)

    def _host(self, model: str, task: str) -> Host:
        target = Target(model or self._default, task)
        if target not in self._hosts:
            name, settings = target.model, self._catalog[target.model]
            if task:
                name, settings = f"{name} as {task}", settings.model_copy(update={"hf_task": task})
                if own := self._host(model, "").description:
                    settings = settings.model_copy(update={"hf_model_dir": Path(own["model_dir"])})
            self._hosts[target] = Host(name, settings, self._worker, self, stays_loaded=False)
        return self._hosts[target]

    def _readiness(self) -> Readiness:
        """A model that loads on demand counts as ready, and one of TIFFIN_MODELS does not speak for the others."""
        state = self._main.state if has_main_model(self._settings) else "loaded"
        if state == "failed":
            return "unavailable"
        return "loading" if state == "restarting" or (self._eager and not self._main.description) else "ready"

    def _crowd(self, host: Host) -> list[Host]:
        """Returns the loaded models, if one must go to make room. A model that is larger than the budget runs alone."""
        assert host.needs
        others = (other for other in self._hosts.values() if other.has_room and other is not host)
        sharers = [other for other in others if other.needs and other.needs.device == host.needs.device]
        megabytes = self._settings.tiffin_memory_mb
        budget = megabytes * 2**20 if megabytes else _DEFAULT_MEMORY_SHARE * host.needs.device_bytes
        return sharers if sum(each.memory() for each in (host, *sharers)) > budget / self._settings.workers else []

    async def _keep_tidy(self) -> None:
        settings = self._settings
        while True:
            await asyncio.sleep(min(1, max(0.05, settings.idle_timeout / 4)))
            for target, host in list(self._hosts.items()):
                if target.task and host.asleep:  # Callers choose these names, so they must not pile up.
                    del self._hosts[target]
                is_due = settings.unload_idle and time.monotonic() > host.last_used + settings.idle_timeout
                if is_due and host.idle and host.state == "loaded":
                    await host.unload()
            loaded = [host for host in self._hosts.values() if host.state == "loaded"]
            if len(loaded) > 1:  # The estimate may have been low, and caches grow.
                newest = max(loaded, key=lambda host: host.last_used)
                if idle := [host for host in self._crowd(newest) if host.idle and host.state == "loaded"]:
                    await _least_needed(idle).unload()


async def _push_out(resident: Host, newcomer: Host) -> None:
    """Unloads the resident. Raises Unwanted if the newcomer's callers leave first, so that the resident can go on."""
    unloading = asyncio.create_task(resident.unload())  # If the task is cancelled at once, it never begins.
    try:
        while not unloading.done():
            if not newcomer.wanted:
                raise Unwanted
            await asyncio.wait([unloading], timeout=_WANTED_CHECK_SECONDS)
    finally:
        unloading.cancel()


def _least_needed(hosts: Iterable[Host]) -> Host:
    return min(hosts, key=lambda host: (not host.idle, host.last_used))


def _settle(future: asyncio.Future[bytes], reply: bytes, _more: bool) -> None:
    if not future.done():
        future.set_result(reply)
