"""The runner's process: loads a model, then answers its worker over a socket."""

import gc
import logging
import os
import pickle
import select
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from tiffin.engines.lost_device import exit_if_device_is_lost
from tiffin.engines.model import ModelSource
from tiffin.errors import InternalError, load_failure
from tiffin.formats.packing import pack, unpack
from tiffin.messages import LENGTH, ForwardPass, Reply, Request
from tiffin.runner import footprint
from tiffin.runner.handler import Handler
from tiffin.runner.heartbeat import Heartbeat
from tiffin.runner.load import load_handler
from tiffin.runner.wire import Cancel, Load, Loaded, LoadFailed, Progress, Submit, frame
from tiffin.runner.work import Work
from tiffin.system import logs

logger = logging.getLogger(__name__)

# Metrics and a stream's later tokens are gathered this long, because each message wakes three processes.
_GATHER_SECONDS = 0.05
_IMMEDIATE_REPLIES = 2  # A stream's acceptance and its first token are sent at once.
_MAX_LOGGED_IDS = 8


def main(socket_descriptor: str, heartbeat_descriptor: str) -> None:
    # The copy gets a low number, since select() cannot watch one past 1023.
    worker = socket.socket(fileno=os.dup(int(socket_descriptor)))
    os.close(int(socket_descriptor))
    heartbeat = Heartbeat(int(heartbeat_descriptor))
    os.close(int(heartbeat_descriptor))
    try:
        _load_and_serve(worker, heartbeat)
    except (EOFError, ConnectionError):
        logger.debug("The worker has gone")


def _load_and_serve(worker: socket.socket, heartbeat: Heartbeat) -> None:
    load: Load = _receive(worker)
    settings, focus = load.settings, _RequestsInProgress(heartbeat)
    logging.basicConfig()
    logs.use(logs.Formatter(settings, f"runner:{load.worker + 1}", focus.log_context))
    logging.getLogger("tiffin").setLevel(settings.log_level)
    logging.captureWarnings(settings.tiffin_log_format == "json")
    if settings.timeout:
        threading.Thread(target=_keep_beating, args=(heartbeat, settings.timeout / 4), daemon=True).start()

    def wait_for_room(source: ModelSource) -> None:
        worker.sendall(frame(footprint.expected(source)))
        _receive(worker)

    try:
        handler, description = load_handler(settings, load.worker, wait_for_room)
    except Exception as error:
        logger.debug("The load failed", exc_info=True)
        worker.sendall(frame(LoadFailed(logs.redacted(load_failure(settings.model_name, error), settings.secrets))))
        return
    gc.freeze()  # Otherwise each full collection would walk the libraries' objects again.
    worker.sendall(frame(Loaded(description, footprint.gpu_bytes(description["device"]))))
    _WorkerLink(worker, focus, handler, description["task"], description["max_batch_size"]).serve()


def _keep_beating(heartbeat: Heartbeat, seconds: float) -> None:
    while True:
        heartbeat.beat()
        time.sleep(seconds)


class _RequestsInProgress:
    """Tracks the requests that are being worked on. The log names them, and a crash is blamed on them."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self.ids: dict[int, str] = {}
        self._heartbeat = heartbeat
        self._numbers: Sequence[int] = ()

    @contextmanager
    def on(self, numbers: Sequence[int]) -> Iterator[None]:
        outer, self._numbers = self._numbers, numbers
        self._heartbeat.show(numbers)
        try:
            yield
        except Exception as error:
            exit_if_device_is_lost(error)
            raise
        finally:
            self._numbers = outer
            self._heartbeat.show(outer)

    def log_context(self) -> dict[str, str]:
        return {"request_id": " ".join(filter(None, map(self.ids.get, self._numbers[:_MAX_LOGGED_IDS])))}


class _WorkerLink:
    """Takes requests from the model worker, and sends it the replies."""

    def __init__(
        self, worker: socket.socket, focus: _RequestsInProgress, handler: Handler[Any], task: str, max_items: int
    ) -> None:
        self._worker = worker
        self._focus = focus
        self._engine = handler.engine
        self._progress = Progress()
        self._due = 0.0
        self._streamed: Counter[int] = Counter()
        exchange_at_once = partial(self._exchange, patient=False)
        self._work = Work(handler, task, max_items, self._on_reply, self._on_pass, exchange_at_once, focus.on)

    def serve(self) -> None:
        while True:
            self._exchange(patient=True)
            self._work.step()

    def _on_reply(self, request_id: int, reply: Reply) -> None:
        self._progress.replies.append((request_id, pack(reply), reply.more))
        self._streamed[request_id] += 1
        if not reply.more or self._streamed[request_id] <= _IMMEDIATE_REPLIES:
            self._due = 0
        if not reply.more:
            self._forget(request_id)

    def _forget(self, request_id: int) -> None:
        self._focus.ids.pop(request_id, None)
        self._streamed.pop(request_id, None)

    def _on_pass(self, forward: ForwardPass) -> None:
        self._progress.passes.append(forward)

    def _exchange(self, patient: bool) -> None:
        """Sends what is due, and takes in everything that has arrived before the next batch is chosen."""
        while True:
            delay = self._work.delay() if patient else 0
            if delay != 0 or time.monotonic() > self._due:
                self._send()
            if not select.select([self._worker], [], [], delay)[0]:
                return
            message: Submit | Cancel = _receive(self._worker)
            if isinstance(message, Cancel):
                for request_id in message.request_ids:
                    self._work.cancel(request_id)
                    self._forget(request_id)
            else:
                for request_id in list(message.requests):
                    self._take_in(request_id, message)

    def _take_in(self, request_id: int, message: Submit) -> None:
        with self._focus.on([request_id]):
            request = None
            with suppress(ValueError):
                # It is popped so that a recording is not held twice.
                request = unpack(message.requests.pop(request_id))
            if not isinstance(request, Request):
                self._on_reply(request_id, Reply(error=InternalError("the two services are of different releases")))
                return
            request.suspect = request_id in message.suspects
            self._focus.ids[request_id] = request.id
            self._work.submit(request_id, request)

    def _send(self) -> None:
        progress, self._progress = self._progress, Progress()
        progress.generation = self._engine.report() if self._engine else None
        if progress.replies or progress.passes or progress.generation:
            self._worker.sendall(frame(progress))
            self._due = time.monotonic() + _GATHER_SECONDS


def _receive(worker: socket.socket) -> Any:
    (length,) = LENGTH.unpack(_read(worker, LENGTH.size))
    return pickle.loads(_read(worker, length))


def _read(worker: socket.socket, length: int) -> bytearray:
    data = bytearray(length)
    unfilled = memoryview(data)
    while unfilled:
        count = worker.recv_into(unfilled)
        if not count:
            raise EOFError
        unfilled = unfilled[count:]
    return data
