"""Learns the tasks of models that have not been loaded, so that a request that names no model can find one."""

import asyncio
import json
import logging
import pickle
import socket
import subprocess
import time
from contextlib import suppress

from tiffin.config.settings import Settings
from tiffin.system import child

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 30
_RETRY_SECONDS = 30


class Survey:
    def __init__(self) -> None:
        self._found: dict[str, asyncio.Future[list[str] | None]] = {}
        self._retry_at: dict[str, float] = {}  # These models' tasks could not be told.
        self._reasons: dict[str, str] = {}
        self._running: set[asyncio.Task[None]] = set()

    async def tasks(self, key: str, unloaded: dict[str, Settings]) -> list[str] | None:
        """Returns one model's tasks, or None if they cannot be told. The others are surveyed in the same process.

        Only a model's first survey is waited for, so a broken one does not delay requests again.
        """
        now, loop = time.monotonic(), asyncio.get_running_loop()
        due = {
            each: x for each, x in unloaded.items() if each not in self._found or self._retry_at.get(each, now) < now
        }
        for each in due:
            self._found.setdefault(each, loop.create_future())
            self._retry_at.pop(each, None)
        if due:
            self._running.add(running := asyncio.create_task(self._run(due)))
            running.add_done_callback(self._running.discard)
        return await asyncio.shield(self._found[key])

    def forget(self, key: str) -> None:
        if key in self._found and self._found[key].done():
            del self._found[key]

    async def close(self) -> None:
        for running in self._running:
            running.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    async def _run(self, models: dict[str, Settings]) -> None:
        reason = "the process that reads its files did not answer"
        try:
            with suppress(OSError, ValueError):  # A timeout is an OSError too.
                await self._ask_child(models)
        finally:
            for key, settings in models.items():
                self._settle(key, settings, reason)

    async def _ask_child(self, models: dict[str, Settings]) -> None:
        """Takes each model out of `models` as its answer comes. The child imports the handlers, which we must not."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            process = subprocess.Popen(
                child.command("tiffin.runner.survey", str(theirs.fileno())),
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                cwd=next(iter(models.values())).tiffin_started_in,
            )
            theirs.close()
            with process:
                reader, writer = await asyncio.open_unix_connection(sock=ours.dup())
                try:
                    writer.write(pickle.dumps(models))
                    while models:
                        key, found = json.loads(await asyncio.wait_for(reader.readline(), _PATIENCE_SECONDS))
                        self._settle(key, models.pop(key), found)
                finally:
                    writer.transport.abort()
                    process.kill()

    def _settle(self, key: str, settings: Settings, found: list[str] | str) -> None:
        if isinstance(found, str):
            self._retry_at[key] = time.monotonic() + _RETRY_SECONDS
            if self._reasons.get(key) != found:
                logger.warning("The tasks of %s are not known: %s", settings.model_name, found)
            self._reasons[key] = found
        if key not in self._found or self._found[key].done():
            self._found[key] = asyncio.get_running_loop().create_future()
        self._found[key].set_result(None if isinstance(found, str) else found)
