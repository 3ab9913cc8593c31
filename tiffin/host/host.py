"""Starts a runner, passes requests to it, and replaces it if it dies."""

import asyncio
import itertools
import logging
import os
import pickle
import socket
import subprocess
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import Any

from tiffin import child
from tiffin.cpus import compute_threads
from tiffin.errors import Crashed, StartupError, TiffinError, Unavailable
from tiffin.messages import LENGTH, GenerationReport, Reply, Status
from tiffin.runner.wire import Cancel, Load, Loaded, LoadFailed, Progress, Submit, frame
from tiffin.settings import Settings

logger = logging.getLogger(__name__)


class Host:
    """One for each model worker. Workers count from 0."""

    def __init__(
        self, settings: Settings, worker: int, observe: Callable[[Progress], None], give_up: Callable[[str], None]
    ) -> None:
        """`give_up` is told why the model cannot be loaded."""
        self._settings = settings
        self._worker = worker
        self._observe = observe
        self._give_up = give_up
        self._description: dict[str, Any] | None = None
        self._settled = asyncio.Event()  # loaded, or never will be
        self._runner: asyncio.StreamWriter | None = None
        self._ids = itertools.count()
        self._awaited: dict[int, asyncio.Future[bytes]] = {}
        self._streams: dict[int, asyncio.Queue[tuple[bytes, bool]]] = {}
        self._keeper = asyncio.create_task(self._keep_runner())

    def status(self) -> Status:
        settings = self._settings
        return Status(
            settings.model_name,
            settings.workers,
            settings.tiffin_max_batch_size,
            settings.tiffin_max_wait_ms,
            self._description,
        )

    async def describe(self) -> dict[str, Any]:
        """Empty if the model could not be loaded."""
        await self._settled.wait()
        return self._description or {}

    async def run(self, requests: list[bytes]) -> list[bytes]:
        """A pickled Reply for each pickled Request. It waits for a model that is loading."""
        await self._settled.wait()
        runner = self._runner
        if runner is None:
            return [_failure(Unavailable("the model could not be loaded"))] * len(requests)
        numbered = {next(self._ids): request for request in requests}
        futures = {request_id: asyncio.get_running_loop().create_future() for request_id in numbered}
        self._awaited.update(futures)
        runner.write(frame(Submit(numbered)))
        try:
            return [await future for future in futures.values()]
        finally:
            abandoned = [request_id for request_id in futures if self._awaited.pop(request_id, None)]
            if abandoned and not runner.is_closing():
                runner.write(frame(Cancel(abandoned)))

    async def stream(self, request: bytes) -> AsyncGenerator[bytes, None]:
        """Pickled Replies, each after its length. They queue here, so a slow reader never holds up the runner."""
        await self._settled.wait()
        runner = self._runner
        if runner is None:
            yield _sized(_failure(Unavailable("the model could not be loaded")))
            return
        request_id, more = next(self._ids), True
        replies = self._streams[request_id] = asyncio.Queue()
        runner.write(frame(Submit({request_id: request})))
        try:
            while more:
                arrived = [await replies.get(), *(replies.get_nowait() for _ in range(replies.qsize()))]
                more = arrived[-1][1]
                yield b"".join(_sized(reply) for reply, _ in arrived)
        finally:
            if self._streams.pop(request_id, None) and not runner.is_closing():
                runner.write(frame(Cancel([request_id])))

    async def close(self) -> None:
        self._keeper.cancel()
        await asyncio.wait([self._keeper])

    async def _keep_runner(self) -> None:
        try:
            while True:
                await self._run_runner()
                logger.error("The runner died; starting another")
        except (StartupError, OSError) as error:
            self._settled.set()
            self._give_up(str(error))

    async def _run_runner(self) -> None:
        """Returns if the runner dies after loading. If it does not get that far, the next would not either."""
        ours, theirs = socket.socketpair()
        threads = str(compute_threads(self._settings, self._worker))
        with theirs:
            process = subprocess.Popen(
                child.command("tiffin.runner.main", str(theirs.fileno())),
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "OMP_NUM_THREADS": threads, "TOKENIZERS_PARALLELISM": "false"},
            )
        with process:
            reader, writer = await asyncio.open_unix_connection(sock=ours)
            try:
                writer.write(frame(Load(self._settings, self._worker)))
                while True:
                    (length,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
                    self._handle(pickle.loads(await reader.readexactly(length)), writer)
            except (asyncio.IncompleteReadError, ConnectionError):
                if self._runner is None:
                    raise StartupError(_death_while_loading(process.wait())) from None
            finally:
                process.kill()
                writer.close()
                self._forget_runner()

    def _handle(self, message: Loaded | LoadFailed | Progress, writer: asyncio.StreamWriter) -> None:
        match message:
            case Progress(replies):
                self._observe(message)
                for request_id, reply, more in replies:
                    self._answer(request_id, reply, more)
            case Loaded(description):
                self._description, self._runner = description, writer
                # A replacement must load these very weights, whatever the Hub has by then.
                self._settings = self._settings.model_copy(update={"hf_model_dir": Path(description["model_dir"])})
                self._settled.set()
            case LoadFailed(reason):
                raise StartupError(reason)

    def _forget_runner(self) -> None:
        if self._description and self._description["streams"]:
            self._observe(Progress(generation=GenerationReport()))
        self._description = self._runner = None
        self._settled.clear()
        for request_id in [*self._awaited, *self._streams]:
            self._answer(request_id, _failure(Crashed("the model's process died and is being restarted")))

    def _answer(self, request_id: int, reply: bytes, more: bool = False) -> None:
        if stream := self._streams.get(request_id) if more else self._streams.pop(request_id, None):
            stream.put_nowait((reply, more))
        future = self._awaited.pop(request_id, None)
        if future and not future.done():
            future.set_result(reply)


def _sized(reply: bytes) -> bytes:
    return LENGTH.pack(len(reply)) + reply


def _failure(error: TiffinError) -> bytes:
    return pickle.dumps(Reply(error=error))


def _death_while_loading(code: int) -> str:
    cause = "was killed, probably for lack of memory," if code == -9 else f"ended with code {code}"
    return f"the model's process {cause} while it was loading"
