"""Keeps the model service's last known status, so that a health probe never waits for it."""

import asyncio
import ipaddress
import json
import logging
import shlex
from collections.abc import Callable
from urllib.parse import urlencode

import psutil

from tiffin.errors import Unavailable
from tiffin.front.client.transport import ModelService
from tiffin.messages import Readiness, Status

logger = logging.getLogger(__name__)

_STATUS_TIMEOUT_SECONDS = 10


class StatusPoller:
    def __init__(
        self,
        model: ModelService,
        own_url: str | None,
        has_key: bool,
        on_poll: Callable[[], None],
        on_status: Callable[[Status], None],
    ) -> None:
        self._model = model
        self._own_url = own_url
        self._has_key = has_key
        self._on_poll = on_poll
        self._on_status = on_status
        self.is_reachable = False
        self.status: Status | None = None
        self.state: Readiness = "loading"
        self._poller = asyncio.create_task(self._poll())

    async def known_status(self) -> Status:
        return self.status or await self.fresh_status()

    def stop(self) -> None:
        self._poller.cancel()

    async def fresh_status(self) -> Status:
        try:
            async with asyncio.timeout(_STATUS_TIMEOUT_SECONDS):
                status = Status(**await self._model.call("status"))
        except TimeoutError:
            raise Unavailable("the model service does not answer") from None
        self.status, self.is_reachable = status, True
        self._on_status(status)
        return status

    async def _poll(self) -> None:
        while True:
            try:
                status = await self.fresh_status()
            except Exception as error:
                logger.debug("No status from the model service: %r", error)
                self.is_reachable = False
                self.state = "unavailable" if self.status else "loading"
            else:
                if status.state == "ready" and self.state != "ready" and self._own_url:
                    self._announce(status)
                self.state = status.state
            self._on_poll()
            await asyncio.sleep(0.25 if self.state == "ready" else 0.1)

    def _reach(self) -> str:
        """Says who can reach the server. It asks the socket, because the command line outranks every setting."""
        hosts = [each.laddr.ip for each in psutil.Process().net_connections("tcp") if each.status == "LISTEN"]
        if not hosts:  # Another server has mounted us.
            return ""
        if ipaddress.ip_address(hosts[0]).is_loopback:
            needs = "--host 0.0.0.0" if self._has_key else "TIFFIN_API_KEY and --host 0.0.0.0"
            return f"It listens on {hosts[0]}, for this machine only; to open it, set {needs}."
        return (
            f"It listens on {hosts[0]}, for {'callers with the key' if self._has_key else 'anyone who can reach it'}."
        )

    def _announce(self, status: Status) -> None:
        if not (loaded := status.loaded):
            names = ", ".join(status.names)
            logger.info("Ready: %s, loaded by the first request. %s Open %s/ui", names, self._reach(), self._own_url)
            return
        example, url = loaded["example"], self._own_url
        body = f"-H 'Content-Type: application/json' -d {shlex.quote(json.dumps(example))}"
        if loaded["medium"]:
            body = f"--data-binary {example['inputs']}"
            if "parameters" in example:
                url = shlex.quote(f"{url}/?{urlencode(example['parameters'])}")
        if self._has_key:
            body = f'-H "Authorization: Bearer $TIFFIN_API_KEY" {body}'
        logger.info(
            "Ready: %s as %s, with %s on %s. %s Open %s/ui, or try:\n\n  curl %s %s\n",
            status.model_id,
            loaded["task"],
            loaded["engine"],
            loaded["device"],
            self._reach(),
            self._own_url,
            url,
            body,
        )
