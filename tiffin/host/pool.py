"""Decides which of a model worker's models are loaded, and which must make room. It has the service's APIs."""

import asyncio
import logging
import time
from collections import OrderedDict, defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from tiffin.config.catalog import (
    CatalogEntry,
    DispatchedRequest,
    answered_tasks,
    catalog_entries,
    catalog_file,
    has_main_model,
)
from tiffin.config.settings import Settings
from tiffin.config.watched_file import WatchedFile
from tiffin.errors import Unavailable
from tiffin.formats.packing import pack
from tiffin.host.host import Host, PendingRequest, Unwanted
from tiffin.host.survey import Survey
from tiffin.messages import LENGTH, PackedRequest, Readiness, Reply, Status, Target
from tiffin.runner.wire import Progress

logger = logging.getLogger(__name__)

MAX_TASK_COPIES = 3

_DEFAULT_MEMORY_SHARE = 0.8
_RETIRE_SECONDS = 2  # Requests that a front accepted before a reload may still be on their way.
_MAX_WITHDRAWN = 16384
_WANTED_CHECK_SECONDS = 0.05
_LEFT = pack(Reply(error=Unavailable("the caller has left")))


class Pool:
    def __init__(
        self,
        settings: Settings,
        worker: int,
        observe: Callable[[Progress, str, Host], None],
        give_up: Callable[[str], None],
        unattended: bool = True,
    ) -> None:
        """`give_up` is told why the main model cannot be loaded. A pool that is `unattended` keeps trying to reload."""
        self._settings = settings
        self._worker = worker
        self._observe = observe
        self._give_up = give_up
        self._unattended = unattended
        self._catalog: dict[str, CatalogEntry] = {}  # It has today's models by name, the default first.
        self._entries: dict[str, CatalogEntry] = {}  # It has them by key, with those that a reload has replaced.
        self._hosts: dict[Target, Host] = {}  # A target's model is a key here.
        self._survey = Survey()
        # A lock is fair, so models load in the order of their requests.
        self._place, self._room = asyncio.Lock(), asyncio.Lock()
        self._withdrawn: OrderedDict[int, None] = OrderedDict()  # These requests may still wait in the dispatcher.
        self._eager = has_main_model(settings) and not settings.unload_idle
        self._file = None
        if path := catalog_file(settings):
            parse = partial(catalog_entries, settings)
            self._file = WatchedFile("TIFFIN_MODELS", path, parse, self._adopt, settings.tiffin_run_dir)
        else:
            self._adopt(catalog_entries(settings))
        if self._eager:
            name, key, own = self._default
            self._hosts[Target(key)] = Host(name, name, own, worker, self, stays_loaded=True)
        self._chores = [asyncio.create_task(self._keep_tidy())]
        if self._file and unattended:  # An offline job keeps the models that it began with.
            self._chores.append(asyncio.create_task(self._file.watch(leads=worker == 0)))

    async def status(self) -> dict[str, Any]:
        if self._file:  # Otherwise a front would get the old list from one worker after the new one from another.
            self._file.catch_up()
        name, _, own = self._default
        device = (self._main.description or {}).get("device")
        status = Status(name, own.workers, own.max_batch_size(device), own.tiffin_max_wait_ms)
        status.state, status.loaded = self._readiness(), self._main.description
        status.computing = sum(host.computing for host in self._hosts.values())
        if self._settings.tiffin_models:
            status.listed = {name: self._host(each.key, "").state for name, each in self._catalog.items()}
            status.keys = {name: each.key for name, each in self._catalog.items() if each.key != name}
        return asdict(status)

    async def describe(self, model: str = "", task: str = "") -> dict[str, Any]:
        """Returns the model's description, or why it cannot be loaded."""
        try:
            return await self._host(model, task).describe()
        except Unavailable as error:
            return {"failure": (str(error), error.retry_after)}

    async def tasks(self, model: str) -> list[str] | None:
        """Returns the tasks that the model answers, or None if they cannot be told. It starts no load."""
        try:
            asked, host = self.entry(model), self._host(model, "")
            if host.description or (host is self._main and self._eager):
                return answered_tasks(await host.describe())
        except Unavailable:
            return None
        entries = (asked, *list(self._catalog.values())[self._eager :])
        unloaded = {each.key: each.settings for each in entries if not self._host(each.key, "").description}
        return await self._survey.tasks(asked.key, unloaded)

    def entry(self, model: str) -> CatalogEntry:
        """Takes a key, a name, or "" for the default. Raises Unavailable if only another replica has it yet."""
        if not model:
            return self._default
        if self._file and model not in self._entries:
            self._file.catch_up()
        if entry := self._entries.get(model) or self._catalog.get(model):
            return entry
        raise Unavailable("this replica of the model service has another version of TIFFIN_MODELS")

    async def predict(self, requests: Sequence[DispatchedRequest], model: str = "", task: str = "") -> list[bytes]:
        """Returns a packed Reply for each request."""
        loop = asyncio.get_running_loop()
        replies: dict[int, asyncio.Future[bytes]] = {request[0]: loop.create_future() for request in requests}
        by_model: dict[str, dict[int, PendingRequest]] = defaultdict(dict)
        for request in requests:
            if (number := request[0]) in self._withdrawn:
                replies[number].set_result(_LEFT)
            else:
                pending = PendingRequest(request[2], partial(_settle, replies[number]))
                by_model[request[3] if len(request) == 4 else model][number] = pending
        hosts = [(self._submit(each, key, task), each) for key, each in by_model.items()]
        try:
            return [await reply for reply in replies.values()]
        finally:
            for host, each in hosts:
                if host:
                    host.withdraw(each)

    predict_heavy = predict

    async def stream(self, request: PackedRequest, model: str = "", task: str = "") -> AsyncGenerator[bytes, None]:
        """Yields packed Replies, each after its length. They queue here, so a slow reader never holds up the runner."""
        (number, _, payload), more = request, True
        replies: asyncio.Queue[tuple[bytes, bool]] = asyncio.Queue()
        host = self._submit({number: PendingRequest(payload, lambda *reply: replies.put_nowait(reply))}, model, task)
        try:
            while more:
                arrived = [await replies.get(), *(replies.get_nowait() for _ in range(replies.qsize()))]
                more = arrived[-1][1]
                yield b"".join(LENGTH.pack(len(reply)) + reply for reply, _ in arrived)
        finally:
            if host:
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
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(self._survey.close(), *(host.close() for host in self._hosts.values()))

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
        self._observe(progress, host.model, host)

    def load_failed(self, host: Host, reason: str) -> None:
        if host is self._main and self._eager and not (host.description and self._unattended):
            self._give_up(reason)
        else:
            logger.error("%s could not be loaded: %s", host.name, reason)

    @property
    def _main(self) -> Host:
        return self._host("", "")

    def _adopt(self, entries: list[CatalogEntry]) -> None:
        """Takes a new list. A model that it replaces still answers the requests that were accepted for it."""
        for entry in entries:
            if entry.key in self._entries and self._is_retired(entry.key):  # Its files may have changed meanwhile.
                self._survey.forget(entry.key)
                if (host := self._hosts.get(Target(entry.key))) and host.asleep:
                    del self._hosts[Target(entry.key)]
        self._default = entries[0]
        self._catalog = {entry.name: entry for entry in entries}
        self._entries |= {entry.key: entry for entry in entries}

    def _is_retired(self, key: str) -> bool:
        current = self._catalog.get(self._entries[key].name)
        return not current or current.key != key

    def _submit(self, requests: dict[int, PendingRequest], model: str, task: str) -> Host | None:
        try:
            host = self._host(model, task)
        except Unavailable as error:
            for pending in requests.values():
                pending.deliver(pack(Reply(error=error)), False)
            return None
        host.submit(requests)
        return host

    def _host(self, model: str, task: str) -> Host:
        name, key, settings = self.entry(model)
        if (target := Target(key, task)) not in self._hosts:
            if task:
                settings = settings.model_copy(update={"hf_task": task})
                if own := self._host(key, "").description:
                    settings = settings.model_copy(update={"hf_model_dir": Path(own["model_dir"])})
            title = f"{name} as {task}" if task else name
            self._hosts[target] = Host(title, name, settings, self._worker, self, stays_loaded=False)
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
                unused = time.monotonic() - host.last_used
                is_due = settings.unload_idle and unused > settings.idle_timeout
                is_due |= unused > _RETIRE_SECONDS and self._is_retired(target.model)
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
