"""The runner's process: loads a model, then answers its worker over a socket."""

import gc
import logging
import pickle
import select
import socket
import time
from typing import Any

from tiffin.errors import load_failure
from tiffin.messages import ForwardPass, Reply
from tiffin.runner.handler import Handler
from tiffin.runner.load import load_handler
from tiffin.runner.scheduler import Scheduler
from tiffin.runner.served import Served
from tiffin.runner.wire import LENGTH, Cancel, Load, Loaded, LoadFailed, Progress, Submit, frame

logger = logging.getLogger(__name__)

_LINGER_SHARE = 0.05
_MAX_LINGER_SECONDS = 0.05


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
    _serve(worker, handler, description["task"], load.settings.tiffin_max_batch_size)


def _serve(worker: socket.socket, handler: Handler[Any], task: str, max_items: int) -> None:
    progress = Progress()

    def on_reply(request_id: int, reply: Reply) -> None:
        progress.replies[request_id] = pickle.dumps(reply, pickle.HIGHEST_PROTOCOL)

    def on_pass(forward: ForwardPass) -> None:
        progress.passes.append(forward)

    scheduler = Scheduler(Served(handler, task), max_items, on_reply, on_pass)
    expected, linger_until = 0, 0.0

    def patience() -> float | None:
        """How long to wait for another message before the next pass."""
        if progress.replies:
            return 0
        if not scheduler.busy:
            return None
        return max(0, linger_until - time.monotonic()) if expected > 0 else 0

    while True:
        # Everything that has arrived is taken in before the next pass is chosen.
        while select.select([worker], [], [], patience())[0]:
            expected -= _take_in(_receive(worker), scheduler)
        started = time.monotonic()
        if scheduler.busy:
            scheduler.step()
        if handler.costs.lingers and progress.passes:
            # Or the first caller to come back would start a pass alone, and split the callers in two for good.
            now = time.monotonic()
            expected = len(progress.replies)
            linger_until = now + min(_LINGER_SHARE * (now - started), _MAX_LINGER_SECONDS)
        if progress.replies or progress.passes:
            worker.sendall(frame(progress))
            progress = Progress()


def _take_in(message: Submit | Cancel, scheduler: Scheduler) -> int:
    """Returns the number of new requests."""
    if isinstance(message, Cancel):
        for request_id in message.request_ids:
            scheduler.cancel(request_id)
        return 0
    for request_id, payload in message.requests.items():
        scheduler.submit(request_id, pickle.loads(payload))
    return len(message.requests)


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
