"""Holds what the routes share: admission, the model service's status, and a client for each model."""

import asyncio
import re
from collections.abc import Collection, Iterable, Mapping
from contextvars import ContextVar
from typing import Literal, NamedTuple

from tiffin.config.settings import Settings
from tiffin.errors import BadInput, NotFound, quoted
from tiffin.front.admission import Admission
from tiffin.front.client.model_client import ModelClient
from tiffin.front.client.status_poller import StatusPoller
from tiffin.front.client.transport import ModelService
from tiffin.front.siblings import FROZEN, REFUSING, Siblings
from tiffin.messages import Readiness, Status, Target
from tiffin.metrics import front_metrics

_MAX_TASK_CLIENTS = 64


class Pin(NamedTuple):
    """Holds requests to the model of their path, or to the very models that accepted their batch."""

    client: ModelClient  # This answers a request that names no model.
    named: Mapping[str, ModelClient] | None = None  # With these, a request may name one of them and no other.


pin: ContextVar[Pin | None] = ContextVar("pin", default=None)


class Gateway:
    def __init__(
        self, model: ModelService, settings: Settings, own_url: str | None = None, siblings: Siblings | None = None
    ) -> None:
        self.model = model
        self.settings = settings
        self.siblings = siblings or Siblings()
        self.poller = StatusPoller(model, own_url, bool(settings.api_key), self.publish_guards, self._follow)
        self.admission = Admission(settings, self.siblings)
        self.metrics = front_metrics()
        self.default = ModelClient(model, self.poller, Target(), settings, "", "")
        self._clients = {Target(): self.default}
        self._listing: tuple[str, dict[str, str]] | None = None

    @property
    def state(self) -> Readiness | Literal["stopping"]:
        return "stopping" if self.admission.stopping else self.poller.state

    @property
    def pinned_state(self) -> Readiness | Literal["stopping"]:
        """Returns the state of the model in the request's path, or else the server's. An unloaded model is ready."""
        pinned, status = pin.get(), self.poller.status
        if not (pinned and status and status.listed and self.poller.is_reachable) or self.admission.stopping:
            return self.state
        if pinned.client.name == status.model_id and status.state != "ready":
            return status.state
        state = status.listed.get(pinned.client.name, "failed")
        return "unavailable" if state == "failed" else "loading" if state == "restarting" else "ready"

    @property
    def own_client(self) -> ModelClient:
        """Returns the client of the model that the request is pinned to, or else the default's."""
        return pinned.client if (pinned := pin.get()) else self.default

    @property
    def clients(self) -> list[ModelClient]:
        return list(self._clients.values())

    def publish_guards(self) -> None:
        """Shares the state of this worker's latency guards, because any front worker may be scraped."""
        guards = [client.guard for client in self.clients]
        self.siblings.put(FROZEN, any(guard.frozen for guard in guards))
        self.siblings.put(REFUSING, not all(guard.accepting for guard in guards))

    async def visible_names(self) -> list[str]:
        """Under a model's path, the server shows only that model."""
        return [pinned.client.name] if (pinned := pin.get()) else (await self.poller.known_status()).names

    async def find_model(self, name: str) -> str:
        """Returns the model's name as it is listed."""
        if pinned := pin.get():
            if not listed_as(name, [pinned.client.name]):
                raise NotFound(other_than_pinned(pinned.client.name, quoted(name, 100)))
            return pinned.client.name
        status = await self.poller.known_status()
        if status.keys and not listed_as(name, status.names):  # It may have been added since the last poll.
            status = await self.poller.fresh_status()
        if found := listed_as(name, status.names):
            return found
        raise no_such_model(name, status.names)

    async def client_for(self, name: str) -> ModelClient:
        found = await self.find_model(name)
        return self.own_client if pin.get() else self.client_of(found)

    def client_of(self, name: str) -> ModelClient:
        """Takes a name that the last status lists."""
        status = self.poller.status
        assert status
        if name == status.model_id:
            return self.default
        if (target := Target(name)) not in self._clients:
            self._clients[target] = ModelClient(self.model, self.poller, target, self.settings, name, status.key(name))
        return self._clients[target]

    async def client_that_answers(self, tasks: Collection[str]) -> ModelClient:
        """Returns the default model if it answers any of the tasks, or else the only model that does.

        A default whose tasks are not known keeps the request, since another model's vectors would pass for its own.
        If no model can answer, the default says why.
        """
        status = await self.poller.known_status()
        default, *others = map(self.client_of, status.names)
        if not tasks or not others or (own := await default.tasks()) is None or set(own) & set(tasks):
            return default
        found = await asyncio.gather(*(each.tasks() for each in others))
        able = [client for client, own in zip(others, found, strict=True) if set(own or ()) & set(tasks)]
        if len(able) > 1:
            raise BadInput(
                f"the request names no model, and several can answer it ({', '.join(each.name for each in able)}); "
                'name one in "model", or put /models/NAME before the path'
            )
        return able[0] if able else default

    def client_for_task(self, own: ModelClient, task: str) -> ModelClient:
        """Returns the client for another copy of the same model, which runs the task."""
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", task):
            raise NotFound(f"there is no task {quoted(task)}")
        if len(copies := [target for target in self._clients if target.task]) >= _MAX_TASK_CLIENTS:
            del self._clients[copies[0]]
        target = Target(own.target.model, task)
        if (client := self._clients.get(target)) and client.key == own.key:
            return client
        client = self._clients[target] = ModelClient(self.model, self.poller, target, self.settings, own.name, own.key)
        return client

    async def close(self) -> None:
        self.poller.stop()
        await self.model.close()

    def _follow(self, status: Status) -> None:
        """Drops the clients of models that a reload has replaced. A request that holds one goes on with it."""
        if self._listing == (status.model_id, status.keys):
            return
        self._listing, name = (status.model_id, status.keys), status.model_id
        self.default.name = self.default.name or name
        if self.default.key != (key := status.keys.get(name, "")):
            self.default = ModelClient(self.model, self.poller, Target(), self.settings, name, key)
        kept = {
            target: client
            for target, client in self._clients.items()
            if target.model and target.model != name and client.key == status.key(client.name)
        }
        self._clients = {Target(): self.default, **kept}


def listed_as(name: str, names: Collection[str]) -> str | None:
    """Returns the name as it is listed. A folder's first slash may have been lost in a URL's path."""
    return next((candidate for candidate in (name, "/" + name) if candidate in names), None)


def other_than_pinned(pinned: str, named: str) -> str:
    return f"the path is for the model {pinned}, and the request names {named}"


def no_such_model(name: str, names: Iterable[str]) -> NotFound:
    return NotFound(f"there is no model {quoted(name, 100)} here; this server has {', '.join(names)}")
