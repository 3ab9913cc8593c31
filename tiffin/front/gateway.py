"""Holds what the routes share: admission, the model service's status, and a client for each model."""

import re
from typing import Literal

from tiffin.config.settings import Settings
from tiffin.errors import NotFound, quoted
from tiffin.front.admission import Admission
from tiffin.front.client.model_client import ModelClient
from tiffin.front.client.status_poller import StatusPoller
from tiffin.front.client.transport import ModelService
from tiffin.front.siblings import FROZEN, REFUSING, Siblings
from tiffin.messages import Readiness, Target
from tiffin.metrics import queue_histogram

_MAX_TASK_CLIENTS = 64


class Gateway:
    def __init__(
        self, model: ModelService, settings: Settings, own_url: str | None = None, siblings: Siblings | None = None
    ) -> None:
        self.model = model
        self.settings = settings
        self.siblings = siblings or Siblings()
        self.poller = StatusPoller(model, own_url, bool(settings.api_key), self.publish_guards)
        self.admission = Admission(settings, self.siblings)
        self.queue_seconds = queue_histogram()
        self.default = ModelClient(model, self.poller, Target(), settings)
        self._clients = {Target(): self.default}

    @property
    def state(self) -> Readiness | Literal["stopping"]:
        return "stopping" if self.admission.stopping else self.poller.state

    @property
    def clients(self) -> list[ModelClient]:
        return list(self._clients.values())

    def publish_guards(self) -> None:
        """Shares the state of this worker's latency guards, because any front worker may be scraped."""
        guards = [client.guard for client in self.clients]
        self.siblings.put(FROZEN, any(guard.frozen for guard in guards))
        self.siblings.put(REFUSING, not all(guard.accepting for guard in guards))

    async def find_model(self, name: str) -> str:
        """Returns the model's name as it is listed. A folder's first slash may have been lost in a URL's path."""
        status = await self.poller.known_status()
        names = status.listed or [status.model_id]
        for candidate in (name, "/" + name):
            if candidate in names:
                return candidate
        raise NotFound(f"there is no model {quoted(name, 100)} here; this server has {', '.join(names)}")

    async def client_for(self, name: str) -> ModelClient:
        name = await self.find_model(name)
        return self._client(Target("" if name == (await self.poller.known_status()).model_id else name))

    def client_for_task(self, own: ModelClient, task: str) -> ModelClient:
        """Returns the client for another copy of the same model, which runs the task."""
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", task):
            raise NotFound(f"there is no task {quoted(task)}")
        if len(copies := [target for target in self._clients if target.task]) >= _MAX_TASK_CLIENTS:
            del self._clients[copies[0]]
        return self._client(Target(own.target.model, task))

    async def close(self) -> None:
        self.poller.stop()
        await self.model.close()

    def _client(self, target: Target) -> ModelClient:
        if target not in self._clients:
            self._clients[target] = ModelClient(self.model, self.poller, target, self.settings)
        return self._clients[target]
