"""The runner's process: loads a model, then answers its worker over a socket."""

import gc
import logging
import pickle
import select
import socket
import time
from typing import Any

from tiffin.errors import load_failure
from tiffin.messages import LENGTH, ForwardPass, Reply
from tiffin.runner.handler import Handler
from tiffin.runner.load import load_handler
from tiffin.runner.wire import Cancel, Load, Loaded, LoadFailed, Progress, Submit, frame
from tiffin.runner.work import Work

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 0.1


def main(descriptor: str) -> None:
    worker = socket.socket(fileno=int(descriptor))
    worker.set_inheritable(False)
    try:
        _load_and_serve(worker)
    except (EOFError, ConnectionError):
        logger.debug("The worker has gone")


def _load_and_serve(worker: socket.socket) -> None:
    load: Load = _receive(worker)
    logging.basicConfig(
        format=f"%(asctime)s [%(levelname)s] [runner:{load.worker + 1}] %(message)s",
        datefmt="%Y-%m-%dT%H:%M:%S%z",
    )
    logging.getLogger("tiffin").setLevel(load.settings.log_level)
    try:
        handler, description = load_handler(load.settings, load.worker)
    except Exception as error:
        logger.debug("The load failed", exc_info=True)
        worker.sendall(frame(LoadFailed(load_failure(load.settings.model_name, error))))
        return
    gc.freeze()  # or each full collection walks the libraries' objects again
    worker.sendall(frame(Loaded(description)))
    _Conversation(worker, handler, description["task"], load.settings.tiffin_max_batch_size).serve()


class _Conversation:
    """With the worker."""

    def __init__(self, worker: socket.socket, handler: Handler[Any], task: str, max_items: int) -> None:
        self._worker = worker
        self._engine = handler.engine
        self._progress = Progress()
        self._sent = 0.0
        self._work = Work(handler, task, max_items, self._on_reply, self._on_pass, lambda: self._exchange(False))

    def serve(self) -> None:
        while True:
            self._exchange(patient=True)
            self._work.step()

    def _on_reply(self, request_id: int, reply: Reply) -> None:
        self._progress.replies.append((request_id, pickle.dumps(reply, pickle.HIGHEST_PROTOCOL), reply.more))

    def _on_pass(self, forward: ForwardPass) -> None:
        self._progress.passes.append(forward)

    def _exchange(self, patient: bool) -> None:
        """Everything that has arrived is taken in before the next pass is chosen."""
        while True:
            delay = self._work.delay() if patient else 0
            # Metrics alone are not worth waking the worker at every token.
            if self._progress.replies or delay != 0 or time.monotonic() > self._sent + _REPORT_SECONDS:
                self._send()
            if not select.select([self._worker], [], [], delay)[0]:
                return
            message: Submit | Cancel = _receive(self._worker)
            if isinstance(message, Cancel):
                for request_id in message.request_ids:
                    self._work.cancel(request_id)
            else:
                while message.requests:  # one by one, so that a long recording is not held twice
                    request_id = next(iter(message.requests))
                    self._work.submit(request_id, pickle.loads(message.requests.pop(request_id)))

    def _send(self) -> None:
        progress, self._progress = self._progress, Progress()
        progress.generation = self._engine.report() if self._engine else None
        if progress.replies or progress.passes or progress.generation:
            self._worker.sendall(frame(progress))
            self._sent = time.monotonic()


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
