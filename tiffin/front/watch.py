"""Keeps the model service's last known status, so that a health probe never waits for it."""

import asyncio
import json
import logging
import shlex
from typing import Any, Literal
from urllib.parse import urlencode

from tiffin.errors import Unavailable
from tiffin.front.calls import ModelService
from tiffin.messages import Status

logger = logging.getLogger(__name__)

_STATUS_TIMEOUT_SECONDS = 10


class Watch:
    def __init__(self, model: ModelService, own_url: str | None) -> None:
        self._model = model
        self._own_url = own_url
        self.status: Status | None = None
        self.state: Literal["loading", "ready", "unavailable"] = "loading"
        self.described: dict[str, Any] = {}
        self._poller = asyncio.create_task(self._poll())

    async def known_status(self) -> Status:
        return self.status or await self._ask()

    async def description(self) -> dict[str, Any]:
        """The loaded model's, which says how to read a body. It waits for a model that is loading."""
        self.described = self.described or await self._model.call("describe")
        if not self.described:
            raise Unavailable("the model could not be loaded")
        return self.described

    def stop(self) -> None:
        self._poller.cancel()

    async def _ask(self) -> Status:
        try:
            async with asyncio.timeout(_STATUS_TIMEOUT_SECONDS):
                status = Status(**await self._model.call("status"))
        except TimeoutError:
            raise Unavailable("the model service does not answer") from None
        self.status = status
        self.described = status.loaded or self.described
        return status

    async def _poll(self) -> None:
        while True:
            try:
                status = await self._ask()
            except Exception as error:
                logger.debug("No status from the model service: %r", error)
                self.state = "unavailable" if self.status else "loading"
            else:
                if status.loaded and self.state != "ready" and self._own_url:
                    self._announce(status)
                self.state = "ready" if status.loaded else "loading"
            await asyncio.sleep(1 if self.state == "ready" else 0.1)

    def _announce(self, status: Status) -> None:
        loaded = status.loaded or {}
        example, url = loaded["example"], self._own_url
        body = f"-H 'Content-Type: application/json' -d {shlex.quote(json.dumps(example))}"
        if isinstance(example["inputs"], str) and example["inputs"].startswith("@"):  # stands for a file
            body = f"--data-binary {example['inputs']}"
            if "parameters" in example:
                url = shlex.quote(f"{url}/?{urlencode(example['parameters'])}")
        logger.info(
            "Ready: %s as %s, with %s on %s. Try:\n\n  curl %s %s\n",
            status.model_id,
            loaded["task"],
            loaded["engine"],
            loaded["device"],
            url,
            body,
        )
